// The search for the boxes that hold a point.
#pragma once

#include "common/box.h"

namespace ts3d {

template <typename T>
struct BoxSearch {
  int64_t point_count, box_count;
  const T* points;             // [P, 3]
  const int64_t* point_batch;  // [P] or null
  const Box<T>* boxes;         // [R]
  const int64_t* box_batch;    // [R] or null
  int64_t* fault;              // set if a point's batch index is negative

  BoxSearch(const Array& points, const Array& point_batch, const Array& frames,
            const Array& box_batch, const Array& fault)
      : point_count(points.size(0)),
        box_count(frames.size(0)),
        points(points.as<T>({point_count, 3})),
        point_batch(point_batch.optional<int64_t>({point_count})),
        boxes(boxes_of<T>(frames)),
        box_batch(box_batch.optional<int64_t>({box_count})),
        fault(fault.as<int64_t>({1})) {
    TS3D_REQUIRE(box_count <= INT32_MAX - 32);
  }

  // Calls `visit(box, local position)` for each box in order, until it returns false. A word of
  // boxes is first screened without branches, which lets the loads overlap.
  template <typename Visit>
  TS3D_HD void for_each_box(int64_t row, Visit&& visit) const {
    const T point[3] = {points[3 * row], points[3 * row + 1], points[3 * row + 2]};
    const int64_t sample = point_batch ? point_batch[row] : 0;
    if (sample < 0) *fault = 1;
    for (int first = 0; first < box_count; first += 32) {
      const int count = smaller(32, int(box_count) - first);
      uint32_t near = 0;
      for (int i = 0; i < count; ++i) {
        const Box<T>& box = boxes[first + i];
        const T distance = larger(magnitude(point[0] - box.x), magnitude(point[1] - box.y));
        near |= uint32_t(distance < (box.half_x + box.half_y) * T(1.001) + T(1e-4)) << i;
      }
      for (; near; near &= near - 1) {
        const int index = first + lowest_bit(near);
        if (box_batch && box_batch[index] != sample) continue;
        T local[3];
        if (boxes[index].holds(point, local) && !visit(index, local)) return;
      }
    }
  }
};

}  // namespace ts3d
