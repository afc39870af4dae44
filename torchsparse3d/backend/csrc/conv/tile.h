// The register tile behind the CPU convolutions, written once for every instruction set.
#pragma once

#include <algorithm>
#include <vector>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/scalar.h"

namespace ts3d {

// The multiply of one instruction set: kRows values of `a` by kVectors vectors of `b`, per step.
template <typename T, int kBytes, int kVectors, int kRows>
TS3D_INLINE void add_products(const T* const* a, int64_t a_step, const T* b, int steps,
                              T* const* out) {
  typedef T Vector __attribute__((vector_size(kBytes), aligned(sizeof(T)), may_alias));
  Vector sums[kRows][kVectors] = {};
  const T* rows[kRows];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) rows[r] = a[r];
  for (int64_t at = 0; at < steps * a_step; at += a_step, b += kVectors * kBytes / sizeof(T)) {
    Vector columns[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) columns[v] = reinterpret_cast<const Vector*>(b)[v];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += rows[r][at] * columns[v];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) reinterpret_cast<Vector*>(out[r])[v] += sums[r][v];
  }
}

// out[r][0..columns) += sum over s < steps of a[r][s * a_step] * b[s * columns + (0..columns)],
// for r below `count`. Pointer lists are read up to the next multiple of the tile's rows, and the
// skipping tile reads `a` up to Tile::kMaxRows beyond `count`.
template <typename T>
struct Product {
  const T* const* a;
  int64_t a_step;
  const T* b;
  int steps;
  T* const* out;
  int count;
  bool fetch_a;     // its rows are contiguous, and not in the cache yet
  const T* next_b;  // that of the product after this one, or null
  // For the skipping tile: the array that `a` points into, and a bit for each of its values.
  const T* all_a = nullptr;
  const uint8_t* nonzero = nullptr;
};

template <typename T, int kBytes, int kVectors, int kRows>
TS3D_INLINE void multiply(const Product<T> p) {
  constexpr int kColumns = kVectors * kBytes / sizeof(T), kAhead = 2 * kRows;
  for (int r = 0; r < p.count; r += kRows) {
    for (int i = r + kAhead; p.fetch_a && i < smaller(r + kAhead + kRows, p.count); ++i) {
      prefetch(p.a[i], p.steps);
    }
    if (p.next_b && 2 * r < p.steps) {
      prefetch(p.next_b + 2 * r * kColumns, smaller(2 * kRows, p.steps - 2 * r) * kColumns);
    }
    for (int i = 0; i < kRows; ++i) prefetch(p.out[r + i], kColumns);
    add_products<T, kBytes, kVectors, kRows>(p.a + r, p.a_step, p.b, p.steps, p.out + r);
  }
}

template <typename T>
struct Tile {
  static constexpr int kMaxRows = 8;
  void (*multiply)(const Product<T>&);
  int rows, columns;
};

#define TS3D_DEFINE_TILE(name, target, bytes)                                               \
  template <typename T, int kVectors, int kRows>                                            \
  target void name##_multiply(const Product<T>& product) {                                  \
    multiply<T, bytes, kVectors, kRows>(product);                                           \
  }                                                                                         \
  template <typename T, int kVectors, int kRows>                                            \
  Tile<T> name() {                                                                          \
    return {name##_multiply<T, kVectors, kRows>, kRows, kVectors * bytes / int(sizeof(T))}; \
  }

TS3D_DEFINE_TILE(portable_tile, , 16)
TS3D_DEFINE_TILE(avx2_tile, TS3D_AVX2, 32)
TS3D_DEFINE_TILE(avx512_tile, TS3D_AVX512, 64)
#undef TS3D_DEFINE_TILE

// The widest tile that wastes least on `columns`.
template <typename T>
Tile<T> choose_tile(int columns) {
  const int64_t bytes = int64_t(columns) * sizeof(T);
#ifdef __aarch64__
  // The portable vectors are NEON's here, which has 32 registers and multiplies by a lane.
  if (bytes <= 32) return portable_tile<T, 2, 8>();
  return portable_tile<T, 4, 5>();
#else
  const InstructionSet set = instruction_set();
  if (set == InstructionSet::Portable) return portable_tile<T, 2, 4>();
  if (bytes <= 32) return avx2_tile<T, 1, 8>();
  if (set == InstructionSet::Avx2) return avx2_tile<T, 2, 6>();
  const int64_t vectors = ceil_div(bytes, 64);
  if (vectors == 1) return avx512_tile<T, 1, 8>();
  if (vectors % 4 == 0) return avx512_tile<T, 4, 6>();
  return vectors % 3 == 0 ? avx512_tile<T, 3, 8>() : avx512_tile<T, 2, 8>();
#endif
}

// On a few voxels most taps have no pair, and their weights would be most of the work.
inline std::vector<int> taps_in_use(const int32_t* table, int taps, int64_t rows) {
  std::vector<int> used;
  used.reserve(taps);
  for (int tap = 0; tap < taps; ++tap, table += rows) {
    if (std::any_of(table, table + rows, [](int32_t row) { return row >= 0; })) used.push_back(tap);
  }
  return used;
}

// Writes the positions of the non-negative entries, without branching on them.
inline int list_present(const int32_t* entries, int count, int32_t* positions) {
  int found = 0;
  for (int i = 0; i < count; ++i) {
    positions[found] = i;
    found += entries[i] >= 0;
  }
  return found;
}

}  // namespace ts3d
