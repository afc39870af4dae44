// What the CUDA weight-gradient kernels share.
//
// For each tap the gradient is left^T right over the tap's pairs of rows, where `left` is the
// operand whose channels are the weight's first dimension. The table lists the bundles of all taps
// end to end. That list is cut into equal slices, one a block, so the long centre tap costs no
// more than its share. A block writes one fp32 partial for each tap that its slice touches, and a
// last kernel adds the partials in a fixed order.
#pragma once

#include "conv/conv.cuh"

namespace ts3d {

// The bundles of one tap that fall to one slice. The slices that share a tap take its bundles in
// turn and not in stretches, so all blocks cross the rows together and share L2.
class Run {
 public:
  int tap, count;

  __device__ Run(const ConvTable& table, int tap, int slice, int length, int begin, int end)
      : tap(tap), count(end - begin), first_time_(begin - slice * length) {
    const unsigned start = table.tap_starts[tap], stop = table.tap_starts[tap + 1];
    opens_ = start % length;
    closes_ = stop % length;
    sharers_ = stop / length - start / length;
    bundles_ = table.tap_bundles + start + (slice - start / length);
  }

  // -1 past the end. The tap's positions are ranked by their time within a slice, then by slice.
  __device__ __forceinline__ int32_t bundle(int i) const {
    if (i >= count) return -1;
    const int time = first_time_ + i;
    return __ldg(bundles_ + (sharers_ * time + smaller(closes_, time) - smaller(opens_, time + 1)));
  }

 private:
  const int32_t* bundles_;
  int first_time_, opens_, closes_, sharers_;
};

struct WeightGradProblem {
  DType dtype;
  Features left, right;
  bool left_is_input;  // the input is read through `neighbors`, the output gradient through `rows`
  int groups, lefts, rights;  // channels per group
  ConvTable table;
  int slices;
  void* partials;  // [slices + taps, groups, lefts, rights]; slice s and tap t use entry s + t

  __host__ __device__ int64_t elements() const { return int64_t(groups) * lefts * rights; }

  // A multiple of 4, the bundles in a stage of the Hopper kernel.
  __device__ int slice_length() const {
    return (unsigned(table.tap_starts[table.taps]) / slices + 4) & ~3u;
  }

  // Calls `visit(run)` for each tap in a slice.
  template <typename Visit>
  __device__ __forceinline__ void for_each_run(int slice, Visit&& visit) const {
    const int length = slice_length();
    const int64_t begin = int64_t(slice) * length;
    const int end = int(smaller<int64_t>(begin + length, table.tap_starts[table.taps]));
    if (begin >= end) return;
    int tap = 0;
    for (int step = 1 << (31 - __clz(table.taps)); step; step >>= 1) {
      if (tap + step < table.taps && table.tap_starts[tap + step] <= begin) tap += step;
    }
    for (int position = int(begin); position < end; ++tap) {
      const int stop = smaller(end, table.tap_starts[tap + 1]);
      if (stop > position) visit(Run(table, tap, slice, length, position, stop));
      position = stop;
    }
  }

  // Lanes 0-15 get the left rows of a bundle and lanes 16-31 the right; -1 for no bundle.
  __device__ __forceinline__ int32_t load_pair_rows(int tap, int32_t bundle) const {
    const int lane = threadIdx.x & 31;
    const int32_t* source =
        (lane < kBundle) == left_is_input ? table.neighbors + tap * table.slots : table.rows;
    return bundle >= 0 ? __ldg(source + bundle * kBundle + lane % kBundle) : -1;
  }
};

// Clears both rows of a pair that lacks one, so that no inf meets a zero.
__device__ __forceinline__ int32_t complete_pairs(int32_t row) {
  return __shfl_xor_sync(kFullWarp, row, kBundle) < 0 ? -1 : row;
}

struct WeightGradKernel {
  int (*slices)(const Context&, const WeightGradProblem&);  // how many fill the device
  void (*run)(const Context&, const WeightGradProblem&);
};

WeightGradKernel scalar_weight_grad();
WeightGradKernel mma_weight_grad();
WeightGradKernel staged_weight_grad();
WeightGradKernel hopper_weight_grad();
WeightGradKernel hopper_tf32_weight_grad();

}  // namespace ts3d
