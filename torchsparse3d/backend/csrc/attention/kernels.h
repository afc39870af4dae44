// The entry point that a transformer block shares with Python.
#pragma once

#include "core/binding.h"

namespace ts3d::attention {

// qkv is [rows, 3, heads, D], and `out` [rows, heads, D]. For the gradient, `log_sums`
// [heads, rows] gets log2 of each softmax's denominator, in sorted order. `scale` is above 0.
void attention(const Context& context, Array qkv, Array order, Array query_starts, Array key_starts,
               int64_t longest, double scale, Array out, Array log_sums);

}  // namespace ts3d::attention
