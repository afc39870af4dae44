// Softmax attention within groups of rows, for heads of 16, 32 or 64 channels in 16 bits.
//
// A block owns queries and streams their keys and values, with a running maximum and sum, so no
// score is stored (see tiles.cuh). Heads this narrow spend their time on the exponentials, so
// scores are kept in base 2 and cost one fused multiply-add and one ex2 each. Heads of 16 channels
// go further, in narrow_heads.cuh.
#include "attention/kernels.h"
#include "attention/narrow_heads.cuh"

namespace ts3d::attention {
namespace {

template <typename T, int D>
__global__ void __launch_bounds__(kThreads, 3) attend(const __grid_constant__ Operands<T> p) {
  const Groups& groups = p.groups;
  const float scale = p.scale;
  wait_for_previous_kernel();
  constexpr int kOwn = kOwnTiles<D>, kSteps = kTileRows / 16;
  __shared__ Tile<T, D> keys[2], values[2];
  const Share<D> share(groups);
  if (share.block_begin >= share.group_end) return;
  const int64_t width = int64_t(groups.heads) * D;
  const auto part = [&](int i) {
    return Head<const T>{p.qkv + i * width + share.head * D, 3 * width};
  };
  const OwnRows<D> queries(groups, share, part(0));
  Sums<D> sums;
  float top[kOwn][2], total[kOwn][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * kOwn; ++i) top[i / 2][i % 2] = -INFINITY;

  // `whole` is known at compile time, which keeps the masks out of the usual tile.
  const auto add_tile = [&](int stage, int rows, auto whole) {
    Scores<D> scores[kSteps];
    float highest[kOwn][2], shift[kOwn][2];
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) highest[i / 2][i % 2] = top[i / 2][i % 2];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (!whole && 16 * step >= rows) break;
      keys[stage].score(scores[step], queries, 16 * step);
      scores[step].for_each([&](float& score, int tile, int half, int column) {
        if (!whole && 16 * step + column >= rows) score = -INFINITY;
        highest[tile][half] = fmaxf(highest[tile][half], score);
      });
    }
#pragma unroll
    for (int i = 0; i < 2 * kOwn; ++i) {
      float most = highest[i / 2][i % 2];
      most = fmaxf(most, __shfl_xor_sync(kFullWarp, most, 1));
      most = fmaxf(most, __shfl_xor_sync(kFullWarp, most, 2));
      // The rounded products are subtracted, so that the decay undoes the last shift exactly.
      const float decay = fast_exp2(top[i / 2][i % 2] * scale - most * scale);
      top[i / 2][i % 2] = most;
      shift[i / 2][i % 2] = -most * scale;
      total[i / 2][i % 2] *= decay;
      sums.update_row(i / 2, i % 2, [&](float sum) { return sum * decay; });
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (!whole && 16 * step >= rows) break;
      scores[step].for_each([&](float& score, int tile, int half, int) {
        score = fast_exp2(fmaf(score, scale, shift[tile][half]));
        total[tile][half] += score;
      });
      values[stage].accumulate(sums, scores[step], 16 * step);
    }
  };
  stream_tiles(
      int(groups.key_starts[share.group]), share.group_end,
      [&](int stage, int first) {
        keys[stage].fetch(groups, part(1), first, share.group_end);
        values[stage].fetch(groups, part(2), first, share.group_end);
      },
      [&](int stage, int rows) {
        if (share.warp_begin >= share.group_end) return;
        rows == kTileRows ? add_tile(stage, rows, std::true_type{})
                          : add_tile(stage, rows, std::false_type{});
      });

#pragma unroll
  for (int i = 0; i < 2 * kOwn; ++i) {
    const float sum = row_sum(total[i / 2][i % 2]), inverse = 1 / sum;
    sums.update_row(i / 2, i % 2, [&](float value) { return value * inverse; });
    const int position = share.position(i / 2, i % 2);
    if (position < share.group_end && threadIdx.x % 4 == 0) {
      p.log_sums[share.head * groups.rows + position] = top[i / 2][i % 2] * scale + __log2f(sum);
    }
  }
  sums.store(groups, share, Head<T>{p.out + share.head * D, width}, 1.f);
}

}  // namespace

void attention(const Context& context, Array qkv, Array order, Array query_starts, Array key_starts,
               int64_t longest, double scale, Array out, Array log_sums) {
  const int64_t heads = qkv.size(2);
  Groups groups(order, query_starts, key_starts, heads);
  TS3D_REQUIRE(scale > 0 && is_aligned(out.data) && heads < 1 << 20);
  dispatch_heads(context, qkv, [&](auto type, auto width) {
    using T = typename decltype(type)::type;
    constexpr int D = decltype(width)::value;
    const unsigned blocks = groups.plan_blocks(longest, kBlockRows<D>);
    const Operands<T> p{groups, qkv.as<const T>({groups.rows, 3, heads, D}), float(scale * kLog2E),
                        out.as<T>({groups.rows, heads, D}),
                        log_sums.as<float>({heads, groups.rows})};
    const auto kernel = [] {
      if constexpr (D == 16) {
        return attend_narrow<T>;
      } else {
        return attend<T, D>;
      }
    }();
    if (blocks) launch_early(context, kernel, blocks, kThreads, 0, p);
  });
}
TS3D_EXPORT(attention);

// Whether this build has the kernels for the device of `like`.
int64_t can_attend(const Context& context, Array like) { return architecture(context) >= 80; }
TS3D_EXPORT(can_attend);

}  // namespace ts3d::attention
