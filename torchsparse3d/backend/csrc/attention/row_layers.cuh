// All that a block of Point Transformer V3 does to each row alone, in two kernels:
//
//   before attention   x1 = x + conv_norm(conv_proj(convolved))   qkv = qkv(norm1(x1))
//   after it           x2 = x1 + gate1 * proj(attended)           out = x2 + gate2 * mlp(norm2(x2))
//
// A warp keeps 16 rows in registers throughout, since a product's result has the layout of the next
// one's operand. So the MLP's hidden features never reach memory. The weights stream through shared
// memory in squares, in the panels of wgmma.cuh, and a `Product` multiplies by one such square.
#pragma once

#include "attention/tiles.cuh"
#include "core/any_floats.h"
#include "core/wgmma.cuh"

namespace ts3d::attention {

constexpr int kRowWarps = 8, kRowThreads = 32 * kRowWarps, kRowsOfBlock = 16 * kRowWarps;
constexpr int kMostHiddenRatio = 4;

struct LinearLayer {
  const void* weight;  // [outputs, inputs], in the dtype of the products
  AnyFloats bias;
};

struct NormLayer {
  AnyFloats weight, bias;
  float epsilon;
};

// The sums of the branches are float32, or else have the dtype of the products.
struct SumRows {
  void* data;
  bool is_wide;
};

// Null results are left out. Only a gradient needs `positions`, `x2` and the normed rows.
struct RowLayers {
  DType dtype;
  int channels, hidden;
  int64_t capacity;
  const int32_t* count;
  const float* gates;  // [2, capacity], or null
  LinearLayer conv_proj, qkv, proj, fc1, fc2;
  NormLayer conv_norm, norm1, norm2;
  SumRows x, x1, x2, out;
  void *convolved, *positions, *normed1, *qkv_rows, *attended, *normed2, *narrow_out;
};

template <int C>
struct Squares {
  static constexpr int kSide = C < 64 ? C : 64, kCount = C / kSide;
  static constexpr int kPanelBytes = kSide * kPanelRowBytes, kBytes = 2 * kSide * kSide;
};

// A stage holds a row or a column of squares.
template <int C, typename Product>
struct Ring : Squares<C> {
  static constexpr int kStageBytes = Squares<C>::kCount * Squares<C>::kBytes;
  static constexpr int kStages = smaller(4, Product::kMostRingBytes / kStageBytes);
  static constexpr int kVectors = 4 + kMostHiddenRatio;
  static constexpr int kSharedBytes = 1024 + kStages * kStageBytes + kVectors * C * sizeof(float);
};

// 16 rows by `kSide` channels, as `mma` leaves them.
template <int kSide>
struct Piece {
  float at[kSide / 8][4] = {};

  // Calls `visit(value, half, column)` for each that this lane holds, less the lane's first column.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) visit(at[i / 4][i % 4], i / 2 % 2, i / 4 * 8 + i % 2);
  }
};

// The same in 16 bits, as `mma` takes them: [tile of 8 channels, half].
template <int kSide>
struct Operand {
  uint32_t at[kSide / 8][2];

  template <typename T>
  static __device__ __forceinline__ Operand of(const Piece<kSide>& piece) {
    Operand out;
#pragma unroll
    for (int i = 0; i < kSide / 4; ++i) {
      const float* pair = &piece.at[i / 2][i % 2 * 2];
      out.at[i / 2][i % 2] = packed<T>(pair[0], pair[1]);
    }
    return out;
  }
};

// x Phi(x) to 1e-6: the polynomial is log2 of the normal distribution's tail.
__device__ __forceinline__ float gelu(float x) {
  const float size = fabsf(x);
  float tail = fmaf(-0.000483743493f, size, 0.00716364046f);
  tail = fmaf(fmaf(tail, size, -0.0520436676f), size, -0.459731311f);
  tail = fmaf(fmaf(tail, size, -1.15092259f), size, -1.00001511f);
  return fmaf(-size, fast_exp2(tail), fmaxf(x, 0));
}

// A warp's view of its rows in global memory. Absent ones read as zeros.
template <typename T, int kSide>
class WarpRows {
 public:
  __device__ explicit WarpRows(const RowLayers& p)
      : first_(blockIdx.x * kRowsOfBlock + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4),
        end_(int(p.count ? smaller<int64_t>(*p.count, p.capacity) : p.capacity)) {}

  __device__ bool has_work() const { return blockIdx.x * kRowsOfBlock < end_; }

  __device__ float gate(const float* gates, int half) const {
    return gates && has(half) ? gates[first_ + 8 * half] : 1;
  }

  // A lane moves 8 channels at once, and then trades pairs with the others of its row.
  __device__ __forceinline__ Operand<kSide> load(const void* rows, int width, int piece) const {
    Operand<kSide> out;
#pragma unroll
    for (int i = 0; i < kSide / 16; ++i) {
      const T* source = static_cast<const T*>(rows) + offset(i % 2, width, piece, 8) + i / 2 * 32;
      const uint4 bits = has(i % 2) ? *reinterpret_cast<const uint4*>(source) : uint4{};
      const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) out.at[i / 2 * 4 + j][i % 2] = words[j];
    }
    return out;
  }

  __device__ __forceinline__ void store(void* rows, int width, int piece,
                                        Operand<kSide> own) const {
    if (!rows) return;
    trade(own);
#pragma unroll
    for (int i = 0; i < kSide / 16; ++i) {
      T* target = static_cast<T*>(rows) + offset(i % 2, width, piece, 8) + i / 2 * 32;
      const auto word = [&](int j) { return own.at[i / 2 * 4 + j][i % 2]; };
      if (has(i % 2)) *reinterpret_cast<uint4*>(target) = {word(0), word(1), word(2), word(3)};
    }
  }

  // Transposes each 4 x 4 words of four lanes. It is a step of its own, so that loads overlap.
  static __device__ __forceinline__ void trade(Operand<kSide>& own) {
#pragma unroll
    for (int bit = 1; bit <= 2; ++bit) {
      const bool is_upper = threadIdx.x & bit;
#pragma unroll
      for (int i = 0; i < kSide / 4; ++i) {
        if (i / 2 & bit) continue;
        uint32_t &low = own.at[i / 2][i % 2], &high = own.at[i / 2 + bit][i % 2];
        (is_upper ? low : high) = __shfl_xor_sync(kFullWarp, is_upper ? low : high, bit);
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ void load(const void* rows, Operand<kSide> (&own)[kCount]) const {
#pragma unroll
    for (int piece = 0; piece < kCount; ++piece) own[piece] = load(rows, kCount * kSide, piece);
#pragma unroll
    for (Operand<kSide>& each : own) trade(each);
  }

  template <int kCount>
  __device__ __forceinline__ void store(void* rows, const Piece<kSide> (&own)[kCount]) const {
    if (!rows) return;
#pragma unroll
    for (int piece = 0; piece < kCount; ++piece)
      store(rows, kCount * kSide, piece, Operand<kSide>::template of<T>(own[piece]));
  }

  template <int kCount>
  __device__ __forceinline__ void store(SumRows rows, const Piece<kSide> (&own)[kCount]) const {
    if (!rows.is_wide) return store(rows.data, own);
#pragma unroll
    for (int i = 0; i < kCount * kSide / 4; ++i) {
      const float* pair = &own[i / (kSide / 4)].at[i / 2 % (kSide / 8)][i % 2 * 2];
      float* target = static_cast<float*>(rows.data) + offset(i % 2, kCount * kSide, 0, 2);
      if (has(i % 2)) *reinterpret_cast<float2*>(target + i / 2 * 8) = {pair[0], pair[1]};
    }
  }

  template <int kCount>
  __device__ __forceinline__ void add(SumRows rows, Piece<kSide> (&own)[kCount]) const {
    const auto add_pairs = [&](auto pair_at) {
#pragma unroll
      for (int i = 0; i < kCount * kSide / 4; ++i) {
        const int piece = i / (kSide / 4), tile = i / 2 % (kSide / 8), half = i % 2;
        const float2 pair = pair_at(piece, tile, half);
        own[piece].at[tile][2 * half] += pair.x, own[piece].at[tile][2 * half + 1] += pair.y;
      }
    };
    if (rows.is_wide) {
      return add_pairs([&](int piece, int tile, int half) {
        const float* row = static_cast<float*>(rows.data) + offset(half, kCount * kSide, piece, 2);
        return has(half) ? *reinterpret_cast<const float2*>(row + 8 * tile) : float2{};
      });
    }
    Operand<kSide> narrow[kCount];
    load(rows.data, narrow);
    add_pairs([&](int piece, int tile, int half) {
      const uint32_t word = narrow[piece].at[tile][half];
      const T* pair = reinterpret_cast<const T*>(&word);
      return float2{float(pair[0]), float(pair[1])};
    });
  }

 private:
  __device__ bool has(int half) const { return first_ + 8 * half < end_; }
  __device__ int64_t offset(int half, int width, int piece, int run) const {
    return int64_t(first_ + 8 * half) * width + piece * kSide + threadIdx.x % 4 * run;
  }

  int first_, end_;
};

// A row of a weight's squares, or a column.
template <typename T>
struct Strip {
  const T* first;
  int row_step, square_step;
};

// The block's shared memory: a ring of strips, and the biases and norms' parameters as floats.
template <typename T, int C, typename Product, typename StripAt>
class Weights {
  using S = Ring<C, Product>;

 public:
  __device__ Weights(int strips, StripAt strip_at) : strips_(strips), strip_at_(strip_at) {
    extern __shared__ uint8_t dynamic_shared[];
    base_ = (shared_address(dynamic_shared) + 1023) & ~1023u;
    uint8_t* ring = dynamic_shared + (base_ - shared_address(dynamic_shared));
    vectors_ = reinterpret_cast<float*>(ring + S::kStages * S::kStageBytes);
#pragma unroll
    for (int strip = 0; strip + 1 < S::kStages; ++strip) fetch(strip);
  }

  // Vector `i` starts at the i-th multiple of C. They can be read after the first product.
  template <int kCount>
  __device__ __forceinline__ void hold(const AnyFloats (&vectors)[kCount], int last_size) const {
    static_assert(C <= kRowThreads);
    float values[S::kVectors];
#pragma unroll
    for (int i = 0; i < S::kVectors; ++i) {
      const int number = smaller(i, kCount - 1), place = (i - number) * C + threadIdx.x;
      values[i] = threadIdx.x < C && place < last_size ? vectors[number].get_or(place, 0.f) : 0;
    }
#pragma unroll
    for (int i = 0; i < S::kVectors; ++i) {
      if (threadIdx.x < C) vectors_[i * C + threadIdx.x] = values[i];
    }
  }

  // From this lane's first column of a piece on.
  __device__ const float* vector(int i, int piece) const {
    return static_cast<const float*>(
        __builtin_assume_aligned(vectors_ + i * C + piece * S::kSide + threadIdx.x % 4 * 2, 8));
  }

  // Multiplies by the next strip. A row of squares has one sum, and a column one operand.
  template <int kSums, int kOperands>
  __device__ __forceinline__ void multiply(Piece<S::kSide>* sums, Operand<S::kSide>* operands) {
    wait_for_copies<S::kStages - 2>();
    Product::show_copies();
    __syncthreads();
    const auto fetch_next = [&] { fetch(next_ + S::kStages - 1); };
    Product::template multiply<T, C, kSums, kOperands>(sums, operands, stage_of(next_), fetch_next);
    ++next_;
  }

 private:
  __device__ uint32_t stage_of(int strip) const {
    return base_ + unsigned(strip) % S::kStages * S::kStageBytes;
  }

  __device__ __forceinline__ void fetch(int number) const {
    constexpr int kPieces = S::kSide / 8, kPassRows = kRowThreads / kPieces;
    const int row = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
    if (number < strips_ && row < S::kSide) {
      const Strip<T> strip = strip_at_(number);
      const T* source = strip.first + row * strip.row_step + 8 * piece;
      const uint32_t target =
          stage_of(number) + piece / 4 * S::kPanelBytes + panel_offset(row, piece % 4);
#pragma unroll
      for (int square = 0; square < S::kCount; ++square) {
#pragma unroll
        for (int down = 0; down < S::kSide; down += kPassRows) {
          copy_piece(target + square * S::kBytes + down * kPanelRowBytes,
                     source + (square * strip.square_step + down * strip.row_step), true);
        }
      }
    }
    commit_copies();
  }

  uint32_t base_;
  float* vectors_;
  int next_ = 0, strips_;
  StripAt strip_at_;
};

// Hands `use(piece, normalized)` the layer norm of `rows`, whose parameters are two held vectors.
template <int kSide, int kCount, typename Held, typename Use>
__device__ __forceinline__ void normalize(Piece<kSide> (&rows)[kCount], const Held& held,
                                          int vector, float epsilon, Use use) {
  float means[2] = {}, factors[2] = {};
#pragma unroll
  for (auto& piece : rows) piece.for_each([&](float x, int half, int) { means[half] += x; });
#pragma unroll
  for (float& mean : means) mean = row_sum(mean) * (1.f / (kCount * kSide));
#pragma unroll
  for (auto& piece : rows) {
    piece.for_each([&](float x, int half, int) {
      factors[half] = fmaf(x - means[half], x - means[half], factors[half]);
    });
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    factors[half] = rsqrtf(row_sum(factors[half]) * (1.f / (kCount * kSide)) + epsilon);
    means[half] *= -factors[half];
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float *weight = held.vector(vector, i), *bias = held.vector(vector + 1, i);
    Piece<kSide> piece = rows[i];
    piece.for_each([&](float& x, int half, int column) {
      x = fmaf(fmaf(x, factors[half], means[half]), weight[column], bias[column]);
    });
    use(i, piece);
  }
}

constexpr int row_blocks(int channels) { return channels == 32 ? 3 : channels == 256 ? 1 : 2; }

template <typename T, int C, typename Product>
__global__ void __launch_bounds__(kRowThreads, row_blocks(C))
    before_attention(const __grid_constant__ RowLayers p) {
  constexpr int kSide = Squares<C>::kSide, kCount = Squares<C>::kCount;
  enum { kProjBias, kConvNorm, kNorm1 = kConvNorm + 2, kQkvBias = kNorm1 + 2 };
  const WarpRows<T, kSide> rows(p);
  if (!rows.has_work()) return;
  const auto strip_at = [&](int i) {
    const T* weight = static_cast<const T*>(i < kCount ? p.conv_proj.weight : p.qkv.weight);
    return Strip<T>{weight + (i < kCount ? i : i - kCount) * kSide * C, C, kSide};
  };
  Weights<T, C, Product, decltype(strip_at)> weights(4 * kCount, strip_at);
  weights.hold({p.conv_proj.bias, p.conv_norm.weight, p.conv_norm.bias, p.norm1.weight,
                p.norm1.bias, p.qkv.bias},
               3 * C);
  Operand<kSide> operands[kCount];
  wait_for_previous_kernel();
  allow_next_kernel();
  rows.load(p.convolved, operands);

  Piece<kSide> sums[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    weights.template multiply<1, kCount>(sums + i, operands);
    const float* bias = weights.vector(kProjBias, i);
    sums[i].for_each([&](float& x, int, int column) { x += bias[column]; });
  }
  rows.store(p.positions, sums);
  normalize(sums, weights, kConvNorm, p.conv_norm.epsilon,
            [&](int i, const Piece<kSide>& piece) { sums[i] = piece; });
  rows.add(p.x, sums);
  rows.store(p.x1, sums);
  normalize(sums, weights, kNorm1, p.norm1.epsilon, [&](int i, const Piece<kSide>& piece) {
    rows.store(p.normed1, C, i, operands[i] = Operand<kSide>::template of<T>(piece));
  });
#pragma unroll 1
  for (int i = 0; i < 3 * kCount; ++i) {
    Piece<kSide> piece;
    const float* bias = weights.vector(kQkvBias, i);
    piece.for_each([&](float& x, int, int column) { x = bias[column]; });
    weights.template multiply<1, kCount>(&piece, operands);
    rows.store(p.qkv_rows, 3 * C, i, Operand<kSide>::template of<T>(piece));
  }
}

template <typename T, int C, typename Product>
__global__ void __launch_bounds__(kRowThreads, C == 128 ? 1 : row_blocks(C))
    after_attention(const __grid_constant__ RowLayers p) {
  constexpr int kSide = Squares<C>::kSide, kCount = Squares<C>::kCount;
  enum { kProjBias, kNorm2, kFc2Bias = kNorm2 + 2, kFc1Bias };
  const WarpRows<T, kSide> rows(p);
  if (!rows.has_work()) return;
  // After proj, each piece of the hidden features takes a row of fc1 and then a column of fc2.
  const auto strip_at = [&](int i) {
    if (i < kCount) return Strip<T>{static_cast<const T*>(p.proj.weight) + i * kSide * C, C, kSide};
    const int first = (i - kCount) / 2 * kSide;
    return (i - kCount) % 2
               ? Strip<T>{static_cast<const T*>(p.fc2.weight) + first, p.hidden, kSide * p.hidden}
               : Strip<T>{static_cast<const T*>(p.fc1.weight) + first * C, C, kSide};
  };
  Weights<T, C, Product, decltype(strip_at)> weights(kCount + 2 * p.hidden / kSide, strip_at);
  weights.hold({p.proj.bias, p.norm2.weight, p.norm2.bias, p.fc2.bias, p.fc1.bias}, p.hidden);
  Operand<kSide> operands[kCount];
  wait_for_previous_kernel();
  rows.load(p.attended, operands);

  Piece<kSide> sums[kCount];
  float gates[] = {rows.gate(p.gates, 0), rows.gate(p.gates, 1)};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    weights.template multiply<1, kCount>(sums + i, operands);
    const float* bias = weights.vector(kProjBias, i);
    sums[i].for_each([&](float& x, int half, int column) { x = (x + bias[column]) * gates[half]; });
  }
  rows.add(p.x1, sums);
  rows.store(p.x2, sums);
#pragma unroll
  for (int half = 0; half < 2; ++half)
    gates[half] = rows.gate(p.gates ? p.gates + p.capacity : nullptr, half);
  normalize(sums, weights, kNorm2, p.norm2.epsilon, [&](int i, const Piece<kSide>& piece) {
    rows.store(p.normed2, C, i, operands[i] = Operand<kSide>::template of<T>(piece));
  });
#pragma unroll 1
  for (int i = 0; i < p.hidden / kSide; ++i) {
    Piece<kSide> hidden;
    const float* bias = weights.vector(kFc1Bias, i);
    hidden.for_each([&](float& x, int, int column) { x = bias[column]; });
    weights.template multiply<1, kCount>(&hidden, operands);
    hidden.for_each([&](float& x, int half, int) { x = gelu(x) * gates[half]; });
    auto activated = Operand<kSide>::template of<T>(hidden);
    weights.template multiply<kCount, 1>(sums, &activated);
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float* bias = weights.vector(kFc2Bias, i);
    sums[i].for_each(
        [&](float& x, int half, int column) { x = fmaf(bias[column], gates[half], x); });
  }
  rows.store(p.out, sums);
  rows.store(p.narrow_out, sums);
}

template <typename Product, int... kWidths>
void launch_row_layers(const Context& context, const RowLayers& p, bool is_after) {
  const auto run = [&](auto type, auto width) {
    using T = typename decltype(type)::type;
    constexpr int C = decltype(width)::value;
    if (p.channels != C) return;
    launch_early(context,
                 is_after ? after_attention<T, C, Product> : before_attention<T, C, Product>,
                 unsigned(ceil_div(p.capacity, kRowsOfBlock)), kRowThreads,
                 Ring<C, Product>::kSharedBytes, p);
  };
  const auto by_width = [&](auto type) {
    (run(type, std::integral_constant<int, kWidths>{}), ...);
  };
  p.dtype == DType::Float16 ? by_width(Type<__half>{}) : by_width(Type<__nv_bfloat16>{});
}

// For 64 channels or more.
void row_layers_on_hopper(const Context& context, const RowLayers& p, bool is_after);

}  // namespace ts3d::attention
