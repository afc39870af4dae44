// The convolution's entry points, which each module defines for its device.
#pragma once

#include <vector>

#include "core/binding.h"

namespace ts3d {

// out = relu(batch_norm(conv(x) + bias) + residual), with fixed statistics. See conv.h for the
// weight's layouts. `allow_tf32` matters on CUDA alone.
void conv(const Context& context, Array x, Array weight, Array table, int64_t groups,
          bool transposed, bool mirrored, bool allow_tf32, Array bias, Array gamma, Array beta,
          Array mean, Array variance, double epsilon, Array residual, bool relu, Array out);

// The arguments of `conv` that its packed weight depends on.
struct ConvLayer {
  DType dtype;   // of the features
  int64_t rows;  // of the output
  Array weight;
  int64_t groups;
  bool transposed, mirrored, allow_tf32;
  Array bias, gamma, beta, mean, variance;
  double epsilon;
};

// It serves one call of `conv_packed`, since only packing clears the counter of tiles.
struct PackedLayer {
  ConvLayer layer;
  Array memory;  // absent if it is still to be packed
};

// CUDA only: layers whose weights are packed in one launch, ahead of their use.
class PackedBatch {
 public:
  PackedBatch(const Context& context, int64_t most_bytes)
      : context_(context), most_bytes_(most_bytes) {}

  bool add(const ConvLayer& layer);  // false if there is no room, or it needs another launch
  int size() const { return int(layers_.size()); }
  int64_t bytes() const { return bytes_; }
  const std::vector<PackedLayer>& pack(const Array& memory);

 private:
  const Context& context_;
  int64_t most_bytes_, bytes_ = 0;
  std::vector<PackedLayer> layers_;
};

void conv_packed(const Context& context, const PackedLayer& layer, Array x, Array table,
                 Array residual, bool relu, Array out);

void conv_weight_grad(const Context& context, Array x, Array out_grad, Array table, int64_t groups,
                      bool transposed, bool allow_tf32, Array weight_grad);

// The table that those read: int32 [taps, rows] on the CPU, and on CUDA the bytes of a ConvTable.
void conv_table(const Context& context, Array queries, Array count, Ints window, bool toward_fine,
                Array index, int64_t permuted_rows, Array table);
int64_t conv_table_bytes(const Context& context, int64_t rows, int64_t taps);  // CUDA only

// The table of a pointwise layer, which needs no coordinates.
void identity_table(const Context& context, int64_t rows, Array count, Array table);

}  // namespace ts3d
