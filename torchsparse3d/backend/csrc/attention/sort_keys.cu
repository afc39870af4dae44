// A stable radix sort of curve keys in one launch, where torch's takes about twenty.
//
// It sorts only by the bits in which the keys differ, which a CUDA graph cannot know on the host.
// The keys stay where they are, and the row numbers move. In each pass a warp counts the digits of
// its run of positions, the blocks exchange their counts, and the warp walks its run again. Its
// time goes to those waits, so several curves are sorted side by side, one in each row of the grid.
#include "core/binding.h"
#include "core/block.cuh"
#include "core/grid.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 1024, kWarps = kThreads / 32, kMostBlocks = 128;
constexpr int kBits = 8, kDigits = 1 << kBits;

struct Parameters {
  const uint64_t* keys;  // [2, capacity]
  int capacity;
  const int32_t* count;
  int64_t* order;
  int32_t* rows[2];        // [capacity] each: the order before and after a pass
  int32_t* block_counts;   // [blocks, kDigits]
  uint32_t* block_varied;  // [blocks, 4]
};

struct Curves {
  Parameters at[kMostGridRows];
};

// The bits in which any key differs from the first, as four words from the lowest on.
__device__ void find_varied_bits(const Parameters& p, const Grid& grid, int rows,
                                 uint32_t (&varied)[4]) {
  if (threadIdx.x < 4) varied[threadIdx.x] = 0;
  __syncthreads();
  grid.step([&](int block) {
    uint64_t own[2] = {};
    for (int row = block * kThreads + threadIdx.x; row < rows; row += gridDim.x * kThreads) {
      own[0] |= p.keys[row] ^ p.keys[0];
      own[1] |= p.keys[int64_t(p.capacity) + row] ^ p.keys[p.capacity];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bits = warp_or(uint32_t(own[i / 2] >> i % 2 * 32));
      if (lane_id() == 0) atomicOr(&varied[i], bits);
    }
    __syncthreads();
    if (threadIdx.x < 4) p.block_varied[4 * block + threadIdx.x] = varied[threadIdx.x];
  });
  if (threadIdx.x < 4 * gridDim.x) atomicOr(&varied[threadIdx.x % 4], p.block_varied[threadIdx.x]);
  __syncthreads();
}

using Counts = int[kWarps][kDigits];

// Turns each warp's count of each digit into the position of its first row with that digit.
__device__ void place_digits(const Parameters& p, int block, Counts& counts) {
  __shared__ int earlier[kDigits], all[kDigits];  // in the blocks before this one, and in all
  const int digit = threadIdx.x % kDigits;
  if (threadIdx.x < kDigits) earlier[digit] = all[digit] = 0;
  __syncthreads();
  int before = 0, sum = 0;
#pragma unroll 8
  for (int other = threadIdx.x / kDigits; other < gridDim.x; other += kThreads / kDigits) {
    const int count = p.block_counts[other * kDigits + digit];
    sum += count;
    before += other < block ? count : 0;
  }
  atomicAdd(&earlier[digit], before);
  atomicAdd(&all[digit], sum);
  __syncthreads();
  int position = block_exclusive_scan(threadIdx.x < kDigits ? all[digit] : 0, sum) + earlier[digit];
  for (int warp = 0; warp < kWarps && threadIdx.x < kDigits; ++warp) {
    const int count = counts[warp][digit];
    counts[warp][digit] = position;
    position += count;
  }
  __syncthreads();
}

// Sorts by the digit that starts at `bit`. Without `from` the rows are in their own order.
__device__ void sort_by_digit(const Parameters& p, const Grid& grid, int rows, int bit,
                              const int32_t* from, int32_t* to) {
  __shared__ Counts counts;
  int* own = counts[threadIdx.x / 32];
  const int share = (rows / (gridDim.x * kThreads) + 1) * 32;
  const uint64_t* keys = p.keys + int64_t(bit / 64) * p.capacity;
  const auto row_at = [&](int position) { return from ? from[position] : position; };
  const auto digit_of = [&](int row) { return int(keys[row] >> bit % 64) & (kDigits - 1); };
  const auto begin_of = [&](int block) { return int(block * kWarps + threadIdx.x / 32) * share; };
  const auto count_digits = [&](int block) {
    for (int digit = lane_id(); digit < kDigits; digit += 32) own[digit] = 0;
    __syncwarp();
    const int begin = begin_of(block), end = smaller(begin + share, rows);
    for (int i = begin + lane_id(); i < end; i += 32) atomicAdd(&own[digit_of(row_at(i))], 1);
    __syncthreads();
  };

  grid.step([&](int block) {
    count_digits(block);
    if (threadIdx.x >= kDigits) return;
    int sum = 0;
    for (int warp = 0; warp < kWarps; ++warp) sum += counts[warp][threadIdx.x];
    p.block_counts[block * kDigits + threadIdx.x] = sum;
  });
  grid.step([&](int block) {
    if (!grid.is_whole()) count_digits(block);
    place_digits(p, block, counts);
    const int begin = begin_of(block), end = smaller(begin + share, rows);
    for (int first = begin; first < end; first += 32) {
      const bool present = first + lane_id() < end;
      const int row = present ? row_at(first + lane_id()) : 0, digit = present ? digit_of(row) : -1;
      const unsigned alike = __match_any_sync(kFullWarp, digit);
      const int rank = __popc(alike & ((1u << lane_id()) - 1));
      if (present) to[own[digit] + rank] = row;
      __syncwarp();
      if (present && rank == 0) own[digit] += __popc(alike);
      __syncwarp();
    }
  });
}

__global__ void __launch_bounds__(kThreads)
    sort_rows(const __grid_constant__ Curves curves, int slot) {
  const Parameters& p = curves.at[blockIdx.y];
  const Grid grid(slot);
  if (grid.is_late()) return;
  __shared__ uint32_t varied[4];
  const int rows = p.count ? smaller(*p.count, p.capacity) : p.capacity;
  find_varied_bits(p, grid, rows, varied);
  const int32_t* from = nullptr;
  for (int bit = 0; bit < 128; bit += kBits) {
    if ((varied[bit / 32] >> bit % 32) % kDigits == 0) continue;
    int32_t* to = from == p.rows[0] ? p.rows[1] : p.rows[0];
    sort_by_digit(p, grid, rows, bit, from, to);
    from = to;
  }
  grid.finish([&](int block) {
    for (int i = block * kThreads + threadIdx.x; i < p.capacity; i += gridDim.x * kThreads)
      p.order[i] = from && i < rows ? from[i] : i;
  });
}

// `keys` is [curves, 2, rows]: the low words and the high ones, none negative. `order` is
// [curves, rows]. Padding rows stay last.
void sort_keys(const Context& context, Array keys, Array count, Array order) {
  const int64_t curves = order.size(0), rows = order.size(1);
  TS3D_REQUIRE(rows <= INT32_MAX - 2 * kMostBlocks * kThreads && curves <= kMostGridRows);
  if (order.numel() == 0) return;
  const int most = resident_blocks(context, reinterpret_cast<const void*>(sort_rows), kThreads, 0);
  const int64_t share = smaller<int64_t>(larger<int64_t>(most / curves, 1), kMostBlocks);
  const int blocks = int(smaller(share, rows / kThreads + 1));
  const Curves all = in_scratch(context, [&](Workspace& space) {
    Curves laid_out{};
    for (int i = 0; i < curves; ++i) {
      laid_out.at[i] = {keys.as<uint64_t>({curves, 2, rows}) + 2 * i * rows,
                        int(rows),
                        count.optional<int32_t>({1}),
                        order.as<int64_t>({curves, rows}) + i * rows,
                        {space.take<int32_t>(rows), space.take<int32_t>(rows)},
                        space.take<int32_t>(blocks * kDigits),
                        space.take<uint32_t>(blocks * 4)};
    }
    return laid_out;
  });
  launch_in_steps(context, sort_rows, dim3(blocks, unsigned(curves)), kThreads, 0, all);
}
TS3D_EXPORT(sort_keys);

}  // namespace
}  // namespace ts3d
