// Padded point clouds, and the one distance that every search on every device computes.
#pragma once

#include <limits>

#include "core/array.h"

namespace ts3d::cloud {

// Sorts after every real index.
constexpr int32_t kNoPoint = std::numeric_limits<int32_t>::max();
constexpr int64_t kMaxPoints = 1 << 30;

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <typename T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <typename T>
TS3D_HD T squared_norm(T x, T y, T z) {
  return std::fma(z, z, std::fma(y, y, x * x));
}

// In three dimensions this rounds exactly as squared_norm does.
template <typename T>
TS3D_HD T squared_distance(const T* a, const T* b, int dims) {
  if (dims == 3) return squared_norm(a[0] - b[0], a[1] - b[1], a[2] - b[2]);
  T sum = 0;
  for (int d = 0; d < dims; ++d) sum = std::fma(a[d] - b[d], a[d] - b[d], sum);
  return sum;
}

template <typename T>
TS3D_HD bool is_finite(const T* point, int dims) {
  bool finite = true;
  for (int d = 0; d < dims; ++d) finite &= std::fabs(point[d]) < kInfinity<T>;
  return finite;
}

template <typename T>
struct Clouds {
  const T* points;         // [count, size, dims]
  const int64_t* lengths;  // [count] or null
  int64_t count;
  int size, dims;

  Clouds(const Array& points, const Array& lengths)
      : points(points.as<T>({points.size(0), points.size(1), points.size(2)})),
        lengths(lengths.optional<int64_t>({points.size(0)})),
        count(points.size(0)),
        size(int(points.size(1))),
        dims(int(points.size(2))) {
    require(points.size(1) <= kMaxPoints && points.size(2) <= kMaxPoints, "a cloud is too large");
  }

  TS3D_HD int length(int64_t cloud) const {
    return lengths ? int(larger<int64_t>(0, smaller<int64_t>(lengths[cloud], size))) : size;
  }

  TS3D_HD const T* point(int64_t cloud, int64_t i) const {
    return points + (cloud * size + i) * dims;
  }

  // Neither padding nor non-finite.
  TS3D_HD bool usable(int64_t cloud, int i) const {
    return i < length(cloud) && is_finite(point(cloud, i), dims);
  }

  void require_like(const Clouds& other) const {
    require(count == other.count && dims == other.dims, "the clouds differ in batch or dimensions");
  }
};

}  // namespace ts3d::cloud
