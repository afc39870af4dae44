// The plain neighbour table: for each tap and query voxel, the row of the indexed set that the
// window links it to, or -1. With a window of one tap this is a look-up.
#include "core/for_each.h"
#include "index/voxel_index.h"

#ifndef __CUDACC__
#include "core/vectorized.h"
#endif

namespace ts3d {

void neighbors(const Context& context, Array queries, Array count, Ints window_values,
               bool toward_fine, Array index, int64_t permuted_rows, Array table) {
  const Voxel* voxels = voxels_of(queries);
  const Rows rows(queries.size(0), count);
  const Window window(window_values, toward_fine);
  const IndexStorage storage(index, permuted_rows);
  int32_t* entries = table.as<int32_t>({window.taps(), rows.capacity});
  // Each run of rows is cleared a tap at a time, and shares one reader.
  const auto fill_rows = TS3D_LAMBDA(int64_t begin, int64_t end) {
    const int64_t step = rows.capacity;
    for (int tap = 0, taps = window.taps(); tap < taps; ++tap) {
      for (int64_t row = begin; row < end; ++row) entries[tap * step + row] = -1;
    }
    IndexReader reader(*storage.header, storage);
    const Window own = window;  // which the stores cannot alias
    for (int64_t row = begin, last = smaller(end, rows.count()); row < last; ++row) {
      reader.for_each_neighbor(voxels[row], own, [&](int tap, int32_t neighbor) {
        entries[tap * step + row] = neighbor;
      });
    }
  };
#ifdef __CUDACC__
  for_each(context, rows.capacity, TS3D_LAMBDA(int64_t row) { fill_rows(row, row + 1); });
#else
  constexpr int64_t kRun = 1024;
  parallel_vectorized(rows.capacity, kRun, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kRun) fill_rows(begin, smaller(begin + kRun, end));
  });
#endif
}
TS3D_EXPORT(neighbors);

// For windows that do not overlap: `rows` [queries, 1] gets the one that holds each query, or -1.
void parents(const Context& context, Array queries, Array count, Ints window_values, Array index,
             int64_t permuted_rows, Array rows) {
  const Voxel* voxels = voxels_of(queries);
  const Rows used(queries.size(0), count);
  const Window window(window_values, false);
  const IndexStorage storage(index, permuted_rows);
  int64_t* found = rows.as<int64_t>({used.capacity, 1});
  const auto look_up = TS3D_LAMBDA(int64_t row) {
    found[row] = -1;
    if (row >= used.count()) return;
    IndexReader(*storage.header, storage)
        .for_each_neighbor(voxels[row], window, [&](int, int32_t parent) { found[row] = parent; });
  };
  for_each(context, used.capacity, look_up);
}
TS3D_EXPORT(parents);

}  // namespace ts3d
