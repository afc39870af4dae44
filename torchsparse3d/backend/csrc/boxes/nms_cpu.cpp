// Greedy suppression: each box, best first, meets the boxes of its group that were kept before it.
#include "boxes/nms.h"

#include <algorithm>
#include <unordered_map>

#include "core/any_floats.h"
#include "core/binding.h"
#include "core/interrupt.h"

namespace ts3d {

template <typename Shape>
int64_t suppress(const NmsProblem<Shape>& problem) {
  std::unordered_map<int64_t, std::vector<Shape>> kept_by_group;
  int64_t count = 0;
  for (int64_t rank = 0; rank < problem.count; ++rank) {
    if (rank % 64 == 0) check_interrupt();
    Shape shape;
    int64_t group;
    if (!problem.load(rank, shape, group)) return -1;
    std::vector<Shape>& kept = kept_by_group[group];
    if (int64_t(kept.size()) >= problem.max_keep) continue;
    const auto suppresses = [&](const Shape& better) { return problem.suppresses(better, shape); };
    if (std::any_of(kept.begin(), kept.end(), suppresses)) continue;
    kept.push_back(shape);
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
