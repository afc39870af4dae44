// Builds a ConvTable in one launch: look up every row's neighbours, sort the rows by a
// signature of their neighbourhood (a stable radix sort, so the order repeats), write the table in
// that order, and list each tap's bundles. A block owns a fixed run of rows and of slots, and a
// segment of consecutive blocks sorts on its own, which keeps a tile's gathers within the L2 cache.
#include "conv/conv_table.cuh"
#include "conv/kernels.h"
#include "core/sort_pass.cuh"
#include "index/voxel_index.h"

namespace ts3d {
namespace {

constexpr int kThreads = SortPass::kThreads, kWarps = SortPass::kWarps;
constexpr int kSignatureBits = 2 * SortPass::kDigitBits;
constexpr int kMaxBlocks = 192;
constexpr int kSegmentRows = 96 * 1024;

struct Scratch {
  int4* found;             // [rows, taps / 4]: each row's neighbours, packed to the front
  uint32_t* row_masks;     // [mask_words, rows]
  int2* items[2];          // [rows]: (sort key, row)
  int32_t* histograms;     // [blocks, digits]
  int32_t* bundle_counts;  // [taps, blocks]

  Scratch(Workspace& space, int64_t rows, int taps)
      : found(space.take<int4>(rows * ceil_div(taps, 4))),
        row_masks(space.take<uint32_t>(rows * ceil_div(taps, 32))),
        items{space.take<int2>(rows), space.take<int2>(rows)},
        histograms(space.take<int32_t>(kMaxBlocks * SortPass::kDigits)),
        bundle_counts(space.take<int32_t>(taps * kMaxBlocks)) {}
};

struct Parameters {
  const Voxel* queries;
  Rows rows;
  Window window;
  IndexStorage index;
  ConvTable table;
  Scratch scratch;
  int segment_blocks;
};

// The signature bits that a neighbour in direction (x, y, z), each -1, 0 or 1, sets. From the top:
// anything below or above; the four corner columns; the four side columns; the edges of the two
// outer planes. On scans this skips more taps than a sort by all 26 neighbour bits.
__device__ uint32_t direction_signature(int x, int y, int z) {
  uint32_t bits = z ? 1u << (17 - (z > 0)) : 0;
  if (x && y) bits |= 1u << (15 - 2 * (x > 0) - (y > 0));
  if (x && !y) bits |= 1u << (11 - (x > 0));
  if (y && !x) bits |= 1u << (9 - (y > 0));
  if (z && x) bits |= 1u << (7 - 4 * (z > 0) - (x > 0));
  if (z && y) bits |= 1u << (5 - 4 * (z > 0) - (y > 0));
  return bits;
}

__device__ uint32_t tap_signature(const Window& window, int tap) {
  if (window.taps() <= kSignatureBits) return 1u << tap;
  const auto side = [&](int axis, int position) {
    const int doubled = 2 * position - (window.kernel[axis] - 1);
    return (doubled > 0) - (doubled < 0);
  };
  const int column = tap / window.kernel[2];
  return direction_signature(side(0, column / window.kernel[1]), side(1, column % window.kernel[1]),
                             side(2, tap % window.kernel[2]));
}

// Gray order makes consecutive keys differ in one bit; inverting puts the costly rows first.
__device__ int sort_key(uint32_t signature, int bits) {
  uint32_t key = ~signature & ((1u << bits) - 1);
  for (int shift = 1; shift < 32; shift <<= 1) key ^= key >> shift;
  return int(key);
}

template <bool kManyTaps>
__device__ void find_neighbors(const Parameters& p, int begin, int end, int key_bits) {
  __shared__ uint32_t signatures[128];
  if (threadIdx.x < 128)
    signatures[threadIdx.x] = tap_signature(p.window, threadIdx.x % p.table.taps);
  __syncthreads();
  IndexReader reader(*p.index.header, p.index);
  for (int row = begin + threadIdx.x; row < end; row += kThreads) {
    const Voxel voxel = p.queries[row];
    // Scattered stores cost more than the look-ups, so four neighbours go in one.
    int4 *found = p.scratch.found + int64_t(row) * ((p.table.taps + 3) / 4), queue = {};
    int queued = 0;
    const auto push = [&](int32_t neighbor) {
      queue = {queue.y, queue.z, queue.w, neighbor};
      if (++queued == 4) *found++ = queue, queued = 0;
    };
    uint32_t signature = 0, mask = 0;
    int word = 0;
    const auto store_masks_before = [&](int limit) {
      for (; word < limit; ++word, mask = 0)
        p.scratch.row_masks[word * p.rows.capacity + row] = mask;
    };
    reader.for_each_neighbor(voxel, p.window, [&](unsigned tap, int32_t neighbor) {
      push(neighbor);
      if (kManyTaps) store_masks_before(tap / 32);
      mask |= 1u << tap % 32;
      signature |= !kManyTaps || tap < 128 ? signatures[tap] : tap_signature(p.window, tap);
    });
    while (queued) push(-1);
    store_masks_before(p.table.mask_words);
    p.scratch.items[0][row] = {sort_key(signature, key_bits), row};
  }
  __syncthreads();
}

// The slots that a block writes and lists.
struct SlotShare {
  int64_t begin, end;

  __device__ SlotShare(const ConvTable& table, int block) {
    const int64_t warps = (uint32_t(table.slots / 32) + gridDim.x - 1) / gridDim.x;
    begin = smaller(block * warps * 32, table.slots);
    end = smaller(begin + warps * 32, table.slots);
  }
};

__device__ void write_slots(const Parameters& p, int block, const int2* sorted, int count) {
  constexpr int kBatch = 9;  // loads in flight
  const ConvTable& table = p.table;
  const SlotShare share(table, block);
  const auto row_in = [&](int64_t slot) { return slot < count ? sorted[slot].y : -1; };
  int64_t slot = share.begin + threadIdx.x;
  for (int32_t row = row_in(slot), next; slot < share.end; slot += kThreads, row = next) {
    next = row_in(slot + kThreads);
    table.rows[slot] = row;
    const int32_t* found = &p.scratch.found[int64_t(row) * ((table.taps + 3) / 4)].x;
    int32_t* column = table.neighbors + slot;
    if (row >= 0) asm volatile("prefetch.global.L1 [%0];" ::"l"(found));
    for (int word = 0, position = 0; word < table.mask_words; ++word) {
      uint32_t mask = row >= 0 ? p.scratch.row_masks[word * p.rows.capacity + row] : 0;
      uint32_t pending = mask;
      for (int left = smaller(table.taps - 32 * word, 32); left > 0; left -= kBatch) {
        int32_t neighbors[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i, position += pending & 1, pending >>= 1)
          neighbors[i] = pending & 1 ? found[position] : -1;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (i < left) *column = neighbors[i], column += table.slots;
        }
      }
      for (int offset = kBundle / 2; offset; offset >>= 1) {
        mask |= __shfl_xor_sync(kFullWarp, mask, offset);
      }
      if (slot % kBundle == 0) table.masks[word * table.bundles + slot / kBundle] = mask;
    }
  }
}

// Calls `visit(bundle, users)` with the lanes whose bundle, of 32 of the block's, uses the tap.
template <typename Visit>
__device__ void for_each_ballot(const ConvTable& table, int block, int tap, Visit&& visit) {
  const SlotShare share(table, block);
  const uint32_t* masks = table.masks + tap / 32 * table.bundles;
  const int end = int(share.end / kBundle);
#pragma unroll 4
  for (int first = int(share.begin / kBundle); first < end; first += 32) {
    const int bundle = first + lane_id();
    visit(bundle, __ballot_sync(kFullWarp, bundle < end && masks[bundle] >> tap % 32 & 1));
  }
}

__device__ void count_bundles(const Parameters& p, int block) {
  for (int tap = threadIdx.x / 32; tap < p.table.taps; tap += kWarps) {
    int32_t count = 0;
    for_each_ballot(p.table, block, tap, [&](int, uint32_t users) { count += __popc(users); });
    if (lane_id() == 0) p.scratch.bundle_counts[tap * gridDim.x + block] = count;
  }
}

// Half a warp adds up each tap's counts, and a whole one lists the block's part of it.
__device__ void list_bundles(const Parameters& p, int block) {
  __shared__ int32_t totals[32], earlier[32];
  const ConvTable& table = p.table;
  int32_t start = 0;
  for (int first = 0; first < table.taps; first += 32) {
    const int own_tap = first + threadIdx.x / 16;
    int32_t total = 0, before = 0;
#pragma unroll
    for (int i = 0; i < kMaxBlocks; i += 16) {
      const int other = i + threadIdx.x % 16;
      const bool present = other < gridDim.x && own_tap < table.taps;
      const int32_t count = present ? p.scratch.bundle_counts[own_tap * gridDim.x + other] : 0;
      total += count, before += other < block ? count : 0;
    }
    for (int offset = 8; offset; offset >>= 1) {
      total += __shfl_xor_sync(kFullWarp, total, offset);
      before += __shfl_xor_sync(kFullWarp, before, offset);
    }
    if (first) __syncthreads();
    if (threadIdx.x % 16 == 0) totals[threadIdx.x / 16] = total, earlier[threadIdx.x / 16] = before;
    __syncthreads();
    const int32_t end = start + warp_inclusive_scan(totals[lane_id()]);
    for (int i = threadIdx.x / 32; i < 32 && first + i < table.taps; i += kWarps) {
      const int32_t tap_start = __shfl_sync(kFullWarp, end, i) - totals[i];
      if (block == 0 && lane_id() == 0) table.tap_starts[first + i] = tap_start;
      int32_t* list = table.tap_bundles + tap_start + earlier[i];
      for_each_ballot(table, block, first + i, [&](int bundle, uint32_t users) {
        if (users >> lane_id() & 1) list[__popc(users & ((1u << lane_id()) - 1))] = bundle;
        list += __popc(users);
      });
    }
    start = __shfl_sync(kFullWarp, end, 31);
  }
  if (block == 0 && threadIdx.x == 0) table.tap_starts[table.taps] = start;
}

// A block leaves half of a multiprocessor's registers to what a graph runs beside it.
__global__ void __launch_bounds__(kThreads, 2) conv_table_kernel(const Parameters p, int slot) {
  const Grid grid(slot);
  if (grid.is_late()) return;
  const int count = int(p.rows.count());
  const int share = int(round_up((count + gridDim.x - 1) / gridDim.x, kWarps));
  const int key_bits = smaller(p.table.taps, int(kSignatureBits));

  const Scratch& scratch = p.scratch;
  SortPass pass{
      scratch.histograms, p.segment_blocks, scratch.items[0], scratch.items[1], 0, share, count};
  for (; pass.shift < key_bits; pass.shift += SortPass::kDigitBits) {
    pass.run(grid, [&](int block) {
      if (pass.shift) return;
      const int begin = int(smaller<int64_t>(int64_t(block) * share, count));
      const int end = int(smaller<int64_t>(int64_t(begin) + share, count));
      p.table.taps > 32 ? find_neighbors<true>(p, begin, end, key_bits)
                        : find_neighbors<false>(p, begin, end, key_bits);
    });
  }

  grid.step([&](int block) {
    write_slots(p, block, pass.from, count);
    __syncthreads();
    count_bundles(p, block);
  });
  grid.finish([&](int block) { list_bundles(p, block); });
}

__global__ void identity_table_kernel(ConvTable table, Rows rows) {
  const int64_t slot = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, count = rows.count();
  if (slot == 0) {
    table.tap_starts[0] = 0;
    table.tap_starts[1] = int32_t(ceil_div(count, kBundle));
  }
  if (slot >= table.slots) return;
  table.neighbors[slot] = table.rows[slot] = slot < count ? int32_t(slot) : -1;
  if (slot % kBundle == 0) {
    table.masks[slot / kBundle] = slot < count;
    table.tap_bundles[slot / kBundle] = int32_t(slot / kBundle);
  }
}

}  // namespace

int64_t conv_table_bytes(const Context&, int64_t rows, int64_t taps) {
  TS3D_REQUIRE(rows >= 0 && rows <= INT32_MAX && taps > 0 && taps <= Window::kMaxTaps);
  Workspace table;
  ConvTable(table, rows, int(taps));
  return table.used();
}
TS3D_EXPORT(conv_table_bytes);

void conv_table(const Context& context, Array queries, Array count, Ints window_values,
                bool toward_fine, Array index, int64_t permuted_rows, Array table) {
  const Window window(window_values, toward_fine);
  const int64_t rows = queries.size(0);
  // A second block a multiprocessor costs the sort what it saves the look-ups. In a graph, which
  // gives a `count`, two tables, an index and a layer share the GPU.
  const int share = count ? int(ceil_div(context.multiprocessors, 2)) : context.multiprocessors;
  const int most = smaller(int(kMaxBlocks), share);
  const int blocks = int(smaller<int64_t>(most, larger<int64_t>(2 * rows / kThreads + 1, 32)));
  const int64_t segments =
      larger(ceil_div(blocks, SortPass::kSegmentBlocks), ceil_div(rows, kSegmentRows));
  const auto lay_out = [&](Workspace& space) { return Scratch(space, rows, window.taps()); };
  const Parameters parameters{voxels_of(queries),
                              Rows(rows, count),
                              window,
                              IndexStorage(index, permuted_rows),
                              ConvTable::view(table, rows, window.taps()),
                              in_scratch(context, lay_out, Keep::No),
                              int(ceil_div(blocks, segments))};
  launch_in_steps(context, conv_table_kernel, blocks, kThreads, 0, parameters);
}
TS3D_EXPORT(conv_table);

void identity_table(const Context& context, int64_t rows, Array count, Array table) {
  launch(context, identity_table_kernel, dim3(rows / 256 + 1), 256, 0,
         ConvTable::view(table, rows, 1), Rows(rows, count));
}
TS3D_EXPORT(identity_table);

}  // namespace ts3d
