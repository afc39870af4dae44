// Convolution of up to 32 channels in and out, where latency is the cost and arithmetic is not. The
// whole weight sits in shared memory. A warp streams through its bundles a batch of taps at a time:
// the batch's rows are all in flight together, straight into A fragments, while the next batch's
// indices load. Rows g and g + 8 of a tile are slots 2g and 2g + 1, so a lane's indices are one load.
#include "cuda/conv.cuh"
#include "cuda/mma.cuh"

namespace ts3d {
namespace {

int tiles_of(const Weight& weight) { return weight.outputs <= 16 ? 2 : 4; }
int lane_channels_of(const Weight& weight) { return weight.inputs <= 16 ? 4 : 8; }

// [tap, tile, lane, kPerLane input channels]
template <typename T, int kTiles, int kPerLane>
struct NarrowLayout {
  int64_t vectors(const Weight&) const { return kTiles * 32; }

  __device__ void pack(const Weight& weight, int tap, int i, void* packed) const {
    float values[kPerLane];
    weight.run_at(0, tap, i % 4 * kPerLane, tile_channel(i / 4, kTiles), values);
    store_narrowed(static_cast<T*>(packed) + (tap * kTiles * 32 + i) * kPerLane, values);
  }
};

struct Parameters {
  Features x;
  const uint4* packed;
  ConvTable table;
  Epilogue epilogue;
};

template <typename T, int kTiles, int kPerLane, int kBatch, int kThreads>
__global__ void __launch_bounds__(kThreads, 1) conv_narrow_kernel(const Parameters p) {
  using Fragment = Vector<uint32_t, kPerLane / 2>;
  extern __shared__ uint4 weights[];
  const int lane = threadIdx.x & 31, bundles = int(p.table.bundles), step = gridDim.x * kThreads / 32;
  const char* x = static_cast<const char*>(p.x.data) + lane % 4 * sizeof(Fragment);
  const int row_bytes = 2 * p.x.stride;
  const bool inside = lane % 4 * kPerLane < p.x.width;
  const uint32_t tap_step = uint32_t(p.table.slots / 2);
  const auto mask_of = [&](int bundle) { return bundle < bundles ? __ldg(p.table.masks + bundle) : 0; };
  const auto own_pair = [&](const int32_t* entries, int bundle) {
    return reinterpret_cast<const int2*>(entries) + int64_t(bundle) * (kBundle / 2) + lane / 4;
  };

  int bundle = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  uint32_t remaining = mask_of(bundle), next_mask = mask_of(bundle + step), batch;
  int2 neighbors[kBatch];
  const auto take_batch = [&] {
    const int2* entries = own_pair(p.table.neighbors, bundle);
    batch = remaining;
#pragma unroll
    for (int i = 0; i < kBatch; ++i, remaining &= remaining - 1) {
      neighbors[i] = {-1, -1};
      if (inside && remaining) neighbors[i] = __ldg(entries + uint64_t(uint32_t(__ffs(remaining) - 1)) * tap_step);
    }
    batch ^= remaining;
  };
  const auto gather = [&](int32_t row) {
    Fragment fragment = {};
    if (row >= 0) fragment = *reinterpret_cast<const Fragment*>(x + int64_t(row) * row_bytes);
    return fragment;
  };
  take_batch();

  wait_for_previous_kernel();
#pragma unroll 4
  for (int i = threadIdx.x; i < p.table.taps * kTiles * 4 * kPerLane; i += kThreads) weights[i] = p.packed[i];
  __syncthreads();

  float sums[kTiles][4] = {};
  while (bundle < bundles) {
    Fragment upper[kBatch], lower[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      upper[i] = gather(neighbors[i].x);
      lower[i] = gather(neighbors[i].y);
    }
    uint32_t taps = batch;
    const bool ends_bundle = remaining == 0;
    int2 rows;
    if (ends_bundle) {
      rows = __ldg(own_pair(p.table.rows, bundle));
      bundle += step;
      remaining = next_mask;
      next_mask = mask_of(bundle + step);
    }
    take_batch();
#pragma unroll
    for (int i = 0; i < kBatch; ++i, taps &= taps - 1) {
      if (!taps) break;
      const Fragment* tiles = reinterpret_cast<const Fragment*>(weights) + (__ffs(taps) - 1) * kTiles * 32 + lane;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Fragment b = tiles[32 * tile];
#pragma unroll
        for (int k = 0; k < kPerLane / 2; k += 2) {
          mma<T>(sums[tile], upper[i].at[k], lower[i].at[k], upper[i].at[k + 1], lower[i].at[k + 1], b.at[k], b.at[k + 1]);
        }
      }
    }
    if (ends_bundle) {
      p.epilogue.store_tiles<T>(rows.x, 0, 0, 0, sums);
      p.epilogue.store_tiles<T>(rows.y, 1, 0, 0, sums);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] = 0;
    }
  }
}

int64_t packed_bytes(const Context&, const ConvShape& p) {
  return p.weight.taps * tiles_of(p.weight) * 32 * lane_channels_of(p.weight) * 2;
}

template <typename T, int kTiles, int kPerLane>
void run_shape(const Context& context, const ConvProblem& p) {
  pack_weight<float>(context, p, NarrowLayout<T, kTiles, kPerLane>{});
  const bool deep = tuning(4);
  constexpr int kMany = kPerLane == 4 ? 1024 : 768;
  const int threads = deep ? 512 : kMany;
  const auto kernel = deep ? conv_narrow_kernel<T, kTiles, kPerLane, 7, 512> : conv_narrow_kernel<T, kTiles, kPerLane, 4, kMany>;
  const dim3 grid(smaller<int64_t>(context.multiprocessors, p.table.bundles / 4));
  launch_early(context, kernel, grid, threads, int(packed_bytes(context, p)),
               Parameters{p.x, static_cast<const uint4*>(p.packed), p.table, p.epilogue});
}

template <typename T>
void run_type(const Context& context, const ConvProblem& p) {
  if (tiles_of(p.weight) == 2) {
    lane_channels_of(p.weight) == 4 ? run_shape<T, 2, 4>(context, p) : run_shape<T, 2, 8>(context, p);
  } else {
    lane_channels_of(p.weight) == 4 ? run_shape<T, 4, 4>(context, p) : run_shape<T, 4, 8>(context, p);
  }
}

void run(const Context& context, const ConvProblem& p) {
  p.dtype == DType::Float16 ? run_type<__half>(context, p) : run_type<__nv_bfloat16>(context, p);
}

}  // namespace

bool is_narrow(const ConvShape& p) {
  return element_bytes(p.dtype) == 2 && p.weight.groups == 1 && p.weight.taps <= 32 &&
         p.weight.inputs <= 32 && p.weight.outputs <= 32;
}

ConvKernel narrow_conv(const ConvShape& p) { return {lane_channels_of(p.weight), packed_bytes, run}; }

}  // namespace ts3d
