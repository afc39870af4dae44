// RoIPool and RoIAlign on sparse voxels: pairs each voxel with the bins that read it. The cost
// follows the voxels that exist, not the volume of the RoIs.
#include "common/pairs.h"
#include "common/roi_axis.h"
#include "common/window.h"

namespace ts3d {

// The cells that a RoI may read, generously.
struct alignas(16) RoiBounds {
  int32_t low[4], high[4];
};

template <typename T>
void scale_rows(const Context& context, const T* rois, int64_t count, int64_t samples,
                double scale_0, double scale_1, double scale_2, double* out, RoiBounds* bounds,
                int64_t* fault) {
  const auto scale = TS3D_LAMBDA(int64_t roi) {
    const double scales[3] = {scale_0, scale_1, scale_2}, sample = rois[7 * roi];
    bool valid = sample >= 0 && sample < samples && sample == std::floor(sample);
    RoiBounds box;
    box.low[0] = box.high[0] = valid ? int32_t(sample) : -1;
    out[7 * roi] = sample;
    for (int axis = 0; axis < 3; ++axis) {
      const double low = rois[7 * roi + 1 + axis] * scales[axis];
      const double high = rois[7 * roi + 4 + axis] * scales[axis];
      out[7 * roi + 1 + axis] = low, out[7 * roi + 4 + axis] = high;
      valid &= magnitude(low) <= kFarthestCorner && magnitude(high) <= kFarthestCorner;
      const double first = valid ? smaller(low, high) - 3 : 0;
      const double last = valid ? larger(low, high) + 3 : 0;
      box.low[axis + 1] = int32_t(clamped<double>(first, INT32_MIN, INT32_MAX));
      box.high[axis + 1] = int32_t(clamped<double>(last, INT32_MIN, INT32_MAX));
    }
    bounds[roi] = box;
    if (!valid) *fault = 1;
  };
  for_each(context, count, scale);
}

RoiBounds* roi_bounds_of(const Array& bounds, int64_t count) {
  int32_t* values = bounds.as<int32_t>({count, 8});
  TS3D_REQUIRE(reinterpret_cast<uintptr_t>(values) % alignof(RoiBounds) == 0);
  return reinterpret_cast<RoiBounds*>(values);
}

// Sets `fault` for a batch index that is no sample's, or a corner that is not finite or too far.
void scale_rois(const Context& context, Array rois, int64_t samples, double scale_0, double scale_1,
                double scale_2, Array out, Array bounds, Array fault) {
  const int64_t count = rois.size(0);
  TS3D_REQUIRE(samples <= INT32_MAX);
  dispatch_real(rois.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    scale_rows(context, rois.as<T>({count, 7}), count, samples, scale_0, scale_1, scale_2,
               out.as<double>({count, 7}), roi_bounds_of(bounds, count), fault.as<int64_t>({1}));
  });
}
TS3D_EXPORT(scale_rois);

template <typename Axis>
struct RoiSearch {
  RoiGrids grids;
  const RoiBounds* bounds;  // [RoIs]
  const Voxel* voxels;

  template <typename Emit>
  TS3D_HD void operator()(int64_t row, Emit&& emit) const {
    const Voxel voxel = voxels[row];
    for (int64_t first = 0; first < grids.count; first += 32) {
      const int count = int(smaller<int64_t>(32, grids.count - first));
      uint32_t near = 0;
      for (int i = 0; i < count; ++i) {
        const RoiBounds box = bounds[first + i];
        bool inside = true;
        for (int a = 0; a < 4; ++a) {
          inside &= (voxel.at[a] >= box.low[a]) & (voxel.at[a] <= box.high[a]);
        }
        near |= uint32_t(inside) << i;
      }
      for (; near; near &= near - 1) emit_bins(first + lowest_bit(near), voxel, emit);
    }
  }

  template <typename Emit>
  TS3D_HD void emit_bins(int64_t roi, const Voxel voxel, Emit& emit) const {
    const Axis x(grids, roi, 0), y(grids, roi, 1), z(grids, roi, 2);
    const Span<int> xs = x.bins_near(voxel.at[1]), ys = y.bins_near(voxel.at[2]),
                    zs = z.bins_near(voxel.at[3]);
    if (ys.first > ys.last || zs.first > zs.last) return;
    for (int i = xs.first; i <= xs.last; ++i) {
      const double slab = x.weight(i, voxel.at[1]);
      for (int j = ys.first; slab > 0 && j <= ys.last; ++j) {
        const double column = slab * y.weight(j, voxel.at[2]);
        const int32_t base =
            ((int32_t(roi) * grids.bins[0] + i) * grids.bins[1] + j) * grids.bins[2];
        for (int k = zs.first; column > 0 && k <= zs.last; ++k) {
          const double weight = column * z.weight(k, voxel.at[3]);
          if (weight > 0) emit(base + k, weight);
        }
      }
    }
  }
};

void roi_pairs(const Context& context, Array coords, Array rois, Array bounds, Ints settings,
               Array offsets, Array targets, Array sources, Array weights) {
  const RoiGrids grids(rois, settings);
  const auto run = [&](auto axis, auto weight) {
    const RoiSearch<typename decltype(axis)::type> search{grids, roi_bounds_of(bounds, grids.count),
                                                          voxels_of(coords)};
    list_pairs<decltype(weight)>(context, coords.size(0), search, offsets, targets, sources,
                                 weights);
  };
  if (!grids.interpolated) return run(Type<PoolAxis>{}, 0.0f);
  weights.dtype == DType::Float64 ? run(Type<AlignAxis>{}, 0.0) : run(Type<AlignAxis>{}, 0.0f);
}
TS3D_EXPORT(roi_pairs);

}  // namespace ts3d
