// The convolution entry point: checks, workspace and the choice of kernel.
#include "conv/conv.cuh"
#include "conv/kernels.h"

namespace ts3d {
namespace {

template <typename Bits>
__global__ void pad_kernel(const Bits* rows, int64_t count, int channels, int width, Bits* padded) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const int vectors = width / 8, first = int(i % vectors) * 8;
  const Bits* source = rows + i / vectors * channels;
  Vector<Bits, 8> vector;
#pragma unroll
  for (int j = 0; j < 8; ++j) vector.at[j] = first + j < channels ? source[first + j] : 0;
  reinterpret_cast<Vector<Bits, 8>*>(padded)[i] = vector;
}

template <typename Bits>
void pad(const Context& context, const void* rows, int64_t runs, int channels, int width,
         void* padded) {
  const int64_t count = runs * width / 8;
  launch(context, pad_kernel<Bits>, dim3(ceil_div(count, 256)), 256, 0,
         static_cast<const Bits*>(rows), count, channels, width, static_cast<Bits*>(padded));
}

ConvKernel choose_kernel(const Context& context, const ConvShape& p, bool allow_tf32) {
  if (!suits_tensor_cores(context, p.dtype, allow_tf32, p.weight)) return scalar_conv();
  if (is_narrow(p)) return narrow_conv(p);

  const bool wide = p.weight.inputs >= 48 && p.weight.outputs >= 48 && p.weight.groups == 1;
  if (wide && use_hopper(context) && element_bytes(p.dtype) == 2) return hopper_conv();
  return wide && suits_stages(context, p) ? staged_conv() : mma_conv();
}

// The kernel for a problem, and its parts of the workspace.
struct Plan {
  ConvKernel kernel;
  PaddedFeatures features;
  void *packed, *affine;
  int* tile_counter;

  Plan(const Context& context, const ConvShape& shape, const Array& x, bool allow_tf32,
       Workspace& space)
      : kernel(choose_kernel(context, shape, allow_tf32)),
        features(space, x, shape.weight.groups, kernel.channels_per_load),
        packed(space.take<uint8_t>(kernel.packed_bytes(context, shape))),
        affine(space.take<double>(2 * round_up(shape.weight.out_channels(), 8))),
        tile_counter(space.take<int>(1)) {}
};

}  // namespace

void conv(const Context& context, Array x, Array weight_array, Array table, int64_t groups,
          bool transposed, bool mirrored, bool allow_tf32, Array bias, Array gamma, Array beta,
          Array mean, Array variance, double epsilon, Array residual, bool relu, Array out) {
  const Weight weight(weight_array, groups, transposed, mirrored);
  const int64_t rows = out.size(0);
  const int channels = weight.out_channels();
  dispatch_floating(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    x.as<T>({x.size(0), weight.in_channels()});
    out.as<T>({rows, channels});
    residual.optional<T>({rows, channels});
  });
  if (rows == 0) return;
  const ConvShape shape{x.dtype, weight, round_up(rows, kSlotMultiple)};
  const Plan plan = in_scratch(
      context, [&](Workspace& space) { return Plan(context, shape, x, allow_tf32, space); });
  const OutputAffine affine(channels, bias, gamma, beta, mean, variance, epsilon);
  const bool aligned = weight.outputs % 8 == 0 && is_aligned(out.data) && is_aligned(residual.data);
  const Epilogue epilogue{out.data, residual.data,  affine.is_identity() ? nullptr : plan.affine,
                          channels, weight.outputs, relu,
                          aligned};
  plan.kernel.run(context, {shape, plan.features.prepare(context), affine,
                            ConvTable::view(table, rows, weight.taps), epilogue, plan.packed,
                            plan.tile_counter});
}
TS3D_EXPORT(conv);

PaddedFeatures::PaddedFeatures(Workspace& space, const Array& rows, int groups,
                               int channels_per_load)
    : rows_(rows), groups_(groups), channels_(int(rows.size(1) / groups)), padded_(nullptr) {
  width_ = channels_;
  if (channels_per_load > 1 && (channels_ % channels_per_load || !is_aligned(rows.data))) {
    width_ = int(round_up(channels_, 8));
    padded_ = space.take<uint8_t>(rows.size(0) * groups * width_ * element_bytes(rows.dtype));
  }
}

Features PaddedFeatures::prepare(const Context& context) const {
  if (padded_) {
    const auto run = element_bytes(rows_.dtype) == 2 ? pad<uint16_t> : pad<uint32_t>;
    run(context, rows_.data, rows_.size(0) * groups_, channels_, width_, padded_);
  }
  return {padded_ ? padded_ : rows_.data, width_, groups_ * width_};
}

}  // namespace ts3d
