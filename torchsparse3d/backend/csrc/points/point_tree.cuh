// Building point trees on the GPU, and walking one with a warp.
#pragma once

#include "core/block.cuh"
#include "points/nearest.h"
#include "points/point_tree.h"

namespace ts3d::cloud {

constexpr int kWidth = 32;

template <typename T>
struct IndexedClouds {
  Clouds<T> clouds;
  Trees<T, kWidth> trees;
  const int64_t* order;  // [count, size]: the argsort of curve_keys, or null for small clouds

  IndexedClouds(const Clouds<T>& clouds, const Array& order, Workspace& workspace)
      : clouds(clouds),
        trees(clouds.count, clouds.size, workspace),
        order(order.optional<int64_t>({clouds.count, clouds.size})) {
    TS3D_REQUIRE(clouds.dims == 3);
  }
};

// For one batch, or for two of the same count.
template <typename T>
void build_trees(const Context& context, const IndexedClouds<T>& x,
                 const IndexedClouds<T>* y = nullptr);

// Integers in the order of the floats, for the warp's integer reductions. Its own inverse.
__device__ __forceinline__ int ordered(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

__device__ __forceinline__ float warp_lowest(float value) {
  return __int_as_float(ordered(warp_min(ordered(__float_as_int(value)))));
}

__device__ __forceinline__ double warp_lowest(double value) {
  for (int offset = 16; offset; offset >>= 1) {
    value = smaller(value, __shfl_xor_sync(kFullWarp, value, offset));
  }
  return value;
}

template <typename T>
__device__ __forceinline__ Box<T> warp_union(Box<T> box) {
  for (int a = 0; a < 3; ++a) {
    box.lo[a] = warp_lowest(box.lo[a]);
    box.hi[a] = -warp_lowest(-box.hi[a]);
  }
  box.first = warp_min(box.first);
  return box;
}

// At least the largest of the warp's distances. Lanes without a query hold a negative one.
template <typename T>
__device__ __forceinline__ T warp_reach(T distance) {
  return __int_as_float(warp_max(__float_as_int(__double2float_ru(distance))));
}

template <>
__device__ __forceinline__ float warp_reach(float distance) {
  return __int_as_float(warp_max(__float_as_int(distance)));
}

// Shows `found.scan` every tile that may hold a point closer to some lane's query than that lane's
// `found.distance` and `found.index`. Each lane tests one child of a node against the box of all
// the queries; the nearest child that is left is then tested against each query. Lane l keeps the
// unvisited children of level l, so there is no stack.
template <typename T, typename Found>
__device__ __forceinline__ void walk(const Trees<T, kWidth>& trees, int64_t cloud,
                                     const Box<T>& query, const Box<T>& all_queries,
                                     Tile<T, kWidth>& staged, Found& found) {
  const int lane = lane_id();
  const Box<T> center = all_queries.center();
  const Tile<T, kWidth>* tiles = &trees.tile(cloud, 0);
  T reach = warp_reach(found.distance);
  int level = trees.height - 1, position = 0;
  unsigned unvisited = kFullWarp, saved = 0;
  while (true) {
    const Node<T, kWidth>& node = trees.node(cloud, level, position);
    const Box<T> own = node.box(lane);
    const T gap = own.squared_gap(all_queries);
    const unsigned rank = (__float_as_uint(float(own.squared_gap(center))) & 0x7fffffe0) | lane;
    bool waiting = (unvisited >> lane & 1) && own.first != kNoPoint;
    int child = -1;
    while (true) {
      waiting &= gap <= reach;
      const unsigned nearest = warp_min(waiting ? rank : ~0u);
      if (nearest == ~0u) break;
      const int slot = nearest & 31;
      waiting &= lane != slot;
      const Box<T> box = node.box(slot);
      const bool wanted = is_closer(box.squared_gap(query), box.first, found.distance, found.index);
      if (!__any_sync(kFullWarp, wanted)) continue;
      if (level > 0) {
        child = position * kWidth + slot;
        break;
      }
      const Tile<T, kWidth>& tile = tiles[position * kWidth + slot];
      const T x = tile.axis[0][lane], y = tile.axis[1][lane], z = tile.axis[2][lane];
      const int32_t index = tile.index[lane];
      const unsigned within = __ballot_sync(kFullWarp, is_within(x, y, z, all_queries, reach));
      if (!within) continue;
      __syncwarp();
      staged.axis[0][lane] = x;
      staged.axis[1][lane] = y;
      staged.axis[2][lane] = z;
      staged.index[lane] = index;
      __syncwarp();
      found.scan(staged, within, query.lo);
      reach = warp_reach(found.distance);
    }
    if (child >= 0) {
      const unsigned rest = __ballot_sync(kFullWarp, waiting);
      if (lane == level) saved = rest;
      --level;
      position = child;
      unvisited = kFullWarp;
    } else {
      do {
        if (++level == trees.height) return;
        position /= kWidth;
        unvisited = __shfl_sync(kFullWarp, saved, level);
      } while (unvisited == 0);
    }
  }
}

}  // namespace ts3d::cloud
