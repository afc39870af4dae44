// Builds the voxel index in one cooperative launch: survey, then mark and scan each level, then
// emit. Every block derives the same header, so all take the same branches between grid barriers,
// and the host needs to know neither the bounding box nor the depth.
#include <cooperative_groups.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "core/block.cuh"
#include "core/event.cuh"
#include "core/host_sum.h"
#include "index/index_build.h"

namespace ts3d {
namespace {

constexpr int kThreads = 512;
constexpr int kMaxBlocks = 264;
// Blocks exchange their results through the end of the node pool: three nodes' room for a survey.
constexpr int kExchangeNodes = 4 * kMaxBlocks;
static_assert(sizeof(Survey) <= 3 * sizeof(IndexNode) && kMaxBlocks <= kThreads);

struct Parameters {
  IndexBuild build;
  Survey* surveys;           // [blocks]
  int64_t* totals;           // [blocks]
  volatile int64_t* report;  // pinned, for a copy of the header, or null
};

__device__ Survey merge_in_block(Survey own) {
  __shared__ Survey merged;
  __syncthreads();
  if (threadIdx.x == 0) merged.reset();
  __syncthreads();
  for (int i = 0; i < Survey::kFields; ++i) {
    const int32_t lowest = warp_min(own.fields[i]);
    if (lane_id() == 0) atomicMin(&merged.fields[i], lowest);
  }
  __syncthreads();
  return merged;
}

__device__ void mark(IndexNode* nodes, int32_t position, int bit) {
  // Neighbouring rows mostly set the same bit of the upper levels; one atomic serves the run.
  const uint64_t target = uint64_t(position) << 6 | bit;
  const unsigned active = __activemask();
  const unsigned earlier = active & ((1u << lane_id()) - 1);
  const uint64_t before = __shfl_sync(active, target, earlier ? 31 - __clz(earlier) : lane_id());
  if (earlier && before == target) return;
  atomicOr(reinterpret_cast<unsigned*>(&nodes[position].bits) + bit / 32, 1u << bit % 32);
}

__global__ void __launch_bounds__(kThreads, 2) build_index_kernel(const Parameters p) {
  const auto grid = cooperative_groups::this_grid();
  const IndexBuild& build = p.build;
  IndexNode* nodes = build.storage.nodes;
  const int64_t rows = build.rows.count();
  const int64_t thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;

  Survey seen;
  seen.reset();
  for (int64_t row = thread; row < rows; row += threads) build.survey(row, seen);
  for (int64_t i = thread; i < build.storage.top_capacity(); i += threads) nodes[i] = {};
  seen = merge_in_block(seen);
  if (threadIdx.x == 0) p.surveys[blockIdx.x] = seen;
  grid.sync();
  if (threadIdx.x < gridDim.x) seen = p.surveys[threadIdx.x];

  int64_t begin = 0, end = 0;
  IndexHeader header = build.plan(merge_in_block(seen), end);
  const IndexReader reader(header, build.storage);
  for (int level = 0; level < header.depth; ++level) {
    for (int64_t row = thread; row < rows; row += threads) {
      build.for_each_site(row, [&](int64_t batch, int64_t x, int64_t y, int64_t z) {
        const uint64_t key = reader.key(batch, x, y, z);
        mark(nodes, reader.descend(key, level), reader.bit(key, level));
      });
    }
    grid.sync();

    const int64_t share = (uint32_t(end - begin) + uint32_t(threads) - 1) / uint32_t(threads);
    const int64_t first = begin + thread * share, last = smaller(first + share, end);
    int64_t own = 0, in_block, children;
    for (int64_t i = first; i < last; ++i) own += count_bits(nodes[i].bits);
    int64_t position = block_exclusive_scan(own, in_block);
    if (threadIdx.x == 0) p.totals[blockIdx.x] = in_block;
    grid.sync();

    __shared__ int64_t block_start;
    const int64_t before =
        block_exclusive_scan(threadIdx.x < gridDim.x ? p.totals[threadIdx.x] : 0, children);
    if (threadIdx.x == blockIdx.x) block_start = before;
    __syncthreads();
    if (!build.admit(header, level, end, children)) break;
    const bool is_leaf = level + 1 == header.depth;
    position += block_start + (is_leaf ? 0 : end);
    for (int64_t i = first; i < last; ++i) {
      nodes[i].first = int32_t(position);
      position += count_bits(nodes[i].bits);
    }
    begin = end;
    end += children;
    for (int64_t i = begin + thread; i < end && !is_leaf; i += threads) nodes[i] = {};
    if (!is_leaf || build.must_emit(header)) grid.sync();
  }

  if (build.must_emit(header)) {
    for (int64_t row = thread; row < rows; row += threads) build.emit(row, reader, header.depth);
  }
  if (thread != 0) return;
  *build.storage.header = header;
  if (!p.report) return;
  int32_t words[kHeaderWords];
  memcpy(words, &header, sizeof(header));
  for (int i = 0; i < kHeaderWords; ++i) p.report[i] = words[i];
}

void launch_build(const Context& context, IndexBuild build, volatile int64_t* report) {
  TS3D_REQUIRE(build.storage.node_capacity >= 2 * kExchangeNodes);
  build.storage.node_capacity -= kExchangeNodes;
  IndexNode* exchange = build.storage.nodes + build.storage.node_capacity;
  const Parameters parameters{build, reinterpret_cast<Survey*>(exchange),
                              reinterpret_cast<int64_t*>(exchange + 3 * kMaxBlocks), report};
  const auto kernel = reinterpret_cast<const void*>(build_index_kernel);
  const int most = smaller(kMaxBlocks, resident_blocks(context, kernel, kThreads, 0));
  const int blocks = int(smaller<int64_t>(most, build.rows.capacity / kThreads + 1));
  launch_cooperative(context, build_index_kernel, blocks, kThreads, 0, parameters);
}

// With `wait` it returns the header.
Ints build_index(const Context& context, Array coords, Array count, Ints window, bool toward_fine,
                 Ints shape, Array index, Array new_coords, bool wait) {
  const IndexBuild build(coords, count, window, toward_fine, shape, index, new_coords);
  if (wait) return header_fields(start_index(context, build)());
  launch_build(context, build, nullptr);
  return {};
}
TS3D_EXPORT(build_index);

// Waits for the stream.
Ints read_index_header(const Context& context, Array index) {
  IndexHeader header;
  check_cuda(cudaMemcpyAsync(&header, IndexStorage(index, 0).header, sizeof(header),
                             cudaMemcpyDeviceToHost, stream_of(context)));
  check_cuda(cudaStreamSynchronize(stream_of(context)));
  return header_fields(header);
}
TS3D_EXPORT(read_index_header);

}  // namespace

AwaitedHeader start_index(const Context& context, const IndexBuild& build) {
  const auto report = std::make_shared<HostSum>(context, kHeaderWords);
  if (!report->parts()) throw std::runtime_error("a CUDA graph cannot wait for a voxel count");
  launch_build(context, build, report->parts());
  const auto built = std::make_shared<Event>();
  built->record(context);
  return [report, built] {
    built->synchronize();
    int32_t words[kHeaderWords];
    std::copy_n(report->parts(), kHeaderWords, words);
    IndexHeader header;
    memcpy(&header, words, sizeof(header));
    return header;
  };
}

}  // namespace ts3d
