// The voxel of each point, computed in float64 so that every device agrees.
#include "core/for_each.h"
#include "index/window.h"

namespace ts3d {
namespace {

// Batch values that mark a point with no voxel. Mirrored in backend/point_cells.py.
constexpr int32_t kDropped = -1, kTooFar = -2, kBadBatch = -3;

struct Grid {
  double low[3], high[3], size[3];
  int64_t shape[3];  // 0 without a range
  int64_t samples;
};

double from_bits(int64_t bits) {
  double value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

}  // namespace

template <typename T>
void fill_cells(const Context& context, const T* points, const int64_t* batch, int64_t count,
                Grid grid, Voxel* cells) {
  const auto fill = TS3D_LAMBDA(int64_t point) {
    const int64_t sample = batch ? batch[point] : 0;
    Voxel cell = {};
    bool kept = true, fits = true;
    for (int axis = 0; axis < 3; ++axis) {
      const double position = points[3 * point + axis];
      double steps = floor((position - grid.low[axis]) / grid.size[axis]);
      if (grid.shape[axis]) {
        kept &= position >= grid.low[axis] && position < grid.high[axis];
        steps = smaller(steps, double(grid.shape[axis] - 1));
      } else {
        kept &= position - position == 0;
      }
      fits &= steps >= INT32_MIN && steps <= INT32_MAX;
      if (fits) cell.at[1 + axis] = int32_t(steps);
    }
    cell.at[0] = !kept ? kDropped : !fits ? kTooFar : int32_t(sample);
    if (sample < 0 || sample >= grid.samples) cell.at[0] = kBadBatch;
    cells[point] = cell;
  };
  for_each(context, count, fill);
}

// `grid_bits` holds low, high and size as the bit patterns of nine float64 values.
void point_cells(const Context& context, Array points, Array batch, int64_t samples, Ints grid_bits,
                 Ints shape, Array cells) {
  const int64_t count = cells.size(0);
  TS3D_REQUIRE(samples <= INT32_MAX);
  Grid grid;
  grid.samples = samples;
  for (int axis = 0; axis < 3; ++axis) {
    grid.low[axis] = from_bits(grid_bits[axis]);
    grid.high[axis] = from_bits(grid_bits[3 + axis]);
    grid.size[axis] = from_bits(grid_bits[6 + axis]);
    grid.shape[axis] = shape[axis];
  }
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    fill_cells(context, points.as<T>({count, 3}), batch.optional<int64_t>({count}), count, grid,
               voxels_of(cells));
  });
}
TS3D_EXPORT(point_cells);

}  // namespace ts3d
