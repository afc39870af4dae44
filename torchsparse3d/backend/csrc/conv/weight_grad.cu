// The weight-gradient entry point: checks, the choice of kernel, and the sum of the partials.
#include "conv/kernels.h"
#include "conv/weight_grad.cuh"

namespace ts3d {
namespace {

// A block sums 32 * kWidth elements of up to 32 taps, a tap a warp, and turns them so that taps
// are fastest.
template <typename Sum, int kWidth>
__global__ void __launch_bounds__(1024, blocks_that_fit(1024, 2))
    sum_partials_kernel(WeightGradProblem p, Weight out) {
  __shared__ Sum tile[32][32 * kWidth + 1];
  const int first_tap = blockIdx.y * 32, taps = smaller(32, p.table.taps - first_tap);
  const int warp = threadIdx.x / 32, own = threadIdx.x % 32 * kWidth, tap = first_tap + warp;
  const int64_t first = int64_t(blockIdx.x) * 32 * kWidth, elements = p.elements();
  if (warp < taps && first + own < elements) {
    const int begin = p.table.tap_starts[tap], end = p.table.tap_starts[tap + 1];
    const int length = p.slice_length(), last = end > begin ? (end - 1) / length : -1;
    const Sum* partials = static_cast<const Sum*>(p.partials) + tap * elements + first + own;
    Sum sums[kWidth] = {};
#pragma unroll(kWidth == 1 ? 8 : 4)
    for (int slice = begin / length; slice <= last; ++slice) {
      const auto values = load_vector<kWidth>(partials + slice * elements);
      for (int i = 0; i < kWidth; ++i) sums[i] += values.at[i];
    }
    for (int i = 0; i < kWidth; ++i) tile[warp][own + i] = sums[i];
  }
  __syncthreads();
  const int own_tap = threadIdx.x % taps;
  for (int i = threadIdx.x / taps; warp < taps && i < 32 * kWidth && first + i < elements;
       i += 32) {
    const int pair = int(first) + i, within = out.tap_step == 1 ? 0 : pair % out.tap_step;
    out.values.set((pair - within) * out.taps + (first_tap + own_tap) * out.tap_step + within,
                   tile[own_tap][i]);
  }
}

void sum_partials(const Context& context, const WeightGradProblem& p, const Weight& out) {
  const bool is_double = p.dtype == DType::Float64;
  const bool wide = !is_double && p.elements() % 4 == 0 && p.elements() >= 8192;
  const auto kernel = is_double ? sum_partials_kernel<double, 1>
                      : wide    ? sum_partials_kernel<float, 4>
                                : sum_partials_kernel<float, 1>;
  const dim3 grid(ceil_div(p.elements(), wide ? 128 : 32), ceil_div(p.table.taps, 32));
  launch(context, kernel, grid, 32 * smaller(p.table.taps, 32), 0, p, out);
}

WeightGradKernel choose_kernel(const Context& context, const WeightGradProblem& p,
                               bool tensor_cores) {
  if (!tensor_cores) return scalar_weight_grad();
  const int fewer = smaller(p.lefts, p.rights), more = larger(p.lefts, p.rights);
  if (p.groups > 1 || fewer < 32 || more < 48) return mma_weight_grad();
  const bool is_tf32 = p.dtype == DType::Float32;
  if (use_hopper(context) && p.rights % (is_tf32 ? 4 : 2) == 0)
    return is_tf32 ? hopper_tf32_weight_grad() : hopper_weight_grad();
  return fewer >= 48 && architecture(context) >= 80 ? staged_weight_grad() : mma_weight_grad();
}

}  // namespace

void conv_weight_grad(const Context& context, Array x, Array out_grad, Array table, int64_t groups,
                      bool transposed, bool allow_tf32, Array weight_grad) {
  const Weight weight(weight_grad, groups, transposed, false);
  const int64_t rows = out_grad.size(0);
  dispatch_floating(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    x.as<T>({x.size(0), weight.in_channels()});
    out_grad.as<T>({rows, weight.out_channels()});
  });
  WeightGradProblem p{x.dtype,
                      {},
                      {},
                      transposed,
                      weight.groups,
                      transposed ? weight.inputs : weight.outputs,
                      transposed ? weight.outputs : weight.inputs,
                      ConvTable::view(table, rows, weight.taps)};
  const bool tensor_cores = suits_tensor_cores(context, x.dtype, allow_tf32, weight);
  const WeightGradKernel kernel = choose_kernel(context, p, tensor_cores);
  // Slices of under about 16 bundles cost more in partials than they gain.
  const int64_t worthwhile = p.table.bundles * smaller(weight.taps, 8) / 16;
  p.slices = int(larger<int64_t>(1, smaller<int64_t>(kernel.slices(context, p), worthwhile)));

  const auto lay_out = [&](Workspace& space) {
    p.partials = space.take<uint8_t>((p.slices + weight.taps) * p.elements() *
                                     larger(element_bytes(p.dtype), 4));
    const int per_load = tensor_cores ? 8 : 1;
    return std::pair{PaddedFeatures(space, transposed ? x : out_grad, p.groups, per_load),
                     PaddedFeatures(space, transposed ? out_grad : x, p.groups, per_load)};
  };
  const auto [left, right] = in_scratch(context, lay_out);
  p.left = left.prepare(context);
  p.right = right.prepare(context);
  kernel.run(context, p);
  sum_partials(context, p, weight);
}
TS3D_EXPORT(conv_weight_grad);

}  // namespace ts3d
