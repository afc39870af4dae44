// Approxmatch on CUDA. A block serves 64 points with 8 warps, each of which takes a slice of the
// other cloud. A load is then one 16-byte broadcast from the cache; it serves two points in each
// lane, because with one the loads take longer than the arithmetic.
#include "transport/approxmatch.h"
#include "transport/two_lanes.cuh"

namespace ts3d::transport {
namespace {

constexpr int kPoints = 64, kSlices = 8;

template <typename T, typename Pass>
__global__ void __launch_bounds__(32 * kSlices) pass_kernel(Pass pass, int groups) {
  __shared__ __align__(16) T parts[kSlices][Pass::kSums][kPoints];
  const int64_t pair = blockIdx.x / groups;
  const int first = blockIdx.x % groups * kPoints, size = pass.own.batch.size(pair);
  const int others = pass.other.batch.size(pair), slice = int(ceil_div(others, 4 * kSlices)) * 4;
  const int warp = threadIdx.x / 32, place = threadIdx.x % 32 * 2, begin = warp * slice;
  TwoLanes<T> lane_sums[Pass::kSums] = {};
  if (first + place < size) {
    pass.accumulate(pair, first + place, begin, min(begin + slice, others), lane_sums);
  }
#pragma unroll
  for (int s = 0; s < Pass::kSums; ++s)
    *reinterpret_cast<TwoLanes<T>*>(&parts[warp][s][place]) = lane_sums[s];
  __syncthreads();
  if (threadIdx.x >= kPoints || first + threadIdx.x >= size) return;
  T sums[Pass::kSums] = {};
#pragma unroll
  for (int s = 0; s < Pass::kSums; ++s) {
    for (int part = 0; part < kSlices; ++part) sums[s] += parts[part][s][threadIdx.x];
  }
  pass.finish(pair, first + threadIdx.x, sums);
}

}  // namespace

template <typename T, typename Pass>
void run_pass(const Context& context, const Pass& pass) {
  const int64_t groups = ceil_div(pass.own.batch.capacity, kPoints);
  const int64_t blocks = pass.own.batch.pairs * groups;
  TS3D_REQUIRE(blocks <= INT_MAX);
  launch(context, pass_kernel<T, Pass>, dim3(blocks), 32 * kSlices, 0, pass, int(groups));
}

TS3D_EXPORT(approxmatch);

}  // namespace ts3d::transport
