// What a grid point knows of one voxel near it, in a form that one load fetches.
#pragma once

#include "core/array.h"

namespace ts3d {

// A list ends after k entries, or with one whose row is negative. Later entries hold anything.
template <typename Real>
struct alignas(16) GridNeighbour {
  Real offset[3];  // from the point to the voxel's centre
  int32_t row;

  // The entries of a tensor [levels, k, queries, 4] of Real.
  static GridNeighbour* all_of(const Array& lists, int64_t levels, int64_t k, int64_t queries) {
    static_assert(sizeof(GridNeighbour) == 4 * sizeof(Real));
    Real* numbers = lists.as<Real>({levels, k, queries, 4});
    TS3D_REQUIRE(reinterpret_cast<uintptr_t>(numbers) % alignof(GridNeighbour) == 0);
    return reinterpret_cast<GridNeighbour*>(numbers);
  }
};

}  // namespace ts3d
