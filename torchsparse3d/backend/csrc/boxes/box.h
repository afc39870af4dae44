// Box geometry, for host and device. Everything is computed from the offset between centres, so
// precision does not depend on the distance from the origin.
#pragma once

#include "core/array.h"

namespace ts3d {

template <typename T>
TS3D_HD T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <typename T>
TS3D_HD T magnitude(T value) {
  return std::fabs(value);
}

template <typename T>
TS3D_HD bool all_finite(const T* values, int count) {
  bool finite = true;
  for (int i = 0; i < count; ++i) finite &= values[i] - values[i] == 0;
  return finite;
}

// The position of the lowest set bit, of which there must be one.
template <typename T>
struct Vec2 {
  T x, y;
};

// A rotated box with its trigonometry done: one row of a [R, 8] "frames" tensor.
template <typename T>
struct alignas(16) Box {
  using Real = T;
  static constexpr int kColumns = 7;

  T x, y, half_x, half_y, cos, sin, z, half_z;

  // Rounding a double's sine hides the differences between the devices' maths libraries.
  static TS3D_HD Box from_row(const T* row) {
    const T cos = T(std::cos(double(row[6]))), sin = T(std::sin(double(row[6])));
    return {row[0], row[1], row[3] / 2, row[4] / 2, cos, sin, row[2], row[5] / 2};
  }

  // A world direction, along and across the heading.
  TS3D_HD Vec2<T> turned(T dx, T dy) const { return {dx * cos + dy * sin, dy * cos - dx * sin}; }

  // Whether the box holds a point. If so, `local` is the point in the box's own axes.
  TS3D_HD bool holds(const T (&point)[3], T (&local)[3]) const {
    constexpr T kMargin = T(1e-5);
    const Vec2<T> flat = turned(point[0] - x, point[1] - y);
    local[0] = flat.x, local[1] = flat.y, local[2] = point[2] - z;
    return (magnitude(flat.x) < half_x + kMargin) & (magnitude(flat.y) < half_y + kMargin) &
           (magnitude(local[2]) <= half_z);
  }

  TS3D_HD T area() const { return 4 * half_x * half_y; }
};

template <typename T>
Box<T>* boxes_of(const Array& frames) {
  T* values = frames.as<T>({frames.size(0), 8});
  TS3D_REQUIRE(reinterpret_cast<uintptr_t>(values) % alignof(Box<T>) == 0);
  return reinterpret_cast<Box<T>*>(values);
}

// One footprint as seen from another box, the window, which is then centred and axis-aligned.
template <typename T>
struct Footprint {
  Vec2<T> centre, heading, half, window;

  TS3D_HD Footprint(const Box<T>& box, const Box<T>& other)
      : centre(other.turned(box.x - other.x, box.y - other.y)),
        heading(other.turned(box.cos, box.sin)),
        half{box.half_x, box.half_y},
        window{other.half_x, other.half_y} {
    if (heading.y == 0) heading.x = heading.x < 0 ? -1 : 1;  // so that equal boxes give exactly 1
  }

  // Counter-clockwise from (+, -), so edges 0 to 3 face +u, +v, -u and -v.
  TS3D_HD Vec2<T> corner(int i) const {
    const T u = i & 2 ? -half.x : half.x, v = (i + 1) & 2 ? half.y : -half.y;
    return {centre.x + (u * heading.x - v * heading.y), centre.y + (u * heading.y + v * heading.x)};
  }

  // The separating-axis test.
  TS3D_HD bool misses_window() const {
    const T c = magnitude(heading.x), s = magnitude(heading.y);
    const T u = centre.x * heading.x + centre.y * heading.y;
    const T v = centre.y * heading.x - centre.x * heading.y;
    return magnitude(centre.x) >= window.x + (half.x * c + half.y * s) ||
           magnitude(centre.y) >= window.y + (half.x * s + half.y * c) ||
           magnitude(u) >= half.x + (window.x * c + window.y * s) ||
           magnitude(v) >= half.y + (window.x * s + window.y * c);
  }

  // Clamping every point of the outline into the window gives a curve that encloses exactly the
  // intersection, so the area is the integral of clamp(x) d clamp(y). Unlike clipping, that makes
  // no list of vertices and is continuous: shared edges and corners are not special cases.
  TS3D_HD T area_in_window() const {
    T area = 0;
    for (int edge = 0; edge < 4; ++edge) {
      const Vec2<T> from = corner(edge), to = corner((edge + 1) & 3);
      const T y0 = clamped(from.y, -window.y, window.y), y1 = clamped(to.y, -window.y, window.y);
      if (y0 == y1) continue;
      const T run = to.x - from.x, rise = to.y - from.y;
      const T x0 = from.x + run * ((y0 - from.y) / rise), x1 = to.x + run * ((y1 - to.y) / rise);
      area += (y1 - y0) * mean_clamped_x(smaller(x0, x1), larger(x0, x1));
    }
    return area;
  }

 private:
  TS3D_HD T mean_clamped_x(T low, T high) const {
    const T first = clamped(low, -window.x, window.x), last = clamped(high, -window.x, window.x);
    if (first == last) return first;
    const T integral =
        (first - low) * first + (last - first) * (first + last) / 2 + (high - last) * last;
    return integral / (high - low);
  }
};

template <typename T>
TS3D_HD T shared_area(const Box<T>& a, const Box<T>& b) {
  const T reach = (a.half_x + a.half_y) + (b.half_x + b.half_y);
  if (larger(magnitude(a.x - b.x), magnitude(a.y - b.y)) >= reach) return 0;
  if (smaller(smaller(a.half_x, a.half_y), smaller(b.half_x, b.half_y)) <= 0) return 0;
  const Footprint<T> footprint(a, b);
  if (footprint.misses_window()) return 0;
  return clamped(footprint.area_in_window(), T(0), smaller(a.area(), b.area()));
}

template <typename T>
TS3D_HD T shared_height(const Box<T>& a, const Box<T>& b) {
  const T rise = a.z - b.z;
  return relu(smaller(rise + a.half_z, b.half_z) - larger(rise - a.half_z, -b.half_z));
}

template <typename T>
TS3D_HD T over_union(T shared, T a, T b) {
  return shared <= 0 ? T(0) : smaller(shared / (a + b - shared), T(1));
}

// Of the footprints, or with `solid` of the volumes.
template <typename T>
TS3D_HD T iou(const Box<T>& a, const Box<T>& b, bool solid = false) {
  const T area = shared_area(a, b);
  if (!solid || area == 0) return over_union(area, a.area(), b.area());
  return over_union(area * shared_height(a, b), a.area() * 2 * a.half_z, b.area() * 2 * b.half_z);
}

template <typename T>
struct AlignedBox {
  using Real = T;
  static constexpr int kColumns = 6;

  T low[3], high[3];

  static TS3D_HD AlignedBox from_row(const T* row) {
    return {{row[0], row[1], row[2]}, {row[3], row[4], row[5]}};
  }

  TS3D_HD T volume() const { return (high[0] - low[0]) * (high[1] - low[1]) * (high[2] - low[2]); }
};

template <typename T>
TS3D_HD T iou(const AlignedBox<T>& a, const AlignedBox<T>& b) {
  T shared = 1;
  for (int i = 0; i < 3; ++i) {
    shared *= relu(smaller(a.high[i], b.high[i]) - larger(a.low[i], b.low[i]));
  }
  return over_union(shared, a.volume(), b.volume());
}

}  // namespace ts3d
