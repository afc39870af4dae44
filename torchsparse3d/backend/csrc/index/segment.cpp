// Reductions over lists of rows: the sparse matrix product behind voxelization, interpolation and
// pooling. Segment s holds entries offsets[s] to offsets[s + 1], or `width` entries without
// offsets. An entry names a row of `values`; any other number is skipped. One thread owns each
// run of channels and adds in list order, so results repeat bit for bit.
#include "core/channel_runs.h"
#include "core/for_each.h"
#include "index/kernels.h"

namespace ts3d {

struct Segments {
  const int64_t* members;  // [entries]
  const int64_t* offsets;  // [count + 1] or null
  int64_t count, entries, width, rows, channels;

  Segments(const Array& values, const Array& members, const Array& offsets, const Array& out)
      : members(members.as<int64_t>()),
        offsets(offsets.optional<int64_t>({out.size(0) + 1})),
        count(out.size(0)),
        entries(members.numel()),
        width(count ? entries / count : 0),
        rows(values.size(0)),
        channels(values.size(1)) {}

  TS3D_HD int64_t begin(int64_t segment) const {
    return offsets ? larger<int64_t>(offsets[segment], 0) : segment * width;
  }

  TS3D_HD int64_t end(int64_t segment) const {
    return offsets ? smaller(offsets[segment + 1], entries) : (segment + 1) * width;
  }

  template <typename Visit>
  TS3D_HD void for_each_member(int64_t begin, int64_t end, Visit&& visit) const {
    for (int64_t entry = begin; entry < end; ++entry) {
      if (uint64_t(members[entry]) < uint64_t(rows)) visit(entry, members[entry]);
    }
  }
};

// A longer list is added block by block into float64, so that its error does not grow with it.
constexpr int64_t kBlock = 256;

template <typename T, typename Out, typename Runs>
void sum_segments(const Context& context, Segments segments, Runs runs, const T* values,
                  const Accumulator<T>* weights, const Accumulator<T>* divisors, Out* out) {
  using Sum = Accumulator<T>;
  const auto sum_run = TS3D_LAMBDA(int64_t task) {
    const int64_t segment = task / runs.count;
    const int run = int(task - segment * runs.count);
    const auto add = [&](int64_t begin, int64_t end, Sum* sums) {
      segments.for_each_member(begin, end, [&](int64_t entry, int64_t row) {
        const Sum weight = weights ? weights[entry] : Sum(1);
        if (weight == 0) return;  // not even an inf or a NaN passes
        Sum source[Runs::kLength];
        runs.load(values, row, run, source);
        for (int i = 0; i < Runs::kLength; ++i) sums[i] += weight * source[i];
      });
    };
    const int64_t begin = segments.begin(segment), end = segments.end(segment);
    Sum sums[Runs::kLength] = {};
    if (end <= begin || end - begin <= kBlock) {
      add(begin, end, sums);
    } else {
      double totals[Runs::kLength] = {};
      for (int64_t first = begin; first < end; first += kBlock) {
        Sum block[Runs::kLength] = {};
        add(first, smaller(first + kBlock, end), block);
        for (int i = 0; i < Runs::kLength; ++i) totals[i] += block[i];
      }
      for (int i = 0; i < Runs::kLength; ++i) sums[i] = Sum(totals[i]);
    }
    for (int i = 0; i < Runs::kLength && divisors; ++i)
      sums[i] = divisors[segment] != 0 ? sums[i] / divisors[segment] : Sum(0);
    runs.store(out, segment, run, sums);
  };
  for_each(context, segments.count * runs.count, sum_run, 512);
}

// `out` has the dtype of `values` or that of the sums. A divisor of 0 gives 0.
void segment_sum(const Context& context, Array values, Array members, Array offsets, Array weights,
                 Array divisors, Array out) {
  const Segments segments(values, members, offsets, out);
  dispatch_floating(values.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using Sum = Accumulator<T>;
    const auto run = [&](auto out_type) {
      using Out = typename decltype(out_type)::type;
      with_runs<T>(segments.channels, {values.data, out.data}, [&](auto runs) {
        sum_segments(context, segments, runs, values.as<T>({segments.rows, segments.channels}),
                     weights.optional<Sum>({segments.entries}),
                     divisors.optional<Sum>({segments.count}),
                     out.as<Out>({segments.count, segments.channels}));
      });
    };
    out.dtype == values.dtype ? run(Type<T>{}) : run(Type<Sum>{});
  });
}
TS3D_EXPORT(segment_sum);

template <typename T, typename Runs>
void find_maxima(const Context& context, Segments segments, Runs runs, const T* values, T* maxima,
                 int64_t* rows) {
  const auto find = TS3D_LAMBDA(int64_t task) {
    const int64_t segment = task / runs.count;
    const int run = int(task - segment * runs.count);
    Accumulator<T> best[kRunLength] = {};
    Run<int64_t> best_rows;
    for (int64_t& row : best_rows) row = -1;
    const auto compare = [&](int64_t, int64_t row) {
      Run<Accumulator<T>> own;
      runs.load(values, row, run, own);
      for (int i = 0; i < kRunLength; ++i) {
        if (best_rows[i] < 0 || own[i] > best[i] || (own[i] != own[i] && best[i] == best[i]))
          best[i] = own[i], best_rows[i] = row;
      }
    };
    segments.for_each_member(segments.begin(segment), segments.end(segment), compare);
    maxima ? runs.store(maxima, segment, run, best) : runs.store(rows, segment, run, best_rows);
  };
  for_each(context, segments.count * runs.count, find, 512);
}

void segment_max(const Context& context, Array values, Array members, Array offsets, Array out) {
  const Segments segments(values, members, offsets, out);
  dispatch_floating(values.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const bool gives_rows = out.dtype == DType::Int64;
    with_runs(segments.channels, {values.data, out.data}, [&](auto runs) {
      find_maxima(context, segments, runs, values.as<T>({segments.rows, segments.channels}),
                  gives_rows ? nullptr : out.as<T>({segments.count, segments.channels}),
                  gives_rows ? out.as<int64_t>({segments.count, segments.channels}) : nullptr);
    });
  });
}
TS3D_EXPORT(segment_max);

}  // namespace ts3d
