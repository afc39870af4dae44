// RoIPool and RoIAlign on dense volumes [B, C, S0, S1, S2].
//
// Small tables first say, for each RoI and axis, which cells a bin reads and with what weights.
// Going forward, a thread takes one bin and a run of channels. Going back, it takes one cell of one
// RoI and gathers from the bins that read it, so only overlapping RoIs ever add to the same place.
// On CUDA, where the order of the sums is free, each maximum instead goes straight to its cell.
#include "boxes/roi_axis.h"
#include "core/device_memory.h"
#include "core/host_sum.h"
#include "core/latency.h"

namespace ts3d {
namespace {

constexpr int kRun = 8;  // channels a thread
#ifdef __CUDACC__
constexpr int kLanes = 128;  // threads that share a RoI's cells, going back
#else
constexpr int kLanes = 1;
#endif

}  // namespace

struct alignas(16) BinCells {
  int first, last;
  int64_t weights;  // a cell's weight is this far, plus the cell, into the table of weights
};

template <typename Weight>
struct RoiTables {
  RoiGrids grids;
  int64_t samples, channels, volume;
  int runs, bin_total, cell_total;  // the totals are over the three axes
  BinCells* bin_cells;              // [RoIs, bin_total]
  Span<int>* cell_bins;             // [RoIs, cell_total], set within `extents` only
  Span<int>* extents;               // [RoIs, 3]
  // [RoIs, cell_total + 2 * bin_total]. Neighbouring bins share at most two cells, so all fit in
  // one row if each is shifted two places further than the last.
  Weight* weights;

  RoiTables(const RoiGrids& grids, int64_t samples, int64_t channels, Workspace& workspace)
      : grids(grids), samples(samples), channels(channels) {
    const int64_t* shape = grids.shape;
    for (int axis = 0; axis < 3; ++axis) TS3D_REQUIRE(shape[axis] >= 0 && shape[axis] < 1 << 29);
    TS3D_REQUIRE(double(shape[0]) * shape[1] * shape[2] <= INT32_MAX && channels <= INT32_MAX);
    volume = shape[0] * shape[1] * shape[2];
    runs = int(ceil_div(channels, kRun));
    bin_total = grids.bins[0] + grids.bins[1] + grids.bins[2];
    cell_total = int(shape[0] + shape[1] + shape[2]);
    bin_cells = workspace.take<BinCells>(grids.count * bin_total);
    cell_bins = workspace.take<Span<int>>(grids.count * cell_total);
    extents = workspace.take<Span<int>>(grids.count * 3);
    weights = workspace.take<Weight>(grids.count * (cell_total + 2 * bin_total));
  }

  TS3D_HD int first_bin(int axis) const {
    return (axis > 0 ? grids.bins[0] : 0) + (axis > 1 ? grids.bins[1] : 0);
  }
  TS3D_HD int first_cell(int axis) const {
    return int((axis > 0 ? grids.shape[0] : 0) + (axis > 1 ? grids.shape[1] : 0));
  }
  TS3D_HD BinCells* bins_of(int64_t roi, int axis) const {
    return bin_cells + roi * bin_total + first_bin(axis);
  }
  TS3D_HD Span<int>* cells_of(int64_t roi, int axis) const {
    return cell_bins + roi * cell_total + first_cell(axis);
  }
  TS3D_HD bool has_sample(int64_t roi) const {
    return grids.sample(roi) >= 0 && grids.sample(roi) < samples && volume > 0;
  }
  TS3D_HD int64_t input_offset(int64_t roi, int channel) const {
    return (int64_t(grids.sample(roi)) * channels + channel) * volume;
  }
  TS3D_HD int cell_number(int x, int y, int z) const {
    return (x * int(grids.shape[1]) + y) * int(grids.shape[2]) + z;
  }

  TS3D_HD void fill_bin(int64_t roi, int axis, int bin) const {
    BinCells& entry = bins_of(roi, axis)[bin];
    entry = {0, -1, 0};
    if (!has_sample(roi)) return;
    const AlignAxis align(grids, roi, axis);
    const Span<int64_t> cells =
        grids.interpolated ? align.cells_of(bin) : PoolAxis(grids, roi, axis).cells_of(bin);
    const int64_t first = larger<int64_t>(cells.first, 0);
    const int64_t last = smaller(cells.last, grids.shape[axis] - 1);
    if (first > last) return;
    const int shift = 2 * (first_bin(axis) + (align.reversed() ? grids.bins[axis] - 1 - bin : bin));
    const int64_t base = roi * (cell_total + 2 * bin_total) + first_cell(axis) + shift;
    entry = {int(first), int(last), base};
    for (int64_t cell = first; grids.interpolated && cell <= last; ++cell) {
      weights[base + cell] = align.weight<Weight>(bin, cell);
    }
  }

  // Inverts `bin_cells` for every `step`th cell.
  TS3D_HD void fill_cells(int64_t roi, int axis, int lane, int step) const {
    const BinCells* bins = bins_of(roi, axis);
    Span<int> extent = {int(grids.shape[axis]), -1};
    for (int bin = 0; bin < grids.bins[axis]; ++bin) {
      if (bins[bin].first > bins[bin].last) continue;
      extent = {smaller(extent.first, bins[bin].first), larger(extent.last, bins[bin].last)};
    }
    if (lane == 0) extents[3 * roi + axis] = extent;
    for (int cell = extent.first + lane; cell <= extent.last; cell += step) {
      Span<int> readers = {grids.bins[axis], -1};
      for (int bin = 0; bin < grids.bins[axis]; ++bin) {
        if (bins[bin].first <= cell && cell <= bins[bin].last) {
          readers = {smaller(readers.first, bin), bin};
        }
      }
      cells_of(roi, axis)[cell] = readers;
    }
  }
};

template <typename Weight>
void fill_tables(const Context& context, RoiTables<Weight> tables, bool inverse_too) {
  const auto fill_bin = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int bin = digits.take(tables.bin_total);
    const int axis = (bin >= tables.first_bin(1)) + (bin >= tables.first_bin(2));
    tables.fill_bin(digits.rest, axis, bin - tables.first_bin(axis));
  };
  for_each(context, tables.grids.count * tables.bin_total, fill_bin);
  if (!inverse_too) return;
  const int step = smaller(int(kLanes), 16);
  const auto fill_cells = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int lane = digits.take(step), axis = digits.take(3);
    tables.fill_cells(digits.rest, axis, lane, step);
  };
  for_each(context, tables.grids.count * 3 * step, fill_cells);
}

// A run of channels. A short one repeats its last channel, which keeps branches out of the loops.
struct ChannelRun {
  int first, length;

  TS3D_HD ChannelRun(int run, int64_t channels)
      : first(run * kRun), length(int(smaller(int64_t(kRun), channels - first))) {}
  TS3D_HD int64_t offset(int i, int64_t stride) const { return smaller(i, length - 1) * stride; }
};

template <bool interpolated, typename T>
void pool_bins(const Context& context, RoiTables<Accumulator<T>> tables, const T* input, T* out,
               int32_t* winners) {
  using Sum = Accumulator<T>;
  const auto pool = TS3D_LAMBDA(int64_t task) {
    const RoiGrids& grids = tables.grids;
    Digits digits{task};
    const int k = digits.take(grids.bins[2]), j = digits.take(grids.bins[1]);
    const int i = digits.take(grids.bins[0]);
    const ChannelRun run(digits.take(tables.runs), tables.channels);
    const int64_t roi = digits.rest;
    const BinCells xs = tables.bins_of(roi, 0)[i], ys = tables.bins_of(roi, 1)[j],
                   zs = tables.bins_of(roi, 2)[k];
    const T* volume = input + (tables.has_sample(roi) ? tables.input_offset(roi, run.first) : 0);
    Sum values[kRun] = {};
    int32_t best[kRun];
    for (int32_t& cell : best) cell = -1;
    if ((xs.last - xs.first) + (ys.last - ys.first) + (zs.last - zs.first) > 24) check_interrupt();
    for (int x = xs.first; x <= xs.last; ++x) {
      const Sum slab = interpolated ? tables.weights[xs.weights + x] : 1;
      for (int y = ys.first; slab != 0 && y <= ys.last; ++y) {
        const Sum column = interpolated ? slab * tables.weights[ys.weights + y] : 1;
        for (int z = zs.first; column != 0 && z <= zs.last; ++z) {
          const Sum weight = interpolated ? column * tables.weights[zs.weights + z] : 1;
          if (weight == 0) continue;
          const int cell = tables.cell_number(x, y, z);
          for (int c = 0; c < kRun; ++c) {
            const Sum value = volume[run.offset(c, tables.volume) + cell];
            if (interpolated) {
              values[c] += weight * value;
            } else if (best[c] < 0 || beats(value, values[c])) {
              values[c] = value, best[c] = cell;
            }
          }
        }
      }
    }
    const int64_t at = (roi * tables.channels + run.first) * grids.bin_count +
                       (i * grids.bins[1] + j) * grids.bins[2] + k;
    for (int c = 0; c < kRun && c < run.length; ++c) {
      out[at + int64_t(c) * grids.bin_count] = T(values[c]);
      if (winners) winners[at + int64_t(c) * grids.bin_count] = best[c];
    }
  };
  for_each(context, tables.grids.count * tables.runs * tables.grids.bin_count, pool, 256);
}

template <bool interpolated, typename T>
struct RoiGradient {
  using Sum = Accumulator<T>;

  RoiTables<Sum> tables;
  const T* grad;           // [RoIs, channels, bins]
  const int32_t* winners;  // the same; null if interpolated
  Sum* out;                // [B, channels, volume]

  TS3D_HD void add_cells(int64_t roi, int run, int lane) const {
    const Span<int>* extents = tables.extents + 3 * roi;
    int sides[3];
    for (int a = 0; a < 3; ++a) sides[a] = relu(extents[a].last - extents[a].first + 1);
    for (int64_t task = lane; task < sides[0] * sides[1] * sides[2]; task += kLanes) {
      Digits digits{task};
      const int z = extents[2].first + digits.take(sides[2]);
      const int y = extents[1].first + digits.take(sides[1]);
      add_cell(roi, ChannelRun(run, tables.channels), extents[0].first + int(digits.rest), y, z);
    }
  }

  TS3D_HD Sum weight(int64_t roi, int axis, int bin, int cell) const {
    return interpolated ? tables.weights[tables.bins_of(roi, axis)[bin].weights + cell] : 1;
  }

  TS3D_HD void add_cell(int64_t roi, ChannelRun run, int x, int y, int z) const {
    const RoiGrids& grids = tables.grids;
    const Span<int> is = tables.cells_of(roi, 0)[x], js = tables.cells_of(roi, 1)[y],
                    ks = tables.cells_of(roi, 2)[z];
    const int cell = tables.cell_number(x, y, z);
    const int64_t base = (roi * tables.channels + run.first) * grids.bin_count;
    Sum sums[kRun] = {};
    for (int i = is.first; i <= is.last; ++i) {
      const Sum slab = weight(roi, 0, i, x);
      for (int j = js.first; slab != 0 && j <= js.last; ++j) {
        const Sum column = slab * weight(roi, 1, j, y);
        for (int k = ks.first; column != 0 && k <= ks.last; ++k) {
          const Sum share = column * weight(roi, 2, k, z);
          if (share == 0) continue;
          const int64_t bin = base + (i * grids.bins[1] + j) * grids.bins[2] + k;
          for (int c = 0; c < kRun; ++c) {
            const int64_t at = bin + run.offset(c, grids.bin_count);
            if (interpolated || winners[at] == cell) sums[c] += share * Sum(grad[at]);
          }
        }
      }
    }
    Sum* target = out + tables.input_offset(roi, run.first) + cell;
    for (int c = 0; c < kRun && c < run.length; ++c) {
      if (sums[c] != 0) add_to(target + c * tables.volume, sums[c]);
    }
  }
};

template <typename Gradient>
void add_rois(const Context& context, Gradient gradient, int64_t first, int64_t count) {
  const int runs = gradient.tables.runs;
#ifdef __CUDACC__
  const auto add = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int lane = digits.take(kLanes), run = digits.take(runs);
    gradient.add_cells(first + digits.rest, run, lane);
  };
  for_each(context, count * runs * kLanes, add);
#else
  const auto add = [&](int64_t run) {
    for (int64_t roi = first; roi < first + count; ++roi) {
      check_interrupt();
      gradient.add_cells(roi, int(run), 0);
    }
  };
  for_each(context, runs, add, 1);
#endif
}

template <typename Weight>
RoiTables<Weight> new_tables(const Context& context, const RoiGrids& grids, int64_t samples,
                             int64_t channels) {
  return in_scratch(context, [&](Workspace& space) {
    return RoiTables<Weight>(grids, samples, channels, space);
  });
}

HostSum scale_rois(const Context& context, RoiScaling scaling) {
  return HostSum(
      context, scaling.count, TS3D_LAMBDA(int64_t roi) { return scaling.scale(roi) < 0; });
}

// Fills `scaled` and `out`. `winners`, if given, receives the cell of each maximum, or -1. Returns
// how many RoIs are at fault.
int64_t roi_dense(const Context& context, Array input, Array rois, double scale_0, double scale_1,
                  double scale_2, Ints settings, Array scaled, Array out, Array winners) {
  const RoiGrids grids(scaled, settings);
  const int64_t samples = input.size(0), channels = input.size(1);
  const auto pooled = {grids.count, channels, settings[0], settings[1], settings[2]};
  int64_t faults = 0;
  dispatch_floating(input.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto tables = new_tables<Accumulator<T>>(context, grids, samples, channels);
    const T* volume = input.as<T>({samples, channels, settings[3], settings[4], settings[5]});
    HostSum faulty =
        scale_rois(context, RoiScaling(rois, samples, scale_0, scale_1, scale_2, scaled));
    fill_tables(context, tables, false);
    const auto pool = grids.interpolated ? pool_bins<true, T> : pool_bins<false, T>;
    pool(context, tables, volume, out.as<T>(pooled), winners.optional<int32_t>(pooled));
    faults = faulty.wait();
  });
  return faults;
}
TS3D_EXPORT(roi_dense);

template <typename T>
void add_to_winners(const Context& context, RoiGrids grids, int64_t samples, int channels,
                    int64_t volume, const T* grad, const int32_t* winners, Accumulator<T>* out) {
  const int64_t count = grids.count * channels * grids.bin_count, step = ceil_div(count, kBatch);
  const auto add = TS3D_LAMBDA(int64_t first) {
    int32_t cells[kBatch];
    Accumulator<T> values[kBatch];
    TS3D_UNROLL(kBatch)
    for (int b = 0; b < kBatch; ++b) {
      const int64_t i = smaller(first + b * step, count - 1);
      cells[b] = first + b * step < count ? winners[i] : -1, values[b] = grad[i];
    }
    TS3D_UNROLL(kBatch)
    for (int b = 0; b < kBatch; ++b) {
      if (cells[b] < 0 || cells[b] >= volume) continue;
      Digits digits{quotient(first + b * step, grids.bin_count)};
      const int channel = digits.take(channels);
      const double sample = grids.sample(digits.rest);
      if (sample >= 0 && sample < samples)
        add_to(out + (int64_t(sample) * channels + channel) * volume + cells[b], values[b]);
    }
  };
  for_each(context, step, add);
}

// With `in_order` the RoIs take turns, so that the sums repeat bit for bit. Without, on the GPU,
// each maximum goes straight to its cell.
void roi_dense_backward(const Context& context, Array grad, Array rois, Ints settings,
                        Array winners, bool in_order, Array out) {
  const RoiGrids grids(rois, settings);
  const int64_t samples = out.size(0), channels = out.size(1), step = in_order ? 1 : grids.count;
  const auto pooled = {grids.count, channels, settings[0], settings[1], settings[2]};
  dispatch_floating(grad.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using Sum = Accumulator<T>;
    const T* values = grad.as<T>(pooled);
    Sum* volume = out.as<Sum>({samples, channels, settings[3], settings[4], settings[5]});
    clear(context, volume, volume + out.numel());
    if (context.device >= 0 && !in_order && !grids.interpolated) {
      return add_to_winners(context, grids, samples, int(channels),
                            settings[3] * settings[4] * settings[5], values,
                            winners.as<int32_t>(pooled), volume);
    }
    const auto tables = new_tables<Sum>(context, grids, samples, channels);
    fill_tables(context, tables, true);
    for (int64_t first = 0; first < grids.count; first += step) {
      if (grids.interpolated) {
        add_rois(context, RoiGradient<true, T>{tables, values, nullptr, volume}, first, step);
      } else {
        const int32_t* cells = winners.as<int32_t>(pooled);
        add_rois(context, RoiGradient<false, T>{tables, values, cells, volume}, first, step);
      }
    }
  });
}
TS3D_EXPORT(roi_dense_backward);

}  // namespace ts3d
