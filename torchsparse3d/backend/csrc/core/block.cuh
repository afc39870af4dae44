// Reductions and scans over a warp or a block, always in the same order.
#pragma once

#include "core/launch.cuh"

namespace ts3d {

__device__ __forceinline__ int lane_id() { return threadIdx.x & 31; }

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
  for (int offset = 16; offset; offset >>= 1) value += __shfl_xor_sync(kFullWarp, value, offset);
  return value;
}

// Every lane gets the result. From sm_80 on, each of these three is one instruction.
template <typename T>
__device__ __forceinline__ T warp_min(T value) {
  static_assert(std::is_integral_v<T> && sizeof(T) == 4);
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kFullWarp, value);
#else
  for (int offset = 16; offset; offset >>= 1)
    value = min(value, __shfl_xor_sync(kFullWarp, value, offset));
  return value;
#endif
}

template <typename T>
__device__ __forceinline__ T warp_max(T value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullWarp, value);
#else
  return ~warp_min(~value);
#endif
}

__device__ __forceinline__ unsigned warp_or(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kFullWarp, value);
#else
  for (int offset = 16; offset; offset >>= 1) value |= __shfl_xor_sync(kFullWarp, value, offset);
  return value;
#endif
}

template <typename T>
__device__ __forceinline__ T warp_inclusive_scan(T value) {
  for (int offset = 1; offset < 32; offset <<= 1) {
    const T below = __shfl_up_sync(kFullWarp, value, offset);
    if (lane_id() >= offset) value += below;
  }
  return value;
}

// The sum of `value` over the threads before this one. Every thread of the block must call it.
template <typename T>
__device__ __forceinline__ T block_exclusive_scan(T value, T& total) {
  __shared__ T warp_totals[32];
  const T inclusive = warp_inclusive_scan(value);
  __syncthreads();  // an earlier call may still be reading
  if (lane_id() == 31) warp_totals[threadIdx.x / 32] = inclusive;
  __syncthreads();
  const T own = lane_id() < blockDim.x / 32 ? warp_totals[lane_id()] : T(0);
  const T warps = warp_inclusive_scan(own);
  total = __shfl_sync(kFullWarp, warps, 31);
  return inclusive - value + __shfl_sync(kFullWarp, warps - own, threadIdx.x / 32);
}

template <typename T>
__device__ __forceinline__ T block_sum(T value) {
  T total;
  block_exclusive_scan(value, total);
  return total;
}

}  // namespace ts3d
