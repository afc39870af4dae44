// Convolution between up to 16 and up to 32 channels, where the cost is latency, not arithmetic.
// Each block packs the whole weight into its own shared memory, so a layer is one launch. A warp
// streams through its bundles a batch of taps at a time: the batch's rows are all in flight
// together, straight into A fragments, while the next batch's indices load. Rows g and g + 8 of a
// tile are slots 2g and 2g + 1, so a lane's indices are one load.
#include "conv/conv.cuh"
#include "core/mma.cuh"

namespace ts3d {
namespace {

constexpr int kBatch = 4;

int tiles_of(const Weight& weight) { return weight.outputs <= 16 ? 2 : 4; }
int lane_channels_of(const Weight& weight) { return weight.inputs <= 16 ? 4 : 8; }

// The weight is [tap, tile, lane] fragments, with one spare a tap against bank conflicts.
TS3D_HD constexpr int fragments_per_tap(int tiles) { return 32 * tiles + 1; }

template <typename T, int kTiles, int kPerLane, int kThreads>
__device__ __forceinline__ void pack_in_block(const Weight& weight, T* packed) {
  const unsigned taps = weight.taps, step = weight.input_step();
  const unsigned lanes = kThreads / taps, tap = threadIdx.x % taps;
  if (threadIdx.x >= lanes * taps) return;
  weight.values.with_elements([&](const auto* elements) {
#pragma unroll 3
    for (unsigned i = threadIdx.x / taps; i < 32 * kTiles; i += lanes) {
      const int input = i % 4 * kPerLane, output = tile_channel(i / 4, kTiles);
      const int present = output < weight.outputs ? weight.inputs - input : 0;
      const auto* first = elements + weight.offset(0, tap, input, output);
      float values[kPerLane];
#pragma unroll
      for (int k = 0; k < kPerLane; ++k)
        values[k] = k < present ? convert<float>(__ldg(first + k * step)) : 0;
      store_narrowed(packed + (tap * fragments_per_tap(kTiles) + i) * kPerLane, values);
    }
  });
}

template <typename T, int kTiles, int kPerLane, int kThreads>
__global__ void __launch_bounds__(kThreads, 1)
    conv_narrow_kernel(const __grid_constant__ ConvProblem p) {
  using Fragment = Vector<uint32_t, kPerLane / 2>;
  extern __shared__ uint4 weights[];
  const int lane = threadIdx.x & 31, bundles = int(p.table.bundles),
            step = gridDim.x * kThreads / 32;
  const char* x = static_cast<const char*>(p.x.data) + lane % 4 * sizeof(Fragment);
  const int row_bytes = 2 * p.x.stride;
  const bool inside = lane % 4 * kPerLane < p.x.width;
  const uint32_t tap_step = uint32_t(p.table.slots / 2);
  const auto mask_of = [&](int bundle) {
    return bundle < bundles ? __ldg(p.table.masks + bundle) : 0;
  };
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
      if (inside && remaining)
        neighbors[i] = __ldg(entries + uint64_t(uint32_t(__ffs(remaining) - 1)) * tap_step);
    }
    batch ^= remaining;
  };
  const auto gather = [&](int32_t row) {
    Fragment fragment = {};
    if (row >= 0) fragment = *reinterpret_cast<const Fragment*>(x + int64_t(row) * row_bytes);
    return fragment;
  };
  take_batch();

  __shared__ __align__(32) float affine[2 * 32];
  Epilogue epilogue = p.epilogue;
  if (epilogue.affine) {
    epilogue.affine = affine;
    const int c = kThreads - 1 - threadIdx.x;
    if (c < epilogue.channels)
      p.affine.fold(c, affine[c], affine[round_up(epilogue.channels, 8) + c]);
  }
  pack_in_block<T, kTiles, kPerLane, kThreads>(p.weight, reinterpret_cast<T*>(weights));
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
      const Fragment* tiles = reinterpret_cast<const Fragment*>(weights) +
                              (__ffs(taps) - 1) * fragments_per_tap(kTiles) + lane;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Fragment b = tiles[32 * tile];
#pragma unroll
        for (int k = 0; k < kPerLane / 2; k += 2) {
          mma<T>(sums[tile], upper[i].at[k], lower[i].at[k], upper[i].at[k + 1], lower[i].at[k + 1],
                 b.at[k], b.at[k + 1]);
        }
      }
    }
    if (ends_bundle) {
      epilogue.store_tiles<T>(rows.x, 0, 0, 0, sums);
      epilogue.store_tiles<T>(rows.y, 1, 0, 0, sums);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] = 0;
    }
  }
}

int64_t packed_bytes(const Context&, const ConvShape&) { return 0; }

template <typename T, int kTiles, int kPerLane>
void run_shape(const Context& context, const ConvProblem& p) {
  constexpr int kThreads = kPerLane == 4 ? 1024 : 768;
  const dim3 grid(smaller<int64_t>(context.multiprocessors, p.table.bundles / 4));
  launch(context, conv_narrow_kernel<T, kTiles, kPerLane, kThreads>, grid, kThreads,
         p.weight.taps * fragments_per_tap(kTiles) * kPerLane * int(sizeof(T)), p);
}

template <typename T>
void run_type(const Context& context, const ConvProblem& p) {
  if (tiles_of(p.weight) == 4) return run_shape<T, 4, 4>(context, p);
  lane_channels_of(p.weight) == 4 ? run_shape<T, 2, 4>(context, p) : run_shape<T, 2, 8>(context, p);
}

void run(const Context& context, const ConvProblem& p) {
  p.dtype == DType::Float16 ? run_type<__half>(context, p) : run_type<__nv_bfloat16>(context, p);
}

}  // namespace

bool is_narrow(const ConvShape& p) {
  return element_bytes(p.dtype) == 2 && p.weight.groups == 1 && p.weight.taps <= 32 &&
         smaller(p.weight.inputs, p.weight.outputs) <= 16 &&
         larger(p.weight.inputs, p.weight.outputs) <= 32;
}

ConvKernel narrow_conv(const ConvShape& p) {
  return {lane_channels_of(p.weight), packed_bytes, run};
}

}  // namespace ts3d
