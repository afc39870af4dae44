// What native code sees of a tensor: a checked view of contiguous memory on the call's device.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "core/scalar.h"

namespace ts3d {

// Becomes a ValueError in Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

#define TS3D_REQUIRE(condition) ::ts3d::require(condition, "expected " #condition)

enum class DType { Float16, BFloat16, Float32, Float64, Int32, Int64, UInt8, Bool, Unknown };

// Of a floating dtype.
inline int element_bytes(DType dtype) {
  return dtype == DType::Float64 ? 8 : dtype == DType::Float32 ? 4 : 2;
}

template <typename T>
constexpr DType dtype_of() {
#ifdef __CUDACC__
  if (std::is_same_v<T, __half>) return DType::Float16;
  if (std::is_same_v<T, __nv_bfloat16>) return DType::BFloat16;
#endif
  if (std::is_same_v<T, float>) return DType::Float32;
  if (std::is_same_v<T, double>) return DType::Float64;
  if (std::is_same_v<T, int32_t> || std::is_same_v<T, uint32_t>) return DType::Int32;
  if (std::is_same_v<T, int64_t> || std::is_same_v<T, uint64_t>) return DType::Int64;
  if (std::is_same_v<T, uint8_t>) return DType::UInt8;
  if (std::is_same_v<T, bool>) return DType::Bool;
  return DType::Unknown;
}

struct Array {
  static constexpr int kMaxDims = 6;

  void* data = nullptr;
  DType dtype = DType::Unknown;
  int dims = -1;  // -1 when Python passed None
  int64_t shape[kMaxDims] = {};

  explicit operator bool() const { return dims >= 0; }

  int64_t size(int dim) const {
    require(dim < dims, "a tensor has too few dimensions");
    return shape[dim];
  }

  int64_t numel() const {
    int64_t count = dims >= 0;
    for (int dim = 0; dim < dims; ++dim) count *= shape[dim];
    return count;
  }

  // The elements, once their type is checked.
  template <typename T>
  T* as() const {
    require(dims >= 0, "a tensor is missing");
    require(dtype == dtype_of<std::remove_const_t<T>>(), "a tensor has the wrong dtype");
    return static_cast<T*>(data);
  }

  // The elements, once their type and shape are checked.
  template <typename T>
  T* as(std::initializer_list<int64_t> expected) const {
    T* elements = as<T>();
    require(dims == int(expected.size()), "a tensor has the wrong number of dimensions");
    const int64_t* actual = shape;
    for (int64_t size : expected) require(size == *actual++, "a tensor has the wrong shape");
    return elements;
  }

  // The same, or null for None.
  template <typename T>
  T* optional(std::initializer_list<int64_t> expected) const {
    return *this ? as<T>(expected) : nullptr;
  }
};

// A short tuple of integers, as an argument or a result.
struct Ints {
  static constexpr int kMaxSize = 24;

  int size = 0;
  int64_t values[kMaxSize] = {};

  Ints() = default;
  Ints(std::initializer_list<int64_t> list) {
    for (int64_t value : list) values[size++] = value;
  }

  int64_t operator[](int i) const {
    require(i < size, "a tuple is too short");
    return values[i];
  }
};

// Cuts aligned pieces from a uint8 tensor. Without a tensor it only adds up their sizes, so that
// one function can both describe a workspace and lay it out.
class Workspace {
 public:
  Workspace() = default;
  explicit Workspace(const Array& bytes)
      : base_(bytes.as<uint8_t>()), capacity_(bytes.numel()), measuring_(false) {}

  template <typename T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ += round_up(count * int64_t(sizeof(T)), 256);
    if (measuring_) return nullptr;
    require(used_ <= capacity_, "the workspace is too small");
    return reinterpret_cast<T*>(base_ + offset);
  }

  int64_t used() const { return used_; }

 private:
  uint8_t* base_ = nullptr;
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  bool measuring_ = true;
};

template <typename T>
struct Type {
  using type = T;
};

// Calls `body(Type<T>)` for float32 or float64.
template <typename Body>
void dispatch_real(DType dtype, Body&& body) {
  if (dtype == DType::Float32) return body(Type<float>{});
  if (dtype == DType::Float64) return body(Type<double>{});
  throw std::invalid_argument("unsupported floating-point dtype");
}

// The same, and on CUDA for the 16-bit types too. For the CPU, Python widens those first.
template <typename Body>
void dispatch_floating(DType dtype, Body&& body) {
#ifdef __CUDACC__
  if (dtype == DType::Float16) return body(Type<__half>{});
  if (dtype == DType::BFloat16) return body(Type<__nv_bfloat16>{});
#endif
  dispatch_real(dtype, body);
}

}  // namespace ts3d
