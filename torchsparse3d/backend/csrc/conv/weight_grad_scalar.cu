// The weight gradient without tensor cores. A thread owns a tile of one group's channel pairs, 4 x
// 4 or (for narrow groups) a single one, and walks its slice's pairs of rows in order.
#include "conv/weight_grad.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 64;

int tile_side(const WeightGradProblem& p) { return smaller(p.lefts, p.rights) >= 8 ? 4 : 1; }

int64_t blocks_per_slice(const WeightGradProblem& p) {
  const int side = tile_side(p);
  return ceil_div(p.groups * ceil_div(p.lefts, side) * ceil_div(p.rights, side), kThreads);
}

template <typename T, int kSide>
__global__ void __launch_bounds__(kThreads) weight_grad_scalar_kernel(const WeightGradProblem p) {
  using Sum = Accumulator<T>;
  const int rows = (p.lefts + kSide - 1) / kSide, columns = (p.rights + kSide - 1) / kSide;
  const int task = blockIdx.x * kThreads + threadIdx.x, group = task / (rows * columns);
  const int first_left = task / columns % rows * kSide, first_right = task % columns * kSide;
  // Idle threads stay, with no channels, because the warp shares its row numbers.
  const int lefts = group < p.groups ? p.lefts - first_left : 0;
  const int rights = group < p.groups ? p.rights - first_right : 0;
  const T* left = static_cast<const T*>(p.left.data) + group * p.left.width + first_left;
  const T* right = static_cast<const T*>(p.right.data) + group * p.right.width + first_right;

  p.for_each_run(blockIdx.y, [&](const Run& run) {
    Sum sums[kSide][kSide] = {};
    for (int position = 0; position < run.count; ++position) {
      const int32_t pairs = complete_pairs(p.load_pair_rows(run.tap, run.bundle(position)));
#pragma unroll(kBundle / kSide)
      for (int pair = 0; pair < kBundle; ++pair) {
        const int32_t left_row = __shfl_sync(kFullWarp, pairs, pair);
        const int32_t right_row = __shfl_sync(kFullWarp, pairs, kBundle + pair);
        Sum a[kSide], b[kSide];
#pragma unroll
        for (int i = 0; i < kSide; ++i) {
          a[i] = left_row >= 0 && i < lefts ? Sum(left[int64_t(left_row) * p.left.stride + i]) : 0;
          b[i] =
              left_row >= 0 && i < rights ? Sum(right[int64_t(right_row) * p.right.stride + i]) : 0;
        }
#pragma unroll
        for (int i = 0; i < kSide * kSide; ++i) {
          sums[i / kSide][i % kSide] = fma(a[i / kSide], b[i % kSide], sums[i / kSide][i % kSide]);
        }
      }
    }
    Sum* partial = static_cast<Sum*>(p.partials) + (blockIdx.y + run.tap) * p.elements() +
                   (int64_t(group) * p.lefts + first_left) * p.rights + first_right;
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) {
      if (i / kSide < lefts && i % kSide < rights) {
        partial[i / kSide * p.rights + i % kSide] = sums[i / kSide][i % kSide];
      }
    }
  });
}

int slices(const Context& context, const WeightGradProblem& p) {
  return int(16 * context.multiprocessors / blocks_per_slice(p));
}

void run(const Context& context, const WeightGradProblem& p) {
  dispatch_floating(p.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch(context,
           tile_side(p) == 4 ? weight_grad_scalar_kernel<T, 4> : weight_grad_scalar_kernel<T, 1>,
           dim3(blocks_per_slice(p), p.slices), kThreads, 0, p);
  });
}

}  // namespace

WeightGradKernel scalar_weight_grad() { return {slices, run}; }

}  // namespace ts3d
