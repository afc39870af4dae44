// Finds the first k voxels within a radius of each query, one thread a query.
//
// Hits count with z outermost and x innermost, but the index keeps z innermost. So a thread reads
// whole columns from the index's bitmaps, marks the hits in a bitmap of its own that is in the
// order wanted, and looks up the rows of the first k alone. A large window goes slab by slab.
#include "boxes/box_frames.h"
#include "boxes/grid_neighbour.h"
#include "boxes/roi_kernels.h"
#include "core/latency.h"
#include "index/voxel_index.h"

#ifdef __CUDACC__
#include "core/block.cuh"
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

inline double real_of(int64_t bits) {
  double value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

struct BallScan {
  static constexpr int kSlabCells = 1024;

  IndexStorage index;
  double low[3], size[3], radius;
  int window[3], k, slab[3];

  // `settings` is the window, k and the low corner. The other lists have an entry for each level:
  // three for `sizes`. Lengths come as the bits of doubles.
  BallScan(int level, const Arrays& indices, const Ints& permuted_rows, const Ints& sizes,
           const Ints& radii, const Ints& settings)
      : index(indices.at[level], permuted_rows[level]), k(int(settings[3])) {
    TS3D_REQUIRE(settings[3] >= 1 && settings[3] <= 1 << 16);
    for (int axis = 0; axis < 3; ++axis) {
      TS3D_REQUIRE(settings[axis] >= 0 && settings[axis] <= 64);
      window[axis] = int(settings[axis]);
      low[axis] = real_of(settings[4 + axis]), size[axis] = real_of(sizes[3 * level + axis]);
    }
    const int depth = 2 * window[1] + 1;
    slab[0] = 2 * window[0] + 1;
    slab[1] = smaller(depth, kSlabCells / slab[0]);
    slab[2] = clamped(kSlabCells / (slab[0] * depth), 1, 32);
    radius = real_of(radii[level]);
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
                  const int64_t* batch, int64_t* out) {
  const auto query = TS3D_LAMBDA(int64_t i) {
    const double point[3] = {points[3 * i], points[3 * i + 1], points[3 * i + 2]};
    const int64_t sample = batch ? batch[i] : 0;
    int64_t* rows = out + i * scan.k;
    const int found =
        scan.run<T>(sample, point, [&](int slot, int32_t row, T, T, T) { rows[slot] = row; });
    const int64_t filler = found ? rows[0] : -1;
    for (int slot = found; slot < scan.k; ++slot) rows[slot] = filler;
  };
  for_each_with<72>(context, count, query, 64);
}

// Returns how many batch indices are not from 0 to `samples` - 1.
int64_t voxel_query(const Context& context, Array points, Array batch, int64_t samples,
                    Arrays indices, Ints permuted_rows, Ints sizes, Ints radii, Ints settings,
                    Array out) {
  TS3D_REQUIRE(indices.size == 1);
  const BallScan scan(0, indices, permuted_rows, sizes, radii, settings);
  const int64_t count = points.size(0);
  const int64_t* sample_of = batch.optional<int64_t>({count});
  HostSum strays = count_strays(context, count, sample_of, samples);
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    query_points(context, scan, count, points.as<T>({count, 3}), sample_of,
                 out.as<int64_t>({count, scan.k}));
  });
  return strays.wait();
}
TS3D_EXPORT(voxel_query);

// How many queries add up their moments at once. Mirrored in backend/grid_pool.py.
#ifdef __CUDACC__
constexpr int kQueriesPerPart = 32;
#else
constexpr int kQueriesPerPart = 1;
#endif

struct Levels {
  static constexpr int kMost = 8;  // mirrored in backend/grid_pool.py

  int count;
  union {
    BallScan scans[kMost];
  };
  int32_t first_rows[kMost];

  explicit Levels(int count) : count(count) { TS3D_REQUIRE(count >= 1 && count <= kMost); }
};

// All levels share one launch, so that the quick queries of one fill the gaps beside another's
// slow.
template <typename T, typename Real>
void query_grids(const Context& context, Levels levels, const Array& frames,
                 const int64_t* sample_of, const Ints& grid, const Array& lists,
                 const Array& moments_out) {
  const int64_t count = frames.size(0) * checked_bins(grid, frames.size(0));
  const int64_t parts = ceil_div(count, kQueriesPerPart), padded = parts * kQueriesPerPart;
  const int k = levels.scans[0].k;
  const Box<T>* boxes = boxes_of<T>(frames);
  GridNeighbour<Real>* neighbours = GridNeighbour<Real>::all_of(lists, levels.count, k, count);
  Real* moments = moments_out.optional<Real>({levels.count, 4, 3, parts});
  const int size_u = grid[0], size_v = grid[1], size_w = grid[2];
  const auto query = TS3D_LAMBDA(int64_t task) {
    const int level = int(quotient(task, padded));
    const int64_t i = task - level * padded;
    const BallScan& scan = levels.scans[level];
    const int32_t first_row = levels.first_rows[level];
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
      GridNeighbour<Real>* list = neighbours + level * k * count + i;
      const int found = scan.run<T>(sample, point, [&](int slot, int32_t row, T dx, T dy, T dz) {
        const T offset[3] = {dx, dy, dz};
        list[slot * count] = {{Real(dx), Real(dy), Real(dz)}, first_row + row};
        for (int a = 0; a < 3 && slot == 0; ++a) leader[a] = offset[a];
        add_moments(offset, 1);
      });
      if (found < k) list[found * count] = {{}, -1};
      add_moments(leader, T(scan.k - found));
    }
    if (!moments) return;
    TS3D_UNROLL(12)
    for (int m = 0; m < 12; ++m) {
      T sum = m < 9 ? sums[larger(m / 3, m % 3)][smaller(m / 3, m % 3)] : sums[3][m % 3];
#ifdef __CUDACC__
      sum = warp_sum(sum);
#endif
      if (i % kQueriesPerPart == 0)
        moments[(12 * level + m) * parts + i / kQueriesPerPart] = Real(sum);
    }
  };
  for_each_with<72>(context, levels.count * padded, query, 64);
}

// Queries at the grid points of boxes, into `lists` (grid_neighbour.h). A level's rows start at its
// entry of `first_rows`. `moments` [levels, 4, 3, parts] receives partial sums of the offsets'
// outer products and of the offsets, as if the first hit filled the unused slots. `frames` is a
// workspace. Returns how many boxes are at fault.
int64_t grid_query(const Context& context, Array boxes, Array batch, int64_t samples, Ints grid,
                   Arrays indices, Ints permuted_rows, Ints sizes, Ints radii, Ints settings,
                   Ints first_rows, Array frames, Array lists, Array moments) {
  Levels levels(indices.size);
  for (int level = 0; level < levels.count; ++level) {
    levels.scans[level] = BallScan(level, indices, permuted_rows, sizes, radii, settings);
    levels.first_rows[level] = int32_t(first_rows[level]);
  }
  const int64_t* sample_of = batch.optional<int64_t>({frames.size(0)});
  int64_t faults = 0;
  dispatch_real(frames.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    HostSum faulty = fill_frames<T>(context, boxes, frames, sample_of, samples);
    const auto query = lists.dtype == DType::Float32 ? query_grids<T, float> : query_grids<T, T>;
    query(context, levels, frames, sample_of, grid, lists, moments);
    faults = faulty.wait();
  });
  return faults;
}
TS3D_EXPORT(grid_query);

}  // namespace ts3d
