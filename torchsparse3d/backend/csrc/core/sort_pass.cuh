// One pass of a stable radix sort, inside a kernel in steps (grid.cuh) of `kThreads` threads.
//
// A block owns a fixed run of items, and a segment of consecutive blocks sorts on its own. Each
// warp takes a contiguous part of the block's items, and thread d keeps the books for digit d.
#pragma once

#include "core/block.cuh"
#include "core/grid.cuh"

namespace ts3d {

struct SortPass {
  static constexpr int kAhead = 4;  // loads in flight
  static constexpr int kThreads = 512, kWarps = kThreads / 32;
  static constexpr int kDigitBits = 9, kDigits = 1 << kDigitBits;
  static constexpr int kSegmentBlocks = 66;  // at most, since each reads the others' histograms
  static_assert(kDigits == kThreads);

  int32_t* histograms;  // [blocks, kDigits]
  int segment_blocks;
  int2 *from, *to;          // (key, row); no key is negative
  int shift, share, count;  // `share` is each block's items, a multiple of kWarps

  // Sorts `from` by the digit at `shift`. First, `prepare(block)` may write that block's items.
  template <typename Prepare>
  __device__ __forceinline__ void run(const Grid& grid, Prepare prepare) {
    grid.step([&](int block) {
      prepare(block);
      histograms[block * kDigits + threadIdx.x] = count_digits(block);
    });
    grid.step([&](int block) {
      if (!grid.is_whole()) count_digits(block);
      scatter(block);
    });
    int2* sorted = to;
    to = from;
    from = sorted;
  }

 private:
  static __device__ auto& shared_cursors() {
    __shared__ int32_t cursors[kWarps][kDigits];
    return cursors;
  }

  // Returns how often the block has this thread's digit, and leaves each warp's start in `cursors`.
  __device__ int32_t count_digits(int block) const {
    auto& cursors = shared_cursors();
    const int warp = threadIdx.x / 32, digit = threadIdx.x;
    for (int w = 0; w < kWarps; ++w) cursors[w][digit] = 0;
    __syncthreads();
    for (int64_t i = begin_in(block) + lane_id(), end = end_in(block); i < end; i += 32 * kAhead) {
      int keys[kAhead];
#pragma unroll
      for (int j = 0; j < kAhead; ++j) keys[j] = i + 32 * j < end ? from[i + 32 * j].x : -1;
#pragma unroll
      for (int key : keys) {
        if (key >= 0) atomicAdd(&cursors[warp][key >> shift & (kDigits - 1)], 1);
      }
    }
    __syncthreads();
    int32_t in_block = 0;
    for (int w = 0; w < kWarps; ++w) {
      const int32_t own = cursors[w][digit];
      cursors[w][digit] = in_block;
      in_block += own;
    }
    return in_block;
  }

  __device__ int64_t begin_in(int block) const {
    return int64_t(block) * share + threadIdx.x / 32 * (share / kWarps);
  }
  __device__ int64_t end_in(int block) const {
    return smaller<int64_t>(begin_in(block) + share / kWarps, count);
  }

  __device__ void scatter(int own_block) const {
    auto& cursors = shared_cursors();
    const int warp = threadIdx.x / 32, digit = threadIdx.x;
    const int first_block = own_block / segment_blocks * segment_blocks;
    const int last_block = smaller<int>(first_block + segment_blocks, gridDim.x);
    int32_t in_segment = 0, in_earlier_blocks = 0, total;
    for (int first = first_block; first < last_block; first += kSegmentBlocks / 2) {
      const int32_t* amounts = histograms + first * kDigits + digit;
#pragma unroll
      for (int i = 0; i < kSegmentBlocks / 2; ++i) {
        const int32_t amount = i < last_block - first ? amounts[i * kDigits] : 0;
        in_segment += amount;
        in_earlier_blocks += i < own_block - first ? amount : 0;
      }
    }
    const int32_t start = block_exclusive_scan(in_segment, total) + in_earlier_blocks;
    for (int w = 0; w < kWarps; ++w) cursors[w][digit] += start;
    __syncthreads();

    int2* segment = to + int64_t(first_block) * share;
    const int64_t end = end_in(own_block);
    const auto item_at = [&](int64_t i) { return i < end ? from[i] : int2{-1, 0}; };
    int2 next = item_at(begin_in(own_block) + lane_id());
    for (int64_t base = begin_in(own_block); base < end; base += 32) {
      const int2 item = next;
      const bool present = item.x >= 0;
      next = item_at(base + 32 + lane_id());
      const int own_digit = present ? item.x >> shift & (kDigits - 1) : -1;
      const unsigned peers = __match_any_sync(kFullWarp, own_digit);
      const int ahead = __popc(peers & ((1u << lane_id()) - 1));
      if (present) segment[cursors[warp][own_digit] + ahead] = item;
      __syncwarp();
      if (present && ahead == 0) cursors[warp][own_digit] += __popc(peers);
      __syncwarp();
    }
  }
};

}  // namespace ts3d
