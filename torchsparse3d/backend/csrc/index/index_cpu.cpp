// Builds the voxel index. The passes over the rows are threaded, and the short ones over the nodes
// are not.
#include <algorithm>
#include <mutex>

#include "core/binding.h"
#include "core/vectorized.h"
#include "index/index_build.h"

namespace ts3d {
namespace {

constexpr int64_t kGrain = 4096;

Survey survey(const IndexBuild& shared) {
  Survey all;
  all.reset();
  std::mutex mutex;
  parallel_vectorized(shared.rows.count(), kGrain, [&](int64_t begin, int64_t end) {
    const IndexBuild build = shared;
    Survey seen;
    seen.reset();
    for (int64_t row = begin; row < end; ++row) build.survey(row, seen);
    const std::lock_guard<std::mutex> lock(mutex);
    all.merge(seen);
  });
  return all;
}

// Calls `visit(build, reader, row)`, with copies of both that no store can alias.
template <typename Visit>
void for_each_row(const IndexBuild& shared, const IndexHeader& header, const Visit& visit) {
  parallel_vectorized(shared.rows.count(), kGrain, [&](int64_t begin, int64_t end) {
    const IndexBuild build = shared;
    const IndexReader reader(header, build.storage);
    for (int64_t row = begin; row < end; ++row) visit(build, reader, row);
  });
}

void mark(const IndexBuild& build, const IndexReader& reader, int64_t row, int level) {
  build.for_each_site(row, [&](int64_t batch, int64_t x, int64_t y, int64_t z) {
    const uint64_t key = reader.key(batch, x, y, z), bit = uint64_t(1) << reader.bit(key, level);
    uint64_t* bits = &build.storage.nodes[reader.descend(key, level)].bits;
    if (!(__atomic_load_n(bits, __ATOMIC_RELAXED) & bit))
      __atomic_fetch_or(bits, bit, __ATOMIC_RELAXED);
  });
}

IndexHeader build_whole(const IndexBuild& build) {
  int64_t begin = 0, end = 0;
  IndexHeader header = build.plan(survey(build), end);
  IndexNode* nodes = build.storage.nodes;
  for (int level = 0; level < header.depth; ++level) {
    std::fill(nodes + begin, nodes + end, IndexNode{});
    for_each_row(build, header,
                 [=](auto& own, auto& reader, int64_t row) { mark(own, reader, row, level); });
    const int64_t base = level + 1 < header.depth ? end : 0;
    int64_t children = 0;
    for (int64_t i = begin; i < end; ++i) {
      nodes[i].first = int32_t(base + children);
      children += count_bits(nodes[i].bits);
    }
    if (!build.admit(header, level, end, children)) break;
    begin = end;
    end += children;
  }
  if (build.must_emit(header)) {  // rows that share a site store the same value
    for_each_row(build, header, [depth = header.depth](auto& own, auto& reader, int64_t row) {
      own.emit(row, reader, depth);
    });
  }
  return *build.storage.header = header;
}

Ints build_index(const Context&, Array coords, Array count, Ints window, bool toward_fine,
                 Ints shape, Array index, Array new_coords, bool) {
  return header_fields(build_whole({coords, count, window, toward_fine, shape, index, new_coords}));
}
TS3D_EXPORT(build_index);

Ints read_index_header(const Context&, Array index) {
  return header_fields(*IndexStorage(index, 0).header);
}
TS3D_EXPORT(read_index_header);

}  // namespace

AwaitedHeader start_index(const Context&, const IndexBuild& build) {
  return [header = build_whole(build)] { return header; };
}

}  // namespace ts3d
