// RoIPool and RoIAlign on sparse voxels: pairs each voxel with the bins that read it. The cost
// follows the voxels that exist, not the volume of the RoIs.
#include "boxes/pairs.h"
#include "boxes/roi_axis.h"
#include "core/latency.h"
#include "index/window.h"

namespace ts3d {

// The cells that a RoI may read.
struct alignas(16) RoiBounds {
  int32_t low[4], high[4];
};

// The search's room for RoIs holds all their bounds, then their axes.
template <typename Axis>
TS3D_HD Axis* axes_of(const PairSearch& state, int64_t roi) {
  static_assert(sizeof(RoiBounds) + 3 * sizeof(Axis) <= PairSearch::kBytesPerRoi);
  return reinterpret_cast<Axis*>(static_cast<RoiBounds*>(state.rois) + state.roi_count) + 3 * roi;
}

template <typename Axis>
void prepare_rois(const Context& context, const PairSearch& state, RoiScaling scaling,
                  RoiGrids grids) {
  RoiBounds* bounds = static_cast<RoiBounds*>(state.rois);
  const auto prepare = TS3D_LAMBDA(int64_t roi)->int64_t {
    const int64_t sample = scaling.scale(roi);
    RoiBounds box;
    box.low[0] = box.high[0] = int32_t(sample);
    for (int axis = 0; axis < 3; ++axis) {
      axes_of<Axis>(state, roi)[axis] = Axis(grids, roi, axis);
      const double low = grids.low(roi, axis), high = grids.high(roi, axis);
      double first = std::round(low), last = larger(std::round(high), first);
      if (grids.interpolated) {
        const double shift = grids.aligned ? 0.5 : 0;
        first = std::ceil((grids.aligned ? smaller(low, high) : low) - shift - AlignAxis::kReach);
        last = std::floor(larger(high, grids.aligned ? low : low + 1) - shift + AlignAxis::kReach);
      }
      box.low[axis + 1] = int32_t(clamped<double>(first, INT32_MIN, INT32_MAX));
      box.high[axis + 1] = int32_t(clamped<double>(last, INT32_MIN, INT32_MAX));
    }
    bounds[roi] = box;
    return sample;
  };
  begin_search(context, state, prepare);
}

constexpr int kKeptWeights = 8;

// The bins along one axis that read a cell. The first few weights are worked out only once. They
// are kept outside, because an array with a variable index would take all of this out of registers.
template <typename Axis, typename Real>
struct Readers {
  static constexpr bool kWeighted = std::is_same_v<Axis, AlignAxis>;

  Axis axis;
  int64_t cell;
  Span<int> bins;
  Real* kept;

  TS3D_HD Readers(const Axis& axis, int64_t cell, Real* kept)
      : axis(axis), cell(cell), bins(axis.bins_near(cell)), kept(kept) {
    if constexpr (kWeighted) {
      TS3D_UNROLL(1)
      for (int i = 0; i < kKeptWeights && i <= bins.last - bins.first; ++i)
        kept[i] = axis.template weight<Real>(bins.first + i, cell);
    }
  }

  TS3D_HD Real weight(int bin) const {
    const bool known = kWeighted && bin - bins.first < kKeptWeights;
    return known ? kept[bin - bins.first] : axis.template weight<Real>(bin, cell);
  }
};

template <typename Axis, typename Real>
struct RoiSearch {
  PairSearch state;
  RoiGrids grids;
  const Voxel* voxels;

#ifndef __CUDACC__
  BoxGrid grid() const {
    return BoxGrid::of_all(state.roi_count, [&](int64_t roi) {
      const RoiBounds box = static_cast<const RoiBounds*>(state.rois)[roi];
      Extent extent{box.low[0], {}, {}};
      for (int a = 0; a < 3; ++a)
        extent.low[a] = box.low[a + 1], extent.high[a] = box.high[a + 1] + 0.5;
      return extent;
    });
  }
#endif

  template <typename Emit>
  TS3D_HD void operator()(int64_t row, int lane, Emit&& emit) const {
    const Voxel voxel = voxels[row];
    const auto is_near = [&](int roi) {
      const RoiBounds box = static_cast<const RoiBounds*>(state.rois)[roi];
      bool inside = true;
      for (int a = 0; a < 4; ++a)
        inside &= (voxel.at[a] >= box.low[a]) & (voxel.at[a] <= box.high[a]);
      return inside;
    };
    state.rois_of(voxel.at[0], voxel.at + 1, lane).screen(is_near, [&](int roi) {
      emit_bins(roi, voxel, emit);
      return true;
    });
  }

  // A bin reads a cell if it has a weight along every axis, so each axis can count alone.
  TS3D_HD void emit_bins(int roi, const Voxel voxel, PairCounter& counter) const {
    int32_t product = 1;
    TS3D_UNROLL(3)
    for (int number = 0; number < 3; ++number) {
      const Axis axis = axes_of<Axis>(state, roi)[number];
      const Span<int> bins = axis.bins_near(voxel.at[number + 1]);
      int readers = 0;
      for (int bin = bins.first; bin <= bins.last; ++bin)
        readers += axis.template weight<Real>(bin, voxel.at[number + 1]) > 0;
      product *= readers;
    }
    counter.count += product;
  }

  template <typename Emit>
  TS3D_HD void emit_bins(int roi, const Voxel voxel, Emit& emit) const {
    Real kept[3][kKeptWeights];
    const Axis* axes = axes_of<Axis>(state, roi);
    const Readers<Axis, Real> x(axes[0], voxel.at[1], kept[0]), y(axes[1], voxel.at[2], kept[1]),
        z(axes[2], voxel.at[3], kept[2]);
    for (int i = x.bins.first; i <= x.bins.last; ++i) {
      const Real slab = x.weight(i);
      for (int j = y.bins.first; slab > 0 && j <= y.bins.last; ++j) {
        const Real column = y.weight(j);
        const int32_t base = ((roi * grids.bins[0] + i) * grids.bins[1] + j) * grids.bins[2];
        for (int k = z.bins.first; column > 0 && k <= z.bins.last; ++k) {
          const Real weight = z.weight(k);
          if (weight > 0) emit(base + k, slab * column * weight);
        }
      }
    }
  }
};

// One pass of `list_pairs`. The first fills `scaled`.
int64_t roi_pairs(const Context& context, Array coords, Array rois, int64_t samples, double scale_0,
                  double scale_1, double scale_2, Array scaled, Ints settings, bool in_float64,
                  Array workspace, Array offsets, Array targets, Array sources, Array weights) {
  const RoiScaling scaling(rois, samples, scale_0, scale_1, scale_2, scaled);
  const RoiGrids grids(scaled, settings);
  const PairSearch state(Workspace(workspace), coords.size(0), grids.count);
  const auto run = [&](auto axis, auto weight) {
    using Axis = typename decltype(axis)::type;
    if (!targets) prepare_rois<Axis>(context, state, scaling, grids);
    const RoiSearch<Axis, decltype(weight)> search{state, grids, voxels_of(coords)};
    return list_pairs<decltype(weight)>(context, state, search, offsets, targets, sources, weights);
  };
  if (!grids.interpolated) return run(Type<PoolAxis>{}, 0.0f);
  return in_float64 ? run(Type<AlignAxis>{}, 0.0) : run(Type<AlignAxis>{}, 0.0f);
}
TS3D_EXPORT(roi_pairs);

}  // namespace ts3d
