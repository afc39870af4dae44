// Lists of (source row, target bin) pairs, the form in which points and voxels meet RoIs.
//
// Each source is searched twice: to count its pairs, and to write them. The list is then in source
// order, as gradients need it, and pairs_by_bin.h gives the order for pooling. Both directions thus
// add in a fixed order, however many sources share a bin.
#pragma once

#include "boxes/roi_kernels.h"
#include "core/device_memory.h"
#include "core/host_sum.h"

#ifdef __CUDACC__
#include "core/block.cuh"
#else
#include "boxes/box_grid_cpu.h"
#endif

namespace ts3d {

// The workspace of a search, which is kept from its first pass to its second.
struct PairSearch {
#ifdef __CUDACC__
  static constexpr int kLanes = 8;  // threads that share a source, each with every 8th RoI
#else
  static constexpr int kLanes = 1;
#endif
  static constexpr int kBlock = 256, kSampleSlots = 256, kBytesPerRoi = 256;

  struct Tally {
    int64_t pairs, fault;
    uint32_t blocks_done;
  };
  // Bounds the RoIs of the samples that share a slot. It is tight if they come sample by sample.
  struct SampleRois {
    int32_t first_from_end, end;
  };

  int64_t source_count, roi_count, threads;
  Tally* tally;
  SampleRois* samples;
  int64_t *group_totals, *block_totals;  // pairs of every kBlock blocks, and of every block
  int32_t* counts;                       // [threads]
  void* rois;                            // room for the RoIs, as the search wants to read them

  PairSearch(Workspace&& workspace, int64_t source_count, int64_t roi_count)
      : source_count(source_count),
        roi_count(roi_count),
        threads(source_count * kLanes),
        tally(workspace.take<Tally>(1)),
        samples(workspace.take<SampleRois>(kSampleSlots)),
        group_totals(workspace.take<int64_t>(ceil_div(threads, kBlock * kBlock))),
        block_totals(workspace.take<int64_t>(threads / kBlock + 1)),
        counts(workspace.take<int32_t>(threads)),
        rois(workspace.take<uint8_t>(roi_count * kBytesPerRoi)) {
    TS3D_REQUIRE(source_count <= INT32_MAX && roi_count <= INT32_MAX - 1024);
  }

  // `sample` is -1 for a RoI that is at fault.
  TS3D_HD void note(int64_t roi, int64_t sample) const {
    if (sample < 0) tally->fault = 1;
    SampleRois& bounds = samples[uint64_t(sample) % kSampleSlots];
    raise_to(&bounds.first_from_end, int32_t(roi_count - roi));
    raise_to(&bounds.end, int32_t(roi + 1));
  }

  // The RoIs that may hold a position.
#ifdef __CUDACC__
  template <typename T>
  TS3D_HD RoiRange rois_of(int64_t sample, const T*, int lane) const {
    const SampleRois bounds = samples[uint64_t(sample) % kSampleSlots];
    return {int(roi_count) - bounds.first_from_end + lane, bounds.end, kLanes};
  }
#else
  template <typename T>
  BoxGrid::Candidates rois_of(int64_t sample, const T* position, int) const {
    return grid->at(sample, position);
  }

  const BoxGrid* grid = nullptr;  // during a pass
#endif
};

#ifdef __CUDACC__
// One block, so that it can do its own clearing.
template <typename Prepare>
__global__ void __launch_bounds__(512) note_rois(PairSearch state, Prepare prepare) {
  int64_t* sums = &state.tally->pairs;
  for (int i = threadIdx.x; sums + i < state.block_totals; i += blockDim.x) sums[i] = 0;
  __syncthreads();
  for (int roi = threadIdx.x; roi < state.roi_count; roi += blockDim.x)
    state.note(roi, prepare(roi));
}
#endif

// Starts the first pass. `prepare(roi)` returns the RoI's sample, or -1 for a fault.
template <typename Prepare>
void begin_search(const Context& context, const PairSearch& state, Prepare prepare) {
#ifdef __CUDACC__
  launch(context, note_rois<Prepare>, 1, 512, 0, state, prepare);
#else
  clear(context, state.tally, state.block_totals);
  for (int64_t roi = 0; roi < state.roi_count; ++roi) state.note(roi, prepare(roi));
#endif
}

template <typename Weight>
struct PairList {
  int64_t count;
  int64_t* offsets;  // [sources + 1]
  int32_t *targets, *sources;
  Weight* weights;  // or null

  template <typename Search>
  TS3D_HD void write(const Search& search, int64_t thread, int64_t next, int64_t end) const {
    const int64_t source = thread / PairSearch::kLanes;
    end = smaller(end, count);
    if (next < 0 || next >= end) return;
    search(source, int(thread % PairSearch::kLanes), [&](int32_t target, auto weight) {
      if (next >= end) return;
      targets[next] = target, sources[next] = int32_t(source);
      if (weights) weights[next] = Weight(weight);
      ++next;
    });
  }
};

// The first pass's `emit`. A search may also add to `count` itself.
struct PairCounter {
  int32_t count = 0;

  TS3D_HD void operator()(int32_t, double) { ++count; }
};

template <typename Search>
TS3D_HD int64_t count_pairs_of(const PairSearch& state, const Search& search, int64_t thread) {
  PairCounter counter;
  search(thread / PairSearch::kLanes, int(thread % PairSearch::kLanes), counter);
  return state.counts[thread] = counter.count;
}

#ifdef __CUDACC__
// The last block to finish tells the host the `result`.
template <typename Search>
__global__ void __launch_bounds__(PairSearch::kBlock)
    count_pairs(PairSearch state, Search search, volatile int64_t* result) {
  const int64_t thread = int64_t(blockIdx.x) * PairSearch::kBlock + threadIdx.x;
  const int64_t total =
      block_sum<int64_t>(thread < state.threads ? count_pairs_of(state, search, thread) : 0);
  if (threadIdx.x != 0) return;
  state.block_totals[blockIdx.x] = total;
  for (int64_t* sum : {&state.tally->pairs, state.group_totals + blockIdx.x / PairSearch::kBlock}) {
    if (total) atomicAdd(reinterpret_cast<unsigned long long*>(sum), total);
  }
  __threadfence();
  if (atomicAdd(&state.tally->blocks_done, 1) + 1 < gridDim.x || !result) return;
  __threadfence();
  const volatile PairSearch::Tally* tally = state.tally;
  *result = tally->fault ? -1 : tally->pairs;
}

template <typename Search, typename Weight>
__global__ void __launch_bounds__(PairSearch::kBlock)
    write_pairs(PairSearch state, Search search, PairList<Weight> list) {
  constexpr int kBlock = PairSearch::kBlock;
  const int64_t thread = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  const unsigned group = blockIdx.x / kBlock, block = group * kBlock + threadIdx.x;
  int64_t earlier = block < blockIdx.x ? state.block_totals[block] : 0, total;
  for (unsigned i = threadIdx.x; i < group; i += kBlock) earlier += state.group_totals[i];
  const int32_t own = thread < state.threads ? state.counts[thread] : 0;
  // One scan does both sums, which are below 2^31: of the blocks before, and within this one.
  const int64_t within = block_exclusive_scan(earlier << 32 | own, total) & UINT32_MAX;
  const int64_t first = (total >> 32) + within;
  if (thread % PairSearch::kLanes == 0 && thread <= state.threads) {
    list.offsets[thread / PairSearch::kLanes] = first;
  }
  list.write(search, thread, first, first + own);
}
#endif

// `search(source, lane, emit)` calls `emit(target, weight)` for each pair. Without `targets` this
// is the first pass, which waits for the GPU and returns the number of pairs, or -1 for a fault.
template <typename Weight, typename Search>
int64_t list_pairs(const Context& context, const PairSearch& state, Search search,
                   const Array& offsets, const Array& targets, const Array& sources,
                   const Array& weights) {
#ifndef __CUDACC__
  const BoxGrid grid = search.grid();
  search.state.grid = &grid;
#endif
  if (!targets) {
#ifdef __CUDACC__
    const int64_t blocks = larger<int64_t>(ceil_div(state.threads, PairSearch::kBlock), 1);
    HostSum total(context, 1);
    launch(context, count_pairs<Search>, blocks, PairSearch::kBlock, 0, state, search,
           total.parts());
    return total.wait();
#else
    for_each(context, state.threads, [&](int64_t i) { count_pairs_of(state, search, i); }, 512);
    for (int64_t i = 0; i < state.threads; ++i) state.tally->pairs += state.counts[i];
    return state.tally->fault ? -1 : state.tally->pairs;
#endif
  }
  const int64_t count = targets.numel();
  TS3D_REQUIRE(count <= INT32_MAX);
  const PairList<Weight> list{count, offsets.as<int64_t>({state.source_count + 1}),
                              targets.as<int32_t>({count}), sources.as<int32_t>({count}),
                              weights.optional<Weight>({count})};
#ifdef __CUDACC__
  const int64_t blocks = state.threads / PairSearch::kBlock + 1;
  launch(context, write_pairs<Search, Weight>, blocks, PairSearch::kBlock, 0, state, search, list);
#else
  int64_t* starts = list.offsets;
  starts[0] = 0;
  for (int64_t i = 0; i < state.threads; ++i) starts[i + 1] = starts[i] + state.counts[i];
  const auto write = [&](int64_t i) { list.write(search, i, starts[i], starts[i + 1]); };
  for_each(context, state.threads, write, 512);
#endif
  return count;
}

}  // namespace ts3d
