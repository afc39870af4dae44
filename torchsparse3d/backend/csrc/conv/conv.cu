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

  const Weight& weight = p.weight;
  if (weight.groups > 1 || architecture(context) < 80) return mma_conv();
  const int row_bytes = weight.inputs * element_bytes(p.dtype);
  const bool hopper = use_hopper(context) && weight.inputs <= 1 << 14;
  if (hopper && row_bytes >= 96 && weight.outputs >= 24) return hopper_conv();
  return row_bytes >= 96 && weight.outputs >= 48 ? staged_conv() : mma_conv();
}

// The kernel for a layer.
struct Plan {
  ConvShape shape;
  ConvKernel kernel;

  Plan(const Context& context, const ConvLayer& layer)
      : shape{layer.dtype, Weight(layer.weight, layer.groups, layer.transposed, layer.mirrored),
              round_up(layer.rows, kSlotMultiple)},
        kernel(choose_kernel(context, shape, layer.allow_tf32)) {}

  Packing lay_out(const Context& context, const ConvLayer& layer, Workspace& space) const {
    const int channels = shape.weight.out_channels();
    const OutputAffine affine(channels, layer.bias, layer.gamma, layer.beta, layer.mean,
                              layer.variance, layer.epsilon);
    void* folded = space.take<double>(2 * round_up(channels, 8));
    return {shape, affine, affine.is_identity() ? nullptr : folded,
            space.take<uint8_t>(kernel.packed_bytes(context, shape)), space.take<int>(1)};
  }
};

}  // namespace

void conv_packed(const Context& context, const PackedLayer& given, Array x, Array table,
                 Array residual, bool relu, Array out) {
  const auto& [layer, memory] = given;
  const Plan plan(context, layer);
  const Weight& weight = plan.shape.weight;
  const int channels = weight.out_channels();
  dispatch_floating(layer.dtype, [&, rows = layer.rows](auto type) {
    using T = typename decltype(type)::type;
    x.as<T>({x.size(0), weight.in_channels()});
    out.as<T>({rows, channels});
    residual.optional<T>({rows, channels});
  });
  if (layer.rows == 0) return;
  const auto [packing, features] = in_scratch(context, [&](Workspace& space) {
    Workspace own = given.memory ? Workspace(given.memory) : Workspace();
    const Packing packing = plan.lay_out(context, given.layer, given.memory ? own : space);
    return std::pair{packing,
                     PaddedFeatures(space, x, weight.groups, plan.kernel.channels_per_load)};
  });
  const bool aligned = weight.outputs % 8 == 0 && is_aligned(out.data) && is_aligned(residual.data);
  const Epilogue epilogue{out.data,       residual.data, packing.folded, channels,
                          weight.outputs, relu,          aligned};
  plan.kernel.run(
      context, {packing, features.prepare(context), ConvTable::view(table, layer.rows, weight.taps),
                epilogue, bool(memory)});
}

bool PackedBatch::add(const ConvLayer& layer) {
  const Plan plan(context_, layer);
  if (layer.rows == 0 || !plan.kernel.pack_many || size() == kMostPackings) return false;
  if (size() && (layer.dtype != layers_[0].layer.dtype ||
                 plan.kernel.pack_many != Plan(context_, layers_[0].layer).kernel.pack_many))
    return false;
  Workspace measured;
  plan.lay_out(context_, layer, measured);
  if (bytes_ + measured.used() > most_bytes_) return false;
  bytes_ += measured.used();
  layers_.push_back({layer, Array{nullptr, DType::UInt8, 1, {measured.used()}}});
  return true;
}

const std::vector<PackedLayer>& PackedBatch::pack(const Array& memory) {
  Workspace all(memory);
  std::vector<Packing> packings;
  for (PackedLayer& each : layers_) {
    each.memory.data = all.take<uint8_t>(each.memory.numel());
    Workspace own(each.memory);
    packings.push_back(Plan(context_, each.layer).lay_out(context_, each.layer, own));
  }
  Plan(context_, layers_[0].layer).kernel.pack_many(context_, packings);
  return layers_;
}

void conv(const Context& context, Array x, Array weight, Array table, int64_t groups,
          bool transposed, bool mirrored, bool allow_tf32, Array bias, Array gamma, Array beta,
          Array mean, Array variance, double epsilon, Array residual, bool relu, Array out) {
  const ConvLayer layer{x.dtype, out.size(0), weight, groups, transposed, mirrored, allow_tf32,
                        bias,    gamma,       beta,   mean,   variance,   epsilon};
  conv_packed(context, {layer}, x, table, residual, relu, out);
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
