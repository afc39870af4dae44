// RoI point pooling, from the pairs of points and boxes. A box with n points fills slot s with its
// point s mod n. A thread takes a run of channels.
#include "common/channel_runs.h"
#include "common/for_each.h"
#include "common/pairs_by_bin.h"
#include "common/roi_kernels.h"

namespace ts3d {

// Fills `indices` [boxes, slots] and `empty` [boxes], and for the backward pass each box's `counts`
// and each pair's `ranks` in its box.
void cycle_points(const Context& context, Array targets, Array sources, Array workspace,
                  Array indices, Array empty, Array counts, Array ranks) {
  const int64_t boxes = indices.size(0), slots = indices.size(1), count = targets.numel();
  TS3D_REQUIRE(slots <= INT32_MAX);
  int64_t* points = indices.as<int64_t>({boxes, slots});
  bool* is_empty = empty.as<bool>({boxes});
  int32_t* held = counts.as<int32_t>({boxes});
  const PairsByBin lists(Workspace(workspace), count, boxes);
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

template <typename T>
void copy_rows(const Context& context, const Array& values, const Array& indices,
               const Array& out) {
  const int64_t rows = values.size(0), channels = values.size(1);
  const T* source = values.as<T>({rows, channels});
  const int64_t* row_of = indices.as<int64_t>();
  T* target = out.as<T>({indices.size(0), indices.size(1), channels});
  const ChannelRuns runs(channels, {source, target});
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
    copy_rows<typename decltype(type)::type>(context, values, indices, out);
  });
}
TS3D_EXPORT(fill_slots);

// Which slots each pair fills.
struct Cycles {
  int64_t count, boxes, slots;
  const int32_t *box_of, *rank_of, *held;

  struct Slots {
    int64_t first, step, end;  // rows of [boxes * slots]
    TS3D_HD bool repeat() const { return first + step < end; }
  };

  TS3D_HD Slots slots_of(int64_t pair) const {
    const int64_t box = box_of[pair], rank = rank_of[pair];
    if (uint64_t(box) >= uint64_t(boxes) || rank < 0) return {0, 1, 0};
    return {box * slots + rank, larger(held[box], 1), (box + 1) * slots};
  }
};

// Repeats are added up first, pair by pair: a far point can fill every slot of many boxes.
template <typename T>
void add_slots(const Context& context, Cycles cycles, const T* grad, const int64_t* offsets,
               int64_t points, ChannelRuns runs, Accumulator<T>* folded, T* out) {
  using Sum = Accumulator<T>;
  const auto fold = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const Cycles::Slots own = cycles.slots_of(digits.rest);
    if (!own.repeat()) return;
    const int repeats = 1 + int(own.end - 1 - own.first) / int(own.step);
    Run<Sum> sums = {}, values;
    TS3D_UNROLL(8)
    for (int turn = 0; turn < repeats; ++turn) {
      runs.load(grad, own.first + turn * own.step, run, values);
      for (int i = 0; i < ChannelRuns::kLength; ++i) sums[i] += values[i];
    }
    runs.store(folded, digits.rest, run, sums);
  };
  const auto collect = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const int64_t end = smaller(offsets[digits.rest + 1], cycles.count);
    Run<Sum> sums = {}, values;
    for (int64_t pair = larger<int64_t>(offsets[digits.rest], 0); pair < end; ++pair) {
      const Cycles::Slots own = cycles.slots_of(pair);
      if (own.first >= own.end) continue;
      own.repeat() ? runs.load(folded, pair, run, values) : runs.load(grad, own.first, run, values);
      for (int i = 0; i < ChannelRuns::kLength; ++i) sums[i] += values[i];
    }
    runs.store(out, digits.rest, run, sums);
  };
  for_each(context, cycles.count * runs.count, fold, 1024);
  for_each(context, points * runs.count, collect, 1024);
}

// `out` [points, channels] is the sum of `grad` over the slots that hold each point. `folded`
// [pairs, channels] is a workspace.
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
    add_slots(context, cycles, grad.as<T>({boxes, slots, channels}),
              offsets.as<int64_t>({points + 1}), points,
              ChannelRuns(channels, {grad.data, folded.data, out.data}),
              folded.as<Accumulator<T>>({count, channels}), out.as<T>({points, channels}));
  });
}
TS3D_EXPORT(uncycle);

}  // namespace ts3d
