// The plain neighbour table: for each tap and query voxel, the row of the indexed set that the
// window links it to, or -1. With a window of one tap this is a look-up.
#include "common/for_each.h"
#include "common/voxel_index.h"

namespace ts3d {

void neighbors(const Context& context, Array queries, Array count, Ints window_values,
               bool toward_fine, Array index, int64_t permuted_rows, Array table) {
  const Voxel* voxels = voxels_of(queries);
  const Rows rows(queries.size(0), count);
  const Window window(window_values, toward_fine);
  const IndexStorage storage(index, permuted_rows);
  int32_t* entries = table.as<int32_t>({window.taps(), rows.capacity});
  const auto fill_row = TS3D_LAMBDA(int64_t row) {
    int32_t* own = entries + row;
    for (int tap = 0; tap < window.taps(); ++tap) own[tap * rows.capacity] = -1;
    if (row >= rows.count()) return;
    IndexReader reader(*storage.header, storage);
    reader.for_each_neighbor(voxels[row], window, [&](int tap, int32_t neighbor) {
      own[tap * rows.capacity] = neighbor;
    });
  };
  for_each(context, rows.capacity, fill_row, 1024);
}
TS3D_EXPORT(neighbors);

}  // namespace ts3d
