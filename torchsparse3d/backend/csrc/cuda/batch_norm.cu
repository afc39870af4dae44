// Batch norm + residual + ReLU, forward and backward, each in one cooperative launch: column sums,
// a warp a channel to settle them, then the elementwise pass. A thread keeps the same 16 bytes of
// channels throughout, so their constants stay in registers. The last pass runs backwards through
// the rows, to find the most recent ones still in L2. Sums are added in a fixed order.
#include <cooperative_groups.h>

#include "common/batch_norm.h"
#include "cuda/block.cuh"
#include "cuda/vector.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxBlocks = 264;

template <typename Problem>
struct Parameters {
  Problem problem;
  double* partials;  // [2, channels, blocks]
  void* constants;   // [2, channels]: the backward pass's offset and slope
};

TS3D_HD int64_t blocks_wanted(int64_t rows, int channels) {
  return rows * channels / (16 * kThreads) + 1;
}

// A thread's share of one band of columns: kWidth channels of every `row_step`-th row.
template <int kWidth>
struct Share {
  int first_channel, columns, lanes, channel;
  int64_t first_row, row_step, rows;

  __device__ Share(int band_start, int channels, int64_t count) : first_channel(band_start) {
    columns = smaller((channels - band_start) / kWidth, int(kThreads));
    lanes = kThreads / columns;
    channel = band_start + threadIdx.x % columns * kWidth;
    first_row = blockIdx.x * lanes + threadIdx.x / columns;
    // By the rows in use and not by the grid, so that padding changes no bit of the sums.
    const int blocks = int(smaller<int64_t>(gridDim.x, blocks_wanted(count, channels)));
    row_step = blocks * lanes;
    const bool busy = blockIdx.x < blocks && threadIdx.x < lanes * columns && first_row < count;
    rows = busy ? uint32_t(count - 1 - first_row) / uint32_t(row_step) + 1 : 0;
  }

  __device__ int64_t offset(int64_t i, int channels) const {
    return (first_row + i * row_step) * channels + channel;
  }

  // Adds up the block's values of each channel into partials[channel][block].
  __device__ void publish(const double (&values)[kWidth], double* partials) const {
    __shared__ double sums[kWidth][kThreads];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i][threadIdx.x] = values[i];
    __syncthreads();
    const int band = columns * kWidth, parts = smaller(larger(kThreads / band, 1), lanes);
    for (int task = threadIdx.x; task < band * parts; task += kThreads) {
      double* column = &sums[task % band / columns][task % columns];
      double sum = 0;
      for (int lane = task / band; lane < lanes; lane += parts) sum += column[lane * columns];
      column[task / band * columns] = sum;
    }
    __syncthreads();
    for (int task = threadIdx.x; task < band; task += kThreads) {
      double sum = 0;
      for (int part = 0; part < parts; ++part)
        sum += sums[task / columns][part * columns + task % columns];
      const int64_t own_channel = first_channel + task % columns * kWidth + task / columns;
      partials[own_channel * gridDim.x + blockIdx.x] = sum;
    }
  }
};

// Calls `settle(channel, first sum, second sum)` once a channel, then lets the whole grid see it.
template <typename Settle>
__device__ void settle_channels(const double* partials, int channels, bool summed,
                                Settle&& settle) {
  const auto grid = cooperative_groups::this_grid();
  if (summed) grid.sync();
  for (int64_t c = threadIdx.x / 32 * gridDim.x + blockIdx.x; c < channels;
       c += kThreads / 32 * gridDim.x) {
    double first = 0, second = 0;
#pragma unroll 5
    for (int block = lane_id(); summed && block < gridDim.x; block += 32) {
      first += partials[c * gridDim.x + block];
      second += partials[(channels + c) * gridDim.x + block];
    }
    first = warp_sum(first);
    second = warp_sum(second);
    if (lane_id() == 0) settle(int(c), first, second);
  }
  grid.sync();
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const Parameters<NormForward<T>> all) {
  using Sum = Accumulator<T>;
  using Values = Vector<T, kWidth>;
  constexpr int kBatch = 8;  // loads in flight
  const NormForward<T>& p = all.problem;
  const int64_t count = p.rows.count();
  const int channels = p.channels;

  for (int band = 0; p.from_batch && band < channels; band += kThreads * kWidth) {
    const Share<kWidth> share(band, channels, count);
    // A thread sums about its own first row, then moves to the common origin in float64.
    Sum origin[kWidth] = {}, common[kWidth] = {}, sums[kWidth] = {}, squares[kWidth] = {};
    if (share.rows) {
      load_widened(p.x + share.offset(0, channels), origin);
      load_widened(p.x + share.channel, common);
    }
    for (int64_t i = 1; i < share.rows; i += kBatch) {
      Values x[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (i + b < share.rows) x[b] = load_vector<kWidth>(p.x + share.offset(i + b, channels));
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (i + b >= share.rows) break;
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          const Sum value = Sum(x[b].at[c]) - origin[c];
          sums[c] += value;
          squares[c] = fma(value, value, squares[c]);
        }
      }
    }
    double first[kWidth], second[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      const double move = double(origin[c]) - common[c];
      first[c] = sums[c] + share.rows * move;
      second[c] = squares[c] + move * (sums[c] + first[c]);
    }
    share.publish(first, all.partials);
    share.publish(second, all.partials + int64_t(channels) * gridDim.x);
  }
  settle_channels(all.partials, channels, p.from_batch, [&](int c, double sum, double squares) {
    p.settle_channel(c, count, sum, squares);
  });
  if (blockIdx.x == 0 && threadIdx.x == 0) p.count_batch(count);

  for (int band = 0; band < channels; band += kThreads * kWidth) {
    const Share<kWidth> share(band, channels, count);
    Sum mean[kWidth], scale[kWidth], beta[kWidth];
    load_widened(p.saved.mean + share.channel, mean);
    load_widened(p.saved.scale + share.channel, scale);
    load_widened(p.saved.beta + share.channel, beta);
    for (int64_t i = share.rows - 1; i >= 0; i -= kBatch / 2) {
      Values x[kBatch / 2], residual[kBatch / 2] = {};
#pragma unroll
      for (int b = 0; b < kBatch / 2; ++b) {
        if (b > i) break;
        x[b] = load_vector<kWidth>(p.x + share.offset(i - b, channels));
        if (p.residual)
          residual[b] = load_vector<kWidth>(p.residual + share.offset(i - b, channels));
      }
#pragma unroll
      for (int b = 0; b < kBatch / 2; ++b) {
        if (b > i) break;
        Sum out[kWidth];
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          out[c] = fma(Sum(x[b].at[c]) - mean[c], scale[c], beta[c]) + Sum(residual[b].at[c]);
          if (p.relu) out[c] = relu(out[c]);
        }
        store_narrowed(p.out + share.offset(i - b, channels), out);
      }
    }
  }
}

// Calls `use(offset, gradient before the ReLU, x - mean)` for each row of a share.
template <typename T, int kWidth, typename Use>
__device__ __forceinline__ void for_each_gated_row(const NormBackward<T>& p,
                                                   const Share<kWidth>& share, bool backwards,
                                                   Use&& use) {
  using Sum = Accumulator<T>;
  constexpr int kBatch = 3;
  Sum mean[kWidth], scale[kWidth], beta[kWidth];
  load_widened(p.saved.mean + share.channel, mean);
  load_widened(p.saved.scale + share.channel, scale);
  load_widened(p.saved.beta + share.channel, beta);
  const auto offset = [&](int64_t i) {
    return share.offset(backwards ? share.rows - 1 - i : i, p.channels);
  };
  for (int64_t i = 0; i < share.rows; i += kBatch) {
    Vector<T, kWidth> grad[kBatch], x[kBatch], out[kBatch] = {};
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (i + b >= share.rows) break;
      grad[b] = load_vector<kWidth>(p.out_grad + offset(i + b));
      x[b] = load_vector<kWidth>(p.x + offset(i + b));
      if (p.out) out[b] = load_vector<kWidth>(p.out + offset(i + b));
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (i + b >= share.rows) break;
      Sum gated[kWidth], centred[kWidth], outputs[kWidth];
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        centred[c] = Sum(x[b].at[c]) - mean[c];
        const Sum output = p.out ? Sum(out[b].at[c]) : fma(centred[c], scale[c], beta[c]);
        gated[c] = p.relu && output <= 0 ? Sum(0) : Sum(grad[b].at[c]);
        outputs[c] = p.relu ? relu(output) : output;
      }
      if (backwards && p.out_again) store_narrowed(p.out_again + offset(i + b), outputs);
      use(offset(i + b), gated, centred, scale);
    }
  }
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const Parameters<NormBackward<T>> all) {
  using Sum = Accumulator<T>;
  const NormBackward<T>& p = all.problem;
  const int64_t count = p.rows.count();
  const int channels = p.channels;
  Sum* constants = static_cast<Sum*>(all.constants);

  for (int band = 0; band < channels; band += kThreads * kWidth) {
    const Share<kWidth> share(band, channels, count);
    Sum sums[kWidth] = {}, products[kWidth] = {};
    for_each_gated_row(p, share, false, [&](int64_t, auto& gated, auto& centred, auto&) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        sums[c] += gated[c];
        products[c] = fma(gated[c], centred[c], products[c]);
      }
    });
    double first[kWidth], second[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      first[c] = sums[c];
      second[c] = products[c];
    }
    share.publish(first, all.partials);
    share.publish(second, all.partials + int64_t(channels) * gridDim.x);
  }
  settle_channels(all.partials, channels, true, [&](int c, double sum, double products) {
    p.settle_channel(c, count, sum, products, constants[c], constants[channels + c]);
  });

  for (int band = 0; band < channels; band += kThreads * kWidth) {
    const Share<kWidth> share(band, channels, count);
    Sum offset[kWidth], slope[kWidth];
    load_widened(constants + share.channel, offset);
    load_widened(constants + channels + share.channel, slope);
    for_each_gated_row(p, share, true, [&](int64_t at, auto& gated, auto& centred, auto& scale) {
      if (p.residual_grad) store_narrowed(p.residual_grad + at, gated);
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        gated[c] = scale[c] * fma(-slope[c], centred[c], gated[c] - offset[c]);
      }
      store_narrowed(p.x_grad + at, gated);
    });
  }
}

// Takes the kernel with 16-byte accesses if the channel count and every pointer allow it.
// Returns 0, or does nothing and returns the bytes that the workspace must have.
template <typename T, typename Problem>
int64_t run(const Context& context, const Problem& problem, const Array& workspace,
            std::initializer_list<const void*> pointers, void (*wide)(Parameters<Problem>),
            void (*narrow)(Parameters<Problem>)) {
  const auto lay_out = [&](Workspace& space) {
    const int64_t sums = 2 * int64_t(problem.channels);
    return Parameters<Problem>{problem, space.take<double>(sums * kMaxBlocks),
                               space.take<double>(sums)};
  };
  if (const int64_t needed = bytes_missing(workspace, lay_out)) return needed;
  bool aligned = problem.channels * sizeof(T) % 16 == 0;
  for (const void* pointer : pointers) aligned &= is_aligned(pointer);
  const auto kernel = aligned ? wide : narrow;
  const int most = smaller(
      kMaxBlocks, resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, 0));
  const int64_t wanted = blocks_wanted(problem.rows.capacity, problem.channels);
  Workspace space(workspace);
  launch_cooperative(context, kernel, int(smaller<int64_t>(most, wanted)), kThreads, 0,
                     lay_out(space));
  return 0;
}

int64_t batch_norm(const Context& context, Array x, Array count, Array gamma, Array beta,
                   Array mean, Array variance, Array batches, double momentum, double epsilon,
                   bool from_batch, Array residual, bool relu, Array out, Array saved,
                   Array workspace) {
  int64_t needed = 0;
  dispatch_floating(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const NormForward<T> problem(x, count, gamma, beta, mean, variance, batches, momentum, epsilon,
                                 from_batch, residual, relu, out, saved);
    needed = run<T>(context, problem, workspace, {x.data, residual.data, out.data, saved.data},
                    forward_kernel<T, 16 / sizeof(T)>, forward_kernel<T, 1>);
  });
  return needed;
}
TS3D_EXPORT(batch_norm);

int64_t batch_norm_grad(const Context& context, Array out_grad, Array x, Array out, Array count,
                        Array saved, bool from_batch, bool relu, Array x_grad, Array residual_grad,
                        Array gamma_grad, Array beta_grad, Array out_again, Array workspace) {
  int64_t needed = 0;
  dispatch_floating(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const NormBackward<T> problem(out_grad, x, out, count, saved, from_batch, relu, x_grad,
                                  residual_grad, gamma_grad, beta_grad, out_again);
    needed = run<T>(context, problem, workspace,
                    {out_grad.data, x.data, out.data, saved.data, x_grad.data, residual_grad.data,
                     out_again.data},
                    backward_kernel<T, 16 / sizeof(T)>, backward_kernel<T, 1>);
  });
  return needed;
}
TS3D_EXPORT(batch_norm_grad);

}  // namespace
}  // namespace ts3d
