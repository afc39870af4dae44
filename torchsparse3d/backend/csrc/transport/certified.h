// A certified transport from end to end: survey, auction, simplex, report.
#pragma once

#include "core/binding.h"
#include "transport/share_auction.h"
#include "transport/simplex.h"

namespace ts3d::transport {

// The greatest magnitude of `value(coordinate, axis)` in both clouds, where NaN counts as infinite.
template <typename Team, typename Value>
TS3D_LANES double greatest_magnitude(Team& team, const Pair& pair, Value value) {
  const auto in_side = [&](const Side& side) {
    const auto negated = [&](int i) {
      double most = 0;
      for (int d = 0; d < side.batch.dims; ++d) {
        const double magnitude = fabs(value(side.batch.at(side.pair, i, d), d));
        most = larger(most, magnitude == magnitude ? magnitude : kInfinity<double>);
      }
      return -most;
    };
    return -team.argmin(side.size, negated).value;
  };
  const double in_large = in_side(pair.large);
  return larger(in_large, in_side(pair.small));
}

// Finds the pair's scale, and starts it with no plan.
template <typename Team>
TS3D_LANES void survey(Team& team, const Pair& pair) {
  const auto clear_plan = [&](const Side& side) {
    team.each(side.batch.capacity, [&](int i) { side.partners[i] = -1, side.units[i] = 0; });
  };
  clear_plan(pair.large);
  clear_plan(pair.small);
  const double reach = greatest_magnitude(team, pair, [](double value, int) { return value; });
  Progress start{{kInfinity<double>, 0, 0}, 0, 0, pair.small.size > 0 && reach < kInfinity<double>};
  if (start.solvable) {
    frexp(larger(reach, std::numeric_limits<double>::min()), &start.exponent);
    const double scale = ldexp(1.0, -start.exponent);
    start.extent = greatest_magnitude(team, pair, [&](double value, int d) {
      return value * scale - pair.large.batch.at(pair.large.pair, 0, d) * scale;
    });
  }
  team.each(1, [&](int) { *pair.progress = start; });
}

template <typename T>
struct Results {
  T *distance, *lower_bound;  // [pairs]
  bool* unproved;             // [pairs]
  T *x_grad, *y_grad;         // [pairs, N or M, D]
};

// Adds up each point's gradient in fixed point, where the order of the terms does not matter.
template <typename T, typename Team>
TS3D_LANES void write_gradients(Team& team, const Problem& problem, int64_t index,
                                const Results<T>& results, Arena arena) {
  constexpr double kOne = double(int64_t(1) << 62);
  const Side x = Pair::side(problem, index, true), y = Pair::side(problem, index, false);
  const Progress progress = problem.progress[index];
  const int dims = x.batch.dims, rows = x.batch.capacity, points = rows + y.batch.capacity;
  int64_t* const sums = arena.take<int64_t>(int64_t(points) * dims);
  team.each(points, [&](int k) {
    for (int d = 0; d < dims; ++d) sums[int64_t(k) * dims + d] = 0;
  });
  team.each(points, [&](int k) {
    if (x.partners[k] < 0) return;
    const int i = k < rows ? k : int(x.partners[k]), j = k < rows ? int(x.partners[k]) : k - rows;
    const auto offset = [&](int d) {
      return ldexp(x.batch.at(index, i, d), -progress.exponent) -
             ldexp(y.batch.at(index, j, d), -progress.exponent);
    };
    double square = 0;
    for (int d = 0; d < dims; ++d) square += offset(d) * offset(d);
    if (square < std::numeric_limits<double>::min()) return;
    const double weight = kOne * x.units[k] / x.size / y.size / sqrt(square);
    for (int d = 0; d < dims; ++d) {
      const int64_t term = llrint(weight * offset(d));
      team.add(sums + int64_t(i) * dims + d, term);
      team.add(sums + int64_t(rows + j) * dims + d, -term);
    }
  });
  // A NaN gradient is what tells a gradient scaler to skip the step.
  const bool poisoned = !progress.solvable && x.size > 0 && y.size > 0;
  team.each(points, [&](int k) {
    T* const grad = k < rows ? results.x_grad + (index * rows + k) * dims
                             : results.y_grad + (index * y.batch.capacity + k - rows) * dims;
    const bool is_nan = poisoned && (k < rows ? k < x.size : k - rows < y.size);
    for (int d = 0; d < dims; ++d) grad[d] = T(is_nan ? NAN : sums[int64_t(k) * dims + d] / kOne);
  });
}

template <typename T, typename Team>
TS3D_LANES void report(Team& team, const Problem& problem, int64_t index, const Results<T>& results,
                       Arena arena) {
  write_gradients(team, problem, index, results, arena);
  team.each(1, [&](int) {
    const Progress progress = problem.progress[index];
    const Bounds bounds = progress.bounds;
    T distance = Pair(problem, index).small.size == 0 ? kInfinity<T> : T(NAN), lower = distance;
    if (progress.solvable) {
      distance = T(ldexp(bounds.cost, progress.exponent));
      const double exact = ldexp(bounds.lower, progress.exponent);
      lower = T(exact) > exact ? std::nextafter(T(exact), T(0)) : T(exact);
    }
    results.distance[index] = distance;
    results.lower_bound[index] = lower;
    results.unproved[index] = progress.solvable && !bounds.proves(problem.tolerance);
  });
}

// False if each pair has a size that divides the other.
inline bool may_need_shares(const Batch& x, const Batch& y) {
  const int m = smaller(x.capacity, y.capacity);
  return x.lengths || y.lengths || (m && larger(x.capacity, y.capacity) % m);
}

template <typename T>
int64_t auction_bytes(const Batch& x, const Batch& y) {
  Arena arena;
  const int n = larger(x.capacity, y.capacity);
  if (may_need_shares(x, y)) {
    Forest(arena, x.capacity + y.capacity);
    ShareMarket<T, 0>(arena, n, n, x.dims);
  } else {
    Market<T, 0>(arena, n, n, x.dims);
  }
  return arena.used();
}

inline int64_t simplex_bytes(const Batch& x, const Batch& y) {
  Arena arena;
  Simplex<0>(arena, larger(x.capacity, y.capacity), smaller(x.capacity, y.capacity), x.dims);
  return arena.used();
}

// Lays out the workspace. The steps of a pair use the same scratch memory in turn.
inline Problem lay_out(const Batch& x, const Batch& y, Workspace& workspace) {
  require(larger(x.capacity, y.capacity) <= kMaxCertifiedPoints, "a cloud is too large");
  // The tiles are indexed in 32 bits.
  require((larger(x.capacity, y.capacity) + 1024) * (x.dims + int64_t(1)) < 1 << 30,
          "a cloud has too many coordinates");
  const int64_t gradient_bytes = round_up(8 * int64_t(x.capacity + y.capacity) * x.dims, 64);
  const int64_t bytes =
      larger(gradient_bytes, larger(auction_bytes<double>(x, y), simplex_bytes(x, y)));
  Progress* progress = workspace.take<Progress>(x.pairs);
  return {x, y, 0, 0, progress, nullptr, nullptr, workspace.take<uint8_t>(x.pairs * bytes), bytes};
}

// Each device's file defines this.
template <typename T, int kDims>
void solve_pairs(const Context& context, const Problem& problem, const Results<T>& results);

inline void certified_transport(const Context& context, Array x, Array y, Array x_lengths,
                                Array y_lengths, double tolerance, int64_t effort, Array distance,
                                Array x_grad, Array y_grad, Array lower_bound, Array partners,
                                Array units, Array unproved) {
  TS3D_REQUIRE(tolerance >= 0 && tolerance <= 1e6 && effort >= 0 && effort <= 1 << 20);
  const Batch xs(x, x_lengths, x), ys(y, y_lengths, x);
  Problem problem = in_scratch(context, [&](Workspace& space) { return lay_out(xs, ys, space); });
  const int64_t pairs = x.size(0), n = x.size(1), m = y.size(1), dims = x.size(2);
  problem.tolerance = tolerance;
  problem.effort = effort;
  problem.partners = partners.as<int64_t>({pairs, n + m});
  problem.units = units.as<int64_t>({pairs, n + m});
  dispatch_cloud(problem.x, [&](auto type, auto fixed_dims) {
    using T = typename decltype(type)::type;
    const Results<T> results{distance.as<T>({pairs}), lower_bound.as<T>({pairs}),
                             unproved.as<bool>({pairs}), x_grad.as<T>({pairs, n, dims}),
                             y_grad.as<T>({pairs, m, dims})};
    solve_pairs<T, decltype(fixed_dims)::value>(context, problem, results);
  });
}

}  // namespace ts3d::transport
