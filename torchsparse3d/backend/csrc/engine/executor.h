// Runs a planned program, on the device of its module. It needs nothing of Python or torch.
#pragma once

#include "core/scratch.h"
#include "engine/program.h"

namespace ts3d::engine {

// Gives uninitialised memory on the run's device, for use on the run's stream.
class Allocator {
 public:
  virtual Buffer allocate(DType dtype, const Ints& shape) = 0;

  // Vectors that lie end to end. It is several times quicker than asking for each.
  virtual Slots allocate_vectors(DType dtype, const std::vector<int64_t>& sizes) = 0;

  Buffer allocate_like(const Array& array) {
    Ints shape;
    while (shape.size < array.dims)
      shape.values[shape.size] = array.shape[shape.size], ++shape.size;
    return allocate(array.dtype, shape);
  }
};

// What the run has learned of a set.
struct SetSize {
  int64_t rows = 0;
  int64_t samples = kNone;  // one more than the highest batch index, if the run built the index
};

// Afterwards the slots that the program calls wanted are filled.
std::vector<SetSize> run_forward(const Context& context, Allocator& allocator, Program& program,
                                 Slots& slots);

struct BackwardOptions {
  bool may_overwrite;  // no later pass will read what was saved
  Ints side_streams;   // in a CUDA graph, weight gradients run on these, beside the layers
};

// `slots` holds the segment's saved tensors, its maps' tables and its norms' counts, and is emptied
// as they are used. `grads` comes with those of its outputs, and ends with those of its inputs.
void run_backward(const Context& context, Allocator& allocator, const Program& program,
                  const Segment& segment, const BackwardOptions& options, Slots& slots,
                  Slots& grads);

// Lends the kernels of a run their scratch memory. On one stream they can all use the same block.
class RunScratch : public Lender {
 public:
  explicit RunScratch(Allocator& allocator) : allocator_(allocator) {}

  Array lend(const Context&, int64_t bytes, Keep keep) override {
    if (bytes == 0) return {nullptr, DType::UInt8, 1};
    if (!block_ || !is_kept_ || block_->array.numel() < bytes) {
      is_kept_ = keep == Keep::IfSmall && bytes <= largest_kept;
      block_.reset();
      block_ = allocator_.allocate(DType::UInt8, {bytes});
    }
    return block_->array;
  }

  // Call it after a kernel, so that a large block does not add to the next one's memory.
  void trim() {
    if (!is_kept_) block_.reset();
  }

 private:
  Allocator& allocator_;
  Buffer block_;
  bool is_kept_ = false;
};

// What a norm saves for its gradient, as the kernels read it.
inline Array as_statistics(const Array& vector) {
  return {vector.data, vector.dtype, 2, {4, vector.numel() / 4}};
}

// A convolution's weight, or its gradient, as the kernels read it.
struct KernelWeight {
  Array array;
  bool transposed;  // its first dimension is the inputs

  KernelWeight(const Array& weight, const Convolution& conv, const KernelMap& map)
      : array(weight), transposed(conv.layout == WeightLayout::kMatrix) {
    if (conv.layout == WeightLayout::kTorch) {
      transposed = map.transposed;
      return;
    }
    const int64_t taps = map.window[0] * map.window[1] * map.window[2];
    TS3D_REQUIRE(conv.out_channels > 0 && taps > 0);
    const int64_t inputs = weight.numel() / taps / conv.out_channels;
    if (transposed) {
      array.dims = 4;
      array.shape[0] = taps, array.shape[1] = 1;
      array.shape[2] = inputs, array.shape[3] = conv.out_channels;
    } else {
      array.dims = 3;
      array.shape[0] = conv.out_channels, array.shape[1] = taps, array.shape[2] = inputs;
    }
  }
};

}  // namespace ts3d::engine
