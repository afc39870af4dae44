// Ball queries, a warp a query. A ball holds its k lowest indices. Testing the points in order
// fills a crowded ball soonest. Once that looks slow, the warp finds them 32 at a time in the
// cloud's tree, if it has one.
#include "points/point_tree.cuh"

namespace ts3d::cloud {
namespace {

// A step in the tree costs about as much as testing this many points in order.
constexpr int kPointsAStep = 64;

template <typename T>
struct Balls {
  Clouds<T> queries, targets;
  Trees<T, kWidth> trees;
  bool has_trees;
  T limit;  // the squared radius
  int k;
  int64_t *indices, *counts;
};

// Gives lane i the ball's i-th lowest index from `start` on, or kNoPoint, for i below `wanted`.
// Each lane tests one child of a node. The child with the lowest index inside goes first, so a
// crowded ball soon has a bound that rules out most of its tiles.
template <typename T>
__device__ __forceinline__ int32_t lowest_in_ball(const Balls<T>& p, int64_t cloud, const T* center,
                                                  int start, int wanted, int& steps) {
  const int lane = lane_id();
  const Box<T> query = Box<T>::of_point(center[0], center[1], center[2], 0);
  int32_t waiting[Trees<T, kWidth>::kMaxHeight], kept = kNoPoint, bound = kNoPoint;
  int level = p.trees.height - 1, position = 0;
  const auto open = [&] {
    const Box<T> box = p.trees.node(cloud, level, position).box(lane);
    return box.squared_gap(query) < p.limit ? box.first : kNoPoint;
  };
  for (int32_t own = open();; ++steps) {
    const int32_t lowest = warp_min(own);
    if (lowest >= bound) {
      if (++level == p.trees.height) return kept;
      position /= kWidth;
      own = waiting[level];
      continue;
    }
    const int child = position * kWidth + lowest_bit(__ballot_sync(kFullWarp, own == lowest));
    if (own == lowest) own = kNoPoint;
    if (level > 0) {
      waiting[level--] = own;
      position = child;
      own = open();
      continue;
    }
    const Tile<T, kWidth>& tile = p.trees.tile(cloud, child);
    const int32_t index = tile.index[lane];
    const bool is_new = (tile.distance(lane, query.lo) < p.limit) & (index >= start);
    for (unsigned hits = __ballot_sync(kFullWarp, is_new & (index < bound)); hits;
         hits &= hits - 1) {
      const int32_t hit = __shfl_sync(kFullWarp, index, lowest_bit(hits));
      const int32_t below = __shfl_up_sync(kFullWarp, kept, 1);
      kept = min(kept, lane ? max(hit, below) : hit);
    }
    bound = __shfl_sync(kFullWarp, kept, wanted - 1);
  }
}

template <typename T>
__global__ void __launch_bounds__(128) fill_balls(const __grid_constant__ Balls<T> p) {
  const int64_t row = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row >= p.queries.count * p.queries.size) return;
  const int64_t cloud = row / p.queries.size;
  const int query = int(row % p.queries.size), lane = lane_id();
  const int length = p.queries.usable(cloud, query) ? p.targets.length(cloud) : 0;
  const T* center = p.queries.point(cloud, query);
  int64_t* out = p.indices + row * p.k;
  int found = 0, start = 0;

  for (int steps = 0; start < length && found < p.k;) {
    // With a large k the walks can add up to more than the rest of the cloud would cost in order.
    const bool is_sparse = start / kPointsAStep >= found + 2;
    if (p.has_trees && is_sparse && steps < (length - start) / kPointsAStep) {
      const int wanted = min(p.k - found, 32);
      const int32_t index = lowest_in_ball(p, cloud, center, start, wanted, steps);
      const int count = min(wanted, __popc(__ballot_sync(kFullWarp, index != kNoPoint)));
      if (lane < count) out[found + lane] = index;
      found += count;
      start = count < wanted ? length : __shfl_sync(kFullWarp, index, wanted - 1) + 1;
      continue;
    }
    for (const int end = min(start + kPointsAStep, length); start < end; start += 32) {
      const int i = start + lane;
      const bool inside = i < length && squared_distance(p.targets.point(cloud, i), center,
                                                         p.targets.dims) < p.limit;
      const unsigned hits = __ballot_sync(kFullWarp, inside);
      const int slot = found + __popc(hits & ((1u << lane) - 1));
      if (inside && slot < p.k) out[slot] = i;
      found += __popc(hits);
    }
  }
  __syncwarp();
  for (int slot = found + lane; slot < p.k; slot += 32) out[slot] = found ? out[0] : -1;
  if (lane == 0) p.counts[row] = min(found, p.k);
}

void ball_query(const Context& context, Array query_points, Array target_points,
                Array query_lengths, Array target_lengths, bool use_trees, Array order,
                double radius, Array indices, Array counts) {
  dispatch_real(query_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> queries(query_points, query_lengths), targets(target_points, target_lengths);
    queries.require_like(targets);
    const int64_t k = indices.size(2);
    TS3D_REQUIRE(k <= kMaxPoints);
    Balls<T> balls{queries,
                   targets,
                   {},
                   use_trees,
                   T(radius * radius),
                   int(k),
                   indices.as<int64_t>({queries.count, queries.size, k}),
                   counts.as<int64_t>({queries.count, queries.size})};
    if (use_trees) {
      const auto indexed = in_scratch(
          context, [&](Workspace& space) { return IndexedClouds<T>(targets, order, space); });
      build_trees(context, indexed);
      balls.trees = indexed.trees;
    }
    launch(context, fill_balls<T>, dim3(ceil_div(queries.count * queries.size, 4)), 128, 0, balls);
  });
}
TS3D_EXPORT(ball_query);

}  // namespace
}  // namespace ts3d::cloud
