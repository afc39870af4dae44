// Batch norm + residual + ReLU on the CPU: one pass for the sums and one to apply them. Sums are
// taken over fixed spans of rows and added in order, so the thread count changes nothing.
#include "norm/batch_norm.h"

#include <vector>

#include "core/memory.h"
#include "core/vectorized.h"
#include "norm/kernels.h"

namespace ts3d {
namespace {

constexpr int64_t kSpan = 1024;

// `add(row, first, second)` adds one row to two sums a channel. Returns both totals, end to end.
template <typename Add>
std::vector<double> column_sums(int64_t rows, int channels, Add&& add) {
  const int64_t spans = ceil_div(rows, kSpan), size = 2 * int64_t(channels);
  std::vector<double> partials((spans + 1) * size);
  parallel_vectorized(spans, 2, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * kSpan; row < smaller(end * kSpan, rows); ++row) {
      double* sums = &partials[(row / kSpan + 1) * size];
      add(row, sums, sums + channels);
    }
  });
  for (size_t i = size; i < partials.size(); ++i) partials[i % size] += partials[i];
  partials.resize(size);
  return partials;
}

template <typename T>
void forward(const NormForward<T>& p) {
  const int64_t rows = p.rows.count();
  const int channels = p.channels;
  const auto add = [&](int64_t row, double* __restrict sums, double* __restrict squares) {
    const T* x = p.x + row * channels;
    for (int c = 0; c < channels; ++c) {
      const double value = double(x[c]) - p.x[c];
      sums[c] += value;
      squares[c] += value * value;
    }
  };
  const std::vector<double> sums = column_sums(p.from_batch ? rows : 0, channels, add);
  for (int c = 0; c < channels; ++c) p.settle_channel(c, rows, sums[c], sums[channels + c]);
  p.count_batch(rows);
  prefer_huge_pages(p.out, rows * channels);
  parallel_vectorized(rows, kSpan, [&](int64_t begin, int64_t end) {
    const NormStatistics<T> s = p.saved;
    for (int64_t at = begin * channels; at < end * channels; at += channels) {
      T* __restrict out = p.out + at;
      const T* x = p.x + at;
      for (int c = 0; c < channels; ++c) out[c] = (x[c] - s.mean[c]) * s.scale[c] + s.beta[c];
      if (p.residual) {
        for (int c = 0; c < channels; ++c) out[c] += p.residual[at + c];
      }
      if (p.relu) {
        for (int c = 0; c < channels; ++c) out[c] = relu(out[c]);
      }
    }
  });
}

// The gradient of one row before its ReLU.
template <typename T>
void gate(const NormBackward<T>& p, int64_t at, T* __restrict gated) {
  const T *grad = p.out_grad + at, *x = p.x + at;
  const NormStatistics<T> s = p.saved;
  const int channels = p.channels;
  for (int c = 0; c < channels; ++c) gated[c] = grad[c];
  if (p.relu && p.out) {
    for (int c = 0; c < channels; ++c) gated[c] = p.out[at + c] <= 0 ? T(0) : gated[c];
  } else if (p.relu) {
    for (int c = 0; c < channels; ++c) {
      gated[c] = (x[c] - s.mean[c]) * s.scale[c] + s.beta[c] <= 0 ? T(0) : gated[c];
    }
  }
}

template <typename T>
void backward(const NormBackward<T>& p) {
  const int64_t rows = p.rows.count();
  const int channels = p.channels;
  const NormStatistics<T> s = p.saved;
  for (T* result : {p.x_grad, p.residual_grad, p.out_again}) {
    if (result) prefer_huge_pages(result, rows * channels);
  }
  T* gated = p.residual_grad ? p.residual_grad : p.x_grad;
  const auto add = [&](int64_t row, double* __restrict sums, double* __restrict products) {
    const T *x = p.x + row * channels, *grad = gated + row * channels;
    gate(p, row * channels, gated + row * channels);
    for (int c = 0; c < channels; ++c) {
      sums[c] += grad[c];
      products[c] += grad[c] * (x[c] - s.mean[c]);
    }
  };
  const std::vector<double> sums = column_sums(rows, channels, add);
  std::vector<T> offset(channels), slope(channels);
  for (int c = 0; c < channels; ++c) {
    p.settle_channel(c, rows, sums[c], sums[channels + c], offset[c], slope[c]);
  }
  parallel_vectorized(rows, kSpan, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * channels; at < end * channels; at += channels) {
      const T *x = p.x + at, *grad = gated + at;
#pragma GCC ivdep
      for (int c = 0; c < channels; ++c) {
        p.x_grad[at + c] = s.scale[c] * (grad[c] - offset[c] - slope[c] * (x[c] - s.mean[c]));
      }
      if (!p.out_again) continue;
      T* __restrict out = p.out_again + at;
      const T floor = p.relu ? 0 : -INFINITY;
      for (int c = 0; c < channels; ++c)
        out[c] = larger((x[c] - s.mean[c]) * s.scale[c] + s.beta[c], floor);
    }
  });
}

}  // namespace

void batch_norm(const Context&, Array x, Array count, Array gamma, Array beta, Array mean,
                Array variance, Array batches, double momentum, double epsilon, bool from_batch,
                Array residual, bool relu, Array out, Array saved) {
  dispatch_real(x.dtype, [&](auto type) {
    forward(NormForward<typename decltype(type)::type>(x, count, gamma, beta, mean, variance,
                                                       batches, momentum, epsilon, from_batch,
                                                       residual, relu, out, saved));
  });
}
TS3D_EXPORT(batch_norm);

void batch_norm_grad(const Context&, Array out_grad, Array x, Array out, Array count, Array saved,
                     bool from_batch, bool relu, Array x_grad, Array residual_grad,
                     Array gamma_grad, Array beta_grad, Array out_again) {
  dispatch_real(x.dtype, [&](auto type) {
    backward(NormBackward<typename decltype(type)::type>(out_grad, x, out, count, saved, from_batch,
                                                         relu, x_grad, residual_grad, gamma_grad,
                                                         beta_grad, out_again));
  });
}
TS3D_EXPORT(batch_norm_grad);

}  // namespace ts3d
