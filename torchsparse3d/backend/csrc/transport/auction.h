// An auction with a shrinking step, for pairs in which one size divides the other.
//
// The smaller cloud is repeated to the size of the larger. One cloud's points are for sale, at
// their duals, and the other's bid. A bidder takes the object whose distance plus price is least,
// raises its price until the runner-up is better by `step`, and evicts its owner. After each phase
// the duals are tightened both ways, which gives the bound, and only owners that are over a step
// from their best bid again. The clouds trade roles each phase, which shortens the price wars.
//
// Only the two bounds, which are the proof, are summed in float64 for float32 points.
//
// The team also has
//   bid(market, step)          runs bids while the market is open and some are left to make
//   tighten(x, partners, y)    x's duals become the best that y's allow
#pragma once

#include "transport/tiles.h"

namespace ts3d::transport {

constexpr int kMaxPhases = 96;

// A point that waits to bid, and the object that it last wanted, whose value limits its search.
struct alignas(4) Waiting {
  uint16_t bidder, wanted;
};

template <typename T, int kDims>
struct Market {
  struct Party {
    Tiles<T, kDims> tiles;
    int* partners;  // [size]: a point of the other party, or -1
    int* origins;   // [size]: the point's number in its cloud

    TS3D_HD Party(Arena& arena, int size, int dims)
        : tiles(arena, size, dims),
          partners(arena.take<int>(size)),
          origins(arena.take<int>(size)) {}
  };

  Party objects, bidders;
  Waiting* queue;  // [size]: a ring
  uint64_t* keys;  // [size], for sorting
  int size, head = 0, waiting = 0;
  int64_t bids_left = 0;
  int64_t spare = 0;  // how much a phase may leave unplaced

  TS3D_HD Market(Arena& arena, int size, int object_count, int dims)
      : objects(arena, object_count, dims),
        bidders(arena, size, dims),
        queue(arena.take<Waiting>(size)),
        keys(arena.take<uint64_t>(size)),
        size(size) {}

  TS3D_HD bool is_open() const { return waiting > spare; }

  // A prime above every size. Neighbours that bid together would want the same objects.
  TS3D_HD int scattered(int k) const { return int(k * uint64_t(2654435761) % size); }

  // The place in the ring that is `offset`, at most `size`, behind the head.
  TS3D_HD int place(int offset) const {
    return head + offset < size ? head + offset : head + offset - size;
  }

  TS3D_HD void trade_roles() {
    const Party sold = objects;
    objects = bidders, bidders = sold;
  }

  template <typename Real>
  TS3D_LANES Real owner_distance(int object) const {
    return distance<Real>(objects.partners[object], object);
  }

  template <typename Real>
  TS3D_LANES Real distance(int bidder, int object) const {
    const T* const from = bidders.tiles.point(bidder);
    const T* const to = objects.tiles.point(object);
    Real square = 0;
    for (int d = 0; d < objects.tiles.dims(); ++d) {
      const Real offset = Real(from[d * kTileSize]) - Real(to[d * kTileSize]);
      square += offset * offset;
    }
    return std::sqrt(square);
  }
};

// An object's price after a bid, where it was `lead` better than the runner-up. It is at least an
// ulp higher, however small the step.
template <typename T>
TS3D_LANES T raised(T price, T lead, T step) {
  return price + larger(lead + step, T(fabs(price)) * kEpsilon<T>);
}

struct Phase {
  double step;
  int spare;  // this many bidders may be left waiting, and are given what is left over
};

// The last few bidders of a phase take most of its rounds, and hardly raise the bound. So they are
// spared until the bound should be good enough, and then placed with a coarser step.
class Schedule {
 public:
  TS3D_LANES Phase next(const Bounds& bounds, double tolerance, int size, bool left_waiting) {
    if (fine_ && left_waiting) return {3 * step_, 0};
    // A phase leaves a gap of a quarter to a third of its step.
    const double enough = larger(2.5 * tolerance * bounds.lower, bounds.rounding);
    const bool first = step_ == 0;
    const double shrunk = first ? bounds.cost / 6 : step_ / 3;
    fine_ = shrunk < 1.5 * enough;
    step_ = !fine_ ? shrunk : first ? enough : smaller(enough, step_ / 2);
    return {step_, size / 1024};
  }

 private:
  double step_ = 0;
  bool fine_ = false;
};

// Makes both parties' duals the best that the other's allow, and takes the bound that they prove.
// `mass(j)` is an object's part of the whole; the bidders have equal parts.
template <typename T, int kDims, typename Team, typename Mass>
TS3D_LANES void tighten_duals(Team& team, Market<T, kDims>& market, bool priced, Mass mass,
                              Bounds& bounds) {
  const int n = market.objects.tiles.size;
  // Prices only rise, and would lose their precision.
  const T drift = T(team.sum(n, [&](int j) { return market.objects.tiles.dual(j); })) / n;
  team.each(n, [&](int j) { market.objects.tiles.dual(j) -= drift; });
  for (int turn = 0; turn < 2; ++turn) {
    update_floors(team, market.objects.tiles);
    if (priced || turn == 1) {
      team.tighten(market.bidders.tiles, market.bidders.partners, market.objects.tiles);
    }
    market.trade_roles();
  }
  update_floors(team, market.objects.tiles);
  const double share = 1.0 / market.size;
  const auto term = [&](int k) {
    return k < n ? mass(k) * market.objects.tiles.dual(k)
                 : share * market.bidders.tiles.dual(k - n);
  };
  raise_lower_bound<T>(team, n + market.size, term, market.objects.tiles.dims(), bounds);
}

// From a whole matching to one in which each owner is about a step from its best, or less.
template <typename T, int kDims, typename Team>
TS3D_LANES void run_phase(Team& team, Market<T, kDims>& market, Phase phase) {
  const int n = market.size;
  int* const owners = market.objects.partners;
  const T slack = T(1.5 * phase.step);
  const auto is_content = [&](int j) {
    const T duals = market.objects.tiles.dual(j) + market.bidders.tiles.dual(owners[j]);
    return market.template owner_distance<T>(j) + duals <= slack;
  };
  market.head = 0;
  market.waiting = team.select(
      n, [&](int k) { return !is_content(market.scattered(k)); },
      [&](int rank, int k) {
        const int j = market.scattered(k);
        market.queue[rank] = {uint16_t(owners[j]), uint16_t(j)};
        owners[j] = -1;
      });
  market.spare = phase.spare;
  team.bid(market, T(phase.step));
  team.select(
      n, [&](int j) { return owners[j] < 0; },
      [&](int rank, int j) { owners[j] = market.queue[market.place(rank)].bidder; });
}

template <typename T, int kDims, typename Team>
TS3D_LANES void run_auction(Team& team, const Problem& problem, const Pair& pair, Arena arena) {
  const Progress start = *pair.progress;
  const int n = pair.large.size;
  if (!start.solvable || n % pair.small.size != 0) return;

  Market<T, kDims> market(arena, n, n, problem.x.dims);
  market.bids_left = problem.effort * n;
  for (int turn = 0; turn < 2; ++turn) {
    const auto& party = market.objects;
    build_tiles(team, turn == 0 ? pair.large : pair.small, start.exponent, party.tiles,
                party.origins, market.keys, party.partners);
    team.each(n, [&](int j) { party.partners[j] = j; });
    market.trade_roles();
  }

  Bounds bounds = start.bounds;
  bool sells_large = true;
  Schedule schedule;
  for (int phase = 0;; ++phase) {
    const double cost =
        team.sum(n, [&](int j) { return market.template owner_distance<double>(j); }) / n;
    if (cost < bounds.cost) {
      bounds.cost = cost;
      team.each(n, [&](int j) {
        const int object = market.objects.origins[j];
        const int owner = market.bidders.origins[market.objects.partners[j]];
        pair.large.partners[sells_large ? object : owner] = sells_large ? owner : object;
        pair.large.units[j] = pair.small.size;
      });
    }
    if (bounds.proves(problem.tolerance)) break;
    team.each(n, [&](int j) { market.bidders.partners[market.objects.partners[j]] = j; });
    tighten_duals(team, market, phase > 0, [share = 1.0 / n](int) { return share; }, bounds);
    if (bounds.proves(problem.tolerance) || market.bids_left <= 0 || phase == kMaxPhases) break;

    if (phase > 0) market.trade_roles(), sells_large = !sells_large;
    run_phase(team, market, schedule.next(bounds, problem.tolerance, n, market.waiting > 0));
  }
  team.each(1, [&](int) { pair.progress->bounds = bounds; });
}

}  // namespace ts3d::transport
