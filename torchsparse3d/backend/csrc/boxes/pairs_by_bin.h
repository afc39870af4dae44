// A list of pairs (pairs.h) regrouped by bin. Within a bin the pairs keep their order.
#pragma once

#include "core/scratch.h"

namespace ts3d {

struct PairsByBin {
  struct alignas(8) Bin {
    int32_t first, count;
  };
  struct alignas(8) Member {
    int32_t pair, source;
  };

  int64_t pair_count, bin_count;
  int32_t* taken;   // the members handed out so far
  Bin* bins;        // [bin_count]
  Member* members;  // [pair_count]
  int32_t *arrivals, *unordered;

  PairsByBin(Workspace& workspace, int64_t pair_count, int64_t bin_count)
      : pair_count(pair_count),
        bin_count(bin_count),
        taken(workspace.take<int32_t>(1)),
        bins(workspace.take<Bin>(bin_count)),
        members(workspace.take<Member>(pair_count)),
        arrivals(workspace.take<int32_t>(pair_count)),
        unordered(workspace.take<int32_t>(pair_count)) {
    TS3D_REQUIRE(pair_count <= INT32_MAX && bin_count <= INT32_MAX);
  }

  static PairsByBin make(const Context& context, int64_t pair_count, int64_t bin_count) {
    return in_scratch(context,
                      [&](Workspace& space) { return PairsByBin(space, pair_count, bin_count); });
  }

  // Fills `bins`, and the first `most` members of each. `ranks` [pair_count], if given, receives
  // each pair's place in its bin, or any number from `most` up. A pair that is out of range is left
  // out. Each module has its own definition.
  void fill(const Context& context, const int32_t* targets, const int32_t* sources,
            int64_t source_count, int32_t most = INT32_MAX, int32_t* ranks = nullptr) const;
};

}  // namespace ts3d
