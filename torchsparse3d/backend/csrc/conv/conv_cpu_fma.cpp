// Convolution on the CPU. A task is a block of output rows whose sums stay in the L2 cache. For
// each tap it lists the block's real pairs and runs the register tile over them, reading input
// rows through pointers, so nothing is gathered and no absent neighbour is multiplied. A row's sum
// never depends on the split into tasks.
#include "conv/conv.h"
#include "conv/kernels.h"

#include <algorithm>
#include <vector>

#include "conv/skipping_tile_cpu.h"
#include "core/binding.h"
#include "core/vectorized.h"

namespace ts3d {
namespace {

template <typename T>
struct Problem {
  const T* x;                // [input rows, in channels]
  const int32_t* neighbors;  // [taps, rows]
  int64_t input_rows, rows;
  Weight weight;
  std::vector<T> scale, shift;
  const T* residual;
  bool relu;
  T* out;

  void finish(int64_t row, int first, int count, const T* __restrict sums) const {
    const int64_t offset = row * weight.out_channels() + first;
    T* __restrict target = out + offset;
    const T *factor = scale.data() + first, *term = shift.data() + first;
    const T* const added = residual ? residual + offset : nullptr;
    const bool clips = relu;
    for (int c = 0; c < count; ++c) {
      T value = sums[c] * factor[c] + term[c];
      if (added) value += added[c];
      target[c] = clips ? ts3d::relu(value) : value;
    }
  }
};

// [group, tap in use, panel, input, column], zero-padded to whole panels of `columns` outputs.
template <typename T>
void pack(const Weight& weight, const std::vector<int>& taps, int panels, int columns, T* packed) {
  constexpr int kStrip = 16;  // outputs lie far apart, and more at once would evict each other
  const int64_t grain = 1 + 16384 / (columns * weight.taps);
  const int output_step = weight.output_step();
  const auto pack_strip = [&](const auto* elements, int block, int input, int first) {
    const int group = block / panels, panel = block % panels, output = panel * columns + first;
    const int width = smaller(kStrip, columns - first);
    const int present = std::clamp(weight.outputs - output, 0, width);
    for (size_t i = 0; i < taps.size(); ++i) {
      const int offset = weight.offset(group, taps[i], input, output);
      const int64_t piece = (group * taps.size() + i) * panels + panel;
      T* target = packed + (piece * weight.inputs + input) * columns + first;
      for (int c = 0; c < present; ++c) target[c] = T(elements[offset + c * output_step]);
      std::fill(target + present, target + width, T(0));
    }
  };
  const int64_t count = int64_t(weight.groups) * panels * weight.inputs;
  parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    weight.values.with_elements([&](const auto* elements) {
      for (int first = 0; first < columns; first += kStrip) {
        for (int64_t i = begin; i < end; ++i)
          pack_strip(elements, int(i / weight.inputs), i % weight.inputs, first);
      }
    });
  });
}

template <typename T>
bool are_finite(const T* values, int64_t count) {
  std::atomic<bool> all{true};
  parallel_vectorized(count, 1 << 16, [&](int64_t begin, int64_t end) {
    int others = 0;
    for (int64_t i = begin; i < end; ++i) others |= values[i] - values[i] != 0;
    if (others) all = false;
  });
  return all;
}

template <typename T>
void run_tiled(const Problem<T>& p) {
  const Weight& weight = p.weight;
  const int64_t x_size = p.input_rows * weight.in_channels();
  const auto skipping = choose_skipping_tile(p.x, x_size, weight.inputs, weight.outputs);
  const Tile<T> tile = skipping ? skipping->tile : choose_tile<T>(weight.outputs);
  const int panels = int(ceil_div(weight.outputs, tile.columns));
  const int64_t panel_weights = int64_t(weight.inputs) * tile.columns;
  const std::vector<int> taps = taps_in_use(p.neighbors, weight.taps, p.rows);
  const int64_t used = taps.size(), packed_size = weight.groups * used * panels * panel_weights;
  const Buffer<T> packed(packed_size);
  pack<T>(weight, taps, panels, tile.columns, packed);

  // Zero times a weight that is not finite is NaN, so then nothing is skipped.
  const bool skips = skipping && are_finite<T>(packed, packed_size);
  const int64_t marked_bytes = skipping ? x_size / 8 : 0;
  const Buffer<uint8_t> nonzero(marked_bytes + sizeof(uint64_t));  // it is read in words
  parallel_for(marked_bytes, 1 << 13, [&](int64_t begin, int64_t end) {
    if (skips) return skipping->mark_nonzero(p.x + 8 * begin, end - begin, nonzero + begin);
    std::fill(nonzero + begin, nonzero + end, 0xff);
  });

  const int64_t balanced = ceil_div(p.rows, 4 * thread_count());
  const int64_t cached = (1 << 19) / sizeof(T) / (weight.inputs + panels * tile.columns);
  const int height = int(std::clamp<int64_t>(smaller(balanced, cached), 64, 512));
  const int64_t blocks = ceil_div(p.rows, height), panel_size = (height + 1) * tile.columns;
  parallel_tasks(blocks * weight.groups, [&](auto next) {
    const Buffer<T> sums(panels * panel_size);  // [panel, row, column]; the last row is a sink
    std::vector<int32_t> present(height);
    std::vector<const T*> sources(height + Tile<T>::kMaxRows);
    std::vector<T*> targets(sources.size());
    for (int64_t task; (task = next()) >= 0;) {
      const int group = task % weight.groups;
      const int64_t first = task / weight.groups * height;
      const int count = int(smaller<int64_t>(height, p.rows - first));
      std::fill_n(static_cast<T*>(sums), panels * panel_size, T(0));
      for (int tap = 0; tap < used; ++tap) {
        const int32_t* neighbors = p.neighbors + taps[tap] * p.rows + first;
        const int pairs = list_present(neighbors, count, present.data());
        if (tap + 1 < used) prefetch(neighbors + p.rows, count);
        if (pairs == 0) continue;
        const int padded = pairs + Tile<T>::kMaxRows;
        for (int i = 0; i < padded; ++i) {
          const int64_t source = neighbors[present[smaller(i, pairs - 1)]];
          sources[i] = p.x + source * weight.in_channels() + group * weight.inputs;
          targets[i] = sums + (i < pairs ? present[i] : height) * tile.columns;
        }
        const T* factors = packed + (group * used + tap) * panels * panel_weights;
        for (int panel = 0; panel < panels; ++panel, factors += panel_weights) {
          const bool is_last = tap + 1 == used && panel + 1 == panels;
          tile.multiply({sources.data(), 1, factors, weight.inputs, targets.data(), pairs,
                         panel == 0, is_last ? nullptr : factors + panel_weights, p.x, nonzero});
          for (int i = 0; i < padded && panel + 1 < panels; ++i) targets[i] += panel_size;
        }
      }
      vectorized([&] {
        for (int row = 0; row < count; ++row) {
          for (int panel = 0; panel < panels; ++panel) {
            const int column = panel * tile.columns;
            p.finish(first + row, group * weight.outputs + column,
                     smaller(tile.columns, weight.outputs - column),
                     sums + panel * panel_size + row * tile.columns);
          }
        }
      });
    }
  });
}

template <typename T>
void run_depthwise(const Problem<T>& p) {
  const int channels = p.weight.groups, taps = p.weight.taps;
  std::vector<T> packed(int64_t(taps) * channels);
  for (size_t i = 0; i < packed.size(); ++i) {
    packed[i] = p.weight.template at<T>(i % channels, int(i / channels), 0, 0);
  }
  parallel_vectorized(p.rows, 256, [&](int64_t begin, int64_t end) {
    std::vector<T> sums(channels);
    for (int64_t row = begin; row < end; ++row) {
      std::fill(sums.begin(), sums.end(), T(0));
      for (int tap = 0; tap < taps; ++tap) {
        const int64_t neighbor = p.neighbors[tap * p.rows + row];
        if (neighbor < 0) continue;
        const T *source = p.x + neighbor * channels, *factors = &packed[int64_t(tap) * channels];
        for (int c = 0; c < channels; ++c) sums[c] += source[c] * factors[c];
      }
      p.finish(row, 0, channels, sums.data());
    }
  });
}

}  // namespace

void conv(const Context&, Array x, Array weight_array, Array table, int64_t groups, bool transposed,
          bool mirrored, bool, Array bias, Array gamma, Array beta, Array mean, Array variance,
          double epsilon, Array residual, bool relu, Array out) {
  const Weight weight(weight_array, groups, transposed, mirrored);
  const int64_t rows = out.size(0);
  const int channels = weight.out_channels();
  const OutputAffine affine(channels, bias, gamma, beta, mean, variance, epsilon);
  dispatch_real(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    Problem<T> p{x.as<T>({x.size(0), weight.in_channels()}),
                 table.as<int32_t>({weight.taps, rows}),
                 x.size(0),
                 rows,
                 weight,
                 std::vector<T>(channels),
                 std::vector<T>(channels),
                 residual.optional<T>({rows, channels}),
                 relu,
                 out.as<T>({rows, channels})};
    prefer_huge_pages(p.out, rows * channels);
    for (int c = 0; c < channels; ++c) affine.fold(c, p.scale[c], p.shift[c]);
    const bool depthwise = weight.inputs == 1 && weight.outputs == 1;
    depthwise ? run_depthwise(p) : run_tiled(p);
  });
}
TS3D_EXPORT(conv);

}  // namespace ts3d
