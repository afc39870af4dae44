// One loop for both devices. A file that is compiled into both modules uses this.
#pragma once

#include "core/interrupt.h"
#include "core/scratch.h"

#ifdef __CUDACC__
#include "core/launch.cuh"
#else
#include "core/parallel.h"
#endif

namespace ts3d {

#ifdef __CUDACC__
template <typename Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  const int64_t step = int64_t(gridDim.x) * blockDim.x;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step) body(i);
}
#endif

// Calls `body(i)`, a TS3D_LAMBDA, for every i below `count`, in parallel. `grain` is the fewest
// calls that are worth a CPU thread.
template <typename Body>
void for_each(const Context& context, int64_t count, Body body, int64_t grain = 4096) {
#ifdef __CUDACC__
  const int64_t blocks = smaller<int64_t>(ceil_div(count, 256), 1 << 20);
  launch(context, for_each_kernel<Body>, dim3(blocks), 256, 0, count, body);
#else
  parallel_for(count, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
#endif
}

}  // namespace ts3d
