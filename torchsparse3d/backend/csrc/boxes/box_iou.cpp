// Rotated IoU and its gradient, one thread a pair.
#include "boxes/box_frames.h"

namespace ts3d {

template <typename T>
void fill_ious(const Context& context, const Box<T>* a, const Box<T>* b, int64_t count,
               int64_t columns, bool solid, T* out) {
  const auto fill = TS3D_LAMBDA(int64_t i) {
    out[i] = iou(a[columns ? i / columns : i], b[columns ? i % columns : i], solid);
  };
  for_each(context, count, fill);
}

// Fills the frames and `out`, and returns how many boxes are not finite.
int64_t box_iou(const Context& context, Array a, Array b, bool solid, bool paired, Array out,
                Array a_frames, Array b_frames) {
  const int64_t rows = a.size(0), columns = b.size(0);
  TS3D_REQUIRE(!paired || rows == columns);
  int64_t faults = 0;
  dispatch_real(a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    T* values = paired ? out.as<T>({rows}) : out.as<T>({rows, columns});
    HostSum in_a = fill_frames<T>(context, a, a_frames),
            in_b = fill_frames<T>(context, b, b_frames);
    fill_ious(context, boxes_of<T>(a_frames), boxes_of<T>(b_frames), out.numel(),
              paired ? 0 : columns, solid, values);
    faults = in_a.wait() + in_b.wait();
  });
  return faults;
}
TS3D_EXPORT(box_iou);

// A face that lies exactly on the other box's counts half, so equal boxes get no gradient.
template <typename T>
TS3D_HD T share_below(T position, T limit) {
  return position < limit ? T(1) : position == limit ? T(0.5) : T(0);
}

// The part of an edge inside the window, as fractions of its length.
template <typename T>
struct EdgePart {
  T begin = 0, end = 1, weight = 1;

  TS3D_HD void clip(T from, T to, T half) {
    if (from == to) {
      weight *= share_below(magnitude(from), half);
      return;
    }
    const T first = (-half - from) / (to - from), second = (half - from) / (to - from);
    begin = larger(begin, smaller(first, second));
    end = smaller(end, larger(first, second));
  }
};

// The shared area grows at the speed with which the outline of `box` moves outwards, integrated
// over the part of it that is inside `other`.
template <typename T>
TS3D_HD void shared_area_slopes(const Box<T>& box, const Box<T>& other, T (&slopes)[7]) {
  const Footprint<T> footprint(box, other);
  T inside[4], turn = 0;
  for (int edge = 0; edge < 4; ++edge) {
    const Vec2<T> from = footprint.corner(edge), to = footprint.corner((edge + 1) & 3);
    EdgePart<T> part;
    part.clip(from.x, to.x, other.half_x);
    part.clip(from.y, to.y, other.half_y);
    const T length = 2 * (edge & 1 ? box.half_x : box.half_y);
    inside[edge] = part.weight * relu(part.end - part.begin) * length;
    if (inside[edge] > 0) turn += inside[edge] * length * (1 - part.begin - part.end) / 2;
  }
  const T along = inside[0] - inside[2], across = inside[1] - inside[3];
  slopes[0] = along * box.cos - across * box.sin;
  slopes[1] = along * box.sin + across * box.cos;
  slopes[3] = (inside[0] + inside[2]) / 2;
  slopes[4] = (inside[1] + inside[3]) / 2;
  slopes[6] = turn;
}

// Writes `scale` times the IoU's derivatives with respect to the seven numbers of `box`.
template <typename T>
TS3D_HD void iou_slopes(const Box<T>& box, const Box<T>& other, bool solid, T scale, T* out) {
  for (int i = 0; i < 7; ++i) out[i] = 0;
  const T area = shared_area(box, other), height = solid ? shared_height(box, other) : 1;
  if (area * height <= 0) return;
  const T own_height = solid ? 2 * box.half_z : 1, other_height = solid ? 2 * other.half_z : 1;
  T shared_slopes[7] = {}, size_slopes[7] = {};
  shared_area_slopes(box, other, shared_slopes);
  for (T& slope : shared_slopes) slope *= height;
  size_slopes[3] = 2 * box.half_y * own_height;
  size_slopes[4] = 2 * box.half_x * own_height;
  if (solid) {
    const T top = share_below(box.z - other.z + box.half_z, other.half_z);
    const T bottom = share_below(other.z - box.z + box.half_z, other.half_z);
    shared_slopes[2] = area * (top - bottom);
    shared_slopes[5] = area * (top + bottom) / 2;
    size_slopes[5] = box.area();
  }
  const T shared = area * height;
  const T joint = box.area() * own_height + other.area() * other_height - shared;
  for (int i = 0; i < 7; ++i) {
    const T joint_slope = size_slopes[i] - shared_slopes[i];
    out[i] = scale * (shared_slopes[i] - shared / joint * joint_slope) / joint;
  }
}

template <typename T>
void fill_slopes(const Context& context, int64_t count, const Box<T>* a, const Box<T>* b,
                 bool solid, const T* grad, T* out) {
  const auto fill = TS3D_LAMBDA(int64_t task) {
    const bool second = task >= count;
    const int64_t i = second ? task - count : task;
    iou_slopes(second ? b[i] : a[i], second ? a[i] : b[i], solid, grad[i], out + 7 * task);
  };
  for_each(context, 2 * count, fill, 1024);
}

// `out` is [2, pairs, 7]: the gradients of a, then of b.
void box_iou_backward(const Context& context, Array grad, Array a, Array b, bool solid, Array out) {
  const int64_t count = a.size(0);
  TS3D_REQUIRE(b.size(0) == count);
  dispatch_real(a.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    fill_slopes(context, count, boxes_of<T>(a), boxes_of<T>(b), solid, grad.as<T>({count}),
                out.as<T>({2, count, 7}));
  });
}
TS3D_EXPORT(box_iou_backward);

}  // namespace ts3d
