// What the certified solvers share: one pair's clouds, its best plan, and the dual bound.
//
// The cost c(i, j) is the Euclidean distance. Duals with c(i, j) + a[i] + b[j] >= 0 for all i and j
// prove that no plan costs less than -mean(a) - mean(b).
//
// The solvers are written once, for a `Team`: a CPU thread or a CUDA block. All its members run the
// same statements, and these calls end with a barrier:
//   each(n, f)            f(i) for i below n
//   sum(n, f)             their sum, in float64 and in a fixed order
//   argmin(n, f)          their least value, and the first i that has it
//   select(n, test, f)    f(rank, i) for each i that passes; returns how many did
//   tighten(x, y, b, a)   a[i] = -min over j of c(i, j) + b[j]: the best duals that b allows
#pragma once

#include "common/transport/clouds.h"

namespace ts3d::transport {

// Also keeps N * M, and the simplex's perturbed flows, far inside 64 bits.
constexpr int kMaxCertifiedPoints = 1 << 16;

struct Minimum {
  double value;
  int index;
};

// Hands out arrays from fast memory while they fit, and then from the workspace. With no memory at
// all it only adds up their sizes.
class Arena {
 public:
  Arena() = default;
  TS3D_HD Arena(uint8_t* slow, uint8_t* fast, int64_t fast_bytes)
      : slow_(slow), fast_(fast), fast_left_(fast_bytes) {}

  template <typename T>
  TS3D_HD T* take(int64_t count) {
    const int64_t bytes = round_up(count * int64_t(sizeof(T)), 64);
    if (fast_ && bytes <= fast_left_) {
      fast_left_ -= bytes;
      return reinterpret_cast<T*>(fast_ + fast_left_);
    }
    used_ += bytes;
    return slow_ ? reinterpret_cast<T*>(slow_ + used_ - bytes) : nullptr;
  }

  template <typename T, int kDims>
  TS3D_HD Cloud<T, kDims> cloud(int size, int dims) {
    return {take<T>(int64_t(stored_dims(dims)) * padded(size)), size, padded(size),
            stored_dims(dims)};
  }

  TS3D_HD int64_t used() const { return used_; }

 private:
  uint8_t *slow_ = nullptr, *fast_ = nullptr;
  int64_t fast_left_ = 0, used_ = 0;
};

// The cost of a plan and a bound on the optimum, in scaled coordinates.
struct Bounds {
  double cost, lower;
  double rounding;  // what the last duals lost to their precision

  TS3D_HD bool proves(double tolerance) const {
    return cost <= (1 + tolerance) * lower || cost - lower <= 4 * rounding;
  }
};

// What the steps of a pair's solution pass on.
struct Progress {
  Bounds bounds;
  int exponent;   // solvers see coordinates over 2^exponent: exact, and no square overflows
  bool solvable;  // neither cloud is empty, and all points are finite
};

// The arguments of a call.
struct Problem {
  Batch x, y;
  double tolerance;
  int64_t effort;      // the most bids for each point; the simplex gets a quarter as many steps
  Progress* progress;  // [pairs]
  // A plan is a forest, so each point needs one link: x's points come first, then y's.
  int64_t* partners;  // [pairs, N + M]: a point of the other cloud, or -1
  int64_t* units;     // [pairs, N + M]: the mass that they exchange, out of n * m
  uint8_t* scratch;   // [pairs, scratch_bytes]
  int64_t scratch_bytes;
};

// One of a pair's clouds.
struct Side {
  Batch batch;
  int64_t pair;
  int size;
  int64_t *partners, *units;  // [batch.capacity]
};

struct Pair {
  Side large, small;  // y is the large one when the sizes are equal
  Progress* progress;

  TS3D_HD Pair(const Problem& problem, int64_t pair)
      : large(side(problem, pair, problem.x.size(pair) > problem.y.size(pair))),
        small(side(problem, pair, problem.x.size(pair) <= problem.y.size(pair))),
        progress(problem.progress + pair) {}

  TS3D_HD static Side side(const Problem& problem, int64_t pair, bool is_x) {
    const int64_t first =
        pair * (problem.x.capacity + problem.y.capacity) + (is_x ? 0 : problem.x.capacity);
    const Batch batch = is_x ? problem.x : problem.y;
    return {batch, pair, batch.size(pair), problem.partners + first, problem.units + first};
  }
};

// Fills `cloud` with a side's scaled points, over and over if it is longer.
template <typename Team, typename T, int kDims>
TS3D_LANES void load_cloud(Team& team, const Side& side, int exponent, Cloud<T, kDims> cloud) {
  team.each(cloud.stride, [&](int i) {
    for (int d = 0; d < cloud.dims(); ++d) {
      const bool real = i < cloud.size && d < side.batch.dims;
      cloud.axis(d)[i] = real ? T(ldexp(side.batch.at(side.pair, i % side.size, d), -exponent)) : 0;
    }
  });
}

template <typename T, int kDims>
TS3D_LANES double distance(const Cloud<T, kDims>& x, int i, const Cloud<T, kDims>& y, int j) {
  double square = 0;
  for (int d = 0; d < x.dims(); ++d) {
    const double offset = double(x.axis(d)[i]) - double(y.axis(d)[j]);
    square += offset * offset;
  }
  return sqrt(square);
}

// Zeros, and infinity on the padding so that it is never the cheapest.
template <typename Team, typename T>
TS3D_LANES void clear_duals(Team& team, T* duals, int size) {
  team.each(padded(size), [&](int i) { duals[i] = i < size ? 0 : kInfinity<T>; });
}

// `tighten` for the points in the lanes of V.
template <typename V, typename T, int kDims>
TS3D_LANES V tightest_dual(const Cloud<T, kDims>& x, int first, const Cloud<T, kDims>& y,
                           const T* y_duals) {
  const Points<V, T, kDims> points(x, first);
  V cheapest = V{} + kInfinity<T>;
  for (int j = 0; j < y.size; j += 4) {
    V values[4] = {};
    points.squared_distances(y, j, values);
    const auto duals = quad(y_duals + j);
    TS3D_UNROLL
    for (int k = 0; k < 4; ++k) values[k] = root(values[k]) + duals[k];
    cheapest = least(cheapest, least(least(values[0], values[1]), least(values[2], values[3])));
  }
  return -cheapest;
}

// Takes the bound that freshly tightened duals prove. Rounding can break a constraint only where
// c(i, j) is about |a[i]| + |b[j]| or less, so a few ulps of each dual make up for it.
template <typename Team, typename T>
TS3D_LANES void raise_lower_bound(Team& team, const T* a, int n, const T* b, int m, int dims,
                                  Bounds& bounds) {
  const auto term = [&](int k) { return k < n ? double(a[k]) / n : double(b[k - n]) / m; };
  const double magnitude = team.sum(n + m, [&](int k) { return fabs(term(k)); });
  bounds.rounding = ((3 + dims / 4.0) * kEpsilon<T> + (n + m) * kEpsilon<double>)*magnitude;
  bounds.lower = larger(bounds.lower, -team.sum(n + m, term) - bounds.rounding);
}

}  // namespace ts3d::transport
