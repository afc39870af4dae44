// Pools features over a list of pairs (boxes/pairs.h). A thread takes a run of channels: of one
// bin going forward, and of one source going back.
#include "boxes/pairs.h"
#include "boxes/pairs_by_bin.h"
#include "core/channel_runs.h"
#include "core/latency.h"
#include "index/window.h"

namespace ts3d {
namespace {

// Mirrored in backend/pairs.py.
enum Reduction { kWeightedSum, kMean, kMax };

}  // namespace

int64_t pair_search_bytes(const Context&, int64_t sources, int64_t rois) {
  Workspace workspace;
  PairSearch(std::move(workspace), sources, rois);
  return workspace.used();
}
TS3D_EXPORT(pair_search_bytes);

template <typename T, typename Runs>
void sum_bins(const Context& context, PairsByBin lists, Runs runs, const T* feats, bool mean,
              Accumulator<T>* weights, T* out) {
  using Sum = Accumulator<T>;
  const auto pool = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const PairsByBin::Bin bin = lists.bins[digits.rest];
    const PairsByBin::Member* members = lists.members + bin.first;
    Run<Sum> sums = {}, values;
    TS3D_UNROLL(4)
    for (int m = 0; m < bin.count; ++m) {
      const Sum weight = mean ? Sum(1) : weights[members[m].pair];
      runs.load(feats, members[m].source, run, values);
      for (int i = 0; i < kRunLength; ++i) sums[i] += weight * values[i];
    }
    if (mean && bin.count) {
      for (Sum& sum : sums) sum /= bin.count;
      for (int64_t m = run; m < bin.count; m += runs.count) {
        weights[members[m].pair] = Sum(1) / bin.count;
      }
    }
    runs.store(out, digits.rest, run, sums);
  };
  for_each_with<32>(context, lists.bin_count * runs.count, pool, 1024);
}

TS3D_HD bool comes_before(const Voxel a, const Voxel b) {
  if (a.at[1] != b.at[1]) return a.at[1] < b.at[1];
  return a.at[2] != b.at[2] ? a.at[2] < b.at[2] : a.at[3] < b.at[3];
}

template <typename T, typename Runs>
void max_bins(const Context& context, PairsByBin lists, Runs runs, const T* feats,
              const Voxel* voxels, bool* won, T* out) {
  using Sum = Accumulator<T>;
  const auto pool = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const PairsByBin::Bin bin = lists.bins[digits.rest];
    const PairsByBin::Member* members = lists.members + bin.first;
    Run<Sum> best = {};
    Run<int32_t> winners = {};
    for (int m = 0; m < bin.count; ++m) {
      const int32_t source = members[m].source;
      Run<Sum> values;
      runs.load(feats, source, run, values);
      for (int i = 0; i < kRunLength; ++i) {
        const bool wins = m == 0 || beats(values[i], best[i]) ||
                          (voxels && !beats(best[i], values[i]) &&
                           comes_before(voxels[source], voxels[winners[i]]));
        if (wins) best[i] = values[i], winners[i] = source;
      }
    }
    runs.store(out, digits.rest, run, best);
    for (int m = 0; won && m < bin.count; ++m) {
      const PairsByBin::Member member = members[m];
      Run<bool> flags;
      for (int i = 0; i < kRunLength; ++i) flags[i] = winners[i] == member.source;
      runs.store(won, member.pair, run, flags);
    }
  };
  for_each_with<40>(context, lists.bin_count * runs.count, pool, 1024);
}

// `out` is [..., channels] and `won` [pairs, channels]. A weighted sum reads `weights`, and a mean
// writes them. Equal maxima go to the first source, or with `coords` to the first in axis order.
void pool_pairs(const Context& context, Array feats, Array targets, Array sources, Array coords,
                int64_t reduction, Array weights, Array won, Array out) {
  const int64_t count = targets.numel(), rows = feats.size(0), channels = feats.size(1);
  if (channels == 0) return;
  TS3D_REQUIRE(out.dims >= 1 && out.size(out.dims - 1) == channels);
  TS3D_REQUIRE(!coords || coords.size(0) == rows);
  const auto lists = PairsByBin::make(context, count, out.numel() / channels);
  lists.fill(context, targets.as<int32_t>({count}), sources.as<int32_t>({count}), rows);
  dispatch_floating(feats.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const T* values = feats.as<T>({rows, channels});
    with_runs(channels, {feats.data, won.data, out.data}, [&](auto runs) {
      if (reduction == kMax) {
        max_bins(context, lists, runs, values, coords ? voxels_of(coords) : nullptr,
                 won.optional<bool>({count, channels}), out.as<T>());
      } else {
        sum_bins(context, lists, runs, values, reduction == kMean,
                 weights.as<Accumulator<T>>({count}), out.as<T>());
      }
    });
  });
}
TS3D_EXPORT(pool_pairs);

template <typename T, bool kLast, bool kWinners, typename Runs>
void collect_gradients(const Context& context, Runs runs, const Array& pooled, int64_t inner,
                       const Array& offsets, const Array& targets, const Array& weights,
                       const Array& won, const Array& out) {
  using Sum = Accumulator<T>;
  const int64_t count = targets.numel(), source_count = out.size(0), channels = out.size(1);
  const int64_t bin_count = channels ? pooled.numel() / channels : 0;
  TS3D_REQUIRE(inner >= 1 && inner <= INT32_MAX && bin_count % inner == 0);
  const T* grad = pooled.as<T>();
  const int64_t* bounds = offsets.as<int64_t>({source_count + 1});
  const int32_t* target_of = targets.as<int32_t>({count});
  const Sum* weight_of = kWinners ? nullptr : weights.as<Sum>({count});
  const uint8_t* winners = reinterpret_cast<uint8_t*>(won.optional<bool>({count, channels}));
  T* rows = out.as<T>({source_count, channels});
  const auto collect = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int run = digits.take(runs.count);
    const int64_t source = digits.rest, end = bin_count ? smaller(bounds[source + 1], count) : 0;
    Run<Sum> sums = {};
    for (int64_t first = larger<int64_t>(bounds[source], 0); first < end; first += kBatch) {
      Run<Sum> values[kBatch];
      Run<uint8_t> flags[kBatch];
      Sum shares[kBatch];
      TS3D_UNROLL(kBatch)
      for (int b = 0; b < kBatch; ++b) {
        const int64_t pair = smaller(first + b, end - 1);
        const uint32_t target = smaller(uint32_t(target_of[pair]), uint32_t(bin_count - 1));
        if (kLast) {
          runs.load(grad, target, run, values[b]);
        } else {
          const uint32_t outer = target / uint32_t(inner);
          const T* bin = grad + runs.offset(outer, run) * inner + (target - outer * inner);
          for (int i = 0; i < kRunLength; ++i)
            values[b][i] = bin[smaller(i, runs.length(run) - 1) * inner];
        }
        if (kWinners) {
          runs.load(winners, pair, run, flags[b]);
        } else {
          shares[b] = weight_of[pair];
        }
      }
      TS3D_UNROLL(kBatch)
      for (int b = 0; b < kBatch; ++b) {
        for (int i = 0; i < kRunLength; ++i) {
          const Sum share = !kWinners ? shares[b] * values[b][i] : flags[b][i] ? values[b][i] : 0;
          if (first + b < end) sums[i] += share;
        }
      }
    }
    runs.store(rows, source, run, sums);
  };
  for_each_with<56>(context, source_count * runs.count, collect, 1024);
}

// `grad` is laid out as [bins / inner, channels, inner]; an `inner` of 1 is channels-last.
void pool_pairs_backward(const Context& context, Array grad, int64_t inner, Array offsets,
                         Array targets, Array weights, Array won, Array out) {
  dispatch_floating(grad.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    with_runs(out.size(1), {grad.data, won.data, out.data}, [&](auto runs) {
      using Runs = decltype(runs);
      const auto last =
          won ? collect_gradients<T, true, true, Runs> : collect_gradients<T, true, false, Runs>;
      const auto first =
          won ? collect_gradients<T, false, true, Runs> : collect_gradients<T, false, false, Runs>;
      (inner == 1 ? last : first)(context, runs, grad, inner, offsets, targets, weights, won, out);
    });
  });
}
TS3D_EXPORT(pool_pairs_backward);

}  // namespace ts3d
