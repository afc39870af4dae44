// A cloud cut into compact tiles, so that a search for the least distance plus dual can skip most.
//
// A tile is 32 points. Nothing in it is cheaper than the distance to its box plus its floor, the
// least of its duals. A floor that is out of date stays valid as long as the duals only rise.
#pragma once

#include "transport/problem.h"

namespace ts3d::transport {

constexpr int kTileSize = 32;

template <typename T, int kDims>
struct Tiles {
  int size, count, groups, any_dims;
  T* points;  // [count, dims + 1, 32]: coordinates, then duals, which are infinite on the padding
  T* boxes;   // [groups, 2 * dims + 1, 32]: low corners, high corners, then floors

  TS3D_HD Tiles(Arena& arena, int size, int given_dims)
      : size(size),
        count(int(ceil_div(size, kTileSize))),
        groups(int(ceil_div(count, kTileSize))),
        any_dims(stored_dims(given_dims)),
        points(arena.take<T>(count * (dims() + 1) * kTileSize)),
        boxes(arena.take<T>(groups * (2 * dims() + 1) * kTileSize)) {}

  TS3D_HD int dims() const { return kDims ? kDims : any_dims; }

  // Tiles are dealt out to the groups in turn, so that warps which share a search by groups each
  // get some of the near ones.
  TS3D_HD int tile_at(int group, int lane) const { return lane * groups + group; }
  TS3D_HD T* group_boxes(int group) const { return boxes + group * (2 * dims() + 1) * kTileSize; }
  TS3D_HD T* box(int tile) const { return group_boxes(tile % groups) + tile / groups; }
  TS3D_HD T& floor(int tile) const { return box(tile)[2 * dims() * kTileSize]; }

  TS3D_HD T* tile(int tile) const { return points + tile * (dims() + 1) * kTileSize; }
  TS3D_HD T* point(unsigned i) const { return tile(i / kTileSize) + i % kTileSize; }
  TS3D_HD T& coordinate(int i, int d) const { return point(i)[d * kTileSize]; }
  TS3D_HD T& dual(int i) const { return coordinate(i, dims()); }
};

// One point of a cloud, held in registers where D = 3, as it looks at the other cloud.
template <typename T, int kDims>
class Seeker {
 public:
  TS3D_LANES Seeker(const Tiles<T, kDims>& own, int i) : point_(own.point(i)), dims_(own.dims()) {
    TS3D_UNROLL
    for (int d = 0; d < kDims; ++d) held_[d] = point_[d * kTileSize];
  }

  // Distance plus dual, for consecutive points of a tile.
  template <typename V>
  TS3D_LANES V values(const T* first) const {
    V square = {};
    for (int d = 0; d < dims(); ++d) {
      const V offset = load<V>(first + d * kTileSize) - at(d);
      square = d == 0 ? offset * offset : multiply_add(offset, offset, square);
    }
    return root(square) + load<V>(first + dims() * kTileSize);
  }

  // A limit for a search, `margin` above the value of a point. Its tile passes despite rounding.
  template <typename V>
  TS3D_LANES V limits(const T* first, T margin) const {
    const V value = values<V>(first), dual = load<V>(first + dims() * kTileSize);
    const V magnitude = greatest(value, -value) + greatest(dual, -dual);
    return value + multiply_add(magnitude, T(dims() + 5) * kEpsilon<T>, margin - V{});
  }

  // Lower bounds on the values, for consecutive boxes of a group.
  template <typename V>
  TS3D_LANES V bounds(const T* first) const {
    V square = {};
    for (int d = 0; d < dims(); ++d) {
      const V low = load<V>(first + d * kTileSize), own = at(d) - V{};
      const V high = load<V>(first + (dims() + d) * kTileSize);
      const V offset = least(greatest(own, low), high) - own;
      square = d == 0 ? offset * offset : multiply_add(offset, offset, square);
    }
    return root(square) + load<V>(first + 2 * dims() * kTileSize);
  }

 private:
  TS3D_LANES int dims() const { return kDims ? kDims : dims_; }
  TS3D_LANES T at(int d) const { return kDims ? held_[d] : point_[d * kTileSize]; }

  const T* point_;
  int dims_;
  T held_[kDims ? kDims : 1] = {};
};

// The loops over a tile start at its own number, which spreads a warp over the memory banks.
template <typename T, int kDims>
TS3D_LANES void update_floor(const Tiles<T, kDims>& tiles, int tile) {
  const T* const duals = &tiles.dual(tile * kTileSize);
  T floor = kInfinity<T>;
  for (unsigned k = 0; k < kTileSize; ++k) floor = least(floor, duals[(k + tile) % kTileSize]);
  tiles.floor(tile) = floor;
}

template <typename Team, typename T, int kDims>
TS3D_LANES void update_floors(Team& team, const Tiles<T, kDims>& tiles) {
  team.each(tiles.count, [&](int tile) { update_floor(tiles, tile); });
}

template <typename Team, typename T, int kDims>
TS3D_LANES void fit_boxes(Team& team, const Tiles<T, kDims>& tiles) {
  team.each(tiles.groups * kTileSize, [&](int tile) {
    T* const box = tiles.box(tile);
    for (int d = 0; d < tiles.dims(); ++d) {
      T low = kInfinity<T>, high = -low;
      for (unsigned k = 0; k < kTileSize && tile < tiles.count; ++k) {
        const T value = tiles.tile(tile)[d * kTileSize + (k + tile) % kTileSize];
        low = least(low, value), high = greatest(high, value);
      }
      box[d * kTileSize] = low, box[(tiles.dims() + d) * kTileSize] = high;
    }
    tiles.floor(tile) = tile < tiles.count ? 0 : kInfinity<T>;
  });
}

template <typename T, int kDims>
TS3D_LANES int widest_axis(const Tiles<T, kDims>& tiles, int first_tile, int end_tile) {
  int widest = 0;
  T width = 0;
  for (int d = 0; d < tiles.dims(); ++d) {
    T low = kInfinity<T>, high = -low;
    for (int tile = first_tile; tile < end_tile; ++tile) {
      low = least(low, tiles.box(tile)[d * kTileSize]);
      high = greatest(high, tiles.box(tile)[(tiles.dims() + d) * kTileSize]);
    }
    if (high - low > width) width = high - low, widest = d;
  }
  return widest;
}

// Sorts by `value`, and holds a point's number in its low 16 bits.
TS3D_LANES uint64_t sort_key(double value, int point) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return ((bits >> 63 ? ~bits : bits | uint64_t(1) << 63) & ~uint64_t(0xffff)) | point;
}

// Fills the tiles with a side's scaled points, over and over if they hold more, and duals of 0.
// Runs of them are halved along their widest axis down to tiles. `origins` gets the points' numbers
// in the side; `keys` and `axes` are scratch.
template <typename Team, typename T, int kDims>
TS3D_LANES void build_tiles(Team& team, const Side& side, int exponent,
                            const Tiles<T, kDims>& tiles, int* origins, uint64_t* keys, int* axes) {
  const double scale = ldexp(1.0, -exponent);
  int shift = 0;
  while (1 << shift < tiles.count) ++shift;
  team.each(tiles.size, [&](int i) { keys[i] = i; });
  for (;; --shift) {
    team.each(tiles.count * kTileSize, [&](int i) {
      const int origin = int(keys[smaller(i, tiles.size - 1)] & 0xffff) % side.size;
      for (int d = 0; d < tiles.dims(); ++d) {
        const bool real = d < side.batch.dims;
        tiles.coordinate(i, d) = real ? T(side.batch.at(side.pair, origin, d) * scale) : 0;
      }
      tiles.dual(i) = i < tiles.size ? 0 : kInfinity<T>;
      if (i < tiles.size) origins[i] = origin;
    });
    fit_boxes(team, tiles);
    if (shift == 0) return;
    team.each(((tiles.count - 1) >> shift) + 1, [&](int run) {
      axes[run] = widest_axis(tiles, run << shift, smaller((run + 1) << shift, tiles.count));
    });
    team.each(tiles.size, [&](int i) {
      keys[i] = sort_key(tiles.coordinate(i, axes[i / kTileSize >> shift]), int(keys[i] & 0xffff));
    });
    team.halve(keys, tiles.size, kTileSize << shift);
  }
}

}  // namespace ts3d::transport
