// The one coordinate equation: fine = stride * coarse - padding + dilation * tap, on each axis.
#pragma once

#include <climits>

#include "common/array.h"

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

struct Window {
  static constexpr int kMaxTaps = 1 << 15;

  int32_t kernel[3], stride[3], padding[3], dilation[3];
  bool toward_fine;  // the direction in which `step` solves the equation

  Window(const Ints& values, bool toward_fine) : toward_fine(toward_fine) {
    for (int axis = 0; axis < 3; ++axis) {
      for (int i = axis; i < 12; i += 3) {
        TS3D_REQUIRE(values[i] >= (i / 3 == 2 ? 0 : 1) && values[i] <= 1 << 20);
      }
      kernel[axis] = int32_t(values[axis]);
      stride[axis] = int32_t(values[3 + axis]);
      padding[axis] = int32_t(values[6 + axis]);
      dilation[axis] = int32_t(values[9 + axis]);
    }
    TS3D_REQUIRE(values[0] * values[1] * values[2] <= kMaxTaps);
  }

  TS3D_HD int taps() const { return kernel[0] * kernel[1] * kernel[2]; }

  // The coordinate on the other side of a tap. False where the stride leaves none.
  TS3D_HD bool step(int axis, int64_t from, int tap, int64_t& to) const {
    const int64_t offset = int64_t(dilation[axis]) * tap - padding[axis];
    if (toward_fine) {
      to = stride[axis] * from + offset;
      return true;
    }
    const int64_t scaled = from - offset;
    if (stride[axis] <= 2) {
      to = scaled >> (stride[axis] - 1);
      return (scaled & (stride[axis] - 1)) == 0;
    }
    to = scaled / stride[axis];
    return to * stride[axis] == scaled;
  }

  // Calls `visit(tap, x, y, z)` for each site that a voxel is linked to, taps ascending.
  template <typename Visit>
  TS3D_HD void for_each_site(const Voxel& voxel, Visit&& visit) const {
    int64_t x, y, z;
    for (int i = 0; i < kernel[0]; ++i) {
      if (!step(0, voxel.at[1], i, x)) continue;
      for (int j = 0; j < kernel[1]; ++j) {
        if (!step(1, voxel.at[2], j, y)) continue;
        for (int k = 0; k < kernel[2]; ++k) {
          if (step(2, voxel.at[3], k, z)) visit((i * kernel[1] + j) * kernel[2] + k, x, y, z);
        }
      }
    }
  }
};

}  // namespace ts3d
