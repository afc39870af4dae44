// The core of RoI grid pooling, with no [queries, k, channels] tensor:
//
//   out[query, level, c] = relu(max of feats[row, c] + affine[level, c] . (offset, 1))
//
// The maximum is over the neighbours. A query with none has one of zero features and zero offset.
#include "boxes/grid_neighbour.h"
#include "boxes/roi_kernels.h"
#include "core/channel_runs.h"
#include "core/device_memory.h"
#include "core/latency.h"

namespace ts3d {
namespace {

// What `winners` holds where it names no slot.
constexpr uint8_t kNoNeighbour = 254, kCutOff = 255;

}  // namespace

template <typename T>
struct alignas(16) Terms {
  T at[4];
};

// Fused only on CUDA: baseline x86-64 would make it a library call.
template <typename T>
TS3D_HD T multiply_add(T a, T b, T c) {
#ifdef __CUDA_ARCH__
  return std::fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <typename Real>
struct Neighbourhoods {
  int levels, k, channels;
  int64_t queries, row_count;
  const GridNeighbour<Real>* lists;  // [levels, k, queries]

  Neighbourhoods(const Array& lists, int64_t row_count, int64_t channels)
      : levels(int(lists.size(0))),
        k(int(lists.size(1))),
        channels(int(channels)),
        queries(lists.size(2)),
        row_count(row_count),
        lists(GridNeighbour<Real>::all_of(lists, levels, k, queries)) {
    TS3D_REQUIRE(k >= 1 && k <= kNoNeighbour && channels <= INT32_MAX && queries <= INT32_MAX);
  }

  TS3D_HD const GridNeighbour<Real>* entry(int level, int slot, int64_t query) const {
    return lists + (int64_t(level) * k + slot) * queries + query;
  }
  TS3D_HD bool is_row(int32_t row) const { return row >= 0 && row < row_count; }
};

template <typename T, typename Runs>
void pool_neighbours(const Context& context, Runs runs, Neighbourhoods<Accumulator<T>> near,
                     const T* feats, const Accumulator<T>* affine, T* out, uint8_t* winners) {
  using Sum = Accumulator<T>;
  const auto pool = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const int64_t query = digits.take(int(near.queries));
    const int level = int(digits.rest);
    const Terms<Sum>* maps = reinterpret_cast<const Terms<Sum>*>(affine) + runs.offset(level, run);
    Run<Sum> terms[4], best = {};
    Run<int> slots;
    for (int i = 0; i < kRunLength; ++i) {
      const Terms<Sum> own = maps[smaller(i, runs.length(run) - 1)];
      for (int term = 0; term < 4; ++term) terms[term][i] = own.at[term];
      slots[i] = kNoNeighbour;
    }
    for (int slot = run; kBatch > 1 && slot < near.k; slot += runs.count)
      prefetch(near.entry(level, slot, query));
    for (int first = 0; first < near.k; first += kBatch) {
      GridNeighbour<Sum> found[kBatch];
      TS3D_UNROLL(kBatch)
      for (int b = 0; b < kBatch; ++b)
        found[b] = *near.entry(level, smaller(first + b, near.k - 1), query);
      if (!near.is_row(found[0].row)) break;
      Run<Sum> values[kBatch];
      bool used = true;
      TS3D_UNROLL(kBatch)
      for (int b = 0; b < kBatch; ++b) {
        // Past the list's end this takes an earlier entry again, which cannot win twice.
        used &= near.is_row(found[b].row);
        if (!used) found[b] = found[0];
        runs.load(feats, found[b].row, run, values[b]);
      }
      TS3D_UNROLL(kBatch)
      for (int b = 0; b < kBatch; ++b) {
        for (int i = 0; i < kRunLength; ++i) {
          Sum value = values[b][i];
          for (int axis = 0; axis < 3; ++axis)
            value = multiply_add(terms[axis][i], found[b].offset[axis], value);
          if ((first + b == 0) | beats(value, best[i])) best[i] = value, slots[i] = first + b;
        }
      }
      if (!used) break;
    }
    for (int i = 0; i < kRunLength; ++i) {
      best[i] = relu(best[i] + terms[3][i]);
      if (best[i] == 0) slots[i] = kCutOff;
    }
    runs.store(out, query * near.levels + level, run, best);
    runs.store(winners, query * near.levels + level, run, slots);
  };
  TS3D_REQUIRE(reinterpret_cast<uintptr_t>(affine) % alignof(Terms<Sum>) == 0);
  for_each_with<64>(context, near.queries * near.levels * runs.count, pool, 256);
}

void grid_pool(const Context& context, Array feats, Array affine, Array lists, Array out,
               Array winners) {
  dispatch_floating(feats.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using Sum = Accumulator<T>;
    const Neighbourhoods<Sum> near(lists, feats.size(0), feats.size(1));
    const auto pooled = {near.queries, int64_t(near.levels) * near.channels};
    with_runs(near.channels, {feats.data, out.data, winners.data}, [&](auto runs) {
      pool_neighbours(context, runs, near, feats.as<T>({near.row_count, near.channels}),
                      affine.as<Sum>({near.levels, near.channels, 4}), out.as<T>(pooled),
                      winners.as<uint8_t>(pooled));
    });
  });
}
TS3D_EXPORT(grid_pool);

template <typename T>
void route_gradients(const Context& context, Neighbourhoods<Accumulator<T>> near, const T* grad,
                     const uint8_t* winners, int64_t chunks, Accumulator<T>* partial_sums,
                     Accumulator<T>* feats_grad, int64_t* routes) {
  using Sum = Accumulator<T>;
  const int64_t chunk_size = chunks ? ceil_div(near.queries, chunks) : 0;
  const auto route = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int channel = digits.take(near.channels), level = digits.take(near.levels);
    const int64_t begin = digits.rest * chunk_size, end = smaller(begin + chunk_size, near.queries);
    Sum sums[4] = {};
    const int64_t width = int64_t(near.levels) * near.channels,
                  own = int64_t(level) * near.channels + channel;
    for (int64_t first = begin; first < end; first += kBatch) {
      int slots[kBatch];
      GridNeighbour<Sum> found[kBatch];
      Sum values[kBatch];
      TS3D_UNROLL(kBatch)
      for (int b = 0; b < kBatch; ++b) {
        const int64_t query = smaller(first + b, end - 1);
        slots[b] = winners[query * width + own], values[b] = grad[query * width + own];
        found[b] = *near.entry(level, slots[b] < near.k ? slots[b] : 0, query);
      }
      TS3D_UNROLL(kBatch)
      for (int b = 0; b < kBatch; ++b) {
        if (first + b >= end || slots[b] == kCutOff) continue;
        sums[3] += values[b];
        if (slots[b] >= near.k || !near.is_row(found[b].row)) continue;
        for (int axis = 0; axis < 3; ++axis) sums[axis] += values[b] * found[b].offset[axis];
        if (routes) {
          routes[(first + b) * width + own] = found[b].row;
        } else {
          add_to(feats_grad + int64_t(found[b].row) * near.channels + channel, values[b]);
        }
      }
    }
    for (int term = 0; term < 4; ++term) partial_sums[4 * task + term] = sums[term];
  };
  for_each_with<64>(context, chunks * near.levels * near.channels, route, 256);
}

// `partial_sums` [chunks, levels, channels, 4] add up to the gradient of `affine`. The features'
// is added up in `feats_grad` with atomics, unless `routes` is given to receive each winner's row.
void grid_pool_backward(const Context& context, Array grad, Array winners, Array lists,
                        Array partial_sums, Array feats_grad, Array routes) {
  require(routes || context.device >= 0, "the CPU kernel needs routes");
  dispatch_floating(grad.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using Sum = Accumulator<T>;
    const Neighbourhoods<Sum> near(lists, feats_grad.size(0), feats_grad.size(1));
    const auto pooled = {near.queries, int64_t(near.levels) * near.channels};
    const int64_t chunks = partial_sums.size(0);
    Sum* sums = feats_grad.as<Sum>({near.row_count, near.channels});
    clear(context, sums, sums + feats_grad.numel());
    route_gradients(context, near, grad.as<T>(pooled), winners.as<uint8_t>(pooled), chunks,
                    partial_sums.as<Sum>({chunks, near.levels, near.channels, 4}), sums,
                    routes.optional<int64_t>(pooled));
  });
}
TS3D_EXPORT(grid_pool_backward);

}  // namespace ts3d
