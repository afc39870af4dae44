// Linear layers on many rows of few channels, in groups: x [rows, groups, inputs] and weight
// [groups, outputs, inputs]. They move memory and little else, so a launch of cuBLAS and its casts
// would take the host longer than they run. Any operand may have 16 bits; sums are float32.
//
// A thread holds a 4 x 4 tile: of rows and outputs in `multiply`, of the weight in `correlate`.
#include "common/any_floats.h"
#include "common/latency.h"
#include "cuda/block.cuh"
#include "cuda/vector.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 512, kMostWeights = 16 * kThreads;  // mirrored in backend/narrow_linear.py

struct Shape {
  int64_t rows;
  int groups, inputs, outputs;
};

// `weight` is [groups, outputs, inputs], or if `transposed` [groups, inputs, outputs].
template <typename In, typename Out>
__global__ void __launch_bounds__(kThreads, 2)
    multiply(Shape shape, const In* __restrict__ x, AnyFloats weight, bool transposed, Out* out) {
  __shared__ alignas(16) float by_input[kMostWeights];
  const int group = blockIdx.y, inputs = shape.inputs, outputs = shape.outputs;
  const int columns = outputs / 4, slots = kThreads / columns, pitch = shape.groups * inputs;
  const int column = threadIdx.x % columns * 4, slot = threadIdx.x / columns;
  const int64_t begin = (int64_t(blockIdx.x) * slots + slot) * 4,
                step = int64_t(gridDim.x) * slots * 4;
  // The main loop alone would fetch each row's sectors one after another.
  const auto fetch = [&](int64_t first) {
    const int sectors = ceil_div(inputs, 8);
    for (int i = column / 4; i < 4 * sectors; i += columns) {
      if (first + i % 4 < shape.rows)
        prefetch(x + (first + i % 4) * pitch + group * inputs + i / 4 * 8);
    }
  };
  fetch(begin);
  weight.with_elements([&](const auto* all) {
    const auto* own = all + int64_t(group) * inputs * outputs;
#pragma unroll 4
    for (int i = threadIdx.x; i < inputs * outputs; i += kThreads) {
      by_input[i] = convert<float>(own[transposed ? i : i % outputs * inputs + i / outputs]);
    }
  });
  __syncthreads();
  if (slot >= slots) return;
  for (int64_t first = begin; first < shape.rows; first += step) {
    const In* own = x + first * pitch + group * inputs;
    const int last = smaller<int64_t>(shape.rows - first, 4) - 1;
    fetch(first + step);
    float sums[4][4] = {};
    for (int k = 0; k < inputs; k += 4) {
      float values[4][4], weights[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) load_widened(own + smaller(r, last) * pitch + k, values[r]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load_widened(by_input + (k + i) * outputs + column, weights);
#pragma unroll
        for (int cell = 0; cell < 16; ++cell) {
          float& sum = sums[cell / 4][cell % 4];
          sum = fmaf(values[cell / 4][i], weights[cell % 4], sum);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if (r <= last)
        store_narrowed(out + ((first + r) * shape.groups + group) * outputs + column, sums[r]);
    }
  }
}

// `partial_sums` is [blocks, groups, outputs, inputs]. A block's threads form teams that each cover
// the weight, and take rows in turn.
template <typename Grad, typename In>
__global__ void __launch_bounds__(kThreads, 2)
    correlate(Shape shape, const Grad* __restrict__ grad, const In* __restrict__ x,
              float* partial_sums) {
  __shared__ alignas(16) float by_team[kMostWeights];
  const int inputs = shape.inputs, size = inputs * shape.outputs, tiles = size / 16;
  const int teams = kThreads / tiles, team = threadIdx.x / tiles, tile = threadIdx.x % tiles;
  const int input = tile % (inputs / 4) * 4, output = tile / (inputs / 4) * 4;
  if (team < teams) {
    const int step = gridDim.x * teams;
    const int64_t first = int64_t(blockIdx.x) * teams + team,
                  at = first * shape.groups + blockIdx.y;
    const int grad_step = step * shape.groups * shape.outputs,
              x_step = step * shape.groups * inputs;
    grad += at * shape.outputs + output, x += at * inputs + input;
    float sums[4][4] = {};
    const auto add = [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      float slopes[kRows][4], values[kRows][4];
#pragma unroll
      for (int r = 0; r < kRows; ++r, grad += grad_step, x += x_step) {
        load_widened(grad, slopes[r]);
        load_widened(x, values[r]);
      }
#pragma unroll
      for (int i = 0; i < 16 * kRows; ++i) {
        float& sum = sums[i / 4 % 4][i % 4];
        sum = fmaf(slopes[i / 16][i / 4 % 4], values[i / 16][i % 4], sum);
      }
    };
    int64_t left = shape.rows - first;
    for (; left > 3 * step; left -= 4 * step) add(std::integral_constant<int, 4>{});
    for (; left > 0; left -= step) add(std::integral_constant<int, 1>{});
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_narrowed(by_team + team * size + (output + i) * inputs + input, sums[i]);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += kThreads) {
    float sum = 0;
    for (int other = 0; other < teams; ++other) sum += by_team[other * size + i];
    partial_sums[(int64_t(blockIdx.x) * shape.groups + blockIdx.y) * size + i] = sum;
  }
}

// One warp for each of `size` numbers.
__global__ void add_blocks(const float* partial_sums, int blocks, int size, AnyFloats out) {
  const int i = (blockIdx.x * kThreads + threadIdx.x) / 32;
  if (i >= size) return;
  float sum = 0;
#pragma unroll 4
  for (int block = lane_id(); block < blocks; block += 32)
    sum += partial_sums[int64_t(block) * size + i];
  sum = warp_sum(sum);
  if (lane_id() == 0) out.set(i, sum);
}

template <typename Body>
void dispatch_pair(const Array& first, const Array& second, Body&& body) {
  TS3D_REQUIRE(is_aligned(first.data) && is_aligned(second.data));
  dispatch_floating(first.dtype, [&](auto a) {
    dispatch_floating(second.dtype, [&](auto b) {
      using A = typename decltype(a)::type;
      using B = typename decltype(b)::type;
      if constexpr (sizeof(A) < 8 && sizeof(B) < 8) {
        body(first.as<A>(), second.as<B>());
      } else {
        require(false, "float64 is not supported");
      }
    });
  });
}

// The weight is [outputs, inputs], or has groups first. The rows hold their groups side by side.
Shape shape_of(const Array& x, const Array& weight, const Array& out) {
  TS3D_REQUIRE(weight.dims == 2 || weight.dims == 3);
  const int64_t groups = weight.dims == 3 ? weight.size(0) : 1, rows = x.size(0);
  const int64_t outputs = weight.size(weight.dims - 2), inputs = weight.size(weight.dims - 1);
  TS3D_REQUIRE(weight.numel() > 0 && groups <= 1024 && inputs * outputs <= kMostWeights);
  TS3D_REQUIRE(inputs % 4 == 0 && outputs % 4 == 0);
  TS3D_REQUIRE(x.numel() == rows * groups * inputs && out.numel() == rows * groups * outputs);
  return {rows, int(groups), int(inputs), int(outputs)};
}

int blocks_for(const Context& context, const Shape& shape) {
  const int64_t resident = 2 * context.multiprocessors / shape.groups;
  return larger<int64_t>(smaller(resident, ceil_div(shape.rows, 64)), 1);
}

void run_multiply(const Context& context, const Shape& shape, const Array& x, const Array& weight,
                  bool transposed, const Array& out) {
  const dim3 grid(blocks_for(context, shape), shape.groups);
  dispatch_pair(x, out, [&](auto* in, auto* result) {
    using In = std::remove_pointer_t<decltype(in)>;
    using Out = std::remove_pointer_t<decltype(result)>;
    launch(context, multiply<In, Out>, grid, kThreads, 0, shape, in,
           AnyFloats(weight, weight.numel()), transposed, result);
  });
}

}  // namespace

void narrow_linear(const Context& context, Array x, Array weight, Array out) {
  run_multiply(context, shape_of(x, weight, out), x, weight, false, out);
}
TS3D_EXPORT(narrow_linear);

// `x_grad` may be left out. Returns 0, or the size that the workspace must have.
int64_t narrow_linear_grad(const Context& context, Array grad, Array x, Array weight, Array x_grad,
                           Array weight_grad, Array workspace) {
  const Shape shape = shape_of(x, weight, grad);
  const int blocks = blocks_for(context, shape), size = int(weight.numel());
  const auto lay_out = [&](Workspace& pieces) {
    return pieces.take<float>(int64_t(blocks) * size);
  };
  if (const int64_t needed = bytes_missing(workspace, lay_out)) return needed;
  Workspace pieces(workspace);
  float* partial_sums = lay_out(pieces);
  TS3D_REQUIRE(weight_grad && (!x_grad || x_grad.numel() == x.numel()));
  if (x_grad) {
    run_multiply(context, {shape.rows, shape.groups, shape.outputs, shape.inputs}, grad, weight,
                 true, x_grad);
  }
  dispatch_pair(grad, x, [&](auto* slopes, auto* in) {
    using Grad = std::remove_pointer_t<decltype(slopes)>;
    using In = std::remove_pointer_t<decltype(in)>;
    launch(context, correlate<Grad, In>, dim3(blocks, shape.groups), kThreads, 0, shape, slopes, in,
           partial_sums);
  });
  launch(context, add_blocks, ceil_div(size, kThreads / 32), kThreads, 0, partial_sums, blocks,
         size, AnyFloats(weight_grad, size));
  return 0;
}
TS3D_EXPORT(narrow_linear_grad);

}  // namespace ts3d
