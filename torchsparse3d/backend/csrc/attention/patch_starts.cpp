// Cuts rows that are sorted by sample into patches, with no scan and nothing from the host.
//
// A sample's patches are numbered from `its start / patch + its number` on. That leaves room for
// them all, and at most one empty patch behind them.
#include "core/for_each.h"
#include "index/window.h"

namespace ts3d {

// `order` holds the sorted rows. The results are those of `Groups` in tiles.cuh, for
// `rows / patch + samples` groups.
void patch_starts(const Context& context, Array coords, Array count, Array order, int64_t samples,
                  int64_t patch, Array query_starts, Array key_starts) {
  const Voxel* voxels = voxels_of(coords);
  const Rows rows(coords.size(0), count);
  TS3D_REQUIRE(samples >= 0 && patch > 0 && patch <= INT32_MAX);
  const int64_t groups = rows.capacity / patch + samples;
  const int64_t* sorted = order.as<int64_t>({rows.capacity});
  int64_t *queries = query_starts.as<int64_t>({groups + 1}),
          *keys = key_starts.as<int64_t>({groups});
  int64_t* starts =
      in_scratch(context, [&](Workspace& space) { return space.take<int64_t>(samples + 1); });

  const auto mark_samples = TS3D_LAMBDA(int64_t position) {
    const auto sample_at = [&](int64_t i) {
      return i < rows.count() ? smaller<int64_t>(uint32_t(voxels[sorted[i]].at[0]), samples)
                              : samples;
    };
    const int64_t last = sample_at(position);
    for (int64_t sample = position ? sample_at(position - 1) + 1 : 0; sample <= last; ++sample)
      starts[sample] = position;
  };
  for_each(context, rows.capacity + 1, mark_samples);

  const auto place_patch = TS3D_LAMBDA(int64_t group) {
    int64_t sample = 0;
    for (int64_t last = samples; sample < last;) {
      const int64_t middle = (sample + last + 1) / 2;
      if (starts[middle] / patch + middle <= group) {
        sample = middle;
      } else {
        last = middle - 1;
      }
    }
    const int64_t begin = starts[sample], end = starts[smaller(sample + 1, samples)];
    const int64_t first = smaller(begin + (group - begin / patch - sample) * patch, end);
    queries[group] = first;
    if (group < groups)
      keys[group] = first < end ? larger(smaller(first, end - patch), begin) : end;
  };
  for_each(context, groups + 1, place_patch);
}
TS3D_EXPORT(patch_starts);

}  // namespace ts3d
