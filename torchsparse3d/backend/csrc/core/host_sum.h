// Brings a count, or a verdict on the input, from the device to the host.
//
// On CUDA each block writes its part straight into host memory. That spares a copy, and the host
// need not wait for the kernels that it queues behind the sum before it asks for the result.
#pragma once

#include "core/for_each.h"

#ifdef __CUDACC__
#include "core/block.cuh"
#else
#include <atomic>
#endif

namespace ts3d {

#ifdef __CUDACC__
template <typename Term>
__global__ void post_sum(int64_t count, Term term, volatile int64_t* parts) {
  const int64_t step = int64_t(gridDim.x) * blockDim.x;
  int64_t sum = 0;
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += step)
    sum += term(i);
  sum = block_sum(sum);
  if (parts && threadIdx.x == 0) parts[blockIdx.x] = sum;
}
#endif

// The sum of `term(i)`, a TS3D_LAMBDA, for every i below `count`.
class HostSum {
 public:
#ifdef __CUDACC__
  static constexpr int kThreads = 256, kMostParts = 64;

  template <typename Term>
  HostSum(const Context& context, int64_t count, Term term)
      : HostSum(context, int(smaller<int64_t>(ceil_div(count, kThreads), kMostParts))) {
    launch(context, post_sum<Term>, part_count_, kThreads, 0, count, term, parts_);
  }
  // For a kernel of the caller's, which must write each of the `parts`.
  HostSum(const Context& context, int part_count);
  HostSum(const HostSum&) = delete;
  ~HostSum();

  volatile int64_t* parts() const { return parts_; }

  // A CUDA graph that is being captured cannot wait, and gets 0.
  int64_t wait();

 private:
  bool has_arrived() const;

  cudaStream_t stream_;
  int part_count_;
  volatile int64_t* parts_ = nullptr;  // pinned; null in a graph
#else
  template <typename Term>
  HostSum(const Context& context, int64_t count, Term term) {
    for_each(context, count, [&](int64_t i) {
      if (const int64_t value = term(i)) sum_ += value;
    });
  }

  int64_t wait() { return sum_; }

 private:
  std::atomic<int64_t> sum_{0};
#endif
};

constexpr uint64_t kAnySample = uint64_t(1) << 63;

// How many of the batch indices, which may be null, are not from 0 to `samples` - 1.
inline HostSum count_strays(const Context& context, int64_t count, const int64_t* batch,
                            uint64_t samples = kAnySample) {
  const auto is_stray = TS3D_LAMBDA(int64_t i) { return uint64_t(batch[i]) >= samples; };
  return HostSum(context, batch ? count : 0, is_stray);
}

}  // namespace ts3d
