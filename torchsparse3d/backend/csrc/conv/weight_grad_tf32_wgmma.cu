// The weight gradient in TF32 on wgmma, with pairs as k. Only 16-bit operands can be read
// transposed, and TF32 must be rounded, so the rows pass through registers: a lane loads four
// channels of four pairs, and stores them as four pairs of each channel. A block owns a square of
// channels, 64 left ones to a warpgroup. It fills one stage while the other is multiplied.
#include "conv/weight_grad.cuh"
#include "core/wgmma.cuh"

namespace ts3d {
namespace {

constexpr int kStageBundles = 2;

// A stage is [bundle, operand] panels. A panel's row is a channel, and holds the bundle's pairs.
template <int kSide>
struct Stage {
  static constexpr int kPanelBytes = kSide * kPanelRowBytes;
  static constexpr int kBytes = 2 * kStageBundles * kPanelBytes;
};

// Row 8j + q of each 32 in a panel is channel 4q + j.
__device__ int panel_channel(int row) { return row / 32 * 32 + row % 8 * 4 + row % 32 / 8; }

template <int kSide>
__global__ void __launch_bounds__(2 * kSide, 256 / kSide)
    weight_grad_tf32_kernel(const __grid_constant__ WeightGradProblem p) {
  using Layout = Stage<kSide>;
  extern __shared__ uint8_t dynamic_shared[];
  const uint32_t stages = (shared_address(dynamic_shared) + 1023) & ~1023u;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int right_tiles = (p.rights + kSide - 1) / kSide;
  const int firsts[2] = {int(blockIdx.x / right_tiles * kSide),
                         int(blockIdx.x % right_tiles * kSide)};
  // A warp moves 32 channels of both operands of one bundle.
  const int own_bundle = warp / (kSide / 32), own_row = warp % (kSide / 32) * 32 + lane % 8;
  const uint32_t target =
      stages + 2 * own_bundle * Layout::kPanelBytes + panel_offset(own_row, lane / 8);

  p.for_each_run(blockIdx.y, [&](const Run& run) {
    // Bundle numbers load two stages ahead of the rows, and row numbers one.
    int32_t bundle = run.bundle(own_bundle + kStageBundles);
    int32_t rows = p.load_pair_rows(run.tap, run.bundle(own_bundle));
    uint4 incoming[2][4];
    const auto fetch = [&](int position) {
      const int32_t complete = complete_pairs(rows), following = bundle;
      bundle = run.bundle(position + own_bundle + 2 * kStageBundles);
      rows = p.load_pair_rows(run.tap, following);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const Features& all = i < 4 ? p.left : p.right;
        const int channel = firsts[i / 4] + panel_channel(own_row);
        const int32_t row =
            __shfl_sync(kFullWarp, complete, i / 4 * kBundle + lane / 8 * 4 + i % 4);
        const float* source = static_cast<const float*>(all.data) + channel;
        incoming[i / 4][i % 4] = load_piece<Reads::Constant>(source + int64_t(row) * all.stride,
                                                             row >= 0 && channel < all.width);
      }
    };
    fetch(0);

    float sums[kSide / 8][4] = {};
    const int count = __shfl_sync(kFullWarp, run.count, 0);
    for (int position = 0, stage = 0; position < count; stage ^= Layout::kBytes) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto word = [&](int pair) {
          return as_operand<float>(reinterpret_cast<uint32_t*>(&incoming[i / 4][pair])[i % 4]);
        };
        asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(
                         target + stage + i / 4 * Layout::kPanelBytes + i % 4 * 8 * kPanelRowBytes),
                     "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3))
                     : "memory");
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncthreads();
      // Only here, since the fence waits for every load that is in flight.
      if ((position += kStageBundles) < count) fetch(position);
      const uint64_t a = panel_descriptor(stages + stage + warp / 4 * 64 * kPanelRowBytes, 16);
      const uint64_t b = panel_descriptor(stages + stage + Layout::kPanelBytes, 16);
      begin_wgmma(sums);
#pragma unroll
      for (int k = 0; k < 2 * kStageBundles; ++k) {
        const int offset = (k / 2 * 2 * Layout::kPanelBytes + k % 2 * 32) >> 4;
        wgmma<float>(sums, a + offset, b + offset);
      }
      finish_wgmma(sums);
    }
    __syncthreads();

    float* partial = static_cast<float*>(p.partials) + (blockIdx.y + run.tap) * p.elements();
#pragma unroll
    for (int i = 0; i < kSide / 8; ++i) {
      const int first = i / 4 * 4, e = i % 4;
      const int row = firsts[0] + panel_channel(16 * warp + lane / 4 + e / 2 * 8);
      const int column = firsts[1] + panel_channel(8 * first + lane % 4 * 2 + e % 2);
      if (row >= p.lefts || column >= p.rights) continue;
      *reinterpret_cast<float4*>(partial + row * p.rights + column) = {
          sums[first][e], sums[first + 1][e], sums[first + 2][e], sums[first + 3][e]};
    }
  });
}

struct Choice {
  void (*kernel)(WeightGradProblem);
  int tiles, threads, shared_bytes;
};

template <int kSide>
Choice square(const WeightGradProblem& p) {
  return {weight_grad_tf32_kernel<kSide>, int(ceil_div(p.lefts, kSide) * ceil_div(p.rights, kSide)),
          2 * kSide, 2 * Stage<kSide>::kBytes + 1024};
}

Choice choose(const WeightGradProblem& p) {
  const Choice small = square<64>(p), large = square<128>(p);
  return small.tiles < 3 * large.tiles ? small : large;
}

int slices(const Context& context, const WeightGradProblem& p) {
  const Choice choice = choose(p);
  const auto kernel = reinterpret_cast<const void*>(choice.kernel);
  return resident_blocks(context, kernel, choice.threads, choice.shared_bytes) / choice.tiles;
}

void run(const Context& context, const WeightGradProblem& p) {
  TS3D_REQUIRE(p.rights % 4 == 0);
  const Choice choice = choose(p);
  launch(context, choice.kernel, dim3(choice.tiles, p.slices), choice.threads, choice.shared_bytes,
         p);
}

}  // namespace

WeightGradKernel hopper_tf32_weight_grad() { return {slices, run}; }

}  // namespace ts3d
