// A block of 1,024 threads as the team of transport/problem.h.
#pragma once

#include "core/block.cuh"
#include "transport/dense.h"

namespace ts3d::transport {

constexpr int kTeamThreads = 1024;

__device__ __forceinline__ float warp_least(float value) {
  // Flipping a negative float's other bits makes floats sort as integers.
  const auto flip = [](int bits) { return bits ^ ((bits >> 31) & 0x7fffffff); };
  return __int_as_float(flip(warp_min(flip(__float_as_int(value)))));
}

__device__ __forceinline__ double warp_least(double value) {
  const auto flip = [](int64_t bits) { return bits ^ ((bits >> 63) & INT64_MAX); };
  const int64_t key = flip(__double_as_longlong(value));
  const int high = warp_min(int(key >> 32));
  const unsigned low = warp_min(int(key >> 32) == high ? unsigned(key) : ~0u);
  return __longlong_as_double(flip(int64_t(uint64_t(high) << 32 | low)));
}

struct Block {
  static constexpr bool kSerial = false;
  static constexpr double kArcsPerNode = 2;

  template <typename Body>
  TS3D_LANES void each(int count, Body body) {
    for (int i = threadIdx.x; i < count; i += kTeamThreads) body(i);
    __syncthreads();
  }

  template <typename Body>
  TS3D_LANES void each_apart(int count, Body body) {
    each(32 * count, [&](int i) {
      if (lane_id() == 0) body(i / 32);
    });
  }

  template <typename Term>
  TS3D_LANES auto sum(int count, Term term) {
    decltype(term(0) + 0.0f) total = 0;
    for (int i = threadIdx.x; i < count; i += kTeamThreads) total += term(i);
    return block_sum(total);
  }

  template <typename Value>
  TS3D_LANES Minimum argmin(int count, Value value_of) {
    Minimum best{kInfinity<double>, 0};
    for (int i = threadIdx.x; i < count; i += kTeamThreads) {
      const double value = value_of(i);
      if (value < best.value) best = {value, i};
    }
    return block_minimum(best);
  }

  // The greatest of some integers, none negative.
  template <typename Value>
  TS3D_LANES int highest(int count, Value value_of) {
    __shared__ int of_warp[32];
    int best = 0;
    for (int i = threadIdx.x; i < count; i += kTeamThreads) best = max(best, value_of(i));
    best = warp_max(best);
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = best;
    __syncthreads();
    best = warp_max(of_warp[lane_id()]);
    __syncthreads();
    return best;
  }

  template <typename Test, typename Body>
  TS3D_LANES int select(int count, Test test, Body body) {
    int passed = 0;
    for (int i = threadIdx.x; i < round_up(count, kTeamThreads); i += kTeamThreads) {
      const int passes = i < count && test(i);
      int total;
      const int rank = passed + block_exclusive_scan(passes, total);
      if (passes) body(rank, i);
      passed += total;
    }
    __syncthreads();
    return passed;
  }

  // By a bitonic sort of each run, in which the keys past the end count as the greatest.
  TS3D_LANES void halve(uint64_t* keys, int count, int run) {
    for (int sorted = 2; sorted <= run; sorted *= 2) {
      for (int gap = sorted / 2; gap > 0; gap /= 2) {
        each(int(round_up(count, sorted)) / 2, [&](int k) {
          const int i = 2 * k - (k & (gap - 1)), j = i ^ (2 * gap == sorted ? sorted - 1 : gap);
          if (j >= count) return;
          const uint64_t first = keys[i], second = keys[j];
          if (second < first) keys[i] = second, keys[j] = first;
        });
        if (sorted == run) return;  // the first step of the last merge parts the halves
      }
    }
  }

  TS3D_LANES void add(int* total, int term) { atomicAdd(total, term); }

  TS3D_LANES void add(int64_t* total, int64_t term) {
    atomicAdd(reinterpret_cast<unsigned long long*>(total), term);
  }

  template <typename T, int kDims>
  TS3D_LANES void tighten(const Cloud<T, kDims>& x, const Cloud<T, kDims>& y, const T* y_duals,
                          T* x_duals) {
    each(x.size, [&](int i) { x_duals[i] = tightest_dual<T>(x, i, y, y_duals); });
  }

  template <int kDims>
  TS3D_LANES Minimum cheapest_arc(const Cloud<double, kDims>& x, int first, int rows,
                                  const Cloud<double, kDims>& y, const double* a, const double* b) {
    return argmin(rows * y.size, [&](int arc) {
      const int i = first + arc / y.size, j = arc % y.size;
      return distance(x, i, y, j) + b[j] + a[i];
    });
  }

 private:
  TS3D_LANES static Minimum warp_minimum(Minimum own) {
    const double value = warp_least(own.value);
    return {value, warp_min(own.value == value ? own.index : INT_MAX)};
  }

  TS3D_LANES static Minimum block_minimum(Minimum own) {
    __shared__ Minimum of_warp[32];
    own = warp_minimum(own);
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    own = warp_minimum(of_warp[lane_id()]);
    __syncthreads();
    return own;
  }
};

}  // namespace ts3d::transport
