// A counting sort.
#include "boxes/pairs_by_bin.h"

#include <algorithm>

namespace ts3d {

void PairsByBin::fill(const Context&, const int32_t* targets, const int32_t* sources,
                      int64_t source_count, int32_t, int32_t* ranks) const {
  std::fill_n(bins, bin_count, Bin{0, 0});
  for (int64_t pair = 0; pair < pair_count; ++pair) {
    const bool valid =
        uint32_t(targets[pair]) < bin_count && uint32_t(sources[pair]) < source_count;
    arrivals[pair] = valid ? bins[targets[pair]].count++ : -1;
  }
  for (int64_t bin = 1; bin < bin_count; ++bin) {
    bins[bin].first = bins[bin - 1].first + bins[bin - 1].count;
  }
  for (int64_t pair = 0; pair < pair_count; ++pair) {
    if (ranks) ranks[pair] = arrivals[pair];
    if (arrivals[pair] < 0) continue;
    members[bins[targets[pair]].first + arrivals[pair]] = {int32_t(pair), sources[pair]};
  }
}

}  // namespace ts3d
