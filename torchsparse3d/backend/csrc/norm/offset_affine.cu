// In RoI grid pooling, the offsets' linear layer and batch norm become one affine map of (offset,
// 1) for each channel. The layer's output is never stored: its statistics follow from the moments
// of the offsets. In torch this arithmetic and its gradient would be some sixty launches.
#include "core/any_floats.h"
#include "core/block.cuh"
#include "core/vector.cuh"

namespace ts3d {
namespace {

constexpr int kMoments = 12, kThreads = 32 * kMoments;

// What the backward pass needs of one channel.
struct OffsetStatistics {
  double mean, inverse_deviation;
  double mean_slopes[3], variance_slopes[3];  // with respect to the channel's weights
};

struct OffsetLayer {
  int64_t levels, channels, width;
  AnyFloats weight, gamma;       // [width, 3] and [width]
  OffsetStatistics* statistics;  // [width]

  OffsetLayer(const Array& weight, const Array& gamma, const Array& saved)
      : levels(weight.size(0)),
        channels(weight.size(1)),
        width(levels * channels),
        weight(weight, 3 * width),
        gamma(gamma, width),
        statistics(reinterpret_cast<OffsetStatistics*>(saved.as<double>({width, 8}))) {
    TS3D_REQUIRE(weight && gamma);
  }
};

struct OffsetNorm {
  AnyFloats beta, means, variances;
  int64_t* batches;
  double momentum, epsilon;
  const float* moments;  // [levels, kMoments, parts], or null
  int64_t parts, count;
};

__device__ void fold_channel(const OffsetLayer& own, const OffsetNorm& norm, const double* moments,
                             int64_t row, float* map) {
  double w[3], spread = 0;
  for (int a = 0; a < 3; ++a) w[a] = own.weight.get<double>(3 * row + a);
  OffsetStatistics found = {};
  if (moments) {
    for (int a = 0; a < 3; ++a) found.mean += w[a] * (found.mean_slopes[a] = moments[9 + a]);
    for (int a = 0; a < 3; ++a) {
      double covariance = -found.mean * found.mean_slopes[a];
      for (int b = 0; b < 3; ++b) covariance += moments[3 * a + b] * w[b];
      found.variance_slopes[a] = 2 * covariance;
      spread += w[a] * covariance;
    }
    spread = relu(spread);
    if (norm.means && norm.variances && norm.count > 1) {
      const double keep = 1 - norm.momentum, unbiased = spread * norm.count / (norm.count - 1);
      norm.means.set(row, keep * norm.means.get<double>(row) + norm.momentum * found.mean);
      norm.variances.set(row, keep * norm.variances.get<double>(row) + norm.momentum * unbiased);
      if (norm.batches && row == 0) ++*norm.batches;
    }
  } else {
    found.mean = norm.means.get<double>(row), spread = norm.variances.get<double>(row);
  }
  found.inverse_deviation = 1 / std::sqrt(spread + norm.epsilon);
  own.statistics[row] = found;
  const double scale = own.gamma.get<double>(row) * found.inverse_deviation;
  for (int a = 0; a < 3; ++a) map[a] = scale * w[a];
  map[3] = norm.beta.get<double>(row) - scale * found.mean;
}

// A block a level, and first a warp a moment.
__global__ void fold(OffsetLayer own, OffsetNorm norm, bool from_batch, float* affine) {
  __shared__ double moments[kMoments];
  const int64_t first = (blockIdx.x * kMoments + threadIdx.x / 32) * norm.parts;
  double sum = 0;
#pragma unroll 16
  for (int64_t part = lane_id(); part < norm.parts; part += 32) sum += norm.moments[first + part];
  sum = warp_sum(sum);
  if (lane_id() == 0) moments[threadIdx.x / 32] = sum / larger<int64_t>(norm.count, 1);
  __syncthreads();
  for (int64_t channel = threadIdx.x; channel < own.channels; channel += kThreads) {
    const int64_t row = blockIdx.x * own.channels + channel;
    fold_channel(own, norm, from_batch ? moments : nullptr, row, affine + 4 * row);
  }
}

// With `moments` [levels, 4, 3, parts], partial sums over `count` offsets, it normalises by the
// batch and moves the running statistics, if given.
void offset_affine(const Context& context, Array weight, Array gamma, Array beta, Array mean,
                   Array variance, Array batches, double momentum, double epsilon, Array moments,
                   int64_t count, Array saved, Array affine) {
  const OffsetLayer own(weight, gamma, saved);
  TS3D_REQUIRE(beta && (moments || (mean && variance)));
  const int64_t width = own.width, parts = moments ? moments.size(3) : 0;
  const OffsetNorm norm{{beta, width},
                        {mean, width},
                        {variance, width},
                        batches.optional<int64_t>({}),
                        momentum,
                        epsilon,
                        moments.optional<float>({own.levels, 4, 3, parts}),
                        parts,
                        count};
  launch(context, fold, own.levels, kThreads, 0, own, norm, bool(moments),
         affine.as<float>({own.levels, own.channels, 4}));
}
TS3D_EXPORT(offset_affine);

// A block a channel.
__global__ void unfold(OffsetLayer own, const float* partial_sums, int64_t parts, AnyFloats weights,
                       AnyFloats gammas, AnyFloats shifts) {
  __shared__ double by_warp[kThreads / 32][4];
  const int64_t row = blockIdx.x;
  double map[4] = {};
#pragma unroll 4
  for (int64_t part = threadIdx.x; part < parts; part += kThreads) {
    const auto terms = load_vector<4>(partial_sums + 4 * (part * own.width + row));
    for (int i = 0; i < 4; ++i) map[i] += terms.at[i];
  }
  for (int i = 0; i < 4; ++i) {
    map[i] = warp_sum(map[i]);
    if (lane_id() == 0) by_warp[threadIdx.x / 32][i] = map[i];
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int i = 4; i < kThreads / 32 * 4; ++i) map[i % 4] += by_warp[i / 4][i % 4];

  const OffsetStatistics found = own.statistics[row];
  const double inverse = found.inverse_deviation, scale = own.gamma.get<double>(row) * inverse;
  double scale_grad = -map[3] * found.mean;
  for (int a = 0; a < 3; ++a) scale_grad += map[a] * own.weight.get<double>(3 * row + a);
  for (int a = 0; a < 3; ++a) {
    const double by_variance = scale_grad * inverse * inverse / 2 * found.variance_slopes[a];
    weights.set(3 * row + a, scale * (map[a] - map[3] * found.mean_slopes[a] - by_variance));
  }
  gammas.set(row, scale_grad * inverse);
  shifts.set(row, map[3]);
}

// `partial_sums` [parts, levels, channels, 4] add up to the gradient of `affine`.
void offset_affine_backward(const Context& context, Array partial_sums, Array weight, Array gamma,
                            Array saved, Array weight_grad, Array gamma_grad, Array beta_grad) {
  const OffsetLayer own(weight, gamma, saved);
  const int64_t width = own.width, parts = partial_sums.size(0);
  TS3D_REQUIRE(is_aligned(partial_sums.data) && weight_grad && gamma_grad && beta_grad);
  launch(context, unfold, width, kThreads, 0, own,
         partial_sums.as<float>({parts, own.levels, own.channels, 4}), parts,
         AnyFloats(weight_grad, 3 * width), AnyFloats(gamma_grad, width),
         AnyFloats(beta_grad, width));
}
TS3D_EXPORT(offset_affine_backward);

}  // namespace
}  // namespace ts3d
