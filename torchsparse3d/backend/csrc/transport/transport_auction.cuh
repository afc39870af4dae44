// The auction's searches and bids, for a block of threads.
//
// A warp searches with a lane for each box, and then for each point of a tile that may matter.
// Where points are sold whole, a round serves up to 32 bidders and the first warp settles their
// bids; the long tail of a phase has only one or two, and there several warps share a search. A bid
// for shares takes longer to settle, so each warp makes two and settles its own. Nothing in the
// results depends on timing, so they repeat bit for bit.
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

// Makes the keys of a `Ranking`, and reads them.
class Ranker {
 public:
  // Each slot numbers the objects differently, so that bidders spread over those that tie.
  TS3D_LANES Ranker(int tiles, int slot) : number_bits_(bits_for(tiles)), salt_(slot * 0x421) {}

  // Exact for values up to `margin` above that of the object `known`.
  template <typename T, int kDims>
  TS3D_LANES Ranking rank(const Market<T, kDims>& market, int bidder, int known, T margin,
                          Share share) const {
    const Tiles<T, kDims>& objects = market.objects.tiles;
    const Seeker<T, kDims> seeker(market.bidders.tiles, bidder);
    const T limit = seeker.template limits<T>(objects.point(known), margin);
    Ranking ranking = Ranking::empty();
    search(seeker, objects, limit, share, [&](T value, int point) {
      const int advantage = __float_as_int(float(limit - value));
      ranking.add((advantage & ~number_bits_) | ((point ^ salt_) & number_bits_));
    });
    return ranking.of_warp();
  }

  TS3D_LANES unsigned best(Ranking ranking) const { return (ranking.first ^ salt_) & number_bits_; }

  TS3D_LANES float lead(Ranking ranking) const {
    return __int_as_float(ranking.first & ~number_bits_) -
           __int_as_float(ranking.second & ~number_bits_);
  }

 private:
  TS3D_LANES static int bits_for(int tiles) {
    return (1 << (32 - __clz(tiles * kTileSize - 1))) - 1;
  }

  int number_bits_, salt_;
};

constexpr int kClaims = 1024;
constexpr int kBidsOnSameFloors = 512;

// A stretch of rounds: each serves up to `slots` bidders, with 2^shift warps for each.
template <typename T, int kDims>
class Stretch {
 public:
  static constexpr int kMostShift = 3;

  // What the warps tell each other, in shared memory.
  struct Board {
    alignas(16) Ranking rankings[1 << kMostShift][32];  // by part and slot
    int claims[kClaims];         // by object, modulo their number: this round's highest bid, or 0
    alignas(8) int count, head;  // the next round's bidders; none ends the stretch
    int waiting, bids, wins;     // at that end
  };

  TS3D_LANES Stretch(const Market<T, kDims>& market, Board& board, T step, int slots, int shift)
      : market_(market), board_(board), step_(step), slots_(slots), shift_(shift) {}

  // Goes on while it can fill over half of its slots, for about `most_bids` at most.
  TS3D_LANES void run(int most_bids) {
    const int warp = warp_id(), slot = warp >> shift_, part = warp & ((1 << shift_) - 1);
    const Share share(part, shift_, market_.objects.tiles.groups);
    int bids = 0, wins = 0;
    for (int count = min(market_.waiting, slots_); count > 0;) {
      if (slot < count) {
        const Waiting next = market_.queue[market_.place(slot)];
        const Ranking ranking = ranker(slot).rank(market_, next.bidder, next.wanted, step_, share);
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
        }
      }
      __syncthreads();
      count = board_.count, market_.head = board_.head;
    }
  }

 private:
  TS3D_LANES Ranker ranker(int slot) const { return Ranker(market_.objects.tiles.count, slot); }

  // Of the lanes that bid for an object, that with the highest lead wins, and then the highest.
  TS3D_LANES bool outbids(bool bids, unsigned object, float lead) const {
    int& highest = board_.claims[object % kClaims];
    const int claim = 1 << 30 | __float_as_int(lead) >> 6 << 5 | lane_id();
    if (bids) atomicMax(&highest, claim);
    __syncwarp();
    const bool wins = bids && highest == claim;
    __syncwarp();
    if (wins) highest = 0;
    return wins;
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
    const unsigned object = ranker(slot).best(ranking);
    const float lead = ranker(slot).lead(ranking);
    const T offer = raised(market_.objects.tiles.dual(object), T(lead), step_);
    const bool bids = lane_id() < count, wins = count > 1 ? outbids(bids, object, lead) : bids;
    __syncwarp();
    market_.head = market_.place(count);
    market_.waiting -= count;
    int homeless = bids ? bidder : -1;
    if (wins) {
      homeless = market_.objects.partners[object];
      market_.objects.partners[object] = bidder, market_.objects.tiles.dual(object) = offer;
    }
    const unsigned joining = __ballot_sync(kFullWarp, homeless >= 0);
    const int offset = market_.waiting + __popc(joining & ((1u << lane_id()) - 1));
    if (homeless >= 0)
      market_.queue[market_.place(offset)] = {uint16_t(homeless), uint16_t(object)};
    market_.waiting += __popc(joining);
    return __popc(__ballot_sync(kFullWarp, wins));
  }

  Market<T, kDims> market_;  // only the first warp knows how many wait
  Board& board_;
  T step_;
  int slots_, shift_;
};

// Rounds of bids for shares. There is no queue: a warp has a row of the excesses, and searches for
// the largest two in turn. Then a lane for each is its clerk, in the sense of share_auction.h.
template <typename T, int kDims>
class ShareRounds {
 public:
  static constexpr int kBidsAWarp = 2;
  static_assert(32 * kBidsAWarp <= ShareMarket<T, kDims>::kMostClerks);

  struct Board {
    unsigned claims[kBidsAWarp][32];  // by turn and warp: an object above the bid's rank, or 0
    unsigned unplaced;                // below n * m
    int unused_count;
  };

  int emptied = -1;

  TS3D_LANES ShareRounds(ShareMarket<T, kDims>& market, Board& board)
      : market_(market), board_(board) {}

  TS3D_LANES void add_excess(int bidder, int units) { atomicAdd(&market_.excess(bidder), units); }
  TS3D_LANES void count_placed(int units) { atomicSub(&board_.unplaced, unsigned(units)); }
  TS3D_LANES int take_unused() { return market_.unused[atomicSub(&board_.unused_count, 1) - 1]; }

  // Goes on for about `most_bids` at most.
  TS3D_LANES void run(T step, int most_bids) {
    constexpr int kFewBids = 32;
    const int warp = warp_id(), lane = lane_id();
    int bids = 0;
    while (market_.is_open() && bids < most_bids) {
      Bid own;
      const int made = make_bids(warp, step, own);
      if (lane < kBidsAWarp) board_.claims[lane][warp] = own.claim;
      const int count = __syncthreads_count(lane < made);
      const bool wins = is_highest(own.claim, made);
      // With few bidders, half stays behind. A last lump of excess then spreads many ways at once.
      if (count < kFewBids) own.units -= own.units / 2;
      if (wins) market_.award(*this, own.bidder, own.claim >> 16, own.offer, own.units);
      const int winners = __syncthreads_count(wins);
      market_.unplaced = board_.unplaced, market_.unused_count = board_.unused_count;
      // Bidders that are alike want the same object, and only one can have it.
      turns_ = min(kBidsAWarp, 1 + winners / 20);
      bids += min(count, 4 * winners);
    }
    market_.bids_left -= bids;
  }

 private:
  struct Bid {
    int bidder = 0, units = 0;
    unsigned claim = 0;
    T offer = 0;
  };

  // Gives the bids to the first lanes, and returns how many there are.
  TS3D_LANES int make_bids(int row, T step, Bid& own) const {
    constexpr int kTileBits = 11, kTileMask = (1 << kTileBits) - 1;
    static_assert(kTileSize << kTileBits == kMaxCertifiedPoints);
    // Ties go to a different tile in each row, since neighbours would want the same objects.
    const int tiles = market_.bidders.tiles.count, salt = row * 0x421 & kTileMask;
    const int* const excesses = market_.excesses + row * tiles;
    int candidate = 0, turn = 0;
#pragma unroll 2
    for (int tile = lane_id(); tile < tiles; tile += 32) {
      candidate = max(candidate, excesses[tile] << kTileBits | (tile ^ salt));
    }
    Ranking ranking = Ranking::empty();
    const auto ranker = [&](int turn) {
      return Ranker(market_.objects.tiles.count, 32 * turn + row);
    };
#pragma unroll 1
    for (; turn < turns_; ++turn) {
      const int largest = warp_max(candidate), units = largest >> kTileBits;
      if (units == 0) break;
      if (candidate == largest) candidate = 0;
      const int bidder = ((largest ^ salt) & kTileMask) * kTileSize + row;
      const Ranking found = ranker(turn).rank(market_, bidder, market_.bidders.partners[bidder],
                                              market_.kSearchSteps * step, Share());
      if (lane_id() == turn) own.bidder = bidder, own.units = units, ranking = found;
    }
    if (lane_id() < turn) {
      const unsigned object = ranker(lane_id()).best(ranking);
      const float lead = ranker(lane_id()).lead(ranking);
      own.offer = raised(market_.objects.tiles.dual(object), T(lead), step);
      own.claim = object << 16 | __float_as_uint(lead) >> 22 << 7 | lane_id() << 5 | row;
    }
    return turn;
  }

  // Whether this lane has a bid, and no other claim to its object is higher.
  TS3D_LANES bool is_highest(unsigned own, int made) const {
    unsigned others[kBidsAWarp];
#pragma unroll
    for (int k = 0; k < kBidsAWarp; ++k) others[k] = board_.claims[k][lane_id()];
    bool wins = false;
#pragma unroll 1
    for (int turn = 0; turn < made; ++turn) {
      const unsigned claim = __shfl_sync(kFullWarp, own, turn), highest = claim | 0xffff;
      bool is_beaten = false;
#pragma unroll
      for (const unsigned other : others) is_beaten |= other > claim && other <= highest;
      if (!__any_sync(kFullWarp, is_beaten) && lane_id() == turn) wins = true;
    }
    return wins;
  }

  ShareMarket<T, kDims>& market_;
  Board& board_;
  int turns_ = 1;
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

  template <typename T, int kDims>
  TS3D_LANES void bid(ShareMarket<T, kDims>& market, T step) {
    __shared__ typename ShareRounds<T, kDims>::Board board;
    each(1, [&](int) {
      board.unplaced = unsigned(market.unplaced), board.unused_count = market.unused_count;
    });
    for (ShareRounds<T, kDims> rounds(market, board); market.is_open() && market.bids_left > 0;) {
      rounds.run(step, int(min(int64_t(kBidsOnSameFloors), market.bids_left)));
      update_floors(*this, market.objects.tiles);
    }
  }

  template <typename T, int kDims>
  TS3D_LANES void bid(Market<T, kDims>& market, T step) {
    using Rounds = Stretch<T, kDims>;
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
      // Bidders that are alike want the same object, and only one can have it.
      width = min(32, 4 * board.wins * slots / board.bids + 1);
      update_floors(*this, market.objects.tiles);
    }
  }
};

}  // namespace ts3d::transport
