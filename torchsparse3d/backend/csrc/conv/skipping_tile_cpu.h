// A tile for AVX2 that skips the zeros in its input, of which a ReLU leaves about half.
//
// Rows have their zeros in different places, so it takes one row at a time, and a wide panel of
// weights instead. Each product then loads its own weights, which must come from the L1 cache, so
// many rows pass one slice of the panel before the next. Sums run in the dense tile's order and
// give the same bits, so the choice between the two never shows in a result.
#pragma once

#include <cstring>
#include <optional>

#include "conv/tile.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace ts3d {

template <typename T>
struct SkippingTile {
  Tile<T> tile;
  // Sets a bit for each value that is not zero, as NaN is not, eight to a byte.
  void (*mark_nonzero)(const T* values, int64_t bytes, uint8_t* bits);
};

// For an input of `size` values. Nothing where the dense tile is faster.
template <typename T>
std::optional<SkippingTile<T>> choose_skipping_tile(const T*, int64_t, int, int) {
  return {};
}

#ifdef __x86_64__

TS3D_AVX2 inline void avx2_mark_nonzero(const float* values, int64_t bytes, uint8_t* bits) {
  for (int64_t i = 0; i < bytes; ++i) {
    const __m256 differ = _mm256_cmp_ps(_mm256_loadu_ps(values + 8 * i), __m256{}, _CMP_NEQ_UQ);
    bits[i] = uint8_t(_mm256_movemask_ps(differ));
  }
}

// Adds the products of up to 64 steps from `first`. Sums wait in `partial` for the next slice.
template <int kVectors, bool kIsFirst, bool kIsLast>
__attribute__((target("avx2,fma,bmi"), noinline)) void add_slice(const Product<float>& product,
                                                                 int first, int steps,
                                                                 __m256* partial) {
  constexpr int kColumns = 8 * kVectors, kAhead = 4;
  const Product<float> p = product;
  const float* const weights = p.b + first * kColumns;
  const float* const next_weights = kIsLast ? p.next_b : weights + steps * kColumns;
  const int prefetched = next_weights ? steps : 0;
  const uint64_t in_slice = ~uint64_t(0) >> (64 - steps);
  const auto nonzero_bits = [&](const float* values) {
    uint64_t bits;
    std::memcpy(&bits, p.nonzero + size_t(values - p.all_a) / 8, sizeof(bits));
    return bits & in_slice;
  };
  // The end of a row's loop is mispredicted, so the next row's start is loaded before it.
  const float* next_values = p.a[0] + first;
  uint64_t next_bits = nonzero_bits(next_values);
  for (int r = 0; r < p.count; ++r, partial += kVectors) {
    const float* const values = next_values;
    uint64_t bits = next_bits;
    __m256 sums[kVectors];
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) sums[v] = kIsFirst ? __m256{} : partial[v];
    next_values = p.a[r + 1] + first, next_bits = nonzero_bits(next_values);
    prefetch(p.a[r + kAhead] + first, 64);
    for (int c = 0; r < prefetched && c < kColumns; c += 16) {
      __builtin_prefetch(next_weights + r * kColumns + c, 0, 2);  // into L2: L1 is full
    }
    if (kIsLast) prefetch(p.out[r], kColumns);
    for (; bits; bits &= bits - 1) {
      const size_t step = _tzcnt_u64(bits);
      const __m256* factors = reinterpret_cast<const __m256*>(weights + step * kColumns);
      asm("" : "+r"(factors));  // keeps the address in one register, which loads faster
#pragma GCC unroll 12
      for (int v = 0; v < kVectors; ++v) sums[v] += values[step] * factors[v];
    }
    __m256* const out = kIsLast ? reinterpret_cast<__m256*>(p.out[r]) : partial;
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) out[v] = kIsLast ? out[v] + sums[v] : sums[v];
  }
}

template <int kVectors>
void skipping_multiply(const Product<float>& all) {
  constexpr int kMostRows = 192;
  alignas(64) __m256 partial[kMostRows * kVectors];
  const int slice = int(round_up(ceil_div(all.steps, ceil_div(all.steps, 64)), 8));
  const int rows = int(ceil_div(all.count, ceil_div(all.count, kMostRows)));
  for (int begin = 0; begin < all.count; begin += rows) {
    Product<float> p = all;
    p.a += begin, p.out += begin, p.count = smaller(rows, all.count - begin);
    if (begin + rows < all.count) p.next_b = nullptr;
    if (slice == p.steps) {
      add_slice<kVectors, true, true>(p, 0, slice, partial);
      continue;
    }
    add_slice<kVectors, true, false>(p, 0, slice, partial);
    int first = slice;
    for (; first + slice < p.steps; first += slice) {
      add_slice<kVectors, false, false>(p, first, slice, partial);
    }
    add_slice<kVectors, false, true>(p, first, p.steps - first, partial);
  }
}

// By a sample at a prime stride, so that it meets every channel.
inline bool has_many_zeros(const float* values, int64_t size) {
  const int64_t stride = size < 1 << 16 ? 61 : size < 1 << 21 ? 1021 : 16381;
  int64_t seen = 0, zeros = 0;
  for (int64_t i = 0; i < size; i += stride) ++seen, zeros += values[i] == 0;
  return 4 * zeros > seen;
}

inline std::optional<SkippingTile<float>> choose_skipping_tile(const float* values, int64_t size,
                                                               int inputs, int outputs) {
  const bool fits = inputs % 8 == 0 && inputs >= 32 && (outputs % 96 == 0 || outputs % 64 == 0);
  const bool is_avx2 = instruction_set() == InstructionSet::Avx2 && __builtin_cpu_supports("bmi");
  if (!is_avx2 || !fits || !has_many_zeros(values, size)) return {};
  if (outputs % 96 == 0) return {{{skipping_multiply<12>, 1, 96}, avx2_mark_nonzero}};
  return {{{skipping_multiply<8>, 1, 64}, avx2_mark_nonzero}};
}

#endif

}  // namespace ts3d
