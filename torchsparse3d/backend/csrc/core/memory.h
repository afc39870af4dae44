// Scratch memory on the CPU, and hints about memory that is soon to be used.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "core/scalar.h"

namespace ts3d {

// For memory that is about to be written whole. A large allocation comes fresh from the system,
// and faulting it in by small pages can take longer than computing its values.
template <typename T>
void prefer_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kPage - 1) / kPage * kPage;
  const uintptr_t end = reinterpret_cast<uintptr_t>(data + count) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <typename T>
inline __attribute__((always_inline)) void prefetch(const T* data, int count) {
  for (int i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(data + i);
}

// Uninitialised scratch memory that starts on a cache line.
template <typename T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : data_(static_cast<T*>(std::aligned_alloc(64, round_up(count * sizeof(T) + 1, 64)))) {
    if (!data_) throw std::bad_alloc();
    prefer_huge_pages(data_, count);
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(data_); }
  operator T*() const { return data_; }

 private:
  T* data_;
};

}  // namespace ts3d
