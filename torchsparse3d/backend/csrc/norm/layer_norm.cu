// Layer norm for many short rows, with an optional residual and a choice of output type.
//
// torch gives each row a block, which idles on 32 channels. Here a team of 1 to 32 lanes holds a
// row in registers, 4 channels at a time, and a block takes rows in turn. For the gradient each
// thread also sums its channels of the weight's and bias's; a block leaves one row of those sums.
#include "core/binding.h"
#include "core/vector.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 256, kRun = 4, kMostRuns = 4;

// Rows of float16, bfloat16 or float32. The branch is the same for all threads.
struct AnyRows {
  void* data;
  DType dtype;

  AnyRows(const Array& array, int64_t count) : data(array.data), dtype(array.dtype) {
    if (!array) return;
    TS3D_REQUIRE(array.numel() == count && is_aligned(data));
    TS3D_REQUIRE(dtype == DType::Float16 || dtype == DType::BFloat16 || dtype == DType::Float32);
  }

  __device__ void load(int64_t offset, float (&values)[kRun]) const {
    if (dtype == DType::Float32) return load_widened(static_cast<float*>(data) + offset, values);
    if (dtype == DType::Float16) return load_widened(static_cast<__half*>(data) + offset, values);
    load_widened(static_cast<__nv_bfloat16*>(data) + offset, values);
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
  float epsilon;

  Layout(const Array& x, const Array& count, double epsilon)
      : capacity(x.size(0)),
        count(count.optional<int32_t>({1})),
        channels(int(x.size(1))),
        epsilon(float(epsilon)) {
    TS3D_REQUIRE(x.size(1) > 0 && x.size(1) % kRun == 0 && x.size(1) <= 32 * kRun * kMostRuns);
    while (lanes < 32 && lanes * kRun < channels) lanes *= 2;
  }

  TS3D_HD int teams() const { return kThreads / lanes; }
  __device__ int64_t rows() const { return count ? smaller<int64_t>(*count, capacity) : capacity; }
  __device__ int channel(int run) const { return (run * lanes + threadIdx.x % lanes) * kRun; }

  __device__ float mean(float sum) const {
    for (int step = lanes / 2; step; step /= 2) sum += __shfl_xor_sync(kFullWarp, sum, step);
    return sum / channels;
  }
};

// A lane's channels of one row. Those past the row's end, or of an absent row, are zeros.
template <int kRuns>
struct Piece {
  float at[kRuns][kRun] = {};

  Piece() = default;
  __device__ Piece(const Layout& layout, AnyRows source, int64_t row, bool present = true) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int channel = layout.channel(run);
      if (present && channel < layout.channels)
        source.load(row * layout.channels + channel, at[run]);
    }
  }

  __device__ void store(const Layout& layout, AnyRows target, int64_t row) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int channel = layout.channel(run);
      if (channel < layout.channels) target.store(row * layout.channels + channel, at[run]);
    }
  }

  __device__ float& operator[](int i) { return at[i / kRun][i % kRun]; }

  // Gives it mean 0 and variance 1, and returns the factor that it applied.
  __device__ float normalize(const Layout& layout) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) sum += (*this)[i];
    const float mean = layout.mean(sum);
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      if (layout.channel(i / kRun) < layout.channels) (*this)[i] -= mean;
      squares += (*this)[i] * (*this)[i];
    }
    const float factor = rsqrtf(layout.mean(squares) + layout.epsilon);
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) (*this)[i] *= factor;
    return factor;
  }
};

// Calls `visit(row, present)` in step for a whole block, whose teams shuffle together.
template <typename Visit>
__device__ void for_each_row(const Layout& layout, Visit visit) {
  const int64_t rows = layout.rows(), step = int64_t(gridDim.x) * layout.teams();
  for (int64_t first = int64_t(blockIdx.x) * layout.teams(); first < rows; first += step) {
    const int64_t row = first + threadIdx.x / layout.lanes;
    visit(row, row < rows);
  }
}

template <int kRuns>
__global__ void __launch_bounds__(kThreads)
    normalize_rows(Layout layout, AnyRows x, AnyRows weight, AnyRows bias, AnyRows residual,
                   AnyRows out) {
  Piece<kRuns> gamma(layout, weight, 0), beta(layout, bias, 0);
  for_each_row(layout, [&](int64_t row, bool present) {
    Piece<kRuns> values(layout, x, row, present);
    Piece<kRuns> added(layout, residual, row, present && residual.data);
    values.normalize(layout);
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) values[i] = values[i] * gamma[i] + beta[i] + added[i];
    if (present) values.store(layout, out, row);
  });
}

template <int kRuns>
__global__ void __launch_bounds__(kThreads)
    differentiate_rows(Layout layout, AnyRows x, AnyRows weight, AnyRows out_grad, AnyRows x_grad,
                       float* block_sums) {
  Piece<kRuns> gamma(layout, weight, 0), gamma_sums, beta_sums;
  for_each_row(layout, [&](int64_t row, bool present) {
    Piece<kRuns> values(layout, x, row, present), grads(layout, out_grad, row, present);
    const float factor = values.normalize(layout);
    float sum = 0, dot = 0;
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      if (present) gamma_sums[i] += grads[i] * values[i];
      beta_sums[i] += grads[i];
      grads[i] *= gamma[i];
      sum += grads[i];
      dot += grads[i] * values[i];
    }
    sum = layout.mean(sum), dot = layout.mean(dot);
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) grads[i] = (grads[i] - sum - values[i] * dot) * factor;
    if (present) grads.store(layout, x_grad, row);
  });

  __shared__ float shares[2][kThreads * kRuns * kRun];  // [teams, channels]
#pragma unroll
  for (int i = 0; i < kRuns * kRun; ++i) {
    const int channel = layout.channel(i / kRun) + i % kRun;
    if (channel >= layout.channels) continue;
    shares[0][threadIdx.x / layout.lanes * layout.channels + channel] = gamma_sums[i];
    shares[1][threadIdx.x / layout.lanes * layout.channels + channel] = beta_sums[i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * layout.channels; i += kThreads) {
    const float* column = &shares[i / layout.channels][i % layout.channels];
    float sum = 0;
    for (int team = 0; team < layout.teams(); ++team) sum += column[team * layout.channels];
    block_sums[int64_t(blockIdx.x) * 2 * layout.channels + i] = sum;
  }
}

template <typename Body>
void dispatch_runs(const Layout& layout, Body&& body) {
  const int64_t runs = ceil_div(layout.channels, layout.lanes * kRun);
  if (runs == 1) return body(std::integral_constant<int, 1>{});
  if (runs == 2) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, kMostRuns>{});
}

// out = normalised x * weight + bias + residual, each in its own dtype. `residual` may be None.
void layer_norm(const Context& context, Array x, Array count, Array weight, Array bias,
                double epsilon, Array residual, Array out) {
  const Layout layout(x, count, epsilon);
  TS3D_REQUIRE(weight && bias && out);
  const int64_t size = x.numel(), blocks = ceil_div(layout.capacity, 2 * layout.teams());
  dispatch_runs(layout, [&](auto runs) {
    launch(context, normalize_rows<decltype(runs)::value>, unsigned(blocks), kThreads, 0, layout,
           AnyRows(x, size), AnyRows(weight, layout.channels), AnyRows(bias, layout.channels),
           AnyRows(residual, size), AnyRows(out, size));
  });
}
TS3D_EXPORT(layer_norm);

// `block_sums` is [blocks, 2, channels]; its sum holds the weight's and the bias's gradients.
void layer_norm_grad(const Context& context, Array x, Array count, Array weight, double epsilon,
                     Array out_grad, Array x_grad, Array block_sums) {
  const Layout layout(x, count, epsilon);
  TS3D_REQUIRE(weight && out_grad && x_grad);
  const int64_t size = x.numel(), blocks = block_sums.size(0);
  TS3D_REQUIRE(blocks > 0);
  dispatch_runs(layout, [&](auto runs) {
    launch(context, differentiate_rows<decltype(runs)::value>, unsigned(blocks), kThreads, 0,
           layout, AnyRows(x, size), AnyRows(weight, layout.channels), AnyRows(out_grad, size),
           AnyRows(x_grad, size), block_sums.as<float>({blocks, 2, layout.channels}));
  });
}
TS3D_EXPORT(layer_norm_grad);

}  // namespace
}  // namespace ts3d
