// The weight gradient on mma.sync, with pairs as k. A block owns a tile of up to 64 x 64 channels
// and its warps take the slice's bundles in turn. Lane 4g + t loads the g-th eighth of the tile's
// channels from four rows, straight from global memory; byte permutes interleave two rows into
// each fragment register. The warps' sums meet in shared memory, in warp order.
#include "conv/weight_grad.cuh"
#include "core/mma.cuh"

namespace ts3d {
namespace {

constexpr int kWarps = 4;

// A lane's part of one bundle of one operand: kCount channels of pairs t, t + 4, t + 8 and t + 12.
template <typename T, int kCount>
struct Operand {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  Vector<uint32_t, kWords> rows[4];

  __device__ __forceinline__ void load(const T* channels, int stride, bool inside,
                                       int32_t pair_rows, int first_lane) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int32_t row = __shfl_sync(kFullWarp, pair_rows, first_lane + 4 * r + threadIdx.x % 4);
      rows[r] = {};
      if (inside && row >= 0) {
        rows[r] =
            *reinterpret_cast<const Vector<uint32_t, kWords>*>(channels + int64_t(row) * stride);
      }
    }
  }

  // Fragment register `k` of a channel. There are two for 16-bit types and four for TF32.
  __device__ __forceinline__ uint32_t fragment(int channel, int k) const {
    if constexpr (sizeof(T) == 4) {
      return as_operand<T>(rows[k].at[channel]);
    } else {
      return __byte_perm(rows[2 * k].at[channel / 2], rows[2 * k + 1].at[channel / 2],
                         channel % 2 ? 0x7632 : 0x5410);
    }
  }
};

template <typename T, int kLeft, int kRight>
__global__ void __launch_bounds__(32 * kWarps) weight_grad_mma_kernel(const WeightGradProblem p) {
  constexpr int kSteps = sizeof(T) == 4 ? 4 : 2;
  __shared__ float totals[8 * kLeft][8 * kRight + 1];
  const int warp = threadIdx.x / 32, eighth = threadIdx.x % 32 / 4;
  const int right_tiles = (p.rights + 8 * kRight - 1) / (8 * kRight);
  const int first_left = blockIdx.x / right_tiles * 8 * kLeft;
  const int first_right = blockIdx.x % right_tiles * 8 * kRight;
  const int slice = blockIdx.y, group = blockIdx.z;
  const int own_left = first_left + eighth * kLeft, own_right = first_right + eighth * kRight;
  const T* left = static_cast<const T*>(p.left.data) + group * p.left.width + own_left;
  const T* right = static_cast<const T*>(p.right.data) + group * p.right.width + own_right;

  p.for_each_run(slice, [&](const Run& run) {
    Operand<T, kLeft> next_a;
    Operand<T, kRight> next_b;
    const auto load = [&](int32_t rows) {
      rows = complete_pairs(rows);
      next_a.load(left, p.left.stride, own_left < p.left.width, rows, 0);
      next_b.load(right, p.right.stride, own_right < p.right.width, rows, kBundle);
    };

    float sums[kLeft / 2][kRight][4] = {};
    int position = warp;
    int32_t bundle = run.bundle(position + 2 * kWarps);
    int32_t rows = p.load_pair_rows(run.tap, run.bundle(position + kWarps));
    load(p.load_pair_rows(run.tap, run.bundle(position)));
    for (; position < run.count; position += kWarps) {
      uint32_t a[kLeft][kSteps], b[kRight][kSteps];
#pragma unroll
      for (int i = 0; i < kLeft * kSteps; ++i)
        a[i / kSteps][i % kSteps] = next_a.fragment(i / kSteps, i % kSteps);
#pragma unroll
      for (int i = 0; i < kRight * kSteps; ++i)
        b[i / kSteps][i % kSteps] = next_b.fragment(i / kSteps, i % kSteps);
      load(rows);
      rows = p.load_pair_rows(run.tap, bundle);
      bundle = run.bundle(position + 3 * kWarps);
#pragma unroll
      for (int i = 0; i < kLeft / 2 * kRight; ++i) {
        const int m = i / kRight, n = i % kRight;
#pragma unroll
        for (int k = 0; k < kSteps; k += 2) {
          mma<T>(sums[m][n], a[2 * m][k], a[2 * m + 1][k], a[2 * m][k + 1], a[2 * m + 1][k + 1],
                 b[n][k], b[n][k + 1]);
        }
      }
    }

    for (int turn = 0; turn < kWarps; ++turn) {
      __syncthreads();
      if (turn != warp) continue;
#pragma unroll
      for (int i = 0; i < kLeft / 2 * kRight * 4; ++i) {
        const int m = i / 4 / kRight, n = i / 4 % kRight, e = i % 4;
        float& total =
            totals[eighth * kLeft + 2 * m + e / 2][(threadIdx.x % 4 * 2 + e % 2) * kRight + n];
        total = turn ? total + sums[m][n][e] : sums[m][n][e];
      }
    }
    __syncthreads();
    float* partial = static_cast<float*>(p.partials) + (slice + run.tap) * p.elements() +
                     int64_t(group) * p.lefts * p.rights;
    for (int i = threadIdx.x; i < 64 * kLeft * kRight; i += 32 * kWarps) {
      const int row = i / (8 * kRight), column = i % (8 * kRight);
      if (first_left + row < p.lefts && first_right + column < p.rights) {
        partial[(first_left + row) * p.rights + first_right + column] = totals[row][column];
      }
    }
  });
}

using Kernel = void (*)(WeightGradProblem);

struct Choice {
  Kernel kernel;
  int tiles;
};

template <typename T, typename Body>
void with_lane_channels(int channels, Body&& body) {
  if (channels <= 16) return body(std::integral_constant<int, 2>{});
  if (channels <= 32) return body(std::integral_constant<int, 4>{});
  body(std::integral_constant<int, 16 / sizeof(T)>{});
}

Choice choose(const WeightGradProblem& p) {
  Choice choice;
  dispatch_tensor_core(p.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    with_lane_channels<T>(p.lefts, [&](auto left) {
      with_lane_channels<T>(p.rights, [&](auto right) {
        constexpr int kLeft = decltype(left)::value, kRight = decltype(right)::value;
        choice = {weight_grad_mma_kernel<T, kLeft, kRight>,
                  int(ceil_div(p.lefts, 8 * kLeft) * ceil_div(p.rights, 8 * kRight))};
      });
    });
  });
  return choice;
}

int slices(const Context& context, const WeightGradProblem& p) {
  const Choice choice = choose(p);
  const int blocks =
      resident_blocks(context, reinterpret_cast<const void*>(choice.kernel), 32 * kWarps, 0);
  return smaller(blocks, 6 * context.multiprocessors) / (choice.tiles * p.groups);
}

void run(const Context& context, const WeightGradProblem& p) {
  const Choice choice = choose(p);
  launch(context, choice.kernel, dim3(choice.tiles, p.slices, p.groups), 32 * kWarps, 0, p);
}

}  // namespace

WeightGradKernel mma_weight_grad() { return {slices, run}; }

}  // namespace ts3d
