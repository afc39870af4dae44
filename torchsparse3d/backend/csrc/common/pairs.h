// Lists of (source row, target bin) pairs, the form in which points and voxels meet RoIs.
//
// One thread searches for each source, twice: to count its pairs, and to write them. The list is
// then in source order, as gradients need it, and a stable sort gives the order for pooling. Both
// directions thus add in a fixed order with no atomics, however many sources share a bin.
#pragma once

#include "common/for_each.h"

namespace ts3d {

// `search(source, emit)` calls `emit(target, weight)` for each pair. Without `targets` this counts
// them into `offsets[source + 1]`; with it, `offsets` must hold the running sums of those counts.
template <typename Weight, typename Search>
void list_pairs(const Context& context, int64_t source_count, Search search, const Array& offsets,
                const Array& targets, const Array& sources, const Array& weights) {
  TS3D_REQUIRE(source_count <= INT32_MAX);
  const int64_t count = targets.numel();
  int64_t* bounds = offsets.as<int64_t>({source_count + 1});
  int32_t* target_of = targets.optional<int32_t>({count});
  int32_t* source_of = targets ? sources.as<int32_t>({count}) : nullptr;
  Weight* weight_of = weights.optional<Weight>({count});
  const bool counting = !targets;
  const auto list = TS3D_LAMBDA(int64_t source) {
    int64_t next = counting ? 0 : larger<int64_t>(bounds[source], 0);
    const int64_t end = counting ? 0 : smaller(bounds[source + 1], count);
    if (!counting && next >= end) return;
    search(source, [&](int32_t target, double weight) {
      if (next < end) {
        target_of[next] = target;
        source_of[next] = int32_t(source);
        if (weight_of) weight_of[next] = Weight(weight);
      }
      ++next;
    });
    if (counting) bounds[source + 1] = next;
  };
  for_each(context, source_count, list, 512);
}

}  // namespace ts3d
