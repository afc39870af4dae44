// Hopper's asynchronous machinery: barriers, copies into shared memory, and warpgroup MMA.
//
// An operand in shared memory lies in panels. A panel holds 64 bytes of each of its rows, in the
// hardware's 64-byte swizzle. It is read with those bytes as k or, in 16 bits, with the rows as k.
#pragma once

#include "core/staging.cuh"

namespace ts3d {

constexpr int kPanelChannels = 32, kPanelRowBytes = 64;
constexpr int kWarpgroup = 128;
constexpr int kMaxStages = 8;

// Where a row's 16-byte piece lies in a panel.
TS3D_HD int panel_offset(int row, int piece) {
  return row * kPanelRowBytes + (piece ^ (row >> 1 & 3)) * 16;
}

// Keeps the compiler from recomputing an address, from special registers, at every use.
__device__ __forceinline__ uint32_t kept_in_register(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // Arrives, and makes the phase wait for this many bytes of bulk copies too.
  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  __device__ void wait(int parity) const {
    uint32_t done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.u32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address), "r"(parity)
          : "memory");
    } while (!done);
  }
};

// A ring of stages in dynamic shared memory. The producer warps come first in the block, in whole
// warpgroups; the consumer warpgroups follow.
class Pipeline {
 public:
  // The dynamic shared memory beside the stages: their alignment, barriers and notes.
  static constexpr int kOverhead = 2048;

  // Every thread of the block must call it. A stage is empty after `readers` have arrived.
  __device__ Pipeline(int stages, int readers) {
    extern __shared__ uint8_t dynamic_shared[];
    base_ = kept_in_register((shared_address(dynamic_shared) + 1023) & ~1023u);
    if (threadIdx.x < stages) {
      full(threadIdx.x).init(1);
      empty(threadIdx.x).init(readers);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
  }

  __device__ Barrier full(int stage) const { return {base_ + 8 * stage}; }
  __device__ Barrier empty(int stage) const { return {base_ + 8 * (kMaxStages + stage)}; }
  __device__ uint32_t memory(int stage, int stage_bytes) const {
    return base_ + 1024 + stage * stage_bytes;
  }

  // Two words that tell the consumers what a stage holds.
  __device__ void write_note(int stage, int first, int second) const {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(note(stage)), "r"(first), "r"(second)
                 : "memory");
  }
  __device__ int read_note(int stage, int word) const {
    int value;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(note(stage) + 4 * word) : "memory");
    return __shfl_sync(kFullWarp, value, 0);  // shows the compiler that branches on it are uniform
  }

  // A producer warp waits for its copies, shows them to the tensor cores, and arrives once.
  __device__ void publish(int stage) const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if ((threadIdx.x & 31) == 0) full(stage).arrive();
  }

  // A consumer warp is done with a stage. One arrival serves if only the tensor cores read it.
  __device__ void release(int stage) const {
    __syncwarp();
    if ((threadIdx.x & 31) == 0) empty(stage).arrive();
  }

 private:
  __device__ uint32_t note(int stage) const { return base_ + 8 * (2 * kMaxStages + stage); }

  uint32_t base_;
};

struct RingPosition {
  int stage = 0, parity = 0;

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

__device__ __forceinline__ void copy_bulk(uint32_t target, const void* source, int bytes,
                                          Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// `panel_bytes` is the distance between panels; it matters only when the rows are k.
__device__ __forceinline__ uint64_t panel_descriptor(uint32_t address, int panel_bytes) {
  constexpr uint64_t kSwizzle64 = uint64_t(2) << 62;
  constexpr uint64_t kEightRows = uint64_t(8 * kPanelRowBytes >> 4) << 32;
  return kSwizzle64 | kEightRows | uint32_t(panel_bytes >> 4) << 16 | (address & 0x3ffff) >> 4;
}

template <int kTiles>
__device__ __forceinline__ void pin_registers(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int kTiles>
__device__ __forceinline__ void begin_wgmma(float (&sums)[kTiles][4]) {
  pin_registers(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int kTiles>
__device__ __forceinline__ void finish_wgmma(float (&sums)[kTiles][4]) {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_registers(sums);
}

// clang-format off
#define TS3D_REGISTERS_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define TS3D_REGISTERS_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TS3D_REGISTERS_96 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TS3D_REGISTERS_128 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TS3D_TILE(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define TS3D_TILES(i) TS3D_TILE(i), TS3D_TILE(i + 1), TS3D_TILE(i + 2), TS3D_TILE(i + 3)
#define TS3D_WGMMA(n, shape, operands, inputs, ...)                                    \
  if constexpr (8 * kTiles == n)                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n shape " {" TS3D_REGISTERS_##n  \
                 "}, " operands ";" : __VA_ARGS__ : inputs);
#define TS3D_BY_TYPE(WIDTHS, turned)                                                   \
  if constexpr (std::is_same_v<T, float>) { WIDTHS("k8.f32.tf32.tf32", "") }           \
  else if constexpr (std::is_same_v<T, __half>) { WIDTHS("k16.f32.f16.f16", turned) }  \
  else { WIDTHS("k16.f32.bf16.bf16", turned) }
#define TS3D_SUMS_64 TS3D_TILES(0), TS3D_TILES(4)
#define TS3D_SUMS_96 TS3D_SUMS_64, TS3D_TILES(8)
#define TS3D_SUMS_128 TS3D_SUMS_96, TS3D_TILES(12)

// sums += A B for 64 rows, 8 * kTiles columns and 32 bytes of k. Warp w gets rows 16w to 16w + 15,
// each tile laid out as in mma.cuh. A is in registers, laid out as there too.
template <typename T, int kTiles>
__device__ __forceinline__ void wgmma(float (&sums)[kTiles][4], const uint32_t (&a)[4], uint64_t b) {
#define TS3D_HELD "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define TS3D_HELD_WIDTHS(shape, turned)                                                       \
  TS3D_WGMMA(32, shape, "{%16, %17, %18, %19}, %20, 1, 1, 1" turned, TS3D_HELD, TS3D_TILES(0)) \
  TS3D_WGMMA(64, shape, "{%32, %33, %34, %35}, %36, 1, 1, 1" turned, TS3D_HELD, TS3D_SUMS_64)  \
  TS3D_WGMMA(96, shape, "{%48, %49, %50, %51}, %52, 1, 1, 1" turned, TS3D_HELD, TS3D_SUMS_96)  \
  TS3D_WGMMA(128, shape, "{%64, %65, %66, %67}, %68, 1, 1, 1" turned, TS3D_HELD, TS3D_SUMS_128)
  TS3D_BY_TYPE(TS3D_HELD_WIDTHS, ", 0")
}

// The same with A in panels too. 16-bit panels are read with their rows as k, which TF32 cannot be.
template <typename T, int kTiles>
__device__ __forceinline__ void wgmma(float (&sums)[kTiles][4], uint64_t a, uint64_t b) {
#define TS3D_PANELS "l"(a), "l"(b)
#define TS3D_PANEL_WIDTHS(shape, turned)                                        \
  TS3D_WGMMA(64, shape, "%32, %33, 1, 1, 1" turned, TS3D_PANELS, TS3D_SUMS_64)   \
  TS3D_WGMMA(96, shape, "%48, %49, 1, 1, 1" turned, TS3D_PANELS, TS3D_SUMS_96)   \
  TS3D_WGMMA(128, shape, "%64, %65, 1, 1, 1" turned, TS3D_PANELS, TS3D_SUMS_128)
  TS3D_BY_TYPE(TS3D_PANEL_WIDTHS, ", 1, 1")
}
// clang-format on

}  // namespace ts3d
