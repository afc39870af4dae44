// Two numbers in one CUDA thread, as the `V` of transport/lanes.h.
#pragma once

#include "transport/lanes.h"

namespace ts3d::transport {

template <typename T>
struct alignas(2 * sizeof(T)) TwoLanes {
  T a, b;

  friend TS3D_LANES TwoLanes operator+(TwoLanes x, T y) { return {x.a + y, x.b + y}; }
  friend TS3D_LANES TwoLanes operator-(TwoLanes x, T y) { return {x.a - y, x.b - y}; }
  friend TS3D_LANES TwoLanes operator*(TwoLanes x, T y) { return {x.a * y, x.b * y}; }
  friend TS3D_LANES TwoLanes operator*(TwoLanes x, TwoLanes y) { return {x.a * y.a, x.b * y.b}; }
  friend TS3D_LANES void operator*=(TwoLanes& x, TwoLanes y) { x = x * y; }
  friend TS3D_LANES TwoLanes power_of_two(TwoLanes x) {
    return {power_of_two(x.a), power_of_two(x.b)};
  }
  friend TS3D_LANES TwoLanes inverse_root(TwoLanes x) {
    return {inverse_root(x.a), inverse_root(x.b)};
  }

  friend TS3D_LANES TwoLanes multiply_add(TwoLanes x, TwoLanes y, TwoLanes z) {
    return {fma(x.a, y.a, z.a), fma(x.b, y.b, z.b)};
  }
  friend TS3D_LANES TwoLanes multiply_add(TwoLanes x, T y, TwoLanes z) {
    return multiply_add(x, TwoLanes{y, y}, z);
  }
};

}  // namespace ts3d::transport
