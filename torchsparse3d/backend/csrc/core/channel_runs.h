// Splits rows of features into runs of channels, one run a thread.
#pragma once

#include "core/array.h"

#ifdef __CUDACC__
#include "core/vector.cuh"
#endif

namespace ts3d {

#ifdef __CUDACC__
constexpr int kRunLength = 4;
#else
constexpr int kRunLength = 16;
#endif

template <typename T>
using Run = T[kRunLength];

// With `kWhole` every run is full and aligned. No branch then stands between one load and the next.
template <bool kWhole>
struct ChannelRuns {
  int channels, count;

  TS3D_HD int length(int run) const {
    return kWhole ? kRunLength : smaller(int(kRunLength), channels - run * kRunLength);
  }
  TS3D_HD int64_t offset(int64_t row, int run) const { return row * channels + run * kRunLength; }

  // A short run is filled up with zeros.
  template <typename T, typename Wide>
  TS3D_HD void load(const T* rows, int64_t row, int run, Wide (&values)[kRunLength]) const {
    const T* source = rows + offset(row, run);
    if constexpr (kWhole) {
#ifdef __CUDA_ARCH__
      const auto vector = load_vector<kRunLength>(source);
      for (int i = 0; i < kRunLength; ++i) values[i] = Wide(vector.at[i]);
#else
      for (int i = 0; i < kRunLength; ++i) values[i] = Wide(source[i]);
#endif
    } else {
      for (int i = 0; i < kRunLength; ++i) values[i] = i < length(run) ? Wide(source[i]) : Wide(0);
    }
  }

  template <typename T, typename Wide>
  TS3D_HD void store(T* rows, int64_t row, int run, const Wide (&values)[kRunLength]) const {
    T* target = rows + offset(row, run);
    if constexpr (kWhole) {
#ifdef __CUDA_ARCH__
      Vector<T, kRunLength> vector;
      for (int i = 0; i < kRunLength; ++i) vector.at[i] = T(values[i]);
      using Words = WordsOf<T, kRunLength>;
      *reinterpret_cast<Words*>(target) = reinterpret_cast<const Words&>(vector);
#else
      for (int i = 0; i < kRunLength; ++i) target[i] = T(values[i]);
#endif
    } else {
      for (int i = 0; i < kRunLength; ++i) {
        if (i < length(run)) target[i] = T(values[i]);
      }
    }
  }
};

// Calls `body(runs)`, with runs that suit all of `tensors`.
template <typename Body>
void with_runs(int64_t channels, std::initializer_list<const void*> tensors, Body&& body) {
  TS3D_REQUIRE(channels <= INT32_MAX - kRunLength);
  const int count = int(ceil_div(channels, kRunLength));
  bool whole = channels % kRunLength == 0;
  for (const void* tensor : tensors) whole &= reinterpret_cast<uintptr_t>(tensor) % 16 == 0;
  whole ? body(ChannelRuns<true>{int(channels), count})
        : body(ChannelRuns<false>{int(channels), count});
}

}  // namespace ts3d
