// The one coordinate equation: fine = stride * coarse - padding + dilation * tap, on each axis.
#pragma once

#include <climits>
#include <numeric>

#include "core/array.h"

namespace ts3d {

struct alignas(16) Voxel {
  int32_t at[4];  // batch, x, y, z
};

inline Voxel* voxels_of(const Array& coords) {
  int32_t* values = coords.as<int32_t>({coords.size(0), 4});
  TS3D_REQUIRE(coords.size(0) < INT32_MAX - 1024);
  TS3D_REQUIRE(reinterpret_cast<uintptr_t>(values) % alignof(Voxel) == 0);
  return reinterpret_cast<Voxel*>(values);
}

// The rows of a buffer that are in use. Inside a CUDA graph only the device knows how many.
struct Rows {
  int64_t capacity;
  const int32_t* used;  // null when all are

  Rows(int64_t capacity, const Array& count)
      : capacity(capacity), used(count.optional<int32_t>({1})) {}
  TS3D_HD int64_t count() const {
    return used ? larger<int64_t>(0, smaller<int64_t>(*used, capacity)) : capacity;
  }
};

// The taps of one axis that link a coordinate to the other side: an arithmetic progression.
struct AxisTaps {
  int first;
  int64_t site;  // where the first leads
};

struct Window {
  static constexpr int kMaxTaps = 1 << 15;

  int32_t kernel[3], stride[3], padding[3], dilation[3];
  int32_t tap_step[3], site_step[3];  // from one linking tap to the next
  bool toward_fine;                   // the direction in which the equation is solved

  Window(const Ints& values, bool toward_fine) : toward_fine(toward_fine) {
    for (int axis = 0; axis < 3; ++axis) {
      for (int i = axis; i < 12; i += 3) {
        TS3D_REQUIRE(values[i] >= (i / 3 == 2 ? 0 : 1) && values[i] <= 1 << 20);
      }
      kernel[axis] = int32_t(values[axis]);
      stride[axis] = int32_t(values[3 + axis]);
      padding[axis] = int32_t(values[6 + axis]);
      dilation[axis] = int32_t(values[9 + axis]);
      const int common = std::gcd(stride[axis], dilation[axis]);
      tap_step[axis] = toward_fine ? 1 : stride[axis] / common;
      site_step[axis] = toward_fine ? dilation[axis] : -dilation[axis] / common;
    }
    TS3D_REQUIRE(values[0] * values[1] * values[2] <= kMaxTaps);
  }

  TS3D_HD int taps() const { return kernel[0] * kernel[1] * kernel[2]; }

  // `first` is past the kernel where the stride leaves no link.
  TS3D_HD AxisTaps along(int axis, int64_t from) const {
    if (toward_fine) return {0, stride[axis] * from - padding[axis]};
    int64_t scaled = from + padding[axis];
    if (stride[axis] == 1) return {0, scaled};
    if (stride[axis] == 2 && dilation[axis] == 1) return {int(scaled & 1), scaled >> 1};
    for (int tap = 0; tap < kernel[axis]; ++tap, scaled -= dilation[axis]) {
      const int64_t site = scaled / stride[axis];
      if (site * stride[axis] == scaled) return {tap, site};
    }
    return {kernel[axis], 0};
  }

  // The sites that a voxel is linked to, taps ascending: `column(x, y)` is called for each column
  // and, unless it returns false, `visit(tap, z)` for each site in it.
  template <typename Column, typename Visit>
  TS3D_HD void for_each_site(const Voxel& voxel, Column&& column, Visit&& visit) const {
    const AxisTaps a = along(0, voxel.at[1]), b = along(1, voxel.at[2]), c = along(2, voxel.at[3]);
    int64_t x = a.site;
    for (int i = a.first; i < kernel[0]; i += tap_step[0], x += site_step[0]) {
      int64_t y = b.site;
      for (int j = b.first; j < kernel[1]; j += tap_step[1], y += site_step[1]) {
        if (!column(x, y)) continue;
        int64_t z = c.site;
        for (int k = c.first; k < kernel[2]; k += tap_step[2], z += site_step[2]) {
          visit((i * kernel[1] + j) * kernel[2] + k, z);
        }
      }
    }
  }
};

}  // namespace ts3d
