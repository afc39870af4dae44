// Layer norm for many short rows, with what stands beside it in a transformer:
//
//   total = residual + gate * inner_norm(x)        out = outer_norm(total)
//
// Each part may be left out, and each array has its own dtype. torch gives each row a block, which
// idles on 32 channels. Here a team of 1 to 32 lanes holds a row in registers, 4 channels at a
// time, and a block takes rows in turn. For the gradient each thread also sums its channels over
// those rows; a block leaves one row of each such sum.
#include "core/binding.h"
#include "core/vector.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 256, kRun = 4, kLeastRuns = 2, kMostRuns = 4;

// Rows of float16, bfloat16 or float32, or none. The branches are the same for all threads.
struct AnyRows {
  void* data;
  DType dtype;

  AnyRows(const Array& array, int64_t count) : data(array.data), dtype(array.dtype) {
    if (!array) return;
    TS3D_REQUIRE(array.numel() == count && is_aligned(data));
    TS3D_REQUIRE(dtype == DType::Float16 || dtype == DType::BFloat16 || dtype == DType::Float32);
  }

  __device__ uint4 load(int64_t offset) const {
    if (dtype == DType::Float32) return static_cast<const uint4*>(data)[offset / kRun];
    const uint2 pairs = static_cast<const uint2*>(data)[offset / kRun];
    return {pairs.x, pairs.y, 0, 0};
  }

  __device__ void store(int64_t offset, const float (&values)[kRun]) const {
    if (dtype == DType::Float32) return store_narrowed(static_cast<float*>(data) + offset, values);
    if (dtype == DType::Float16) return store_narrowed(static_cast<__half*>(data) + offset, values);
    store_narrowed(static_cast<__nv_bfloat16*>(data) + offset, values);
  }
};

struct Layout {
  int64_t capacity;
  const int32_t* count;  // the rows in use, inside a CUDA graph
  int channels, lanes = 1;

  Layout(const Array& rows, const Array& count)
      : capacity(rows.size(0)), count(count.optional<int32_t>({1})), channels(int(rows.size(1))) {
    TS3D_REQUIRE(channels > 0 && channels % kRun == 0 && rows.size(1) <= 32 * kRun * kMostRuns);
    while (lanes < 32 && lanes * kRun * kLeastRuns < channels) lanes *= 2;
  }

  bool is_wide() const { return channels > lanes * kRun * kLeastRuns; }
  TS3D_HD int teams() const { return kThreads / lanes; }
  __device__ int64_t rows() const { return count ? smaller<int64_t>(*count, capacity) : capacity; }
  __device__ int channel(int run) const { return (run * lanes + threadIdx.x % lanes) * kRun; }

  __device__ float mean(float sum) const {
    for (int step = lanes / 2; step; step /= 2) sum += __shfl_xor_sync(kFullWarp, sum, step);
    return sum / channels;
  }
};

// A lane's channels of one row, as they are stored. Widening them is a step of its own, so that
// a row's loads are all under way together. Those past the row's end, or of an absent row, are 0.
template <int kRuns>
struct Loaded {
  uint4 bits[kRuns] = {};
  DType dtype;

  __device__ Loaded(const Layout& layout, AnyRows source, int64_t row, bool present = true)
      : dtype(source.dtype) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int channel = layout.channel(run);
      if (present && source.data && channel < layout.channels)
        bits[run] = source.load(row * layout.channels + channel);
    }
  }
};

template <int kRuns>
struct Piece {
  static constexpr int kSize = kRuns * kRun;
  float at[kRuns][kRun] = {};

  Piece() = default;
  __device__ Piece(const Loaded<kRuns>& loaded) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const uint4 bits = loaded.bits[i / kRun];
      const uint32_t words[kRun] = {bits.x, bits.y, bits.z, bits.w};
      const uint32_t narrow = words[i % kRun / 2] >> i % 2 * 16;
      (*this)[i] =
          loaded.dtype == DType::Float16
              ? __half2float(__ushort_as_half(uint16_t(narrow)))
              : __uint_as_float(loaded.dtype == DType::Float32 ? words[i % kRun] : narrow << 16);
    }
  }

  __device__ void store(const Layout& layout, AnyRows target, int64_t row, bool present) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int channel = layout.channel(run);
      if (present && target.data && channel < layout.channels)
        target.store(row * layout.channels + channel, at[run]);
    }
  }

  __device__ float& operator[](int i) { return at[i / kRun][i % kRun]; }

  // Gives it mean 0 and variance 1, and returns the factor that it applied.
  __device__ float normalize(const Layout& layout, float epsilon) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) sum += (*this)[i];
    const float mean = layout.mean(sum);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (layout.channel(i / kRun) < layout.channels) (*this)[i] -= mean;
      squares = fmaf((*this)[i], (*this)[i], squares);
    }
    const float factor = rsqrtf(layout.mean(squares) + epsilon);
#pragma unroll
    for (int i = 0; i < kSize; ++i) (*this)[i] *= factor;
    return factor;
  }

  // Adds up the pieces of all the block's teams. The whole block must call it.
  __device__ void store_block_sum(const Layout& layout, float* sums) {
    __shared__ float shares[kThreads * kSize];  // [teams, channels]
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const int channel = layout.channel(i / kRun) + i % kRun, team = threadIdx.x / layout.lanes;
      if (channel < layout.channels) shares[team * layout.channels + channel] = (*this)[i];
    }
    __syncthreads();
    for (int channel = threadIdx.x; channel < layout.channels; channel += kThreads) {
      float sum = 0;
      for (int team = 0; team < layout.teams(); ++team)
        sum += shares[team * layout.channels + channel];
      sums[channel] = sum;
    }
  }
};

// Without a weight there is no norm.
struct Norm {
  AnyRows weight, bias;
  float epsilon;

  Norm(const Layout& layout, const Array& weight, const Array& bias, double epsilon)
      : weight(weight, layout.channels), bias(bias, layout.channels), epsilon(float(epsilon)) {}
};

// A lane's share of a norm.
template <int kRuns>
struct NormPiece {
  Piece<kRuns> weight, bias, weight_grad, bias_grad;
  float epsilon;

  __device__ NormPiece(const Layout& layout, const Norm& norm)
      : weight(Loaded<kRuns>(layout, norm.weight, 0)),
        bias(Loaded<kRuns>(layout, norm.bias, 0)),
        epsilon(norm.epsilon) {}

  __device__ void apply(const Layout& layout, Piece<kRuns>& values) {
    values.normalize(layout, epsilon);
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) values[i] = fmaf(values[i], weight[i], bias[i]);
  }

  // Turns the gradient of the result into that of `values`.
  __device__ void differentiate(const Layout& layout, Piece<kRuns> values, Piece<kRuns>& grads,
                                bool present) {
    const float factor = values.normalize(layout, epsilon);
    float sum = 0, dot = 0;
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) {
      if (present) weight_grad[i] = fmaf(grads[i], values[i], weight_grad[i]);
      if (present) bias_grad[i] += grads[i];
      grads[i] *= weight[i];
      sum += grads[i];
      dot = fmaf(grads[i], values[i], dot);
    }
    sum = layout.mean(sum), dot = layout.mean(dot);
#pragma unroll
    for (int i = 0; i < values.kSize; ++i)
      grads[i] = fmaf(-values[i], dot, grads[i] - sum) * factor;
  }
};

// Calls `visit(row, present)` in step for a whole block, whose teams shuffle together.
template <typename Visit>
__device__ __forceinline__ void for_each_row(const Layout& layout, Visit visit) {
  const int64_t rows = layout.rows(), step = int64_t(gridDim.x) * layout.teams();
  for (int64_t first = int64_t(blockIdx.x) * layout.teams(); first < rows; first += step) {
    const int64_t row = first + threadIdx.x / layout.lanes;
    visit(row, row < rows);
  }
}

template <int kRuns>
__global__ void __launch_bounds__(kThreads)
    normalize_rows(Layout layout, AnyRows x, Norm inner, const float* gates, AnyRows residual,
                   AnyRows total, Norm outer, AnyRows out) {
  NormPiece<kRuns> first(layout, inner), second(layout, outer);
  for_each_row(layout, [&](int64_t row, bool present) {
    const Loaded<kRuns> own(layout, x, row, present), other(layout, residual, row, present);
    const float gate = gates && present ? gates[row] : 1;
    Piece<kRuns> values(own), added(other);
    if (inner.weight.data) first.apply(layout, values);
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) values[i] = fmaf(values[i], gate, added[i]);
    values.store(layout, total, row, present);
    if (!out.data) return;
    if (outer.weight.data) second.apply(layout, values);
    values.store(layout, out, row, present);
  });
}

struct Grads {
  AnyRows total, out;   // given
  AnyRows x, residual;  // wanted
};

template <int kRuns>
__global__ void __launch_bounds__(kThreads, kRuns == kLeastRuns ? 2 : 1)
    differentiate_rows(Layout layout, AnyRows x, Norm inner, const float* gates, AnyRows total,
                       Norm outer, Grads grads, float* block_sums) {
  NormPiece<kRuns> first(layout, inner), second(layout, outer);
  Piece<kRuns> x_sums;
  for_each_row(layout, [&](int64_t row, bool present) {
    const Loaded<kRuns> totals(layout, total, row, present), xs(layout, x, row, present);
    const Loaded<kRuns> outs(layout, grads.out, row, present);
    const Loaded<kRuns> direct(layout, grads.total, row, present);
    const float gate = gates && present ? gates[row] : 1;
    Piece<kRuns> values(outs);
    if (outer.weight.data) second.differentiate(layout, totals, values, present);
    Piece<kRuns> added(direct);
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) values[i] += added[i];
    values.store(layout, grads.residual, row, present);
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) values[i] *= gate;
    if (inner.weight.data) first.differentiate(layout, xs, values, present);
    values.store(layout, grads.x, row, present);
#pragma unroll
    for (int i = 0; i < values.kSize; ++i) x_sums[i] += present ? values[i] : 0;
  });

  float* sums = block_sums + int64_t(blockIdx.x) * 5 * layout.channels;
  first.weight_grad.store_block_sum(layout, sums);
  first.bias_grad.store_block_sum(layout, sums + layout.channels);
  second.weight_grad.store_block_sum(layout, sums + 2 * layout.channels);
  second.bias_grad.store_block_sum(layout, sums + 3 * layout.channels);
  x_sums.store_block_sum(layout, sums + 4 * layout.channels);
}

// `gate` is float32 [rows].
void layer_norm(const Context& context, Array x, Array count, Array inner_weight, Array inner_bias,
                double inner_epsilon, Array gate, Array residual, Array total, Array outer_weight,
                Array outer_bias, double outer_epsilon, Array out) {
  const Layout layout(x, count);
  const int64_t size = x.numel();
  const auto kernel = layout.is_wide() ? normalize_rows<kMostRuns> : normalize_rows<kLeastRuns>;
  const int most = resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, 0);
  const int64_t blocks = smaller<int64_t>(ceil_div(layout.capacity, layout.teams()), most);
  launch(context, kernel, unsigned(blocks), kThreads, 0, layout, AnyRows(x, size),
         Norm(layout, inner_weight, inner_bias, inner_epsilon),
         gate.optional<float>({layout.capacity}), AnyRows(residual, size), AnyRows(total, size),
         Norm(layout, outer_weight, outer_bias, outer_epsilon), AnyRows(out, size));
}
TS3D_EXPORT(layer_norm);

// `x` is for the inner norm alone, and `total` for the outer. `block_sums` is [blocks, 5,
// channels]. Its sum holds the gradients of each norm's weight and bias, and the sum of the rows of
// `x_grad`.
void layer_norm_grad(const Context& context, Array x, Array count, Array inner_weight,
                     double inner_epsilon, Array gate, Array total, Array outer_weight,
                     double outer_epsilon, Array total_grad, Array out_grad, Array x_grad,
                     Array residual_grad, Array block_sums) {
  const Layout layout(x_grad, count);
  const int64_t size = x_grad.numel(), blocks = block_sums.size(0);
  TS3D_REQUIRE(blocks > 0 && bool(x) == bool(inner_weight) && bool(total) == bool(outer_weight));
  const Grads grads{{total_grad, size}, {out_grad, size}, {x_grad, size}, {residual_grad, size}};
  launch(context, layout.is_wide() ? differentiate_rows<kMostRuns> : differentiate_rows<kLeastRuns>,
         unsigned(blocks), kThreads, 0, layout, AnyRows(x, size),
         Norm(layout, inner_weight, {}, inner_epsilon), gate.optional<float>({layout.capacity}),
         AnyRows(total, size), Norm(layout, outer_weight, {}, outer_epsilon), grads,
         block_sums.as<float>({blocks, 5, layout.channels}));
}
TS3D_EXPORT(layer_norm_grad);

}  // namespace
}  // namespace ts3d
