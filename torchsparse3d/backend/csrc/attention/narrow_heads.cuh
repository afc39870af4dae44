// Attention for heads of 16 channels, whose time goes to the exponentials and not the products.
//
// The work is split as in attention.cu, and all else is taken off each score's way. A row's maximum
// only keeps its weights in range, so it is raised only for a tile in which one overflows. The
// tensor cores sum the weights, as a product with ones. In float16 a quarter of the exponentials is
// a polynomial, which runs beside the special function unit.
#pragma once

#include <cfloat>

#include "attention/tiles.cuh"

namespace ts3d::attention {

// A weight starts at up to 2^kLift, since the polynomial gives 0 below 2^-14.
constexpr float kLift = 5, kMostTotal = 1e18f;

// 2^x of two scores in float16, to 8e-4. Each comes as (16 - x) / 31, saturated to [0, 1], so a NaN
// or too large a one gives infinity.
__device__ __forceinline__ uint32_t exp2_by_polynomial(float first, float second) {
  // From 256 on a float's last bit is 2^-15: this leaves x + 15 in the low half, as fixed point.
  const auto fixed = [](float x) { return __float_as_uint(fmaf(x, -31.f / 32, 256 + 31.f / 32)); };
  const uint32_t both = __byte_perm(fixed(first), fixed(second), 0x5410);
  const uint32_t powers = both & 0x7c007c00;
  uint32_t mantissas;
  asm("lop3.b32 %0, %1, 0x03ff03ff, %2, 0xea;" : "=r"(mantissas) : "r"(both), "r"(0x3c003c00));
  const __half2 m = reinterpret_cast<const __half2&>(mantissas);
  __half2 value = __float2half2_rn(0.0776978f);
  value = __hfma2(value, m, __float2half2_rn(-0.00749588f));
  value = __hfma2(value, m, __float2half2_rn(0.478271f));
  value = __hfma2(value, m, __float2half2_rn(0.451416f));
  value = __hmul2(value, reinterpret_cast<const __half2&>(powers));
  return reinterpret_cast<const uint32_t&>(value);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    attend_narrow(const __grid_constant__ Operands<T> p) {
  const Groups& groups = p.groups;
  const float scale = p.scale;
  wait_for_previous_kernel();
  allow_next_kernel();
  constexpr int D = 16, kKeys = 128, kOwn = kOwnTiles<D>, kSteps = kKeys / 16;
  constexpr int kPassRows = kThreads / 4, kPasses = kKeys / kPassRows;
  constexpr int kRowBytes = 80;  // a key, its value, and padding that spreads rows over the banks
  __shared__ uint4 tiles[2][kKeys * kRowBytes / 16];
  const Share<D> share(groups);
  if (share.block_begin >= share.group_end) return;
  const int width = groups.heads * D, lane = threadIdx.x % 32, end = share.group_end;
  const auto stage_at = [&](int stage) {
    return shared_address(tiles) + stage * int(sizeof tiles[0]);
  };

  // Four lanes copy a row. Its number is read a tile earlier, so that no warp waits for it. The
  // last row fills up the last tile.
  const T* source = p.qkv + (1 + lane / 2 % 2) * width + share.head * D + lane % 2 * 8;
  const uint32_t row_bytes = 3 * width * sizeof(T);
  uint32_t next_rows[kPasses];
  const auto look_up = [&](int first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int position = smaller<int>(first + pass * kPassRows + threadIdx.x / 4, end - 1);
      next_rows[pass] = uint32_t(__ldg(groups.order + position));
    }
  };
  const auto fetch = [&](int stage, int first) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int place = (pass * kPassRows + threadIdx.x / 4) * kRowBytes + lane % 4 * 16;
      copy_piece(stage_at(stage) + place,
                 reinterpret_cast<const char*>(source) + uint64_t(next_rows[pass]) * row_bytes,
                 true);
    }
    look_up(first + kKeys);
  };
  const int begin = int(groups.key_starts[share.group]);
  look_up(begin);
  const OwnRows<D> queries(groups, share, Head<const T>{p.qkv + share.head * D, 3 * width});

  struct State {
    Sums<D> sums;
    float totals[kOwn][4] = {};  // as `mma` leaves them: each of a lane's two rows twice
  } state;
  float shifts[2 * kOwn];  // a weight is 2^(scale * score + shift)
#pragma unroll
  for (float& shift : shifts) shift = FLT_MAX;

  // `whole` is known at compile time, which keeps the masks out of the usual tile.
  const auto for_each_step = [&](int stage, int rows, auto whole, auto use) {
    const uint32_t keys =
        stage_at(stage) + (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
#pragma unroll(whole ? kSteps : 1)
    for (int step = 0; step < (whole ? kSteps : (rows + 15) / 16); ++step) {
      uint32_t b[4];
      load_matrices<false>(b, keys + 16 * step * kRowBytes);
      Scores<D> scores;
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        const uint32_t* a = queries.at[i / 2][0];
        mma<T>(scores.at[i / 2][i % 2], a[0], a[1], a[2], a[3], b[i % 2 * 2], b[i % 2 * 2 + 1]);
      }
      scores.for_each([&](float& score, int, int, int column) {
        if (!whole && 16 * step + column >= rows) score = -INFINITY;
      });
      use(scores, step);
    }
  };
  const auto lower_shifts = [&](int stage, int rows, auto whole) {
    float highest[2 * kOwn];
#pragma unroll
    for (float& most : highest) most = -INFINITY;
    for_each_step(stage, rows, whole, [&](Scores<D>& scores, int) {
      scores.for_each([&](float score, int tile, int half, int) {
        highest[2 * tile + half] = fmaxf(highest[2 * tile + half], score);
      });
    });
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) {
      float most = fmaxf(highest[i], __shfl_xor_sync(kFullWarp, highest[i], 1));
      most = fmaxf(most, __shfl_xor_sync(kFullWarp, most, 2));
      const float shift = fminf(shifts[i], fmaf(most, -scale, kLift));
      const float decay = fast_exp2(shift - shifts[i]);
      shifts[i] = shift;
      state.totals[i / 2][i % 2 * 2] *= decay;
      state.sums.update_row(i / 2, i % 2, [&](float sum) { return sum * decay; });
    }
  };
  const auto with_tile = [&](int stage, int rows, auto whole) {
    State next = state;
    const uint32_t values = stage_at(stage) + lane % 16 * kRowBytes + 32 + lane / 16 * 16;
    const uint32_t ones = packed<T>(1, 1);
    for_each_step(stage, rows, whole, [&](Scores<D>& scores, int step) {
      uint32_t b[4];
      load_matrices<true>(b, values + 16 * step * kRowBytes);
#pragma unroll
      for (int tile = 0; tile < kOwn; ++tile) {
        uint32_t a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float *pair = &scores.at[tile][i / 2][i % 2 * 2], shift = shifts[2 * tile + i % 2];
          const auto gap = [&](float score) {
            return __saturatef(fmaf(score, scale * (-1.f / 31), (16 - shift) * (1.f / 31)));
          };
          const auto weight = [&](float score) { return fast_exp2(fmaf(score, scale, shift)); };
          a[i] = std::is_same_v<T, __half> && whole && i == 3
                     ? exp2_by_polynomial(gap(pair[0]), gap(pair[1]))
                     : packed<T>(weight(pair[0]), weight(pair[1]));
        }
        mma<T>(next.sums.at[tile][0], a[0], a[1], a[2], a[3], b[0], b[1]);
        mma<T>(next.sums.at[tile][1], a[0], a[1], a[2], a[3], b[2], b[3]);
        mma<T>(next.totals[tile], a[0], a[1], a[2], a[3], ones, ones);
      }
    });
    return next;
  };
  bool has_shifts = false;
  const auto add_tile = [&](int stage, int rows, auto whole) {
#pragma unroll 1
    for (bool is_fitted = !has_shifts;; is_fitted = true) {
      if (is_fitted) lower_shifts(stage, rows, whole);
      const State next = with_tile(stage, rows, whole);
      float total = 0;
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) total += next.totals[i / 2][i % 2 * 2];
      if (is_fitted || __all_sync(kFullWarp, total < kMostTotal)) {
        state = next;
        break;
      }
    }
    has_shifts = true;
  };
  stream_tiles<kKeys>(begin, end, fetch, [&](int stage, int rows) {
    if (share.warp_begin >= end) return;
    rows == kKeys ? add_tile(stage, rows, std::true_type{})
                  : add_tile(stage, rows, std::false_type{});
  });

#pragma unroll
  for (int i = 0; i < 2 * kOwn; ++i) {
    const float total = state.totals[i / 2][i % 2 * 2], inverse = 1 / total;
    state.sums.update_row(i / 2, i % 2, [&](float value) { return value * inverse; });
    const int position = share.position(i / 2, i % 2);
    if (position < end && lane % 4 == 0)
      p.log_sums[share.head * groups.rows + position] = __log2f(total) - shifts[i];
  }
  state.sums.store(groups, share, Head<T>{p.out + share.head * D, width}, 1.f);
}

}  // namespace ts3d::attention
