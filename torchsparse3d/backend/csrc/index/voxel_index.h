// The voxel index: an exact map from coordinates to their rank in (batch, x, y, z) order.
//
// A voxel's key is its cell number in the set's bounding box. The index is a tree of bitmaps over
// those keys. The top level is dense; a node has 64 bits, and each set bit owns one node of the
// next level, found by counting the bits below it. At the last level that count is the rank.
// Building it therefore sorts and deduplicates with no sort and no hash table, and a look-up is
// `depth` loads (two or three for a LiDAR scan) that nearby voxels share.
#pragma once

#include "index/window.h"

namespace ts3d {

// Mirrored in backend/index.py.
enum IndexStatus : int32_t { kIndexOk, kNeedsMoreNodes, kNeedsMoreRows, kTooManyCells, kPastInt32 };

struct IndexHeader {
  int32_t status;
  int32_t count;        // distinct voxels; 0 after a failure
  int32_t depth;        // 0 when empty or failed, so that look-ups find nothing
  int32_t rank_is_row;  // the indexed rows were in order already
  int32_t low[4], high[4];
  int32_t rows_needed;  // with kNeedsMoreRows
  int32_t unused[3];
};

struct alignas(16) IndexNode {
  uint64_t bits;
  int32_t first;  // the first child's position, or at the last level the first voxel's rank
  int32_t unused;
};

constexpr int kHeaderWords = sizeof(IndexHeader) / 4;

// An int32 tensor that holds the header, the nodes, and optionally the row of each rank.
struct IndexStorage {
  IndexHeader* header;
  IndexNode* nodes;
  int64_t node_capacity;
  int32_t* row_of_rank;

  IndexStorage(const Array& words, int64_t permuted_rows) {
    int32_t* base = words.as<int32_t>();
    TS3D_REQUIRE(reinterpret_cast<uintptr_t>(base) % alignof(IndexNode) == 0);
    node_capacity = (words.numel() - kHeaderWords - permuted_rows) / 4;
    TS3D_REQUIRE(permuted_rows >= 0 && node_capacity >= 256 && node_capacity <= INT32_MAX);
    header = reinterpret_cast<IndexHeader*>(base);
    nodes = reinterpret_cast<IndexNode*>(base + kHeaderWords);
    row_of_rank = permuted_rows ? base + words.numel() - permuted_rows : nullptr;
  }

  // The most nodes that the dense top level may take.
  TS3D_HD int64_t top_capacity() const { return node_capacity / 4; }
};

// A reader of the index. It remembers its last leaf, which the next query along z usually shares.
class IndexReader {
 public:
  TS3D_HD IndexReader(const IndexHeader& header, const IndexStorage& storage)
      : nodes_(storage.nodes),
        row_of_rank_(header.rank_is_row ? nullptr : storage.row_of_rank),
        depth_(header.depth) {
    for (int i = 0; i < 4; ++i) {
      low_[i] = header.low[i];
      span_[i] = uint32_t(header.high[i]) - uint32_t(header.low[i]);
    }
  }

  TS3D_HD uint64_t key(int64_t batch, int64_t x, int64_t y, int64_t z) const {
    const int64_t at[4] = {batch, x, y, z};
    uint64_t key = 0;
    for (int i = 0; i < 4; ++i) key = key * span_[i] + key + uint32_t(at[i] - low_[i]);
    return key;
  }

  TS3D_HD int bit(uint64_t key, int level) const { return (key >> 6 * (depth_ - 1 - level)) & 63; }

  // The position of a present key's node at `level`; at level `depth`, its rank.
  TS3D_HD int32_t descend(uint64_t key, int level) const {
    int32_t position = int32_t(key >> 6 * depth_);
    for (int above = 0; above < level; ++above) position = child(nodes_[position], bit(key, above));
    return position;
  }

  // The row that holds a coordinate, or -1.
  TS3D_HD int32_t find(int64_t batch, int64_t x, int64_t y, int64_t z) {
    return enter_column(batch, x, y) ? find_in_column(z) : -1;
  }

  // Calls `found(tap, row)` for each indexed voxel that a window links `voxel` to.
  template <typename Found>
  TS3D_HD void for_each_neighbor(const Voxel& voxel, const Window& window, Found&& found) {
    if (window.site_step[2] == 1 && window.kernel[2] <= 32)
      return for_each_in_runs(voxel, window, found);
    window.for_each_site(
        voxel, [&](int64_t x, int64_t y) { return enter_column(voxel.at[0], x, y); },
        [&](int tap, int64_t z) {
          const int32_t row = find_in_column(z);
          if (row >= 0) found(tap, row);
        });
  }

 private:
  TS3D_HD bool holds(int axis, int64_t at) const {
    return uint64_t(at - low_[axis]) <= span_[axis];
  }

  TS3D_HD bool enter_column(int64_t batch, int64_t x, int64_t y) {
    column_key_ = key(batch, x, y, low_[3]);
    return (depth_ > 0) & holds(0, batch) & holds(1, x) & holds(2, y);
  }

  TS3D_HD int32_t find_in_column(int64_t z) {
    if (!holds(3, z)) return -1;
    const uint64_t cell = column_key_ + uint32_t(z - low_[3]);
    if (cell >> 6 != leaf_key_) {
      leaf_key_ = cell >> 6;
      leaf_ = leaf_of(cell);
    }
    return leaf_.bits >> (cell & 63) & 1 ? row_of(child(leaf_, cell & 63)) : -1;
  }

  // Where a column's taps are consecutive cells, one leaf or two hold them, at consecutive ranks.
  template <typename Found>
  TS3D_HD void for_each_in_runs(const Voxel& voxel, const Window& window, Found& found) const {
    const int64_t start = window.along(2, voxel.at[3]).site - low_[3];
    const int64_t first = larger<int64_t>(start, 0);
    const int64_t last = smaller<int64_t>(start + window.kernel[2] - 1, span_[3]);
    if (first > last || depth_ == 0 || !holds(0, voxel.at[0])) return;
    const int length = int(last - first) + 1;
    const uint32_t wanted = ~0u >> (32 - length);
    const uint64_t column_step = (uint64_t(span_[3]) + 1) * window.site_step[1];
    const int64_t first_y = window.along(1, voxel.at[2]).site;
    int64_t x = window.along(0, voxel.at[1]).site;
    for (int i = 0; i < window.kernel[0]; ++i, x += window.site_step[0]) {
      if (!holds(1, x)) continue;
      uint64_t cell = key(voxel.at[0], x, low_[2], low_[3] + first) +
                      uint64_t(first_y - low_[2]) * (uint64_t(span_[3]) + 1);
      int tap = i * window.kernel[1] * window.kernel[2] + int(first - start);
      int64_t y = first_y;
      for (int j = 0; j < window.kernel[1];
           ++j, y += window.site_step[1], cell += column_step, tap += window.kernel[2]) {
        if (!holds(2, y)) continue;
        const IndexNode leaf = leaf_of(cell);
        const int shift = cell & 63;
        uint32_t run = uint32_t(leaf.bits >> shift) & wanted;
        int32_t rank = child(leaf, shift);
        if (shift + length > 64) {
          const IndexNode next = leaf_of(cell + 64);
          if (!run) rank = next.first;
          run |= uint32_t(next.bits) << (64 - shift) & wanted;
        }
        for (; run; run &= run - 1) found(tap + lowest_bit(run), row_of(rank++));
      }
    }
  }

  // The last-level node of a cell in the bounding box; an empty one if it has none.
  TS3D_HD IndexNode leaf_of(uint64_t cell) const {
    int shift = 6 * depth_;
    IndexNode node = nodes_[cell >> shift];
    while ((shift -= 6) > 0) {
      const int position = cell >> shift & 63;
      if (!(node.bits >> position & 1)) return {};
      node = nodes_[child(node, position)];
    }
    return node;
  }

  TS3D_HD int32_t row_of(int32_t rank) const { return row_of_rank_ ? row_of_rank_[rank] : rank; }

  static TS3D_HD int32_t child(const IndexNode node, int bit) {
    return node.first + count_bits(node.bits & ((uint64_t(1) << bit) - 1));
  }

  const IndexNode* nodes_;
  const int32_t* row_of_rank_;
  int depth_;
  int32_t low_[4];
  uint32_t span_[4];
  uint64_t column_key_ = 0, leaf_key_ = ~uint64_t(0);
  IndexNode leaf_ = {};
};

}  // namespace ts3d
