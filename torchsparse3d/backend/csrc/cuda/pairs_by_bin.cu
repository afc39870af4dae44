// A counting sort with atomics, one thread a pair. Pairs reach their bin in any order, so each then
// finds its place by counting the earlier ones there. Neighbouring threads read the same bin.
#include "common/device_memory.h"
#include "common/latency.h"
#include "common/pairs_by_bin.h"
#include "cuda/block.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 256;

// The first pair to have reached a bin reserves room for all.
__global__ void reserve_bins(PairsByBin lists, const int32_t* targets) {
  __shared__ int32_t block_first;
  const int64_t pair = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const bool leads = pair < lists.pair_count && lists.arrivals[pair] == 0;
  int32_t total;
  const int32_t before = block_exclusive_scan(leads ? lists.bins[targets[pair]].count : 0, total);
  if (threadIdx.x == 0) block_first = atomicAdd(lists.taken, total);
  __syncthreads();
  if (leads) lists.bins[targets[pair]].first = block_first + before;
}

}  // namespace

void PairsByBin::fill(const Context& context, const int32_t* targets, const int32_t* sources,
                      int64_t source_count, int32_t most, int32_t* ranks) const {
  const PairsByBin lists = *this;
  const auto arrive = TS3D_LAMBDA(int64_t pair) {
    const uint32_t target = targets[pair];
    const bool valid = target < lists.bin_count && uint32_t(sources[pair]) < source_count;
    lists.arrivals[pair] = valid ? atomicAdd(&lists.bins[target].count, 1) : -1;
  };
  const auto enter = TS3D_LAMBDA(int64_t pair) {
    const int32_t arrival = lists.arrivals[pair];
    if (arrival >= 0) lists.unordered[lists.bins[targets[pair]].first + arrival] = int32_t(pair);
  };
  const auto settle = TS3D_LAMBDA(int64_t position) {
    if (position >= *lists.taken) return;
    const int32_t pair = lists.unordered[position];
    const Bin bin = lists.bins[targets[pair]];
    const int32_t* others = lists.unordered + bin.first;
    int32_t rank = 0, i = 0;
    for (; i <= bin.count - 32 && rank < most; i += 32) {
#pragma unroll
      for (int j = 0; j < 32; ++j) rank += others[i + j] < pair;
    }
    const int32_t end = rank < most ? bin.count : i;
#pragma unroll 4
    for (; i < end; ++i) rank += others[i] < pair;
    if (rank < most) lists.members[bin.first + rank] = {pair, sources[pair]};
    if (ranks) ranks[pair] = smaller(rank, most);
  };
  clear(context, taken, members);
  for_each(context, pair_count, arrive);
  launch(context, reserve_bins, ceil_div(pair_count, kThreads), kThreads, 0, lists, targets);
  for_each(context, pair_count, enter);
  for_each_with<56>(context, pair_count, settle, 1);
}

}  // namespace ts3d
