// The backward pass of a segment. A gradient is written over a buffer that nothing else needs
// wherever there is one, and a convolution adds the gradient of a skip connection in its epilogue.
#include <deque>
#include <utility>

#include "conv/kernels.h"
#include "core/device_memory.h"
#include "engine/executor.h"
#include "engine/rowwise.h"
#include "norm/kernels.h"

#ifdef __CUDACC__
#include "core/event.cuh"
#endif

namespace ts3d::engine {
namespace {

#ifdef __CUDACC__
constexpr bool kIsCuda = true;

// Runs kernels on other streams, and keeps their memory from reuse until they have ended.
class SideStreams {
 public:
  SideStreams(const Context& context, Allocator& allocator, const Ints& streams)
      : context_(context), allocator_(allocator), streams_(streams) {}

  template <typename Launch>
  void run(const Slots& operands, Launch&& launch) {
    if (streams_.size == 0) return launch(context_);
    join(kMostRunning - 1);
    Task& task = tasks_.emplace_back(allocator_, operands);
    Context side = context_;
    side.stream = reinterpret_cast<void*>(streams_[started_++ % streams_.size]);
    side.lender = &task.scratch;
    task.event.record(context_);
    task.event.hold_back(side);
    launch(side);
    task.event.record(side);
  }

  void join(size_t left = 0) {
    for (; tasks_.size() > left; tasks_.pop_front()) tasks_.front().event.hold_back(context_);
  }

 private:
  static constexpr size_t kMostRunning = 3;

  struct Task {
    Task(Allocator& allocator, const Slots& operands) : scratch(allocator), operands(operands) {}
    RunScratch scratch;
    Slots operands;
    Event event;
  };

  const Context& context_;
  Allocator& allocator_;
  const Ints& streams_;
  std::deque<Task> tasks_;
  int started_ = 0;
};
#else
constexpr bool kIsCuda = false;

struct SideStreams {
  const Context& context;

  SideStreams(const Context& context, Allocator&, const Ints&) : context(context) {}
  template <typename Launch>
  void run(const Slots&, Launch&& launch) {
    launch(context);
  }
  void join() {}
};
#endif

class Backward {
 public:
  Backward(const Context& context, Allocator& allocator, const Program& program,
           const BackwardOptions& options, Slots& slots, Slots& grads)
      : scratch_(allocator),
        context_(context),
        allocator_(allocator),
        program_(program),
        slots_(slots),
        grads_(grads),
        prepared_(slots.size()),
        side_streams_(context_, allocator, options.side_streams),
        // The CPU kernel reads its input again after it has begun to write.
        overwrites_saved_(options.may_overwrite && kIsCuda) {
    context_.lender = &scratch_;
  }

  void run(const Segment& segment) {
    prepare_vector_grads(segment);
    for (int i = segment.end - 1; i >= segment.begin; --i) {
      const Block& block = program_.blocks[i];
      if (grads_[block.output]) differentiate(block);
      for (int slot : block.saves) slots_[slot].reset();
    }
    side_streams_.join();
  }

 private:
  const Array& at(int slot) const { return view(slots_[slot]); }
  const Array& like(int slot) const { return program_.shapes[slot]; }
  bool needs_grad(int slot) const { return slot != kNone && program_.needs_grad[slot]; }

  // `buffer` itself if it is ours and has no other holder, and else a new one like it.
  Buffer reuse(const Buffer& buffer) {
    return buffer->is_own && buffer.use_count() == 1 ? buffer
                                                     : allocator_.allocate_like(buffer->array);
  }

  void zero(const Array& first, const Array& last) const {
    clear(context_, static_cast<char*>(first.data),
          static_cast<char*>(last.data) + last.numel() * element_bytes(last.dtype));
  }

  // Makes room for those of the float32 biases and norms at once. The biases' are zeros.
  void prepare_vector_grads(const Segment& segment) {
    std::vector<int> wanted;
    std::vector<int64_t> sizes;
    bool has_bias = false;
    const auto want = [&](int slot) {
      if (!needs_grad(slot) || like(slot).dtype != DType::Float32) return false;
      wanted.push_back(slot);
      sizes.push_back(like(slot).numel());
      return true;
    };
    for (int i = segment.begin; i < segment.end; ++i) {
      const Block& block = program_.blocks[i];
      if (block.conv) has_bias |= want(block.conv->bias);
      if (block.norm) want(block.norm->gamma), want(block.norm->beta);
    }
    if (wanted.size() < 3) return;
    const Slots vectors = allocator_.allocate_vectors(DType::Float32, sizes);
    if (has_bias) zero(view(vectors.front()), view(vectors.back()));
    for (size_t i = 0; i < wanted.size(); ++i) prepared_[wanted[i]] = vectors[i];
  }

  // The room for a slot's gradient, if it needs one.
  Buffer new_grad(int slot) {
    if (prepared_[slot]) return grads_[slot] = std::move(prepared_[slot]);
    return grads_[slot] = needs_grad(slot) ? allocator_.allocate_like(like(slot)) : nullptr;
  }

  void accumulate(int slot, const Buffer& grad) {
    if (!needs_grad(slot)) return;
    Buffer& total = grads_[slot];
    if (!total) {
      total = grad;
      return;
    }
    const Buffer sum = reuse(total);
    add_rows(context_, view(total), view(grad), false, view(sum));
    total = sum;
  }

  void differentiate(const Block& block) {
    Buffer grad = std::move(grads_[block.output]);
    if (!block.parts.empty()) return split(block, grad);
    if (block.norm) {
      grad = through_norm(block, std::move(grad));
    } else if (block.activation) {
      const Buffer inner = reuse(grad);
      const int saved = block.activation->reads_output ? block.output : block.input;
      activation_grad(context_, *block.activation, view(grad), at(saved), view(inner));
      grad = inner;
    } else {
      if (block.relu) {
        const Buffer gated = reuse(grad);
        gate_rows(context_, view(grad), at(block.output), view(gated));
        grad = gated;
      }
      accumulate(block.residual, grad);
    }
    slots_[block.output].reset();
    block.conv ? through_conv(block, grad) : accumulate(block.input, grad);
  }

  void split(const Block& block, const Buffer& grad) {
    Slots pieces;
    std::vector<Array> views;
    for (int slot : block.parts) {
      Array piece = like(slot);
      pieces.push_back(needs_grad(slot) ? allocator_.allocate_like(piece) : nullptr);
      piece.data = view(pieces.back()).data;
      views.push_back(piece);
    }
    split_columns(context_, view(grad), views);
    for (size_t i = 0; i < pieces.size(); ++i) accumulate(block.parts[i], std::move(pieces[i]));
  }

  Buffer through_norm(const Block& block, Buffer grad) {
    const BatchNorm& norm = *block.norm;
    const Buffer x = block.conv ? std::move(slots_[block.norm_input]) : slots_[block.input];
    const Buffer statistics = std::move(slots_[block.statistics]);
    const bool is_gated = block.relu && block.residual != kNone;
    // The kernel may write each result over `grad` or `x`, but only one result over each.
    Buffer over_grad = grad->is_own && grad.use_count() == 1 ? grad : nullptr;
    Buffer over_x = block.conv && overwrites_saved_ ? x : nullptr;
    const auto take = [&](Buffer& spare) {
      return spare ? std::move(spare) : allocator_.allocate_like(x->array);
    };
    Buffer residual_grad, out_again;
    if (needs_grad(block.residual)) {
      residual_grad = is_gated ? take(over_grad) : grad;
      over_grad.reset();
    }
    if (waiting_) out_again = take(over_x);
    Buffer x_grad = take(over_grad ? over_grad : over_x);
    batch_norm_grad(context_, view(grad), view(x), is_gated ? at(block.output) : Array(),
                    at(norm.count), as_statistics(view(statistics)), norm.from_batch, block.relu,
                    view(x_grad), is_gated ? view(residual_grad) : Array(),
                    view(new_grad(norm.gamma)), view(new_grad(norm.beta)), view(out_again));
    scratch_.trim();
    if (residual_grad) accumulate(block.residual, residual_grad);
    if (waiting_) weight_grad(*std::exchange(waiting_, {}), out_again, std::move(waiting_grad_));
    return x_grad;
  }

  void through_conv(const Block& block, const Buffer& grad) {
    const Convolution& layer = *block.conv;
    const KernelMap& map = program_.maps[layer.map];
    const bool is_zero = bool(prepared_[layer.bias]);
    if (const Buffer bias_grad = new_grad(layer.bias)) {
      const Array& sums = bias_grad->array;
      if (!block.norm || !block.norm->from_batch) {
        sum_columns(context_, view(grad), at(program_.sets[map.outputs].count), sums);
      } else if (!is_zero) {  // subtracting the mean cancels the bias
        zero(sums, sums);
      }
    }
    if (needs_grad(layer.weight) && slots_[block.input]) {
      weight_grad(block, slots_[block.input], grad);
    } else if (needs_grad(layer.weight)) {  // the block before this one recomputes the input
      waiting_ = &block;
      waiting_grad_ = grad;
    }
    if (!needs_grad(block.input)) return;
    const KernelWeight weight(at(layer.weight), layer, map);
    const bool is_mirrored = map.inputs == map.outputs;
    const Buffer earlier = std::move(grads_[block.input]);
    conv(context_, view(grad), weight.array, at(is_mirrored ? map.table : map.reverse_table),
         layer.groups, !weight.transposed, is_mirrored, layer.allow_tf32, {}, {}, {}, {}, {}, 0,
         view(earlier), false, view(new_grad(block.input)));
    scratch_.trim();
  }

  void weight_grad(const Block& block, const Buffer& x, Buffer grad) {
    const Convolution& layer = *block.conv;
    const KernelMap& map = program_.maps[layer.map];
    const KernelWeight result(view(new_grad(layer.weight)), layer, map);
    side_streams_.run({x, grad}, [&](const Context& context) {
      conv_weight_grad(context, view(x), view(grad), at(map.table), layer.groups, result.transposed,
                       layer.allow_tf32, result.array);
    });
    scratch_.trim();
  }

  RunScratch scratch_;
  Context context_;
  Allocator& allocator_;
  const Program& program_;
  Slots &slots_, &grads_;
  Slots prepared_;
  SideStreams side_streams_;
  const bool overwrites_saved_;
  const Block* waiting_ = nullptr;  // its weight gradient waits for its input
  Buffer waiting_grad_;
};

}  // namespace

void run_backward(const Context& context, Allocator& allocator, const Program& program,
                  const Segment& segment, const BackwardOptions& options, Slots& slots,
                  Slots& grads) {
  Backward(context, allocator, program, options, slots, grads).run(segment);
}

}  // namespace ts3d::engine
