// Building a point tree on the CPU, and walking one with a vector of queries.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "core/for_each.h"
#include "core/vectorized.h"
#include "points/nearest.h"
#include "points/point_tree.h"

namespace ts3d::cloud {

constexpr int kWidth = 16;

// Keeps its buffers from one cloud to the next.
template <typename T>
class TreeBuilder {
 public:
  void build(const Clouds<T>& clouds, int64_t cloud, const Trees<T, kWidth>& trees) {
    points_ = clouds.point(cloud, 0);
    order_.resize(clouds.size);
    spare_.resize(clouds.size);
    int usable = 0, end = clouds.size;
    for (int i = 0; i < clouds.size; ++i)
      order_[clouds.usable(cloud, i) ? usable++ : --end] = {0, i};
    sort(0, usable, 0);

    for (int number = 0; number < trees.node_count(0) * kWidth; ++number) {
      if (number % 1024 == 0) check_interrupt();
      Box<T> box;
      for (int lane = 0; number < trees.tile_count && lane < kWidth; ++lane) {
        const int slot = number * kWidth + lane;
        Tile<T, kWidth>& tile = trees.tile(cloud, number);
        tile.index[lane] = slot < clouds.size ? order_[slot].index : kNoPoint;
        for (int a = 0; a < 3; ++a) tile.axis[a][lane] = slot < usable ? point(slot)[a] : kNaN<T>;
        if (slot < usable) box.add(box_at(slot));
      }
      trees.node(cloud, 0, number / kWidth).set(number % kWidth, box);
    }
    for (int level = 1; level < trees.height; ++level) {
      for (int number = 0; number < trees.node_count(level) * kWidth; ++number) {
        Box<T> box;
        for (int i = 0; number < trees.node_count(level - 1) && i < kWidth; ++i) {
          box.add(trees.node(cloud, level - 1, number).box(i));
        }
        trees.node(cloud, level, number / kWidth).set(number % kWidth, box);
      }
    }
  }

 private:
  static constexpr int kDigitBits = 9, kMaxDepth = 8;

  struct Entry {
    uint32_t key;
    int32_t index;
  };

  const T* point(int slot) const { return points_ + int64_t(order_[slot].index) * 3; }

  Box<T> box_at(int slot) const {
    return Box<T>::of_point(point(slot)[0], point(slot)[1], point(slot)[2], order_[slot].index);
  }

  // A crowded cell is sorted again on a curve of its own, so outliers and clusters do no harm.
  void sort(int begin, int end, int depth) {
    Box<T> box;
    for (int slot = begin; slot < end; ++slot) box.add(box_at(slot));
    if (end - begin <= kWidth || std::equal(box.lo, box.lo + 3, box.hi)) return;
    check_interrupt();
    end - begin > 32768 ? sort_on_curve<9>(begin, end, box) : sort_on_curve<6>(begin, end, box);
    for (int first = begin, last; first < end && depth < kMaxDepth; first = last) {
      for (last = first + 1; last < end && order_[last].key == order_[first].key;) ++last;
      if (last - first > 2 * kWidth) sort(first, last, depth + 1);
    }
  }

  template <int kBits>
  void sort_on_curve(int begin, int end, const Box<T>& box) {
    const Curve<T, kBits> curve(box);
    vectorized([&] {
      for (int first = begin; first < end; first += kWidth) {
        T axis[3][kWidth];
        uint32_t keys[kWidth];
        for (int i = 0; i < kWidth; ++i) {
          for (int a = 0; a < 3; ++a) axis[a][i] = point(smaller(first + i, end - 1))[a];
        }
        TS3D_LANES
        for (int i = 0; i < kWidth; ++i) keys[i] = curve.key(axis[0][i], axis[1][i], axis[2][i]);
        for (int i = 0; i < smaller(kWidth, end - first); ++i) order_[first + i].key = keys[i];
      }
    });
    Entry *from = order_.data(), *to = spare_.data();
    for (int shift = 0; shift < 3 * kBits; shift += kDigitBits, std::swap(from, to)) {
      check_interrupt();
      int starts[1 << kDigitBits] = {};
      const auto digit = [&](int slot) {
        return from[slot].key >> shift & ((1 << kDigitBits) - 1);
      };
      for (int slot = begin; slot < end; ++slot) ++starts[digit(slot)];
      int total = begin;
      for (int& start : starts) start = std::exchange(total, total + start);
      for (int slot = begin; slot < end; ++slot) to[starts[digit(slot)]++] = from[slot];
    }
    if (from != order_.data()) std::copy(from + begin, from + end, order_.data() + begin);
  }

  const T* points_ = nullptr;
  std::vector<Entry> order_, spare_;
};

// The trees of one batch, in the call's scratch memory.
template <typename T>
Trees<T, kWidth> build_trees(const Context& context, const Clouds<T>& clouds) {
  TS3D_REQUIRE(clouds.dims == 3);
  const auto trees = in_scratch(context, [&](Workspace& space) {
    return Trees<T, kWidth>(clouds.count, clouds.size, space);
  });
  parallel_tasks(clouds.count, [&](const auto& next) {
    TreeBuilder<T> builder;
    for (int64_t cloud; (cloud = next()) >= 0;) builder.build(clouds, cloud, trees);
  });
  return trees;
}

// A bit for each lane that passes. The bits come from a table, since SSE cannot shift by a vector.
template <typename Test>
uint32_t lanes_where(const Test& test) {
  static constexpr uint32_t kBits[kWidth] = {1,   2,   4,    8,    16,   32,   64,    128,
                                             256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  uint32_t lanes = 0;
  TS3D_LANES
  for (int i = 0; i < kWidth; ++i) lanes |= kBits[i] & -uint32_t(test(i));
  return lanes;
}

// What a neighbour must beat, for each query of a tile. Negative where there is no query.
template <typename T>
struct alignas(64) Limits {
  T distance[kWidth];
  int32_t index[kWidth];

  // As integers, whose maximum vectorises.
  T reach() const {
    BitsOf<T> highest = std::numeric_limits<BitsOf<T>>::min();
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) highest = larger(highest, bit_cast<BitsOf<T>>(distance[i]));
    return bit_cast<T>(highest);
  }

  bool wants(const Tile<T, kWidth>& queries, const Box<T>& box) const {
    int wanted = 0;
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) {
      const auto query =
          Box<T>::of_point(queries.axis[0][i], queries.axis[1][i], queries.axis[2][i], 0);
      wanted |= is_closer(box.squared_gap(query), box.first, distance[i], index[i]);
    }
    return wanted;
  }
};

template <typename T>
bool has_point_within(const Tile<T, kWidth>& tile, const Box<T>& box, T reach) {
  int within = 0;
  TS3D_LANES
  for (int i = 0; i < kWidth; ++i) {
    within |= is_within(tile.axis[0][i], tile.axis[1][i], tile.axis[2][i], box, reach);
  }
  return within;
}

// The children of a node that are still to be visited.
template <typename T>
struct alignas(64) Frontier {
  static constexpr int32_t kDone = std::numeric_limits<int32_t>::max();
  T gap[kWidth];
  int32_t rank[kWidth];  // the distance from the queries' centre, above the child's slot
  int misses;            // tiles that were within reach, with no point that was

  void open(const Node<T, kWidth>& node, const Box<T>& all_queries) {
    const Box<T> center = all_queries.center();
    float from_center[kWidth];
    misses = 0;
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) {
      gap[i] = node.box(i).squared_gap(all_queries);
      from_center[i] = float(node.box(i).squared_gap(center));
    }
    std::memcpy(rank, from_center, sizeof(rank));
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) {
      rank[i] = (rank[i] & 0x7f7ffff0) | i | (node.first[i] == kNoPoint ? kDone : 0);
    }
  }

  // Misses come in crowds, and testing all the tiles at once is cheaper than taking each in turn.
  void note_miss(const Tile<T, kWidth>* tiles, int count, const Box<T>& all_queries, T reach) {
    if (++misses != 2) return;
    TS3D_LANES
    for (int i = 0; i < count; ++i) {
      rank[i] |= has_point_within(tiles[i], all_queries, reach) ? 0 : kDone;
    }
  }

  // The nearest within reach, or -1.
  int take(T reach) {
    int32_t nearest = kDone;
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) {
      nearest = smaller(nearest, rank[i] | (gap[i] <= reach ? 0 : kDone));
    }
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) rank[i] |= rank[i] == nearest ? kDone : 0;
    return nearest == kDone ? -1 : nearest % kWidth;
  }
};

// Calls `scan` on every tile that may beat some query's limit, nearest first. `scan` lowers the
// limits, and returns false if it left them all alone.
template <typename T, typename Scan>
void walk(const Trees<T, kWidth>& trees, int64_t cloud, const Tile<T, kWidth>& queries,
          const Box<T>& all_queries, const Limits<T>& limits, const Scan& scan) {
  Frontier<T> frontiers[Trees<T, kWidth>::kMaxHeight];
  int level = trees.height - 1, position = 0;
  T reach = limits.reach();
  frontiers[level].open(trees.node(cloud, level, 0), all_queries);
  while (level < trees.height) {
    const int slot = frontiers[level].take(reach);
    if (slot < 0) {
      ++level;
      position /= kWidth;
      continue;
    }
    const int child = position * kWidth + slot;
    if (level == 0 && !has_point_within(trees.tile(cloud, child), all_queries, reach)) {
      const int first = child - slot, count = smaller(kWidth, trees.tile_count - first);
      frontiers[0].note_miss(&trees.tile(cloud, first), count, all_queries, reach);
    } else if (limits.wants(queries, trees.node(cloud, level, position).box(slot))) {
      if (level > 0) {
        --level;
        position = child;
        frontiers[level].open(trees.node(cloud, level, position), all_queries);
      } else if (scan(trees.tile(cloud, child))) {
        reach = limits.reach();
      }
    }
  }
}

}  // namespace ts3d::cloud
