// In RoI grid pooling, the offsets' linear layer and batch norm become one affine map of (offset,
// 1) for each channel. The layer's output is never stored: its statistics follow from the moments
// of the offsets. In torch this arithmetic and its gradient would be some sixty launches.
#include "common/any_floats.h"
#include "common/for_each.h"

namespace ts3d {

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

// With `moments` [levels, 4, 3], the sums over `count` offsets, it normalises by the batch and
// moves the running statistics, if given.
void offset_affine(const Context& context, Array weight, Array gamma, Array beta, Array mean,
                   Array variance, Array batches, double momentum, double epsilon, Array moments,
                   int64_t count, Array saved, Array affine) {
  const OffsetLayer own(weight, gamma, saved);
  const int64_t width = own.width, channels = own.channels;
  TS3D_REQUIRE(beta && affine && (moments || (mean && variance)));
  const AnyFloats shifts(beta, width), means(mean, width), variances(variance, width);
  const AnyFloats sums(moments, 12 * own.levels), maps(affine, 4 * width);

  int64_t* tracked = batches.optional<int64_t>({});
  const auto fill = TS3D_LAMBDA(int64_t row) {
    const int64_t level = row / channels;
    double w[3], spread = 0;
    for (int a = 0; a < 3; ++a) w[a] = own.weight.get<double>(3 * row + a);
    OffsetStatistics found = {};
    if (sums) {
      const auto moment = [&](int i) {
        return sums.get<double>(12 * level + i) / larger<int64_t>(count, 1);
      };
      for (int a = 0; a < 3; ++a) found.mean += w[a] * (found.mean_slopes[a] = moment(9 + a));
      for (int a = 0; a < 3; ++a) {
        double covariance = -found.mean * found.mean_slopes[a];
        for (int b = 0; b < 3; ++b) covariance += moment(3 * a + b) * w[b];
        found.variance_slopes[a] = 2 * covariance;
        spread += w[a] * covariance;
      }
      spread = relu(spread);
      if (means && variances && count > 1) {
        const double keep = 1 - momentum, unbiased = spread * count / (count - 1);
        means.set(row, keep * means.get<double>(row) + momentum * found.mean);
        variances.set(row, keep * variances.get<double>(row) + momentum * unbiased);
        if (tracked && row == 0) ++*tracked;
      }
    } else {
      found.mean = means.get<double>(row), spread = variances.get<double>(row);
    }
    found.inverse_deviation = 1 / std::sqrt(spread + epsilon);
    own.statistics[row] = found;
    const double scale = own.gamma.get<double>(row) * found.inverse_deviation;
    for (int a = 0; a < 3; ++a) maps.set(4 * row + a, scale * w[a]);
    maps.set(4 * row + 3, shifts.get<double>(row) - scale * found.mean);
  };
  for_each(context, width, fill);
}
TS3D_EXPORT(offset_affine);

void offset_affine_backward(const Context& context, Array affine_grad, Array weight, Array gamma,
                            Array saved, Array weight_grad, Array gamma_grad, Array beta_grad) {
  const OffsetLayer own(weight, gamma, saved);
  const int64_t width = own.width;
  TS3D_REQUIRE(affine_grad && weight_grad && gamma_grad && beta_grad);
  const AnyFloats maps(affine_grad, 4 * width);
  const AnyFloats weights(weight_grad, 3 * width), gammas(gamma_grad, width);
  const AnyFloats shifts(beta_grad, width);
  const auto fill = TS3D_LAMBDA(int64_t row) {
    const OffsetStatistics found = own.statistics[row];
    const double inverse = found.inverse_deviation, scale = own.gamma.get<double>(row) * inverse;
    const double shift_grad = maps.get<double>(4 * row + 3);
    double scale_grad = -shift_grad * found.mean;
    for (int a = 0; a < 3; ++a) {
      scale_grad += maps.get<double>(4 * row + a) * own.weight.get<double>(3 * row + a);
    }
    for (int a = 0; a < 3; ++a) {
      const double by_variance = scale_grad * inverse * inverse / 2 * found.variance_slopes[a];
      const double by_mean = shift_grad * found.mean_slopes[a];
      weights.set(3 * row + a, scale * (maps.get<double>(4 * row + a) - by_mean - by_variance));
    }
    gammas.set(row, scale_grad * inverse);
    shifts.set(row, shift_grad);
  };
  for_each(context, width, fill);
}
TS3D_EXPORT(offset_affine_backward);

}  // namespace ts3d
