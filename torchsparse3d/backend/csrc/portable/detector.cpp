// The detector's arithmetic between its layers, one thread a box or bin. As tensor ops these are a
// hundred launches, which take longer than the whole network does on a fast GPU.
#include "common/box.h"
#include "common/for_each.h"

namespace ts3d {

constexpr float kPi = 3.14159265358979f;
constexpr int kProposalCodes = 10;

TS3D_HD float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }
TS3D_HD float wrapped(float angle) { return angle - 2 * kPi * std::floor(angle / (2 * kPi) + .5f); }

// Six residuals, as `decode_boxes` reads them, to an offset and a size. They are bounded, so that
// an untrained network cannot make a box that holds the whole scene. A NaN stays NaN.
TS3D_HD void decode(const float* codes, float scale, const float* size, float* box) {
  const float diagonal = std::hypot(size[0], size[1]);
  for (int axis = 0; axis < 3; ++axis) {
    box[axis] = clamped(scale * codes[axis], -3.f, 3.f) * (axis < 2 ? diagonal : size[2]);
    box[3 + axis] = std::exp(clamped(scale * codes[3 + axis], -3.f, 3.f)) * size[axis];
  }
}

// Box ops refuse NaN, so a box that overflowed becomes a unit cube of score 0.
TS3D_HD void drop_if_not_finite(float* box, float* score) {
  if (all_finite(box, 7) && all_finite(score, 1)) return;
  for (int i = 0; i < 7; ++i) box[i] = 1;
  *score = 0;
}

void proposal_boxes(const Context& context, Array codes, Array logits, Array slots, Array anchors,
                    Array grid, Ints shape, Array boxes, Array scores, Array classes, Array batch) {
  const int64_t count = slots.size(0), kinds = anchors.size(0), width = shape[0], depth = shape[1];
  TS3D_REQUIRE(kinds > 0 && width > 0 && depth > 0);
  const float* codes_of = codes.as<float>({count, kinds * kProposalCodes});
  const float* logit_of = logits.as<float>({count});
  const int64_t* slot_of = slots.as<int64_t>({count});  // into [B, width, depth, kinds]
  const float* anchor_of = anchors.as<float>({kinds, 4});
  const float* origin_and_cell = grid.as<float>({2, 2});
  float* box_of = boxes.as<float>({count, 7});
  float* score_of = scores.as<float>({count});
  int64_t* class_of = classes.as<int64_t>({count});
  int64_t* sample_of = batch.as<int64_t>({count});
  const auto propose = TS3D_LAMBDA(int64_t row) {
    const int64_t slot = larger<int64_t>(slot_of[row], 0), kind = slot % kinds, cell = slot / kinds;
    const float* code = codes_of + (row * kinds + kind) * kProposalCodes;
    float* box = box_of + 7 * row;
    decode(code, 1, anchor_of + 4 * kind + 1, box);
    box[0] += origin_and_cell[0] + (cell / depth % width + .5f) * origin_and_cell[2];
    box[1] += origin_and_cell[1] + (cell % depth + .5f) * origin_and_cell[3];
    box[2] += anchor_of[4 * kind];
    const float axis = std::atan2(code[7], code[6]) / 2;
    const bool backwards = code[8] * std::cos(axis) + code[9] * std::sin(axis) < 0;
    box[6] = backwards ? axis - std::copysign(kPi, axis) : axis;
    score_of[row] = sigmoid(logit_of[row]);
    drop_if_not_finite(box, score_of + row);
    class_of[row] = kind;
    sample_of[row] = cell / depth / width;
  };
  for_each(context, count, propose);
}
TS3D_EXPORT(proposal_boxes);

void describe_rois(const Context& context, Array means, Array rois, Array classes, Ints shape,
                   Array surfaces, Array summaries) {
  const int64_t count = rois.size(0), along = shape[0], across = shape[1], up = shape[2];
  const float* mean_of = means.as<float>({count, along, across, up, 4});  // x, y, z, occupied
  const int64_t bins = count ? means.numel() / count / 4 : 0, columns = summaries.size(1);
  TS3D_REQUIRE(columns > 6);
  const float* roi_of = rois.as<float>({count, 7});
  const int64_t* class_of = classes.as<int64_t>({count});
  float* surface_of = surfaces.as<float>({count, along, across, up, 8});
  float* summary_of = summaries.as<float>({count, columns});
  const auto describe = TS3D_LAMBDA(int64_t item) {
    const int64_t row = item / bins, bin = item % bins;
    const float *roi = roi_of + 7 * row, *mean = mean_of + 4 * item;
    float* surface = surface_of + 8 * item;
    for (int i = 0; i < 8; ++i) surface[i] = 0;
    if (mean[3] == 0 && bin > 0) return;
    const Box<float> box = Box<float>::from_row(roi);
    if (mean[3] != 0) {
      const Vec2<float> flat = box.turned(mean[0] - box.x, mean[1] - box.y);
      const float local[3] = {flat.x, flat.y, mean[2] - box.z};
      const float middle[3] = {(bin / (across * up) + .5f) / along,
                               (bin / up % across + .5f) / across, (bin % up + .5f) / up};
      for (int axis = 0; axis < 3; ++axis) {
        surface[axis] = 6 * (local[axis] - (middle[axis] - .5f) * roi[3 + axis]);
        surface[3 + axis] = local[axis] / 2;
      }
      surface[6] = surface[7] = 1;
    }
    if (bin > 0) return;
    float* summary = summary_of + columns * row;
    const Vec2<float> sight = box.turned(box.x, box.y);
    const float distance = larger(std::hypot(box.x, box.y), 1.f);
    summary[0] = sight.x / distance, summary[1] = sight.y / distance, summary[2] = distance / 30;
    for (int axis = 0; axis < 3; ++axis) summary[3 + axis] = roi[3 + axis] - 2.3f;
    for (int64_t kind = 0; kind < columns - 6; ++kind) summary[6 + kind] = kind == class_of[row];
  };
  for_each(context, count * bins, describe);
}
TS3D_EXPORT(describe_rois);

void refined_boxes(const Context& context, Array outputs, Array rois, Array roi_scores,
                   double scale, Array boxes, Array scores) {
  const int64_t count = rois.size(0);
  const float* output_of = outputs.as<float>({count, 8});  // seven residuals and a logit
  const float* roi_of = rois.as<float>({count, 7});
  const float* earlier_score_of = roi_scores.as<float>({count});
  float* box_of = boxes.as<float>({count, 7});
  float* score_of = scores.as<float>({count});
  const auto refine = TS3D_LAMBDA(int64_t row) {
    const float *output = output_of + 8 * row, *roi = roi_of + 7 * row;
    float* box = box_of + 7 * row;
    decode(output, float(scale), roi + 3, box);
    const float cos = std::cos(roi[6]), sin = std::sin(roi[6]), u = box[0], v = box[1];
    box[0] = roi[0] + u * cos - v * sin;
    box[1] = roi[1] + u * sin + v * cos;
    box[2] += roi[2];
    box[6] = wrapped(roi[6] + float(scale) * output[6]);
    score_of[row] = std::sqrt(earlier_score_of[row] * sigmoid(output[7]));
    drop_if_not_finite(box, score_of + row);
  };
  for_each(context, count, refine);
}
TS3D_EXPORT(refined_boxes);

}  // namespace ts3d
