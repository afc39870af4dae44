// Certified transport on CUDA. One block solves a pair from start to finish, with its arrays in
// shared memory as far as they fit.
//
// An auction's round serves up to 32 bidders, each scanned by as many warps as can be spared: the
// long tail of a phase has only one or two. The first warp then settles the bids. Nothing depends
// on timing, so results repeat bit for bit.
#include "common/transport/certified.h"
#include "cuda/transport_team.cuh"

namespace ts3d::transport {
namespace {

// Ties go to a different lane for each `turn`, so that bidders spread over duplicate points.
template <typename T>
TS3D_LANES Choice<T> warp_choice(Choice<T> own, int turn) {
  const T best = warp_least(own.best);
  const unsigned tied = __ballot_sync(kFullWarp, own.best == best);
  const int winner = (__ffs(__funnelshift_r(tied, tied, turn)) - 1 + turn) & 31;
  return {best, warp_least(lane_id() == winner ? own.second : own.best),
          __shfl_sync(kFullWarp, own.object, winner)};
}

// Over each aligned group of 2^shift lanes; the group's first lane gets the result.
template <typename T>
TS3D_LANES Choice<T> group_choice(Choice<T> own, int shift) {
  if (shift == 5) return warp_choice(own, 0);
  for (int offset = 1; offset < 1 << shift; offset *= 2) {
    const Choice<T> other{__shfl_xor_sync(kFullWarp, own.best, offset),
                          __shfl_xor_sync(kFullWarp, own.second, offset),
                          __shfl_xor_sync(kFullWarp, own.object, offset)};
    own = {least(own.best, other.best),
           least(least(own.second, other.second), greatest(own.best, other.best)),
           other.best < own.best ? other.object : own.object};
  }
  return own;
}

template <typename T, int kDims>
TS3D_LANES Choice<T> scan(const Market<T, kDims>& market, int bidder, int first, int stride) {
  const Points<T, T, kDims> point(market.bidders, bidder);
  Choice<T> choice{kInfinity<T>, kInfinity<T>, 0};
  for (int j = first; j < market.size; j += stride) {
    T squares[4] = {};
    point.squared_distances(market.objects, j, squares);
    const auto prices = quad(market.prices + j);
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const T value = root(squares[k]) + prices[k];
      if (value < choice.best) choice.object = j + k;
      choice.second = least(choice.second, greatest(value, choice.best));
      choice.best = least(choice.best, value);
    }
  }
  return choice;
}

struct Outcome {
  int winners, requeued;
};

// Run by one warp, where the lanes with `bids` hold the choices of the queue's first bidders.
template <typename T, int kDims>
TS3D_LANES Outcome settle(const Market<T, kDims>& market, Choice<T> choice, bool bids, int slot,
                          int count, T step) {
  int* const owner = market.owners + choice.object;
  int bidder = -1, evicted = -1;
  T price = 0;
  if (bids) {
    bidder = market.queue[market.place(slot)];
    evicted = *owner;
    price = choice.raised(market.prices[choice.object], step);
  }
  bool wins = bids;
  if (count > 1) {
    // A claim is above every bidder's number, and grows with the bid.
    const int claim =
        1 << 30 | (__float_as_int(fabsf(float(choice.second - choice.best))) >> 6 << 5) | lane_id();
    __syncwarp();
    if (bids) atomicMax(owner, claim);
    __syncwarp();
    wins = bids && *owner == claim;
  }
  __syncwarp();
  if (wins) *owner = bidder, market.prices[choice.object] = price;
  const int homeless = wins ? evicted : bidder;
  const unsigned requeued = __ballot_sync(kFullWarp, homeless >= 0);
  const int rank = __popc(requeued & ((1u << lane_id()) - 1));
  if (homeless >= 0) market.queue[(market.place(market.waiting) + rank) % market.size] = homeless;
  return {__popc(__ballot_sync(kFullWarp, wins)), __popc(requeued)};
}

struct AuctionBlock : Block {
  template <typename T, int kDims>
  TS3D_LANES void bid(Market<T, kDims>& market, T step, int spare) {
    __shared__ Choice<T> choices[32];
    __shared__ Outcome outcome;
    const int warp = threadIdx.x / 32;
    for (int width = 32; market.waiting > spare && market.bids_left > 0;) {
      const int count = min(market.waiting, width);
      const int shift = __clz(count - 1) - 27, parts = 1 << shift;
      if (warp >> shift < count) {
        const int bidder = market.queue[market.place(warp >> shift)];
        const int first = (threadIdx.x & (32 * parts - 1)) * 4;
        const Choice<T> choice =
            warp_choice(scan(market, bidder, first, 128 * parts), warp >> shift);
        if (lane_id() == 0) choices[warp] = choice;
      }
      __syncthreads();
      if (warp == 0) {
        const int slot = lane_id() >> shift;
        const Choice<T> choice =
            group_choice(slot < count ? choices[lane_id()] : Choice<T>{}, shift);
        const bool bids = slot < count && (lane_id() & (parts - 1)) == 0;
        const Outcome settled = settle(market, choice, bids, slot, count, step);
        if (lane_id() == 0) outcome = settled;
      }
      __syncthreads();
      market.head = market.place(count);
      market.waiting += outcome.requeued - count;
      market.bids_left -= count;
      // Bidders that are alike want the same object, and only one can have it.
      width = min(32, 4 * outcome.winners);
    }
  }
};

TS3D_LANES Arena block_arena(const Problem& problem, int shared_bytes) {
  extern __shared__ __align__(64) uint8_t fast_memory[];
  return Arena(problem.scratch + blockIdx.x * problem.scratch_bytes, fast_memory, shared_bytes);
}

template <typename T, int kDims>
__global__ void __launch_bounds__(kTeamThreads) auction_kernel(Problem problem, int shared_bytes) {
  AuctionBlock team;
  const Pair pair(problem, blockIdx.x);
  survey(team, pair);
  run_auction<T, kDims>(team, problem, pair, block_arena(problem, shared_bytes));
}

template <int kDims>
__global__ void __launch_bounds__(kTeamThreads) simplex_kernel(Problem problem, int shared_bytes) {
  Block team;
  run_simplex<kDims>(team, problem, Pair(problem, blockIdx.x), block_arena(problem, shared_bytes));
}

template <typename T>
__global__ void __launch_bounds__(kTeamThreads) report_kernel(Problem problem, Results<T> results) {
  Block team;
  report(team, problem, blockIdx.x, results, block_arena(problem, 0));
}

}  // namespace

template <typename T, int kDims>
void solve_pairs(const Context& context, const Problem& problem, const Results<T>& results) {
  TS3D_REQUIRE(problem.x.pairs <= INT_MAX);
  const int64_t limit = (use_hopper(context) ? 224 : 96) * 1024;
  const dim3 grid(problem.x.pairs);
  const int auction = int(smaller(limit, auction_bytes<T>(problem.x, problem.y)));
  const int simplex = int(smaller(limit, simplex_bytes(problem.x, problem.y)));
  launch(context, auction_kernel<T, kDims>, grid, kTeamThreads, auction, problem, auction);
  launch(context, simplex_kernel<kDims>, grid, kTeamThreads, simplex, problem, simplex);
  launch(context, report_kernel<T>, grid, kTeamThreads, 0, problem, results);
}

TS3D_EXPORT(certified_transport_bytes);
TS3D_EXPORT(certified_transport);

}  // namespace ts3d::transport
