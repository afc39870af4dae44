// What the attention kernels share.
//
// Rows are taken in a sorted `order`, in which each group is a run. A block owns a piece of one
// group and one head, and keeps it in registers as tensor-core operands. The rows that it attends
// to, or that attend to it, stream through shared memory. Both are gathered straight from the
// unsorted features, so no sorted copy is ever made.
#pragma once

#include "core/binding.h"
#include "core/mma.cuh"
#include "core/staging.cuh"

namespace ts3d::attention {

constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kTileRows = 64;  // of the streamed side
constexpr float kLog2E = 1.4426950408889634f;

// Narrow heads leave registers for two tiles of 16 rows a warp, which halves the shared loads.
template <int D>
constexpr int kOwnTiles = D <= 32 ? 2 : 1;
template <int D>
constexpr int kBlockRows = 16 * kOwnTiles<D> * kWarps;

// Group g's queries are query_starts[g] to query_starts[g + 1], and its keys run from
// key_starts[g] to the same end. Only keys of the group before it can be borrowed.
struct Groups {
  const int64_t *order, *query_starts, *key_starts;
  int64_t rows, count;
  int heads, pieces;  // `pieces` blocks serve the longest group

  Groups(const Array& order, const Array& query_starts, const Array& key_starts, int64_t heads)
      : order(order.as<int64_t>({order.size(0)})),
        query_starts(query_starts.as<int64_t>({key_starts.size(0) + 1})),
        key_starts(key_starts.as<int64_t>({key_starts.size(0)})),
        rows(order.size(0)),
        count(key_starts.size(0)),
        heads(int(heads)),
        pieces(0) {
    TS3D_REQUIRE(rows <= INT32_MAX - 1024);
  }

  unsigned plan_blocks(int64_t longest, int block_rows) {
    pieces = int(ceil_div(longest, block_rows));
    require(double(count) * pieces * heads <= INT32_MAX, "too many groups for one attention call");
    return unsigned(count * pieces * heads);
  }
};

// A block's and a warp's share. Heads come first, as they read neighbouring bytes.
template <int D>
struct Share {
  int head, group, group_begin, group_end, block_begin, warp_begin;

  __device__ explicit Share(const Groups& groups) {
    const unsigned piece = blockIdx.x / groups.heads;
    head = blockIdx.x % groups.heads;
    group = piece / groups.pieces;
    group_begin = int(groups.query_starts[group]);
    group_end = int(groups.query_starts[group + 1]);
    const int offset = piece % groups.pieces * kBlockRows<D>;
    block_begin = group_begin + smaller(offset, group_end - group_begin);
    warp_begin = block_begin + threadIdx.x / 32 * 16 * kOwnTiles<D>;
  }

  // Of the rows that this lane holds, in tile `tile`; `half` is 0 or 1.
  __device__ int position(int tile, int half) const {
    return warp_begin + 16 * tile + 8 * half + threadIdx.x % 32 / 4;
  }
};

// One head of one of q, k, v or the output: D channels at `first + row * step`.
template <typename T>
struct Head {
  T* first;
  int64_t step;
};

template <typename T>
__device__ __forceinline__ uint32_t packed(float a, float b) {
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(a, b);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(a, b);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Over the four lanes that hold one row.
__device__ __forceinline__ float row_sum(float x) {
  x += __shfl_xor_sync(kFullWarp, x, 1);
  return x + __shfl_xor_sync(kFullWarp, x, 2);
}

// A warp's rows as left operands of `mma`. Rows past the group's end are zeros.
template <int D>
struct OwnRows {
  uint32_t at[kOwnTiles<D>][D / 16][4];

  template <typename T>
  __device__ OwnRows(const Groups& groups, const Share<D>& share, Head<const T> head) {
#pragma unroll
    for (int i = 0; i < 2 * kOwnTiles<D>; ++i) {
      const int position = share.position(i / 2, i % 2);
      const bool present = position < share.group_end;
      const T* row = head.first + (present ? groups.order[position] : 0) * head.step;
      const uint32_t* pairs = reinterpret_cast<const uint32_t*>(row) + threadIdx.x % 4;
#pragma unroll
      for (int j = 0; j < D / 8; ++j) {
        at[i / 2][j / 2][j % 2 * 2 + i % 2] = present ? pairs[4 * j] : 0;
      }
    }
  }
};

// A warp's rows of a result, as `mma` leaves them.
template <int D>
struct Sums {
  float at[kOwnTiles<D>][D / 8][4] = {};

  // Applies `function` to the values of one of this lane's rows.
  template <typename Function>
  __device__ void update_row(int tile, int half, Function function) {
#pragma unroll
    for (int j = 0; j < D / 4; ++j) {
      float& value = at[tile][j / 2][2 * half + j % 2];
      value = function(value);
    }
  }

  template <typename T>
  __device__ void store(const Groups& groups, const Share<D>& share, Head<T> head, float factor) {
#pragma unroll
    for (int i = 0; i < 2 * kOwnTiles<D>; ++i) {
      const int position = share.position(i / 2, i % 2);
      if (position >= share.group_end) continue;
      T* row = head.first + groups.order[position] * head.step;
      uint32_t* pairs = reinterpret_cast<uint32_t*>(row) + threadIdx.x % 4;
#pragma unroll
      for (int j = 0; j < D / 8; ++j) {
        const float* pair = &at[i / 2][j][i % 2 * 2];
        pairs[4 * j] = packed<T>(pair[0] * factor, pair[1] * factor);
      }
    }
  }
};

// Scores of a warp's rows against 16 streamed ones.
template <int D>
struct Scores {
  float at[kOwnTiles<D>][2][4] = {};

  // Calls `visit(value, tile, half, column)` for each that this lane holds.
  template <typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8 * kOwnTiles<D>; ++i) {
      const int column = i / 4 % 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      visit(at[i / 8][i / 4 % 2][i % 4], i / 8, i / 2 % 2, column);
    }
  }
};

// Streamed rows in shared memory. The padding spreads eight rows over all the banks.
template <typename T, int D>
struct alignas(16) Tile {
  T at[kTileRows][D + 8];

  // Starts to copy rows `begin` and on, with zeros from `end` on.
  __device__ void fetch(const Groups& groups, Head<const T> head, int begin, int end) {
#pragma unroll
    for (int pass = 0; pass < kTileRows * (D / 8) / kThreads; ++pass) {
      const int i = pass * kThreads + threadIdx.x, row = i / (D / 8), column = i % (D / 8) * 8;
      const bool present = begin + row < end;
      const T* source = head.first + (present ? __ldg(groups.order + begin + row) : 0) * head.step;
      copy_piece(address(row, column), source + column, present);
    }
  }

  // scores += own x transposed rows `first` to `first + 16`.
  __device__ void score(Scores<D>& scores, const OwnRows<D>& own, int first) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < D / 16; ++k) {
      uint32_t b[4];
      load_matrices<false>(b, address(first + lane / 16 * 8 + lane % 8, 16 * k + lane / 8 % 2 * 8));
#pragma unroll
      for (int i = 0; i < 2 * kOwnTiles<D>; ++i) {
        const uint32_t* a = own.at[i / 2][k];
        mma<T>(scores.at[i / 2][i % 2], a[0], a[1], a[2], a[3], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
    }
  }

  // sums += weights x rows `first` to `first + 16`.
  __device__ void accumulate(Sums<D>& sums, const Scores<D>& weights, int first) const {
    const int lane = threadIdx.x % 32;
    uint32_t a[kOwnTiles<D>][4];
#pragma unroll
    for (int i = 0; i < 4 * kOwnTiles<D>; ++i) {
      const float* pair = &weights.at[i / 4][i / 2 % 2][i % 2 * 2];
      a[i / 4][i % 4] = packed<T>(pair[0], pair[1]);
    }
#pragma unroll
    for (int n = 0; n < D / 16; ++n) {
      uint32_t b[4];
      load_matrices<true>(b, address(first + lane % 16, 16 * n + lane / 16 * 8));
#pragma unroll
      for (int i = 0; i < 2 * kOwnTiles<D>; ++i) {
        const uint32_t* own = a[i / 2];
        mma<T>(sums.at[i / 2][2 * n + i % 2], own[0], own[1], own[2], own[3], b[i % 2 * 2],
               b[i % 2 * 2 + 1]);
      }
    }
  }

 private:
  __device__ uint32_t address(int row, int column) const {
    return shared_address(&at[row][column]);
  }
};

// Takes rows `begin` to `end` a tile at a time, fetching the next while `use` reads the last.
// `fetch(stage, first)` and `use(stage, rows)` get 0 or 1. The whole block must call it.
template <int kRows = kTileRows, typename Fetch, typename Use>
__device__ __forceinline__ void stream_tiles(int begin, int end, Fetch fetch, Use use) {
  fetch(0, begin);
  for (int stage = 0; begin < end; begin += kRows, stage ^= 1) {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    if (begin + kRows < end) fetch(stage ^ 1, begin + kRows);
    use(stage, smaller(end - begin, kRows));
  }
  __syncthreads();
}

// What the forward kernels read and write. `scale` includes log2(e).
template <typename T>
struct Operands {
  Groups groups;
  const T* qkv;
  float scale;
  T* out;
  float* log_sums;
};

// What the gradient's kernels read and write.
template <typename T, int D>
struct Problem {
  Groups groups;
  const T *qkv, *out, *out_grad;
  const float* log_sums;
  float* means;  // [heads, rows]: out . out_grad, the softmax's mean of its weights' gradients
  T* qkv_grad;
  float scale;

  template <typename Element>
  __device__ Head<Element> part(Element* base, int head, int part, int parts) const {
    const int64_t width = int64_t(groups.heads) * D;
    return {base + part * width + head * D, parts * width};
  }
};

template <typename T>
__device__ __forceinline__ float dot_of_pairs(uint32_t a, uint32_t b) {
  const T *x = reinterpret_cast<const T*>(&a), *y = reinterpret_cast<const T*>(&b);
  return float(x[0]) * float(y[0]) + float(x[1]) * float(y[1]);
}

// Calls `body(Type<T>, std::integral_constant<int, D>)` for qkv [rows, 3, heads, D].
template <typename Body>
void dispatch_heads(const Context& context, const Array& qkv, Body&& body) {
  TS3D_REQUIRE(architecture(context) >= 80 && is_aligned(qkv.data));
  const auto by_width = [&](auto type) {
    if (qkv.size(3) == 16) return body(type, std::integral_constant<int, 16>{});
    if (qkv.size(3) == 32) return body(type, std::integral_constant<int, 32>{});
    body(type, std::integral_constant<int, 64>{});
  };
  qkv.dtype == DType::Float16 ? by_width(Type<__half>{}) : by_width(Type<__nv_bfloat16>{});
}

}  // namespace ts3d::attention
