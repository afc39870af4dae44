// The arguments of non-maximum suppression, as both devices read them.
#pragma once

#include "common/box.h"

namespace ts3d {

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
    return iou(better, worse) > threshold;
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
