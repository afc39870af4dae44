// Builds point trees. One block sorts a small cloud in shared memory and builds its whole tree, so
// both batches take one launch. A large cloud comes with its order, and takes a launch a level.
#include "points/point_tree.cuh"

namespace ts3d::cloud {
namespace {

constexpr int kSmallCloud = 16384;
constexpr int kThreads = 256;

// The box of one point a thread, spread over the cloud. Every thread of the block must call it.
// `by_warp` is room in shared memory.
template <typename T>
__device__ Box<T> sampled_box(const Clouds<T>& clouds, int64_t cloud, Node<T, kWidth>& by_warp) {
  const int i = int(int64_t(clouds.length(cloud)) * threadIdx.x / blockDim.x);
  Box<T> box;
  if (clouds.usable(cloud, i)) {
    const T* point = clouds.point(cloud, i);
    box = Box<T>::of_point(point[0], point[1], point[2], i);
  }
  box = warp_union(box);
  if (lane_id() == 0) by_warp.set(threadIdx.x / 32, box);
  __syncthreads();
  return warp_union(lane_id() < blockDim.x / 32 ? by_warp.box(lane_id()) : Box<T>());
}

// A warp fills a tile and its box; `index` is each lane's point. Past the last tile, only the box.
template <typename T>
__device__ void fill_tile(const IndexedClouds<T>& side, int64_t cloud, int number, int32_t index) {
  Box<T> box;
  if (number < side.trees.tile_count) {
    const bool usable = side.clouds.usable(cloud, index);
    Tile<T, kWidth>& tile = side.trees.tile(cloud, number);
    T point[3];
    for (int a = 0; a < 3; ++a) {
      tile.axis[a][lane_id()] = point[a] = usable ? side.clouds.point(cloud, index)[a] : kNaN<T>;
    }
    tile.index[lane_id()] = index;
    box = warp_union(usable ? Box<T>::of_point(point[0], point[1], point[2], index) : box);
  }
  if (lane_id() == 0) side.trees.node(cloud, 0, number / kWidth).set(number % kWidth, box);
}

// A warp writes the box of a node of the level below `level`.
template <typename T>
__device__ void fill_box(const Trees<T, kWidth>& trees, int64_t cloud, int level, int number) {
  Box<T> box;
  if (number < trees.node_count(level - 1)) {
    box = warp_union(trees.node(cloud, level - 1, number).box(lane_id()));
  }
  if (lane_id() == 0) trees.node(cloud, level, number / kWidth).set(number % kWidth, box);
}

// Where word i is kept, so that strided accesses fall on different banks. Padding would do the
// same, but the largest cloud fills all the shared memory of sm_75 without it.
__device__ constexpr int swizzled(int i) { return i ^ (i >> 5 & 31); }

// kSteps steps of the bitonic merge of runs of `run`, down to the distance 2^lowest, in registers.
template <int kSteps>
__device__ void merge_steps(uint32_t* words, int count, int run, int lowest) {
  constexpr int kHeld = 1 << kSteps;
  for (int group = threadIdx.x; group < count / kHeld; group += blockDim.x) {
    const int base = (group >> lowest << (lowest + kSteps)) | (group & ((1 << lowest) - 1));
    const uint32_t descending = base & run ? ~0u : 0u;
    uint32_t held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = words[swizzled(base + (i << lowest))] ^ descending;
#pragma unroll
    for (int step = kHeld / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i & step) continue;
        const uint32_t low = min(held[i], held[i + step]);
        held[i + step] = max(held[i], held[i + step]);
        held[i] = low;
      }
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) words[swizzled(base + (i << lowest))] = held[i] ^ descending;
  }
  __syncthreads();
}

__device__ void bitonic_sort(uint32_t* words, int bits) {
  for (int stage = 1; stage <= bits; ++stage) {
    int left = stage;
    for (; left >= 4; left -= 4) merge_steps<4>(words, 1 << bits, 1 << stage, left - 4);
    if (left == 3) merge_steps<3>(words, 1 << bits, 1 << stage, 0);
    if (left == 2) merge_steps<2>(words, 1 << bits, 1 << stage, 0);
    if (left == 1) merge_steps<1>(words, 1 << bits, 1 << stage, 0);
  }
}

__host__ __device__ int index_bits(int size) {
  int bits = 5;
  while (1 << bits < size) ++bits;
  return bits;
}

template <typename T>
struct BothSides {
  IndexedClouds<T> sides[2];
};

template <typename T>
__global__ void __launch_bounds__(1024) build_small(const __grid_constant__ BothSides<T> both) {
  extern __shared__ __align__(64) uint32_t words[];  // 18 bits of key above the point's index
  const IndexedClouds<T>& side = both.sides[blockIdx.y];
  if (side.order) return;
  const int64_t cloud = blockIdx.x;
  const Curve<T, 6> curve(
      sampled_box(side.clouds, cloud, *reinterpret_cast<Node<T, kWidth>*>(words)));
  __syncthreads();
  const int bits = index_bits(side.clouds.size), length = side.clouds.length(cloud);
#pragma unroll 4
  for (int i = threadIdx.x; i < 1 << bits; i += blockDim.x) {
    const T* point = side.clouds.point(cloud, i);
    const uint32_t key = i < length ? curve.key(point[0], point[1], point[2]) : (1 << 18) - 1;
    words[swizzled(i)] = key * kSmallCloud + i;
  }
  __syncthreads();
  bitonic_sort(words, bits);
  const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
  for (int number = warp; number < side.trees.node_count(0) * kWidth; number += warps) {
    const int slot = number * kWidth + lane_id();
    const int32_t index = slot < side.clouds.size ? words[swizzled(slot)] % kSmallCloud : kNoPoint;
    fill_tile(side, cloud, number, index);
  }
  if (side.trees.height == 1) return;
  __syncthreads();
  for (int number = warp; number < kWidth; number += warps) fill_box(side.trees, cloud, 1, number);
}

template <typename T>
__global__ void build_level(const __grid_constant__ IndexedClouds<T> side, int level) {
  const int64_t warp = (int64_t(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  const int boxes = side.trees.node_count(level) * kWidth, number = int(warp % boxes);
  const int64_t cloud = warp / boxes, size = side.clouds.size;
  if (level > 0) return fill_box(side.trees, cloud, level, number);
  const int64_t slot = int64_t(number) * kWidth + lane_id();
  const int64_t index = slot < size ? side.order[cloud * size + slot] : -1;
  fill_tile(side, cloud, number, uint64_t(index) < uint64_t(size) ? int32_t(index) : kNoPoint);
}

template <typename T>
__global__ void write_keys(Clouds<T> clouds, int blocks_a_cloud, int64_t* keys) {
  const int64_t cloud = blockIdx.x / blocks_a_cloud;
  __shared__ Node<T, kWidth> by_warp;
  // There are bits to spare, so leave wide room for the points that the sample missed.
  Box<T> box = sampled_box(clouds, cloud, by_warp);
  const T margin =
      8 * larger(larger(box.hi[0] - box.lo[0], box.hi[1] - box.lo[1]), box.hi[2] - box.lo[2]);
  for (int a = 0; a < 3; ++a) {
    box.lo[a] -= margin;
    box.hi[a] += margin;
  }
  const Curve<T, 20> curve(box);
  const int first = blockIdx.x % blocks_a_cloud * blockDim.x + threadIdx.x;
  for (int64_t i = first; i < clouds.size; i += blocks_a_cloud * blockDim.x) {
    const T* point = clouds.point(cloud, i);
    keys[cloud * clouds.size + i] =
        clouds.usable(cloud, int(i)) ? curve.key(point[0], point[1], point[2]) : int64_t(1) << 60;
  }
}

void curve_keys(const Context& context, Array points, Array lengths, Array keys) {
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> clouds(points, lengths);
    TS3D_REQUIRE(clouds.dims == 3);
    const int blocks = int(ceil_div(clouds.size, 4 * kThreads));
    launch(context, write_keys<T>, dim3(clouds.count * blocks), kThreads, 0, clouds, blocks,
           keys.as<int64_t>({clouds.count, clouds.size}));
  });
}
TS3D_EXPORT(curve_keys);

}  // namespace

template <typename T>
void build_trees(const Context& context, const IndexedClouds<T>& x, const IndexedClouds<T>* y) {
  int largest_small = -1;
  for (const IndexedClouds<T>* side : {&x, y}) {
    if (!side) continue;
    if (!side->order) largest_small = larger(largest_small, side->clouds.size);
    for (int level = 0; side->order && level < side->trees.height; ++level) {
      const int64_t warps = side->clouds.count * side->trees.node_count(level) * kWidth;
      launch(context, build_level<T>, dim3(warps / (kThreads / 32)), kThreads, 0, *side, level);
    }
  }
  if (largest_small < 0) return;
  require(largest_small <= kSmallCloud, "a large cloud needs its order");
  const int slots = 1 << index_bits(largest_small);
  const int shared_bytes = larger(slots * sizeof(uint32_t), sizeof(Node<T, kWidth>));
  launch(context, build_small<T>, dim3(x.clouds.count, y ? 2 : 1), smaller(slots, 1024),
         shared_bytes, BothSides<T>{{x, y ? *y : x}});
}

template void build_trees(const Context&, const IndexedClouds<float>&, const IndexedClouds<float>*);
template void build_trees(const Context&, const IndexedClouds<double>&,
                          const IndexedClouds<double>*);

}  // namespace ts3d::cloud
