// Batch norm + residual + ReLU, forward and backward, each in one launch: column sums,
// a warp a channel to settle them, then the elementwise pass. A thread keeps the same 16 bytes of
// channels throughout, so their constants stay in registers. The last pass runs backwards through
// the rows, to find the most recent ones still in L2. Sums are added in a fixed order,
// and in float32 unless the rows are float64, which most cards compute at 1/64 of the rate.
#include "core/block.cuh"
#include "core/grid.cuh"
#include "core/vector.cuh"
#include "norm/batch_norm.h"
#include "norm/kernels.h"

namespace ts3d {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxBlocks = 264;

// What the forward pass gathers of some rows of a channel. Unlike sums of squares, these merge
// without cancelling. The mean is relative to the first row of all.
template <typename Sum>
struct Spread {
  Sum count, mean, squares;  // the squares are about the mean

  __device__ Spread merged(const Spread& other) const {
    const Sum both = count + other.count, gap = other.mean - mean;
    const Sum share = quick_quotient(other.count, larger(both, Sum(1)));
    return {both, fma(gap, share, mean), fma(gap * share, gap * count, squares + other.squares)};
  }
  __device__ Spread of_lane(int lane) const {
    return {__shfl_sync(kFullWarp, count, lane), __shfl_sync(kFullWarp, mean, lane),
            __shfl_sync(kFullWarp, squares, lane)};
  }
  static __device__ float quick_quotient(float a, float b) { return __fdividef(a, b); }
  static __device__ double quick_quotient(double a, double b) { return a / b; }
};

// What the backward pass gathers: the sums of the gradient g and of g * (x - mean).
template <typename Sum>
struct alignas(2 * sizeof(Sum)) GradientSums {
  Sum plain, products;

  __device__ GradientSums merged(const GradientSums& other) const {
    return {plain + other.plain, products + other.products};
  }
  __device__ GradientSums of_lane(int lane) const {
    return {__shfl_sync(kFullWarp, plain, lane), __shfl_sync(kFullWarp, products, lane)};
  }
};

template <typename Problem, typename Partial>
struct Parameters {
  Problem problem;
  Partial* partials;                 // [channels, blocks]
  typename Problem::Sum* constants;  // [2, channels]: the backward pass's offset and slope
};

TS3D_HD int64_t blocks_wanted(int64_t rows, int channels) {
  return rows * channels / (16 * kThreads) + 1;
}

// The last pass runs backwards, and leaves L2 to the rows that it has yet to read.
enum class Pass { First, Last };

// A thread's share of one band of columns: kWidth channels of every `row_step`-th row.
template <int kWidth>
struct Share {
  int block, first_channel, columns, lanes, channel;
  int64_t first_row, row_step, rows;

  __device__ Share(int block, int band_start, int channels, int64_t count)
      : block(block), first_channel(band_start) {
    columns = smaller((channels - band_start) / kWidth, int(kThreads));
    lanes = kThreads / columns;
    channel = band_start + threadIdx.x % columns * kWidth;
    first_row = block * lanes + threadIdx.x / columns;
    // By the rows in use and not by the grid, so that padding changes no bit of the sums.
    const int blocks = int(smaller<int64_t>(gridDim.x, blocks_wanted(count, channels)));
    row_step = blocks * lanes;
    const bool busy = block < blocks && threadIdx.x < lanes * columns && first_row < count;
    rows = busy ? uint32_t(count - 1 - first_row) / uint32_t(row_step) + 1 : 0;
  }

  // Calls `use(offset, rows)` with the thread's part of each row of some tensors, or zeros for one
  // that is null. A batch's loads are all in flight together: a branch between them, or unpacking
  // a load before the next is issued, would make each wait for the one before.
  template <Pass kPass, int kBatch, typename T, int kCount, typename Use>
  __device__ __forceinline__ void for_each_row(const T* const (&tensors)[kCount], int channels,
                                               Use&& use) const {
    using Words = WordsOf<T, kWidth>;
    const int64_t step = (kPass == Pass::Last ? -row_step : row_step) * channels;
    int64_t offset = first_row * channels + channel - (kPass == Pass::Last ? (rows - 1) * step : 0);
    for (int left = int(rows); left > 0; left -= kBatch, offset += kBatch * step) {
      Words words[kBatch][kCount] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kCount; ++i) {
        const T* source = tensors[i % kCount] + offset + i / kCount * step;
        const bool present = i / kCount < left && tensors[i % kCount];
        Words& own = words[i / kCount][i % kCount];
        if constexpr (sizeof(Words) == 16) {
          constexpr Reads kReads = kPass == Pass::Last ? Reads::LastTime : Reads::Plain;
          reinterpret_cast<uint4&>(own) = load_piece<kReads>(source, present);
        } else if (present) {
          own = *reinterpret_cast<const Words*>(source);
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (b < left) use(offset + b * step, reinterpret_cast<const Vector<T, kWidth>*>(words[b]));
      }
    }
  }

  // Merges the block's sums of each channel into partials[channel][block].
  template <typename Partial>
  __device__ void publish(const Partial (&sums)[kWidth], Partial* partials) const {
    extern __shared__ uint4 staged[];  // [lanes, band], with gaps against bank conflicts
    const auto at = [](int i) -> Partial& { return reinterpret_cast<Partial*>(staged)[i + i / 8]; };
    if (first_channel) __syncthreads();
#pragma unroll
    for (int i = 0; i < kWidth; ++i) at(threadIdx.x * kWidth + i) = sums[i];
    const auto add_every = [&](int first, int step, int end) {
      Partial total = {};
#pragma unroll 4
      for (int i = first; i < end; i += step) total = total.merged(at(i));
      return total;
    };
    const int band = columns * kWidth, parts = smaller(larger(kThreads / band, 1), lanes);
    __syncthreads();
    if (parts > 1) {
      if (threadIdx.x < band * parts)
        at(threadIdx.x) = add_every(threadIdx.x, band * parts, band * lanes);
      __syncthreads();
    }
    for (int c = threadIdx.x; c < band; c += kThreads) {
      partials[int64_t(first_channel + c) * gridDim.x + block] =
          add_every(c, band, band * (parts > 1 ? parts : lanes));
    }
  }
};

// The step in which a block calls `body` on its share of each band.
template <int kWidth, typename Body>
__device__ __forceinline__ auto for_each_band(int channels, int64_t count, const Body& body) {
  return [=, &body](int block) {
    for (int band = 0; band < channels; band += kThreads * kWidth)
      body(Share<kWidth>(block, band, channels, count));
  };
}

// Calls `settle(job, channel, total)` for each of a channel's jobs, each in a warp of its own.
template <int kJobs, typename Partial, typename Settle>
__device__ void settle_channels(int own_block, const Partial* partials, int channels, bool summed,
                                Settle&& settle) {
  for (int64_t task = threadIdx.x / 32 * gridDim.x + own_block; task < int64_t(kJobs) * channels;
       task += kThreads / 32 * gridDim.x) {
    const int64_t c = task / kJobs;
    Partial total = {};
#pragma unroll
    for (int base = 0; base < kMaxBlocks; base += 32) {
      const int block = base + lane_id();
      total =
          total.merged(summed && block < gridDim.x ? partials[c * gridDim.x + block] : Partial{});
    }
    for (int offset = 16; offset; offset >>= 1)
      total = total.merged(total.of_lane(lane_id() ^ offset));
    if (lane_id() == 0) settle(int(task % kJobs), int(c), total);
  }
}

// The layer's own tensors have long left the cache, and the whole grid would wait for each.
__device__ void prefetch_channels(const AnyFloats& values, int channels) {
  const int c = threadIdx.x * 16;
  if (blockIdx.x || !values || c >= channels) return;
  values.with_elements(
      [&](const auto* elements) { asm volatile("prefetch.global.L2 [%0];" ::"l"(elements + c)); });
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const Parameters<NormForward<T>, Spread<Accumulator<T>>> all, int slot) {
  using Sum = Accumulator<T>;
  using Values = Vector<T, kWidth>;
  const NormForward<T>& p = all.problem;
  const int64_t count = p.rows.count();
  const int channels = p.channels;
  prefetch_channels(p.gamma, channels);
  prefetch_channels(p.beta, channels);
  prefetch_channels(p.running_mean, channels);
  prefetch_channels(p.running_variance, channels);
  const Grid grid(slot);
  if (grid.is_late()) return;

  const auto sum_band = [&](const Share<kWidth>& share) {
    // A thread sums about its own first row, which keeps its few squares from cancelling.
    Sum origin[kWidth] = {}, sums[kWidth] = {}, squares[kWidth] = {};
    const Values common = share.rows ? load_vector<kWidth>(p.x + share.channel) : Values{};
    bool is_first = true;
    share.template for_each_row<Pass::First, 8>({p.x}, channels, [&](int64_t, const Values* x) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        if (is_first) origin[c] = Sum(x->at[c]);
        const Sum value = Sum(x->at[c]) - origin[c];
        sums[c] += value;
        squares[c] = fma(value, value, squares[c]);
      }
      is_first = false;
    });
    Spread<Sum> totals[kWidth];
    const Sum rows = Sum(share.rows), per_row = share.rows ? 1 / rows : 0;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      const Sum mean = sums[c] * per_row;
      totals[c] = {rows, origin[c] - Sum(common.at[c]) + mean,
                   relu(fma(-mean, sums[c], squares[c]))};
    }
    share.publish(totals, all.partials);
  };
  if (p.from_batch) grid.step(for_each_band<kWidth>(channels, count, sum_band));

  const auto settle = [&](int job, int c, const Spread<Sum>& total) {
    Moments<Sum> moments = {};
    if (!p.from_batch) {
      moments = p.template running_moments<Sum>(c);
    } else if (count > 0) {
      moments = {Sum(p.x[c]) + total.mean, total.squares / Sum(count)};
    }
    job ? p.track_channel(c, count, moments) : p.save_channel(c, moments);
  };
  grid.step(
      [&](int block) { settle_channels<2>(block, all.partials, channels, p.from_batch, settle); });
  if (grid.is_leader()) p.count_batch(count);

  const auto write_band = [&](const Share<kWidth>& share) {
    Sum mean[kWidth], scale[kWidth], beta[kWidth];
    load_widened(p.saved.mean + share.channel, mean);
    load_widened(p.saved.scale + share.channel, scale);
    load_widened(p.saved.beta + share.channel, beta);
    const auto write_row = [&](int64_t offset, const Values* row) {
      Sum out[kWidth];
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        out[c] = fma(Sum(row[0].at[c]) - mean[c], scale[c], beta[c]) + Sum(row[1].at[c]);
        if (p.relu) out[c] = relu(out[c]);
      }
      store_narrowed(p.out + offset, out);
    };
    share.template for_each_row<Pass::Last, 4>({p.x, p.residual}, channels, write_row);
  };
  grid.finish(for_each_band<kWidth>(channels, count, write_band));
}

// Calls `use(offset, gradient before the ReLU, x - mean)` for each row of a share.
template <Pass kPass, typename T, int kWidth, typename Use>
__device__ __forceinline__ void for_each_gated_row(const NormBackward<T>& p,
                                                   const Share<kWidth>& share, Use&& use) {
  using Sum = Accumulator<T>;
  Sum mean[kWidth], scale[kWidth], beta[kWidth];
  load_widened(p.saved.mean + share.channel, mean);
  load_widened(p.saved.scale + share.channel, scale);
  load_widened(p.saved.beta + share.channel, beta);
  const auto gate_row = [&](int64_t offset, const Vector<T, kWidth>* row) {
    const auto &grad = row[0], &x = row[1], &out = row[2];
    Sum gated[kWidth], centred[kWidth], outputs[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      centred[c] = Sum(x.at[c]) - mean[c];
      const Sum output = p.out ? Sum(out.at[c]) : fma(centred[c], scale[c], beta[c]);
      gated[c] = p.relu && output <= 0 ? Sum(0) : Sum(grad.at[c]);
      outputs[c] = p.relu ? relu(output) : output;
    }
    if (kPass == Pass::Last && p.out_again) store_narrowed(p.out_again + offset, outputs);
    use(offset, gated, centred, scale);
  };
  share.template for_each_row<kPass, 3>({p.out_grad, p.x, p.out}, p.channels, gate_row);
}

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const Parameters<NormBackward<T>, GradientSums<Accumulator<T>>> all, int slot) {
  using Sum = Accumulator<T>;
  const NormBackward<T>& p = all.problem;
  const int64_t count = p.rows.count();
  const int channels = p.channels;
  Sum* constants = all.constants;
  const Grid grid(slot);
  if (grid.is_late()) return;

  const auto sum_band = [&](const Share<kWidth>& share) {
    Sum sums[kWidth] = {}, products[kWidth] = {};
    for_each_gated_row<Pass::First>(p, share, [&](int64_t, auto& gated, auto& centred, auto&) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) {
        sums[c] += gated[c];
        products[c] = fma(gated[c], centred[c], products[c]);
      }
    });
    GradientSums<Sum> totals[kWidth];
#pragma unroll
    for (int c = 0; c < kWidth; ++c) totals[c] = {sums[c], products[c]};
    share.publish(totals, all.partials);
  };
  grid.step(for_each_band<kWidth>(channels, count, sum_band));

  const auto settle = [&](int, int c, GradientSums<Sum> total) {
    p.settle_channel(c, count, total.plain, total.products, constants[c], constants[channels + c]);
  };
  grid.step([&](int block) { settle_channels<1>(block, all.partials, channels, true, settle); });

  const auto write_band = [&](const Share<kWidth>& share) {
    Sum offset[kWidth], slope[kWidth];
    load_widened(constants + share.channel, offset);
    load_widened(constants + channels + share.channel, slope);
    for_each_gated_row<Pass::Last>(
        p, share, [&](int64_t at, auto& gated, auto& centred, auto& scale) {
          if (p.residual_grad) store_narrowed(p.residual_grad + at, gated);
#pragma unroll
          for (int c = 0; c < kWidth; ++c) {
            gated[c] = scale[c] * fma(-slope[c], centred[c], gated[c] - offset[c]);
          }
          store_narrowed(p.x_grad + at, gated);
        });
  };
  grid.finish(for_each_band<kWidth>(channels, count, write_band));
}

// Takes the kernel with 16-byte accesses if the channel count and every pointer allow it.
template <typename T, typename Problem, typename Partial>
void run(const Context& context, const Problem& problem,
         std::initializer_list<const void*> pointers,
         void (*wide)(Parameters<Problem, Partial>, int),
         void (*narrow)(Parameters<Problem, Partial>, int)) {
  const auto lay_out = [&](Workspace& space) {
    const int64_t channels = problem.channels;
    return Parameters<Problem, Partial>{problem, space.take<Partial>(channels * kMaxBlocks),
                                        space.take<Accumulator<T>>(2 * channels)};
  };
  bool aligned = problem.channels * sizeof(T) % 16 == 0;
  for (const void* pointer : pointers) aligned &= is_aligned(pointer);
  const auto kernel = aligned ? wide : narrow;
  const int width = aligned ? 16 / sizeof(T) : 1;
  const int shared_bytes = kThreads * width * 9 / 8 * sizeof(Partial);
  const int most = smaller(
      kMaxBlocks,
      resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, shared_bytes));
  const int64_t wanted = blocks_wanted(problem.rows.capacity, problem.channels);
  launch_in_steps(context, kernel, int(smaller<int64_t>(most, wanted)), kThreads, shared_bytes,
                  in_scratch(context, lay_out));
}

}  // namespace

void batch_norm(const Context& context, Array x, Array count, Array gamma, Array beta, Array mean,
                Array variance, Array batches, double momentum, double epsilon, bool from_batch,
                Array residual, bool relu, Array out, Array saved) {
  dispatch_floating(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const NormForward<T> problem(x, count, gamma, beta, mean, variance, batches, momentum, epsilon,
                                 from_batch, residual, relu, out, saved);
    run<T>(context, problem, {x.data, residual.data, out.data, saved.data},
           forward_kernel<T, 16 / sizeof(T)>, forward_kernel<T, 1>);
  });
}
TS3D_EXPORT(batch_norm);

void batch_norm_grad(const Context& context, Array out_grad, Array x, Array out, Array count,
                     Array saved, bool from_batch, bool relu, Array x_grad, Array residual_grad,
                     Array gamma_grad, Array beta_grad, Array out_again) {
  dispatch_floating(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const NormBackward<T> problem(out_grad, x, out, count, saved, from_batch, relu, x_grad,
                                  residual_grad, gamma_grad, beta_grad, out_again);
    run<T>(context, problem,
           {out_grad.data, x.data, out.data, saved.data, x_grad.data, residual_grad.data,
            out_again.data},
           backward_kernel<T, 16 / sizeof(T)>, backward_kernel<T, 1>);
  });
}
TS3D_EXPORT(batch_norm_grad);

}  // namespace ts3d
