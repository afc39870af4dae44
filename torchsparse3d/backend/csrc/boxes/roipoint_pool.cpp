// RoI point pooling, from the pairs of points and boxes. A box with n points fills slot s with its
// point s mod n. A thread takes a run of channels.
#include "boxes/pairs_by_bin.h"
#include "boxes/roi_kernels.h"
#include "core/channel_runs.h"
#include "core/latency.h"

namespace ts3d {

// Fills `indices` [boxes, slots] and `empty` [boxes], and for the backward pass each box's `counts`
// and each pair's `ranks` in its box.
void cycle_points(const Context& context, Array targets, Array sources, Array indices, Array empty,
                  Array counts, Array ranks) {
  const int64_t boxes = indices.size(0), slots = indices.size(1), count = targets.numel();
  TS3D_REQUIRE(slots <= INT32_MAX);
  int64_t* points = indices.as<int64_t>({boxes, slots});
  bool* is_empty = empty.as<bool>({boxes});
  int32_t* held = counts.as<int32_t>({boxes});
  const auto lists = PairsByBin::make(context, count, boxes);
  lists.fill(context, targets.as<int32_t>({count}), sources.as<int32_t>({count}), INT32_MAX,
             int32_t(slots), ranks.as<int32_t>({count}));
  const auto pick = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int slot = digits.take(int(slots));
    const PairsByBin::Bin box = lists.bins[digits.rest];
    points[task] = box.count ? lists.members[box.first + slot % box.count].source : -1;
    if (slot == 0) held[digits.rest] = box.count, is_empty[digits.rest] = box.count == 0;
  };
  for_each(context, boxes * slots, pick);
}
TS3D_EXPORT(cycle_points);

template <typename T, typename Runs>
void copy_rows(const Context& context, Runs runs, const Array& values, const Array& indices,
               const Array& out) {
  const int64_t rows = values.size(0), channels = values.size(1);
  const T* source = values.as<T>({rows, channels});
  const int64_t* row_of = indices.as<int64_t>();
  T* target = out.as<T>({indices.size(0), indices.size(1), channels});
  const auto copy = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const int64_t row = row_of[digits.rest];
    Run<Accumulator<T>> part = {};
    if (uint64_t(row) < uint64_t(rows)) runs.load(source, row, run, part);
    runs.store(target, digits.rest, run, part);
  };
  for_each(context, indices.size(0) * indices.size(1) * runs.count, copy);
}

// `out` is [boxes, slots, channels], with zeros where an index is no row.
void fill_slots(const Context& context, Array values, Array indices, Array out) {
  dispatch_floating(values.dtype, [&](auto type) {
    with_runs(values.size(1), {values.data, out.data}, [&](auto runs) {
      copy_rows<typename decltype(type)::type>(context, runs, values, indices, out);
    });
  });
}
TS3D_EXPORT(fill_slots);

constexpr int kShortRows = 48;  // mirrored in backend/pairs.py

// Which slots each pair fills.
struct Cycles {
  int64_t count, boxes, slots;
  const int32_t *box_of, *rank_of, *held;

  // How many rows a box's slots are first added into, or 0 if that would gain nothing.
  TS3D_HD int short_rows(int64_t box) const {
    const int points = held[box];
    return points > 0 && 2 * points <= kShortRows && slots > kShortRows
               ? kShortRows / points * points
               : 0;
  }
};

template <typename Runs, typename T, typename Sum>
TS3D_HD void add_rows(Runs runs, const T* rows, int64_t first, int64_t step, int64_t end, int run,
                      Run<Sum>& sums) {
  for (; first < end; first += kBatch * step) {
    Run<Sum> values[kBatch] = {};
    TS3D_UNROLL(kBatch)
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * step < end) runs.load(rows, first + b * step, run, values[b]);
    }
    TS3D_UNROLL(kBatch)
    for (int b = 0; b < kBatch; ++b) {
      for (int i = 0; i < kRunLength; ++i) sums[i] += values[b][i];
    }
  }
}

// A far point can fill every slot of many boxes, so the sum has three steps, each of short lists:
// the slots of a box with few points are cut down to whole cycles that fit in kShortRows, then
// added up for each pair, and then for each point.
template <typename T, typename Runs>
void add_slots(const Context& context, Cycles cycles, const T* grad, const int64_t* offsets,
               int64_t points, Runs runs, Accumulator<T>* folded, T* out) {
  using Sum = Accumulator<T>;
  Sum* shortened = folded + cycles.count * runs.channels;
  const auto shorten = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count), row = digits.take(kShortRows);
    const int rows = cycles.short_rows(digits.rest);
    if (row >= rows) return;
    Run<Sum> sums = {};
    add_rows(runs, grad + digits.rest * cycles.slots * runs.channels, row, rows, cycles.slots, run,
             sums);
    runs.store(shortened, digits.rest * kShortRows + row, run, sums);
  };
  const auto fold = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const int64_t box = cycles.box_of[digits.rest], rank = cycles.rank_of[digits.rest];
    Run<Sum> sums = {};
    if (uint64_t(box) < uint64_t(cycles.boxes) && rank >= 0) {
      const int step = larger(cycles.held[box], 1);
      if (const int rows = cycles.short_rows(box)) {
        add_rows(runs, shortened + box * kShortRows * runs.channels, rank, step, rows, run, sums);
      } else {
        add_rows(runs, grad + box * cycles.slots * runs.channels, rank, step, cycles.slots, run,
                 sums);
      }
    }
    runs.store(folded, digits.rest, run, sums);
  };
  const auto collect = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const int64_t first = larger<int64_t>(offsets[digits.rest], 0);
    const int64_t end = smaller(offsets[digits.rest + 1], cycles.count);
    Run<Sum> sums = {};
    add_rows(runs, folded, first, 1, end, run, sums);
    runs.store(out, digits.rest, run, sums);
  };
  for_each_with<48>(context, cycles.boxes * kShortRows * runs.count, shorten, 1024);
  for_each_with<48>(context, cycles.count * runs.count, fold, 1024);
  for_each_with<56>(context, points * runs.count, collect, 1024);
}

// `out` [points, channels] is the sum of `grad` over the slots that hold each point. `folded`
// [pairs + boxes * kShortRows, channels] is a workspace.
void uncycle(const Context& context, Array grad, Array offsets, Array targets, Array counts,
             Array ranks, Array folded, Array out) {
  const int64_t boxes = grad.size(0), slots = grad.size(1), channels = grad.size(2);
  const int64_t count = targets.numel(), points = out.size(0);
  TS3D_REQUIRE(slots <= INT32_MAX);
  const Cycles cycles{count,
                      boxes,
                      slots,
                      targets.as<int32_t>({count}),
                      ranks.as<int32_t>({count}),
                      counts.as<int32_t>({boxes})};
  dispatch_floating(grad.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    with_runs(channels, {grad.data, folded.data, out.data}, [&](auto runs) {
      add_slots(context, cycles, grad.as<T>({boxes, slots, channels}),
                offsets.as<int64_t>({points + 1}), points, runs,
                folded.as<Accumulator<T>>({count + boxes * kShortRows, channels}),
                out.as<T>({points, channels}));
    });
  });
}
TS3D_EXPORT(uncycle);

}  // namespace ts3d
