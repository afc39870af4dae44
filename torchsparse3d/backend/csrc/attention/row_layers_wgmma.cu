// The kernels of row_layers.cuh on wgmma, which reads a square once for a warpgroup's 64 rows.
#include "attention/row_layers.cuh"

namespace ts3d::attention {
namespace {

// As `wgmma` of wgmma.cuh, with the rows in registers.
template <typename T>
__device__ __forceinline__ void wgmma_from_registers(float (&sums)[8][4], const uint32_t (*a)[2],
                                                     uint64_t b) {
#define TS3D_FROM_REGISTERS(type)                                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" TS3D_REGISTERS_64 \
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"                                        \
               : TS3D_TILES(0), TS3D_TILES(4)                                                     \
               : "r"(a[0][0]), "r"(a[0][1]), "r"(a[1][0]), "r"(a[1][1]), "l"(b))
  if constexpr (std::is_same_v<T, __half>) {
    TS3D_FROM_REGISTERS("f16");
  } else {
    TS3D_FROM_REGISTERS("bf16");
  }
#undef TS3D_FROM_REGISTERS
}

struct WarpgroupProduct {
  static constexpr int kMostRingBytes = 128 * 1024;

  static __device__ void show_copies() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <typename T, int C, int kSums, int kOperands, typename Meanwhile>
  static __device__ __forceinline__ void multiply(Piece<64>* sums, Operand<64>* operands,
                                                  uint32_t strip, Meanwhile meanwhile) {
    using S = Squares<C>;
    const auto pin = [&] {
#pragma unroll
      for (int i = 0; i < kSums; ++i) pin_registers(sums[i].at);
#pragma unroll
      for (int i = 0; i < 16 * kOperands; ++i)
        asm volatile("" : "+r"(operands[i / 16].at[i / 2 % 8][i % 2])::"memory");
    };
    const uint64_t first = panel_descriptor(strip, 16);
    pin();
    begin_wgmma(sums[0].at);
#pragma unroll
    for (int i = 0; i < 4 * S::kCount; ++i) {
      const int square = i / 4, k = i % 4;
      const int offset = square * S::kBytes + k / 2 * S::kPanelBytes + k % 2 * 32;
      wgmma_from_registers<T>(sums[square % kSums].at, operands[square % kOperands].at + 2 * k,
                              first + (offset >> 4));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    meanwhile();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }
};

}  // namespace

void row_layers_on_hopper(const Context& context, const RowLayers& p, bool is_after) {
  launch_row_layers<WarpgroupProduct, 64, 128, 256>(context, p, is_after);
}

}  // namespace ts3d::attention
