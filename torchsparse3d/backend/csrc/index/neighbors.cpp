// The plain neighbour table: for each tap and query voxel, the row of the indexed set that the
// window links it to, or -1. With a window of one tap this is a look-up.
#include "core/for_each.h"
#include "index/kernels.h"
#include "index/voxel_index.h"

#ifndef __CUDACC__
#include "core/vectorized.h"
#endif

namespace ts3d {

template <typename Entry>
void fill_table(const Context& context, const Voxel* voxels, Rows rows, const Window& window,
                const IndexStorage& storage, Entry* entries, int64_t tap_step, int64_t row_step) {
  // Each run of rows is cleared a tap at a time, and shares one reader.
  const auto fill_rows = TS3D_LAMBDA(int64_t begin, int64_t end) {
    for (int tap = 0, taps = tap_step ? window.taps() : 1; tap < taps; ++tap) {
      for (int64_t row = begin; row < end; ++row) entries[tap * tap_step + row * row_step] = -1;
    }
    IndexReader reader(*storage.header, storage);
    const Window own = window;  // which the stores cannot alias
    for (int64_t row = begin, last = smaller(end, rows.count()); row < last; ++row) {
      reader.for_each_neighbor(voxels[row], own, [&](int tap, int32_t neighbor) {
        entries[tap * tap_step + row * row_step] = neighbor;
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

void neighbors(const Context& context, Array queries, Array count, Ints window_values,
               bool toward_fine, Array index, int64_t permuted_rows, Array table) {
  const Voxel* voxels = voxels_of(queries);
  const Rows rows(queries.size(0), count);
  const Window window(window_values, toward_fine);
  const IndexStorage storage(index, permuted_rows);
  if (table.dtype == DType::Int32) {
    int32_t* entries = table.as<int32_t>({window.taps(), rows.capacity});
    return fill_table(context, voxels, rows, window, storage, entries, rows.capacity, 1);
  }
  const int64_t width = table.size(1) == 1 ? 1 : window.taps();
  int64_t* entries = table.as<int64_t>({rows.capacity, width});
  fill_table(context, voxels, rows, window, storage, entries, width > 1, width);
}
TS3D_EXPORT(neighbors);

}  // namespace ts3d
