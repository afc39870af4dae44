// Approxmatch on CUDA. A block serves 64 points, each with 8 threads that take a slice of the other
// cloud. A warp's lanes share a slice, so each of its loads is one 16-byte broadcast from the
// cache.
#include "common/transport/approxmatch.h"

namespace ts3d::transport {
namespace {

constexpr int kPoints = 64, kSlices = 8;

template <typename T, typename Pass>
__global__ void __launch_bounds__(kPoints* kSlices) pass_kernel(Pass pass, int groups) {
  __shared__ T parts[kSlices][Pass::kSums][kPoints];
  const int64_t pair = blockIdx.x / groups;
  const int point = blockIdx.x % groups * kPoints + threadIdx.x;
  const bool real = point < pass.own.batch.size(pair);
  const int others = pass.other.batch.size(pair), slice = int(ceil_div(others, 4 * kSlices)) * 4;
  const int begin = threadIdx.y * slice;
  T sums[Pass::kSums] = {};
  if (real) pass.accumulate(pair, point, begin, min(begin + slice, others), sums);
#pragma unroll
  for (int s = 0; s < Pass::kSums; ++s) parts[threadIdx.y][s][threadIdx.x] = sums[s];
  __syncthreads();
  if (!real || threadIdx.y > 0) return;
#pragma unroll
  for (int s = 0; s < Pass::kSums; ++s) {
    for (int other = 1; other < kSlices; ++other) sums[s] += parts[other][s][threadIdx.x];
  }
  pass.finish(pair, point, sums);
}

}  // namespace

template <typename T, typename Pass>
void run_pass(const Context& context, const Pass& pass) {
  const int64_t groups = ceil_div(pass.own.batch.capacity, kPoints);
  const int64_t blocks = pass.own.batch.pairs * groups;
  TS3D_REQUIRE(blocks <= INT_MAX);
  launch(context, pass_kernel<T, Pass>, dim3(blocks), dim3(kPoints, kSlices), 0, pass, int(groups));
}

TS3D_EXPORT(approxmatch_bytes);
TS3D_EXPORT(approxmatch);

}  // namespace ts3d::transport
