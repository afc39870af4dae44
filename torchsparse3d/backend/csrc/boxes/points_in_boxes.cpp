// The first box that holds each point, one thread a point.
#include "boxes/box_frames.h"
#include "boxes/box_points.h"

namespace ts3d {

template <typename T>
void find_first_boxes(const Context& context, BoxSearch<T> search, int64_t* out) {
#ifndef __CUDACC__
  const BoxGrid boxes = search.grid(), *grid = &boxes;
#endif
  const auto find = TS3D_LAMBDA(int64_t point) {
#ifdef __CUDACC__
    const RoiRange candidates{0, int(search.box_count), 1};
#else
    const auto candidates = grid->at(search.sample_of(point), search.points + 3 * point);
#endif
    int first = -1;
    search.for_each_box(point, candidates, [&](int box, const T*) {
      first = box;
      return false;
    });
    out[point] = first;
  };
  for_each(context, search.point_count, find, 512);
}

// Returns how many boxes are not finite and batch indices negative. `frames` is a workspace.
int64_t points_in_boxes(const Context& context, Array points, Array point_batch, Array boxes,
                        Array box_batch, Array frames, Array out) {
  int64_t faults = 0;
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const BoxSearch<T> search(points, point_batch, boxes_of<T>(frames), frames.size(0), box_batch);
    HostSum in_boxes = fill_frames<T>(context, boxes, frames, search.box_batch);
    HostSum in_points = count_strays(context, search.point_count, search.point_batch);
    find_first_boxes(context, search, out.as<int64_t>({points.size(0)}));
    faults = in_boxes.wait() + in_points.wait();
  });
  return faults;
}
TS3D_EXPORT(points_in_boxes);

}  // namespace ts3d
