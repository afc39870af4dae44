// The weight gradient on the CPU. A task is one tap over one span of output rows. It takes its
// pairs a chunk at a time, copies the output gradients into padded panels, and runs the register
// tile with pairs as steps. Spans depend on the shapes alone and their partials are added in
// order, so the result is the same for any number of threads.
#include <algorithm>
#include <vector>

#include "conv/conv.h"
#include "conv/kernels.h"
#include "conv/tile.h"
#include "core/binding.h"
#include "core/vectorized.h"

namespace ts3d {
namespace {

constexpr int kChunk = 96;   // pairs
constexpr int kAhead = 6;    // pairs between the prefetch of a row and its copy
constexpr int kScan = 2048;  // table entries listed at a time
// Fewer products take less time than waking a thread.
constexpr int64_t kLeastShared = 1 << 20;

template <typename T>
class Accumulation {
 public:
  Accumulation(const T* x, const T* out_grad, const Weight& weight, Tile<T> tile)
      : x_(x),
        out_grad_(out_grad),
        weight_(weight),
        tile_(tile),
        panels_(int(ceil_div(weight.outputs, tile.columns))),
        // The odd number of cache lines keeps a column of this buffer from sharing cache sets.
        stride_(round_up(weight.inputs + tile.rows, 32) + 16),
        inputs_(kChunk * stride_),
        grads_(int64_t(kChunk) * panels_ * tile.columns),
        sources_(round_up(weight.inputs, tile.rows)),
        targets_(sources_.size()) {
    std::fill_n(static_cast<T*>(inputs_), kChunk * stride_, T(0));
    std::fill_n(static_cast<T*>(grads_), int64_t(kChunk) * panels_ * tile.columns, T(0));
    for (size_t i = 0; i < sources_.size(); ++i) sources_[i] = inputs_ + i;
  }

  // `partial` is [group, input padded to tile rows, output padded to tile columns].
  void add(const int32_t* input_rows, const int64_t* output_rows, int pairs, T* partial) {
    const int64_t width = panels_ * tile_.columns;
    for (int group = 0; group < weight_.groups; ++group, partial += sources_.size() * width) {
      vectorized([&] { gather(input_rows, output_rows, pairs, group); });
      for (int panel = 0; panel < panels_; ++panel) {
        for (size_t i = 0; i < targets_.size(); ++i) {
          targets_[i] = partial + i * width + panel * tile_.columns;
        }
        tile_.multiply({sources_.data(), stride_, grads_ + int64_t(panel) * kChunk * tile_.columns,
                        pairs, targets_.data(), weight_.inputs, false, nullptr});
      }
    }
  }

  // For depthwise layers `partial` is [group].
  void add_depthwise(const int32_t* input_rows, const int64_t* output_rows, int pairs,
                     T* __restrict partial) const {
    const int64_t channels = weight_.groups;
    for (int i = 0; i < pairs; ++i) {
      const T *input = x_ + input_rows[i] * channels, *grad = out_grad_ + output_rows[i] * channels;
      for (int c = 0; c < channels; ++c) partial[c] += input[c] * grad[c];
    }
  }

 private:
  void gather(const int32_t* input_rows, const int64_t* output_rows, int pairs, int group) {
    const int inputs = weight_.inputs, outputs = weight_.outputs, columns = tile_.columns;
    const auto input = [&](int i) {
      return x_ + int64_t(input_rows[i]) * weight_.in_channels() + group * inputs;
    };
    const auto grad = [&](int i) {
      return out_grad_ + output_rows[i] * weight_.out_channels() + group * outputs;
    };
    for (int i = 0; i < pairs; ++i) {
      if (i + kAhead < pairs) {
        prefetch(input(i + kAhead), inputs);
        prefetch(grad(i + kAhead), outputs);
      }
      copy(input(i), inputs, inputs_ + i * stride_);
      for (int panel = 0; panel < panels_; ++panel) {
        copy(grad(i) + panel * columns, smaller(columns, outputs - panel * columns),
             grads_ + (int64_t(panel) * kChunk + i) * columns);
      }
    }
  }

  // Runs are short, so a call of memcpy would take longer than its work.
  static void copy(const T* source, int count, T* target) {
    int i = 0;
    for (; i + 8 <= count; i += 8) __builtin_memcpy(target + i, source + i, 8 * sizeof(T));
    if (i < count) std::copy(source + i, source + count, target + i);
  }

  const T *x_, *out_grad_;
  const Weight& weight_;
  Tile<T> tile_;
  int panels_;
  int64_t stride_;
  Buffer<T> inputs_, grads_;
  std::vector<const T*> sources_;
  std::vector<T*> targets_;
};

template <typename T>
void run(const T* x, const T* out_grad, const int32_t* table, int64_t rows, const Weight& weight,
         T* weight_grad) {
  const Tile<T> tile = choose_tile<T>(weight.outputs);
  const bool depthwise = weight.inputs == 1 && weight.outputs == 1;
  const int64_t height = depthwise ? 1 : round_up(weight.inputs, tile.rows);
  const int64_t width = depthwise ? 1 : round_up(weight.outputs, tile.columns);
  const int64_t size = weight.groups * height * width;
  const int64_t spans = larger<int64_t>(1, smaller(rows / kScan, (1 << 22) / (size * weight.taps)));
  const int64_t span = ceil_div(rows, spans);
  const Buffer<T> partials(spans * weight.taps * size);  // [span, tap, size]
  const std::vector<int> taps = taps_in_use(table, weight.taps, rows);

  const auto work = [&](auto next) {
    Accumulation<T> accumulation(x, out_grad, weight, tile);
    int32_t present[kScan], input_rows[kChunk];
    int64_t output_rows[kChunk];
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t own_span = task / taps.size(), tap = taps[task % taps.size()];
      T* partial = partials + (own_span * weight.taps + tap) * size;
      std::fill_n(partial, size, T(0));
      int pairs = 0;
      const auto flush = [&] {
        depthwise ? accumulation.add_depthwise(input_rows, output_rows, pairs, partial)
                  : accumulation.add(input_rows, output_rows, pairs, partial);
        pairs = 0;
      };
      const int32_t* neighbors = table + tap * rows;
      const int64_t begin = own_span * span, end = smaller(begin + span, rows);
      for (int64_t first = begin; first < end; first += kScan) {
        check_interrupt();
        const int found =
            list_present(neighbors + first, int(smaller<int64_t>(kScan, end - first)), present);
        for (int i = 0; i < found; ++i) {
          output_rows[pairs] = first + present[i];
          input_rows[pairs] = neighbors[first + present[i]];
          if (++pairs == kChunk) flush();
        }
      }
      if (pairs) flush();
    }
  };
  const int64_t tasks = spans * taps.size();
  if (span * tasks * size < kLeastShared) {
    work([tasks, task = int64_t(0)]() mutable { return task < tasks ? task++ : -1; });
  } else {
    parallel_tasks(tasks, work);
  }

  const int64_t grain = 16 + 32768 / (1 + tasks * weight.outputs);
  if (int(taps.size()) < weight.taps)
    std::fill_n(weight_grad, int64_t(weight.taps) * weight.in_channels() * weight.outputs, T(0));
  parallel_for(weight.in_channels(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel) {
      const int group = int(channel / weight.inputs), input = channel % weight.inputs;
      for (int tap : taps) {
        T* sums = partials + tap * size + (group * height + input) * width;
        for (int64_t s = 1; s < spans; ++s) {
          const T* more = sums + s * weight.taps * size;
          for (int c = 0; c < weight.outputs; ++c) sums[c] += more[c];
        }
        for (int c = 0; c < weight.outputs; ++c) {
          weight_grad[weight.offset(group, tap, input, c)] = sums[c];
        }
      }
    }
  });
}

}  // namespace

void conv_weight_grad(const Context&, Array x, Array out_grad, Array table, int64_t groups,
                      bool transposed, bool, Array weight_grad) {
  const Weight weight(weight_grad, groups, transposed, false);
  const int64_t rows = out_grad.size(0);
  dispatch_real(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    run<T>(x.as<T>({x.size(0), weight.in_channels()}),
           out_grad.as<T>({rows, weight.out_channels()}), table.as<int32_t>({weight.taps, rows}),
           rows, weight, weight_grad.as<T>());
  });
}
TS3D_EXPORT(conv_weight_grad);

}  // namespace ts3d
