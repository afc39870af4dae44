// The tensor-core instruction for fp16, bf16 and (for float) TF32, summing in fp32.
#pragma once

#include "core/launch.cuh"

namespace ts3d {

// Whether `mma` exists for this type. sm_75 has it for fp16 alone; sm_70's has another layout.
inline bool has_tensor_cores(const Context& context, DType dtype) {
  return dtype != DType::Float64 && architecture(context) >= (dtype == DType::Float16 ? 75 : 80);
}

// Calls `body(Type<T>)` for the element types that tensor cores take.
template <typename Body>
void dispatch_tensor_core(DType dtype, Body&& body) {
  if (dtype == DType::Float16) return body(Type<__half>{});
  if (dtype == DType::BFloat16) return body(Type<__nv_bfloat16>{});
  TS3D_REQUIRE(dtype == DType::Float32);
  body(Type<float>{});
}

// Makes a register of T an operand. The hardware would truncate to TF32, which biases sums.
template <typename T>
__device__ __forceinline__ uint32_t as_operand(uint32_t bits) {
  if constexpr (std::is_same_v<T, float>) {
#if __CUDA_ARCH__ >= 900  // one instruction, where ties away from zero take two
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif __CUDA_ARCH__ >= 800
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  }
  return bits;
}

#define TS3D_MMA(shape_and_types)                                        \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

// A 16 x 8 tile. Lane 4g + t holds rows g (a0, a2) and g + 8 (a1, a3) of A and column g of B, with
// a0, a1 and b0 at one place along k and a2, a3 and b1 at another. It gets columns 2t and 2t + 1 of
// rows g (sums 0, 1) and g + 8 (sums 2, 3).
template <typename T>
__device__ __forceinline__ void mma(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t a2,
                                    uint32_t a3, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, __half>) {
    TS3D_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    TS3D_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else {
    TS3D_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
#elif __CUDA_ARCH__ >= 750
  if constexpr (!std::is_same_v<T, __half>) __trap();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(half ? a2 : a0), "r"(half ? a3 : a1), "r"(half ? b1 : b0));
  }
#else
  __trap();
#endif
}

#undef TS3D_MMA

}  // namespace ts3d
