// The weight-gradient entry point: checks, the choice of kernel, and the sum of the partials.
#include "cuda/weight_grad.cuh"

namespace ts3d {
namespace {

// A block sums 32 elements of up to 32 taps, a tap a warp, and turns them so that taps are fastest.
template <typename Sum>
__global__ void __launch_bounds__(1024) sum_partials_kernel(WeightGradProblem p, AnyFloats out) {
  __shared__ Sum tile[32][33];
  const int first_tap = blockIdx.y * 32, taps = smaller(32, p.table.taps - first_tap);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, tap = first_tap + warp;
  const int64_t first = int64_t(blockIdx.x) * 32, elements = p.elements();
  if (warp < taps && first + lane < elements) {
    const int begin = p.table.tap_starts[tap], end = p.table.tap_starts[tap + 1];
    const int length = p.slice_length(), last = end > begin ? (end - 1) / length : -1;
    const Sum* partials = static_cast<const Sum*>(p.partials) + tap * elements + first + lane;
    Sum sum = 0;
#pragma unroll 8
    for (int slice = begin / length; slice <= last; ++slice) sum += partials[slice * elements];
    tile[lane][warp] = sum;
  }
  __syncthreads();
  const int element = threadIdx.x / taps, own_tap = threadIdx.x % taps;
  if (element < 32 && first + element < elements) {
    out.set((first + element) * p.table.taps + first_tap + own_tap, tile[element][own_tap]);
  }
}

WeightGradKernel choose_kernel(const Context& context, const WeightGradProblem& p,
                               bool tensor_cores) {
  if (!tensor_cores) return scalar_weight_grad();
  const int least = tuning(7) ? tuning(7) : 48;
  const bool wide = p.lefts >= least && p.rights >= least && p.rights % 2 == 0;
  const bool hopper = use_hopper(context) && element_bytes(p.dtype) == 2 && p.groups == 1;
  return hopper && wide ? hopper_weight_grad() : mma_weight_grad();
}

// With no workspace, returns the bytes that it needs and does nothing else.
int64_t conv_weight_grad(const Context& context, Array x, Array out_grad, Array table,
                         int64_t groups, bool transposed, bool allow_tf32, Array weight_grad,
                         Array workspace) {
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
  const bool tensor_cores = suits_tensor_cores(x.dtype, allow_tf32, weight);
  const WeightGradKernel kernel = choose_kernel(context, p, tensor_cores);
  // Slices of under about 16 bundles cost more in partials than they gain.
  const int64_t worthwhile = p.table.bundles * smaller(weight.taps, 8) / 16;
  p.slices = int(larger<int64_t>(1, smaller<int64_t>(kernel.slices(context, p), worthwhile)));

  Workspace space = workspace ? Workspace(workspace) : Workspace();
  const PaddedFeatures left(space, transposed ? x : out_grad, p.groups, tensor_cores);
  const PaddedFeatures right(space, transposed ? out_grad : x, p.groups, tensor_cores);
  const bool is_double = x.dtype == DType::Float64;
  p.partials = space.take<uint8_t>((p.slices + weight.taps) * p.elements() * (is_double ? 8 : 4));
  if (workspace) {
    p.left = left.prepare(context);
    p.right = right.prepare(context);
    kernel.run(context, p);
    launch(context, is_double ? sum_partials_kernel<double> : sum_partials_kernel<float>,
           dim3(ceil_div(p.elements(), 32), ceil_div(weight.taps, 32)),
           32 * smaller(weight.taps, 32), 0, p, weight.values);
  }
  return space.used();
}
TS3D_EXPORT(conv_weight_grad);

}  // namespace
}  // namespace ts3d
