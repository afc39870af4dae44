// The host's access to a workspace, for code that is compiled for both devices.
#pragma once

#include "core/for_each.h"

namespace ts3d {

// Zeroes the memory from `begin` up to `end`.
inline void clear(const Context& context, void* begin, const void* end) {
  const size_t bytes = static_cast<const char*>(end) - static_cast<char*>(begin);
  if (bytes == 0) return;
#ifdef __CUDACC__
  check_cuda(cudaMemsetAsync(begin, 0, bytes, stream_of(context)));
#else
  std::memset(begin, 0, bytes);
#endif
}

inline void copy(const Context& context, const void* source, size_t bytes, void* target) {
  if (bytes == 0) return;
#ifdef __CUDACC__
  check_cuda(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice, stream_of(context)));
#else
  std::memcpy(target, source, bytes);
#endif
}

}  // namespace ts3d
