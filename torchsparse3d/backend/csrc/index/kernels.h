// The entry points that the executor shares with Python.
#pragma once

#include "core/binding.h"

namespace ts3d {

// `table` is int32 [taps, queries], or int64 [queries, taps] as segments take it. Where a query has
// at most one link, the latter may be [queries, 1].
void neighbors(const Context& context, Array queries, Array count, Ints window, bool toward_fine,
               Array index, int64_t permuted_rows, Array table);

// Each segment's largest value: the first on ties, a NaN before all, and 0 if it is empty. An int64
// `out` gets that value's row instead, or -1.
void segment_max(const Context& context, Array values, Array members, Array offsets, Array out);

}  // namespace ts3d
