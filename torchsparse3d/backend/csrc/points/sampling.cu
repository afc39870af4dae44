// Farthest point sampling, a block a cloud, and ball queries, a warp a query.
#include "core/block.cuh"
#include "points/point_cloud.h"

namespace ts3d::cloud {
namespace {

constexpr int kSampleThreads = 512;

// A point's distance to the sample so far, which is negative once it cannot be chosen.
template <typename T>
struct Candidate {
  T gap;
  int32_t index;

  // Each thread offers its points in rising order, so the lowest index wins a tie.
  __device__ void offer(T other_gap, int32_t other_index) {
    if (other_gap > gap) *this = {other_gap, other_index};
  }
};

template <typename T>
__device__ __forceinline__ Candidate<T> warp_farthest(Candidate<T> own) {
  T widest = own.gap;
  if constexpr (sizeof(T) == 4) {
    widest = __int_as_float(__reduce_max_sync(kFullWarp, __float_as_int(widest)));
  } else {
    for (int offset = 16; offset; offset >>= 1) {
      widest = larger(widest, __shfl_xor_sync(kFullWarp, widest, offset));
    }
  }
  return {widest, __reduce_min_sync(kFullWarp, own.gap == widest ? own.index : kNoPoint)};
}

// The rounds depend on each other, so latency is all: each thread keeps kHeld 3D points in
// registers, and a round has one barrier. Any further points keep their gaps in `all_gaps`.
template <typename T, int kHeld>
__global__ void __launch_bounds__(kSampleThreads)
    sample_cloud(Clouds<T> clouds, int64_t k, T* all_gaps, int64_t* out) {
  __shared__ Candidate<T> by_warp[2][kSampleThreads / 32];
  const int64_t cloud = blockIdx.x;
  const int length = clouds.length(cloud), first_spilled = kHeld * kSampleThreads + threadIdx.x;
  T* gaps = all_gaps + cloud * clouds.size;
  T held[kHeld + 1][3], held_gaps[kHeld + 1];
  Candidate<T> best{-1, kNoPoint};
#pragma unroll
  for (int h = 0; h < kHeld; ++h) {
    const int i = h * kSampleThreads + threadIdx.x;
    const bool usable = clouds.usable(cloud, i);
    for (int a = 0; a < 3; ++a) held[h][a] = usable ? clouds.point(cloud, i)[a] : T(0);
    best.offer(held_gaps[h] = usable ? kInfinity<T> : T(-1), i);
  }
  for (int i = first_spilled; i < length; i += kSampleThreads) {
    best.offer(gaps[i] = clouds.usable(cloud, i) ? kInfinity<T> : T(-1), i);
  }

  int64_t round = 0;
  for (; round < k; ++round) {
    best = warp_farthest(best);
    if (lane_id() == 0) by_warp[round % 2][threadIdx.x / 32] = best;
    __syncthreads();
    const int chosen = warp_farthest(by_warp[round % 2][lane_id() % (kSampleThreads / 32)]).index;
    if (chosen == kNoPoint) break;
    if (threadIdx.x == 0) out[cloud * k + round] = chosen;
    const T* point = clouds.point(cloud, chosen);
    best = {-1, kNoPoint};
    if constexpr (kHeld > 0) {
      const T x = point[0], y = point[1], z = point[2];
#pragma unroll
      for (int h = 0; h < kHeld; ++h) {
        const int i = h * kSampleThreads + threadIdx.x;
        const T distance = squared_norm(held[h][0] - x, held[h][1] - y, held[h][2] - z);
        best.offer(held_gaps[h] = i == chosen ? T(-1) : fmin(held_gaps[h], distance), i);
      }
    }
#pragma unroll 4
    for (int i = first_spilled; i < length; i += kSampleThreads) {
      const T distance = squared_distance(clouds.point(cloud, i), point, kHeld ? 3 : clouds.dims);
      const T old = gaps[i], gap = i == chosen ? T(-1) : fmin(old, distance);
      if (gap < old) gaps[i] = gap;
      best.offer(gap, i);
    }
  }
  for (round += threadIdx.x; round < k; round += kSampleThreads) out[cloud * k + round] = -1;
}

void farthest_point_sample(const Context& context, Array points, Array lengths, Array gaps,
                           Array out) {
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> clouds(points, lengths);
    auto kernel = sample_cloud<T, 0>;
    if (clouds.dims == 3) kernel = sample_cloud<T, 4>;
    if constexpr (sizeof(T) == 4) {
      if (clouds.dims == 3 && clouds.size > 4 * kSampleThreads) kernel = sample_cloud<T, 16>;
    }
    launch(context, kernel, dim3(clouds.count), kSampleThreads, 0, clouds, out.size(1),
           gaps.as<T>({clouds.count, clouds.size}), out.as<int64_t>({clouds.count, out.size(1)}));
  });
}
TS3D_EXPORT(farthest_point_sample);

// The lanes test 32 consecutive points, and a ballot puts the hits in order.
template <typename T>
__global__ void fill_balls(Clouds<T> queries, Clouds<T> targets, T limit, int64_t k,
                           int64_t* indices, int64_t* counts) {
  const int64_t row = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row >= queries.count * queries.size) return;
  const int64_t cloud = row / queries.size;
  const int query = int(row % queries.size), lane = lane_id();
  const int length = queries.usable(cloud, query) ? targets.length(cloud) : 0;
  const T* center = queries.point(cloud, query);
  int64_t* out = indices + row * k;
  int found = 0, first_hit = -1;
  for (int first = 0; first < length && found < k; first += 32) {
    const int i = first + lane;
    const bool inside =
        i < length && squared_distance(targets.point(cloud, i), center, targets.dims) < limit;
    const unsigned hits = __ballot_sync(kFullWarp, inside);
    if (hits == 0) continue;
    if (found == 0) first_hit = first + __ffs(hits) - 1;
    const int slot = found + __popc(hits & ((1u << lane) - 1));
    if (inside && slot < k) out[slot] = i;
    found += __popc(hits);
  }
  for (int64_t slot = found + lane; slot < k; slot += 32) out[slot] = first_hit;
  if (lane == 0) counts[row] = smaller<int64_t>(found, k);
}

void ball_query(const Context& context, Array query_points, Array target_points,
                Array query_lengths, Array target_lengths, double radius, Array indices,
                Array counts) {
  dispatch_real(query_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> queries(query_points, query_lengths), targets(target_points, target_lengths);
    queries.require_like(targets);
    const int64_t k = indices.size(2);
    launch(context, fill_balls<T>, dim3(ceil_div(queries.count * queries.size, 8)), 256, 0, queries,
           targets, T(radius * radius), k, indices.as<int64_t>({queries.count, queries.size, k}),
           counts.as<int64_t>({queries.count, queries.size}));
  });
}
TS3D_EXPORT(ball_query);

}  // namespace
}  // namespace ts3d::cloud
