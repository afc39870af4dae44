// A tree of bounding boxes over a 3D cloud. The points are ordered along a Hilbert curve and cut
// into tiles of W; a node holds the boxes of W tiles, or of W nodes of the level below. W is the
// width of a vector or a warp. A poor order only costs time, and at worst that of brute force.
#pragma once

#include <cstring>

#include "points/point_cloud.h"

#ifdef __CUDA_ARCH__
#define TS3D_UNROLLED _Pragma("unroll")
#elif defined(__CUDACC__)
#define TS3D_UNROLLED
#else
#define TS3D_UNROLLED _Pragma("GCC unroll 32")
#endif

namespace ts3d::cloud {

// Padding and non-finite points keep their index and have NaN coordinates, which match nothing.
// Slots past the cloud's size have the index kNoPoint.
template <typename T, int W>
struct alignas(64) Tile {
  T axis[3][W];
  int32_t index[W];

  TS3D_HD T distance(int i, const T* point) const {
    return squared_norm(point[0] - axis[0][i], point[1] - axis[1][i], point[2] - axis[2][i]);
  }
};

template <typename T>
using BitsOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <typename To, typename From>
TS3D_HD To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// On the CPU by its bits: GCC turns a comparison with 0 into a branch, and then does not vectorise.
template <typename T>
TS3D_HD T positive_part(T value) {
#ifdef __CUDA_ARCH__
  return fmax(value, T(0));
#else
  return bit_cast<T>(larger<BitsOf<T>>(bit_cast<BitsOf<T>>(value), 0));
#endif
}

template <typename T>
struct Box {
  T lo[3] = {kInfinity<T>, kInfinity<T>, kInfinity<T>};
  T hi[3] = {-kInfinity<T>, -kInfinity<T>, -kInfinity<T>};
  int32_t first = kNoPoint;  // the lowest index inside, so that ties can be skipped too

  TS3D_HD static Box of_point(T x, T y, T z, int32_t index) {
    return {{x, y, z}, {x, y, z}, index};
  }

  TS3D_HD void add(const Box& other) {
    for (int a = 0; a < 3; ++a) {
      lo[a] = smaller(lo[a], other.lo[a]);
      hi[a] = larger(hi[a], other.hi[a]);
    }
    first = smaller(first, other.first);
  }

  TS3D_HD Box center() const {
    return of_point(lo[0] / 2 + hi[0] / 2, lo[1] / 2 + hi[1] / 2, lo[2] / 2 + hi[2] / 2, first);
  }

  // Rounding is monotonic, so no two points of the boxes get a smaller squared_norm than this.
  TS3D_HD T squared_gap(const Box& other) const {
    const auto gap = [&](int a) {
      return positive_part(larger(lo[a] - other.hi[a], other.lo[a] - hi[a]));
    };
    return squared_norm(gap(0), gap(1), gap(2));
  }
};

// Whether a tile's point may be within `reach` of a point in the box. Where a tight clump looks at
// a distant surface, most tiles' boxes are within reach although none of their points is.
template <typename T>
TS3D_HD bool is_within(T x, T y, T z, const Box<T>& box, T reach) {
  return Box<T>::of_point(x, y, z, 0).squared_gap(box) <= reach;
}

template <typename T, int W>
struct alignas(64) Node {
  T lo[3][W], hi[3][W];
  int32_t first[W];

  TS3D_HD Box<T> box(int i) const {
    return {{lo[0][i], lo[1][i], lo[2][i]}, {hi[0][i], hi[1][i], hi[2][i]}, first[i]};
  }

  TS3D_HD void set(int i, const Box<T>& box) {
    for (int a = 0; a < 3; ++a) {
      lo[a][i] = box.lo[a];
      hi[a][i] = box.hi[a];
    }
    first[i] = box.first;
  }
};

// The trees of a batch of clouds. Level 0 is just above the tiles, and the top level has one node.
template <typename T, int W>
struct Trees {
  static constexpr int kMaxHeight = 7;

  int tile_count = 0, height = 0;
  int level_start[kMaxHeight + 1] = {};
  Tile<T, W>* tiles = nullptr;
  Node<T, W>* nodes = nullptr;

  Trees() = default;
  Trees(int64_t clouds, int64_t size, Workspace& workspace)
      : tile_count(int(ceil_div(larger<int64_t>(size, 1), W))) {
    require(size <= kMaxPoints, "a cloud is too large");
    int count = tile_count;
    do {
      count = int(ceil_div(count, W));
      level_start[height + 1] = level_start[height] + count;
      ++height;
    } while (count > 1);
    tiles = workspace.take<Tile<T, W>>(clouds * tile_count);
    nodes = workspace.take<Node<T, W>>(clouds * level_start[height]);
  }

  // For two batches, of sizes n and m.
  static int64_t bytes_for(int64_t clouds, int64_t n, int64_t m) {
    Workspace measured;
    for (int64_t size : {n, m}) Trees(clouds, size, measured);
    return measured.used();
  }

  TS3D_HD int node_count(int level) const { return level_start[level + 1] - level_start[level]; }
  TS3D_HD Tile<T, W>& tile(int64_t cloud, int i) const { return tiles[cloud * tile_count + i]; }
  TS3D_HD Node<T, W>& node(int64_t cloud, int level, int i) const {
    return nodes[cloud * level_start[height] + level_start[level] + i];
  }
  TS3D_HD Box<T> tile_box(int64_t cloud, int i) const { return node(cloud, 0, i / W).box(i % W); }
};

// Puts two zero bits after each of the lowest ten.
TS3D_HD uint32_t spread_bits(uint32_t bits) {
  bits = (bits | bits << 16) & 0x030000ff;
  bits = (bits | bits << 8) & 0x0300f00f;
  bits = (bits | bits << 4) & 0x030c30c3;
  return (bits | bits << 2) & 0x09249249;
}

// The Hilbert curve through 2^kBits cubic cells a side. Points outside go to the nearest cell.
template <typename T, int kBits>
struct Curve {
  using Key = std::conditional_t<kBits <= 10, uint32_t, uint64_t>;
  T origin[3], scale;

  TS3D_HD explicit Curve(const Box<T>& box) {
    T extent = 0;
    for (int a = 0; a < 3; ++a) {
      origin[a] = box.lo[a];
      extent = larger(extent, box.hi[a] - box.lo[a]);
    }
    scale = T(1 << kBits) / extent;
  }

  // Skilling's method, without branches.
  TS3D_HD Key key(T px, T py, T pz) const {
    uint32_t x = cell(px, 0), y = cell(py, 1), z = cell(pz, 2);
    TS3D_UNROLLED
    for (int bit = kBits - 1; bit > 0; --bit) {
      const uint32_t below = (1u << bit) - 1;
      const auto reflect_or_swap = [&](uint32_t& other) {
        const uint32_t reflected = (0 - (other >> bit & 1)) & below;
        const uint32_t swapped = (x ^ other) & (below ^ reflected);
        x ^= reflected | swapped;
        other ^= swapped;
      };
      x ^= (0 - (x >> bit & 1)) & below;
      reflect_or_swap(y);
      reflect_or_swap(z);
    }
    y ^= x;
    z ^= y;
    uint32_t parity = z >> 1;
    TS3D_UNROLLED
    for (int shift = 1; shift < kBits; shift *= 2) parity ^= parity >> shift;
    const auto interleaved = [&](int shift) {
      const auto part = [&](uint32_t bits) { return spread_bits((bits ^ parity) >> shift & 1023); };
      return part(x) << 2 | part(y) << 1 | part(z);
    };
    if constexpr (kBits <= 10) {
      return interleaved(0);
    } else {
      return Key(interleaved(10)) << 30 | interleaved(0);
    }
  }

 private:
  // Clamped as bits, which vectorises, and takes a NaN to one end or the other.
  TS3D_HD uint32_t cell(T position, int a) const {
    const auto last = bit_cast<BitsOf<T>>(T((1 << kBits) - 1));
    const auto bits = bit_cast<BitsOf<T>>((position - origin[a]) * scale);
    return int32_t(bit_cast<T>(smaller(larger<BitsOf<T>>(bits, 0), last)));
  }
};

}  // namespace ts3d::cloud
