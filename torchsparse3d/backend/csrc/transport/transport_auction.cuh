// The auction's searches and bids, for a block of threads.
//
// A warp searches with a lane for each box, and then for each point of a tile that may matter. A
// round serves up to 32 bidders, and the first warp settles their bids. The long tail of a phase
// has only one or two, and there several warps share a search. Nothing depends on timing, so
// results repeat bit for bit.
#pragma once

#include "transport/share_auction.h"
#include "transport/transport_team.cuh"

namespace ts3d::transport {

// Through a shuffle, so that the compiler knows that the lanes agree.
TS3D_LANES int warp_id() { return __shfl_sync(kFullWarp, threadIdx.x / 32, 0); }

// Which tiles a warp searches: `lanes` of every `group_step`-th group from `first_group`.
struct Share {
  int first_group = 0, group_step = 1;
  unsigned lanes = kFullWarp;

  Share() = default;
  // One of 2^shift parts. They split the lanes if there are too few groups.
  TS3D_LANES Share(int part, int shift, int groups) {
    const int by_group = min(shift, 31 - __clz(groups)), ways = 1 << (shift - by_group);
    group_step = 1 << by_group;
    first_group = part & (group_step - 1);
    lanes = __ballot_sync(kFullWarp, (lane_id() & (ways - 1)) == part >> by_group);
  }
};

// Calls `visit(value, point)` in each lane, for the tiles that may hold a value of `limit` or less.
template <typename T, int kDims, typename Visit>
TS3D_LANES void search(const Seeker<T, kDims>& seeker, const Tiles<T, kDims>& tiles, T limit,
                       Share share, Visit visit) {
  int group = share.first_group;
#pragma unroll 1
  do {
    const T bound = seeker.template bounds<T>(tiles.group_boxes(group) + lane_id());
    for (unsigned promising = __ballot_sync(kFullWarp, bound <= limit) & share.lanes; promising;) {
      const int lane = 31 - __clz(promising), tile = tiles.tile_at(group, lane);
      promising ^= 1u << lane;
      visit(seeker.template values<T>(tiles.tile(tile) + lane_id()), tile * kTileSize + lane_id());
    }
    group += share.group_step;
  } while (group < tiles.groups);
}

// The two best objects, each as one integer that a warp can reduce in one instruction: the bits of
// a float, how far its value is below the search's limit, with the object's number in the lowest.
// The precision that this takes away makes a bid less exact, and not the bound.
struct alignas(8) Ranking {
  int first, second;

  TS3D_LANES static Ranking empty() { return {-1, 0}; }

  TS3D_LANES void add(int key) {
    second = max(second, min(first, key));
    first = max(first, key);
  }

  TS3D_LANES Ranking of_warp() const {
    const int best = warp_max(first);
    return {best, warp_max(first == best ? second : max(first, second))};
  }
};

constexpr int kClaims = 1024;

// The crew of share_auction.h.
struct Warp {
  int* claims;  // [kClaims] zeros in shared memory

  TS3D_LANES bool any(bool test) const { return __any_sync(kFullWarp, test); }
  TS3D_LANES int sum(int value) const { return any(value) ? warp_sum(value) : 0; }
  TS3D_LANES void sync() const { __syncwarp(); }

  TS3D_LANES int rank(bool test, int& total) const {
    const unsigned passed = __ballot_sync(kFullWarp, test);
    total = __popc(passed);
    return __popc(passed & ((1u << lane_id()) - 1));
  }

  // The highest `priority`, of 25 bits, leads; and then the highest lane.
  TS3D_LANES bool leads(bool test, unsigned key, int priority = 0) const {
    int& highest = claims[key % kClaims];
    const int claim = 1 << 30 | priority << 5 | lane_id();
    if (test) atomicMax(&highest, claim);
    sync();
    const bool leads = test && highest == claim;
    sync();
    if (leads) highest = 0;
    sync();
    return leads;
  }
};

template <typename T, int kDims>
TS3D_LANES void award(Market<T, kDims>& market, Warp warp, bool bids, bool wins, int bidder,
                      int object, T offer) {
  int homeless = bids ? bidder : -1, total;
  if (wins) {
    homeless = market.objects.partners[object];
    market.objects.partners[object] = bidder, market.objects.tiles.dual(object) = offer;
  }
  const int offset = market.waiting + warp.rank(homeless >= 0, total);
  if (homeless >= 0) market.queue[market.place(offset)] = {uint16_t(homeless), uint16_t(object)};
  market.waiting += total;
}

template <typename T, int kDims>
TS3D_LANES void award(ShareMarket<T, kDims>& market, Warp warp, bool bids, bool wins, int bidder,
                      int object, T offer) {
  market.award(warp, bids, wins, bidder, object, offer);
}

// A stretch of rounds: each serves up to `slots` bidders, with 2^shift warps for each.
template <template <typename, int> class AnyMarket, typename T, int kDims>
class Stretch {
 public:
  static constexpr int kMostShift = 3;
  static constexpr bool kHasShares = std::is_same_v<AnyMarket<T, kDims>, ShareMarket<T, kDims>>;

  // What the warps tell each other, in shared memory.
  struct Board {
    alignas(16) Ranking rankings[1 << kMostShift][32];  // by part and slot
    int claims[kClaims];         // by object, modulo their number: this round's highest bid, or 0
    alignas(8) int count, head;  // the next round's bidders; none ends the stretch
    int waiting, bids, wins, unused_count;  // at that end
    int64_t unplaced;
  };

  TS3D_LANES Stretch(const AnyMarket<T, kDims>& market, Board& board, T step, int slots, int shift)
      : market_(market),
        board_(board),
        step_(step),
        slots_(slots),
        shift_(shift),
        number_bits_((1 << (32 - __clz(market.objects.tiles.count * kTileSize - 1))) - 1) {}

  // Goes on while it can fill over half of its slots, for about `most_bids` at most.
  TS3D_LANES void run(int most_bids) {
    const int warp = warp_id(), slot = warp >> shift_, part = warp & ((1 << shift_) - 1);
    const Share share(part, shift_, market_.objects.tiles.groups);
    int bids = 0, wins = 0;
    for (int count = min(market_.waiting, slots_); count > 0;) {
      if (slot < count) {
        const Ranking ranking = rank(slot, share);
        if (lane_id() == 0) board_.rankings[part][slot] = ranking;
      }
      __syncthreads();
      if (warp == 0) {
        wins += settle(count);
        bids += count;
        const bool goes_on = market_.is_open() && market_.waiting > slots_ / 2 && bids < most_bids;
        if (lane_id() == 0) {
          board_.count = goes_on ? min(market_.waiting, slots_) : 0;
          board_.head = market_.head;
          if (!goes_on) board_.waiting = market_.waiting, board_.bids = bids, board_.wins = wins;
          if constexpr (kHasShares) {
            if (!goes_on)
              board_.unplaced = market_.unplaced, board_.unused_count = market_.unused_count;
          }
        }
      }
      __syncthreads();
      count = board_.count, market_.head = board_.head;
    }
  }

 private:
  // Each slot numbers the objects differently, so that bidders spread over those that tie.
  TS3D_LANES int salt(int slot) const { return slot * 0x421; }

  TS3D_LANES Ranking rank(int slot, Share share) const {
    const Tiles<T, kDims>& objects = market_.objects.tiles;
    const Waiting next = market_.queue[market_.place(slot)];
    const Seeker<T, kDims> seeker(market_.bidders.tiles, next.bidder);
    const T limit = seeker.template limits<T>(objects.point(next.wanted), step_);
    Ranking ranking = Ranking::empty();
    search(seeker, objects, limit, share, [&](T value, int point) {
      const int advantage = __float_as_int(float(limit - value));
      ranking.add((advantage & ~number_bits_) | ((point ^ salt(slot)) & number_bits_));
    });
    return ranking.of_warp();
  }

  // A lane for each of the queue's first `count` bidders. Returns how many got their object.
  TS3D_LANES int settle(int count) {
    const int slot = min(lane_id(), count - 1);
    const int bidder = market_.queue[market_.place(slot)].bidder;
    Ranking ranking = board_.rankings[0][slot];
    if (shift_ > 0) {
#pragma unroll
      for (int part = 1; part < 1 << kMostShift; ++part) {
        const Ranking other = board_.rankings[part][slot];  // empty beyond 2^shift
        ranking.add(other.first);
        ranking.second = max(ranking.second, other.second);
      }
    }
    const unsigned object = (ranking.first ^ salt(slot)) & number_bits_;
    const float lead = __int_as_float(ranking.first & ~number_bits_) -
                       __int_as_float(ranking.second & ~number_bits_);
    const T offer = raised(market_.objects.tiles.dual(object), T(lead), step_);
    const Warp warp{board_.claims};
    const bool bids = lane_id() < count;
    const bool wins = count > 1 ? warp.leads(bids, object, __float_as_int(lead) >> 6) : bids;
    warp.sync();
    market_.head = market_.place(count);
    market_.waiting -= count;
    award(market_, warp, bids, wins, bidder, object, offer);
    return __popc(__ballot_sync(kFullWarp, wins));
  }

  AnyMarket<T, kDims> market_;  // only the first warp knows how many wait
  Board& board_;
  T step_;
  int slots_, shift_, number_bits_;
};

struct AuctionBlock : Block {
  template <typename T, int kDims>
  TS3D_LANES void tighten(const Tiles<T, kDims>& x, const int* partners, const Tiles<T, kDims>& y) {
    for (int i = warp_id(); i < x.size; i += kTeamThreads / 32) {
      const Seeker<T, kDims> seeker(x, i);
      T best = kInfinity<T>;
      search(seeker, y, seeker.template limits<T>(y.point(partners[i]), 0), Share(),
             [&](T value, int) { best = least(best, value); });
      best = warp_least(best);
      if (lane_id() == 0) x.dual(i) = -best;
    }
    __syncthreads();
  }

  template <template <typename, int> class AnyMarket, typename T, int kDims>
  TS3D_LANES void bid(AnyMarket<T, kDims>& market, T step) {
    using Rounds = Stretch<AnyMarket, T, kDims>;
    constexpr int kBidsOnSameFloors = 512;
    __shared__ typename Rounds::Board board;
    each(kClaims, [&](int k) { board.claims[k] = 0; });
    for (int width = 32; market.is_open() && market.bids_left > 0;) {
      each(32 << Rounds::kMostShift,
           [&](int k) { board.rankings[k / 32][k % 32] = Ranking::empty(); });
      const int slot_shift = 32 - __clz(min(market.waiting, width) - 1), slots = 1 << slot_shift;
      Rounds(market, board, step, slots, min(Rounds::kMostShift, 5 - slot_shift))
          .run(int(min(int64_t(kBidsOnSameFloors), market.bids_left)));
      market.head = board.head, market.waiting = board.waiting;
      market.bids_left -= board.bids;
      if constexpr (Rounds::kHasShares) {
        market.unplaced = board.unplaced, market.unused_count = board.unused_count;
      }
      // Bidders that are alike want the same object, and only one can have it.
      width = min(32, 4 * board.wins * slots / board.bids + 1);
      update_floors(*this, market.objects.tiles);
    }
  }
};

}  // namespace ts3d::transport
