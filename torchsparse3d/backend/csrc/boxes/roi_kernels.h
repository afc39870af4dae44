// Small pieces that the RoI kernels share.
#pragma once

#include "boxes/box.h"

namespace ts3d {

// The maximum's rule: the first on ties, and a NaN before all.
template <typename T>
TS3D_HD bool beats(T value, T best) {
  return !(value <= best) & (best == best);
}

// Atomic on CUDA. On the CPU the caller must own the element.
template <typename T>
TS3D_HD void add_to(T* total, T value) {
#ifdef __CUDA_ARCH__
  atomicAdd(total, value);
#else
  *total += value;
#endif
}

// The same, for a maximum.
TS3D_HD void raise_to(int32_t* highest, int32_t value) {
#ifdef __CUDA_ARCH__
  atomicMax(highest, value);
#else
  *highest = larger(*highest, value);
#endif
}

// The RoIs that one thread tries.
struct RoiRange {
  int first, end, step;

  // Calls `visit(roi)` on those that pass `is_near`, until it returns false. A word of RoIs is
  // screened at a time, without branches, which lets the loads overlap.
  template <typename IsNear, typename Visit>
  TS3D_HD void screen(IsNear&& is_near, Visit&& visit) const {
    for (int start = first; start < end; start += 32 * step) {
      const int count = smaller(32, (end - start + step - 1) / step);
      uint32_t near = 0;
      for (int i = 0; i < count; ++i) near |= uint32_t(is_near(start + i * step)) << i;
      for (; near; near &= near - 1) {
        if (!visit(start + lowest_bit(near) * step)) return;
      }
    }
  }
};

// Of numbers that are not negative. 32-bit division is several times faster.
TS3D_HD int64_t quotient(int64_t a, int64_t b) {
  return (a | b) >> 32 ? a / b : int64_t(uint32_t(a) / uint32_t(b));
}

// Splits a task number into digits, the fastest first.
struct Digits {
  int64_t rest;

  TS3D_HD int take(int base) {
    const int64_t higher = quotient(rest, uint32_t(base));
    const int digit = int(rest - higher * base);
    rest = higher;
    return digit;
  }
};

// The number of bins in a grid, once it is known that `grids` of them can be numbered in int32.
inline int checked_bins(const Ints& sizes, int64_t grids) {
  for (int axis = 0; axis < 3; ++axis) TS3D_REQUIRE(sizes[axis] >= 1 && sizes[axis] <= 1024);
  const int64_t bins = sizes[0] * sizes[1] * sizes[2];
  TS3D_REQUIRE(grids <= INT32_MAX / bins);
  return int(bins);
}

}  // namespace ts3d
