// Farthest point sampling and ball queries. Each cloud is first transposed to one row an axis, with
// NaN for the points to skip, so that the distances to a block of its points vectorise.
#include <vector>

#include "core/binding.h"
#include "core/vectorized.h"
#include "points/point_cloud.h"

namespace ts3d::cloud {
namespace {

constexpr int kBlock = 64;

template <typename T>
class Transposed {
 public:
  int64_t cloud = -1;
  int blocks = 0;

  void load(const Clouds<T>& clouds, int64_t number) {
    cloud = number;
    dims_ = clouds.dims;
    blocks = int(ceil_div(clouds.length(cloud), kBlock));
    values_.assign(int64_t(blocks) * dims_ * kBlock, kNaN<T>);
    for (int i = 0; i < clouds.length(cloud); ++i) {
      if (!clouds.usable(cloud, i)) continue;
      T* column = &values_[int64_t(i / kBlock) * dims_ * kBlock + i % kBlock];
      for (int64_t d = 0; d < dims_; ++d) column[d * kBlock] = clouds.point(cloud, i)[d];
    }
  }

  void measure(int block, const T* point, T* __restrict distances) const {
    const T* row = &values_[int64_t(block) * dims_ * kBlock];
    for (int i = 0; i < kBlock; ++i) distances[i] = (row[i] - point[0]) * (row[i] - point[0]);
    for (int d = 1; d < dims_; ++d) {
      row += kBlock;
      for (int i = 0; i < kBlock; ++i) {
        distances[i] = std::fma(row[i] - point[d], row[i] - point[d], distances[i]);
      }
    }
  }

 private:
  int dims_ = 0;
  std::vector<T> values_;
};

template <typename T>
void sample_cloud(const Clouds<T>& clouds, int64_t cloud, int64_t k, int64_t* out) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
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

// The workspace is for the GPU.
void farthest_point_sample(const Context&, Array points, Array lengths, Array, Array out) {
  dispatch_real(points.dtype, [&](auto type) {
    const Clouds<typename decltype(type)::type> clouds(points, lengths);
    TS3D_REQUIRE(clouds.dims > 0);
    const int64_t k = out.size(1);
    int64_t* indices = out.as<int64_t>({clouds.count, k});
    parallel_tasks(clouds.count, [&](const auto& next) {
      for (int64_t cloud; (cloud = next()) >= 0;) {
        vectorized([&] { sample_cloud(clouds, cloud, k, indices + cloud * k); });
      }
    });
  });
}
TS3D_EXPORT(farthest_point_sample);

template <typename T>
int64_t fill_ball(const Transposed<T>& points, const T* center, T limit, int64_t k, int64_t* out) {
  int64_t found = 0;
  for (int block = 0; block < points.blocks && found < k; ++block) {
    T distances[kBlock];
    points.measure(block, center, distances);
    int inside = 0;
    for (int i = 0; i < kBlock; ++i) inside += distances[i] < limit;
    for (int i = 0; inside && i < kBlock && found < k; ++i) {
      out[found] = block * kBlock + i;
      found += distances[i] < limit;
    }
  }
  return found;
}

void ball_query(const Context&, Array query_points, Array target_points, Array query_lengths,
                Array target_lengths, double radius, Array index_array, Array count_array) {
  dispatch_real(query_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> queries(query_points, query_lengths), targets(target_points, target_lengths);
    queries.require_like(targets);
    TS3D_REQUIRE(queries.dims > 0);
    const int64_t k = index_array.size(2);
    int64_t* indices = index_array.as<int64_t>({queries.count, queries.size, k});
    int64_t* counts = count_array.as<int64_t>({queries.count, queries.size});
    parallel_for(queries.count * queries.size, 64, [&](int64_t begin, int64_t end) {
      Transposed<T> points;
      vectorized([&] {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t cloud = row / queries.size, query = row % queries.size;
          if (points.cloud != cloud) points.load(targets, cloud);
          int64_t *out = indices + row * k, found = 0;
          if (queries.usable(cloud, query)) {
            found = fill_ball(points, queries.point(cloud, query), T(radius * radius), k, out);
          }
          for (int64_t slot = found; slot < k; ++slot) out[slot] = found ? out[0] : -1;
          counts[row] = found;
        }
      });
    });
  });
}
TS3D_EXPORT(ball_query);

}  // namespace
}  // namespace ts3d::cloud
