// A counting sort with atomics, one thread a pair. Pairs reach their bin in any order, so each then
// finds its place by counting the earlier ones there. Neighbouring threads read the same bin.
// The steps share one launch, since the host takes longer to launch one than it runs.
#include "boxes/pairs_by_bin.h"
#include "core/block.cuh"
#include "core/grid.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 1024;

struct Regrouping {
  PairsByBin lists;
  const int32_t *targets, *sources;
  int64_t source_count;
  int32_t most;
  int32_t* ranks;
};

// The blocks take a warp's worth in turn, so that they share a crowded bin.
template <typename Body>
__device__ __forceinline__ void for_each_in_grid(int block, int64_t count, Body&& body) {
  const int64_t first = (threadIdx.x / 32 * gridDim.x + block) * 32 + lane_id();
  for (int64_t i = first; i < count; i += gridDim.x * kThreads) body(i);
}

// The first pair to have reached a bin reserves room for all.
__device__ void reserve_bins(int block, const PairsByBin& lists, const int32_t* targets) {
  __shared__ int32_t block_first;
  const auto for_each_led_bin = [&](auto&& body) {
    for_each_in_grid(block, lists.pair_count, [&](int64_t pair) {
      if (lists.arrivals[pair] == 0) body(lists.bins[targets[pair]]);
    });
  };
  int32_t own = 0, total;
  for_each_led_bin([&](PairsByBin::Bin& bin) { own += bin.count; });
  int32_t next = block_exclusive_scan(own, total);
  if (threadIdx.x == 0) block_first = atomicAdd(lists.taken, total);
  __syncthreads();
  for_each_led_bin(
      [&](PairsByBin::Bin& bin) { bin.first = block_first + next, next += bin.count; });
}

// How many of `others` are below `pair`, or any number from `most` up.
__device__ int32_t rank_among(const int32_t* others, int32_t count, int32_t pair, int32_t most) {
  int32_t rank = 0, i = 0;
  for (; i <= count - 32 && rank < most; i += 32) {
#pragma unroll
    for (int j = 0; j < 32; ++j) rank += others[i + j] < pair;
  }
  const int32_t end = rank < most ? count : i;
#pragma unroll 4
  for (; i < end; ++i) rank += others[i] < pair;
  return rank;
}

__global__ void __launch_bounds__(kThreads, 1) regroup(const Regrouping p, int slot) {
  const Grid grid(slot);
  if (grid.is_late()) return;
  const PairsByBin& lists = p.lists;
  const auto for_each = [](int64_t count, auto body) {
    return [=](int block) { for_each_in_grid(block, count, body); };
  };
  grid.step([&](int block) {
    if (block == 0 && threadIdx.x == 0) *lists.taken = 0;
    for_each_in_grid(block, lists.bin_count, [&](int64_t bin) { lists.bins[bin] = {0, 0}; });
  });
  grid.step(for_each(lists.pair_count, [&](int64_t pair) {
    const uint32_t target = p.targets[pair];
    const bool valid = target < lists.bin_count && uint32_t(p.sources[pair]) < p.source_count;
    lists.arrivals[pair] = valid ? atomicAdd(&lists.bins[target].count, 1) : -1;
  }));
  grid.step([&](int block) { reserve_bins(block, lists, p.targets); });
  grid.step(for_each(lists.pair_count, [&](int64_t pair) {
    const int32_t arrival = lists.arrivals[pair];
    if (arrival >= 0) lists.unordered[lists.bins[p.targets[pair]].first + arrival] = int32_t(pair);
  }));
  grid.finish(for_each(*lists.taken, [&](int64_t position) {
    const int32_t pair = lists.unordered[position];
    const PairsByBin::Bin bin = lists.bins[p.targets[pair]];
    const int32_t rank = rank_among(lists.unordered + bin.first, bin.count, pair, p.most);
    if (rank < p.most) lists.members[bin.first + rank] = {pair, p.sources[pair]};
    if (p.ranks) p.ranks[pair] = smaller(rank, p.most);
  }));
}

}  // namespace

void PairsByBin::fill(const Context& context, const int32_t* targets, const int32_t* sources,
                      int64_t source_count, int32_t most, int32_t* ranks) const {
  const int blocks = resident_blocks(context, reinterpret_cast<const void*>(regroup), kThreads, 0);
  launch_in_steps(context, regroup, blocks, kThreads, 0,
                  Regrouping{*this, targets, sources, source_count, most, ranks});
}

}  // namespace ts3d
