// Builds the voxel index in one launch: survey, then mark and scan each level, then
// emit. Every block derives the same header, so all take the same branches between grid barriers,
// and the host needs to know neither the bounding box nor the depth.
#include <algorithm>
#include <cstring>
#include <memory>

#include "core/block.cuh"
#include "core/event.cuh"
#include "core/grid.cuh"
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

__global__ void __launch_bounds__(kThreads, 2) build_index_kernel(const Parameters p, int slot) {
  const Grid grid(slot);
  if (grid.is_late()) return;
  const IndexBuild& build = p.build;
  IndexNode* nodes = build.storage.nodes;
  const int64_t rows = build.rows.count();
  const uint32_t threads = gridDim.x * kThreads;
  const auto thread_in = [](int block) { return int64_t(block * kThreads + threadIdx.x); };

  grid.step([&](int block) {
    Survey seen;
    seen.reset();
    for (int64_t row = thread_in(block); row < rows; row += threads) build.survey(row, seen);
    for (int64_t i = thread_in(block); i < build.storage.top_capacity(); i += threads)
      nodes[i] = {};
    seen = merge_in_block(seen);
    if (threadIdx.x == 0) p.surveys[block] = seen;
  });
  Survey seen;
  seen.reset();
  if (threadIdx.x < gridDim.x) seen = p.surveys[threadIdx.x];

  int64_t begin = 0, end = 0;
  IndexHeader header = build.plan(merge_in_block(seen), end);
  const IndexReader reader(header, build.storage);
  for (int level = 0; level < header.depth; ++level) {
    grid.step([&](int block) {
      for (int64_t row = thread_in(block); row < rows; row += threads) {
        build.for_each_site(row, [&](int64_t batch, int64_t x, int64_t y, int64_t z) {
          const uint64_t key = reader.key(batch, x, y, z);
          mark(nodes, reader.descend(key, level), reader.bit(key, level));
        });
      }
    });

    // A thread has a run of the level's nodes, and `position` children come before it in its block.
    // Positions are used only if the level is admitted, and then they fit in 32 bits.
    const auto for_each_own_node = [&](int block, auto&& visit) {
      const int64_t share = (uint32_t(end - begin) + threads - 1) / threads;
      const int64_t first = begin + thread_in(block) * share;
      for (int64_t i = first; i < smaller(first + share, end); ++i) visit(nodes[i]);
    };
    uint32_t position = 0;
    const auto count_children = [&](int block) {
      int64_t own = 0, in_block;
      for_each_own_node(block, [&](const IndexNode& node) { own += count_bits(node.bits); });
      position = uint32_t(block_exclusive_scan(own, in_block));
      return in_block;
    };
    grid.step([&](int block) {
      const int64_t in_block = count_children(block);
      if (threadIdx.x == 0) p.totals[block] = in_block;
    });

    int64_t children;
    const uint32_t before =
        block_exclusive_scan(threadIdx.x < gridDim.x ? p.totals[threadIdx.x] : 0, children);
    if (!build.admit(header, level, end, children)) break;
    const bool is_leaf = level + 1 == header.depth;
    const auto link_children = [&](int block) {
      __shared__ uint32_t block_start;
      if (!grid.is_whole()) count_children(block);
      if (threadIdx.x == block) block_start = before;
      __syncthreads();
      position += block_start + (is_leaf ? 0 : end);
      for_each_own_node(block, [&](IndexNode& node) {
        node.first = int32_t(position);
        position += count_bits(node.bits);
      });
      for (int64_t i = thread_in(block); i < children && !is_leaf; i += threads)
        nodes[end + i] = {};
    };
    grid.step(link_children, !is_leaf || build.must_emit(header));
    begin = end;
    end += children;
  }

  if (grid.is_leader()) {
    *build.storage.header = header;
    int32_t words[kHeaderWords];
    memcpy(words, &header, sizeof(header));
    for (int i = 0; i < kHeaderWords && p.report; ++i) p.report[i] = words[i];
  }
  const int64_t emitted = build.must_emit(header) ? rows : 0;
  grid.finish([&](int block) {
    for (int64_t row = thread_in(block); row < emitted; row += threads)
      build.emit(row, reader, header.depth);
  });
}

void launch_build(const Context& context, IndexBuild build, volatile int64_t* report) {
  TS3D_REQUIRE(build.storage.node_capacity >= 2 * kExchangeNodes);
  build.storage.node_capacity -= kExchangeNodes;
  IndexNode* exchange = build.storage.nodes + build.storage.node_capacity;
  const Parameters parameters{build, reinterpret_cast<Survey*>(exchange),
                              reinterpret_cast<int64_t*>(exchange + 3 * kMaxBlocks), report};
  const auto kernel = reinterpret_cast<const void*>(build_index_kernel);
  // In a graph it leaves room for the tables and the layers beside it.
  const int room =
      build.rows.used ? context.multiprocessors : resident_blocks(context, kernel, kThreads, 0);
  const int most = smaller(kMaxBlocks, room);
  const int blocks = int(smaller<int64_t>(most, build.rows.capacity / kThreads + 1));
  launch_in_steps(context, build_index_kernel, blocks, kThreads, 0, parameters);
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
