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
template <bool kWhole, int kChannels = kRunLength>
struct ChannelRuns {
  static constexpr int kLength = kChannels;
  int channels, count;

  TS3D_HD int length(int run) const {
    return kWhole ? kLength : smaller(int(kLength), channels - run * kLength);
  }
  TS3D_HD int64_t offset(int64_t row, int run) const { return row * channels + run * kLength; }

  // A short run is filled up with zeros.
  template <typename T, typename Wide>
  TS3D_HD void load(const T* rows, int64_t row, int run, Wide (&values)[kLength]) const {
    const T* source = rows + offset(row, run);
    if constexpr (kWhole) {
#ifdef __CUDA_ARCH__
      const auto vector = load_vector<kLength>(source);
      for (int i = 0; i < kLength; ++i) values[i] = Wide(vector.at[i]);
#else
      for (int i = 0; i < kLength; ++i) values[i] = Wide(source[i]);
#endif
    } else {
      for (int i = 0; i < kLength; ++i) values[i] = i < length(run) ? Wide(source[i]) : Wide(0);
    }
  }

  template <typename T, typename Wide>
  TS3D_HD void store(T* rows, int64_t row, int run, const Wide (&values)[kLength]) const {
    T* target = rows + offset(row, run);
    if constexpr (kWhole) {
#ifdef __CUDA_ARCH__
      Vector<T, kLength> vector;
      for (int i = 0; i < kLength; ++i) vector.at[i] = T(values[i]);
      using Words = WordsOf<T, kLength>;
      *reinterpret_cast<Words*>(target) = reinterpret_cast<const Words&>(vector);
#else
      for (int i = 0; i < kLength; ++i) target[i] = T(values[i]);
#endif
    } else {
      for (int i = 0; i < kLength; ++i) {
        if (i < length(run)) target[i] = T(values[i]);
      }
    }
  }
};

// Calls `body(runs)`, with runs that suit all of `tensors`. If it names their type `T`, they
// may be longer than `kRunLength`, to fill 16 bytes.
template <typename T = float, typename Body>
void with_runs(int64_t channels, std::initializer_list<const void*> tensors, Body&& body) {
  TS3D_REQUIRE(channels <= INT32_MAX - kRunLength);
  const int count = int(ceil_div(channels, kRunLength));
  bool whole = channels % kRunLength == 0;
  for (const void* tensor : tensors) whole &= reinterpret_cast<uintptr_t>(tensor) % 16 == 0;
  if constexpr (sizeof(T) * kRunLength == 8) {
    if (whole && count % 2 == 0)
      return body(ChannelRuns<true, 2 * kRunLength>{int(channels), count / 2});
  }
  whole ? body(ChannelRuns<true>{int(channels), count})
        : body(ChannelRuns<false>{int(channels), count});
}

}  // namespace ts3d
