// The neighbour table that the CUDA convolutions read.
//
// Output rows are dealt into slots so that rows with like neighbourhoods sit together, and slots
// form bundles of 16, the height of a tensor-core tile. A kernel skips the taps that a whole
// bundle lacks; on LiDAR scans that leaves about 8 taps of 27.
#pragma once

#include "core/block.cuh"

namespace ts3d {

constexpr int kBundle = 16;
constexpr int kSlotMultiple = 256;  // the tallest tile

struct ConvTable {
  int taps, mask_words;
  int64_t slots, bundles;
  int32_t* neighbors;    // [taps, slots]: the input row, or -1
  int32_t* rows;         // [slots]: the output row, or -1. It follows like one more tap
  uint32_t* masks;       // [mask_words, bundles]: bit t is set if the bundle uses tap t
  int32_t* tap_bundles;  // for each tap in turn, the bundles that use it
  int32_t* tap_starts;   // [taps + 1], into tap_bundles

  ConvTable(Workspace& space, int64_t row_count, int taps)
      : taps(taps),
        mask_words(int(ceil_div(taps, 32))),
        slots(round_up(row_count, kSlotMultiple)),
        bundles(slots / kBundle) {
    require(bundles * taps <= INT32_MAX, "voxels times kernel volume must be below 2^35");
    neighbors = space.take<int32_t>(taps * slots);
    rows = space.take<int32_t>(slots);
    masks = space.take<uint32_t>(mask_words * bundles);
    tap_bundles = space.take<int32_t>(taps * bundles);
    tap_starts = space.take<int32_t>(taps + 1);
  }

  static ConvTable view(const Array& bytes, int64_t row_count, int taps) {
    Workspace space(bytes);
    const ConvTable table(space, row_count, taps);
    require(space.used() == bytes.numel(), "the table was built for another shape");
    return table;
  }
};

// Walks the taps that any of `count` consecutive bundles uses, in ascending order.
class TapCursor {
 public:
  __device__ TapCursor(const ConvTable& table, int64_t first_bundle, int count)
      : masks_(table.masks + first_bundle), count_(count) {}

  // The next tap, or -1. The whole warp must call it.
  __device__ int next(const ConvTable& table) {
    while (!pending_) {
      if (word_ + 1 >= table.mask_words) return -1;
      const int lane = threadIdx.x & 31;
      own_ = lane < count_ ? __ldg(masks_ + (word_ + 1) * table.bundles + lane) : 0;
      ++word_;
      pending_ = warp_or(own_);
    }
    const int bit = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    return word_ * 32 + bit;
  }

  // A bit for each of the bundles that uses what `next` has just returned.
  __device__ uint32_t bundles_using(int tap) const {
    return __ballot_sync(kFullWarp, tap >= 0 && own_ >> (tap & 31) & 1);
  }

 private:
  const uint32_t* masks_;
  int count_, word_ = -1;
  uint32_t own_ = 0, pending_ = 0;
};

}  // namespace ts3d
