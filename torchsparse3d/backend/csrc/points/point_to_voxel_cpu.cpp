// Groups points into voxels as spconv does: in the order of their first points, with the cell
// computed in the points' own precision. One thread does it, as a loader process has no more.
#include <algorithm>
#include <array>
#include <vector>

#include "core/binding.h"
#include "core/interrupt.h"

namespace ts3d {
namespace {

using Cell = std::array<int32_t, 3>;

// Open addressing. The table holds only numbers, so that it stays in the cache.
class CellNumbers {
 public:
  CellNumbers(Cell* cells, int64_t capacity) : cells_(cells), capacity_(capacity) {
    while ((int64_t(1) << bits_) < 4 * capacity) ++bits_;
    table_.resize(size_t(1) << bits_, -1);
  }

  int32_t count() const { return count_; }

  // A new cell gets the next number, or -1 once there is none left.
  int32_t number(const Cell& cell) {
    const uint64_t hash =
        cell[0] * 0xd1b54a32d192ed03 + cell[1] * 0xabc98388fb8fac03 + cell[2] * 0x8cb92ba72f3d8dd7;
    for (size_t slot = hash >> (64 - bits_);; slot = (slot + 1) & (table_.size() - 1)) {
      const int32_t found = table_[slot];
      if (found < 0) {
        if (count_ == capacity_) return -1;
        cells_[count_] = cell;
        return table_[slot] = count_++;
      }
      const Cell& other = cells_[found];
      if ((other[0] == cell[0]) & (other[1] == cell[1]) & (other[2] == cell[2])) return found;
    }
  }

 private:
  Cell* cells_;
  int64_t capacity_;
  int32_t count_ = 0;
  int bits_ = 1;
  std::vector<int32_t> table_;
};

// `grid` has the rows low corner, voxel size and shape, with the axes in reverse, as in `cells`.
// Returns how many of those it filled. A point's id is its row there, or -1.
int64_t number_voxels(const Context&, Array points, Array grid, Array cells, Array ids) {
  const int64_t count = points.size(0), channels = points.size(1), axes = grid.size(1);
  TS3D_REQUIRE(axes <= 3 && axes <= channels && cells.size(0) <= INT32_MAX);
  CellNumbers numbers(reinterpret_cast<Cell*>(cells.as<int32_t>({cells.size(0), 3})),
                      cells.size(0));
  int64_t* out = ids.as<int64_t>({count});
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const T *point = points.as<T>({count, channels}), *low = grid.as<T>({3, axes});
    const T *size = low + axes, *shape = size + axes;
    for (int axis = 0; axis < axes; ++axis) TS3D_REQUIRE(shape[axis] <= 0x1p31);
    for (int64_t i = 0; i < count; ++i, point += channels) {
      if (i % 65536 == 0) check_interrupt();
      Cell cell = {};
      bool inside = true;
      for (int axis = 0; axis < 3 && axis < axes && inside; ++axis) {
        const T scaled = (point[axes - 1 - axis] - low[axis]) / size[axis];
        inside = scaled >= 0 && scaled < shape[axis];
        if (inside) cell[axis] = int32_t(scaled);
      }
      out[i] = inside ? numbers.number(cell) : -1;
    }
  });
  return numbers.count();
}
TS3D_EXPORT(number_voxels);

// Puts each voxel's earliest points in `voxels` [M, P, C], and zeros after them.
void fill_voxels(const Context&, Array points, Array ids, Array voxels, Array counts) {
  const int64_t count = points.size(0), channels = points.size(1);
  const int64_t rows = voxels.size(0), places = voxels.size(1);
  const float* values = points.as<float>({count, channels});
  const int64_t* row_of = ids.as<int64_t>({count});
  float* out = voxels.as<float>({rows, places, channels});
  int32_t* filled = counts.as<int32_t>({rows});
  std::fill_n(filled, rows, 0);
  for (int64_t i = 0; i < count; ++i) {
    if (i % 4096 == 0) check_interrupt();
    const int64_t row = row_of[i];
    if (uint64_t(row) >= uint64_t(rows) || filled[row] >= places) continue;
    float* voxel = out + row * places * channels;
    if (filled[row] == 0) std::fill_n(voxel, places * channels, 0.0f);
    std::copy_n(values + i * channels, channels, voxel + filled[row]++ * channels);
  }
}
TS3D_EXPORT(fill_voxels);

}  // namespace
}  // namespace ts3d
