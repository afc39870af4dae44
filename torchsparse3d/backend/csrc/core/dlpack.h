// The part of DLPack's C exchange interface (version 1) that the binding calls. It is a public ABI,
// so tensors are read in nanoseconds with no torch header, library or version.
#pragma once

#include <cstdint>

#include "core/array.h"

namespace ts3d::dlpack {

constexpr int32_t kCpu = 1, kCuda = 2, kPinned = 3;

struct Tensor {
  char* data;
  int32_t device_type, device;
  int32_t dims;
  uint8_t type_code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  DType dtype() const {
    enum { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };
    switch (lanes == 1 ? type_code << 8 | bits : -1) {
      case kFloat << 8 | 16:
        return DType::Float16;
      case kBFloat << 8 | 16:
        return DType::BFloat16;
      case kFloat << 8 | 32:
        return DType::Float32;
      case kFloat << 8 | 64:
        return DType::Float64;
      case kInt << 8 | 32:
        return DType::Int32;
      case kInt << 8 | 64:
        return DType::Int64;
      case kUInt << 8 | 8:
        return DType::UInt8;
      case kBool << 8 | 8:
        return DType::Bool;
      default:
        return DType::Unknown;
    }
  }

  // For a tensor that has elements.
  bool is_contiguous() const {
    int64_t step = 1;
    for (int dim = dims - 1; strides && dim >= 0; step *= shape[dim--]) {
      if (shape[dim] != 1 && strides[dim] != step) return false;
    }
    return true;
  }
};

// The functions return 0, or set a Python exception.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* unused[3];
  int (*view)(void* object, Tensor* out);
  int (*current_stream)(int32_t device_type, int32_t device, void** out);
};

}  // namespace ts3d::dlpack
