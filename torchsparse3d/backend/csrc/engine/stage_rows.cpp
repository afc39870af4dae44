// Copies a call's input into the fixed buffers of a CUDA graph, in one launch.
#include "core/for_each.h"
#include "index/window.h"

namespace ts3d {

template <typename T>
void copy_rows(const Context& context, const T* feats, const Voxel* coords, int64_t rows,
               int64_t elements, int32_t call, T* to_feats, Voxel* to_coords, int32_t* words) {
  const auto copy = TS3D_LAMBDA(int64_t i) {
    if (i < elements) to_feats[i] = feats[i];
    if (i < rows) to_coords[i] = coords[i];
    if (i < 2) words[i] = i ? call : int32_t(rows);
  };
  for_each(context, larger<int64_t>(larger(rows, elements), 2), copy);
}

// `words` gets the row count and the number of the call.
void stage_rows(const Context& context, Array feats, Array coords, int64_t call, Array to_feats,
                Array to_coords, Array words) {
  const int64_t rows = coords.size(0), capacity = to_coords.size(0), channels = to_feats.size(1);
  TS3D_REQUIRE(rows <= capacity);
  dispatch_floating(feats.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    copy_rows(context, feats.as<T>({rows, channels}), voxels_of(coords), rows, rows * channels,
              int32_t(call), to_feats.as<T>({capacity, channels}), voxels_of(to_coords),
              words.as<int32_t>({2}));
  });
}
TS3D_EXPORT(stage_rows);

}  // namespace ts3d
