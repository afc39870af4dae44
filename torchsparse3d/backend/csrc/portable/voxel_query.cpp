// Finds the first k voxels within a radius of each query, one thread a query.
//
// Hits count with z outermost and x innermost, but the index keeps z innermost. So a thread reads
// whole columns from the index's bitmaps, marks the hits in a bitmap of its own that is in the
// order wanted, and looks up the rows of the first k alone. A large window goes slab by slab.
#include "common/box.h"
#include "common/latency.h"
#include "common/roi_kernels.h"
#include "common/voxel_index.h"

#ifdef __CUDACC__
#include "cuda/block.cuh"
#endif

namespace ts3d {

// Reads which cells of the index are occupied.
class Occupancy {
 public:
  TS3D_HD Occupancy(const IndexStorage& index) : nodes_(index.nodes), depth_(index.header->depth) {}

  // A bit for each of up to 32 cells, from a key on.
  TS3D_HD uint32_t bits(uint64_t key, int count) {
    const int shift = key & 63;
    uint64_t found = leaf(key >> 6) >> shift;
    if (shift + count > 64) found |= leaf((key >> 6) + 1) << (64 - shift);
    return uint32_t(found) & (~0u >> (32 - count));
  }

 private:
  TS3D_HD uint64_t leaf(uint64_t number) {
    if (number == number_) return leaf_;
    IndexNode node = nodes_[number >> 6 * (depth_ - 1)];
    for (int below = depth_ - 2; below >= 0 && node.bits; --below) {
      const uint64_t own = uint64_t(1) << (number >> 6 * below & 63);
      node = node.bits & own ? nodes_[node.first + count_bits(node.bits & (own - 1))] : IndexNode{};
    }
    number_ = number;
    return leaf_ = node.bits;
  }

  const IndexNode* nodes_;
  int depth_;
  uint64_t number_ = ~uint64_t(0), leaf_ = 0;
};

struct BallScan {
  static constexpr int kSlabCells = 1024;

  IndexStorage index;
  double low[3], size[3], radius;
  int window[3], k, slab[3];

  // `settings` is the window, k, and the bits of seven doubles: low corner, voxel size and radius.
  BallScan(const Array& words, int64_t permuted_rows, const Ints& settings)
      : index(words, permuted_rows), k(int(settings[3])) {
    TS3D_REQUIRE(settings.size == 11 && settings[3] >= 1 && settings[3] <= 1 << 16);
    for (int axis = 0; axis < 3; ++axis) {
      TS3D_REQUIRE(settings[axis] >= 0 && settings[axis] <= 64);
      window[axis] = int(settings[axis]);
    }
    const int depth = 2 * window[1] + 1;
    slab[0] = 2 * window[0] + 1;
    slab[1] = smaller(depth, kSlabCells / slab[0]);
    slab[2] = clamped(kSlabCells / (slab[0] * depth), 1, 32);
    std::memcpy(low, settings.values + 4, sizeof(low));
    std::memcpy(size, settings.values + 7, sizeof(size));
    std::memcpy(&radius, settings.values + 10, sizeof(radius));
  }

  // Calls `visit(slot, row, offset from the query to the voxel's centre)`, and returns how often.
  template <typename T, typename Visit>
  TS3D_HD int run(int64_t sample, const double (&query)[3], Visit&& visit) const {
    const IndexHeader& header = *index.header;
    if (header.depth == 0 || sample < header.low[0] || sample > header.high[0]) return 0;
    int64_t cell[3];
    int first[3], last[3];  // the window's part inside the index's bounds
    T home[3], step[3];
    for (int axis = 0; axis < 3; ++axis) {
      const double position = std::floor((query[axis] - low[axis]) / size[axis]);
      const double from = larger<double>(-window[axis], header.low[axis + 1] - position);
      const double to = smaller<double>(window[axis], header.high[axis + 1] - position);
      if (!(magnitude(position) < 0x1p32) || from > to) return 0;
      cell[axis] = int64_t(position), first[axis] = int(from), last[axis] = int(to);
      home[axis] = T((position + 0.5) * size[axis] + low[axis] - query[axis]);
      step[axis] = T(size[axis]);
    }
    const auto offset = [&](int axis, int steps) { return home[axis] + steps * step[axis]; };
    const T limit = T(radius) * T(radius);
    for (int axis = 0; axis < 3; ++axis) {
      const auto beyond = [&](int steps) {
        return offset(axis, steps) * offset(axis, steps) > limit;
      };
      while (first[axis] <= last[axis] && beyond(first[axis])) ++first[axis];
      while (first[axis] <= last[axis] && beyond(last[axis])) --last[axis];
    }
    const uint64_t column = uint64_t(int64_t(header.high[3]) - header.low[3] + 1);
    IndexReader reader(header, index);
    Occupancy occupancy(index);
    int found = 0;
    for (int z0 = first[2]; z0 <= last[2]; z0 += slab[2]) {
      for (int y0 = first[1]; y0 <= last[1]; y0 += slab[1]) {
        const int layers = smaller(slab[2], last[2] + 1 - z0),
                  y_end = smaller(y0 + slab[1], last[1] + 1);
        uint32_t hits[kSlabCells / 32], words = 0;  // a word of hits counts once its bit is set
        for (int x = first[0]; x <= last[0]; ++x) {
          const T dx = offset(0, x);
          uint64_t key = reader.key(sample, cell[0] + x, cell[1] + y0, cell[2] + z0);
          for (int y = y0; y < y_end; ++y, key += column) {
            const T dy = offset(1, y);
            if (std::fma(dx, dx, dy * dy) > limit) continue;
            for (uint32_t bits = occupancy.bits(key, layers); bits; bits &= bits - 1) {
              const int layer = lowest_bit(bits);
              const T dz = offset(2, z0 + layer);
              if (std::fma(dx, dx, std::fma(dy, dy, dz * dz)) > limit) continue;
              const uint32_t place = (layer * slab[1] + y - y0) * slab[0] + x - first[0],
                             word = place / 32;
              hits[word] = (words >> word & 1 ? hits[word] : 0) | 1u << place % 32;
              words |= 1u << word;
            }
          }
        }
        while (words) {
          const int word = lowest_bit(words);
          Digits place{32 * word + lowest_bit(hits[word])};
          if (!(hits[word] &= hits[word] - 1)) words &= words - 1;
          const int x = first[0] + place.take(slab[0]), y = y0 + place.take(slab[1]);
          const int z = z0 + int(place.rest);
          const int32_t row = reader.find(sample, cell[0] + x, cell[1] + y, cell[2] + z);
          visit(found, row, offset(0, x), offset(1, y), offset(2, z));
          if (++found == k) return found;
        }
      }
    }
    return found;
  }
};

template <typename T>
void query_points(const Context& context, BallScan scan, int64_t count, const T* points,
                  const int64_t* batch, int64_t samples, int64_t* fault, int64_t* out) {
  const auto query = TS3D_LAMBDA(int64_t i) {
    const double point[3] = {points[3 * i], points[3 * i + 1], points[3 * i + 2]};
    const int64_t sample = batch ? batch[i] : 0;
    if (sample < 0 || sample >= samples) *fault = 1;
    int64_t* rows = out + i * scan.k;
    const int found =
        scan.run<T>(sample, point, [&](int slot, int32_t row, T, T, T) { rows[slot] = row; });
    const int64_t filler = found ? rows[0] : -1;
    for (int slot = found; slot < scan.k; ++slot) rows[slot] = filler;
  };
  for_each_with<72>(context, count, query, 64);
}

// Sets `fault` if a batch index is not from 0 to `samples` - 1.
void voxel_query(const Context& context, Array points, Array batch, int64_t samples, Array index,
                 int64_t permuted_rows, Ints settings, Array fault, Array out) {
  const BallScan scan(index, permuted_rows, settings);
  const int64_t count = points.size(0);
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    query_points(context, scan, count, points.as<T>({count, 3}), batch.optional<int64_t>({count}),
                 samples, fault.as<int64_t>({1}), out.as<int64_t>({count, scan.k}));
  });
}
TS3D_EXPORT(voxel_query);

// How many queries add up their moments at once. Mirrored in backend/grid_pool.py.
#ifdef __CUDACC__
constexpr int kQueriesPerPart = 32;
#else
constexpr int kQueriesPerPart = 1;
#endif

template <typename T>
void query_grids(const Context& context, BallScan scan, const Array& frames, const Array& batch,
                 const Ints& grid, int64_t level, int32_t first_row, const Array& all_rows,
                 const Array& all_offsets, const Array& all_moments) {
  const int64_t count = frames.size(0) * checked_bins(grid, frames.size(0));
  const int64_t levels = all_rows.size(0), start = level * scan.k * count;
  TS3D_REQUIRE(level >= 0 && level < levels);
  const Box<T>* boxes = boxes_of<T>(frames);
  const int64_t* sample_of = batch.optional<int64_t>({frames.size(0)});
  int32_t* rows = all_rows.as<int32_t>({levels, scan.k, count}) + start;
  T* offsets = all_offsets.as<T>({levels, scan.k, count, 3}) + 3 * start;
  const int64_t parts = ceil_div(count, kQueriesPerPart);
  T* moments =
      all_moments ? all_moments.as<T>({levels, 4, 3, parts}) + level * 12 * parts : nullptr;
  const int size_u = grid[0], size_v = grid[1], size_w = grid[2];
  const auto query = TS3D_LAMBDA(int64_t i) {
    Digits digits{smaller(i, count - 1)};
    const T w = T(2 * digits.take(size_w) + 1 - size_w) / size_w;
    const T v = T(2 * digits.take(size_v) + 1 - size_v) / size_v;
    const T u = T(2 * digits.take(size_u) + 1 - size_u) / size_u;
    const Box<T> box = boxes[digits.rest];
    const T along = u * box.half_x, across = v * box.half_y;
    const double point[3] = {double(box.x) + (along * box.cos - across * box.sin),
                             double(box.y) + (along * box.sin + across * box.cos),
                             double(box.z) + w * box.half_z};
    const int64_t sample = sample_of ? clamped<int64_t>(sample_of[digits.rest], -1, INT32_MAX) : 0;
    T sums[4][3] = {}, leader[3] = {};
    const auto add_moments = [&](const T(&offset)[3], T times) {
      for (int a = 0; a < 3; ++a) {
        sums[3][a] += times * offset[a];
        for (int b = 0; b <= a; ++b) sums[a][b] += times * offset[a] * offset[b];
      }
    };
    if (i < count) {
      const int found = scan.run<T>(sample, point, [&](int slot, int32_t row, T dx, T dy, T dz) {
        const T offset[3] = {dx, dy, dz};
        rows[slot * count + i] = first_row + row;
        for (int a = 0; a < 3; ++a) {
          offsets[3 * (slot * count + i) + a] = offset[a];
          if (slot == 0) leader[a] = offset[a];
        }
        add_moments(offset, 1);
      });
      for (int slot = found; slot < scan.k; ++slot) rows[slot * count + i] = -1;
      add_moments(leader, T(scan.k - found));
    }
    if (!moments) return;
    TS3D_UNROLL(12)
    for (int m = 0; m < 12; ++m) {
      T sum = m < 9 ? sums[larger(m / 3, m % 3)][smaller(m / 3, m % 3)] : sums[3][m % 3];
#ifdef __CUDACC__
      sum = warp_sum(sum);
#endif
      if (i % kQueriesPerPart == 0) moments[m * parts + i / kQueriesPerPart] = sum;
    }
  };
  for_each_with<72>(context, parts * kQueriesPerPart, query, 64);
}

// Queries at the grid points of boxes, for one level of `rows` [levels, k, queries] and `offsets`.
// Unused slots get a row of -1. `moments` [levels, 4, 3, parts] receives partial sums
// of the offsets' outer products and of the offsets, as if the first hit filled the unused slots.
void grid_query(const Context& context, Array frames, Array batch, Ints grid, Array index,
                int64_t permuted_rows, Ints settings, int64_t level, int64_t first_row, Array rows,
                Array offsets, Array moments) {
  const BallScan scan(index, permuted_rows, settings);
  dispatch_real(frames.dtype, [&](auto type) {
    query_grids<typename decltype(type)::type>(context, scan, frames, batch, grid, level,
                                               int32_t(first_row), rows, offsets, moments);
  });
}
TS3D_EXPORT(grid_query);

}  // namespace ts3d
