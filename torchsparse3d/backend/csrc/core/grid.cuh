// A kernel in steps, with a barrier across its whole grid after each.
//
// A cooperative launch would wait until all its blocks fit at once: behind an all-reduce that waits
// for a slow rank, and for ever on a part of the GPU. Here the blocks that have started form a
// crew, and share out the work of any that are still missing at the first barrier. Work is dealt by
// block number and not by who does it, so the results stay the same to the bit.
#pragma once

#include "core/launch.cuh"

namespace ts3d {

constexpr int kGridSlots = 4096;
constexpr int kMostGridRows = 4;  // each `blockIdx.y` is a grid of its own

// A number below kGridSlots that no launch which may run at the same time has.
int grid_slot(const Context& context);

// The counters of a launch. The last block to leave clears them for the next.
static __device__ unsigned long long grid_counters[kGridSlots][kMostGridRows];

class Grid {
 public:
  static constexpr int kMostBlocks = 4095;

  // Every thread must make one, and return at once if `is_late`.
  __device__ explicit Grid(int slot) : counters_(&grid_counters[slot][blockIdx.y]) {
    if (threadIdx.x == 0) {
      const uint64_t seen = add(kJoined);
      own() = {field(seen, kCrew) ? -1 : field(seen, kJoined), 0, 0, clock64()};
      if (is_late()) clear_if_last(add(kLeft));
    }
    __syncthreads();
  }

  __device__ bool is_late() const { return own().rank < 0; }
  __device__ bool is_leader() const { return threadIdx.x == 0 && own().rank == 0; }

  // After the first step: whether each block does only its own work, and so can keep it on chip.
  __device__ bool is_whole() const { return own().crew == gridDim.x; }

  // Calls `body(block)`, in all threads of some block, for each block number of the grid.
  // Only a later step than the first may go without the barrier.
  template <typename Body>
  __device__ __forceinline__ void step(Body&& body, bool then_wait = true) const {
    for (int first = 0; first < gridDim.x; first += own().crew) {
      if (first + own().rank < gridDim.x) body(first + own().rank);
      __syncthreads();
      if (then_wait) wait_for_crew();
    }
  }

  // The last step, which every kernel must take.
  template <typename Body>
  __device__ __forceinline__ void finish(Body&& body) const {
    const uint64_t seen = threadIdx.x == 0 ? add(kLeft) : 0;
    step(body, false);
    if (threadIdx.x == 0) clear_if_last(seen);
  }

 private:
  // The lowest bit of each counter. `kCrew` stays 0 unless the crew has given up on some blocks.
  static constexpr int kJoined = 0, kCrew = 12, kLeft = 24, kArrivals = 36;
  static constexpr int64_t kLeastPatience = 8000;  // cycles

  struct Member {
    int rank, crew, arrivals;
    int64_t started;
  };

  static __device__ Member& own() {
    __shared__ Member member;
    return member;
  }

  static __device__ int field(uint64_t counters, int bit) { return counters >> bit & kMostBlocks; }
  __device__ uint64_t add(int bit) const { return atomicAdd(counters_, 1ull << bit); }

  __device__ uint64_t read() const {
    uint64_t value;
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counters_) : "memory");
    return value;
  }

  __device__ void clear_if_last(uint64_t seen) const {
    if (field(seen, kLeft) + 1 == gridDim.x) atomicExch(counters_, 0);
  }

  __device__ __forceinline__ void wait_for_crew() const {
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(counters_),
                   "l"(1ull << kArrivals)
                   : "memory");
      uint64_t seen = own().crew ? read() : form_crew();
      const int expected = own().arrivals += own().crew;
      while (int(seen >> kArrivals) < expected) seen = read();
    }
    __syncthreads();
  }

  // Waits for the missing blocks about as long as it would take to do their work.
  __device__ __forceinline__ uint64_t form_crew() const {
    const int64_t arrived = clock64(), patience = 3 * (arrived - own().started) + kLeastPatience;
    for (;;) {
      const uint64_t seen = read();
      const int joined = field(seen, kJoined), crew = field(seen, kCrew);
      if (crew || joined == gridDim.x) {
        own().crew = crew ? crew : joined;
        return seen;
      }
      if ((clock64() - arrived) * joined > patience * gridDim.x)
        atomicCAS(counters_, seen, seen | uint64_t(joined) << kCrew);
    }
  }

  unsigned long long* counters_;
};

// The kernel's second parameter is for its `Grid`. It is fastest with at most `resident_blocks`.
template <typename Parameters>
void launch_in_steps(const Context& context, void (*kernel)(Parameters, int), dim3 blocks,
                     int threads, int shared_bytes, const Parameters& parameters) {
  TS3D_REQUIRE(blocks.x <= Grid::kMostBlocks && blocks.y <= kMostGridRows);
  launch(context, kernel, blocks, threads, shared_bytes, parameters, grid_slot(context));
}

}  // namespace ts3d
