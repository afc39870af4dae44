// Threads and instruction sets. The threads are torch's own, so set_num_threads governs them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "core/interrupt.h"

namespace ts3d {

int thread_count();

// Splits [0, count) into one range a thread, none shorter than `grain`, and gives `body` a few
// grains at a time. An exception stops all the threads, and reaches the caller.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// For tasks of uneven length. Each thread runs `worker(next)` once, and `next()` gives it task
// numbers until it returns -1, so a worker can keep scratch memory between tasks.
template <typename Worker>
void parallel_tasks(int64_t tasks, Worker&& worker) {
  std::atomic<int64_t> taken{0};
  const auto next = [&]() -> int64_t {
    check_interrupt();
    const int64_t task = taken.fetch_add(1, std::memory_order_relaxed);
    return task < tasks ? task : -1;
  };
  const int64_t threads = tasks < thread_count() ? tasks : thread_count();
  parallel_for(threads, 1, [&](int64_t, int64_t) { worker(next); });
}

enum class InstructionSet { Portable, Avx2, Avx512 };

// The best that this processor has, unless the tests have lowered it.
InstructionSet instruction_set();

// Marks a function to be compiled for an instruction set. Its body belongs in a TS3D_INLINE
// template.
#if defined(__x86_64__)
#define TS3D_AVX2 __attribute__((target("avx2,fma,popcnt")))
#define TS3D_AVX512 __attribute__((target("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma,popcnt")))
#else
#define TS3D_AVX2
#define TS3D_AVX512
#endif
#define TS3D_INLINE inline __attribute__((always_inline))

}  // namespace ts3d
