// A program: the sparse layers of part of a network, as plain data. See docs/architecture.md.
//
// Every tensor that it reads or makes has a numbered slot, and the fields below are slot numbers
// unless they say otherwise. An absent bias or statistic is a slot that stays empty.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/array.h"

namespace ts3d::engine {

constexpr int kNone = -1;
constexpr int kMostParts = 4;  // of a concatenation
// Past this many voxels the GPU takes longer over a layer than the host.
constexpr int64_t kManyRows = 1 << 17;

// A list of distinct voxels. If its index is missing, the executor builds it: from `coords`, which
// it checks, or by deriving both from the set `source`.
struct VoxelSet {
  int coords, count, index;
  bool is_sorted;      // its index has no list of rows
  int source;          // a set, or kNone
  Ints window;         // from the source
  Ints shape;          // bounds the coordinates; zeros for no bound
  int64_t batch_size;  // bounds the batch index, or kNone
};

// The links of a window between two sets. If its table is missing, the executor builds it.
struct KernelMap {
  int inputs, outputs;  // sets
  Ints window;
  bool transposed;  // the outputs are the fine side
  int table, reverse_table;
};

// Mirrored in nn/functional/conv.py.
enum class WeightLayout { kTorch, kChannelsLast, kMatrix };

struct Convolution {
  int map;  // a kernel map
  int weight, bias;
  WeightLayout layout;
  int64_t out_channels, groups;
  bool allow_tf32;
  DType dtype;  // of its features
};

struct BatchNorm {
  int gamma, beta, mean, variance, batches, count;
  double momentum, epsilon;
  bool from_batch;
};

// Any but ReLU, which is fused.
struct Activation {
  enum Kind { kLeakyRelu, kElu, kSilu, kGelu } kind;  // mirrored in engine/second_order.py
  double factor;                                      // on the negative side of the first two
  bool reads_output;  // its gradient does, in place of the input, as that of torch's in-place op
};

// relu(norm(conv(input)) + residual), where each part may be absent; or else an `activation` of the
// input, its maxima over the windows of `pool`, or the concatenation of `parts`. As recorded, a
// block has one part; `plan` fuses them.
struct Block {
  int output = kNone, input = kNone;
  std::optional<Convolution> conv;
  std::optional<BatchNorm> norm;
  int residual = kNone;
  bool relu = false;
  std::optional<Activation> activation;
  std::optional<KernelMap> pool;  // it has no tables, and no gradient
  std::vector<int> parts;

  // Set by `plan`.
  int norm_input = kNone;    // the convolution's result, or `input`
  int statistics = kNone;    // what the norm's gradient needs
  bool recomputed = false;   // the norm's gradient writes `output` again, so it is not saved
  std::vector<int> release;  // slots that the forward pass is done with after this block
  std::vector<int> saves;    // the same for the backward pass

  template <typename Visit>
  void for_each_feature_read(Visit&& visit) const {
    for (int slot : {input, residual}) {
      if (slot != kNone) visit(slot);
    }
    for (int slot : parts) visit(slot);
  }

  template <typename Visit>
  void for_each_read(Visit&& visit) const {
    for_each_feature_read(visit);
    if (conv) visit(conv->weight), visit(conv->bias);
    if (norm) visit(norm->gamma), visit(norm->beta);
    if (norm && !norm->from_batch) visit(norm->mean), visit(norm->variance);
  }
};

// Consecutive blocks that are one node of the autograd graph.
struct Segment {
  int begin, end;                  // blocks
  std::vector<int> inputs;         // what it reads from outside and owes a gradient
  std::vector<int> outputs;        // what is read outside and has a gradient
  std::vector<int> saved;          // what its backward pass reads
  std::vector<int> unsaved;        // its other inputs, which only a second derivative needs
  std::vector<int> maps;           // kernel maps
  std::vector<int> reversed_maps;  // those whose reverse table it reads too
};

struct Program {
  std::vector<VoxelSet> sets;
  std::vector<KernelMap> maps;
  std::vector<Block> blocks;
  std::vector<char> is_wanted;   // for each slot: whether the caller takes it after the run
  std::vector<char> needs_grad;  // for each slot; `plan` fills in those that blocks make
  std::vector<Segment> segments;
  std::vector<Array> shapes;  // of what the blocks read, as the forward pass found it, without data

  int slot_count() const { return int(is_wanted.size()); }
};

// A tensor, which goes back to its allocator with its last reference.
struct Storage {
  Array array;
  bool is_own = false;  // this run made it, so nobody outside can see it change
  virtual ~Storage() = default;
};
using Buffer = std::shared_ptr<Storage>;
using Slots = std::vector<Buffer>;

inline const Array& view(const Buffer& buffer) {
  static const Array absent;
  return buffer ? buffer->array : absent;
}

// Fuses the blocks, cuts them into segments, and decides what is saved and when the rest is freed.
void plan(Program& program, const Slots& slots);

}  // namespace ts3d::engine
