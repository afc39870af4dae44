// Certified transport on CUDA. One block solves a pair from start to finish. The simplex has its
// arrays in shared memory as far as they fit; the auction is faster with all of that as cache.
#include "transport/certified.h"
#include "transport/transport_auction.cuh"

namespace ts3d::transport {
namespace {

TS3D_LANES Arena block_arena(const Problem& problem, uint8_t* fast = nullptr, int fast_bytes = 0) {
  return Arena(problem.scratch + blockIdx.x * problem.scratch_bytes, fast, fast_bytes);
}

template <typename T, int kDims>
__global__ void __launch_bounds__(kTeamThreads) auction_kernel(Problem problem) {
  AuctionBlock team;
  const Pair pair(problem, blockIdx.x);
  survey(team, pair);
  run_auction<T, kDims>(team, problem, pair, block_arena(problem));
}

template <typename T, int kDims>
__global__ void __launch_bounds__(kTeamThreads) share_auction_kernel(Problem problem) {
  AuctionBlock team;
  run_share_auction<T, kDims>(team, problem, Pair(problem, blockIdx.x), block_arena(problem));
}

template <int kDims>
__global__ void __launch_bounds__(kTeamThreads) simplex_kernel(Problem problem, int shared_bytes) {
  extern __shared__ __align__(64) uint8_t fast_memory[];
  Block team;
  run_simplex<kDims>(team, problem, Pair(problem, blockIdx.x),
                     block_arena(problem, fast_memory, shared_bytes));
}

template <typename T>
__global__ void __launch_bounds__(kTeamThreads) report_kernel(Problem problem, Results<T> results) {
  Block team;
  report(team, problem, blockIdx.x, results, block_arena(problem));
}

}  // namespace

template <typename T, int kDims>
void solve_pairs(const Context& context, const Problem& problem, const Results<T>& results) {
  TS3D_REQUIRE(problem.x.pairs <= INT_MAX);
  const int64_t limit = shared_memory_limit(context) - 3 * 1024;  // the rest is static
  const dim3 grid(problem.x.pairs);
  const int simplex = int(smaller(limit, simplex_bytes(problem.x, problem.y)));
  launch(context, auction_kernel<T, kDims>, grid, kTeamThreads, 0, problem);
  if (may_need_shares(problem.x, problem.y)) {
    launch(context, share_auction_kernel<T, kDims>, grid, kTeamThreads, 0, problem);
  }
  launch(context, simplex_kernel<kDims>, grid, kTeamThreads, simplex, problem, simplex);
  launch(context, report_kernel<T>, grid, kTeamThreads, 0, problem, results);
}

TS3D_EXPORT(certified_transport);

}  // namespace ts3d::transport
