// Each voxel's place along a space-filling curve, as a sort key: its sample, then three bits for
// each level of an octree, coarsest first. A thread makes one key. The curve's origin and depth
// come from index headers, so that a CUDA graph needs nothing from the host.
#include "core/for_each.h"
#include "index/voxel_index.h"

namespace ts3d {
namespace {

// An axis is shifted only if it has negative coordinates.
TS3D_HD int64_t shifted(const IndexHeader& box, int axis, int64_t at) {
  return at - smaller(box.low[axis], 0);
}

TS3D_HD int64_t highest(const IndexHeader& box) {
  int64_t most = 0;
  for (int axis = 1; axis < 4; ++axis) most = larger(most, shifted(box, axis, box.high[axis]));
  return most;
}

TS3D_HD int bit_length(int64_t value) {
  int bits = 0;
  while (value >> bits) ++bits;
  return bits;
}

// One level of Skilling's transform (Programming the Hilbert curve, 2004): it reflects and swaps
// the finer bits into the frame of the octant that holds the voxel.
TS3D_HD void enter_octant(uint64_t (&at)[3], int level) {
  const uint64_t finer = (uint64_t(1) << level) - 1;
  for (int axis = 0; axis < 3; ++axis) {
    const bool upper = at[axis] >> level & 1;
    const uint64_t swapped = upper ? 0 : (at[0] ^ at[axis]) & finer;
    at[axis] ^= swapped;
    at[0] ^= upper ? finer : swapped;
  }
}

}  // namespace

// A negative `depth` asks for the default one of the set that `finest_index` belongs to, less
// `halvings`. Each of `kinds` is a curve: 2 for Hilbert's, plus 1 to swap x and y. `keys` is
// [curves, 2, rows]: the low 63 bits, and the others. Padding rows sort last.
void voxel_curve_keys(const Context& context, Array coords, Array count, Array index,
                      Array finest_index, int64_t depth, int64_t halvings, Ints kinds, Array keys) {
  const Voxel* voxels = voxels_of(coords);
  const Rows rows(coords.size(0), count);
  const IndexHeader* box = IndexStorage(index, 0).header;
  const IndexHeader* finest = IndexStorage(finest_index, 0).header;
  int64_t* words = keys.as<int64_t>({kinds.size, 2, rows.capacity});
  TS3D_REQUIRE(depth <= 32 && halvings >= 0 && halvings < 1024);
  int64_t packed_kinds = 0;
  for (int i = 0; i < kinds.size; ++i) packed_kinds |= (kinds[i] & 3) << 2 * i;
  const auto make_key = TS3D_LAMBDA(int64_t task) {
    const int64_t curve = task / rows.capacity, row = task - curve * rows.capacity;
    const bool hilbert = packed_kinds >> 2 * curve & 2, swap_xy = packed_kinds >> 2 * curve & 1;
    uint64_t low = INT64_MAX, high = INT64_MAX;
    if (row < rows.count()) {
      const Voxel voxel = voxels[row];
      const int wanted = int(depth >= 0 ? depth : bit_length(highest(*finest) + 1) - halvings);
      const uint64_t x = shifted(*box, 1, voxel.at[1]), y = shifted(*box, 2, voxel.at[2]);
      uint64_t at[3] = {swap_xy ? y : x, swap_xy ? x : y, uint64_t(shifted(*box, 3, voxel.at[3]))};
      uint64_t parity = 0;
      low = uint32_t(voxel.at[0]), high = 0;
      for (int level = larger(wanted, bit_length(highest(*box))) - 1; level >= 0; --level) {
        if (hilbert) enter_octant(at, level);
        high = high << 3 | low >> 60;
        for (int axis = 0; axis < 3; ++axis) {
          const uint64_t bit = at[axis] >> level & 1;
          parity ^= bit;  // the Hilbert bits are a Gray code
          low = low << 1 | (hilbert ? parity : bit);
        }
        low &= INT64_MAX;
      }
    }
    words[2 * curve * rows.capacity + row] = int64_t(low);
    words[(2 * curve + 1) * rows.capacity + row] = int64_t(high);
  };
  for_each(context, kinds.size * rows.capacity, make_key);
}
TS3D_EXPORT(voxel_curve_keys);

}  // namespace ts3d
