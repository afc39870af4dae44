// Convolution without tensor cores: exact float32, float64, and groups too narrow for a tile.
// Consecutive threads take consecutive output channels, so weights and outputs are coalesced and an
// input value is one broadcast.
#include "conv/conv.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 128;
constexpr int kSlots = 4, kChannels = 4;  // a thread's tile
constexpr int kDepthwiseChannels = 8;

bool is_depthwise(const ConvShape& p) {
  return p.weight.inputs == 1 && p.weight.outputs == 1 && p.weight.groups % kDepthwiseChannels == 0;
}

// [tap, group, input, output padded to kChannels], or [tap, group] for depthwise. Values are
// rounded to T first, as a cast of the weight would round them.
template <typename T>
struct PlainLayout {
  int width;

  explicit PlainLayout(const ConvShape& p)
      : width(is_depthwise(p) ? 1 : int(round_up(p.weight.outputs, kChannels))) {}

  __host__ __device__ int64_t vectors(const Weight& weight) const {
    return int64_t(weight.in_channels()) * width;
  }

  __device__ void pack(const Weight& weight, int tap, int i, void* packed) const {
    using Sum = Accumulator<T>;
    const int channel = i / width;
    const Sum value =
        weight.at<Sum>(channel / weight.inputs, tap, channel % weight.inputs, i % width);
    static_cast<Sum*>(packed)[tap * vectors(weight) + i] = Sum(T(value));
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) conv_scalar_kernel(const ConvProblem p, int width) {
  using Sum = Accumulator<T>;
  const int per_group = width / kChannels, columns = p.weight.groups * per_group;
  const int64_t task = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t slot = task / columns * kSlots;
  if (slot >= p.table.slots) return;
  const int group = int(task % columns) / per_group, first = int(task % per_group) * kChannels;
  const T* x = static_cast<const T*>(p.x.data) + group * p.x.width;

  Sum sums[kSlots][kChannels] = {};
  for (int tap = 0; tap < p.table.taps; ++tap) {
    const auto neighbors = *reinterpret_cast<const Vector<int32_t, kSlots>*>(
        p.table.neighbors + tap * p.table.slots + slot);
    if ((neighbors.at[0] & neighbors.at[1] & neighbors.at[2] & neighbors.at[3]) < 0) continue;
    const Sum* weights = static_cast<const Sum*>(p.packed) +
                         int64_t(tap * p.weight.groups + group) * p.weight.inputs * width + first;
#pragma unroll 4
    for (int input = 0; input < p.weight.inputs; ++input) {
      Sum w[kChannels];
      load_widened(weights + input * width, w);
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        const Sum value =
            neighbors.at[s] >= 0 ? Sum(x[int64_t(neighbors.at[s]) * p.x.stride + input]) : 0;
#pragma unroll
        for (int c = 0; c < kChannels; ++c) sums[s][c] = fma(value, w[c], sums[s][c]);
      }
    }
  }
#pragma unroll
  for (int s = 0; s < kSlots; ++s)
    p.epilogue.store<T>(p.table.rows[slot + s], group, first, sums[s]);
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    conv_depthwise_kernel(const ConvProblem p, bool aligned) {
  using Sum = Accumulator<T>;
  const int channels = p.weight.groups, columns = channels / kDepthwiseChannels;
  const int64_t task = int64_t(blockIdx.x) * kThreads + threadIdx.x, slot = task / columns;
  if (slot >= p.table.slots) return;
  const int first = int(task % columns) * kDepthwiseChannels;

  Sum sums[kDepthwiseChannels] = {};
  for (int word = 0; word < p.table.mask_words; ++word) {
    for (uint32_t mask = p.table.masks[word * p.table.bundles + slot / kBundle]; mask;
         mask &= mask - 1) {
      const int tap = 32 * word + __ffs(mask) - 1;
      const int32_t neighbor = p.table.neighbors[tap * p.table.slots + slot];
      if (neighbor < 0) continue;
      const T* source = static_cast<const T*>(p.x.data) + int64_t(neighbor) * p.x.stride + first;
      Sum values[kDepthwiseChannels], w[kDepthwiseChannels];
      if (aligned) {
        load_widened(source, values);
      } else {
#pragma unroll
        for (int c = 0; c < kDepthwiseChannels; ++c) values[c] = Sum(source[c]);
      }
      load_widened(static_cast<const Sum*>(p.packed) + tap * channels + first, w);
#pragma unroll
      for (int c = 0; c < kDepthwiseChannels; ++c) sums[c] = fma(values[c], w[c], sums[c]);
    }
  }
  p.epilogue.store<T>(p.table.rows[slot], 0, first, sums);
}

int64_t packed_bytes(const Context&, const ConvShape& p) {
  const int bytes = larger(element_bytes(p.dtype), 4);
  return bytes * PlainLayout<float>(p).vectors(p.weight) * p.weight.taps;
}

void run(const Context& context, const ConvProblem& p) {
  dispatch_floating(p.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const PlainLayout<T> layout(p);
    pack_weight<Accumulator<T>>(context, p, layout);
    if (is_depthwise(p)) {
      ConvProblem one_group = p;
      one_group.epilogue.group_channels = p.epilogue.channels;
      one_group.epilogue.aligned = is_aligned(p.epilogue.out) && is_aligned(p.epilogue.residual);
      const int64_t tasks = p.table.slots * (p.weight.groups / kDepthwiseChannels);
      launch(context, conv_depthwise_kernel<T>, dim3(ceil_div(tasks, kThreads)), kThreads, 0,
             one_group, is_aligned(p.x.data));
    } else {
      const int64_t tasks = p.table.slots / kSlots * p.weight.groups * (layout.width / kChannels);
      launch(context, conv_scalar_kernel<T>, dim3(ceil_div(tasks, kThreads)), kThreads, 0, p,
             layout.width);
    }
  });
}

}  // namespace

ConvKernel scalar_conv() { return {1, packed_bytes, run}; }

}  // namespace ts3d
