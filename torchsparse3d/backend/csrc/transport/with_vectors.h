// Runs vector code, written once, with this processor's widest vectors.
#pragma once

#include "core/array.h"
#include "core/parallel.h"
#include "transport/lanes.h"

namespace ts3d::transport {

template <typename T, typename Body>
TS3D_AVX512 __attribute__((flatten)) void with_avx512(const Body& body) {
  body(Type<Vector<T, 64>>{});
}

template <typename T, typename Body>
TS3D_AVX2 __attribute__((flatten)) void with_avx2(const Body& body) {
  body(Type<Vector<T, 32>>{});
}

// Calls `body(Type<V>)`, where V is a vector of T.
template <typename T, typename Body>
void with_vectors(const Body& body) {
  if (instruction_set() == InstructionSet::Avx512) return with_avx512<T>(body);
  if (instruction_set() == InstructionSet::Avx2) return with_avx2<T>(body);
  body(Type<Vector<T, 16>>{});
}

}  // namespace ts3d::transport
