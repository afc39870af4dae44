// What the CUDA convolution kernels share: their problem, weight packing and epilogue.
//
// All are output-stationary: a thread keeps its outputs in registers over all taps, in ascending
// order, and stores them once. So no atomics are needed and results repeat bit for bit. The input
// gradient is the same computation on the reverse table.
#pragma once

#include <vector>

#include "conv/conv.h"
#include "conv/conv_table.cuh"
#include "core/mma.cuh"
#include "core/vector.cuh"

namespace ts3d {

// Feature rows. A group's channels are `width` apart, which padding may make more than their count.
struct Features {
  const void* data;
  int width;
  int stride;

  // Starts to load 16 bytes in every 64 of a row, from byte `first`. What is absent reads as zeros.
  template <typename T, int kCount>
  __device__ __forceinline__ void gather(int32_t row, int first, uint4 (&pieces)[kCount]) const {
    const char* source =
        static_cast<const char*>(data) + int64_t(row) * int(stride * sizeof(T)) + first;
    asm volatile("" : "+l"(source));  // or each piece would work out its own address
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pieces[i] = load_piece<Reads::Constant>(source + 64 * i,
                                              row >= 0 && first + 64 * i < int(width * sizeof(T)));
    }
  }
};

// 64 bytes of each row of a bundle, as A fragments.
template <typename T>
struct RowFragments {
  uint32_t words[2][4];

  RowFragments() = default;
  // From a lane's pieces of rows g and g + 8. The compiler makes plain copies right after a load,
  // and so waits for it there. A `zero` that it cannot see through keeps them here.
  __device__ RowFragments(uint4 upper, uint4 lower, uint32_t zero)
      : words{{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}} {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      uint32_t& word = words[i / 4][i % 4];
      word = sizeof(T) == 4 ? as_operand<T>(word) : word ^ zero;
      asm volatile("" : "+r"(word));
    }
  }

  __device__ __forceinline__ void multiply(uint4 b, float (&sums)[4]) const {
    mma<T>(sums, words[0][0], words[0][1], words[0][2], words[0][3], b.x, b.y);
    mma<T>(sums, words[1][0], words[1][1], words[1][2], words[1][3], b.z, b.w);
  }
};

struct Epilogue {
  void* out;             // [rows, channels]
  const void* residual;  // [rows, channels] or null
  void* affine;          // [2, round_up(channels, 8)] scale and shift, or null
  int channels, group_channels;
  bool relu;
  bool aligned;  // a thread may store 8 channels at once

  // Finishes `kCount` consecutive channels of a group, from `first`.
  template <typename T, int kCount>
  __device__ __forceinline__ void store(int64_t row, int group, int first,
                                        Accumulator<T> (&sums)[kCount]) const {
    using Sum = Accumulator<T>;
    if (row < 0 || first >= group_channels) return;
    const int channel = group * group_channels + first;
    const int64_t offset = row * channels + channel;
    const Sum* scale = static_cast<const Sum*>(affine) + channel;
    const Sum* shift = scale + round_up(channels, 8);
    if (aligned) {
      Sum a[kCount], b[kCount];
      if (affine) {
        load_widened(scale, a);
        load_widened(shift, b);
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[i] = fma(sums[i], a[i], b[i]);
      }
      if (residual) {
        load_widened(static_cast<const T*>(residual) + offset, a);
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[i] += a[i];
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = relu ? ts3d::relu(sums[i]) : sums[i];
      store_narrowed(static_cast<T*>(out) + offset, sums);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first + i >= group_channels) break;
      Sum value = affine ? fma(sums[i], scale[i], shift[i]) : sums[i];
      if (residual) value += Sum(static_cast<const T*>(residual)[offset + i]);
      static_cast<T*>(out)[offset + i] = T(relu ? ts3d::relu(value) : value);
    }
  }

  // Finishes one half (rows g or g + 8) of a row of tensor-core tiles; see tile_channel.
  template <typename T, int kTiles>
  __device__ __forceinline__ void store_tiles(int64_t row, int half, int group, int first,
                                              const float (&sums)[kTiles][4]) const {
    constexpr int kSpan = kTiles < 4 ? kTiles : 4;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += kSpan) {
      float run[2 * kSpan];
#pragma unroll
      for (int i = 0; i < 2 * kSpan; ++i) run[i] = sums[tile + i / 2][2 * half + i % 2];
      store<T>(row, group, first + 8 * tile + (threadIdx.x & 3) * 2 * kSpan, run);
    }
  }
};

// The output channel that packing puts in a column of a tensor-core tile. A lane gets two columns
// of each tile; this makes its columns of up to four tiles consecutive channels, for one store.
TS3D_HD int tile_channel(int column, int tiles) {
  const int span = tiles < 4 ? tiles : 4, tile = column / 8;
  return tile / span * span * 8 + column % 8 / 2 * 2 * span + tile % span * 2 + column % 2;
}

// All that the choice of a kernel and its workspace depend on.
struct ConvShape {
  DType dtype;
  Weight weight;
  int64_t slots;
};

// A layer's parameters, and where packing puts them.
struct Packing : ConvShape {
  OutputAffine affine;
  void* folded;       // the epilogue's `affine`
  void* packed;       // the weight, laid out for the kernel
  int* tile_counter;  // zeroed by packing, for kernels that hand out tiles as they go
};

struct ConvProblem : Packing {
  Features x;
  ConvTable table;
  Epilogue epilogue;
  bool is_packed;  // by an earlier launch
};

constexpr int kMostPackings = 12;  // a launch has 4 KB of parameters

// `layout.vectors(weight)` counts the pieces of one tap, and `layout.pack(weight, tap, i, out)`
// writes piece i of that tap.
template <typename Layout>
struct PackJob {
  Packing p;
  Layout layout;
  int first, count;  // the threads that pack; those before them fold the affine

  PackJob(const Packing& p, Layout layout) : p(p), layout(layout) {
    const int64_t pieces = layout.vectors(p.weight) * p.weight.taps;
    require(pieces <= INT32_MAX / 2, "the weight is too large");
    first = p.folded ? int(round_up(p.weight.out_channels(), 256)) : 0;
    count = int(pieces);
  }

  int blocks() const { return int(ceil_div(first + count, 256)); }

  template <typename Sum>
  __device__ __forceinline__ void run(int block) const {
    const int thread = block * 256 + threadIdx.x, i = thread - first;
    const int channels = p.weight.out_channels();
    if (thread == 0) *p.tile_counter = 0;
    if (i < 0 && thread < channels) {
      Sum* scale = static_cast<Sum*>(p.folded) + thread;
      p.affine.fold(thread, *scale, scale[round_up(channels, 8)]);
    }
    // Taps vary fastest, as they do in the source.
    if (i >= 0 && i < count) layout.pack(p.weight, i % p.weight.taps, i / p.weight.taps, p.packed);
  }
};

template <typename Sum, typename Layout>
__global__ void pack_kernel(PackJob<Layout> job) {
  allow_next_kernel();
  job.template run<Sum>(blockIdx.x);
}

// Casts and packs the weight, unless that has been done.
template <typename Sum, typename Layout>
void pack_weight(const Context& context, const ConvProblem& p, Layout layout) {
  if (p.is_packed) return;
  const PackJob<Layout> job(p, layout);
  launch(context, pack_kernel<Sum, Layout>, dim3(job.blocks()), 256, 0, job);
}

template <typename Layout>
struct PackJobs {
  int ends[kMostPackings];  // of each job's blocks
  union {
    PackJob<Layout> at[kMostPackings];
  };

  PackJobs() {}
};

template <typename Layout>
__global__ void pack_many_kernel(const __grid_constant__ PackJobs<Layout> jobs) {
  int job = 0, begin = 0;
  while (blockIdx.x >= jobs.ends[job]) begin = jobs.ends[job++];
  jobs.at[job].template run<float>(blockIdx.x - begin);
}

template <typename LayoutOf>
void pack_weights(const Context& context, const std::vector<Packing>& all, LayoutOf&& layout_of) {
  using Layout = decltype(layout_of(all[0]));
  PackJobs<Layout> jobs;
  int blocks = 0;
  for (size_t i = 0; i < all.size(); ++i)
    jobs.ends[i] = blocks +=
        (new (jobs.at + i) PackJob<Layout>(all[i], layout_of(all[i])))->blocks();
  launch(context, pack_many_kernel<Layout>, dim3(blocks), 256, 0, jobs);
}

// A kernel may start beside its own packing, but not beside whatever else is before it.
template <typename Parameters>
void launch_after_packing(const Context& context, const ConvProblem& p, void (*kernel)(Parameters),
                          dim3 grid, dim3 block, int shared_bytes, Parameters parameters) {
  p.is_packed ? launch(context, kernel, grid, block, shared_bytes, parameters)
              : launch_early(context, kernel, grid, block, shared_bytes, parameters);
}

struct ConvKernel {
  int channels_per_load;  // a group's input channels are padded to a multiple of this
  int64_t (*packed_bytes)(const Context&, const ConvShape&);
  void (*run)(const Context&, const ConvProblem&);
  // For layers of one dtype. A kernel that has this must use `launch_after_packing`.
  void (*pack_many)(const Context&, const std::vector<Packing>&) = nullptr;
};

ConvKernel scalar_conv();                        // any dtype and shape, without tensor cores
ConvKernel mma_conv();                           // if suits_tensor_cores
ConvKernel narrow_conv(const ConvShape& shape);  // if is_narrow
bool is_narrow(const ConvShape& shape);
ConvKernel staged_conv();  // from sm_80 on, one group
ConvKernel hopper_conv();  // sm_90, one group

// Copies rows into `padded`, each group's channels zero-padded to a multiple of 8, unless they
// come in whole, aligned loads of `channels_per_load` already.
struct PaddedFeatures {
  PaddedFeatures(Workspace& space, const Array& rows, int groups, int channels_per_load);
  Features prepare(const Context& context) const;

 private:
  Array rows_;
  int groups_, channels_, width_;
  void* padded_;
};

// Tensor cores pay from 8 channels a group, and take float32 only as TF32.
inline bool suits_tensor_cores(const Context& context, DType dtype, bool allow_tf32,
                               const Weight& weight) {
  const bool typed = has_tensor_cores(context, dtype) && (dtype != DType::Float32 || allow_tf32);
  return typed && (weight.groups == 1 || smaller(weight.inputs, weight.outputs) >= 8) &&
         weight.groups < 4096;
}

}  // namespace ts3d
