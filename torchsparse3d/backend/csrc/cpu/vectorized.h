// Compiles a piece of code once for each instruction set, and runs the best.
#pragma once

#include "cpu/parallel.h"

// Keeps a short loop whole until the vectoriser has seen it.
#define TS3D_LANES _Pragma("GCC unroll 1")

namespace ts3d::cloud {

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

}  // namespace ts3d::cloud
