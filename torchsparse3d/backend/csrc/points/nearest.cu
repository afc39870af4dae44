// Exact nearest neighbours. A warp takes one tile of the queries' tree, a query a lane, so that its
// queries lie close together and want the same few tiles of the targets' tree. A wanted tile is
// staged in shared memory, from where every lane reads every point.
#include "points/point_tree.cuh"

namespace ts3d::cloud {
namespace {

constexpr int kWarps = 4;
constexpr int kLocalNeighbors = 32;
// So few of a tile's points are quicker taken one by one than all 32 unrolled.
constexpr int kFewPoints = 10;

// Distances are not negative, so their bits order them, with NaN last. Hopper does this in one
// step.
__device__ __forceinline__ float lowest_of(float a, float b, float c) {
  return __uint_as_float(__vimin3_u32(__float_as_uint(a), __float_as_uint(b), __float_as_uint(c)));
}

__device__ __forceinline__ double lowest_of(double a, double b, double c) {
  return fmin(a, fmin(b, c));
}

template <typename T>
struct Nearest {
  T distance;
  int32_t index;

  // Indices are read only if some lane gains by the tile.
  __device__ __forceinline__ void scan(const Tile<T, kWidth>& tile, unsigned within,
                                       const T* query) {
    if (__popc(within) <= kFewPoints) {
      for (; within; within &= within - 1) {
        const int i = __ffs(within) - 1;
        const Nearest candidate{tile.distance(i, query), tile.index[i]};
        if (is_closer(candidate.distance, candidate.index, distance, index)) *this = candidate;
      }
      return;
    }
    T distances[kWidth], lowest = kInfinity<T>;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) distances[i] = tile.distance(i, query);
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) lowest = lowest_of(lowest, distances[i], distances[i + 1]);
    if (!__any_sync(kFullWarp, lowest <= distance)) return;
    int32_t first = kNoPoint;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int32_t candidate = tile.index[i];
      first = distances[i] == lowest ? min(first, candidate) : first;
    }
    if (is_closer(lowest, first, distance, index)) *this = {lowest, first};
  }
};

template <typename T>
struct KNearest {
  T distance;
  int32_t index;
  NeighborHeap<T> heap;

  // Candidates are listed first, so that the lanes update their heaps side by side.
  __device__ __forceinline__ void scan(const Tile<T, kWidth>& tile, unsigned, const T* query) {
    unsigned candidates = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) candidates |= (tile.distance(i, query) <= distance) << i;
    for (; candidates; candidates &= candidates - 1) {
      const int i = __ffs(candidates) - 1;
      const T candidate = tile.distance(i, query);
      if (!is_closer(candidate, tile.index[i], distance, index)) continue;
      heap.replace_farthest(candidate, tile.index[i]);
      distance = heap.distances[0];
      index = int32_t(heap.indices[0]);
    }
  }
};

template <typename T>
struct TreeSearch {
  Search<T> search;
  Trees<T, kWidth> queries, targets;

  __host__ __device__ int64_t warps() const { return search.queries.count * queries.tile_count; }
};

template <typename T>
struct TreeSearches {
  TreeSearch<T> each[2];
  int64_t warps;
};

// Local memory interleaves the lanes' heaps; in the output they would lie a row apart.
template <typename T>
struct LocalHeap {
  T distances[kLocalNeighbors];
  int64_t indices[kLocalNeighbors];

  __device__ NeighborHeap<T> or_row(const Search<T>& search, int64_t cloud, int query) {
    if (search.k > kLocalNeighbors) return search.row(cloud, query);
    return {distances, indices, search.k};
  }
};

template <typename T, bool kSingle>
__global__ void __launch_bounds__(kWarps * 32)
    search_trees(const __grid_constant__ TreeSearches<T> searches) {
  __shared__ Tile<T, kWidth> staged[kWarps];
  int64_t warp = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  if (warp >= searches.warps) return;
  const bool second = warp >= searches.each[0].warps();
  if (second) warp -= searches.each[0].warps();
  const TreeSearch<T>& task = searches.each[second];
  const int64_t cloud = warp / task.queries.tile_count;
  const int number = int(warp - cloud * task.queries.tile_count), lane = lane_id();

  const Tile<T, kWidth>& tile = task.queries.tile(cloud, number);
  const Box<T> query = Box<T>::of_point(tile.axis[0][lane], tile.axis[1][lane], tile.axis[2][lane],
                                        tile.index[lane]);
  const Box<T> all_queries = task.queries.tile_box(cloud, number);
  const bool exists = query.first != kNoPoint, usable = query.lo[0] == query.lo[0];
  const T start = usable ? kInfinity<T> : T(-1);
  if constexpr (kSingle) {
    Nearest<T> found{start, kNoPoint};
    walk(task.targets, cloud, query, all_queries, staged[threadIdx.x / 32], found);
    if (exists) task.search.write(cloud, query.first, 0, usable, found.distance, found.index);
  } else {
    LocalHeap<T> local;
    KNearest<T> found{start, kNoPoint, local.or_row(task.search, cloud, exists ? query.first : 0)};
    if (exists) found.heap.clear();
    walk(task.targets, cloud, query, all_queries, staged[threadIdx.x / 32], found);
    if (exists) task.search.write(cloud, query.first, usable, found.heap);
  }
}

template <typename T>
__global__ void search_everything(Search<T> search) {
  const int64_t row = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= search.queries.count * search.queries.size) return;
  const int64_t cloud = row / search.queries.size;
  const int query = int(row % search.queries.size);
  LocalHeap<T> local;
  search_all_targets(search, cloud, query, local.or_row(search, cloud, query));
}

int64_t nearest_workspace(const Context&, int64_t count, int64_t n, int64_t m, bool is_double) {
  return is_double ? Trees<double, kWidth>::bytes_for(count, n, m)
                   : Trees<float, kWidth>::bytes_for(count, n, m);
}
TS3D_EXPORT(nearest_workspace);

}  // namespace

void nearest(const Context& context, Array x_points, Array y_points, Array x_lengths,
             Array y_lengths, Array x_order, Array y_order, Array bytes, Array x_distances,
             Array x_indices, Array y_distances, Array y_indices) {
  dispatch_real(x_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> x(x_points, x_lengths), y(y_points, y_lengths);
    const Search<T> forward(x, y, x_distances, x_indices);
    const Search<T> backward = y_distances ? Search<T>(y, x, y_distances, y_indices) : forward;
    TS3D_REQUIRE(forward.k == backward.k);
    if (!bytes) {
      const auto run = [&](const Search<T>& search) {
        const int64_t rows = search.queries.count * search.queries.size;
        launch(context, search_everything<T>, dim3(ceil_div(rows, 64)), 64, 0, search);
      };
      run(forward);
      if (y_distances) run(backward);
      return;
    }
    Workspace workspace(bytes);
    const IndexedClouds<T> x_side(x, x_order, workspace), y_side(y, y_order, workspace);
    build_trees(context, x_side, &y_side);
    TreeSearches<T> searches{
        {{forward, x_side.trees, y_side.trees}, {backward, y_side.trees, x_side.trees}}};
    searches.warps = searches.each[0].warps() + (y_distances ? searches.each[1].warps() : 0);
    // The sparser cloud's warps each cover more targets, so they start first.
    if (y_distances && y.size < x.size) std::swap(searches.each[0], searches.each[1]);
    launch(context, forward.k == 1 ? search_trees<T, true> : search_trees<T, false>,
           dim3(ceil_div(searches.warps, kWarps)), kWarps * 32, 0, searches);
  });
}
TS3D_EXPORT(nearest);

}  // namespace ts3d::cloud
