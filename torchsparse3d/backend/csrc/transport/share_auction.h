// An auction of shares, for pairs in which neither size divides the other.
//
// The larger cloud's n points each bring m units, and bid for room at the other's, which hold n.
// A share is some units of a bidder at an object, with the price that it offered. A full object
// costs as much as its cheapest share, and a bid displaces the shares that are cheaper than itself.
// Bidders with much left to place go first, so that the small pieces merge while they wait. The
// searches, the phases and the bound are those of auction.h.
#pragma once

#include "transport/auction.h"
#include "transport/forest.h"

namespace ts3d::transport {

template <typename T, int kDims>
struct ShareMarket : Market<T, kDims> {
  using Base = Market<T, kDims>;
  using Base::bidders, Base::objects, Base::size, Base::spare;

  // A forest has fewer than two shares a bidder. Where distances tie, the bids make many more.
  static constexpr int kSharesABidder = 24, kMostClerks = 64;
  // A search looks this many steps beyond the bidder's last object, so a price can rise by as much.
  static constexpr T kSearchSteps = 3;

  struct alignas(16) Share {
    T price;
    int next;                // -1 at the end of a list
    uint16_t bidder, units;  // at most m, which is below n; 0 in an unused share
  };

  // Each party's partners are only where its searches start.
  int* excesses;                        // [32, bidders' tiles]: the units that are not placed
  int *room, *capacity, *first_shares;  // [objects]; a list has the cheapest share first
  Share* shares;
  int* unused;  // a stack of shares
  int unused_count = 0;
  int64_t unplaced = 0;  // the sum of the excess

  TS3D_HD ShareMarket(Arena& arena, int size, int object_count, int dims)
      : Base(arena, size, object_count, dims),
        excesses(arena.take<int>(bidders.tiles.count * kTileSize)),
        room(arena.take<int>(object_count)),
        capacity(arena.take<int>(object_count)),
        first_shares(arena.take<int>(object_count)),
        shares(arena.take<Share>(share_count())),
        unused(arena.take<int>(share_count())) {}

  TS3D_HD int share_count() const { return kSharesABidder * size + 2 * kMostClerks; }

  // Enough shares must be left for a round of bids, and for `place_leftovers`.
  TS3D_LANES bool is_open() const {
    return unplaced > spare && unused_count > 2 * size + kMostClerks;
  }

  // A row of the excesses has one bidder of each tile, and so covers the whole cloud.
  TS3D_LANES int& excess(unsigned bidder) const {
    return excesses[bidder % kTileSize * bidders.tiles.count + bidder / kTileSize];
  }

  // Places up to `units` of a bidder at an object. Bids for different objects can be settled side
  // by side, each by its own clerk, which has
  //   add_excess(bidder, units)   `units` may be negative
  //   count_placed(units)         lowers `unplaced`
  //   take_unused()               pops the stack
  //   emptied                     a list of shares that the clerk uses again first, or -1
  template <typename Clerk>
  TS3D_LANES void award(Clerk& clerk, int bidder, int object, T offer, int units) const {
    const int placed = smaller(units, room[object]), room_left = room[object] - placed;
    if (placed > 0) room[object] = room_left, clerk.count_placed(placed);
    bidders.partners[bidder] = object;

    int first = first_shares[object], own = -1, held = 0;
    for (int at = first, before = -1; at >= 0 && own < 0;) {
      const Share share = shares[at];
      if (share.bidder == bidder) {
        own = at, held = share.units, offer = larger(offer, share.price);
        (before < 0 ? first : shares[before].next) = share.next;
      }
      before = at, at = share.next;
    }

    // The new share goes between `before` and `after`. Others are emptied only from the front.
    int wanted = units - placed, before = -1, after = first;
    T cheapest = offer;
    while (after >= 0) {
      const Share share = shares[after];
      if (share.price >= offer) break;
      const int lost = smaller<int>(wanted, share.units);
      if (lost > 0) {
        wanted -= lost, shares[after].units = uint16_t(share.units - lost);
        clerk.add_excess(share.bidder, lost);
      }
      if (lost == share.units) {
        shares[after].next = clerk.emptied, clerk.emptied = after, first = share.next;
      } else {
        before = after, cheapest = least(cheapest, share.price);
      }
      after = share.next;
    }

    if (own < 0 && clerk.emptied >= 0) own = clerk.emptied, clerk.emptied = shares[own].next;
    if (own < 0) own = clerk.take_unused();
    shares[own] = {offer, after, uint16_t(bidder), uint16_t(held + units - wanted)};
    if (before >= 0) shares[before].next = own;
    first_shares[object] = before < 0 ? own : first;
    if (room_left == 0) objects.tiles.dual(object) = cheapest;
    clerk.add_excess(bidder, wanted - units);
  }

  // How far a share is from its bidder's best, once the duals are tight.
  TS3D_LANES T slack(int bidder, int object) const {
    const T duals = objects.tiles.dual(object) + bidders.tiles.dual(bidder);
    return this->template distance<T>(bidder, object) + duals;
  }

  template <typename Visit>
  TS3D_LANES void for_each_share(int object, Visit visit) const {
    for (int at = first_shares[object]; at >= 0; at = shares[at].next) visit(shares[at]);
  }
};

template <typename T, int kDims, typename Team>
TS3D_LANES void list_unused_shares(Team& team, ShareMarket<T, kDims>& market) {
  market.unused_count = team.select(
      market.share_count(), [&](int at) { return market.shares[at].units == 0; },
      [&](int rank, int at) { market.unused[rank] = at; });
}

// One thread fills the room that is left from the excess that is left, both in the tiles' order.
template <typename T, int kDims, typename Team>
TS3D_LANES void place_leftovers(Team& team, const ShareMarket<T, kDims>& market) {
  int* const bidders = reinterpret_cast<int*>(market.keys);
  int* objects = bidders + market.size;
  const int waiting = team.select(
      market.size, [&](int i) { return market.excess(i) > 0; },
      [&](int rank, int i) { bidders[rank] = i; });
  team.select(
      market.objects.tiles.size, [&](int j) { return market.room[j] > 0; },
      [&](int rank, int j) { objects[rank] = j; });
  team.each(1, [&](int) {
    for (int rank = 0, top = market.unused_count; rank < waiting; ++rank) {
      const int i = bidders[rank];
      if (market.bidders.partners[i] < 0) market.bidders.partners[i] = *objects;
      for (int left = market.excess(i); left > 0;) {
        const int j = *objects, room = market.room[j], units = smaller(left, room);
        const int at = market.unused[--top];
        market.shares[at] = {market.objects.tiles.dual(j), market.first_shares[j], uint16_t(i),
                             uint16_t(units)};
        market.first_shares[j] = at, market.room[j] = room - units;
        left -= units, objects += units == room;
      }
      market.excess(i) = 0;
    }
  });
}

// Starts with all the units unplaced. The copies of a point of the small cloud divide its room.
template <typename T, int kDims, typename Team>
TS3D_LANES void open_market(Team& team, ShareMarket<T, kDims>& market, const Pair& pair) {
  const int n = pair.large.size, m = pair.small.size, copies = market.objects.tiles.size / m;
  for (int turn = 0; turn < 2; ++turn) {
    const auto party = turn == 0 ? market.bidders : market.objects;
    build_tiles(team, turn == 0 ? pair.large : pair.small, pair.progress->exponent, party.tiles,
                party.origins, market.keys, party.partners);
  }
  team.each(copies * m, [&](int j) {
    const int copy = int(market.keys[j] & 0xffff) / m;
    market.room[j] = market.capacity[j] = n / copies + (copy < n % copies);
    market.first_shares[j] = -1;
  });
  team.each(market.bidders.tiles.count * kTileSize,
            [&](int i) { market.excess(i) = i < n ? m : 0; });
  team.each(n, [&](int i) { market.bidders.partners[i] = -1; });
  team.each(market.share_count(), [&](int at) { market.shares[at].units = 0; });
  list_unused_shares(team, market);
}

struct SharePhase {
  double step = 0;
  double spare;  // the part of all units that may stay unplaced
  int bids;      // for each bidder
  bool goes_on;  // it only carries the last phase on, with a coarser step
};

// The gap has two parts. The shares' slack shrinks about as the step does. Leftovers cost about
// the clouds' extent each, and placing the last of them takes most of the bids, since all prices
// on their way must rise by single steps. Where they are the trouble, a coarser step is better.
class ShareSchedule {
 public:
  struct Outcome {
    double gap, allowed_gap;
    double slack, unplaced;  // the shares' part of the gap, and the leftovers' part of all units
    bool is_cut_short;
  };

  TS3D_LANES ShareSchedule(double extent) : extent_(extent) {}

  TS3D_LANES const SharePhase& phase() const { return phase_; }

  TS3D_LANES void start(double cost) { refine(cost / 16); }

  TS3D_LANES void advance(const Outcome& last) {
    if (last.is_cut_short && was_cut_short_) {
      // Some units have far to go, so that prices must rise by much.
      phase_.step = fine_step_ = larger(phase_.step, extent_ / 16), phase_.bids *= 2;
    } else if (last.is_cut_short) {
      phase_.step *= 3, phase_.goes_on = true;
    } else if (!phase_.goes_on && last.slack < 0.8 * last.allowed_gap) {
      const double fitting = (last.allowed_gap - last.slack) / (last.gap - last.slack);
      phase_ = {3 * fine_step_, 0.7 * fitting * last.unplaced, phase_.bids, true};
    } else {
      const double too_large = phase_.goes_on ? last.gap : last.slack;
      refine(fine_step_ * larger(0.2, 0.6 * last.allowed_gap / too_large));
    }
    was_cut_short_ = last.is_cut_short;
  }

 private:
  TS3D_LANES void refine(double step) {
    fine_step_ = step;
    phase_ = {step, smaller(phase_.spare, 0.2 * step / extent_), phase_.bids, false};
  }

  SharePhase phase_{0, 1, 48, false};
  double extent_, fine_step_ = 0;
  bool was_cut_short_ = false;
};

// Frees the shares that are over a step from their bidder's best, and those of bidders that are
// split over `most_ways`, and runs the bids for them.
template <typename T, int kDims, typename Team>
TS3D_LANES void run_phase(Team& team, ShareMarket<T, kDims>& market, T step, int most_ways) {
  const int count = market.objects.tiles.size;
  int* const ways = reinterpret_cast<int*>(market.keys);
  team.each(market.size, [&](int i) { ways[i] = 0; });
  team.each(count, [&](int j) {
    market.for_each_share(j, [&](const auto& share) { team.add(ways + share.bidder, 1); });
  });
  team.each(count, [&](int j) {
    const T price = market.objects.tiles.dual(j);
    for (int* link = market.first_shares + j; *link >= 0;) {
      auto& share = market.shares[*link];
      const int i = share.bidder;
      if (market.slack(i, j) <= step && ways[i] <= most_ways) {
        share.price = price, link = &share.next;
      } else {
        team.add(&market.excess(i), int(share.units));
        market.room[j] += share.units;
        *link = share.next, share.units = 0;
      }
    }
  });
  list_unused_shares(team, market);
  market.unplaced = int64_t(team.sum(count, [&](int j) { return double(market.room[j]); }));
  team.bid(market, step);
}

// Runs of objects are compact, so most bidders have all their shares in one. Such runs touch
// different trees, and are added side by side. The other bidders wait for longer runs.
template <typename T, int kDims, typename Team>
TS3D_LANES void add_shares(Team& team, const ShareMarket<T, kDims>& market, int m, Forest forest) {
  constexpr int kGrowth = 4;
  const int n = market.size, count = market.objects.tiles.size;
  // The copies of a point are one node, and may lie in different runs.
  const int shortest = count == m ? 64 : kMaxCertifiedPoints;
  int* const runs = reinterpret_cast<int*>(market.keys);  // the length that each bidder waits for
  team.each(n, [&](int i) { runs[i] = shortest; });
  for (int run = shortest; run == shortest || run < kGrowth * count; run *= kGrowth) {
    team.each(count, [&](int j) {
      market.for_each_share(j, [&](const auto& share) {
        if ((j ^ market.bidders.partners[share.bidder]) >= run) runs[share.bidder] = kGrowth * run;
      });
    });
    team.each_apart(int(ceil_div(count, run)), [&](int number) {
      for (int j = number * run; j < smaller((number + 1) * run, count); ++j) {
        if (j % 256 == 0) check_interrupt();
        market.for_each_share(j, [&](const auto& share) {
          if (runs[share.bidder] != run) return;
          forest.add(market.bidders.origins[share.bidder],
                     {n + market.objects.origins[j], share.units,
                      market.template distance<double>(share.bidder, j)},
                     1 + int(&share - market.shares));
        });
      }
    });
  }
}

// Writes the shares as the pair's plan, and returns the sum of its units times their distances.
template <typename T, int kDims, typename Team>
TS3D_LANES double write_plan(Team& team, const ShareMarket<T, kDims>& market, const Pair& pair,
                             Forest forest) {
  const int n = pair.large.size, nodes = n + pair.small.size;
  team.each(nodes, [&](int node) { forest.clear(node); });
  add_shares(team, market, pair.small.size, forest);
  team.each(nodes, [&](int node) {
    const Forest::Link link = forest.link(node);
    const bool is_large = node < n;
    const int point = is_large ? node : node - n,
              partner = is_large ? link.parent - n : link.parent;
    (is_large ? pair.large.partners : pair.small.partners)[point] = link.units ? partner : -1;
    (is_large ? pair.large.units : pair.small.units)[point] = link.units;
  });
  return team.sum(nodes,
                  [&](int node) { return forest.link(node).units * forest.link(node).length; });
}

template <typename T, int kDims, typename Team>
TS3D_LANES void run_share_auction(Team& team, const Problem& problem, const Pair& pair,
                                  Arena arena) {
  constexpr int kBiddersAnObject = 8;  // beyond that, copies keep the lists short
  const Progress start = *pair.progress;
  const int n = pair.large.size, m = pair.small.size;
  if (!start.solvable || n % m == 0) return;

  const int count = int(ceil_div(n, kBiddersAnObject * m)) * m;
  const double units = double(n) * m;
  const Forest forest(arena, n + m);
  ShareMarket<T, kDims> market(arena, n, count, problem.x.dims);
  open_market(team, market, pair);

  Bounds bounds = start.bounds;
  ShareSchedule schedule(start.extent);
  int64_t bids_left = problem.effort * n;
  for (int phase = 0;; ++phase) {
    place_leftovers(team, market);
    const auto cost_at = [&](int j) {
      double cost = 0;
      market.for_each_share(j, [&](const auto& share) {
        cost += share.units * market.template distance<double>(share.bidder, j);
        market.objects.partners[j] = share.bidder;
      });
      return cost;
    };
    bounds.cost = team.sum(count, cost_at) / units;
    if (bounds.proves(problem.tolerance)) break;
    tighten_duals(
        team, market, phase > 0, [&](int j) { return market.capacity[j] / units; }, bounds);
    if (bounds.proves(problem.tolerance) || bids_left <= 0 || phase == kMaxPhases) break;

    if (phase == 0) {
      schedule.start(bounds.cost);
    } else {
      // Leftovers are shares by now. The limit leaves them out.
      const auto slack_at = [&, limit = T(2 * schedule.phase().step)](int j) {
        double slack = 0;
        market.for_each_share(j, [&](const auto& share) {
          slack += share.units * least(market.slack(share.bidder, j), limit);
        });
        return slack;
      };
      schedule.advance({bounds.cost - bounds.lower,
                        larger(problem.tolerance * bounds.lower, 4 * bounds.rounding),
                        team.sum(count, slack_at) / units, market.unplaced / units,
                        market.bids_left <= 0});
    }
    const SharePhase next = schedule.phase();
    market.spare = int64_t(next.spare * units);
    const int64_t granted = market.bids_left = smaller(bids_left, int64_t(next.bids) * n);
    run_phase(team, market, T(next.step), next.goes_on ? market.kSharesABidder / 2 : 3);
    bids_left -= granted - market.bids_left;
  }
  bounds.cost = write_plan(team, market, pair, forest) / units;
  team.each(1, [&](int) { pair.progress->bounds = bounds; });
}

}  // namespace ts3d::transport
