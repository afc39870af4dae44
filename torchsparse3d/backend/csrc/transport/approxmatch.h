// The soft matching of the point-completion literature, without its N x M plan.
//
// Round r adds a[r][i] * K[r](i, j) * b[r][j] to the plan, where K[r] = exp(level[r] * distance^2),
// so the factors a and b describe it. Every pass gives each point of one cloud a few sums over the
// other. A pass has `accumulate`, over any part of the other cloud, and `finish`, for one point.
#pragma once

#include "core/for_each.h"
#include "transport/clouds.h"

namespace ts3d::transport {

constexpr int kRounds = 10;

// -4^7, -4^6, ..., -1/4 and then 0, for powers of two.
template <typename T>
TS3D_HD constexpr T level_of(int round) {
  return round == kRounds - 1 ? T(0) : T(-M_LOG2E * 16384 / (1 << 2 * round));
}

// K of the round before. What would be subnormal is slow on the CPU, and counts for nothing.
template <typename V>
TS3D_LANES V fourth_power(V kernel) {
#ifndef __CUDACC__
  kernel = kernel > 0x1p-25f ? kernel : V{};
#endif
  return (kernel * kernel) * (kernel * kernel);
}

// One cloud of every pair. The padding has no mass and no factors.
template <typename T, int kDims>
struct SoftSide {
  Batch batch;
  int stride;
  T* blocks;  // [pairs, rows(), stride]
  T* grad;    // [pairs, capacity, dims]

  SoftSide(const Batch& batch, Workspace& workspace)
      : batch(batch),
        stride(padded(batch.capacity)),
        blocks(workspace.take<T>(batch.pairs * rows() * stride)),
        grad(nullptr) {}

  TS3D_HD int64_t rows() const { return kRounds + 1 + stored_dims(batch.dims); }
  TS3D_HD T* row(int64_t pair, int64_t r) const { return blocks + (pair * rows() + r) * stride; }
  TS3D_HD T* factors(int64_t pair, int round) const { return row(pair, round); }
  // The mass yet to move; after the rounds, each point's share of the cost.
  TS3D_HD T* unmoved(int64_t pair) const { return row(pair, kRounds); }
  TS3D_HD Cloud<T, kDims> cloud(int64_t pair) const {
    return {row(pair, kRounds + 1), batch.size(pair), stride, stored_dims(batch.dims)};
  }
};

// Takes the last round's row sums from x's mass, and sets this round's a.
template <typename T, int kDims, bool kChained>
struct OfferPass {
  static constexpr int kSums = 2;
  SoftSide<T, kDims> own, other;
  int round;
  T level, last_level;

  template <typename V>
  TS3D_LANES void accumulate(int64_t pair, int first, int begin, int end, V (&sums)[kSums]) const {
    const Points<V, T, kDims> points(own.cloud(pair), first);
    const Cloud<T, kDims> cloud = other.cloud(pair);
    const T *wanted = other.unmoved(pair), *taken = other.factors(pair, larger(round - 1, 0));
    for (int j = begin; j < end; j += 4) {
      V squares[4] = {};
      points.squared_distances(cloud, j, squares);
      const auto masses = quad(wanted + j), factors = quad(taken + j);
      TS3D_UNROLL
      for (int k = 0; k < 4; ++k) {
        const V kernel = kChained ? power_of_two(squares[k] * level) : V{} + 1;
        const V last = kChained ? fourth_power(kernel) : power_of_two(squares[k] * last_level);
        sums[0] = multiply_add(kernel, masses[k], sums[0]);
        sums[1] = multiply_add(last, factors[k], sums[1]);
      }
    }
  }

  TS3D_LANES void finish(int64_t pair, int i, const T (&sums)[kSums]) const {
    T& mass = own.unmoved(pair)[i];
    if (round > 0) mass = relu(mass - own.factors(pair, round - 1)[i] * sums[1]);
    own.factors(pair, round)[i] = mass / (sums[0] + T(1e-9));
  }
};

// Sets this round's b, and takes what was offered from y's mass.
template <typename T, int kDims>
struct AcceptPass {
  static constexpr int kSums = 1;
  SoftSide<T, kDims> own, other;
  int round;
  T level;

  template <typename V>
  TS3D_LANES void accumulate(int64_t pair, int first, int begin, int end, V (&sums)[kSums]) const {
    const Points<V, T, kDims> points(own.cloud(pair), first);
    const Cloud<T, kDims> cloud = other.cloud(pair);
    const T* offers = other.factors(pair, round);
    for (int j = begin; j < end; j += 4) {
      V squares[4] = {};
      points.squared_distances(cloud, j, squares);
      const auto factors = quad(offers + j);
      TS3D_UNROLL
      for (int k = 0; k < 4; ++k) {
        sums[0] = multiply_add(power_of_two(squares[k] * level), factors[k], sums[0]);
      }
    }
  }

  TS3D_LANES void finish(int64_t pair, int j, const T (&sums)[kSums]) const {
    T& mass = own.unmoved(pair)[j];
    const T offered = mass * sums[0];
    own.factors(pair, round)[j] = mass * smaller(mass / (offered + T(1e-9)), T(1));
    mass = relu(mass - offered);
  }
};

// Rebuilds the plan, for each point's cost and for its gradient on kAxes axes from `first_axis`.
template <typename T, int kDims>
struct CostPass {
  static constexpr int kAxes = kDims ? kDims : 8, kSums = kAxes + 1;
  SoftSide<T, kDims> own, other;
  int first_axis;

  template <typename V>
  TS3D_LANES void accumulate(int64_t pair, int first, int begin, int end, V (&sums)[kSums]) const {
    const Points<V, T, kDims> points(own.cloud(pair), first);
    const Cloud<T, kDims> cloud = other.cloud(pair);
    V ours[kRounds];
    TS3D_UNROLL
    for (int r = 0; r < kRounds; ++r) ours[r] = load<V>(own.factors(pair, r) + first);
    const T* const their_factors = other.factors(pair, 0);
    for (int j = begin; j < end; j += 4) {
      V squares[4] = {}, kernels[4] = {}, masses[4] = {};
      points.squared_distances(cloud, j, squares);
      TS3D_UNROLL
      for (int r = kRounds - 1; r >= 0; --r) {
        const auto theirs = quad(their_factors + int64_t(r) * cloud.stride + j);
        TS3D_UNROLL
        for (int k = 0; k < 4; ++k) {
          // A fourth power has four times the error, so every third kernel is computed afresh.
          kernels[k] = r == kRounds - 1 ? V{} + 1
                       : r % 3 == 2     ? power_of_two(squares[k] * level_of<T>(r))
                                        : fourth_power(kernels[k]);
          masses[k] = multiply_add(kernels[k] * ours[r], theirs[k], masses[k]);
        }
      }
      TS3D_UNROLL
      for (int k = 0; k < 4; ++k) {
        masses[k] *= inverse_root(squares[k]);
        sums[kAxes] = multiply_add(masses[k], squares[k], sums[kAxes]);
      }
      TS3D_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        const int d = kDims ? a : smaller(first_axis + a, cloud.dims() - 1);
        const auto theirs = quad(cloud.axis(d) + j);
        TS3D_UNROLL
        for (int k = 0; k < 4; ++k)
          sums[a] = multiply_add(masses[k], points[d] - theirs[k], sums[a]);
      }
    }
  }

  TS3D_LANES void finish(int64_t pair, int i, const T (&sums)[kSums]) const {
    const T total = T(larger(own.batch.size(pair), other.batch.size(pair)));
    own.unmoved(pair)[i] = sums[kAxes] / total;
    if (!own.grad) return;
    T* const grad = own.grad + (pair * own.batch.capacity + i) * own.batch.dims + first_axis;
    TS3D_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      if (first_axis + a < own.batch.dims) grad[a] = sums[a] / total;
    }
  }
};

// Each device's file defines this: the pass, for every real point of `pass.own`.
template <typename T, typename Pass>
void run_pass(const Context& context, const Pass& pass);

template <typename T, int kDims>
void start_side(const Context& context, SoftSide<T, kDims> side, Batch other) {
  const auto start = TS3D_LAMBDA(int64_t task) {
    const int64_t pair = task / side.stride;
    const int i = int(task % side.stride), size = side.batch.size(pair), dims = side.batch.dims;
    for (int r = 0; r < kRounds; ++r) side.factors(pair, r)[i] = 0;
    side.unmoved(pair)[i] = i < size ? T(larger(size, other.size(pair))) / T(size) : 0;
    for (int d = 0; d < stored_dims(dims); ++d) {
      // Padding copies a real point, so that its distances overflow no sooner than the others.
      const bool exists = size > 0 && d < dims;
      side.cloud(pair).axis(d)[i] = exists ? T(side.batch.at(pair, i < size ? i : 0, d)) : 0;
      if (side.grad && i < side.batch.capacity && d < dims) {
        side.grad[(pair * side.batch.capacity + i) * dims + d] = 0;
      }
    }
  };
  for_each(context, side.batch.pairs * side.stride, start);
}

// In two steps, because one thread adds each list.
template <typename T, int kDims>
void add_costs(const Context& context, SoftSide<T, kDims> x, Batch y, T* distance) {
  const int lists = smaller(x.stride, 64);
  const auto add_list = TS3D_LAMBDA(int64_t task) {
    T* const costs = x.unmoved(task / lists);
    double total = 0;
    for (int i = int(task % lists); i < x.stride; i += lists) total += costs[i];
    costs[task % lists] = T(total);
  };
  for_each(context, x.batch.pairs * lists, add_list);
  const auto add_totals = TS3D_LAMBDA(int64_t pair) {
    double total = 0;
    for (int i = 0; i < lists; ++i) total += x.unmoved(pair)[i];
    distance[pair] = x.batch.size(pair) > 0 && y.size(pair) > 0 ? T(total) : kInfinity<T>;
  };
  for_each(context, x.batch.pairs, add_totals);
}

template <typename T, int kDims>
void match_softly(const Context& context, SoftSide<T, kDims> x, SoftSide<T, kDims> y, T* distance) {
  start_side(context, x, y.batch);
  start_side(context, y, x.batch);
  for (int round = 0; round < kRounds; ++round) {
    const T level = level_of<T>(round), last_level = level_of<T>(larger(round - 1, 0));
    if (round < kRounds - 1) {
      run_pass<T>(context, OfferPass<T, kDims, true>{x, y, round, level, last_level});
    } else {
      run_pass<T>(context, OfferPass<T, kDims, false>{x, y, round, level, last_level});
    }
    run_pass<T>(context, AcceptPass<T, kDims>{y, x, round, level});
  }
  using Cost = CostPass<T, kDims>;
  for (int axis = 0; axis < stored_dims(x.batch.dims); axis += Cost::kAxes) {
    if (x.grad || axis == 0) run_pass<T>(context, Cost{x, y, axis});
    if (y.grad) run_pass<T>(context, Cost{y, x, axis});
  }
  add_costs(context, x, y.batch, distance);
}

// Either gradient may be None.
inline void approxmatch(const Context& context, Array x, Array y, Array x_lengths, Array y_lengths,
                        Array distance, Array x_grad, Array y_grad) {
  const Batch xs(x, x_lengths, x), ys(y, y_lengths, x);
  dispatch_cloud(xs, [&](auto type, auto fixed_dims) {
    using T = typename decltype(type)::type;
    using Side = SoftSide<T, decltype(fixed_dims)::value>;
    auto [x_side, y_side] = in_scratch(
        context, [&](Workspace& space) { return std::pair{Side(xs, space), Side(ys, space)}; });
    x_side.grad = x_grad.optional<T>({xs.pairs, xs.capacity, xs.dims});
    y_side.grad = y_grad.optional<T>({ys.pairs, ys.capacity, ys.dims});
    match_softly(context, x_side, y_side, distance.as<T>({xs.pairs}));
  });
}

}  // namespace ts3d::transport
