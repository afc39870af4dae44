// Whole clouds and their duals, with no spatial order: what the simplex computes on.
//
// The team also has
//   tighten(x, y, b, a)   a[i] = -min over j of c(i, j) + b[j]: the best duals that b allows
#pragma once

#include "transport/problem.h"

namespace ts3d::transport {

// Fills `cloud` with a side's scaled points.
template <typename Team, typename T, int kDims>
TS3D_LANES void load_cloud(Team& team, const Side& side, int exponent, Cloud<T, kDims> cloud) {
  team.each(cloud.stride, [&](int i) {
    for (int d = 0; d < cloud.dims(); ++d) {
      const bool real = i < cloud.size && d < side.batch.dims;
      cloud.axis(d)[i] = real ? T(ldexp(side.batch.at(side.pair, i, d), -exponent)) : 0;
    }
  });
}

template <typename T, int kDims>
TS3D_LANES double distance(const Cloud<T, kDims>& x, int i, const Cloud<T, kDims>& y, int j) {
  double square = 0;
  for (int d = 0; d < x.dims(); ++d) {
    const double offset = double(x.axis(d)[i]) - double(y.axis(d)[j]);
    square += offset * offset;
  }
  return sqrt(square);
}

// Zeros, and infinity on the padding so that it is never the cheapest.
template <typename Team, typename T>
TS3D_LANES void clear_duals(Team& team, T* duals, int size) {
  team.each(padded(size), [&](int i) { duals[i] = i < size ? 0 : kInfinity<T>; });
}

// `tighten` for the points in the lanes of V.
template <typename V, typename T, int kDims>
TS3D_LANES V tightest_dual(const Cloud<T, kDims>& x, int first, const Cloud<T, kDims>& y,
                           const T* y_duals) {
  const Points<V, T, kDims> points(x, first);
  V cheapest = V{} + kInfinity<T>;
  for (int j = 0; j < y.size; j += 4) {
    V values[4] = {};
    points.squared_distances(y, j, values);
    const auto duals = quad(y_duals + j);
    TS3D_UNROLL
    for (int k = 0; k < 4; ++k) values[k] = root(values[k]) + duals[k];
    cheapest = least(cheapest, least(least(values[0], values[1]), least(values[2], values[3])));
  }
  return -cheapest;
}

}  // namespace ts3d::transport
