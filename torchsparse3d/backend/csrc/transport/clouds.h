// The clouds that the transport kernels are given, and the layout that they compute on.
#pragma once

#include "core/scratch.h"
#include "transport/lanes.h"

namespace ts3d::transport {

// One side of a padded batch.
struct Batch {
  const void* points;      // [pairs, capacity, dims], float32 or float64
  const int64_t* lengths;  // [pairs] or null
  int64_t pairs;
  int capacity, dims;
  bool is_double;

  Batch(const Array& points, const Array& lengths, const Array& like)
      : lengths(lengths.optional<int64_t>({like.size(0)})),
        pairs(like.size(0)),
        capacity(int(points.size(1))),
        dims(int(like.size(2))),
        is_double(like.dtype == DType::Float64) {
    require(points.size(1) < 1 << 30 && like.size(2) < 1 << 30, "a cloud is too large");
    dispatch_real(like.dtype, [&](auto type) {
      this->points = points.as<typename decltype(type)::type>({pairs, capacity, dims});
    });
  }

  TS3D_HD int size(int64_t pair) const {
    return lengths ? int(larger<int64_t>(0, smaller<int64_t>(lengths[pair], capacity))) : capacity;
  }

  TS3D_HD double at(int64_t pair, int point, int axis) const {
    const int64_t index = (pair * capacity + point) * dims + axis;
    return is_double ? static_cast<const double*>(points)[index]
                     : static_cast<const float*>(points)[index];
  }
};

// Arrays with a value for each point have this length, so that whole vectors can be read.
TS3D_HD int padded(int points) { return (points + 15) & ~15; }

// Clouds of fewer than three dimensions get axes of zeros, and take the fast path.
TS3D_HD int stored_dims(int dims) { return larger(dims, 3); }

// A cloud stored axis by axis. kDims is 3, or 0 for any number.
template <typename T, int kDims>
struct Cloud {
  T* data;  // [dims, stride]
  int size, stride, any_dims;

  TS3D_HD int dims() const { return kDims ? kDims : any_dims; }
  TS3D_HD T* axis(int d) const { return data + int64_t(d) * stride; }
};

// Calls `body(Type<T>, integral_constant<kDims>)`.
template <typename Body>
void dispatch_cloud(const Batch& batch, Body&& body) {
  dispatch_real(batch.is_double ? DType::Float64 : DType::Float32, [&](auto type) {
    if (batch.dims <= 3) return body(type, std::integral_constant<int, 3>{});
    body(type, std::integral_constant<int, 0>{});
  });
}

// Consecutive points of a cloud, one in each lane of V, held in registers where D = 3.
template <typename V, typename T, int kDims>
class Points {
 public:
  TS3D_LANES Points(const Cloud<T, kDims>& cloud, int first) : cloud_(cloud), first_(first) {
    TS3D_UNROLL
    for (int d = 0; d < kDims; ++d) held_[d] = load<V>(cloud.axis(d) + first);
  }

  TS3D_LANES V operator[](int d) const {
    return kDims ? held_[d] : load<V>(cloud_.axis(d) + first_);
  }

  // To the four points of `other` from `j`, a multiple of 4.
  TS3D_LANES void squared_distances(const Cloud<T, kDims>& other, int j, V (&squares)[4]) const {
    for (int d = 0; d < other.dims(); ++d) {
      const auto theirs = quad(other.axis(d) + j);
      const V ours = (*this)[d];
      TS3D_UNROLL
      for (int k = 0; k < 4; ++k) {
        const V offset = ours - theirs[k];
        squares[k] = d == 0 ? offset * offset : multiply_add(offset, offset, squares[k]);
      }
    }
  }

 private:
  Cloud<T, kDims> cloud_;
  int first_;
  V held_[kDims ? kDims : 1] = {};
};

}  // namespace ts3d::transport
