// Greedy suppression: each box, best first, meets the nearby boxes of its group that were kept.
#include "boxes/nms.h"

#include <unordered_map>

#include "boxes/box_grid_cpu.h"
#include "core/any_floats.h"
#include "core/binding.h"
#include "core/interrupt.h"

namespace ts3d {

// Rotated boxes are compared from above.
template <typename T>
Extent extent_of(Box<T> box, int64_t group) {
  box.z = box.half_z = 0;
  return Extent::of(box, group);
}

template <typename T>
Extent extent_of(const AlignedBox<T>& box, int64_t group) {
  return {group, {box.low[0], box.low[1], box.low[2]}, {box.high[0], box.high[1], box.high[2]}};
}

template <typename Shape>
int64_t suppress(const NmsProblem<Shape>& problem) {
  struct Ranked {
    Shape shape;
    int64_t group;
    int32_t last_met = -1;
  };
  std::vector<Ranked> boxes(problem.count);
  std::vector<Extent> extents(problem.count);
  for (int32_t rank = 0; rank < problem.count; ++rank) {
    if (rank % 4096 == 0) check_interrupt();
    if (!problem.load(rank, boxes[rank].shape, boxes[rank].group)) return -1;
    extents[rank] = extent_of(boxes[rank].shape, boxes[rank].group);
  }
  BoxGrid kept(std::move(extents));
  std::unordered_map<int64_t, int64_t> kept_by_group;
  int64_t count = 0;
  for (int32_t rank = 0; rank < problem.count; ++rank) {
    if (rank % 64 == 0) check_interrupt();
    const Ranked box = boxes[rank];
    int64_t& in_group = kept_by_group[box.group];
    const auto suppresses = [&](int32_t other) {
      Ranked& better = boxes[other];
      return std::exchange(better.last_met, rank) != rank && better.group == box.group &&
             problem.suppresses(better.shape, box.shape);
    };
    if (in_group >= problem.max_keep || kept.any_near(rank, suppresses)) continue;
    kept.insert(rank);
    ++in_group;
    problem.kept[count++] = problem.order[rank];
  }
  return count;
}

// The number of boxes kept, or -1 if a box is not finite or the best score is NaN.
int64_t nms(const Context&, Array boxes, Array sorted_scores, Array order, Array groups,
            double threshold, int64_t max_keep, Array kept) {
  const AnyFloats scores(sorted_scores, boxes.size(0));
  if (sorted_scores.numel() && std::isnan(scores.get<double>(0))) return -1;
  int64_t count = 0;
  dispatch_nms(boxes, order, groups, threshold, max_keep, kept,
               [&](const auto& problem) { count = suppress(problem); });
  return count;
}
TS3D_EXPORT(nms);

}  // namespace ts3d
