// Voxel query over a dense table of rows, for callers that hold such a table and no voxel index.
// One thread walks each query's window in the table's own order, and stops at k hits.
#include "core/for_each.h"

namespace ts3d {

template <typename T>
struct TableQuery {
  const int32_t* table;  // [samples, sizes[0], sizes[1], sizes[2]]
  const T* points;       // [point_count, 3]
  const T* queries;      // [Q, 3]
  const int32_t* cells;  // [Q, 4]
  int32_t* out;          // [Q, k]
  int64_t samples, sizes[3], window[3], point_count, k;
  T squared_radius;

  TS3D_HD bool is_near(int64_t query, int64_t row) const {
    T sum = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const T offset = points[3 * row + axis] - queries[3 * query + axis];
      sum += offset * offset;
    }
    return sum <= squared_radius;
  }

  TS3D_HD int64_t list_hits(int64_t query, int32_t* hits) const {
    const int32_t* cell = cells + 4 * query;
    if (cell[0] < 0 || cell[0] >= samples) return 0;
    int64_t begin[3], end[3], count = 0;
    for (int axis = 0; axis < 3; ++axis) {
      begin[axis] = larger<int64_t>(cell[axis + 1] - window[axis], 0);
      end[axis] = smaller<int64_t>(cell[axis + 1] + window[axis] + 1, sizes[axis]);
    }
    for (int64_t z = begin[0]; z < end[0]; ++z) {
      for (int64_t y = begin[1]; y < end[1]; ++y) {
        const int32_t* line = table + ((cell[0] * sizes[0] + z) * sizes[1] + y) * sizes[2];
        for (int64_t x = begin[2]; x < end[2]; ++x) {
          const int32_t row = line[x];
          if (row < 0 || row >= point_count || !is_near(query, row)) continue;
          hits[count++] = row;
          if (count == k) return count;
        }
      }
    }
    return count;
  }

  TS3D_HD void operator()(int64_t query) const {
    int32_t* hits = out + query * k;
    const int64_t count = list_hits(query, hits);
    const int32_t filler = count ? hits[0] : -1;
    for (int64_t slot = count; slot < k; ++slot) hits[slot] = filler;
  }
};

void table_query(const Context& context, Array table, Array points, Array queries, Array cells,
                 Ints window, double radius, Array out) {
  const int64_t count = queries.size(0), k = out.size(1);
  TS3D_REQUIRE(table.dims == 4 && k > 0);
  dispatch_real(points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const TableQuery<T> search{table.as<int32_t>(),
                               points.as<T>({points.size(0), 3}),
                               queries.as<T>({count, 3}),
                               cells.as<int32_t>({count, 4}),
                               out.as<int32_t>({count, k}),
                               table.size(0),
                               {table.size(1), table.size(2), table.size(3)},
                               {window[0], window[1], window[2]},
                               points.size(0),
                               k,
                               T(radius) * T(radius)};
    for_each(context, count, search, 64);
  });
}
TS3D_EXPORT(table_query);

}  // namespace ts3d
