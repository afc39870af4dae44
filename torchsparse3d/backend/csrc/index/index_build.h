// The parts of building a voxel index that the CPU and CUDA builders share.
#pragma once

#include "core/binding.h"
#include "index/voxel_index.h"

namespace ts3d {

// What the first pass learns of the sites. Every field is merged by taking the minimum.
struct Survey {
  static constexpr int kFields = 10;
  static constexpr int kInOrder = 8, kFitsInt32 = 9;
  int32_t fields[kFields];  // 0-3: lowest coordinates; 4-7: highest, with their bits inverted

  TS3D_HD void reset() {
    for (int32_t& field : fields) field = INT32_MAX;
  }
  TS3D_HD void merge(const Survey& other) {
    for (int i = 0; i < kFields; ++i) fields[i] = smaller(fields[i], other.fields[i]);
  }
};

// One build. With `out` it makes a new sorted set, of the sites that `window` reaches from
// `source`; without, it indexes `source` itself and records the row of each rank.
struct IndexBuild {
  const Voxel* source;
  Rows rows;
  Window window;
  int64_t clip[3];  // sites outside [0, clip) are dropped; 0 for no limit
  IndexStorage storage;
  Voxel* out;
  int64_t out_capacity;
  bool makes_set;

  IndexBuild(const Array& coords, const Array& count, const Ints& window, bool toward_fine,
             const Ints& shape, const Array& index, const Array& new_coords)
      : source(voxels_of(coords)),
        rows(coords.size(0), count),
        window(window, toward_fine),
        clip{shape[0], shape[1], shape[2]},
        storage(index, new_coords ? 0 : coords.size(0)),
        out(new_coords ? voxels_of(new_coords) : nullptr),
        out_capacity(new_coords ? new_coords.size(0) : coords.size(0)),
        makes_set(new_coords) {
    TS3D_REQUIRE(makes_set || this->window.taps() == 1);
  }

  // Calls `visit(batch, x, y, z)`. For a new set, a negative batch marks a row to leave out.
  template <typename Visit>
  TS3D_HD void for_each_site(int64_t row, Visit&& visit) const {
    const Voxel voxel = source[row];
    if (makes_set && voxel.at[0] < 0) return;
    const auto kept = [&](int axis, int64_t at) {
      return !clip[axis] || uint64_t(at) < uint64_t(clip[axis]);
    };
    int64_t x = 0, y = 0;
    window.for_each_site(
        voxel,
        [&](int64_t column_x, int64_t column_y) {
          x = column_x;
          y = column_y;
          return kept(0, x) && kept(1, y);
        },
        [&](int, int64_t z) {
          if (kept(2, z)) visit(int64_t(voxel.at[0]), x, y, z);
        });
  }

  TS3D_HD void survey(int64_t row, Survey& seen) const {
    for_each_site(row, [&](int64_t batch, int64_t x, int64_t y, int64_t z) {
      const int64_t at[4] = {batch, x, y, z};
      for (int i = 0; i < 4; ++i) {
        if (at[i] != int32_t(at[i])) seen.fields[Survey::kFitsInt32] = 0;
        seen.fields[i] = smaller(seen.fields[i], int32_t(at[i]));
        seen.fields[4 + i] = smaller(seen.fields[4 + i], ~int32_t(at[i]));
      }
    });
    if (!makes_set && row > 0) {
      const Voxel before = source[row - 1], here = source[row];
      bool ascends = false;
      for (int i = 3; i >= 0; --i) {
        if (before.at[i] != here.at[i]) ascends = before.at[i] < here.at[i];
      }
      if (!ascends) seen.fields[Survey::kInOrder] = 0;
    }
  }

  // The header for a survey, lacking only the count, and the size of the top level.
  TS3D_HD IndexHeader plan(const Survey& seen, int64_t& top_nodes) const {
    IndexHeader header = {};
    header.rank_is_row = seen.fields[Survey::kInOrder] != 0;
    for (int i = 0; i < 4; ++i) {
      header.low[i] = seen.fields[i];
      header.high[i] = ~seen.fields[4 + i];
    }
    top_nodes = 0;
    if (header.low[0] > header.high[0]) return header;
    if (!seen.fields[Survey::kFitsInt32]) return failed(header, kPastInt32);
    uint64_t cells = 1;
    for (int i = 0; i < 4; ++i) {
      const uint64_t extent = uint64_t(int64_t(header.high[i]) - header.low[i] + 1);
      // The estimate rules out wrapping, so that the exact product can be trusted.
      const bool wraps = float(cells) * float(extent) > 0x1p63f;
      cells *= extent;
      if (wraps || cells > uint64_t(1) << 62) return failed(header, kTooManyCells);
    }
    do {
      top_nodes = int64_t((cells - 1) >> 6 * ++header.depth) + 1;
    } while (top_nodes > storage.top_capacity());
    return header;
  }

  // Whether a level that ends at node `end` and has `children` set bits can be continued.
  TS3D_HD bool admit(IndexHeader& header, int level, int64_t end, int64_t children) const {
    if (level + 1 < header.depth) {
      if (end + children > storage.node_capacity) header = failed(header, kNeedsMoreNodes);
    } else if (children > out_capacity) {
      header = failed(header, kNeedsMoreRows);
      header.rows_needed = int32_t(smaller<int64_t>(children, INT32_MAX));
    } else {
      header.count = int32_t(children);
    }
    return header.status == kIndexOk;
  }

  TS3D_HD bool must_emit(const IndexHeader& header) const {
    return header.depth > 0 && (makes_set || !header.rank_is_row);
  }

  TS3D_HD void emit(int64_t row, const IndexReader& reader, int depth) const {
    for_each_site(row, [&](int64_t batch, int64_t x, int64_t y, int64_t z) {
      const int32_t rank = reader.descend(reader.key(batch, x, y, z), depth);
      if (makes_set) {
        out[rank] = Voxel{{int32_t(batch), int32_t(x), int32_t(y), int32_t(z)}};
      } else {
        storage.row_of_rank[rank] = int32_t(row);
      }
    });
  }

  static TS3D_HD IndexHeader failed(IndexHeader header, IndexStatus status) {
    header.status = status;
    header.count = header.depth = 0;
    return header;
  }
};

// Waits until the index is whole and any stream may read it, but not for the work behind it.
using AwaitedHeader = std::function<IndexHeader()>;

// Each module has its own definition.
AwaitedHeader start_index(const Context& context, const IndexBuild& build);

inline Ints header_fields(const IndexHeader& h) {
  return {h.status, h.count,   h.rows_needed, h.low[0],  h.low[1], h.low[2],
          h.low[3], h.high[0], h.high[1],     h.high[2], h.high[3]};
}

}  // namespace ts3d
