// Pairs each point with its bin in every rotated box that holds it.
#include "boxes/box_points.h"
#include "boxes/pairs.h"
#include "boxes/roi_kernels.h"
#include "index/window.h"

namespace ts3d {

template <typename T>
struct BinSearch {
  PairSearch state;
  BoxSearch<T> search;
  int sizes[3];

#ifndef __CUDACC__
  BoxGrid grid() const { return search.grid(); }
#endif

  template <typename Emit>
  TS3D_HD void operator()(int64_t point, int lane, Emit&& emit) const {
    const int64_t sample = search.sample_of(point);
    if (sample < 0) state.tally->fault = 1;
    const auto candidates = state.rois_of(sample, search.points + 3 * point, lane);
    search.for_each_box(point, candidates, [&](int index, const T* local) {
      const Box<T>& box = search.boxes[index];
      const T half[3] = {box.half_x, box.half_y, box.half_z};
      int32_t target = index;
      for (int axis = 0; axis < 3; ++axis) {
        const T position = (local[axis] + half[axis]) / (2 * half[axis] / sizes[axis]);
        const int bin = position > 0 ? int(smaller(position, T(sizes[axis] - 1))) : 0;
        target = target * sizes[axis] + bin;
      }
      emit(target, 1);
      return true;
    });
  }
};

template <typename T>
void prepare_boxes(const Context& context, const PairSearch& state, const T* rows,
                   const int64_t* batch) {
  static_assert(sizeof(Box<T>) <= PairSearch::kBytesPerRoi);
  Box<T>* boxes = static_cast<Box<T>*>(state.rois);
  const auto prepare = TS3D_LAMBDA(int64_t i)->int64_t {
    boxes[i] = Box<T>::from_row(rows + 7 * i);
    return !all_finite(rows + 7 * i, 7) ? -1 : batch ? batch[i] : 0;
  };
  begin_search(context, state, prepare);
}

// One pass of `list_pairs`. A box that is not finite is a fault, and so is a negative batch index.
int64_t box_pairs(const Context& context, Array points, Array point_batch, Array boxes,
                  Array box_batch, Ints sizes, Array workspace, Array offsets, Array targets,
                  Array sources, Array weights) {
  const int64_t box_count = boxes.size(0);
  checked_bins(sizes, box_count);
  const PairSearch state(Workspace(workspace), points.size(0), box_count);
  int64_t count = 0;
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const BoxSearch<T> search(points, point_batch, static_cast<Box<T>*>(state.rois), box_count,
                              box_batch);
    if (!targets) prepare_boxes(context, state, boxes.as<T>({box_count, 7}), search.box_batch);
    const BinSearch<T> bins{state, search, {int(sizes[0]), int(sizes[1]), int(sizes[2])}};
    count = list_pairs<T>(context, state, bins, offsets, targets, sources, weights);
  });
  return count;
}
TS3D_EXPORT(box_pairs);

// Each target as (box, x, y, z).
void bin_coords(const Context& context, Array targets, Ints sizes, Array coords) {
  checked_bins(sizes, 1);
  const int32_t* target_of = targets.as<int32_t>({coords.size(0)});
  Voxel* voxels = voxels_of(coords);
  const int size_x = sizes[0], size_y = sizes[1], size_z = sizes[2];
  const auto split = TS3D_LAMBDA(int64_t pair) {
    Digits digits{target_of[pair]};
    const int z = digits.take(size_z), y = digits.take(size_y), x = digits.take(size_x);
    voxels[pair] = {{int32_t(digits.rest), x, y, z}};
  };
  for_each(context, coords.size(0), split);
}
TS3D_EXPORT(bin_coords);

}  // namespace ts3d
