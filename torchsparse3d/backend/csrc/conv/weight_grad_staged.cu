// The weight gradient of wide layers on mma.sync, with pairs as k. A block owns a square of 64 to
// 128 channels, a quarter to each warp, and gathers both operands into a ring of stages in shared
// memory. So a row crosses L2 half as often as in weight_grad_mma.cu, or less.
#include "conv/weight_grad.cuh"
#include "core/staging.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 128;
constexpr int kStages = 2,
              kSteps = 4;  // of k in a stage: fewer barriers gain more than a deeper ring

// A stage is [operand, pair, channel]. A warp reads it in units of 16 channels by one step of k.
template <typename T, int kSide>
struct Stage {
  static constexpr bool kIsTf32 = sizeof(T) == 4;
  static constexpr int kBundles = kIsTf32 ? kSteps / 2 : kSteps, kPairs = kBundles * kBundle;
  static constexpr int kRowBytes = kSide * sizeof(T);
  static constexpr int kPitch = kRowBytes + 8 * sizeof(T);  // spreads a unit over all the banks
  static constexpr int kOperandBytes = kPairs * kPitch, kBytes = 2 * kOperandBytes;
  static constexpr int kStepBytes = kOperandBytes / kSteps, kUnitBytes = 16 * sizeof(T);

  // Where a lane starts to read a unit.
  static __device__ int lane_offset(int lane) {
    if (kIsTf32) return lane % 4 * kPitch + lane / 4 * 8;
    return (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
  }

  // An A fragment, or the B fragments of two tiles: registers 0 and 2, and 1 and 3.
  static __device__ __forceinline__ void load_unit(uint32_t (&unit)[4], const char* start) {
    if constexpr (kIsTf32) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 two = *reinterpret_cast<const uint2*>(start + 4 * i * kPitch);
        unit[2 * i] = as_operand<T>(two.x), unit[2 * i + 1] = as_operand<T>(two.y);
      }
    } else {
      load_matrices<true>(unit, shared_address(start));
    }
  }

  // The channel, within its unit, of row or column `i` of the first or second half.
  static __device__ int channel(int half, int i) { return kIsTf32 ? 2 * i + half : 8 * half + i; }
};

template <typename T, int kSide>
__global__ void __launch_bounds__(kThreads)
    weight_grad_staged_kernel(const __grid_constant__ WeightGradProblem p) {
  using Layout = Stage<T, kSide>;
  constexpr int kBundles = Layout::kBundles, kUnits = kSide / 32, kPerPiece = 16 / sizeof(T);
  extern __shared__ __align__(16) char stages[];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int right_tiles = (p.rights + kSide - 1) / kSide;
  const int first_left = blockIdx.x / right_tiles * kSide;
  const int first_right = blockIdx.x % right_tiles * kSide;
  // Eight threads copy each pair of a bundle.
  const int pair = threadIdx.x / 8, own_channel = threadIdx.x % 8 * kPerPiece;

  // Pieces past the last channel stay as they are: they feed only sums that are not stored.
  const auto copy_row = [&](uint32_t target, const Features& all, int first, int32_t row,
                            bool used) {
    const int channel = first + own_channel;
    const T* source = static_cast<const T*>(all.data) + int64_t(row) * all.stride + channel;
#pragma unroll
    for (int i = 0; i < kSide; i += 8 * kPerPiece) {
      if (own_channel + i < kSide && channel + i < all.width)
        copy_piece(target + i * sizeof(T), source + i, used);
    }
  };

  p.for_each_run(blockIdx.y, [&](const Run& run) {
    const int32_t* neighbors = p.table.neighbors + run.tap * p.table.slots;
    const int32_t* lefts = (p.left_is_input ? neighbors : p.table.rows) + pair;
    const int32_t* rights = (p.left_is_input ? p.table.rows : neighbors) + pair;
    // Bundle numbers load two stages ahead of the copies, and row numbers one.
    int32_t bundles[kBundles], left_rows[kBundles], right_rows[kBundles];
    int position = 0;
    const auto look_ahead = [&] {
#pragma unroll
      for (int b = 0; b < kBundles; ++b) {
        left_rows[b] = bundles[b] < 0 ? -1 : __ldg(lefts + int64_t(bundles[b]) * kBundle);
        right_rows[b] = bundles[b] < 0 ? -1 : __ldg(rights + int64_t(bundles[b]) * kBundle);
        bundles[b] = run.bundle(position++);
      }
    };
    const auto fill = [&](int stage) {
#pragma unroll
      for (int b = 0; b < kBundles; ++b) {
        const uint32_t target = shared_address(stages) + stage * Layout::kBytes +
                                (b * kBundle + pair) * Layout::kPitch + own_channel * sizeof(T);
        const bool used = (left_rows[b] | right_rows[b]) >= 0;  // so that no inf meets a zero
        copy_row(target, p.left, first_left, left_rows[b], used);
        copy_row(target + Layout::kOperandBytes, p.right, first_right, right_rows[b], used);
      }
      commit_copies();
      look_ahead();
    };
#pragma unroll
    for (int b = 0; b < kBundles; ++b) bundles[b] = run.bundle(position++);
    look_ahead();
#pragma unroll 1
    for (int stage = 0; stage + 1 < kStages; ++stage) fill(stage);

    float sums[kUnits][2 * kUnits][4] = {};
    for (int done = 0, stage = 0, spare = kStages - 1; done < run.count; done += kBundles) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      const char* start = stages + stage * Layout::kBytes + Layout::lane_offset(lane);
      const char* left = start + warp / 2 * kUnits * Layout::kUnitBytes;
      const char* right = start + Layout::kOperandBytes + warp % 2 * kUnits * Layout::kUnitBytes;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t a[kUnits][4], b[kUnits][4];
#pragma unroll
        for (int i = 0; i < kUnits; ++i) {
          Layout::load_unit(a[i], left + step * Layout::kStepBytes + i * Layout::kUnitBytes);
          Layout::load_unit(b[i], right + step * Layout::kStepBytes + i * Layout::kUnitBytes);
        }
        if (step == 0) fill(spare);
#pragma unroll
        for (int i = 0; i < 2 * kUnits * kUnits; ++i) {
          const int m = i / (2 * kUnits), n = i % (2 * kUnits);
          mma<T>(sums[m][n], a[m][0], a[m][1], a[m][2], a[m][3], b[n / 2][n % 2],
                 b[n / 2][2 + n % 2]);
        }
      }
      spare = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    wait_for_copies<0>();
    __syncthreads();

    float* partial = static_cast<float*>(p.partials) + (blockIdx.y + run.tap) * p.elements();
#pragma unroll
    for (int i = 0; i < 8 * kUnits * kUnits; ++i) {
      const int m = i / (8 * kUnits), n = i / 4 % (2 * kUnits), e = i % 4;
      const int row = first_left + 16 * (warp / 2 * kUnits + m) + Layout::channel(e / 2, lane / 4);
      const int column = first_right + 16 * (warp % 2 * kUnits + n / 2) +
                         Layout::channel(n % 2, lane % 4 * 2 + e % 2);
      if (row < p.lefts && column < p.rights) partial[row * p.rights + column] = sums[m][n][e];
    }
  });
}

struct Choice {
  void (*kernel)(WeightGradProblem);
  int tiles, shared_bytes;
};

// The square that moves the fewest bytes and wastes the least arithmetic.
Choice choose(const WeightGradProblem& p) {
  Choice best{};
  int64_t least = INT64_MAX;
  dispatch_tensor_core(p.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto consider = [&](auto side) {
      constexpr int kSide = decltype(side)::value;
      const int64_t tiles = ceil_div(p.lefts, kSide) * ceil_div(p.rights, kSide);
      const int64_t cost = tiles * kSide * (kSide + 64);
      if (cost >= least) return;
      least = cost;
      best = {weight_grad_staged_kernel<T, kSide>, int(tiles), kStages * Stage<T, kSide>::kBytes};
    };
    consider(std::integral_constant<int, 128>{});
    consider(std::integral_constant<int, 96>{});
    consider(std::integral_constant<int, 64>{});
  });
  return best;
}

int slices(const Context& context, const WeightGradProblem& p) {
  const Choice choice = choose(p);
  const auto kernel = reinterpret_cast<const void*>(choice.kernel);
  return resident_blocks(context, kernel, kThreads, choice.shared_bytes) / choice.tiles;
}

void run(const Context& context, const WeightGradProblem& p) {
  const Choice choice = choose(p);
  launch(context, choice.kernel, dim3(choice.tiles, p.slices), kThreads, choice.shared_bytes, p);
}

}  // namespace

WeightGradKernel staged_weight_grad() { return {slices, run}; }

}  // namespace ts3d
