// Kernel launches: always on the call's stream, always checked, and skipped for an empty grid.
#pragma once

#include <cuda_runtime.h>

#include "core/scratch.h"

namespace ts3d {

constexpr unsigned kFullWarp = 0xffffffffu;

// For `__launch_bounds__`: `blocks`, or as many as fit on a multiprocessor of this architecture.
constexpr int blocks_that_fit(int threads, int blocks) {
#if __CUDA_ARCH__ == 750
  return smaller(blocks, 1024 / threads);
#elif __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 870 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1100
  return smaller(blocks, 1536 / threads);
#else
  return smaller(blocks, 2048 / threads);
#endif
}

// Throws, naming the cause and its remedy, unless `status` is success.
void check_cuda(cudaError_t status);

// What the code that runs on this device was compiled for, as 75 for sm_75. It is older than the
// card if the build has nothing newer.
int architecture(const Context& context);

// The most shared memory that a block may have, static and dynamic together: 64 KB on sm_75.
// Code for an old architecture keeps to that one's limit on any card, so any card can test it.
int shared_memory_limit(const Context& context);

// Raises a kernel's limit on dynamic shared memory, once per device. Throws if it is too much.
void allow_shared_memory(const Context& context, const void* kernel, int bytes);

// How many blocks of a kernel the device can run at once. Cached.
int resident_blocks(const Context& context, const void* kernel, int threads, int shared_bytes);

// Whether the wgmma kernels may run: on sm_90, unless the sm_80 path is forced.
bool use_hopper(const Context& context);

// Whether the code is for sm_90 or newer, and the driver can put such a launch in a graph.
bool can_launch_early(const Context& context);

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

inline bool is_aligned(const void* pointer, int bytes = 16) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

template <typename... Parameters, typename... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), dim3 grid, dim3 block,
            int shared_bytes, Arguments... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (shared_bytes > 32 * 1024) {
    allow_shared_memory(context, reinterpret_cast<const void*>(kernel), shared_bytes);
  }
  kernel<<<grid, block, shared_bytes, stream_of(context)>>>(arguments...);
  check_cuda(cudaGetLastError());
}

// Like `launch`, but the kernel may start as soon as the one before it calls `allow_next_kernel`.
// Its threads must call `wait_for_previous_kernel` before they touch anything that one writes.
template <typename Parameters>
void launch_early(const Context& context, void (*kernel)(Parameters), dim3 grid, dim3 block,
                  int shared_bytes, Parameters parameters) {
  if (shared_bytes > 32 * 1024) {
    allow_shared_memory(context, reinterpret_cast<const void*>(kernel), shared_bytes);
  }
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      grid, block, size_t(shared_bytes), stream_of(context), &early, can_launch_early(context)};
  check_cuda(cudaLaunchKernelEx(&config, kernel, parameters));
}

__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ts3d
