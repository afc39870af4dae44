// Compiles a piece of code once for each instruction set, and runs the best.
#pragma once

#include "core/parallel.h"

// Keeps a short loop whole until the vectoriser has seen it.
#define TS3D_LANES _Pragma("GCC unroll 1")

namespace ts3d {

template <typename Body>
TS3D_AVX512 __attribute__((flatten)) void run_avx512(const Body& body) {
  body();
}

template <typename Body>
TS3D_AVX2 __attribute__((flatten)) void run_avx2(const Body& body) {
  body();
}

// All that `body` calls is inlined into it, so it must not recurse.
template <typename Body>
void vectorized(const Body& body) {
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::Avx512) return run_avx512(body);
  if (set == InstructionSet::Avx2) return run_avx2(body);
  body();
}

// `parallel_for` with such a body.
template <typename Body>
void parallel_vectorized(int64_t count, int64_t grain, const Body& body) {
  parallel_for(count, grain,
               [&](int64_t begin, int64_t end) { vectorized([&] { body(begin, end); }); });
}

}  // namespace ts3d
