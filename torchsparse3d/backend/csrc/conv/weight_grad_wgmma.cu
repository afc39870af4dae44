// The weight gradient on wgmma, with pairs as k. A block owns up to 256 left by 128 right channels,
// 64 left ones to a consumer warpgroup. A stage holds four bundles of both operands. Each has
// its own producer warp, which fetches the bundle numbers two turns ahead, and the row numbers one.
#include "conv/weight_grad.cuh"
#include "core/wgmma.cuh"

namespace ts3d {
namespace {

constexpr int kMaxConsumers = 4, kMaxWarpgroups = 5;
constexpr int kRingBytes = 223 * 1024;
constexpr int kStageBundles = 4;
constexpr int kPanelBytes = kStageBundles * kBundle * kPanelRowBytes;

TS3D_HD int producer_warpgroups(int stages) { return (stages + 3) / 4; }

struct Tiling {
  int columns, column_blocks, consumers, row_blocks, stages;

  explicit Tiling(const WeightGradProblem& p)
      : columns(tile_columns(p.rights)),
        column_blocks(int(ceil_div(p.rights, columns))),
        row_blocks(int(ceil_div(p.lefts, 64 * kMaxConsumers))) {
    consumers = int(ceil_div(p.lefts, 64 * row_blocks));
    const int producers = smaller(kMaxStages, 4 * (kMaxWarpgroups - consumers));
    stages = smaller(producers, kRingBytes / stage_bytes());
  }

  __host__ __device__ int stage_bytes() const {
    return (columns / kPanelChannels + 2 * consumers) * kPanelBytes;
  }
};

template <int kRightPanels>
__device__ __forceinline__ void produce(const WeightGradProblem& p, const Tiling& tiling,
                                        const Pipeline& pipeline, int stage, int first_left,
                                        int first_right) {
  const int lane = threadIdx.x % 32, own_pair = lane / 4, piece = lane % 4;
  const int own_left = first_left + 8 * piece, own_right = first_right + 8 * piece;
  const char* left = static_cast<const char*>(p.left.data) + 2 * own_left;
  const char* right = static_cast<const char*>(p.right.data) + 2 * own_right;
  const int left_bytes = 2 * p.left.stride, right_bytes = 2 * p.right.stride;
  // Pieces past the last channel stay as they are: they feed only sums that are not stored.
  const int left_panels = smaller(2 * tiling.consumers,
                                  (p.left.width - own_left + kPanelChannels - 1) / kPanelChannels);
  const int right_panels = (p.right.width - own_right + kPanelChannels - 1) / kPanelChannels;
  const uint32_t target =
      pipeline.memory(stage, tiling.stage_bytes()) + panel_offset(own_pair, piece);
  int turn = stage, parity = 1;  // `turn` counts stages, from the start of the run

  p.for_each_run(blockIdx.y, [&](const Run& run) {
    const auto bundle_of = [&](int turn) { return run.bundle(turn * kStageBundles + piece); };
    int32_t rows[kStageBundles];
    const auto load_rows = [&](int32_t bundles) {
#pragma unroll
      for (int b = 0; b < kStageBundles; ++b)
        rows[b] = p.load_pair_rows(run.tap, __shfl_sync(kFullWarp, bundles, b));
    };
    const int count = (run.count + kStageBundles - 1) / kStageBundles;
    int32_t next_bundles = bundle_of(turn + tiling.stages);
    load_rows(bundle_of(turn));
    for (; turn < count; turn += tiling.stages, parity ^= 1) {
      int32_t left_rows[2 * kStageBundles], right_rows[2 * kStageBundles];
#pragma unroll
      for (int i = 0; i < 2 * kStageBundles; ++i) {
        left_rows[i] = __shfl_sync(kFullWarp, rows[i / 2], i % 2 * 8 + own_pair);
        right_rows[i] = __shfl_sync(kFullWarp, rows[i / 2], kBundle + i % 2 * 8 + own_pair);
      }
      load_rows(next_bundles);
      next_bundles = bundle_of(turn + 2 * tiling.stages);
      pipeline.empty(stage).wait(parity);
#pragma unroll
      for (int i = 0; i < 2 * kStageBundles; ++i) {
        const bool present = (left_rows[i] | right_rows[i]) >= 0;
        const uint32_t own_target = target + i * 8 * kPanelRowBytes;
        const char* source = right + int64_t(right_rows[i]) * right_bytes;
#pragma unroll
        for (int panel = 0; panel < kRightPanels; ++panel) {
          if (panel < right_panels)
            copy_piece(own_target + panel * kPanelBytes, source + panel * kPanelRowBytes, present);
        }
        source = left + int64_t(left_rows[i]) * left_bytes;
#pragma unroll
        for (int panel = 0; panel < 2 * kMaxConsumers; ++panel) {
          if (panel < left_panels)
            copy_piece(own_target + (kRightPanels + panel) * kPanelBytes,
                       source + panel * kPanelRowBytes, present);
        }
      }
      pipeline.publish(stage);
    }
    turn -= count;
  });
}

template <typename T, int kTiles>
__device__ __forceinline__ void consume(const WeightGradProblem& p, const Tiling& tiling,
                                        const Pipeline& pipeline, int consumer, int first_left,
                                        int first_right) {
  RingPosition ring;
  p.for_each_run(blockIdx.y, [&](const Run& run) {
    float sums[kTiles][4] = {};
    const int stages = __shfl_sync(kFullWarp, (run.count + kStageBundles - 1) / kStageBundles, 0);
    for (int i = 0; i < stages; ++i, ring.advance(tiling.stages)) {
      pipeline.full(ring.stage).wait(ring.parity);
      const uint64_t b =
          panel_descriptor(pipeline.memory(ring.stage, tiling.stage_bytes()), kPanelBytes);
      const uint64_t a = b + ((kTiles / 4 + 2 * consumer) * kPanelBytes >> 4);
      begin_wgmma(sums);
#pragma unroll
      for (int k = 0; k < kStageBundles; ++k) {
        const int offset = k * kBundle * kPanelRowBytes >> 4;
        wgmma<T>(sums, a + offset, b + offset);
      }
      finish_wgmma(sums);
      pipeline.release(ring.stage);
    }

    float* partial = static_cast<float*>(p.partials) + (blockIdx.y + run.tap) * p.elements();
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
__global__ void __launch_bounds__(kMaxWarpgroups* kWarpgroup, 1)
    weight_grad_wgmma_kernel(const __grid_constant__ WeightGradProblem p, const Tiling tiling) {
  const Pipeline pipeline(tiling.stages, 4 * tiling.consumers);
  const int first_left = blockIdx.x / tiling.column_blocks * 64 * tiling.consumers;
  const int first_right = blockIdx.x % tiling.column_blocks * 8 * kTiles;
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int consumer = warp / 4 - producer_warpgroups(tiling.stages);
  if (consumer >= 0) {
    consume<T, kTiles>(p, tiling, pipeline, consumer, first_left, first_right);
  } else if (warp < tiling.stages) {
    produce<kTiles / 4>(p, tiling, pipeline, warp, first_left, first_right);
  }
}

// Calls `body(Type<T>, integral_constant<int, tiles>)`.
template <typename Body>
void dispatch_wgmma(DType dtype, int columns, Body&& body) {
  const auto with_type = [&](auto type) {
    if (columns == 64) body(type, std::integral_constant<int, 8>{});
    if (columns == 96) body(type, std::integral_constant<int, 12>{});
    if (columns == 128) body(type, std::integral_constant<int, 16>{});
  };
  dtype == DType::Float16 ? with_type(Type<__half>{}) : with_type(Type<__nv_bfloat16>{});
}

int slices(const Context& context, const WeightGradProblem& p) {
  const Tiling tiling(p);
  return context.multiprocessors / (tiling.row_blocks * tiling.column_blocks);
}

void run(const Context& context, const WeightGradProblem& p) {
  TS3D_REQUIRE(p.rights % 2 == 0);
  const Tiling tiling(p);
  dispatch_wgmma(p.dtype, tiling.columns, [&](auto type, auto tile_count) {
    using T = typename decltype(type)::type;
    launch(context, weight_grad_wgmma_kernel<T, decltype(tile_count)::value>,
           dim3(tiling.row_blocks * tiling.column_blocks, p.slices),
           (producer_warpgroups(tiling.stages) + tiling.consumers) * kWarpgroup,
           tiling.stages * tiling.stage_bytes() + Pipeline::kOverhead, p, tiling);
  });
}

}  // namespace

WeightGradKernel hopper_weight_grad() { return {slices, run}; }

}  // namespace ts3d
