// RoI point pooling, from the pairs of points and boxes sorted by box. A box with n points fills
// slot s with its point s mod n.
#include "common/for_each.h"
#include "common/roi_kernels.h"

namespace ts3d {

// `members` is each box's points, from `starts[box]` on.
void cycle_points(const Context& context, Array members, Array starts, Array out) {
  const int64_t boxes = out.size(0), slots = out.size(1), count = members.numel();
  const int32_t* points = members.as<int32_t>({count});
  const int64_t* bounds = starts.as<int64_t>({boxes + 1});
  int64_t* indices = out.as<int64_t>({boxes, slots});
  const auto pick = TS3D_LAMBDA(int64_t task) {
    const int64_t box = task / slots, begin = larger<int64_t>(bounds[box], 0);
    const int64_t held = smaller(bounds[box + 1], count) - begin;
    indices[task] = held > 0 ? points[begin + task % slots % held] : -1;
  };
  for_each(context, boxes * slots, pick);
}
TS3D_EXPORT(cycle_points);

template <typename T>
void add_repeats(const Context& context, const Array& grad, const Array& sorted_boxes,
                 const Array& starts, const Array& order, const Array& out) {
  using Sum = Accumulator<T>;
  const int64_t boxes = grad.size(0), slots = grad.size(1), channels = grad.size(2);
  const int64_t count = order.numel();
  TS3D_REQUIRE(channels <= INT32_MAX);
  const T* values = grad.as<T>({boxes, slots, channels});
  const int32_t* box_of = sorted_boxes.as<int32_t>({count});
  const int64_t* bounds = starts.as<int64_t>({boxes + 1});
  const int64_t* pair_of = order.as<int64_t>({count});
  Sum* sums = out.as<Sum>({count, channels});
  const auto add = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int channel = digits.take(int(channels));
    const int64_t i = digits.rest, box = box_of[i];
    if (uint64_t(box) >= uint64_t(boxes) || uint64_t(pair_of[i]) >= uint64_t(count)) return;
    const int64_t held = larger<int64_t>(bounds[box + 1] - bounds[box], 1);
    Sum sum = 0;
    for (int64_t slot = larger<int64_t>(i - bounds[box], 0); slot < slots; slot += held) {
      sum += Sum(values[(box * slots + slot) * channels + channel]);
    }
    sums[pair_of[i] * channels + channel] = sum;
  };
  for_each(context, count * channels, add);
}

// `out` is [pairs, channels], in the order by point: the sum of `grad` over each pair's slots.
void fold_cycles(const Context& context, Array grad, Array sorted_boxes, Array starts, Array order,
                 Array out) {
  dispatch_floating(grad.dtype, [&](auto type) {
    add_repeats<typename decltype(type)::type>(context, grad, sorted_boxes, starts, order, out);
  });
}
TS3D_EXPORT(fold_cycles);

}  // namespace ts3d
