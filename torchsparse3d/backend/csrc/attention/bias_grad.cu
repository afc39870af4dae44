// The gradient of a linear layer's bias, which is the sum of the rows of its result's gradient.
// If a GELU follows the layer, that gradient is first taken through it, in the same pass.
//
// A thread has 8 channels of 16 bits, and a team of up to 32 lanes a run of columns. A block's
// teams take rows in turn, and it leaves one row of sums.
#include "core/binding.h"
#include "core/vector.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 256, kRun = 8;
constexpr float kRootOfHalf = 0.70710678118654752f, kPeakDensity = 0.39894228040143268f;

template <typename T, bool kHasGelu>
__global__ void __launch_bounds__(kThreads)
    sum_rows(T* grads, T* values, int64_t capacity, const int32_t* count, int channels,
             float* block_sums) {
  const int lanes = blockDim.x, teams = blockDim.y, first = blockIdx.y * lanes * kRun;
  const int channel = first + threadIdx.x * kRun;
  const int64_t rows = channel >= channels ? 0
                       : count             ? smaller<int64_t>(*count, capacity)
                                           : capacity;
  float sums[kRun] = {};
#pragma unroll(kHasGelu ? 1 : 4)
  for (int64_t row = blockIdx.x * teams + threadIdx.y; row < rows; row += gridDim.x * teams) {
    const int64_t offset = row * channels + channel;
    float grad[kRun];
    load_widened(grads + offset, grad);
    if constexpr (kHasGelu) {
      float value[kRun];
      load_widened(values + offset, value);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float x = value[i], share = fmaf(erff(x * kRootOfHalf), 0.5f, 0.5f);
        grad[i] *= fmaf(x * kPeakDensity, __expf(-0.5f * x * x), share);
        value[i] = x * share;
      }
      store_narrowed(grads + offset, grad);
      store_narrowed(values + offset, value);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] += grad[i];
  }

  __shared__ float shares[kThreads * kRun];  // [teams, lanes * kRun]
  const int thread = threadIdx.y * lanes + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kRun; ++i) shares[thread * kRun + i] = sums[i];
  __syncthreads();
  if (thread >= lanes * kRun || first + thread >= channels) return;
  float sum = 0;
  for (int team = 0; team < teams; ++team) sum += shares[team * lanes * kRun + thread];
  block_sums[int64_t(blockIdx.x) * channels + first + thread] = sum;
}

// `block_sums` is [blocks, channels]. `gelu_input` may be None. Otherwise it is overwritten with
// the GELU's result, and `grad`, the gradient of that result, with the gradient of the input.
void bias_grad(const Context& context, Array grad, Array count, Array gelu_input,
               Array block_sums) {
  const int64_t rows = grad.size(0), channels = grad.size(1), blocks = block_sums.size(0);
  TS3D_REQUIRE(channels > 0 && channels % kRun == 0 && channels < 1 << 20 && blocks > 0);
  TS3D_REQUIRE(is_aligned(grad.data) && is_aligned(gelu_input.data));
  const int runs = int(channels / kRun), pieces = int(ceil_div(runs, 32));
  const int lanes = int(ceil_div(runs, pieces));
  const auto run = [&](auto type) {
    using T = typename decltype(type)::type;
    launch(context, gelu_input ? sum_rows<T, true> : sum_rows<T, false>,
           dim3(unsigned(blocks), pieces), dim3(lanes, kThreads / lanes), 0,
           grad.as<T>({rows, channels}), gelu_input.optional<T>({rows, channels}), rows,
           count.optional<int32_t>({1}), int(channels), block_sums.as<float>({blocks, channels}));
  };
  grad.dtype == DType::Float16 ? run(Type<__half>{}) : run(Type<__nv_bfloat16>{});
}
TS3D_EXPORT(bias_grad);

}  // namespace
}  // namespace ts3d
