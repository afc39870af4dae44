// Farthest point sampling, a block a cloud. Each round depends on the last, so latency is all, and
// a round has one barrier. Small clouds stay in registers. In a large 3D cloud a round visits only
// the tiles of its tree that the new point can come closer to.
#include "points/point_tree.cuh"

namespace ts3d::cloud {
namespace {

constexpr int kSampleThreads = 512;

// A point's distance to the sample so far, which is negative once it cannot be chosen.
template <typename T>
struct alignas(2 * sizeof(T)) Candidate {
  T gap;
  int32_t index;

  // Each thread offers its points in rising order, so the lowest index wins a tie.
  __device__ void offer(T other_gap, int32_t other_index) {
    if (other_gap > gap) *this = {other_gap, other_index};
  }

  __device__ void merge(const Candidate& other) {
    if (is_closer(-other.gap, other.index, -gap, index)) *this = other;
  }

  // For the farthest of the points in `box`: whether choosing `chosen` can change any of them.
  __device__ bool is_reached(const Box<T>& box, const Box<T>& chosen) const {
    return (box.squared_gap(chosen) < gap) | (index == chosen.first);
  }
};

template <typename T>
__device__ __forceinline__ Candidate<T> warp_farthest(Candidate<T> own) {
  T widest = own.gap;
  if constexpr (sizeof(T) == 4) {
    widest = __int_as_float(warp_max(__float_as_int(widest)));
  } else {
    for (int offset = 16; offset; offset >>= 1) {
      widest = larger(widest, __shfl_xor_sync(kFullWarp, widest, offset));
    }
  }
  return {widest, warp_min(own.gap == widest ? own.index : kNoPoint)};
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

template <typename T>
struct TreeSample {
  IndexedClouds<T> indexed;
  T* gaps;                 // [count, tiles, kWidth]
  Candidate<T>* farthest;  // [count, tiles]
  int k;
  int64_t* out;
};

// The first round reaches every tile, so it has a launch of its own, with a warp a tile.
template <typename T>
__global__ void first_round(const __grid_constant__ TreeSample<T> p) {
  const Trees<T, kWidth>& trees = p.indexed.trees;
  const int64_t number = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  const int64_t cloud = number / trees.tile_count;
  if (cloud >= p.indexed.clouds.count) return;
  const int lane = lane_id();
  const int32_t chosen = warp_min(trees.node(cloud, trees.height - 1, 0).first[lane]);
  Candidate<T> own{-1, trees.tiles[number].index[lane]};
  if (chosen != kNoPoint && chosen != own.index) {
    const T distance = trees.tiles[number].distance(lane, p.indexed.clouds.point(cloud, chosen));
    own.gap = fmax(distance, T(-1));  // which the NaN of a point to skip becomes
  }
  p.gaps[number * kWidth + lane] = own.gap;
  own = warp_farthest(own);
  if (lane != 0) return;
  p.farthest[number] = own;
  if (number % trees.tile_count == 0 && p.k > 0)
    p.out[cloud * p.k] = chosen == kNoPoint ? -1 : chosen;
}

// Lane i stands for the tile `first + i * step`, and `own` is its farthest point. The warp lowers
// the gaps in the tiles that are `reached`, kAtOnce at a time so that their loads overlap.
template <int kAtOnce, typename T>
__device__ __forceinline__ void lower_gaps(const Tile<T, kWidth>* tiles, T* gaps, int first,
                                           int step, bool reached, const Box<T>& chosen,
                                           Candidate<T>& own) {
  const int lane = lane_id();
  for (unsigned left = __ballot_sync(kFullWarp, reached); left;) {
    int owners[kAtOnce];
    T at[kAtOnce][3];
    Candidate<T> points[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i, left &= left - 1) {
      owners[i] = lowest_bit(left);  // -1 if none is left; the first tile is then read again
      const unsigned tile = first + max(owners[i], owners[0]) * step;
      for (int a = 0; a < 3; ++a) at[i][a] = tiles[tile].axis[a][lane];
      points[i] = {gaps[tile * kWidth + lane], tiles[tile].index[lane]};
    }
    __syncwarp();  // or the compiler waits for some of the loads before it starts the others
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const T old = points[i].gap;
      const T distance =
          squared_norm(chosen.lo[0] - at[i][0], chosen.lo[1] - at[i][1], chosen.lo[2] - at[i][2]);
      points[i].gap = points[i].index == chosen.first ? T(-1) : fmin(old, distance);
      if (owners[i] >= 0 && points[i].gap < old) {
        gaps[unsigned(first + owners[i] * step) * kWidth + lane] = points[i].gap;
      }
      const Candidate<T> farthest = warp_farthest(points[i]);
      if (lane == owners[i]) own = farthest;
    }
  }
}

// Each thread keeps the box and the farthest point of one tile or, with kRuns, of a run of tiles.
// Neighbours belong to different warps, so the few that a round reaches are updated side by side.
// For the same reason two warps take turns through each pair of runs.
template <typename T, int kThreads, int kAtOnce, bool kRuns>
__global__ void __launch_bounds__(kThreads, 1)
    sample_tree(const __grid_constant__ TreeSample<T> p) {
  constexpr int kWarps = kThreads / 32, kStep = kRuns ? 2 : 1;
  __shared__ Candidate<T> by_warp[2][kWarps];
  const Trees<T, kWidth>& trees = p.indexed.trees;
  const int64_t cloud = blockIdx.x;
  const Tile<T, kWidth>* tiles = &trees.tile(cloud, 0);
  const T* points = p.indexed.clouds.point(cloud, 0);
  T* gaps = p.gaps + cloud * trees.tile_count * kWidth;
  Candidate<T>* of_tiles = p.farthest + cloud * trees.tile_count;
  int64_t* out = p.out + cloud * p.k;
  const int lane = lane_id(), warp = threadIdx.x / 32;
  const int run = (trees.tile_count + kThreads - 1) / kThreads;
  const int turn = warp % kStep;
  const auto start_of = [&](int owner) { return (owner * kWarps + warp - turn) * run + turn; };
  const auto end_of = [&](int owner) {
    return min(start_of(owner) + run * kStep, trees.tile_count);
  };

  Box<T> box;
  Candidate<T> own{-1, kNoPoint};
  for (int tile = start_of(lane); tile < end_of(lane); tile += kStep) {
    box.add(trees.tile_box(cloud, tile));
    own.merge(of_tiles[tile]);
  }
  Candidate<T> of_warp = warp_farthest(own);

  const auto lower_run = [&](int owner, const Box<T>& chosen) {
    Candidate<T> best{-1, kNoPoint};
    for (int first = start_of(owner), end = end_of(owner); first < end; first += 32 * kStep) {
      const bool exists = first + lane * kStep < end;
      const int tile = exists ? first + lane * kStep : first;
      Candidate<T> of_tile = of_tiles[tile];
      const bool reached = exists & of_tile.is_reached(trees.tile_box(cloud, tile), chosen);
      lower_gaps<kAtOnce>(tiles, gaps, first, kStep, reached, chosen, of_tile);
      if (reached) of_tiles[tile] = of_tile;
      if (exists) best.merge(of_tile);
    }
    best = warp_farthest(best);
    if (lane == owner) own = best;
  };

  int round = 1;
  for (; round < p.k; ++round) {
    if (lane == 0) by_warp[round % 2][warp] = of_warp;
    __syncthreads();
    const Candidate<T> next = warp_farthest(by_warp[round % 2][lane % kWarps]);
    if (next.gap < 0) break;
    const T* point = points + int64_t(next.index) * 3;
    const Box<T> chosen = Box<T>::of_point(point[0], point[1], point[2], next.index);
    if (threadIdx.x == 0) out[round] = next.index;
    const bool reached = own.is_reached(box, chosen);
    unsigned owners = __ballot_sync(kFullWarp, reached);
    if (owners == 0) continue;
    if constexpr (kRuns) {
      for (; owners; owners &= owners - 1) lower_run(lowest_bit(owners), chosen);
    } else {
      lower_gaps<kAtOnce>(tiles, gaps, warp, kWarps, reached, chosen, own);
    }
    of_warp = warp_farthest(own);
  }
  for (round += threadIdx.x; round < p.k; round += kThreads) out[round] = -1;
}

template <typename T>
void sample_trees(const Context& context, const Clouds<T>& clouds, const Array& order, int k,
                  int64_t* out) {
  const auto p = in_scratch(context, [&](Workspace& space) {
    const IndexedClouds<T> indexed(clouds, order, space);
    const int64_t tiles = clouds.count * indexed.trees.tile_count;
    return TreeSample<T>{indexed, space.take<T>(tiles * kWidth), space.take<Candidate<T>>(tiles), k,
                         out};
  });
  build_trees(context, p.indexed);
  const int tiles = p.indexed.trees.tile_count;
  launch(context, first_round<T>, dim3(ceil_div(clouds.count * tiles, 8)), 256, 0, p);
  auto kernel = tiles <= 1024 ? sample_tree<T, 1024, 2, false> : sample_tree<T, 1024, 4, true>;
  if (tiles <= 512) kernel = sample_tree<T, 512, 2, false>;
  launch(context, kernel, dim3(clouds.count), tiles <= 512 ? 512 : 1024, 0, p);
}

void farthest_point_sample(const Context& context, Array points, Array lengths, bool use_trees,
                           Array order, Array out) {
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> clouds(points, lengths);
    const int64_t k = out.size(1);
    TS3D_REQUIRE(k <= kMaxPoints);
    int64_t* indices = out.as<int64_t>({clouds.count, k});
    if (use_trees) return sample_trees(context, clouds, order, int(k), indices);
    auto kernel = sample_cloud<T, 0>;
    if (clouds.dims == 3) kernel = sample_cloud<T, 4>;
    if constexpr (sizeof(T) == 4) {
      if (clouds.dims == 3 && clouds.size > 4 * kSampleThreads) kernel = sample_cloud<T, 16>;
    }
    T* gaps = in_scratch(
        context, [&](Workspace& space) { return space.take<T>(clouds.count * clouds.size); });
    launch(context, kernel, dim3(clouds.count), kSampleThreads, 0, clouds, k, gaps, indices);
  });
}
TS3D_EXPORT(farthest_point_sample);

}  // namespace
}  // namespace ts3d::cloud
