// The arguments of non-maximum suppression, as both devices read them.
#pragma once

#include "boxes/box.h"

namespace ts3d {

// False only if the IoU is at most `threshold`. It takes no division: the shared area is at most
// the part of b that lies in a's bounding rectangle, in b's axes.
template <typename T>
TS3D_HD bool may_exceed(const Box<T>& a, const Box<T>& b, T threshold) {
  const T reach = (a.half_x + a.half_y) + (b.half_x + b.half_y);
  if (larger(magnitude(a.x - b.x), magnitude(a.y - b.y)) >= reach) return false;
  const Footprint<T> seen(a, b);
  const T c = magnitude(seen.heading.x), s = magnitude(seen.heading.y), slack = reach * T(1e-4);
  const auto shared = [&](T centre, T half, T window) {
    return relu(smaller(centre + half, window) - larger(centre - half, -window) + slack);
  };
  const T bound = shared(seen.centre.x, a.half_x * c + a.half_y * s, b.half_x) *
                  shared(seen.centre.y, a.half_x * s + a.half_y * c, b.half_y);
  return !(bound * (1 + threshold) < threshold * (a.area() + b.area()));
}

template <typename T>
TS3D_HD bool may_exceed(const AlignedBox<T>&, const AlignedBox<T>&, T) {
  return true;
}

template <typename Shape>
struct NmsProblem {
  using T = typename Shape::Real;

  int64_t count;
  const T* rows;          // [count, Shape::kColumns]
  const int64_t* order;   // [count], by descending score
  const int64_t* groups;  // [count] or null
  T threshold;
  int64_t max_keep;  // in each group
  int64_t* kept;     // [count]

  // Reads the box of a rank. False if it is not finite.
  TS3D_HD bool load(int64_t rank, Shape& shape, int64_t& group) const {
    const int64_t row = clamped<int64_t>(order[rank], 0, count - 1);
    shape = Shape::from_row(rows + row * Shape::kColumns);
    group = groups ? groups[row] : 0;
    return all_finite(rows + row * Shape::kColumns, Shape::kColumns);
  }

  TS3D_HD bool suppresses(const Shape& better, const Shape& worse) const {
    return may_exceed(better, worse, threshold) && iou(better, worse) > threshold;
  }
};

// Calls `body(problem)`. Seven columns are rotated boxes, and six are axis-aligned ones.
template <typename Body>
void dispatch_nms(const Array& boxes, const Array& order, const Array& groups, double threshold,
                  int64_t max_keep, const Array& kept, Body&& body) {
  const int64_t count = boxes.size(0);
  TS3D_REQUIRE(count <= INT32_MAX / 2 && threshold >= 0);
  const auto run = [&](auto shape) {
    using Shape = typename decltype(shape)::type;
    using T = typename Shape::Real;
    body(NmsProblem<Shape>{count, boxes.as<T>({count, Shape::kColumns}), order.as<int64_t>({count}),
                           groups.optional<int64_t>({count}), T(threshold), max_keep,
                           kept.as<int64_t>({count})});
  };
  dispatch_real(boxes.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    boxes.size(1) == 7 ? run(Type<Box<T>>{}) : run(Type<AlignedBox<T>>{});
  });
}

}  // namespace ts3d
