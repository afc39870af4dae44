// Exact nearest neighbours. A tile of the queries' tree fills a vector, so that sixteen queries
// which lie close together walk the targets' tree as one, and each target is broadcast to them all.
#include "core/binding.h"
#include "points/point_tree_cpu.h"

namespace ts3d::cloud {
namespace {

constexpr int kTilesATask = 16;

template <typename T>
using Distances = T[kWidth][kWidth];  // [target][query]

// Whether any query has a target at or within its limit.
template <typename T>
bool measure(const Tile<T, kWidth>& queries, const Tile<T, kWidth>& targets,
             const Limits<T>& limits, Distances<T>& __restrict distances, T* __restrict lowest) {
  int within = 0;
  TS3D_LANES
  for (int i = 0; i < kWidth; ++i) {
    T even = kInfinity<T>, odd = kInfinity<T>;
    TS3D_UNROLLED
    for (int j = 0; j < kWidth; ++j) {
      distances[j][i] = squared_norm(queries.axis[0][i] - targets.axis[0][j],
                                     queries.axis[1][i] - targets.axis[1][j],
                                     queries.axis[2][i] - targets.axis[2][j]);
      T& chain = j % 2 ? odd : even;
      chain = smaller(chain, distances[j][i]);
    }
    lowest[i] = smaller(even, odd);
    within |= lowest[i] <= limits.distance[i];
  }
  return within;
}

template <typename T>
void keep_nearest(const Tile<T, kWidth>& targets, const Distances<T>& distances, const T* lowest,
                  Limits<T>& __restrict limits) {
  TS3D_LANES
  for (int i = 0; i < kWidth; ++i) {
    int32_t first = kNoPoint;
    TS3D_UNROLLED
    for (int j = 0; j < kWidth; ++j) {
      first = smaller(first, targets.index[j] | (distances[j][i] == lowest[i] ? 0 : kNoPoint));
    }
    const int32_t closer =
        -int32_t(is_closer(lowest[i], first, limits.distance[i], limits.index[i]));
    limits.index[i] = (first & closer) | (limits.index[i] & ~closer);
    limits.distance[i] = smaller(limits.distance[i], lowest[i]);
  }
}

template <typename T>
void search_tile(const Search<T>& search, const Trees<T, kWidth>& query_trees,
                 const Trees<T, kWidth>& target_trees, int64_t cloud, int number) {
  const Tile<T, kWidth> queries = query_trees.tile(cloud, number);
  const Box<T> all_queries = query_trees.tile_box(cloud, number);
  const auto usable = [&](int i) { return !std::isnan(queries.axis[0][i]); };
  const auto heap = [&](int i) { return search.row(cloud, queries.index[i]); };
  const int count = smaller(kWidth, search.queries.size - number * kWidth);
  Limits<T> limits;
  for (int i = 0; i < kWidth; ++i) {
    limits.distance[i] = usable(i) ? kInfinity<T> : T(-1);
    limits.index[i] = kNoPoint;
  }
  for (int i = 0; i < count && search.k > 1; ++i) heap(i).clear();

  walk(target_trees, cloud, queries, all_queries, limits, [&](const Tile<T, kWidth>& targets) {
    alignas(64) Distances<T> distances;
    alignas(64) T lowest[kWidth];
    if (!measure(queries, targets, limits, distances, lowest)) return false;
    if (search.k == 1) {
      keep_nearest(targets, distances, lowest, limits);
      return true;
    }
    for (int i = 0; i < count; ++i) {
      for (int j = 0; j < kWidth && lowest[i] <= limits.distance[i]; ++j) {
        if (!is_closer(distances[j][i], targets.index[j], limits.distance[i], limits.index[i])) {
          continue;
        }
        heap(i).replace_farthest(distances[j][i], targets.index[j]);
        limits.distance[i] = heap(i).distances[0];
        limits.index[i] = int32_t(heap(i).indices[0]);
      }
    }
    return true;
  });

  for (int i = 0; i < count; ++i) {
    if (search.k > 1) {
      search.write(cloud, queries.index[i], usable(i), heap(i));
    } else {
      search.write(cloud, queries.index[i], 0, usable(i), limits.distance[i], limits.index[i]);
    }
  }
}

template <typename T>
void search_trees(const Search<T>& search, const Trees<T, kWidth>& queries,
                  const Trees<T, kWidth>& targets) {
  const int64_t tiles = search.queries.count * queries.tile_count;
  parallel_tasks(ceil_div(tiles, kTilesATask), [&](const auto& next) {
    vectorized([&] {
      for (int64_t task; (task = next()) >= 0;) {
        for (int64_t i = task * kTilesATask; i < smaller((task + 1) * kTilesATask, tiles); ++i) {
          search_tile(search, queries, targets, i / queries.tile_count, i % queries.tile_count);
        }
      }
    });
  });
}

template <typename T>
void search_everything(const Search<T>& search) {
  const int size = search.queries.size;
  const int64_t grain = 1 + 16384 / (1 + int64_t(search.targets.size) * search.targets.dims);
  parallel_for(search.queries.count * size, grain, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      for (int64_t row = begin; row < end; ++row) {
        search_all_targets(search, row / size, row % size, search.row(row / size, row % size));
      }
    });
  });
}

int64_t nearest_workspace(const Context&, int64_t count, int64_t n, int64_t m, bool is_double) {
  return is_double ? Trees<double, kWidth>::bytes_for(count, n, m)
                   : Trees<float, kWidth>::bytes_for(count, n, m);
}
TS3D_EXPORT(nearest_workspace);

}  // namespace

void nearest(const Context&, Array x_points, Array y_points, Array x_lengths, Array y_lengths,
             Array, Array, Array bytes, Array x_distances, Array x_indices, Array y_distances,
             Array y_indices) {
  dispatch_real(x_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> x(x_points, x_lengths), y(y_points, y_lengths);
    const Search<T> forward(x, y, x_distances, x_indices);
    if (!bytes) {
      search_everything(forward);
      if (y_distances) search_everything(Search<T>(y, x, y_distances, y_indices));
      return;
    }
    TS3D_REQUIRE(x.dims == 3);
    require(reinterpret_cast<uintptr_t>(bytes.data) % 64 == 0, "the workspace is not aligned");
    Workspace workspace(bytes);
    const Trees<T, kWidth> x_trees(x.count, x.size, workspace), y_trees(y.count, y.size, workspace);
    parallel_tasks(2 * x.count, [&](const auto& next) {
      TreeBuilder<T> builder;
      for (int64_t task; (task = next()) >= 0;) {
        builder.build(task % 2 ? y : x, task / 2, task % 2 ? y_trees : x_trees);
      }
    });
    search_trees(forward, x_trees, y_trees);
    if (y_distances) search_trees(Search<T>(y, x, y_distances, y_indices), y_trees, x_trees);
  });
}
TS3D_EXPORT(nearest);

}  // namespace ts3d::cloud
