// Several consecutive channels, moved with one load or store.
#pragma once

#include "core/launch.cuh"

namespace ts3d {

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount > 16 ? 16 : sizeof(T) * kCount) Vector {
  T at[kCount];
};

// The plain words of a vector. Copying a struct of __half would move it two bytes at a time.
template <typename T, int kCount>
using WordsOf = std::conditional_t<sizeof(T) == 2 && kCount % 2 == 0,
                                   Vector<uint32_t, (kCount + 1) / 2>, Vector<T, kCount>>;

template <int kCount, typename T>
__device__ __forceinline__ Vector<T, kCount> load_vector(const T* source) {
  const auto words = *reinterpret_cast<const WordsOf<T, kCount>*>(source);
  return reinterpret_cast<const Vector<T, kCount>&>(words);
}

enum class Reads { Plain, Constant, LastTime };  // which tells the caches what to keep

// 16 bytes, or zeros. As one predicated instruction, a run of these is in flight together.
template <Reads kReads>
__device__ __forceinline__ uint4 load_piece(const void* source, bool present) {
  uint4 piece = {};
#define TS3D_LOAD(kind)                                                     \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global" kind    \
               ".v4.b32 {%0, %1, %2, %3}, [%4]; }"                          \
               : "+r"(piece.x), "+r"(piece.y), "+r"(piece.z), "+r"(piece.w) \
               : "l"(source), "r"(int(present))                             \
               : "memory")
  if constexpr (kReads == Reads::Plain) TS3D_LOAD("");
  if constexpr (kReads == Reads::Constant) TS3D_LOAD(".nc");
  if constexpr (kReads == Reads::LastTime) TS3D_LOAD(".cs");
#undef TS3D_LOAD
  return piece;
}

template <int kCount, typename T>
__device__ __forceinline__ void load_widened(const T* source, Accumulator<T> (&values)[kCount]) {
  const auto vector = load_vector<kCount>(source);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = Accumulator<T>(vector.at[i]);
}

template <int kCount, typename T>
__device__ __forceinline__ void store_narrowed(T* target, const Accumulator<T> (&values)[kCount]) {
  Vector<T, kCount> vector;
  if constexpr (sizeof(T) == 2 && kCount % 2 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (std::is_same_v<T, __half>) {
        reinterpret_cast<__half2&>(vector.at[i]) = __floats2half2_rn(values[i], values[i + 1]);
      } else {
        reinterpret_cast<__nv_bfloat162&>(vector.at[i]) =
            __floats2bfloat162_rn(values[i], values[i + 1]);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) vector.at[i] = T(values[i]);
  }
  *reinterpret_cast<WordsOf<T, kCount>*>(target) = reinterpret_cast<WordsOf<T, kCount>&>(vector);
}

}  // namespace ts3d
