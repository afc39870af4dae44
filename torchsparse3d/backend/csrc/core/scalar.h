// Element types and the small numeric helpers that host and device code share.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define TS3D_HD __host__ __device__ __forceinline__
#define TS3D_LAMBDA [=] __device__
#else
#define TS3D_HD inline
#define TS3D_LAMBDA [=]
#endif

namespace ts3d {

// The type that sums of T are kept in.
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

TS3D_HD constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
TS3D_HD constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <typename T>
TS3D_HD constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
TS3D_HD constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

// Unlike fmax, this keeps a NaN.
template <typename T>
TS3D_HD T relu(T value) {
  return value < T(0) ? T(0) : value;
}

TS3D_HD int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

TS3D_HD int count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#elif defined(__POPCNT__) || !defined(__x86_64__)
  return __builtin_popcountll(bits);
#else
  // Inline arithmetic beats the library call that baseline x86-64 would make.
  bits -= (bits >> 1) & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333);
  return int((((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101) >> 56);
#endif
}

}  // namespace ts3d
