// What the certified solvers share: one pair's clouds, its best plan, and the dual bound.
//
// The cost c(i, j) is the Euclidean distance. Duals with c(i, j) + a[i] + b[j] >= 0 for all i and j
// prove that no plan costs less than -mean(a) - mean(b).
//
// The solvers are written once, for a `Team`: a CPU thread or a CUDA block. All its members run the
// same statements, and these calls end with a barrier:
//   each(n, f)            f(i) for i below n
//   each_apart(n, f)      the same for a few long tasks, each of which takes its own branches
//   sum(n, f)             their sum, in float64 and in a fixed order
//   argmin(n, f)          their least value, and the first i that has it
//   select(n, test, f)    f(rank, i) for each i that passes; returns how many did
//   halve(keys, n, run)   moves the lesser half of each `run` keys, a power of two, to its front
#pragma once

#include "core/interrupt.h"
#include "transport/clouds.h"

namespace ts3d::transport {

// The auction numbers points in 16 bits, and the simplex's perturbed flows stay far inside 64.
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
#ifndef __CUDA_ARCH__  // there a choice would hide from the compiler that this is global memory
    if (!slow_) return nullptr;
#endif
    return reinterpret_cast<T*>(slow_ + used_ - bytes);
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
  double extent;  // how far the scaled points lie from the first, on any axis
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

// Takes the bound that freshly tightened duals prove; `term(k)` is a dual over its cloud's size.
// Rounding can break a constraint only where c(i, j) is about |a[i]| + |b[j]| or less, so a few
// ulps of each dual make up for it.
template <typename T, typename Team, typename Term>
TS3D_LANES void raise_lower_bound(Team& team, int terms, Term term, int dims, Bounds& bounds) {
  const double magnitude = team.sum(terms, [&](int k) { return fabs(term(k)); });
  bounds.rounding = ((3 + dims / 4.0) * kEpsilon<T> + terms * kEpsilon<double>)*magnitude;
  bounds.lower = larger(bounds.lower, -team.sum(terms, term) - bounds.rounding);
}

}  // namespace ts3d::transport
