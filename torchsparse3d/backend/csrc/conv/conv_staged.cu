// Convolution of wide layers on mma.sync. A warp owns two bundles and 96 or 128 output channels,
// and gathers its rows straight into registers, two steps ahead. A step is one tap by one chunk of
// input channels. Its piece of the weight crosses L2 once for the whole block, into a ring of
// stages in shared memory. Rows do not go that way, since filling shared memory takes as long as
// the arithmetic. The sums are in the order of conv_mma.cu, so the choice between them changes no
// bit.
#include "conv/fragments.cuh"
#include "core/staging.cuh"

namespace ts3d {
namespace {

constexpr int kBundles = 2, kRows = 2 * kBundles;  // of a warp, and of a lane
constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kAhead = 2, kStages = 4;

template <typename T, int kTiles>
__global__ void __launch_bounds__(kThreads) conv_staged_kernel(const FragmentProblem p) {
  constexpr int kPieces = 32 * kTiles, kChunk = FragmentLayout<T>::kChunk;
  __shared__ uint4 ring[kStages][kPieces];
  const int lane = threadIdx.x & 31, warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int64_t first_bundle = int64_t(blockIdx.x / p.blocks) * kWarps * kBundles;
  const int64_t slot = (first_bundle + warp * kBundles) * kBundle + lane / 4;
  const int block = blockIdx.x % p.blocks, own_channel = lane % 4 * (kChunk / 4);
  const T* x = static_cast<const T*>(p.x.data) + own_channel;
  const uint4* weights =
      p.packed + int64_t(block) * p.table.taps * p.chunks * kPieces + threadIdx.x;

  // The tap that is being fetched, and the next, whose row numbers load meanwhile.
  struct Tap {
    int number;
    uint32_t bundles;  // a bit for each of the block's that uses it: none after the last
    int32_t rows[kRows];
  };
  TapCursor cursor(p.table, first_bundle, kWarps * kBundles);
  const auto next_tap = [&] {
    Tap tap{cursor.next(p.table)};
    tap.bundles = cursor.bundles_using(tap.number);
    const int32_t* entries = p.table.neighbors + larger(tap.number, 0) * p.table.slots + slot;
#pragma unroll
    for (int r = 0; r < kRows; ++r) tap.rows[r] = __ldg(entries + 8 * r);
    return tap;
  };
  Tap tap = next_tap(), following = next_tap();
  int chunk = 0;

  struct Step {
    uint32_t bundles;
    uint4 rows[kRows];
  };
  const auto fetch = [&](Step& step, int stage) {
    step.bundles = tap.bundles;
    if (tap.bundles) {
      const bool inside = chunk * kChunk + own_channel < p.x.width;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const T* source = x + int64_t(tap.rows[r]) * p.x.stride + chunk * kChunk;
        step.rows[r] = {};
        if (inside && tap.rows[r] >= 0)
          step.rows[r] = __ldg(reinterpret_cast<const uint4*>(source));
      }
      const uint4* source = weights + (tap.number * p.chunks + chunk) * kPieces;
#pragma unroll
      for (int i = 0; i < kPieces; i += kThreads)
        copy_piece(shared_address(&ring[stage][i + threadIdx.x]), source + i, true);
      if (++chunk == p.chunks) chunk = 0, tap = following, following = next_tap();
    }
    commit_copies();
  };

  wait_for_previous_kernel();
  Step steps[kAhead] = {};
#pragma unroll
  for (int i = 0; i < kAhead; ++i) fetch(steps[i], i);

  float sums[kBundles][kTiles][4] = {};
  for (int first = 0; steps[0].bundles; first ^= kAhead) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      wait_for_copies<kAhead - 1>();
      __syncthreads();
      const bool takes_part = steps[i].bundles >> warp * kBundles & ((1 << kBundles) - 1);
      RowFragments<T> a[kBundles];
#pragma unroll
      for (int m = 0; m < kBundles; ++m) a[m] = {steps[i].rows[2 * m], steps[i].rows[2 * m + 1]};
      fetch(steps[i], (first ^ kAhead) + i);
      if (!takes_part) continue;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4 b = ring[first + i][32 * tile + lane];
#pragma unroll
        for (int m = 0; m < kBundles; ++m) a[m].multiply(b, sums[m][tile]);
      }
    }
  }

  int32_t rows[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) rows[r] = __ldg(p.table.rows + slot + 8 * r);
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    p.epilogue.store_tiles<T>(rows[r], r % 2, 0, 8 * kTiles * block, sums[r / 2]);
}

template <typename T, int kTiles>
void run_tiles(const Context& context, const ConvProblem& p) {
  const FragmentLayout<T> layout(p.weight, kTiles);
  pack_weight<float>(context, p, layout);
  const dim3 grid(p.table.bundles / (kWarps * kBundles) * layout.blocks);
  launch_early(context, conv_staged_kernel<T, kTiles>, grid, kThreads, 0,
               FragmentProblem(p, layout));
}

int64_t packed_bytes(const Context&, const ConvShape& p) {
  return fragment_bytes(p, tile_columns(p.weight.outputs) / 8);
}

void run(const Context& context, const ConvProblem& p) {
  if (tile_columns(p.weight.outputs) == 128) return run_tiles<float, 16>(context, p);
  dispatch_tensor_core(
      p.dtype, [&](auto type) { run_tiles<typename decltype(type)::type, 12>(context, p); });
}

}  // namespace

// The barriers pay only where they save much of conv_mma.cu's traffic, and on a full GPU.
bool suits_stages(const Context& context, const ConvShape& p) {
  const int columns = tile_columns(p.weight.outputs);
  const int64_t blocks =
      p.slots / (kWarps * kBundles * kBundle) * ceil_div(p.weight.outputs, columns);
  return architecture(context) >= 80 && blocks >= context.multiprocessors &&
         (columns == 96 || (columns == 128 && p.dtype == DType::Float32));
}

ConvKernel staged_conv() { return {8, packed_bytes, run}; }

}  // namespace ts3d
