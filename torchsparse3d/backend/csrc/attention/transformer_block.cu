// A block of Point Transformer V3 in one call: its convolution, and three more kernels.
#include <algorithm>

#include "attention/kernels.h"
#include "attention/row_layers.cuh"
#include "conv/kernels.h"

namespace ts3d::attention {
namespace {

struct WarpProduct {
  static constexpr int kMostRingBytes = 64 * 1024;  // sm_86 gives a block 99 KB

  static __device__ void show_copies() {}

  template <typename T, int C, int kSums, int kOperands, int kSide, typename Meanwhile>
  static __device__ __forceinline__ void multiply(Piece<kSide>* sums, Operand<kSide>* operands,
                                                  uint32_t strip, Meanwhile meanwhile) {
    using S = Squares<C>;
    meanwhile();
    const uint32_t own = strip + panel_offset(threadIdx.x % 8, threadIdx.x % 32 / 8);
#pragma unroll
    for (int panel = 0; panel < C / kPanelChannels; ++panel) {
      const int square = panel * kPanelChannels / kSide;
      const auto* a = operands[square % kOperands].at + 4 * panel % (kSide / 8);
#pragma unroll
      for (int tile = 0; tile < kSide / 8; ++tile) {
        uint32_t b[4];
        load_matrices<false>(b, own + panel * S::kPanelBytes + 8 * tile * kPanelRowBytes);
        mma<T>(sums[square % kSums].at[tile], a[0][0], a[0][1], a[1][0], a[1][1], b[0], b[1]);
        mma<T>(sums[square % kSums].at[tile], a[2][0], a[2][1], a[3][0], a[3][1], b[2], b[3]);
      }
    }
  }
};

void run_row_layers(const Context& context, const RowLayers& p, bool is_after) {
  if (p.channels >= 64 && use_hopper(context)) return row_layers_on_hopper(context, p, is_after);
  launch_row_layers<WarpProduct, 32, 64, 128, 256>(context, p, is_after);
}

// The data of a matrix, or null for None.
void* checked(const Array& matrix, DType dtype, int64_t rows, int64_t columns) {
  if (!matrix) return nullptr;
  require(matrix.dtype == dtype, "a tensor has the wrong dtype");
  require(matrix.size(0) == rows && matrix.numel() == rows * columns,
          "a tensor has the wrong shape");
  TS3D_REQUIRE(is_aligned(matrix.data));
  return matrix.data;
}

// The convolution reads `input` through `table`. `parameters` has the weight and bias of conv_proj,
// qkv, proj, fc1, fc2, conv_norm, norm1, norm2 and conv. `kept` is empty, or gets what the gradient
// needs. `work` is bytes for qkv and, if nothing is kept, for attention's results. `gates` and
// `narrow_out` may be None.
void transformer_block(const Context& context, Array x, Array input, Array table, Array count,
                       Array gates, Array order, Array query_starts, Array key_starts,
                       int64_t longest, int64_t heads, double scale, double conv_epsilon,
                       double epsilon1, double epsilon2, Arrays parameters, Arrays kept, Array work,
                       Array out, Array narrow_out) {
  enum { kConvolved, kPositions, kX1, kNormed1, kAttended, kLogSums, kX2, kNormed2, kKept };
  TS3D_REQUIRE(parameters.size == 18 && (kept.size == 0 || kept.size == kKept) && x && out);
  const DType dtype = input.dtype;
  const int64_t rows = x.size(0), channels = x.size(1), hidden = parameters.at[6].size(0);
  TS3D_REQUIRE(architecture(context) >= 80 && rows > 0 && rows <= INT32_MAX - kRowsOfBlock);
  TS3D_REQUIRE(dtype == DType::Float16 || dtype == DType::BFloat16);
  TS3D_REQUIRE(channels == 32 || channels == 64 || channels == 128 || channels == 256);
  TS3D_REQUIRE(hidden % channels == 0 && hidden > 0 && hidden <= kMostHiddenRatio * channels);
  TS3D_REQUIRE(heads > 0 && channels % heads == 0 && input.size(0) == rows);
  const auto linear = [&](int i, int64_t outputs, int64_t inputs) {
    require(bool(parameters.at[2 * i]), "a tensor is missing");
    return LinearLayer{checked(parameters.at[2 * i], dtype, outputs, inputs),
                       {parameters.at[2 * i + 1], outputs}};
  };
  const auto norm = [&](int i, double epsilon) {
    return NormLayer{
        {parameters.at[2 * i], channels}, {parameters.at[2 * i + 1], channels}, float(epsilon)};
  };
  const auto narrow = [&](const Array& array) { return checked(array, dtype, rows, channels); };
  const auto sums = [&](const Array& array) {
    const bool is_wide = array.dtype == DType::Float32;
    return SumRows{checked(array, is_wide ? array.dtype : dtype, rows, channels), is_wide};
  };

  Workspace space(work);
  const int64_t width = channels / heads;
  const Array qkv{space.take<uint16_t>(3 * rows * channels), dtype, 4, {rows, 3, heads, width}};
  Array saved[kKept];
  std::copy_n(kept.at, kept.size, saved);
  if (kept.size == 0) {
    saved[kX1] = out;  // a warp reads only what it will write
    saved[kConvolved] = {space.take<uint16_t>(rows * channels), dtype, 2, {rows, channels}};
    saved[kAttended] = {saved[kConvolved].data, dtype, 3, {rows, heads, width}};
    saved[kLogSums] = {space.take<float>(heads * rows), DType::Float32, 2, {heads, rows}};
  }
  const RowLayers p{dtype,
                    int(channels),
                    int(hidden),
                    rows,
                    count.optional<int32_t>({1}),
                    gates.optional<float>({2, rows}),
                    linear(0, channels, channels),
                    linear(1, 3 * channels, channels),
                    linear(2, channels, channels),
                    linear(3, hidden, channels),
                    linear(4, channels, hidden),
                    norm(5, conv_epsilon),
                    norm(6, epsilon1),
                    norm(7, epsilon2),
                    sums(x),
                    sums(saved[kX1]),
                    sums(saved[kX2]),
                    sums(out),
                    narrow(saved[kConvolved]),
                    narrow(saved[kPositions]),
                    narrow(saved[kNormed1]),
                    qkv.data,
                    narrow(saved[kAttended]),
                    narrow(saved[kNormed2]),
                    narrow(narrow_out)};
  conv(context, input, parameters.at[16], table, 1, false, false, false, parameters.at[17], {}, {},
       {}, {}, 0, {}, false, saved[kConvolved]);
  run_row_layers(context, p, false);
  attention(context, qkv, order, query_starts, key_starts, longest, scale, saved[kAttended],
            saved[kLogSums]);
  run_row_layers(context, p, true);
}
TS3D_EXPORT(transformer_block);

}  // namespace
}  // namespace ts3d::attention
