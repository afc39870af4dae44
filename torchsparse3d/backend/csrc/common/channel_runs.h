// Splits rows of features into runs of channels, one run a thread.
#pragma once

#include "common/array.h"

#ifdef __CUDACC__
#include "cuda/vector.cuh"
#endif

namespace ts3d {

struct ChannelRuns {
#ifdef __CUDACC__
  static constexpr int kLength = 4;
#else
  static constexpr int kLength = 16;
#endif

  int channels, count;
  bool vectors;  // whether every run is full, and aligned in each tensor that it is used on

  ChannelRuns(int64_t channels, std::initializer_list<const void*> tensors)
      : channels(int(channels)), count(int(ceil_div(channels, kLength))) {
    TS3D_REQUIRE(channels <= INT32_MAX - kLength);
    vectors = channels % kLength == 0;
    for (const void* tensor : tensors) vectors &= reinterpret_cast<uintptr_t>(tensor) % 16 == 0;
  }

  TS3D_HD int length(int run) const { return smaller(int(kLength), channels - run * kLength); }
  TS3D_HD int64_t offset(int64_t row, int run) const { return row * channels + run * kLength; }

  // A short run is filled up with zeros.
  template <typename T, typename Wide>
  TS3D_HD void load(const T* rows, int64_t row, int run, Wide (&values)[kLength]) const {
    const T* source = rows + offset(row, run);
    if (vectors) {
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
    if (vectors) {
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

template <typename T>
using Run = T[ChannelRuns::kLength];

}  // namespace ts3d
