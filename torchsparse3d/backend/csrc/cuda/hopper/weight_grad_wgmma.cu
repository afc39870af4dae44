// The weight gradient on wgmma, with pairs as k. A block owns up to 256 left by 128 right channels,
// 64 left ones to a consumer warpgroup. A stage holds four bundles of both operands, each gathered
// by one producer warp, which fetches its row numbers a batch of stages ahead.
#include "cuda/hopper/wgmma.cuh"
#include "cuda/weight_grad.cuh"

namespace ts3d {
namespace {

constexpr int kMaxConsumers = 4;
constexpr int kStageBundles = 4;
constexpr int kPanelBytes = kStageBundles * kBundle * kPanelRowBytes;
constexpr int kBatch = 4;

struct Tiling {
  int columns, column_blocks, consumers, row_blocks, blocks_per_multiprocessor, stages;

  explicit Tiling(const WeightGradProblem& p)
      : columns(wgmma_columns(p.rights)),
        column_blocks(int(ceil_div(p.rights, columns))),
        row_blocks(int(ceil_div(p.lefts, 64 * (tuning(6) ? tuning(6) : kMaxConsumers)))) {
    consumers = int(ceil_div(p.lefts, 64 * row_blocks));
    blocks_per_multiprocessor = tuning(5) ? tuning(5) : consumers == 1 ? 2 : 1;
    const int room = kMaxSharedBytes / blocks_per_multiprocessor - 3 * 1024;
    stages = smaller(kMaxStages, room / stage_bytes());
  }

  __host__ __device__ int stage_bytes() const {
    return (columns / kPanelChannels + 2 * consumers) * kPanelBytes;
  }
};

template <int kRightPanels>
__device__ __forceinline__ void produce(const WeightGradProblem& p, const Tiling& tiling,
                                        Pipeline& pipeline, int first_left, int first_right) {
  const int warp = threadIdx.x / 32, own_pair = threadIdx.x % 32 / 4, piece = threadIdx.x % 4;
  const int own_left = first_left + 8 * piece, own_right = first_right + 8 * piece;
  const uint16_t* left = static_cast<const uint16_t*>(p.left.data) + own_left;
  const uint16_t* right = static_cast<const uint16_t*>(p.right.data) + own_right;
  // Panels past the last left channel stay as they are: they feed only sums that are not stored.
  const int left_panels = smaller(
      2 * tiling.consumers, (p.left.width - first_left + kPanelChannels - 1) / kPanelChannels);
  RingPosition ring;

  const auto fill_stage = [&](int32_t rows) {
    rows = complete_pairs(rows);
    pipeline.empty[ring.stage].wait(ring.parity ^ 1);
    const uint32_t base = stage_memory() + ring.stage * tiling.stage_bytes();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int pair = own_pair + 8 * half;
      const int32_t left_row = __shfl_sync(kFullWarp, rows, pair);
      const int32_t right_row = __shfl_sync(kFullWarp, rows, kBundle + pair);
      const uint32_t target = base + panel_offset(warp * kBundle + pair, piece);
      const uint16_t* source = right + larger(right_row, 0) * p.right.stride;
#pragma unroll
      for (int panel = 0; panel < kRightPanels; ++panel) {
        copy_piece(target + panel * kPanelBytes, source + panel * kPanelChannels,
                   right_row >= 0 && own_right + panel * kPanelChannels < p.right.width);
      }
      source = left + larger(left_row, 0) * p.left.stride;
#pragma unroll
      for (int panel = 0; panel < 2 * kMaxConsumers; ++panel) {
        if (panel >= left_panels) break;
        copy_piece(target + (kRightPanels + panel) * kPanelBytes, source + panel * kPanelChannels,
                   left_row >= 0 && own_left + panel * kPanelChannels < p.left.width);
      }
    }
    pipeline.full[ring.stage].arrive_after_copies();
    ring.advance(tiling.stages);
  };

  p.for_each_run(blockIdx.y, [&](int tap, int begin, int end) {
    int32_t bundles[kBatch], incoming[kBatch];
    int fetched = begin + warp;
    const auto look_ahead = [&] {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, fetched += kStageBundles) {
        incoming[i] = p.load_pair_rows(tap, bundles[i]);
        bundles[i] = fetched < end ? __ldg(p.table.tap_bundles + fetched) : -1;
      }
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bundles[i] = -1;
    look_ahead();
    look_ahead();
    for (int position = begin; position < end; position += kBatch * kStageBundles) {
      int32_t rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i] = incoming[i];
      look_ahead();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (position + i * kStageBundles < end) fill_stage(rows[i]);
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <typename T, int kTiles>
__device__ __forceinline__ void consume(const WeightGradProblem& p, const Tiling& tiling,
                                        Pipeline& pipeline, int consumer, int first_left,
                                        int first_right) {
  RingPosition ring;
  p.for_each_run(blockIdx.y, [&](int tap, int begin, int end) {
    float sums[kTiles][4] = {};
    const int stages = __shfl_sync(kFullWarp, (end - begin + kStageBundles - 1) / kStageBundles, 0);
    for (int i = 0; i < stages; ++i, ring.advance(tiling.stages)) {
      pipeline.full[ring.stage].wait(ring.parity);
      const uint64_t b =
          panel_descriptor(stage_memory() + ring.stage * tiling.stage_bytes(), kPanelBytes);
      const uint64_t a = b + ((kTiles / 4 + 2 * consumer) * kPanelBytes >> 4);
      begin_wgmma(sums);
#pragma unroll
      for (int k = 0; k < kStageBundles; ++k) {
        const int offset = k * kBundle * kPanelRowBytes >> 4;
        wgmma<T, true>(sums, a + offset, b + offset);
      }
      finish_wgmma(sums);
      pipeline.release(ring.stage);
    }

    float* partial = static_cast<float*>(p.partials) + (blockIdx.y + tap) * p.elements();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row =
          first_left + 64 * consumer + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const int column = first_right + 8 * tile + threadIdx.x % 4 * 2;
        if (row >= p.lefts || column >= p.rights) continue;
        *reinterpret_cast<float2*>(partial + row * p.rights + column) = {sums[tile][2 * half],
                                                                         sums[tile][2 * half + 1]};
      }
    }
  });
}

template <typename T, int kTiles>
__global__ void __launch_bounds__((1 + kMaxConsumers) * kWarpgroup, 1)
    weight_grad_wgmma_kernel(const __grid_constant__ WeightGradProblem p, const Tiling tiling) {
  __shared__ Pipeline pipeline;
  pipeline.init(tiling.stages, kWarpgroup);
  const int first_left = blockIdx.x / tiling.column_blocks * 64 * tiling.consumers;
  const int first_right = blockIdx.x % tiling.column_blocks * 8 * kTiles;
  const int warpgroup = __shfl_sync(kFullWarp, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    produce<kTiles / 4>(p, tiling, pipeline, first_left, first_right);
  } else {
    consume<T, kTiles>(p, tiling, pipeline, warpgroup - 1, first_left, first_right);
  }
}

int slices(const Context& context, const WeightGradProblem& p) {
  const Tiling tiling(p);
  return tiling.blocks_per_multiprocessor * context.multiprocessors /
         (tiling.row_blocks * tiling.column_blocks);
}

void run(const Context& context, const WeightGradProblem& p) {
  TS3D_REQUIRE(p.rights % 2 == 0);
  const Tiling tiling(p);
  dispatch_wgmma(p.dtype, tiling.columns, [&](auto type, auto tile_count) {
    using T = typename decltype(type)::type;
    launch(context, weight_grad_wgmma_kernel<T, decltype(tile_count)::value>,
           dim3(tiling.row_blocks * tiling.column_blocks, p.slices),
           (1 + tiling.consumers) * kWarpgroup, tiling.stages * tiling.stage_bytes() + 1024, p,
           tiling);
  });
}

}  // namespace

WeightGradKernel hopper_weight_grad() { return {slices, run}; }

}  // namespace ts3d
