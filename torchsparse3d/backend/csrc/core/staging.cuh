// From sm_80 on: copies into shared memory that go on while the thread works, and the loads that
// take tensor-core operands out of it.
#pragma once

#include "core/launch.cuh"

namespace ts3d {

#if __CUDA_ARCH__ >= 800
#define TS3D_FROM_SM80(...) asm volatile(__VA_ARGS__)
#else
#define TS3D_FROM_SM80(...) __trap()
#endif

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Copies 16 bytes, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_piece(uint32_t target, const void* source, bool present) {
  TS3D_FROM_SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(present ? 16 : 0) : "memory");
}

// Closes a group of this thread's copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
  TS3D_FROM_SM80("cp.async.commit_group;" :: : "memory");
}

// Waits for all but the newest groups of this thread.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  TS3D_FROM_SM80("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements. Lane 8i + j gives the address of row j of matrix i.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t address) {
  if constexpr (kTransposed) {
    TS3D_FROM_SM80(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]),
        "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
  } else {
    TS3D_FROM_SM80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]),
                   "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address));
  }
}

#undef TS3D_FROM_SM80

// The tile width, of 64, 96 and 128, that covers `channels` with the least padding.
inline int tile_columns(int channels) {
  int best = 128;
  for (int columns : {96, 64}) {
    if (round_up(channels, columns) < round_up(channels, best)) best = columns;
  }
  return best;
}

}  // namespace ts3d
