// Builds the voxel index. Each pass is linear and takes about a millisecond for a scan, so it is
// serial; only the look-ups that follow are threaded.
#include <algorithm>

#include "common/binding.h"
#include "common/index_build.h"

namespace ts3d {
namespace {

void mark_level(const IndexBuild& build, const IndexReader& reader, int level) {
  for (int64_t row = 0, rows = build.rows.count(); row < rows; ++row) {
    build.for_each_site(row, [&](int64_t batch, int64_t x, int64_t y, int64_t z) {
      const uint64_t key = reader.key(batch, x, y, z);
      build.storage.nodes[reader.descend(key, level)].bits |= uint64_t(1) << reader.bit(key, level);
    });
  }
}

void build_index(const Context&, Array coords, Array count, Ints window, bool toward_fine,
                 Ints shape, Array index, Array new_coords) {
  const IndexBuild build(coords, count, window, toward_fine, shape, index, new_coords);
  const int64_t rows = build.rows.count();
  Survey seen;
  seen.reset();
  for (int64_t row = 0; row < rows; ++row) build.survey(row, seen);

  int64_t begin = 0, end = 0;
  IndexHeader header = build.plan(seen, end);
  const IndexReader reader(header, build.storage);
  IndexNode* nodes = build.storage.nodes;
  for (int level = 0; level < header.depth; ++level) {
    std::fill(nodes + begin, nodes + end, IndexNode{});
    mark_level(build, reader, level);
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
  if (build.must_emit(header)) {
    for (int64_t row = 0; row < rows; ++row) build.emit(row, reader, header.depth);
  }
  *build.storage.header = header;
}
TS3D_EXPORT(build_index);

Ints read_index_header(const Context&, Array index) {
  return header_fields(*IndexStorage(index, 0).header);
}
TS3D_EXPORT(read_index_header);

}  // namespace
}  // namespace ts3d
