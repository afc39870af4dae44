// What a detector's heads compute between their layers, one thread a box or bin. As tensor ops
// these are a hundred launches, which take longer than the whole network does on a fast GPU.
#include "boxes/box.h"
#include "core/for_each.h"

namespace ts3d {

constexpr double kPi = 3.14159265358979323846;
constexpr int kLargestResidual = 3, kPlainColumns = 8, kAxisColumns = 11, kBinChannels = 7;

// The turn from (cos, sin) of twice the angle, which fix the axis, and of the angle itself.
template <typename T>
TS3D_HD T turn_from_axis(const T* code) {
  const T axis = std::atan2(code[1], code[0]) / 2;
  return code[2] * std::cos(axis) + code[3] * std::sin(axis) < 0 ? axis + T(kPi) : axis;
}

template <typename T>
void decode_rows(const Context& context, Array outputs, Array anchors, Array anchor_scores, T scale,
                 Array boxes, Array scores) {
  const int64_t count = anchors.size(0), columns = outputs.size(1);
  TS3D_REQUIRE(columns == kPlainColumns || columns == kAxisColumns);
  const T* output_of = outputs.as<T>({count, columns});
  const T* anchor_of = anchors.as<T>({count, 7});
  const T* earlier_score_of = anchor_scores.optional<T>({count});
  T* box_of = boxes.as<T>({count, 7});
  T* score_of = scores.as<T>({count});
  const auto decode = TS3D_LAMBDA(int64_t row) {
    const T *output = output_of + columns * row, *anchor = anchor_of + 7 * row;
    T* box = box_of + 7 * row;
    const T diagonal = std::hypot(anchor[3], anchor[4]), limit = kLargestResidual;
    T offset[3];
    for (int axis = 0; axis < 3; ++axis) {
      offset[axis] =
          clamped(scale * output[axis], -limit, limit) * (axis < 2 ? diagonal : anchor[5]);
      box[3 + axis] = std::exp(clamped(scale * output[3 + axis], -limit, limit)) * anchor[3 + axis];
    }
    const Box<T> frame = Box<T>::from_row(anchor);
    box[0] = frame.x + offset[0] * frame.cos - offset[1] * frame.sin;
    box[1] = frame.y + offset[0] * frame.sin + offset[1] * frame.cos;
    box[2] = frame.z + offset[2];
    const T turn = columns == kPlainColumns ? scale * output[6] : turn_from_axis(output + 6);
    box[6] = T(std::remainder(double(anchor[6] + turn), 2 * kPi));
    T score = 1 / (1 + std::exp(-output[columns - 1]));
    if (earlier_score_of) score = std::sqrt(score * earlier_score_of[row]);
    const bool sound =
        all_finite(output, int(columns)) && all_finite(box, 7) && all_finite(&score, 1);
    score_of[row] = sound ? score : 0;
    for (int i = 0; i < 7 && !sound; ++i) box[i] = 1;
  };
  for_each(context, count, decode);
}

void decode_detections(const Context& context, Array outputs, Array anchors, Array anchor_scores,
                       double scale, Array boxes, Array scores) {
  dispatch_real(outputs.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    decode_rows<T>(context, outputs, anchors, anchor_scores, T(scale), boxes, scores);
  });
}
TS3D_EXPORT(decode_detections);

template <typename T>
void describe_bins(const Context& context, Array means, Array boxes, Ints shape, Array bins,
                   Array views) {
  const int64_t count = boxes.size(0), along = shape[0], across = shape[1], up = shape[2];
  const T* mean_of = means.as<T>({count, along, across, up, 4});  // x, y, z, occupied
  const T* box_of = boxes.as<T>({count, 7});
  T* bin_of = bins.as<T>({count, along, across, up, kBinChannels});
  T* view_of = views.as<T>({count, 3});
  const int64_t per_box = count ? means.numel() / count / 4 : 0;
  const auto describe = TS3D_LAMBDA(int64_t item) {
    const int64_t row = item / per_box, bin = item % per_box;
    const T *box = box_of + 7 * row, *mean = mean_of + 4 * item;
    T* out = bin_of + kBinChannels * item;
    for (int i = 0; i < kBinChannels; ++i) out[i] = 0;
    if (mean[3] == 0 && bin > 0) return;
    const Box<T> frame = Box<T>::from_row(box);
    if (mean[3] != 0) {
      const Vec2<T> flat = frame.turned(mean[0] - frame.x, mean[1] - frame.y);
      const T local[3] = {flat.x, flat.y, mean[2] - frame.z}, half = T(0.5);
      const T middle[3] = {(bin / (across * up) + half) / along,
                           (bin / up % across + half) / across, (bin % up + half) / up};
      for (int axis = 0; axis < 3; ++axis) {
        out[axis] = local[axis] - (middle[axis] - half) * box[3 + axis];
        out[3 + axis] = local[axis];
      }
      out[6] = 1;
    }
    if (bin > 0) return;
    T* view = view_of + 3 * row;
    const T distance = view[2] = std::hypot(frame.x, frame.y),
            divisor = distance > 0 ? distance : 1;
    const Vec2<T> sight = frame.turned(frame.x / divisor, frame.y / divisor);
    view[0] = sight.x, view[1] = sight.y;
  };
  for_each(context, count * per_box, describe);
}

void roi_geometry(const Context& context, Array means, Array boxes, Ints shape, Array bins,
                  Array views) {
  dispatch_real(means.dtype, [&](auto type) {
    describe_bins<typename decltype(type)::type>(context, means, boxes, shape, bins, views);
  });
}
TS3D_EXPORT(roi_geometry);

}  // namespace ts3d
