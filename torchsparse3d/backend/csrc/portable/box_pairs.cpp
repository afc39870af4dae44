// Pairs each point with its bin in every rotated box that holds it.
#include "common/box_points.h"
#include "common/pairs.h"
#include "common/roi_kernels.h"
#include "common/window.h"

namespace ts3d {

template <typename T>
struct BinSearch {
  BoxSearch<T> search;
  int sizes[3];

  template <typename Emit>
  TS3D_HD void operator()(int64_t point, Emit&& emit) const {
    search.for_each_box(point, [&](int index, const T* local) {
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

void box_pairs(const Context& context, Array points, Array point_batch, Array frames,
               Array box_batch, Array fault, Ints sizes, Array offsets, Array targets,
               Array sources, Array weights) {
  checked_bins(sizes, frames.size(0));
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const BinSearch<T> search{BoxSearch<T>(points, point_batch, frames, box_batch, fault),
                              {int(sizes[0]), int(sizes[1]), int(sizes[2])}};
    list_pairs<T>(context, points.size(0), search, offsets, targets, sources, weights);
  });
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
