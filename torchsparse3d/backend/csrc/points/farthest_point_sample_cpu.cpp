// Farthest point sampling, a thread a cloud. Each point has a gap, its distance to the sample so
// far. With a tree, a round visits only the tiles that the new point can come closer to.
#include "core/memory.h"
#include "points/point_tree_cpu.h"
#include "points/transposed_cpu.h"

namespace ts3d::cloud {
namespace {

template <typename T>
void sample_cloud(const Clouds<T>& clouds, int64_t cloud, int64_t k, int64_t* out) {
  using Bits = BitsOf<T>;
  Transposed<T> points;
  points.load(clouds, cloud);
  // Each point's distance to the sample, as bits in the same order; -1 once it cannot be chosen.
  std::vector<Bits> gaps(int64_t(points.blocks) * kBlock, -1);
  int chosen = -1;
  for (int i = clouds.length(cloud) - 1; i >= 0; --i) {
    if (clouds.usable(cloud, i)) gaps[chosen = i] = std::numeric_limits<Bits>::max();
  }
  for (int64_t round = 0; round < k; ++round) {
    if (round % 16 == 0) check_interrupt();
    out[round] = chosen;
    if (chosen < 0) continue;
    gaps[chosen] = -1;
    Bits widest = -1;
    int widest_block = 0;
    for (int block = 0; block < points.blocks; ++block) {
      T distances[kBlock];
      Bits bits[kBlock], highest = -1, *gap = &gaps[block * kBlock];
      points.measure(block, clouds.point(cloud, chosen), distances);
      std::memcpy(bits, distances, sizeof(bits));
      for (int i = 0; i < kBlock; ++i) {
        gap[i] = smaller(gap[i], bits[i] & std::numeric_limits<Bits>::max());
        highest = larger(highest, gap[i]);
      }
      if (highest > widest) widest_block = block;
      widest = larger(widest, highest);
    }
    for (chosen = widest_block * kBlock; gaps[chosen] != widest;) ++chosen;
    if (widest < 0) chosen = -1;
  }
}

// The farthest point in each child of a node, or the points of a tile. Gaps are as above.
template <typename T>
struct alignas(64) Candidates {
  using Bits = BitsOf<T>;
  Bits gap[kWidth];
  int32_t index[kWidth];

  static Bits bits_of(T distance) {
    return bit_cast<Bits>(distance) & std::numeric_limits<Bits>::max();
  }

  // The lowest index wins a tie.
  std::pair<Bits, int32_t> farthest() const {
    Bits widest = -1;
    int32_t first = kNoPoint;
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) widest = larger(widest, gap[i]);
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) {
      first = smaller(first, index[i] | (gap[i] == widest ? 0 : kNoPoint));
    }
    return {widest, first};
  }

  // A bit for each child in which choosing `chosen` can change a gap.
  uint32_t reached(const Node<T, kWidth>& node, const Box<T>& chosen) const {
    return lanes_where([&](int i) {
      return (bits_of(node.box(i).squared_gap(chosen)) < gap[i]) | (index[i] == chosen.first);
    });
  }

  void lower(const Tile<T, kWidth>& __restrict tile, const Box<T> chosen) {
    TS3D_LANES
    for (int i = 0; i < kWidth; ++i) {
      gap[i] =
          smaller(gap[i], bits_of(tile.distance(i, chosen.lo))) | -Bits(index[i] == chosen.first);
    }
  }
};

template <typename T>
void sample_tree(const Clouds<T>& clouds, const Trees<T, kWidth>& trees, int64_t cloud, int64_t k,
                 int64_t* out) {
  // Layer 0 is the tiles, and layer l + 1 the nodes of level l.
  std::vector<Candidates<T>> layers[Trees<T, kWidth>::kMaxHeight + 1];
  std::vector<int> reached[Trees<T, kWidth>::kMaxHeight + 1];
  const int top = trees.height;
  for (int layer = 0; layer <= top; ++layer) {
    layers[layer].resize(layer ? trees.node_count(layer - 1) : trees.tile_count);
    for (int number = 0; number < int(layers[layer].size()); ++number) {
      for (int i = 0; i < kWidth; ++i) {
        const int32_t index = layer ? trees.node(cloud, layer - 1, number).first[i]
                                    : trees.tile(cloud, number).index[i];
        layers[layer][number].index[i] = index;
        const bool usable =
            layer ? index != kNoPoint : !std::isnan(trees.tile(cloud, number).axis[0][i]);
        layers[layer][number].gap[i] = usable ? Candidates<T>::bits_of(kInfinity<T>) : -1;
      }
    }
  }
  reached[top] = {0};
  for (int64_t round = 0; round < k; ++round) {
    if (round % 16 == 0) check_interrupt();
    const auto [gap, index] = layers[top][0].farthest();
    out[round] = gap < 0 ? -1 : index;
    if (gap < 0) continue;
    const T* point = clouds.point(cloud, index);
    const Box<T> chosen = Box<T>::of_point(point[0], point[1], point[2], index);
    for (int layer = top; layer > 0; --layer) {
      reached[layer - 1].clear();
      for (int number : reached[layer]) {
        uint32_t children =
            layers[layer][number].reached(trees.node(cloud, layer - 1, number), chosen);
        for (; children; children &= children - 1) {
          const int child = number * kWidth + lowest_bit(children);
          reached[layer - 1].push_back(child);
          prefetch(layers[layer - 1][child].gap, 2 * kWidth);
          if (layer == 1) prefetch(trees.tile(cloud, child).axis[0], 3 * kWidth);
        }
      }
    }
    for (int number : reached[0]) layers[0][number].lower(trees.tile(cloud, number), chosen);
    for (int layer = 0; layer < top; ++layer) {
      for (int number : reached[layer]) {
        Candidates<T>& parent = layers[layer + 1][number / kWidth];
        std::tie(parent.gap[number % kWidth], parent.index[number % kWidth]) =
            layers[layer][number].farthest();
      }
    }
  }
}

void farthest_point_sample(const Context& context, Array points, Array lengths, bool use_trees,
                           Array, Array out) {
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> clouds(points, lengths);
    TS3D_REQUIRE(clouds.dims > 0);
    const int64_t k = out.size(1);
    int64_t* indices = out.as<int64_t>({clouds.count, k});
    const auto trees = use_trees ? build_trees(context, clouds) : Trees<T, kWidth>();
    parallel_tasks(clouds.count, [&](const auto& next) {
      for (int64_t cloud; (cloud = next()) >= 0;) {
        vectorized([&] {
          if (use_trees) return sample_tree(clouds, trees, cloud, k, indices + cloud * k);
          sample_cloud(clouds, cloud, k, indices + cloud * k);
        });
      }
    });
  });
}
TS3D_EXPORT(farthest_point_sample);

}  // namespace
}  // namespace ts3d::cloud
