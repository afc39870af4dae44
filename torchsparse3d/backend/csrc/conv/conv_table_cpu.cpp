// On the CPU a convolution reads the plain neighbour table.
#include <numeric>

#include "conv/kernels.h"

namespace ts3d {

void neighbors(const Context&, Array, Array, Ints, bool, Array, int64_t, Array);

void conv_table(const Context& context, Array queries, Array count, Ints window, bool toward_fine,
                Array index, int64_t permuted_rows, Array table) {
  neighbors(context, queries, count, window, toward_fine, index, permuted_rows, table);
}

void identity_table(const Context&, int64_t rows, Array, Array table) {
  int32_t* entries = table.as<int32_t>({1, rows});
  std::iota(entries, entries + rows, 0);
}

}  // namespace ts3d
