// Arithmetic on `V`: one or two numbers in a CUDA thread, or a vector of them on the CPU.
#pragma once

#include <limits>

#include "core/scalar.h"

#ifdef __CUDACC__
#define TS3D_LANES __device__ __forceinline__
#define TS3D_UNROLL _Pragma("unroll")
#else
#define TS3D_LANES inline __attribute__((always_inline))
#define TS3D_UNROLL _Pragma("GCC unroll 16")
#endif

namespace ts3d::transport {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <typename T>
constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

template <typename V>
TS3D_LANES V least(V a, V b) {
#ifdef __CUDACC__
  return fmin(a, b);
#else
  return a < b ? a : b;
#endif
}

template <typename V>
TS3D_LANES V greatest(V a, V b) {
#ifdef __CUDACC__
  return fmax(a, b);
#else
  return a > b ? a : b;
#endif
}

#ifdef __CUDACC__

template <typename T>
struct alignas(16) Quad {
  T values[4];
  TS3D_LANES T operator[](int k) const { return values[k]; }
};

// Four neighbours in memory, from an aligned address.
template <typename T>
TS3D_LANES Quad<T> quad(const T* source) {
  return *reinterpret_cast<const Quad<T>*>(source);
}

template <typename V, typename T>
TS3D_LANES V load(const T* source) {
  return *reinterpret_cast<const V*>(source);
}

template <typename T>
TS3D_LANES T multiply_add(T a, T b, T c) {
  return fma(a, b, c);
}

TS3D_LANES double root(double value) { return sqrt(value); }
TS3D_LANES float root(float value) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// 1 / sqrt(value), or 0 where that is not finite.
TS3D_LANES double inverse_root(double value) { return value > 0 ? rsqrt(value) : 0; }
TS3D_LANES float inverse_root(float value) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return value >= std::numeric_limits<float>::min() ? result : 0;
}

TS3D_LANES double power_of_two(double exponent) { return exp2(exponent); }
TS3D_LANES float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

#else

template <typename T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <typename T, int kBytes>
using Vector = typename VectorOf<T, kBytes>::type;

template <typename V>
using Element = std::remove_reference_t<decltype(V{}[0])>;
template <typename V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);

template <typename T>
TS3D_LANES const T* quad(const T* source) {
  return source;
}

template <typename V, typename T>
TS3D_LANES V load(const T* source) {
  V value;
  std::memcpy(&value, source, sizeof(V));
  return value;
}

template <typename V, typename Factor>
TS3D_LANES V multiply_add(V a, Factor b, V c) {
  return a * b + c;
}

template <typename V>
TS3D_LANES V root(V value) {
  V result;
  TS3D_UNROLL
  for (int lane = 0; lane < kLanes<V>; ++lane) result[lane] = std::sqrt(value[lane]);
  return result;
}

// Combines all the lanes, in halves.
template <typename V, typename Combine>
TS3D_LANES Element<V> fold(V value, Combine combine) {
  if constexpr (kLanes<V> == 2) {
    return combine(value[0], value[1]);
  } else {
    Vector<Element<V>, sizeof(V) / 2> halves[2];
    std::memcpy(halves, &value, sizeof(V));
    return fold(combine(halves[0], halves[1]), combine);
  }
}

template <typename V>
TS3D_LANES Element<V> least_lane(V value) {
  return fold(value, [](auto a, auto b) { return least(a, b); });
}

template <typename V>
TS3D_LANES V inverse_root(V value) {
  return value > 0 ? 1 / root(value) : V{};
}

// For exponents up to 0. Below 2^-100 it gives 0, which keeps slow subnormals out of the sums.
template <typename V>
TS3D_LANES V power_of_two(V exponent) {
  using T = Element<V>;
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kMantissa = kSingle ? 23 : 52, kTerms = kSingle ? 7 : 13;
  using Bits = Vector<std::conditional_t<kSingle, uint32_t, uint64_t>, sizeof(V)>;
  // Adding this leaves the nearest integer in the low bits.
  constexpr T kRounder = T(int64_t(3) << (kMantissa - 1));
  const V clamped = greatest(exponent, V{} - 100);
  const V shifted = clamped + kRounder;
  const V fraction = clamped - (shifted - kRounder);
  double coefficients[kTerms + 1] = {1};
  TS3D_UNROLL
  for (int k = 1; k <= kTerms; ++k) coefficients[k] = coefficients[k - 1] * M_LN2 / k;
  V series = V{} + T(coefficients[kTerms]);
  TS3D_UNROLL
  for (int k = kTerms - 1; k >= 0; --k) series = series * fraction + T(coefficients[k]);
  const V result = V(Bits(series) + (Bits(shifted) << kMantissa));
  return exponent > -100 ? result : V{};
}

#endif

}  // namespace ts3d::transport
