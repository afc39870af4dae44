// These are bound by memory. A GPU thread moves 16 bytes where sizes and addresses allow it, and
// neighbouring threads touch neighbouring memory. A CPU thread takes whole rows.
#include "engine/rowwise.h"

#include <cmath>

#include "core/any_floats.h"
#include "core/for_each.h"
#include "index/window.h"

#ifdef __CUDACC__
#include "core/vector.cuh"
#endif

namespace ts3d::engine {
namespace {

struct Add {
  bool adds, clamps;
  template <typename Sum>
  TS3D_HD Sum operator()(Sum a, Sum b) const {
    const Sum sum = adds ? a + b : a;
    return clamps ? relu(sum) : sum;
  }
};

struct Gate {
  template <typename Sum>
  TS3D_HD Sum operator()(Sum grad, Sum gate) const {
    return gate <= 0 ? Sum(0) : grad;
  }
};

template <typename Sum>
TS3D_HD Sum normal_cdf(Sum x) {
  return (1 + std::erf(x * Sum(0.70710678118654752440))) / 2;
}

struct Activate : Activation {
  template <typename Sum>
  TS3D_HD Sum operator()(Sum x, Sum) const {
    if (kind == kSilu) return x / (1 + std::exp(-x));
    if (kind == kGelu) return x * normal_cdf(x);
    return x > 0 ? x : Sum(factor) * (kind == kElu ? std::expm1(x) : x);
  }
};

struct ThroughActivation : Activation {
  template <typename Sum>
  TS3D_HD Sum operator()(Sum grad, Sum x) const {
    if (kind == kSilu) {
      const Sum gate = 1 / (1 + std::exp(-x));
      return grad * gate * (1 + x * (1 - gate));
    }
    if (kind == kGelu)
      return grad * (normal_cdf(x) + x * std::exp(x * x / -2) * Sum(0.39894228040143267794));
    if (x > 0) return grad;
    if (kind == kLeakyRelu) return grad * Sum(factor);
    return grad * (reads_output ? x + Sum(factor) : Sum(factor) * std::exp(x));
  }
};

#ifdef __CUDACC__
template <int kWidth, typename T, typename Combine>
void combine_runs(const Context& context, int64_t count, const T* a, const T* b, T* out,
                  Combine combine) {
  const auto one = TS3D_LAMBDA(int64_t i) {
    Accumulator<T> left[kWidth], right[kWidth];
    load_widened(a + i * kWidth, left);
    load_widened(b + i * kWidth, right);
    for (int j = 0; j < kWidth; ++j) left[j] = combine(left[j], right[j]);
    store_narrowed(out + i * kWidth, left);
  };
  for_each(context, count / kWidth, one);
}
#endif

template <typename Combine>
void combine_rows(const Context& context, const Array& first, const Array& second,
                  const Array& result, Combine combine) {
  dispatch_floating(first.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const int64_t rows = first.size(0), channels = first.size(1), count = rows * channels;
    const T *a = first.as<T>(), *b = second.as<T>({rows, channels});
    T* out = result.as<T>({rows, channels});
#ifdef __CUDACC__
    constexpr int kWidth = 16 / sizeof(T);
    const bool is_wide = count % kWidth == 0 && is_aligned(a) && is_aligned(b) && is_aligned(out);
    (is_wide ? combine_runs<kWidth, T, Combine> : combine_runs<1, T, Combine>)(context, count, a, b,
                                                                               out, combine);
#else
    parallel_for(count, 1 << 15, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) out[i] = combine(a[i], b[i]);
    });
#endif
  });
}

// The parts of a row, in bytes. Unused ones are empty.
struct Columns {
  char* whole;
  char* parts[kMostParts] = {};
  int64_t starts[kMostParts + 1] = {};
  int64_t rows;

  Columns(const Array& joined, const std::vector<Array>& pieces)
      : whole(static_cast<char*>(joined.data)), rows(joined.size(0)) {
    TS3D_REQUIRE(pieces.size() <= kMostParts);
    for (size_t i = 0; i < kMostParts; ++i) {
      starts[i + 1] = starts[i];
      if (i >= pieces.size()) continue;
      TS3D_REQUIRE(pieces[i].dtype == joined.dtype && pieces[i].size(0) == rows);
      parts[i] = static_cast<char*>(pieces[i].data);
      starts[i + 1] += pieces[i].size(1) * element_bytes(joined.dtype);
    }
    TS3D_REQUIRE(width() == joined.size(1) * element_bytes(joined.dtype));
  }

  TS3D_HD int64_t width() const { return starts[kMostParts]; }
};

#ifdef __CUDACC__
template <typename Unit>
void move_units(const Context& context, Columns columns, bool joins) {
  const int64_t units = columns.width() / sizeof(Unit);
  const auto one = TS3D_LAMBDA(int64_t i) {
    const int64_t row = i / units, byte = (i - row * units) * sizeof(Unit);
    Unit *in_whole = reinterpret_cast<Unit*>(columns.whole) + i, *in_part = nullptr;
#pragma unroll
    for (int part = 0; part < kMostParts; ++part) {
      const int64_t begin = columns.starts[part], end = columns.starts[part + 1];
      if (begin <= byte && byte < end && columns.parts[part])
        in_part = reinterpret_cast<Unit*>(columns.parts[part] + row * (end - begin) + byte - begin);
    }
    if (in_part) *(joins ? in_whole : in_part) = *(joins ? in_part : in_whole);
  };
  for_each(context, columns.rows * units, one);
}

void move_columns(const Context& context, const Columns& columns, bool joins) {
  uintptr_t bits = reinterpret_cast<uintptr_t>(columns.whole);
  for (int i = 0; i < kMostParts; ++i)
    bits |= reinterpret_cast<uintptr_t>(columns.parts[i]) | columns.starts[i + 1];
  const auto move = bits % 16 == 0  ? move_units<uint4>
                    : bits % 4 == 0 ? move_units<uint32_t>
                                    : move_units<uint16_t>;
  move(context, columns, joins);
}
#else
void move_columns(const Context& context, const Columns& columns, bool joins) {
  for_each(context, columns.rows, [&](int64_t row) {
    for (int part = 0; part < kMostParts; ++part) {
      if (!columns.parts[part]) continue;
      const int64_t bytes = columns.starts[part + 1] - columns.starts[part];
      char* in_whole = columns.whole + row * columns.width() + columns.starts[part];
      char* in_part = columns.parts[part] + row * bytes;
      joins ? std::memcpy(in_whole, in_part, bytes) : std::memcpy(in_part, in_whole, bytes);
    }
  });
}
#endif

// One level of a tree of sums: row g of the result is the sum of `kFanIn` consecutive rows. So the
// order of the sums depends on the row numbers alone, and padding changes no bit of them.
constexpr int kFanIn = 64;

template <typename T, typename Store>
void sum_level(const Context& context, const T* x, Rows rows, int64_t channels, Store store) {
  const auto one = TS3D_LAMBDA(int64_t i) {
    const int64_t group = i / channels, end = smaller((group + 1) * kFanIn, rows.count());
    const T* column = x + (i - group * channels);
    Accumulator<T> sum = 0;
#ifdef __CUDACC__
#pragma unroll 16
#endif
    for (int64_t row = group * kFanIn; row < end; ++row)
      sum += Accumulator<T>(column[row * channels]);
    store.set(i, sum);
  };
  for_each(context, larger<int64_t>(ceil_div(rows.capacity, kFanIn), 1) * channels, one, 512);
}

}  // namespace

void add_rows(const Context& context, const Array& a, const Array& b, bool relu, const Array& out) {
  combine_rows(context, a, b ? b : a, out, Add{bool(b), relu});
}

void gate_rows(const Context& context, const Array& grad, const Array& gate, const Array& out) {
  combine_rows(context, grad, gate, out, Gate{});
}

void activate_rows(const Context& context, Activation activation, const Array& x,
                   const Array& out) {
  combine_rows(context, x, x, out, Activate{activation});
}

void activation_grad(const Context& context, Activation activation, const Array& grad,
                     const Array& saved, const Array& out) {
  combine_rows(context, grad, saved, out, ThroughActivation{activation});
}

void join_columns(const Context& context, const std::vector<Array>& parts, const Array& whole) {
  move_columns(context, Columns(whole, parts), true);
}

void split_columns(const Context& context, const Array& whole, const std::vector<Array>& parts) {
  move_columns(context, Columns(whole, parts), false);
}

void sum_columns(const Context& context, const Array& x, const Array& count, const Array& sums) {
  const int64_t rows = x.size(0), channels = x.size(1);
  const AnyFloats totals(sums, channels);
  dispatch_floating(x.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using Sum = Accumulator<T>;
    const int64_t groups = ceil_div(rows, kFanIn);
    if (groups <= 1) return sum_level(context, x.as<T>(), Rows(rows, count), channels, totals);
    Array partials{nullptr, dtype_of<Sum>(), 2, {groups, channels}};
    // The levels lie end to end, and together are under twice the first.
    Sum* level = in_scratch(
        context, [&](Workspace& space) { return space.take<Sum>(2 * partials.numel()); });
    partials.data = level;
    sum_level(context, x.as<T>(), Rows(rows, count), channels,
              AnyFloats(partials, partials.numel()));
    for (int64_t left = groups; left > 1; left = ceil_div(left, kFanIn)) {
      partials.data = level + left * channels;
      sum_level(context, level, Rows(left, {}), channels,
                left <= kFanIn ? totals : AnyFloats(partials, partials.numel()));
      level += left * channels;
    }
  });
}

}  // namespace ts3d::engine
