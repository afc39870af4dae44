// The search for the boxes that hold a point.
#pragma once

#include "boxes/box.h"
#include "boxes/roi_kernels.h"

#ifndef __CUDACC__
#include "boxes/box_grid_cpu.h"
#endif

namespace ts3d {

template <typename T>
struct BoxSearch {
  int64_t point_count, box_count;
  const T* points;             // [P, 3]
  const int64_t* point_batch;  // [P] or null
  const Box<T>* boxes;         // [R]
  const int64_t* box_batch;    // [R] or null

  BoxSearch(const Array& points, const Array& point_batch, const Box<T>* boxes, int64_t box_count,
            const Array& box_batch)
      : point_count(points.size(0)),
        box_count(box_count),
        points(points.as<T>({point_count, 3})),
        point_batch(point_batch.optional<int64_t>({point_count})),
        boxes(boxes),
        box_batch(box_batch.optional<int64_t>({box_count})) {
    TS3D_REQUIRE(box_count <= INT32_MAX - 1024);
  }

  TS3D_HD int64_t sample_of(int64_t row) const { return point_batch ? point_batch[row] : 0; }

#ifndef __CUDACC__
  BoxGrid grid() const {
    return BoxGrid::of_all(
        box_count, [&](int64_t i) { return Extent::of(boxes[i], box_batch ? box_batch[i] : 0); });
  }
#endif

  // Calls `visit(box, local position)` for each box in order, until it returns false.
  template <typename Candidates, typename Visit>
  TS3D_HD void for_each_box(int64_t row, Candidates candidates, Visit&& visit) const {
    const T point[3] = {points[3 * row], points[3 * row + 1], points[3 * row + 2]};
    const int64_t sample = sample_of(row);
    const auto is_near = [&](int index) {
      const Box<T> box = boxes[index];
      const T distance = larger(magnitude(point[0] - box.x), magnitude(point[1] - box.y));
      return distance < (box.half_x + box.half_y) * T(1.001) + T(1e-4);
    };
    candidates.screen(is_near, [&](int index) {
      T local[3];
      if (box_batch && box_batch[index] != sample) return true;
      return !boxes[index].holds(point, local) || visit(index, local);
    });
  }
};

}  // namespace ts3d
