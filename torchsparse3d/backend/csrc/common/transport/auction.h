// An auction with a shrinking step, for pairs in which one size divides the other.
//
// The larger cloud's points are for sale, and the other's, repeated to the same number, bid. A
// bidder takes the object whose distance plus price is least, raises its price until the runner-up
// is better by `step`, and evicts its owner. After each phase the prices are tightened both ways,
// which gives the bound, and only owners that are more than the next step from their best bid
// again.
#pragma once

#include "common/transport/problem.h"

namespace ts3d::transport {

template <typename T, int kDims>
struct Market {
  // In the order of their claim to fast memory.
  T* prices;
  Cloud<T, kDims> objects;
  int* owners;  // [size]: a bidder, or -1
  int* queue;   // [size]: a ring of the bidders that own nothing
  T* bidder_duals;
  Cloud<T, kDims> bidders;

  int size, head = 0, waiting = 0;
  int64_t bids_left = 0;

  TS3D_HD Market(Arena& arena, int size, int dims)
      : prices(arena.take<T>(padded(size))),
        objects(arena.cloud<T, kDims>(size, dims)),
        owners(arena.take<int>(size)),
        queue(arena.take<int>(size)),
        bidder_duals(arena.take<T>(padded(size))),
        bidders(arena.cloud<T, kDims>(size, dims)),
        size(size) {}

  // The place in the ring that is `offset`, at most `size`, behind the head.
  TS3D_HD int place(int offset) const {
    return head + offset < size ? head + offset : head + offset - size;
  }
};

// A bidder's two cheapest objects.
template <typename T>
struct Choice {
  T best, second;
  int object;

  // At least an ulp higher, however small the step.
  TS3D_LANES T raised(T price, T step) const {
    return price + larger(second - best + step, T(fabs(price)) * kEpsilon<T>);
  }
};

// The team also has `bid(market, step, spare)`, which runs bids until only `spare` bidders wait or
// none are left to make.
template <typename T, int kDims, typename Team>
TS3D_LANES void run_auction(Team& team, const Problem& problem, const Pair& pair, Arena arena) {
  constexpr int kMaxPhases = 48;
  constexpr double kShrink = 5;
  const Progress start = *pair.progress;
  const int n = pair.large.size, dims = problem.x.dims;
  if (!start.solvable || n % pair.small.size != 0) return;

  Market<T, kDims> market(arena, n, dims);
  market.bids_left = problem.effort * n;
  T *const prices = market.prices, *const duals = market.bidder_duals;
  int* const owners = market.owners;
  load_cloud(team, pair.large, start.exponent, market.objects);
  load_cloud(team, pair.small, start.exponent, market.bidders);
  clear_duals(team, prices, n);
  clear_duals(team, duals, n);
  team.each(n, [&](int j) { owners[j] = j; });

  Bounds bounds = start.bounds;
  const auto owner_distance = [&](int j) {
    return distance(market.bidders, owners[j], market.objects, j);
  };
  double step = 0;
  for (int phase = 0;; ++phase) {
    const double cost = team.sum(n, owner_distance) / n;
    if (cost < bounds.cost) {
      bounds.cost = cost;
      team.each(n, [&](int j) {
        pair.large.partners[j] = owners[j] % pair.small.size;
        pair.large.units[j] = pair.small.size;
      });
    }
    if (bounds.proves(problem.tolerance)) break;
    if (phase > 0) {
      const T drift = T(team.sum(n, [&](int j) { return double(prices[j]); }) / n);
      team.each(n, [&](int j) { prices[j] -= drift; });
      team.tighten(market.bidders, market.objects, prices, duals);
    }
    team.tighten(market.objects, market.bidders, duals, prices);
    raise_lower_bound(team, duals, n, prices, n, dims, bounds);
    if (bounds.proves(problem.tolerance) || market.bids_left <= 0 || phase == kMaxPhases) break;

    // A finished phase leaves a gap of about a third of its step.
    const double enough = larger(2 * problem.tolerance * bounds.lower, bounds.rounding);
    const double next = phase == 0 ? cost / 8 : step / kShrink;
    const bool last = next < 1.5 * enough;
    step = !last ? next : phase == 0 ? enough : smaller(enough, step / 2);
    market.head = 0;
    market.waiting = team.select(
        n, [&](int j) { return owner_distance(j) + prices[j] + duals[owners[j]] > step; },
        [&](int rank, int j) {
          market.queue[rank] = owners[j];
          owners[j] = -1;
        });
    // The last few bidders take most of the rounds, and matter only to the final plan.
    team.bid(market, T(step), last ? 0 : n / 1024);
    team.select(
        n, [&](int j) { return owners[j] < 0; },
        [&](int rank, int j) { owners[j] = market.queue[market.place(rank)]; });
  }
  team.each(1, [&](int) { pair.progress->bounds = bounds; });
}

}  // namespace ts3d::transport
