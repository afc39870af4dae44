// Batch norm + residual + ReLU: the arguments and per-channel arithmetic that both devices share.
#pragma once

#include "core/any_floats.h"
#include "index/window.h"

namespace ts3d {

// What the forward pass saves, as four rows of one tensor. y = (x - mean) * scale + beta.
template <typename Sum>
struct NormStatistics {
  Sum *mean, *inverse_deviation, *scale, *beta;

  NormStatistics(const Array& saved, int64_t channels)
      : mean(saved.as<Sum>({4, channels})),
        inverse_deviation(mean + channels),
        scale(mean + 2 * channels),
        beta(mean + 3 * channels) {}
};

// A channel's arithmetic is done in the type of these.
template <typename Real>
struct Moments {
  Real mean, variance;
};

template <typename T>
struct NormForward {
  using Sum = Accumulator<T>;
  Rows rows;
  int channels;
  const T *x, *residual;
  T* out;
  AnyFloats gamma, beta, running_mean, running_variance;
  int64_t* batches;  // how many the running statistics have seen, or null
  double momentum;   // negative for a cumulative average
  double epsilon;
  bool from_batch, relu;
  NormStatistics<Sum> saved;

  NormForward(const Array& x, const Array& count, const Array& gamma, const Array& beta,
              const Array& mean, const Array& variance, const Array& batches, double momentum,
              double epsilon, bool from_batch, const Array& residual, bool relu, const Array& out,
              const Array& saved)
      : rows(x.size(0), count),
        channels(int(x.size(1))),
        x(x.as<T>({rows.capacity, channels})),
        residual(residual.optional<T>({rows.capacity, channels})),
        out(out.as<T>({rows.capacity, channels})),
        gamma(gamma, channels),
        beta(beta, channels),
        running_mean(mean, channels),
        running_variance(variance, channels),
        batches(batches.optional<int64_t>({})),
        momentum(momentum),
        epsilon(epsilon),
        from_batch(from_batch),
        relu(relu),
        saved(saved, channels) {
    TS3D_REQUIRE(channels > 0 && bool(mean) == bool(variance) && (from_batch || mean));
  }

  template <typename Real>
  TS3D_HD Moments<Real> running_moments(int c) const {
    return {running_mean.get<Real>(c), running_variance.get<Real>(c)};
  }

  // `sum` and `squares` are those of x minus its first row, which keeps them from cancelling.
  TS3D_HD Moments<double> moments(int c, int64_t count, double sum, double squares) const {
    if (!from_batch) return running_moments<double>(c);
    if (count == 0) return {0, 0};
    return {double(Sum(x[c])) + sum / count,
            ts3d::relu(squares / count - (sum / count) * (sum / count))};
  }

  template <typename Real>
  TS3D_HD void save_channel(int c, Moments<Real> moments) const {
    const Real inverse = 1 / std::sqrt(moments.variance + Real(epsilon));
    const Real factor = gamma.get_or(c, Real(1));
    saved.beta[c] = beta.get_or(c, Sum(0));
    saved.mean[c] = Sum(moments.mean);
    saved.inverse_deviation[c] = Sum(inverse);
    saved.scale[c] = Sum(inverse * factor);
  }

  template <typename Real>
  TS3D_HD void track_channel(int c, int64_t count, Moments<Real> moments) const {
    if (!from_batch || !running_mean || count <= 1) return;
    const Real rate = momentum >= 0 ? Real(momentum) : batches ? Real(1) / (*batches + 1) : 0;
    const Real unbiased = moments.variance * count / (count - 1);
    running_mean.set(c, (1 - rate) * running_mean.get<Real>(c) + rate * moments.mean);
    running_variance.set(c, (1 - rate) * running_variance.get<Real>(c) + rate * unbiased);
  }

  TS3D_HD void settle_channel(int c, int64_t count, double sum, double squares) const {
    const Moments<double> found = moments(c, count, sum, squares);
    save_channel(c, found);
    track_channel(c, count, found);
  }

  TS3D_HD void count_batch(int64_t count) const {
    if (from_batch && batches && count > 1) ++*batches;
  }
};

template <typename T>
struct NormBackward {
  using Sum = Accumulator<T>;
  Rows rows;
  int channels;
  const T *out_grad, *x;
  const T* out;  // tells where ReLU cut. Null without a residual: x then tells it
  T *x_grad, *residual_grad;
  T* out_again;  // gets the forward output of a layer with no residual, or is null
  AnyFloats gamma_grad, beta_grad;
  bool from_batch, relu;
  NormStatistics<Sum> saved;

  NormBackward(const Array& out_grad, const Array& x, const Array& out, const Array& count,
               const Array& saved, bool from_batch, bool relu, const Array& x_grad,
               const Array& residual_grad, const Array& gamma_grad, const Array& beta_grad,
               const Array& out_again)
      : rows(x.size(0), count),
        channels(int(x.size(1))),
        out_grad(out_grad.as<T>({rows.capacity, channels})),
        x(x.as<T>({rows.capacity, channels})),
        out(out.optional<T>({rows.capacity, channels})),
        x_grad(x_grad.as<T>({rows.capacity, channels})),
        residual_grad(residual_grad.optional<T>({rows.capacity, channels})),
        out_again(out_again.optional<T>({rows.capacity, channels})),
        gamma_grad(gamma_grad, channels),
        beta_grad(beta_grad, channels),
        from_batch(from_batch),
        relu(relu),
        saved(saved, channels) {
    TS3D_REQUIRE(channels > 0);
  }

  // From the sums of g and of g * (x - mean): x_grad = scale * (g - offset - slope * (x - mean)).
  template <typename Real>
  TS3D_HD void settle_channel(int c, int64_t count, Real sum, Real products, Sum& offset,
                              Sum& slope) const {
    const Real inverse = saved.inverse_deviation[c];
    if (beta_grad) beta_grad.set(c, sum);
    if (gamma_grad) gamma_grad.set(c, products * inverse);
    const bool through_statistics = from_batch && count > 0;
    offset = through_statistics ? Sum(sum / count) : 0;
    slope = through_statistics ? Sum(products * inverse * inverse / count) : 0;
  }
};

}  // namespace ts3d
