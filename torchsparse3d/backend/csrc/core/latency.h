// For kernels whose threads walk lists: on CUDA their time is the wait for memory.
#pragma once

#include "core/for_each.h"

// Unrolls the next loop on CUDA, so that its loads overlap.
#ifdef __CUDA_ARCH__
#define TS3D_PRAGMA(text) _Pragma(#text)
#define TS3D_UNROLL(times) TS3D_PRAGMA(unroll times)
#else
#define TS3D_UNROLL(times)
#endif

namespace ts3d {

#ifdef __CUDACC__
constexpr int kBatch = 4;  // entries of a list that a thread loads before it uses any

template <int kRegisters, typename Body>
__global__ void __launch_bounds__(128, blocks_that_fit(128, 512 / kRegisters))
    for_each_with_kernel(int64_t count, Body body) {
  const int64_t step = int64_t(gridDim.x) * 128;
  for (int64_t i = int64_t(blockIdx.x) * 128 + threadIdx.x; i < count; i += step) body(i);
}
#else
constexpr int kBatch = 1;
#endif

// `for_each`, with up to `kRegisters` a thread. Left alone, the CUDA compiler saves registers by
// making each load wait for the one before, or takes so many that the grid runs in two waves.
template <int kRegisters, typename Body>
void for_each_with(const Context& context, int64_t count, Body body, int64_t grain) {
#ifdef __CUDACC__
  const int64_t blocks = smaller<int64_t>(ceil_div(count, 128), 1 << 21);
  launch(context, for_each_with_kernel<kRegisters, Body>, dim3(blocks), 128, 0, count, body);
#else
  for_each(context, count, body, grain);
#endif
}

TS3D_HD void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

}  // namespace ts3d
