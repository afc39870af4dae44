#pragma once

#include "core/array.h"

namespace ts3d {

template <typename To, typename From>
TS3D_HD To convert(From value) {
  return To(Accumulator<From>(value));
}

// A small tensor of any floating dtype: parameters keep their own under autocast.
struct AnyFloats {
  void* data = nullptr;
  DType dtype = DType::Float32;

  AnyFloats() = default;
  AnyFloats(const Array& array, int64_t numel) : data(array.data), dtype(array.dtype) {
    if (!array) return;
    TS3D_REQUIRE(array.numel() == numel);
    dispatch_floating(dtype, [](auto) {});
  }

  TS3D_HD explicit operator bool() const { return data != nullptr; }

  // Calls `use` with the typed pointer. Several loads under one such branch can overlap.
  template <typename Use>
  TS3D_HD void with_elements(Use&& use) const {
    if (dtype == DType::Float32) return use(static_cast<const float*>(data));
#ifdef __CUDACC__
    if (dtype == DType::Float16) return use(static_cast<const __half*>(data));
    if (dtype == DType::BFloat16) return use(static_cast<const __nv_bfloat16*>(data));
#endif
    use(static_cast<const double*>(data));
  }

  template <typename T>
  TS3D_HD T get(int64_t i) const {
    T value;
    with_elements([&](const auto* elements) { value = convert<T>(elements[i]); });
    return value;
  }

  template <typename T>
  TS3D_HD T get_or(int64_t i, T fallback) const {
    return data ? get<T>(i) : fallback;
  }

  template <typename T>
  TS3D_HD void set(int64_t i, T value) const {
    if (dtype == DType::Float32) static_cast<float*>(data)[i] = float(value);
    if (dtype == DType::Float64) static_cast<double*>(data)[i] = double(value);
#ifdef __CUDACC__
    if (dtype == DType::Float16) static_cast<__half*>(data)[i] = float(value);
    if (dtype == DType::BFloat16) static_cast<__nv_bfloat16*>(data)[i] = float(value);
#endif
  }
};

}  // namespace ts3d
