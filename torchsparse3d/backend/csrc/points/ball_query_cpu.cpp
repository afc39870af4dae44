// Ball queries. A ball holds its k lowest indices. Testing the points in order fills a crowded ball
// soonest; once that looks slow, the rest comes from the cloud's tree, if it has one.
#include "points/point_tree_cpu.h"
#include "points/transposed_cpu.h"

namespace ts3d::cloud {
namespace {

// Finding a point in the tree costs about as much as testing this many blocks.
constexpr int kBlocksAHit = 4;

// The lowest indices offered so far, in order. An insertion is a few vector steps, with no branch.
class LowestIndices {
 public:
  static constexpr int kCapacity = 1024;

  int count() const { return count_; }
  const int32_t* begin() const { return lists_[side_] + 1; }
  int32_t bound() const { return count_ < wanted_ ? kNoPoint : begin()[count_ - 1]; }

  void offer(int32_t index) {
    lists_[side_][count_ + 1] = kNoPoint;
    count_ = smaller(count_ + 1, wanted_);
    for (int first = 0; first < count_; first += kWidth) {
      const int32_t* from = lists_[side_] + first;
      int32_t* to = lists_[1 - side_] + first + 1;
#pragma GCC ivdep
      TS3D_LANES
      for (int i = 0; i < kWidth; ++i) to[i] = smaller(from[i + 1], larger(from[i], index));
    }
    side_ = 1 - side_;
  }

  void clear(int wanted) { wanted_ = wanted, count_ = 0; }

 private:
  int32_t lists_[2][kCapacity + 2] = {{-1}, {-1}};  // after a -1; each is made from the other
  int wanted_ = 0, count_ = 0, side_ = 0;
};

// Offers the ball's points from `start` on. The child with the lowest index inside goes first, so a
// crowded ball soon has a bound that rules out most of its tiles.
template <typename T>
void search_tree(const Trees<T, kWidth>& trees, int64_t cloud, const T* center, T limit,
                 int32_t start, LowestIndices& found) {
  const Box<T> query = Box<T>::of_point(center[0], center[1], center[2], 0);
  alignas(64) int32_t waiting[Trees<T, kWidth>::kMaxHeight][kWidth];
  int level = trees.height - 1, position = 0;
  const auto open = [&] {
    const Node<T, kWidth>& node = trees.node(cloud, level, position);
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) {
      waiting[level][i] = node.first[i] | (node.box(i).squared_gap(query) < limit ? 0 : kNoPoint);
    }
  };
  for (open(); level < trees.height;) {
    int32_t *own = waiting[level], lowest = kNoPoint;
    const int32_t bound = found.bound();
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) lowest = smaller(lowest, own[i]);
    if (lowest >= bound) {
      ++level;
      position /= kWidth;
      continue;
    }
    const int child =
        position * kWidth + lowest_bit(lanes_where([&](int i) { return own[i] == lowest; }));
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) own[i] |= own[i] == lowest ? kNoPoint : 0;
    if (level > 0) {
      --level;
      position = child;
      open();
      continue;
    }
    const Tile<T, kWidth>& tile = trees.tile(cloud, child);
    uint32_t inside = lanes_where([&](int i) {
      return (tile.distance(i, query.lo) < limit) & (tile.index[i] >= start) &
             (tile.index[i] < bound);
    });
    for (; inside; inside &= inside - 1) found.offer(tile.index[lowest_bit(inside)]);
  }
}

// Returns how many points it wrote.
template <typename T>
int64_t fill_ball(const Transposed<T>& points, const Trees<T, kWidth>& trees, int64_t cloud,
                  const T* center, T limit, int64_t k, LowestIndices& rest, int64_t* out) {
  int64_t found = 0;
  bool may_search = trees.height > 0;
  for (int block = 0; block < points.blocks && found < k; ++block) {
    if (may_search && block >= kBlocksAHit * (found + 2)) {
      rest.clear(int(smaller<int64_t>(k - found, LowestIndices::kCapacity)));
      search_tree(trees, cloud, center, limit, block * kBlock, rest);
      if (rest.count() < LowestIndices::kCapacity) {
        return std::copy_n(rest.begin(), rest.count(), out + found) - out;
      }
      may_search = false;
    }
    T distances[kBlock];
    points.measure(block, center, distances);
    int hits = 0;
    for (int i = 0; i < kBlock; ++i) hits += distances[i] < limit;
    for (int first = 0; hits && first < kBlock; first += kWidth) {
      uint32_t inside = lanes_where([&](int i) { return distances[first + i] < limit; });
      for (; inside && found < k; inside &= inside - 1) {
        out[found++] = block * kBlock + first + lowest_bit(inside);
      }
    }
  }
  return found;
}

void ball_query(const Context& context, Array query_points, Array target_points,
                Array query_lengths, Array target_lengths, bool use_trees, Array, double radius,
                Array index_array, Array count_array) {
  dispatch_real(query_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> queries(query_points, query_lengths), targets(target_points, target_lengths);
    queries.require_like(targets);
    TS3D_REQUIRE(queries.dims > 0);
    const int64_t k = index_array.size(2);
    int64_t* indices = index_array.as<int64_t>({queries.count, queries.size, k});
    int64_t* counts = count_array.as<int64_t>({queries.count, queries.size});
    const auto trees = use_trees ? build_trees(context, targets) : Trees<T, kWidth>();
    std::vector<Transposed<T>> points(targets.count);
    for_each(
        context, targets.count, [&](int64_t cloud) { points[cloud].load(targets, cloud); },
        1 + 8192 / (1 + targets.size));
    parallel_vectorized(queries.count * queries.size, 64, [&](int64_t begin, int64_t end) {
      LowestIndices rest;
      for (int64_t row = begin; row < end; ++row) {
        const int64_t cloud = row / queries.size, query = row % queries.size;
        int64_t *out = indices + row * k, found = 0;
        if (queries.usable(cloud, query)) {
          found = fill_ball(points[cloud], trees, cloud, queries.point(cloud, query),
                            T(radius * radius), k, rest, out);
        }
        for (int64_t slot = found; slot < k; ++slot) out[slot] = found ? out[0] : -1;
        counts[row] = found;
      }
    });
  });
}
TS3D_EXPORT(ball_query);

}  // namespace
}  // namespace ts3d::cloud
