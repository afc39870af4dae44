// Linear layers of few channels, each followed by batch norm: one launch each way for
// all of them. Apart, they would move the rows twice as often and take the host longer than the
// GPU.
//
// A layer's weight is [outputs, inputs], or [groups, outputs, inputs] for rows that hold their
// groups side by side. Each group gets its share of the blocks, and each block a range of rows,
// which it stages in shared memory a tile at a time. A thread keeps the same four outputs, so their
// statistics stay in registers. Operands may have 16 bits; sums are float32, in a fixed order.
#include "core/block.cuh"
#include "core/grid.cuh"
#include "core/latency.h"
#include "core/vector.cuh"
#include "norm/batch_norm.h"

namespace ts3d {
namespace {

// Mirrored in backend/linear_norm.py.
constexpr int kThreads = 256, kMostWeights = 16 * kThreads, kMostChannels = 128, kMostGroups = 8;
constexpr int kPadding = 4;  // of a row in shared memory, to spread the rows over the banks
constexpr int kSharedFloats = 16 * 1024 - 64;  // sm_75 has 64 KB, and the Grid needs a little

// The rows of one block.
struct Range {
  int64_t begin, end;

  __device__ bool holds(int64_t row) const { return row >= begin && row < end; }
};

struct Group {
  int layer, number;  // the latter within its layer
  int inputs, tile_rows, first_block, blocks;
  int64_t rows, x_pitch;
  AnyFloats x, weight, x_grad, weight_grad;

  __device__ Range range(int block) const {
    const int64_t share = ceil_div(rows, blocks);
    return {block * share, smaller((block + 1) * share, rows)};
  }
  // Where four inputs start, in `x` and in `x_grad`.
  __device__ int64_t x_offset(int64_t row, int input) const {
    return row * x_pitch + number * inputs + input;
  }
};

template <typename Norm>
struct Layers {
  int outputs, group_count = 0;
  Group groups[kMostGroups];
  union {
    Norm norms[kMostGroups];  // one a layer
  };
  double* moments;     // for each group, [2, outputs, blocks]
  float* constants;    // [groups, 2, outputs]: the backward pass's offset and slope
  float* weight_sums;  // for each group, [outputs * inputs, blocks], with room for `most_weights`
  int most_weights = 0;

  Layers() {}

  // The step in which each block calls `body(group, its number within the group)`.
  template <typename Body>
  __device__ __forceinline__ auto in_groups(Body body) const {
    return [this, body](int block) {
      int number = 0;
      while (number + 1 < group_count && block >= groups[number + 1].first_block) ++number;
      body(groups[number], block - groups[number].first_block);
    };
  }
  __device__ float* constants_of(const Group& group) const {
    return constants + 2 * (&group - groups) * outputs;
  }
  __device__ float* weight_sums_of(const Group& group) const {
    return weight_sums + int64_t(most_weights) * group.first_block;
  }
  __device__ double* moments_of(const Group& group) const {
    return moments + 2 * outputs * group.first_block;
  }
};

// A thread's place among rows of `width` numbers: four columns of every `slots`-th row.
struct Place {
  int column, slot, slots;

  __device__ explicit Place(int width)
      : column(threadIdx.x % (width / 4) * 4),
        slot(threadIdx.x / (width / 4)),
        slots(kThreads / (width / 4)) {}

  __device__ bool is_busy() const { return slot < slots; }

  // Calls `use(row, load(row))` for the thread's rows below `count`, with the loads in batches.
  template <typename Load, typename Use>
  __device__ void for_each_row(int count, Load&& load, Use&& use) const {
    for (int first = slot; is_busy() && first < count; first += kBatch * slots) {
      decltype(load(0)) values[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) values[b] = load(smaller(first + b * slots, count - 1));
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (first + b * slots < count) use(first + b * slots, values[b]);
      }
    }
  }
};

using Four = Vector<float, 4>;

template <typename T>
__device__ __forceinline__ Four load_four(const T* source) {
  const auto vector = load_vector<4>(source);
  return {{float(vector.at[0]), float(vector.at[1]), float(vector.at[2]), float(vector.at[3])}};
}

// Calls `use` with the typed pointer, which is never to float64.
template <typename Use>
__device__ __forceinline__ void with_narrow(const AnyFloats& tensor, Use&& use) {
  if (tensor.dtype == DType::Float32) return use(static_cast<float*>(tensor.data));
  if (tensor.dtype == DType::Float16) return use(static_cast<__half*>(tensor.data));
  use(static_cast<__nv_bfloat16*>(tensor.data));
}

// `matrix` is [outputs, inputs], or `transposed`.
__device__ void stage_weight(const Group& group, int outputs, bool transposed, float* matrix) {
  const int inputs = group.inputs, size = inputs * outputs;
  with_narrow(group.weight, [&](const auto* all) {
    const auto* own = all + group.number * size;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += kThreads)
      matrix[i] = float(own[transposed ? i % outputs * inputs + i / outputs : i]);
  });
}

// Copies `count` rows of x into `tile`, and asks for those `ahead` rows on that are in the range.
__device__ __forceinline__ void stage_x(const Group& group, Range range, int64_t first, int count,
                                        int ahead, float* tile) {
  const Place place(group.inputs);
  with_narrow(group.x, [&](const auto* x) {
    const auto* own = x + group.x_offset(first, place.column);
    place.for_each_row(
        count, [&](int row) { return load_four(own + row * group.x_pitch); },
        [&](int row, const Four& values) {
          store_narrowed(tile + row * (group.inputs + kPadding) + place.column, values.at);
          if (range.holds(first + row + ahead)) prefetch(own + (row + ahead) * group.x_pitch);
        });
  });
}

// Calls `use(row, sums)` for the thread's columns of `tile` [count, depth] times `matrix`
// [depth, width].
template <typename Use>
__device__ __forceinline__ void multiply(const float* tile, int count, int depth,
                                         const float* matrix, int width, Use&& use) {
  const Place place(width);
  const int quarter = (count + 3) / 4, pitch = depth + kPadding;
  for (int first = place.slot; place.is_busy() && first < quarter; first += place.slots) {
    float sums[4][4] = {};
#pragma unroll 2
    for (int k = 0; k < depth; k += 4) {
      Four values[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) values[r] = load_four(tile + (first + r * quarter) * pitch + k);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Four weights = load_four(matrix + (k + i) * width + place.column);
#pragma unroll
        for (int cell = 0; cell < 16; ++cell) {
          float& sum = sums[cell / 4][cell % 4];
          sum = fmaf(values[cell / 4].at[i], weights.at[cell % 4], sum);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (first + r * quarter < count) use(first + r * quarter, sums[r]);
    }
  }
}

// Adds up `copies` rows of `size` numbers in shared memory into the block's column of `partials`.
template <typename T>
__device__ void publish(const Group& group, int block, const T* rows, int copies, int size,
                        T* partials) {
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += kThreads) {
    T sum = 0;
#pragma unroll 8
    for (int copy = 0; copy < copies; ++copy) sum += rows[copy * size + i];
    partials[i * group.blocks + block] = sum;
  }
}

template <typename T>
__device__ T add_blocks(const Group& group, const T* partials, int i) {
  T sum = 0;
#pragma unroll 4
  for (int block = lane_id(); block < group.blocks; block += 32)
    sum += partials[i * group.blocks + block];
  return warp_sum(sum);
}

// Calls `body(i)` for each i below `count`, in one of the group's warps.
template <typename Body>
__device__ void for_each_in_warps(const Group& group, int block, int count, Body&& body) {
  const int warps = kThreads / 32 * group.blocks;
  for (int i = threadIdx.x / 32 * group.blocks + block; i < count; i += warps) body(i);
}

// Adds up two sums for each output over the block's threads, for `settle_outputs`.
template <typename Norm>
__device__ void publish_moments(const Layers<Norm>& all, const Group& group, int block,
                                const double (&sums)[2][4], float* shared) {
  const int outputs = all.outputs;
  const Place place(outputs);
  double *by_slot = reinterpret_cast<double*>(shared), *partials = all.moments_of(group);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (place.is_busy())
      by_slot[(2 * place.slot + i / 4) * outputs + place.column + i % 4] = sums[i / 4][i % 4];
  }
  publish(group, block, by_slot, place.slots, 2 * outputs, partials);
}

// Calls `settle(output, first, second)` with those sums over the whole group.
template <typename Norm, typename Settle>
__device__ void settle_outputs(const Layers<Norm>& all, const Group& group, int block,
                               Settle&& settle) {
  const double* partials = all.moments_of(group);
  for_each_in_warps(group, block, all.outputs, [&](int output) {
    const double first = add_blocks(group, partials, output);
    const double second = add_blocks(group, partials, all.outputs + output);
    if (lane_id() == 0) settle(output, first, second);
  });
}

// A norm's `x` is the linear layer's output, which this writes.
template <typename T>
__device__ __forceinline__ void apply_linear(const Layers<NormForward<T>>& all, const Group& group,
                                             int block) {
  extern __shared__ __align__(16) float shared[];
  const NormForward<T>& norm = all.norms[group.layer];
  const Range range = group.range(block);
  const int outputs = all.outputs, pitch = norm.channels;
  const Place place(outputs);
  const int channel = group.number * outputs + place.column;
  float *matrix = shared, *tile = shared + group.inputs * outputs;
  T* raw = const_cast<T*>(norm.x) + channel;

  stage_weight(group, outputs, true, matrix);
  // A thread sums about its own first row, which keeps float32 from cancelling.
  float origin[4] = {}, sums[4] = {}, squares[4] = {};
  int seen = 0;
  for (int64_t first = range.begin; first < range.end; first += group.tile_rows) {
    const int count = smaller<int64_t>(group.tile_rows, range.end - first);
    __syncthreads();
    stage_x(group, range, first, count, count, tile);
    __syncthreads();
    multiply(tile, count, group.inputs, matrix, outputs, [&](int row, const float (&values)[4]) {
      store_narrowed(raw + (first + row) * pitch, values);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const float stored = float(T(values[c]));
        if (seen == 0) origin[c] = stored;
        sums[c] += stored - origin[c];
        squares[c] = fmaf(stored - origin[c], stored - origin[c], squares[c]);
      }
      ++seen;
    });
  }
  double moments[2][4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    moments[0][c] = sums[c] + double(seen) * origin[c];
    moments[1][c] = squares[c] + origin[c] * (sums[c] + moments[0][c]);
  }
  publish_moments(all, group, block, moments, shared);
}

template <typename T>
__device__ __forceinline__ void apply_norm(const Layers<NormForward<T>>& all, const Group& group,
                                           int block) {
  const NormForward<T>& norm = all.norms[group.layer];
  const Range range = group.range(block);
  const Place place(all.outputs);
  const int pitch = norm.channels, channel = group.number * all.outputs + place.column;
  const T* raw = norm.x + channel;
  if (group.number == 0 && block == 0 && threadIdx.x == 0) norm.count_batch(group.rows);
  const Four mean = load_four(norm.saved.mean + channel),
             beta = load_four(norm.saved.beta + channel);
  const Four scale = load_four(norm.saved.scale + channel);
  // Backwards, to find the most recent rows still in L2.
  const auto offset = [&](int row) { return (range.end - 1 - row) * pitch; };
  place.for_each_row(
      int(range.end - range.begin), [&](int row) { return load_four(raw + offset(row)); },
      [&](int row, Four values) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          values.at[c] = fmaf(values.at[c] - mean.at[c], scale.at[c], beta.at[c]);
          if (norm.relu) values.at[c] = relu(values.at[c]);
        }
        store_narrowed(norm.out + channel + offset(row), values.at);
      });
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(const __grid_constant__ Layers<NormForward<T>> all, int slot) {
  const Grid grid(slot);
  if (grid.is_late()) return;
  grid.step(all.in_groups([&](const Group& group, int block) { apply_linear(all, group, block); }));
  grid.step(all.in_groups([&](const Group& group, int block) {
    const NormForward<T>& norm = all.norms[group.layer];
    settle_outputs(all, group, block, [&](int output, double sum, double square_sum) {
      const int c = group.number * all.outputs + output;
      const double first = group.rows ? float(norm.x[c]) : 0, moved = sum - group.rows * first;
      norm.settle_channel(c, group.rows, moved, square_sum - first * (sum + moved));
    });
  }));
  grid.finish(all.in_groups([&](const Group& group, int block) { apply_norm(all, group, block); }));
}

// Calls `use(c, gradient before the ReLU, x - mean, scale)`, then `done(row)`, for a thread's share
// of `count` rows.
template <typename T, typename Use, typename Done>
__device__ __forceinline__ void for_each_gated(const NormBackward<T>& norm, const Place& place,
                                               int channel, int64_t first, int count, Use&& use,
                                               Done&& done) {
  const Four mean = load_four(norm.saved.mean + channel),
             beta = load_four(norm.saved.beta + channel);
  const Four scale = load_four(norm.saved.scale + channel);
  struct Loaded {
    Four grad, x;
  };
  const auto load = [&](int row) {
    const int64_t at = (first + row) * norm.channels + channel;
    return Loaded{load_four(norm.out_grad + at), load_four(norm.x + at)};
  };
  place.for_each_row(count, load, [&](int row, const Loaded& values) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float centred = values.x.at[c] - mean.at[c];
      const bool cut = norm.relu && fmaf(centred, scale.at[c], beta.at[c]) <= 0;
      use(c, cut ? 0 : values.grad.at[c], centred, scale.at[c]);
    }
    done(row);
  });
}

template <typename T>
__device__ __forceinline__ void sum_gradients(const Layers<NormBackward<T>>& all,
                                              const Group& group, int block) {
  extern __shared__ __align__(16) float shared[];
  const NormBackward<T>& norm = all.norms[group.layer];
  const Range range = group.range(block);
  const Place place(all.outputs);
  const int channel = group.number * all.outputs + place.column;
  float sums[4] = {}, products[4] = {};
  const auto add = [&](int c, float grad, float centred, float) {
    sums[c] += grad, products[c] = fmaf(grad, centred, products[c]);
  };
  for_each_gated(norm, place, channel, range.begin, int(range.end - range.begin), add, [](int) {});
  const double moments[2][4] = {{sums[0], sums[1], sums[2], sums[3]},
                                {products[0], products[1], products[2], products[3]}};
  publish_moments(all, group, block, moments, shared);
}

template <typename T>
__device__ __forceinline__ void through_linear(const Layers<NormBackward<T>>& all,
                                               const Group& group, int block) {
  extern __shared__ __align__(16) float shared[];
  const NormBackward<T>& norm = all.norms[group.layer];
  const Range range = group.range(block);
  const int outputs = all.outputs, inputs = group.inputs, size = inputs * outputs;
  const Place place(outputs);
  const int channel = group.number * outputs + place.column;
  const float* constants = all.constants_of(group);
  float *matrix = shared, *x_tile = matrix + size;
  float* grad_tile = x_tile + group.tile_rows * (inputs + kPadding);
  stage_weight(group, outputs, false, matrix);
  // For the weight's gradient the threads form teams that each cover it, and take rows in turn.
  const int teams = kThreads / (size / 16), team = threadIdx.x / (size / 16);
  const int input = threadIdx.x % (inputs / 4) * 4;
  const int output = threadIdx.x % (size / 16) / (inputs / 4) * 4;
  float weight_sums[4][4] = {};
  // Backwards, to find the most recent rows still in L2.
  for (int64_t end = range.end; end > range.begin; end -= group.tile_rows) {
    const int count = smaller<int64_t>(group.tile_rows, end - range.begin);
    const int64_t first = end - count;
    __syncthreads();
    stage_x(group, range, first, count, -count, x_tile);
    const Four offset = load_four(constants + place.column);
    const Four slope = load_four(constants + outputs + place.column);
    float grads[4];
    for_each_gated(
        norm, place, channel, first, count,
        [&](int c, float grad, float centred, float scale) {
          grads[c] = scale * fmaf(-slope.at[c], centred, grad - offset.at[c]);
        },
        [&](int row) {
          store_narrowed(grad_tile + row * (outputs + kPadding) + place.column, grads);
          if (!range.holds(first + row - count)) return;
          const int64_t next = (first + row - count) * norm.channels + channel;
          prefetch(norm.out_grad + next), prefetch(norm.x + next);
        });
    __syncthreads();
    if (group.x_grad) {
      multiply(grad_tile, count, outputs, matrix, inputs, [&](int row, const float (&values)[4]) {
        with_narrow(group.x_grad, [&](auto* x_grad) {
          store_narrowed(x_grad + group.x_offset(first + row, input), values);
        });
      });
    }
#pragma unroll 4
    for (int row = team < teams ? team : count; row < count; row += teams) {
      const Four left = load_four(grad_tile + row * (outputs + kPadding) + output);
      const Four right = load_four(x_tile + row * (inputs + kPadding) + input);
#pragma unroll
      for (int cell = 0; cell < 16; ++cell) {
        float& sum = weight_sums[cell / 4][cell % 4];
        sum = fmaf(left.at[cell / 4], right.at[cell % 4], sum);
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (team < teams)
      store_narrowed(shared + team * size + (output + i) * inputs + input, weight_sums[i]);
  }
  publish(group, block, shared, teams, size, all.weight_sums_of(group));
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2)
    backward_kernel(const __grid_constant__ Layers<NormBackward<T>> all, int slot) {
  const Grid grid(slot);
  if (grid.is_late()) return;
  grid.step(
      all.in_groups([&](const Group& group, int block) { sum_gradients(all, group, block); }));
  grid.step(all.in_groups([&](const Group& group, int block) {
    float* constants = all.constants_of(group);
    settle_outputs(all, group, block, [&](int output, double sum, double product_sum) {
      all.norms[group.layer].settle_channel(group.number * all.outputs + output, group.rows, sum,
                                            product_sum, constants[output],
                                            constants[all.outputs + output]);
    });
  }));
  grid.step(
      all.in_groups([&](const Group& group, int block) { through_linear(all, group, block); }));
  grid.finish(all.in_groups([&](const Group& group, int block) {
    const int size = group.inputs * all.outputs;
    for_each_in_warps(group, block, size, [&](int i) {
      const float sum = add_blocks(group, all.weight_sums_of(group), i);
      if (lane_id() == 0) group.weight_grad.set(group.number * size + i, sum);
    });
  }));
}

AnyFloats narrow_floats(const Array& array, int64_t numel) {
  TS3D_REQUIRE(array.dtype != DType::Float64);
  return AnyFloats(array, numel);
}

// The next `count` entries of a tensor, along its first dimension.
Array cut_rows(const Array& all, int64_t first, int64_t count) {
  TS3D_REQUIRE(all.dims == 2 && first + count <= all.size(0) && is_aligned(all.data));
  const int bytes = all.dtype == DType::Float32 ? 4 : 2;
  return {static_cast<char*>(all.data) + first * all.size(1) * bytes,
          all.dtype,
          2,
          {count, all.size(1)}};
}

// Adds a layer's groups. `width` is that of its output.
template <typename Norm>
void add_groups(Layers<Norm>& all, int layer, int64_t width, const Array& x, const Array& weight,
                const Array& x_grad = {}, const Array& weight_grad = {}) {
  TS3D_REQUIRE(weight.dims == 2 || weight.dims == 3);
  const int64_t groups = weight.dims == 3 ? weight.size(0) : 1, rows = x.size(0);
  const int64_t outputs = weight.size(weight.dims - 2), inputs = weight.size(weight.dims - 1);
  TS3D_REQUIRE(weight.numel() > 0 && all.group_count + groups <= kMostGroups && rows <= INT32_MAX);
  TS3D_REQUIRE(larger(inputs, outputs) <= kMostChannels && inputs * outputs <= kMostWeights);
  TS3D_REQUIRE(inputs % 4 == 0 && outputs % 4 == 0 && width == groups * outputs);
  TS3D_REQUIRE(is_aligned(x.data) && is_aligned(x_grad.data) && (!layer || outputs == all.outputs));
  all.outputs = int(outputs);
  all.most_weights = larger(all.most_weights, int(inputs * outputs));
  const int64_t room = (kSharedFloats - inputs * outputs) / (inputs + outputs + 2 * kPadding);
  for (int number = 0; number < groups; ++number) {
    all.groups[all.group_count++] = {layer,
                                     number,
                                     int(inputs),
                                     room >= 128 ? 128 : 64,
                                     0,
                                     0,
                                     rows,
                                     groups * inputs,
                                     narrow_floats(x, rows * groups * inputs),
                                     narrow_floats(weight, weight.numel()),
                                     narrow_floats(x_grad, x.numel()),
                                     narrow_floats(weight_grad, weight.numel())};
  }
}

// Deals out the blocks by work, and launches.
template <typename Norm>
void run(const Context& context, void (*kernel)(Layers<Norm>, int), Layers<Norm>& all) {
  constexpr int kSharedBytes = kSharedFloats * sizeof(float);
  const int most =
      resident_blocks(context, reinterpret_cast<const void*>(kernel), kThreads, kSharedBytes);
  in_scratch(context, [&](Workspace& pieces) {
    all.moments = pieces.take<double>(2 * all.outputs * most);
    all.constants = pieces.take<float>(2 * all.outputs * kMostGroups);
    all.weight_sums = pieces.take<float>(int64_t(all.most_weights) * most);
  });

  const auto work = [&](const Group& group) { return group.rows * (group.inputs + all.outputs); };
  int64_t total = 1;
  for (int i = 0; i < all.group_count; ++i) total += work(all.groups[i]);
  TS3D_REQUIRE(most >= all.group_count && all.group_count > 0);
  int blocks = 0;
  for (int i = 0; i < all.group_count; ++i) {
    Group& group = all.groups[i];
    const int64_t share = 1 + (most - all.group_count) * work(group) / total;
    group.first_block = blocks;
    blocks += group.blocks = int(smaller(share, 16 + group.rows / group.tile_rows));
  }
  launch_in_steps(context, kernel, blocks, kThreads, kSharedBytes, all);
}

template <typename Body>
void dispatch_narrow(DType dtype, Body&& body) {
  if (dtype == DType::Float16) return body(Type<__half>{});
  if (dtype == DType::BFloat16) return body(Type<__nv_bfloat16>{});
  body(Type<float>{});
}

// `layers` has six tensors for each of `xs`: the weight, gamma, beta, and the running mean,
// variance and count. `settings` has three integers: whether to use the batch's statistics, and the
// bits of the momentum and of epsilon. `raw`, the linear layers' output, and `out` hold the layers'
// rows end to end, and `saved` four rows for each.
void linear_norm(const Context& context, Array raw, Arrays xs, Arrays layers, Ints settings,
                 bool relu, Array out, Array saved) {
  TS3D_REQUIRE(layers.size == 6 * xs.size && settings.size == 3 * xs.size);
  dispatch_narrow(raw.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    Layers<NormForward<T>> all;
    for (int64_t layer = 0, first = 0; layer < xs.size; first += xs.at[layer++].size(0)) {
      const Array* own = layers.at + 6 * layer;
      const int64_t rows = xs.at[layer].size(0);
      double rates[2];
      std::memcpy(rates, settings.values + 3 * layer + 1, sizeof(rates));
      add_groups(all, layer, raw.size(1), xs.at[layer], own[0]);
      all.norms[layer] =
          NormForward<T>(cut_rows(raw, first, rows), {}, own[1], own[2], own[3], own[4], own[5],
                         rates[0], rates[1], settings[3 * layer], {}, relu,
                         cut_rows(out, first, rows), cut_rows(saved, 4 * layer, 4));
    }
    run(context, forward_kernel<T>, all);
  });
}
TS3D_EXPORT(linear_norm);

// `grads` has three tensors for each of `xs`: those of the weight, gamma and beta. Any of `x_grads`
// may be None.
void linear_norm_grad(const Context& context, Array grad, Arrays xs, Arrays weights,
                      Ints from_batch, bool relu, Array raw, Array saved, Arrays x_grads,
                      Arrays grads) {
  TS3D_REQUIRE(weights.size == xs.size && x_grads.size == xs.size && grads.size == 3 * xs.size);
  dispatch_narrow(raw.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    Layers<NormBackward<T>> all;
    for (int64_t layer = 0, first = 0; layer < xs.size; first += xs.at[layer++].size(0)) {
      const Array* own = grads.at + 3 * layer;
      const int64_t rows = xs.at[layer].size(0);
      const Array own_grad = cut_rows(grad, first, rows);
      TS3D_REQUIRE(bool(own[0]));
      add_groups(all, layer, raw.size(1), xs.at[layer], weights.at[layer], x_grads.at[layer],
                 own[0]);
      // The norm's own input gradient is never stored.
      all.norms[layer] = NormBackward<T>(own_grad, cut_rows(raw, first, rows), {}, {},
                                         cut_rows(saved, 4 * layer, 4), from_batch[layer], relu,
                                         own_grad, {}, own[1], own[2], {});
    }
    run(context, backward_kernel<T>, all);
  });
}
TS3D_EXPORT(linear_norm_grad);

}  // namespace
}  // namespace ts3d
