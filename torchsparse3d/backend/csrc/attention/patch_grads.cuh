// The gradient of attention with heads of 16 channels, in groups of up to 1,024 rows.
//
// The exponentials bound such heads, so this kernel takes each once. A block owns a whole group and
// one head. The queries and their float32 gradients stay in shared memory, and a warp keeps 64 keys
// and their gradients in registers. The warps pass eight runs of queries round in a ring, so no two
// add to the same one at a time and the sums have a fixed order.
#pragma once

#include "attention/tiles.cuh"

namespace ts3d::attention {

constexpr int kPatchRows = 1024, kPatchWarps = 8, kPatchThreads = 32 * kPatchWarps;
constexpr int kKeyTiles = 4, kWarpKeys = 16 * kKeyTiles;

// A row is two pieces of 16 bytes. Every other four rows swap them, which avoids bank conflicts.
struct PatchRows {
  uint4 pieces[kPatchRows][2];

  __device__ uint4& at(int row, int piece) { return pieces[row][piece ^ (row >> 2 & 1)]; }

  // 16 rows as right operands of `mma`: to be summed over channels, and over rows.
  __device__ void load(int first, uint32_t (&by_channel)[4], uint32_t (&by_row)[4]) {
    const int lane = threadIdx.x % 32;
    const uint32_t base = shared_address(pieces[first]);
    const auto offset = [&](int row, int piece) {
      return 32 * row + 16 * (piece ^ (row >> 2 & 1));
    };
    load_matrices<false>(by_channel, base + offset(lane / 16 * 8 + lane % 8, lane / 8 % 2));
    load_matrices<true>(by_row, base + offset(lane % 16, lane / 16));
  }
};

struct PatchMemory {
  PatchRows queries, out_grads;
  float4 statistics[kPatchRows / 2];  // of two queries: both log sums, then minus both means
  float4 query_grads[kPatchRows / 16][2][32];  // as `mma` leaves them in each lane
};

// Of an 8 x 8 matrix that a warp holds.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
#if __CUDA_ARCH__ >= 800
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
#endif
  return pair;
}

// sums += a x b, all 16 x 16.
template <typename T>
__device__ __forceinline__ void multiply_add(float (&sums)[2][4], const uint32_t (&a)[4],
                                             const uint32_t (&b)[4]) {
  mma<T>(sums[0], a[0], a[1], a[2], a[3], b[0], b[1]);
  mma<T>(sums[1], a[0], a[1], a[2], a[3], b[2], b[3]);
}

// Fills the shared memory for positions `begin` to `end`. The rows past them get no weight.
template <typename T>
__device__ void stage_queries(const Problem<T, 16>& p, int head, int begin, int end,
                              PatchMemory& memory) {
  constexpr int kPasses = 2 * kPatchRows / kPatchThreads;
  const int piece = threadIdx.x % 2;
  const auto row_in = [](int pass) { return int(pass * kPatchThreads + threadIdx.x) / 2; };
  uint4 queries[kPasses] = {}, outs[kPasses] = {}, out_grads[kPasses] = {};
  int64_t rows[kPasses];
  float log_sums[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int position = begin + row_in(pass);
    rows[pass] = position < end ? p.groups.order[position] : -1;
    log_sums[pass] = position < end ? p.log_sums[head * p.groups.rows + position] : INFINITY;
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto load = [&](Head<const T> from) {
      return reinterpret_cast<const uint4*>(from.first + rows[pass] * from.step)[piece];
    };
    if (rows[pass] < 0) continue;
    queries[pass] = load(p.part(p.qkv, head, 0, 3));
    outs[pass] = load(p.part(p.out, head, 0, 1));
    out_grads[pass] = load(p.part(p.out_grad, head, 0, 1));
  }
  for (int i = threadIdx.x; i < 4 * kPatchRows; i += kPatchThreads)
    memory.query_grads[i / 64][i / 32 % 2][i % 32] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = row_in(pass);
    const uint4 a = outs[pass], b = out_grads[pass];
    memory.queries.at(row, piece) = queries[pass];
    memory.out_grads.at(row, piece) = b;
    float mean = dot_of_pairs<T>(a.x, b.x) + dot_of_pairs<T>(a.y, b.y) + dot_of_pairs<T>(a.z, b.z) +
                 dot_of_pairs<T>(a.w, b.w);
    mean += __shfl_xor_sync(kFullWarp, mean, 1);
    reinterpret_cast<float*>(&memory.statistics[row / 2])[2 * piece + row % 2] =
        piece ? -mean : log_sums[pass];
  }
}

// Writes a lane's share of one row of a 16 x 16 result, or adds it to what is there.
template <typename T>
__device__ __forceinline__ void store_row(Head<T> to, int64_t row, const float (&sums)[2][4],
                                          int half, float factor, bool adds) {
  uint32_t* pairs = reinterpret_cast<uint32_t*>(to.first + row * to.step) + threadIdx.x % 4;
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const uint32_t before = adds ? pairs[4 * j] : 0;
    const T* old = reinterpret_cast<const T*>(&before);
    pairs[4 * j] = packed<T>(fmaf(sums[j][2 * half], factor, float(old[0])),
                             fmaf(sums[j][2 * half + 1], factor, float(old[1])));
  }
}

// 16 keys and values as left operands, with their gradients.
template <typename T>
struct KeyTile {
  uint32_t keys[4], values[4], turned_keys[4];
  int rows[2];  // this lane's
  float key_grads[2][4], value_grads[2][4];

  // Rows past the end repeat the last one, so that their weights are finite. They are never stored.
  __device__ void load(const Problem<T, 16>& p, int head, int first, int end) {
    const int position = first + threadIdx.x % 32 / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows[half] = int(p.groups.order[smaller(position + 8 * half, end - 1)]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int part) {
        const Head<const T> from = p.part(p.qkv, head, part, 3);
        const T* row = from.first + rows[i % 2] * from.step;
        return reinterpret_cast<const uint32_t*>(row)[i / 2 * 4 + threadIdx.x % 4];
      };
      keys[i] = pair(1), values[i] = pair(2);
      turned_keys[i] = position + i % 2 * 8 < end ? keys[i] : 0;
      key_grads[0][i] = key_grads[1][i] = value_grads[0][i] = value_grads[1][i] = 0;
    }
  }
};

// Takes a warp's keys through the 16 queries from `first` on.
template <typename T>
__device__ __forceinline__ void meet_queries(KeyTile<T> (&tiles)[kKeyTiles], PatchMemory& memory,
                                             int first, float scale) {
  const int lane = threadIdx.x % 32;
  uint32_t queries[2][4], out_grads[2][4];
  memory.queries.load(first, queries[0], queries[1]);
  memory.out_grads.load(first, out_grads[0], out_grads[1]);
  const float4 statistics[2] = {memory.statistics[first / 2 + lane % 4],
                                memory.statistics[first / 2 + 4 + lane % 4]};
  float query_grads[2][4];
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const float4 sums = memory.query_grads[first / 16][j][lane];
    query_grads[j][0] = sums.x, query_grads[j][1] = sums.y;
    query_grads[j][2] = sums.z, query_grads[j][3] = sums.w;
  }
#pragma unroll
  for (KeyTile<T>& tile : tiles) {
    float scores[2][4] = {}, grads[2][4];  // [keys, queries]
#pragma unroll
    for (int i = 0; i < 8; ++i)
      grads[i / 4][i % 4] = i % 2 ? statistics[i / 4].w : statistics[i / 4].z;
    multiply_add<T>(scores, tile.keys, queries[0]);
    multiply_add<T>(grads, tile.values, out_grads[0]);
    uint32_t weights[4], score_grads[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float *score = &scores[i / 2][i % 2 * 2], *grad = &grads[i / 2][i % 2 * 2];
      const float left = fast_exp2(fmaf(score[0], scale, -statistics[i / 2].x));
      const float right = fast_exp2(fmaf(score[1], scale, -statistics[i / 2].y));
      weights[i] = packed<T>(left, right);
      score_grads[i] = packed<T>(left * grad[0], right * grad[1]);
    }
    multiply_add<T>(tile.value_grads, weights, out_grads[1]);
    multiply_add<T>(tile.key_grads, score_grads, queries[1]);
    const uint32_t turned[4] = {transposed(score_grads[0]), transposed(score_grads[2]),
                                transposed(score_grads[1]), transposed(score_grads[3])};
    multiply_add<T>(query_grads, turned, tile.turned_keys);
  }
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const float* sums = query_grads[j];
    memory.query_grads[first / 16][j][lane] = {sums[0], sums[1], sums[2], sums[3]};
  }
}

// The gradients of the keys that the group has borrowed are added to those already written.
template <typename T>
__device__ void differentiate_group(const Problem<T, 16>& p, int head, int group,
                                    PatchMemory& memory) {
  const int begin = int(p.groups.query_starts[group]), end = int(p.groups.query_starts[group + 1]);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int run = int(round_up(ceil_div(end - begin, kPatchWarps), 16));
  stage_queries(p, head, begin, end, memory);

  for (int keys = int(p.groups.key_starts[group]); keys < end; keys += kPatchWarps * kWarpKeys) {
    const int first_key = keys + warp * kWarpKeys;
    KeyTile<T> tiles[kKeyTiles];
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i) tiles[i].load(p, head, first_key + 16 * i, end);
#pragma unroll
    for (int i = 0; i < 4 * kKeyTiles; ++i)
      tiles[i / 4].turned_keys[i % 4] = transposed(tiles[i / 4].turned_keys[i % 4]);
#pragma unroll 1
    for (int turn = 0; turn < kPatchWarps; ++turn) {
      __syncthreads();
      const int first = (warp + turn) % kPatchWarps * run;
      const int last = first_key < end ? smaller(first + run, end - begin) : first;
#pragma unroll 2
      for (int query = first; query < last; query += 16)
        meet_queries(tiles, memory, query, p.scale * kLog2E);
    }
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      const KeyTile<T>& tile = tiles[i / 2];
      const int row = tile.rows[i % 2], position = first_key + 8 * i + lane / 4;
      const bool is_borrowed = position < begin;
      if (position >= end) continue;
      store_row(p.part(p.qkv_grad, head, 1, 3), row, tile.key_grads, i % 2, p.scale, is_borrowed);
      store_row(p.part(p.qkv_grad, head, 2, 3), row, tile.value_grads, i % 2, 1.f, is_borrowed);
    }
  }

  constexpr int kRows = kPatchRows / 8 / kPatchWarps;  // a lane's
  const auto query_in = [&](int i) {
    return 16 * (i / 2 * kPatchWarps + warp) + i % 2 * 8 + lane / 4;
  };
  int rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    rows[i] = begin + query_in(i) < end ? int(p.groups.order[begin + query_in(i)]) : -1;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const auto& tile = memory.query_grads[i / 2 * kPatchWarps + warp];
    const float4 a = tile[0][lane], b = tile[1][lane];
    const float sums[2][4] = {{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}};
    if (rows[i] >= 0)
      store_row(p.part(p.qkv_grad, head, 0, 3), rows[i], sums, i % 2, p.scale, false);
  }
  __syncthreads();
}

// A group that borrows keys is left to the block of the one that lends them. A sample's last groups
// are the ones that do, so the grid runs backwards, and such long blocks do not start last.
template <typename T>
__global__ void __launch_bounds__(kPatchThreads, 1) patch_grads(Problem<T, 16> p) {
  extern __shared__ uint4 patch_memory[];
  const Groups& groups = p.groups;
  const auto borrows = [&](int group) {
    return group < groups.count && groups.key_starts[group] < groups.query_starts[group];
  };
  const int head = blockIdx.x % groups.heads;
  int group = int(groups.count) - 1 - blockIdx.x / groups.heads;
  if (borrows(group) || groups.query_starts[group] >= groups.query_starts[group + 1]) return;
  do {
    differentiate_group(p, head, group, *reinterpret_cast<PatchMemory*>(patch_memory));
  } while (borrows(++group));
}

// Short groups would leave most of a block idle.
inline bool suits_patch_grads(const Context& context, const Groups& groups, int64_t longest) {
  return longest <= kPatchRows && 2 * groups.rows > kPatchRows * groups.count &&
         shared_memory_limit(context) >= int(sizeof(PatchMemory));
}

template <typename T>
void launch_patch_grads(const Context& context, const Problem<T, 16>& p) {
  launch(context, patch_grads<T>, unsigned(p.groups.count * p.groups.heads), kPatchThreads,
         sizeof(PatchMemory), p);
}

}  // namespace ts3d::attention
