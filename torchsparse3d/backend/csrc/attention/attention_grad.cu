// The gradient of attention, in two kernels that each compute the softmax again (see tiles.cuh).
//
// In the first a block owns queries and streams keys; in the second it owns keys and streams
// queries. Every result has one owner, so there are no atomic sums and no float32 copy of it.
// Long patches of the narrowest heads take one kernel instead: see patch_grads.cuh.
#include "attention/patch_grads.cuh"

namespace ts3d::attention {
namespace {

// Calls `step(first, whole)` for each 16 rows of a tile; `whole` is known at compile time.
template <typename Step>
__device__ __forceinline__ void for_each_step(int rows, Step step) {
  if (rows == kTileRows) {
#pragma unroll
    for (int first = 0; first < kTileRows; first += 16) step(first, std::true_type{});
  } else {
    for (int first = 0; first < rows; first += 16) step(first, std::false_type{});
  }
}

template <int D, typename Visit>
__device__ __forceinline__ void multiply(Scores<D>& grads, const Scores<D>& weights, Visit mean) {
  int i = 0;
  grads.for_each([&](float& grad, int tile, int half, int column) {
    grad = (grad - mean(tile, half, column)) * weights.at[i / 8][i / 4 % 2][i % 4];
    ++i;
  });
}

template <typename T, int D>
__global__ void __launch_bounds__(kThreads) query_grads(Problem<T, D> p) {
  constexpr int kOwn = kOwnTiles<D>;
  __shared__ Tile<T, D> keys[2], values[2];
  const Groups& groups = p.groups;
  const Share<D> share(groups);
  if (share.block_begin >= share.group_end) return;
  const OwnRows<D> queries(groups, share, p.part(p.qkv, share.head, 0, 3));
  const OwnRows<D> out_grads(groups, share, p.part(p.out_grad, share.head, 0, 1));
  const OwnRows<D> outs(groups, share, p.part(p.out, share.head, 0, 1));
  float log_sums[kOwn][2], means[kOwn][2];
#pragma unroll
  for (int i = 0; i < 2 * kOwn; ++i) {
    float dot = 0;
#pragma unroll
    for (int j = 0; j < D / 8; ++j) {
      const int slot = j % 2 * 2 + i % 2;
      dot += dot_of_pairs<T>(outs.at[i / 2][j / 2][slot], out_grads.at[i / 2][j / 2][slot]);
    }
    means[i / 2][i % 2] = dot = row_sum(dot);
    const int position = share.position(i / 2, i % 2);
    const int64_t place = share.head * groups.rows + position;
    log_sums[i / 2][i % 2] = position < share.group_end ? p.log_sums[place] : 0;
    if (position < share.group_end && threadIdx.x % 4 == 0) p.means[place] = dot;
  }

  Sums<D> sums;
  const float scale = p.scale * kLog2E;
  stream_tiles(
      int(groups.key_starts[share.group]), share.group_end,
      [&](int stage, int first) {
        keys[stage].fetch(groups, p.part(p.qkv, share.head, 1, 3), first, share.group_end);
        values[stage].fetch(groups, p.part(p.qkv, share.head, 2, 3), first, share.group_end);
      },
      [&](int stage, int rows) {
        if (share.warp_begin >= share.group_end) return;
        for_each_step(rows, [&](int first, auto whole) {
          Scores<D> weights, grads;
          keys[stage].score(weights, queries, first);
          values[stage].score(grads, out_grads, first);
          weights.for_each([&](float& score, int tile, int half, int column) {
            score = fast_exp2(fmaf(score, scale, -log_sums[tile][half]));
            if (!whole && first + column >= rows) score = 0;
          });
          multiply(grads, weights, [&](int tile, int half, int) { return means[tile][half]; });
          keys[stage].accumulate(sums, grads, first);
        });
      });
  sums.store(groups, share, p.part(p.qkv_grad, share.head, 0, 3), p.scale);
}

template <typename T, int D>
__global__ void __launch_bounds__(kThreads, D == 16 ? 4 : 2) key_and_value_grads(Problem<T, D> p) {
  __shared__ Tile<T, D> queries[2], out_grads[2];
  __shared__ float2 statistics[2][kTileRows];  // each query's log sum and mean
  const Groups& groups = p.groups;
  const Share<D> share(groups);
  if (share.block_begin >= share.group_end) return;
  const OwnRows<D> keys(groups, share, p.part(p.qkv, share.head, 1, 3));
  const OwnRows<D> values(groups, share, p.part(p.qkv, share.head, 2, 3));
  Sums<D> key_sums, value_sums;
  const float scale = p.scale * kLog2E;

  // The next group may borrow some of these keys. Its queries come first, and what they gave to
  // the other keys is then dropped.
  const int next = share.group + 1;
  const int first_lent = next < groups.count ? int(groups.key_starts[next]) : share.group_end;
  const bool lends = first_lent < smaller(share.group_end, share.block_begin + kBlockRows<D>);
  for (int group = share.group + lends; group >= share.group; --group) {
    const int end = int(groups.query_starts[group + 1]);
    stream_tiles(
        int(groups.query_starts[group]), end,
        [&](int stage, int first) {
          queries[stage].fetch(groups, p.part(p.qkv, share.head, 0, 3), first, end);
          out_grads[stage].fetch(groups, p.part(p.out_grad, share.head, 0, 1), first, end);
          if (threadIdx.x >= kTileRows) return;
          const int position = first + threadIdx.x;
          const int64_t place = share.head * groups.rows + position;
          statistics[stage][threadIdx.x] =
              position < end ? float2{p.log_sums[place], p.means[place]} : float2{INFINITY, 0};
        },
        [&](int stage, int rows) {
          if (share.warp_begin >= share.group_end) return;
          for_each_step(rows, [&](int first, auto) {
            const float2* own = statistics[stage] + first;
            Scores<D> weights, grads;
            queries[stage].score(weights, keys, first);
            out_grads[stage].score(grads, values, first);
            weights.for_each([&](float& score, int, int, int column) {
              score = fast_exp2(fmaf(score, scale, -own[column].x));
            });
            multiply(grads, weights, [&](int, int, int column) { return own[column].y; });
            out_grads[stage].accumulate(value_sums, weights, first);
            queries[stage].accumulate(key_sums, grads, first);
          });
        });
#pragma unroll
    for (int i = 0; i < 2 * kOwnTiles<D>; ++i) {
      if (group != next || share.position(i / 2, i % 2) >= first_lent) continue;
      key_sums.update_row(i / 2, i % 2, [](float) { return 0.f; });
      value_sums.update_row(i / 2, i % 2, [](float) { return 0.f; });
    }
  }
  key_sums.store(groups, share, p.part(p.qkv_grad, share.head, 1, 3), p.scale);
  value_sums.store(groups, share, p.part(p.qkv_grad, share.head, 2, 3), 1.f);
}

// The arguments up to `log_sums` are those of `attention`. `means` is a workspace like it.
void attention_grad(const Context& context, Array qkv, Array order, Array query_starts,
                    Array key_starts, int64_t longest, double scale, Array out, Array log_sums,
                    Array out_grad, Array means, Array qkv_grad) {
  const int64_t heads = qkv.size(2);
  Groups groups(order, query_starts, key_starts, heads);
  TS3D_REQUIRE(is_aligned(out.data) && is_aligned(out_grad.data) && is_aligned(qkv_grad.data));
  dispatch_heads(context, qkv, [&](auto type, auto width) {
    using T = typename decltype(type)::type;
    constexpr int D = decltype(width)::value;
    const unsigned blocks = groups.plan_blocks(longest, kBlockRows<D>);
    const Problem<T, D> problem{groups,
                                qkv.as<T>({groups.rows, 3, heads, D}),
                                out.as<T>({groups.rows, heads, D}),
                                out_grad.as<T>({groups.rows, heads, D}),
                                log_sums.as<float>({heads, groups.rows}),
                                means.as<float>({heads, groups.rows}),
                                qkv_grad.as<T>({groups.rows, 3, heads, D}),
                                float(scale)};
    if constexpr (D == 16) {
      if (suits_patch_grads(context, groups, longest)) return launch_patch_grads(context, problem);
    }
    launch(context, query_grads<T, D>, blocks, kThreads, 0, problem);
    launch(context, key_and_value_grads<T, D>, blocks, kThreads, 0, problem);
  });
}
TS3D_EXPORT(attention_grad);

}  // namespace
}  // namespace ts3d::attention
