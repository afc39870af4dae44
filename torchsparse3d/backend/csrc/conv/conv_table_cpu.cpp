// On the CPU a convolution reads the plain neighbour table.
#include <algorithm>
#include <numeric>

#include "conv/kernels.h"
#include "index/window.h"

namespace ts3d {

void neighbors(const Context&, Array, Array, Ints, bool, Array, int64_t, Array);

void conv_table(const Context& context, Array queries, Array count, Ints window, bool toward_fine,
                Array index, int64_t permuted_rows, Array table) {
  neighbors(context, queries, count, window, toward_fine, index, permuted_rows, table);
}

void identity_table(const Context&, int64_t rows, Array count, Array table) {
  int32_t* entries = table.as<int32_t>({1, rows});
  const int64_t used = Rows(rows, count).count();
  std::iota(entries, entries + used, 0);
  std::fill(entries + used, entries + rows, -1);
}
TS3D_EXPORT(identity_table);

}  // namespace ts3d
