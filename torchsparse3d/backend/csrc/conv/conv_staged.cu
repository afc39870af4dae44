// Convolution of wide layers on mma.sync. A warp owns two bundles and up to 128 output channels,
// and gathers its rows straight into registers, a step ahead. A step's part of the weight crosses
// L2 once for the whole block, into one of two stages in shared memory. Each step waits once for
// memory, so it is as large as the registers allow: several chunks of input channels, of several
// taps if one has few. The sums are in the order of conv_mma.cu, so the choice changes no bit.
#include "conv/fragments.cuh"
#include "core/staging.cuh"

namespace ts3d {
namespace {

constexpr int kBundles = 2;  // of a warp
constexpr int kWarps = 4, kThreads = 32 * kWarps;

// A thread's number, read anew. Addresses that the compiler kept instead would be spilled, and a
// reload waits behind the rows that are in flight.
__device__ __forceinline__ unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

template <typename T, int kTiles, int kTaps, int kChunks>
__global__ void __launch_bounds__(kThreads, 2) conv_staged_kernel(const FragmentProblem p) {
  constexpr int kPieces = 32 * kTiles, kWarpSlots = kBundles * kBundle;
  __shared__ uint4 stages[2][kTaps][kChunks][kPieces];
  // A warp's input rows for the taps that are fetched next, or after the last its output rows.
  // Rows g and g + 8 of a bundle are its slots 2g and 2g + 1.
  __shared__ __align__(16) int2 lists[kWarps][kTaps][kBundles][kBundle / 2];
  const int first_bundle = blockIdx.x / p.blocks * kWarps * kBundles, block = blockIdx.x % p.blocks;
  // A shuffle shows the compiler that a value is the same in all lanes, which frees its register.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);

  struct Tap {
    int number;
    uint32_t users;  // a bit for each of the block's bundles: none after the last tap
  } taps[kTaps];
  TapCursor cursor(p.table, first_bundle, kWarps * kBundles);
  const auto find_taps = [&](unsigned thread) {
    const unsigned own = thread % 32 * 4;
    __syncwarp();
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const int number = __shfl_sync(kFullWarp, cursor.next(p.table), 0);
      taps[t] = {number, cursor.bundles_using(number)};
      const int32_t* list =
          p.table.neighbors + (number < 0 ? p.table.taps : number) * p.table.slots;
      list += unsigned(first_bundle + warp * kBundles) * kBundle + own;
      if (own < kWarpSlots) copy_piece(shared_address(lists[warp][t]) + 4 * own, list, true);
    }
  };

  uint4 incoming[kTaps][2 * kBundles][kChunks];
  int chunk = 0;
  // Starts to load a step. Returns a byte of users for each of its taps.
  const auto fetch = [&](unsigned thread, int stage) {
    uint32_t users = 0;
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const Tap& tap = taps[t];
      users |= tap.users << 8 * t;
#pragma unroll
      for (int r = 0; r < 2 * kBundles; ++r) {
        const int2 pair = lists[warp][t][r / 2][thread % 32 / 4];
        const int32_t row = !tap.users ? -1 : r % 2 ? pair.y : pair.x;
        p.x.gather<T>(row, 64 * chunk + thread % 4 * 16, incoming[t][r]);
      }
      const int first = (block * p.table.taps + tap.number) * p.chunks + chunk;
      const uint4* source = p.packed + int64_t(first) * kPieces + thread;
#pragma unroll
      for (int i = 0; i < kChunks * kPieces; i += kThreads) {
        copy_piece(shared_address(stages[stage][t][0] + i + thread), source + i,
                   tap.users && chunk + i / kPieces < p.chunks);
      }
    }
    users = __shfl_sync(kFullWarp, users, 0);
    if (users && (chunk += kChunks) >= p.chunks) chunk = 0, find_taps(thread);
    commit_copies();
    return users;
  };

  find_taps(threadIdx.x);
  commit_copies();
  wait_for_copies<0>();
  __syncwarp();
  wait_for_previous_kernel();
  float sums[kBundles][kTiles][4] = {};
  for (uint32_t stage = 0, users = fetch(threadIdx.x, 0); users; stage ^= 1) {
    const unsigned thread = fresh_thread();
    const uint32_t own = users >> warp * kBundles;
    RowFragments<T> a[kTaps][kChunks][kBundles];
#pragma unroll
    for (int i = 0; i < kTaps * kChunks * kBundles; ++i) {
      const int t = i / (kChunks * kBundles), c = i / kBundles % kChunks, m = i % kBundles;
      a[t][c][m] = {incoming[t][2 * m][c], incoming[t][2 * m + 1][c], p.zero};
    }
    wait_for_copies<0>();
    __syncthreads();
    users = fetch(thread, stage ^ 1);
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      if (!(own >> 8 * t & ((1 << kBundles) - 1))) continue;
#pragma unroll
      for (int i = 0; i < kChunks * kTiles; ++i) {
        const uint4 b = stages[stage][t][i / kTiles][i % kTiles * 32 + thread % 32];
#pragma unroll
        for (int m = 0; m < kBundles; ++m) a[t][i / kTiles][m].multiply(b, sums[m][i % kTiles]);
        if (kTiles == 16 && i % 8 == 7) __syncwarp();  // loads of b further ahead would spill
      }
    }
  }
  wait_for_copies<0>();

#pragma unroll
  for (int m = 0; m < kBundles; ++m) {
    const int2 rows = lists[warp][0][m][threadIdx.x % 32 / 4];
    p.epilogue.store_tiles<T>(rows.x, 0, 0, 8 * kTiles * block, sums[m]);
    p.epilogue.store_tiles<T>(rows.y, 1, 0, 8 * kTiles * block, sums[m]);
  }
}

// Small layers need many blocks more than wide ones.
int tiles_of(const Context& context, const ConvShape& p) {
  const int columns = tile_columns(p.weight.outputs);
  const int64_t blocks =
      p.slots / (kWarps * kBundles * kBundle) * ceil_div(p.weight.outputs, columns);
  return columns == 128 && blocks < 5 * context.multiprocessors ? 8 : columns / 8;
}

template <typename T>
auto choose(const FragmentLayout<T>& layout) {
  const auto pads_less = [&](int chunks, int other) {
    return round_up(layout.chunks, chunks) <= round_up(layout.chunks, other);
  };
  if (layout.tiles == 16) return conv_staged_kernel<T, 16, 1, 2>;
  if (layout.tiles == 12)
    return pads_less(3, 2) ? conv_staged_kernel<T, 12, 1, 3> : conv_staged_kernel<T, 12, 1, 2>;
  if (layout.chunks <= 2) return conv_staged_kernel<T, 8, 2, 2>;
  return pads_less(4, 3) ? conv_staged_kernel<T, 8, 1, 4> : conv_staged_kernel<T, 8, 1, 3>;
}

int64_t packed_bytes(const Context& context, const ConvShape& p) {
  return fragment_bytes(p, tiles_of(context, p));
}

void run(const Context& context, const ConvProblem& p) {
  dispatch_tensor_core(p.dtype, [&](auto type) {
    const FragmentLayout<typename decltype(type)::type> layout(p.weight, tiles_of(context, p));
    pack_weight<float>(context, p, layout);
    const dim3 grid(p.table.bundles / (kWarps * kBundles) * layout.blocks);
    launch_after_packing(context, p, choose(layout), grid, kThreads, 0, FragmentProblem(p, layout));
  });
}

void pack_many(const Context& context, const std::vector<Packing>& all) {
  dispatch_tensor_core(all[0].dtype, [&](auto type) {
    using Layout = FragmentLayout<typename decltype(type)::type>;
    pack_weights(context, all,
                 [&](const Packing& p) { return Layout(p.weight, tiles_of(context, p)); });
  });
}

}  // namespace

ConvKernel staged_conv() { return {8, packed_bytes, run, pack_many}; }

}  // namespace ts3d
