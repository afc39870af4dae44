// Pools features over a list of pairs (common/pairs.h). A thread takes a run of channels: of one
// occupied bin going forward, and of one source going back. Empty bins cost only their zeros.
#include "common/for_each.h"
#include "common/roi_kernels.h"
#include "common/window.h"

namespace ts3d {
namespace {

#ifdef __CUDACC__
constexpr int kRun = 4;
#else
constexpr int kRun = 16;
#endif

// Mirrored in backend/pairs.py.
enum Reduction { kWeightedSum, kMean, kMax };

}  // namespace

// Pooled values are [targets / inner, channels, inner]; an `inner` of 1 is channels-last.
struct PooledLayout {
  uint32_t targets, inner;
  int channels, runs;

  explicit PooledLayout(const Array& pooled)
      : targets(pooled.size(0) * pooled.size(2)),
        inner(pooled.size(2)),
        channels(pooled.size(1)),
        runs(ceil_div(channels, kRun)) {
    TS3D_REQUIRE(pooled.size(0) * pooled.size(2) <= INT32_MAX && pooled.size(1) <= INT32_MAX);
  }

  TS3D_HD int64_t at(uint32_t target, int channel) const {
    return (int64_t(target / inner) * channels + channel) * inner + target % inner;
  }
};

struct SortedPairs {
  int64_t count, source_count;
  const int32_t* targets;  // [count], ascending
  const int64_t* order;    // [count]: the position of each in the list by source
  const int32_t* sources;  // [count], in the list by source

  SortedPairs(const Array& targets, const Array& order, const Array& sources, int64_t source_count)
      : count(targets.numel()),
        source_count(source_count),
        targets(targets.as<int32_t>({count})),
        order(order.as<int64_t>({count})),
        sources(sources.as<int32_t>({count})) {}

  TS3D_HD bool starts_bin(int64_t i) const { return i == 0 || targets[i - 1] != targets[i]; }

  template <typename Visit>
  TS3D_HD void for_each_in_bin(int64_t first, Visit&& visit) const {
    for (int64_t i = first; i < count && targets[i] == targets[first]; ++i) {
      const int64_t pair = order[i];
      if (uint64_t(pair) < uint64_t(count) && uint64_t(sources[pair]) < uint64_t(source_count)) {
        visit(pair, int64_t(sources[pair]));
      }
    }
  }
};

template <typename T>
void sum_bins(const Context& context, SortedPairs pairs, PooledLayout layout, const T* feats,
              bool mean, Accumulator<T>* weights, T* out) {
  using Sum = Accumulator<T>;
  const auto pool = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int channel = digits.take(layout.runs) * kRun;
    const int64_t first = digits.rest;
    if (!pairs.starts_bin(first) || uint32_t(pairs.targets[first]) >= layout.targets) return;
    const int length = smaller(int(kRun), layout.channels - channel);
    Sum sums[kRun] = {};
    int members = 0;
    pairs.for_each_in_bin(first, [&](int64_t pair, int64_t source) {
      const Sum weight = mean ? Sum(1) : weights[pair];
      const T* row = feats + source * layout.channels + channel;
      for (int i = 0; i < kRun && i < length; ++i) sums[i] += weight * Sum(row[i]);
      ++members;
    });
    T* bin = out + layout.at(pairs.targets[first], channel);
    for (int i = 0; i < kRun && i < length; ++i) {
      bin[int64_t(i) * layout.inner] = T(mean ? sums[i] / members : sums[i]);
    }
    if (mean && channel == 0) {
      pairs.for_each_in_bin(first,
                            [&](int64_t pair, int64_t) { weights[pair] = Sum(1) / members; });
    }
  };
  for_each(context, pairs.count * layout.runs, pool, 1024);
}

TS3D_HD bool comes_before(const Voxel a, const Voxel b) {
  if (a.at[1] != b.at[1]) return a.at[1] < b.at[1];
  return a.at[2] != b.at[2] ? a.at[2] < b.at[2] : a.at[3] < b.at[3];
}

template <typename T>
void max_bins(const Context& context, SortedPairs pairs, PooledLayout layout, const T* feats,
              const Voxel* voxels, bool* won, T* out) {
  using Sum = Accumulator<T>;
  const auto pool = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int channel = digits.take(layout.runs) * kRun;
    const int64_t first = digits.rest;
    if (!pairs.starts_bin(first) || uint32_t(pairs.targets[first]) >= layout.targets) return;
    const int length = smaller(int(kRun), layout.channels - channel);
    Sum best[kRun] = {};
    int32_t winners[kRun] = {};
    bool found = false;
    pairs.for_each_in_bin(first, [&](int64_t pair, int64_t source) {
      const T* row = feats + source * layout.channels + channel;
      for (int i = 0; i < kRun && i < length; ++i) {
        const Sum value = row[i];
        const bool wins = !found || beats(value, best[i]) ||
                          (voxels && !beats(best[i], value) &&
                           comes_before(voxels[source], voxels[pairs.sources[winners[i]]]));
        if (wins) best[i] = value, winners[i] = int32_t(pair);
      }
      found = true;
    });
    T* bin = out + layout.at(pairs.targets[first], channel);
    for (int i = 0; i < kRun && i < length; ++i) {
      bin[int64_t(i) * layout.inner] = T(best[i]);
      if (won) won[int64_t(winners[i]) * layout.channels + channel + i] = true;
    }
  };
  for_each(context, pairs.count * layout.runs, pool, 1024);
}

// `out` and `won` [pairs, channels] come zeroed. A weighted sum reads `weights`, and a mean writes
// them. Equal maxima go to the first source, or with `coords` to the first voxel in axis order.
void pool_pairs(const Context& context, Array feats, Array sorted_targets, Array order,
                Array sources, Array coords, int64_t reduction, Array weights, Array won,
                Array out) {
  const SortedPairs pairs(sorted_targets, order, sources, feats.size(0));
  const PooledLayout layout(out);
  TS3D_REQUIRE(pairs.count <= INT32_MAX && (!coords || coords.size(0) == feats.size(0)));
  dispatch_floating(feats.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const T* values = feats.as<T>({pairs.source_count, layout.channels});
    if (reduction == kMax) {
      max_bins(context, pairs, layout, values, coords ? voxels_of(coords) : nullptr,
               won.optional<bool>({pairs.count, layout.channels}), out.as<T>());
    } else {
      sum_bins(context, pairs, layout, values, reduction == kMean,
               weights.as<Accumulator<T>>({pairs.count}), out.as<T>());
    }
  });
}
TS3D_EXPORT(pool_pairs);

template <typename T>
void collect_gradients(const Context& context, const T* grad, PooledLayout layout,
                       const Array& offsets, const Array& targets, const Array& weights,
                       const Array& won, const Array& out) {
  using Sum = Accumulator<T>;
  const int64_t count = targets.numel(), source_count = out.size(0);
  const int64_t* bounds = offsets.as<int64_t>({source_count + 1});
  const int32_t* target_of = targets.as<int32_t>({count});
  const Sum* weight_of = weights.optional<Sum>({count});
  const bool* winners = won.optional<bool>({count, layout.channels});
  T* rows = out.as<T>({source_count, layout.channels});
  const auto collect = TS3D_LAMBDA(int64_t task) {
    Digits digits{task};
    const int channel = digits.take(layout.runs) * kRun;
    const int64_t source = digits.rest, end = smaller(bounds[source + 1], count);
    const int length = smaller(int(kRun), layout.channels - channel);
    Sum sums[kRun] = {};
    for (int64_t pair = larger<int64_t>(bounds[source], 0); pair < end; ++pair) {
      if (uint32_t(target_of[pair]) >= layout.targets) continue;
      const T* bin = grad + layout.at(target_of[pair], channel);
      const Sum weight = weight_of ? weight_of[pair] : Sum(1);
      for (int i = 0; i < kRun && i < length; ++i) {
        const Sum share = weight * Sum(bin[int64_t(i) * layout.inner]);
        sums[i] += !winners || winners[pair * layout.channels + channel + i] ? share : Sum(0);
      }
    }
    T* row = rows + source * layout.channels + channel;
    for (int i = 0; i < kRun && i < length; ++i) row[i] = T(sums[i]);
  };
  for_each(context, source_count * layout.runs, collect, 1024);
}

void pool_pairs_backward(const Context& context, Array grad, Array offsets, Array targets,
                         Array weights, Array won, Array out) {
  dispatch_floating(grad.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    collect_gradients(context, grad.as<T>(), PooledLayout(grad), offsets, targets, weights, won,
                      out);
  });
}
TS3D_EXPORT(pool_pairs_backward);

}  // namespace ts3d
