// Two numbers in one CUDA thread, as the `V` of transport/lanes.h.
#pragma once

#include "transport/lanes.h"

namespace ts3d::transport {

template <typename T>
struct alignas(2 * sizeof(T)) Duo {
  T a, b;

  friend TS3D_LANES Duo operator+(Duo x, T y) { return {x.a + y, x.b + y}; }
  friend TS3D_LANES Duo operator-(Duo x, T y) { return {x.a - y, x.b - y}; }
  friend TS3D_LANES Duo operator*(Duo x, T y) { return {x.a * y, x.b * y}; }
  friend TS3D_LANES Duo operator*(Duo x, Duo y) { return {x.a * y.a, x.b * y.b}; }
  friend TS3D_LANES void operator*=(Duo& x, Duo y) { x = x * y; }
  friend TS3D_LANES Duo power_of_two(Duo x) { return {power_of_two(x.a), power_of_two(x.b)}; }
  friend TS3D_LANES Duo inverse_root(Duo x) { return {inverse_root(x.a), inverse_root(x.b)}; }

  friend TS3D_LANES Duo multiply_add(Duo x, Duo y, Duo z) {
    return {fma(x.a, y.a, z.a), fma(x.b, y.b, z.b)};
  }
  friend TS3D_LANES Duo multiply_add(Duo x, T y, Duo z) { return multiply_add(x, Duo{y, y}, z); }
};

}  // namespace ts3d::transport
