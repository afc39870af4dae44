// Builds a ConvTable in one launch: look up every row's neighbours, sort the rows by a
// signature of their neighbourhood (a stable radix sort, so the order repeats), write the table in
// that order, and list each tap's bundles. A block owns a fixed run of rows and of slots, and a
// segment of consecutive blocks sorts on its own, which keeps a tile's gathers within the L2 cache.
#include "conv/conv_table.cuh"
#include "conv/kernels.h"
#include "core/block.cuh"
#include "core/grid.cuh"
#include "index/voxel_index.h"

namespace ts3d {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / 32;
constexpr int kDigitBits = 9, kDigits = 1 << kDigitBits;
constexpr int kSignatureBits = 2 * kDigitBits;
constexpr int kMaxBlocks = 192;
constexpr int kSegmentBlocks = 66;  // each reads the histograms of all the others
constexpr int kSegmentRows = 96 * 1024;
static_assert(kDigits == kThreads);

struct Scratch {
  int32_t* found;       // [rows, taps]: each row's neighbours, packed to the front
  uint32_t* row_masks;  // [mask_words, rows]
  int2* items[2];       // [rows]: (sort key, row)
  int32_t* histograms;  // [blocks, digits]

  Scratch(Workspace& space, int64_t rows, int taps)
      : found(space.take<int32_t>(rows * taps)),
        row_masks(space.take<uint32_t>(rows * ceil_div(taps, 32))),
        items{space.take<int2>(rows), space.take<int2>(rows)},
        histograms(space.take<int32_t>(kMaxBlocks * kDigits)) {}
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
    int32_t* found = p.scratch.found + int64_t(row) * p.table.taps;
    uint32_t signature = 0, mask = 0;
    int word = 0;
    const auto store_masks_before = [&](int limit) {
      for (; word < limit; ++word, mask = 0)
        p.scratch.row_masks[word * p.rows.capacity + row] = mask;
    };
    reader.for_each_neighbor(voxel, p.window, [&](unsigned tap, int32_t neighbor) {
      *found++ = neighbor;
      if (kManyTaps) store_masks_before(tap / 32);
      mask |= 1u << tap % 32;
      signature |= !kManyTaps || tap < 128 ? signatures[tap] : tap_signature(p.window, tap);
    });
    store_masks_before(p.table.mask_words);
    p.scratch.items[0][row] = {sort_key(signature, key_bits), row};
  }
  __syncthreads();
}

__shared__ int32_t cursors[kWarps][kDigits];

// One stable counting-sort pass over a segment, in two steps. Each warp takes a contiguous part of
// the block's rows, and thread d keeps the books for digit d.
struct SortPass {
  const Parameters& p;
  int2 *from, *to;
  int shift, share, count;

  __device__ void publish_histogram(int block) const {
    p.scratch.histograms[block * kDigits + threadIdx.x] = count_digits(block);
  }

  // Returns how often the block has this thread's digit, and leaves each warp's start in `cursors`.
  __device__ int32_t count_digits(int block) const {
    const int warp = threadIdx.x / 32, digit = threadIdx.x;
    for (int w = 0; w < kWarps; ++w) cursors[w][digit] = 0;
    __syncthreads();
    for (int64_t i = begin_in(block) + lane_id(), end = end_in(block); i < end; i += 32) {
      atomicAdd(&cursors[warp][from[i].x >> shift & (kDigits - 1)], 1);
    }
    __syncthreads();
    int32_t in_block = 0;
    for (int w = 0; w < kWarps; ++w) {
      const int32_t own = cursors[w][digit];
      cursors[w][digit] = in_block;
      in_block += own;
    }
    return in_block;
  }

  __device__ int64_t begin_in(int block) const {
    return int64_t(block) * share + threadIdx.x / 32 * (share / kWarps);
  }
  __device__ int64_t end_in(int block) const {
    return smaller<int64_t>(begin_in(block) + share / kWarps, count);
  }

  __device__ void scatter(int own_block) const {
    const int warp = threadIdx.x / 32, digit = threadIdx.x;
    const int first_block = own_block / p.segment_blocks * p.segment_blocks;
    const int last_block = smaller<int>(first_block + p.segment_blocks, gridDim.x);
    int32_t in_segment = 0, in_earlier_blocks = 0, total;
#pragma unroll 16
    for (int block = first_block; block < last_block; ++block) {
      const int32_t amount = p.scratch.histograms[block * kDigits + digit];
      in_segment += amount;
      in_earlier_blocks += block < own_block ? amount : 0;
    }
    const int32_t start = block_exclusive_scan(in_segment, total) + in_earlier_blocks;
    for (int w = 0; w < kWarps; ++w) cursors[w][digit] += start;
    __syncthreads();

    int2* segment = to + int64_t(first_block) * share;
    for (int64_t base = begin_in(own_block), end = end_in(own_block); base < end; base += 32) {
      const bool present = base + lane_id() < end;
      const int2 item = present ? from[base + lane_id()] : int2{};
      const int own_digit = present ? item.x >> shift & (kDigits - 1) : -1;
      const unsigned peers = __match_any_sync(kFullWarp, own_digit);
      const int ahead = __popc(peers & ((1u << lane_id()) - 1));
      if (present) segment[cursors[warp][own_digit] + ahead] = item;
      __syncwarp();
      if (present && ahead == 0) cursors[warp][own_digit] += __popc(peers);
      __syncwarp();
    }
  }
};

__device__ void write_slots(const Parameters& p, int block, const int2* sorted, int count) {
  const ConvTable& table = p.table;
  const int64_t threads = gridDim.x * kThreads;
  for (int64_t slot = block * kThreads + threadIdx.x; slot < table.slots; slot += threads) {
    const int32_t row = slot < count ? sorted[slot].y : -1;
    table.rows[slot] = row;
    const int32_t* found = p.scratch.found + int64_t(row) * table.taps;
    for (int word = 0; word < table.mask_words; ++word) {
      uint32_t mask = row >= 0 ? p.scratch.row_masks[word * p.rows.capacity + row] : 0;
      int32_t neighbors[32];
#pragma unroll
      for (int bit = 0; bit < 32; ++bit) neighbors[bit] = mask >> bit & 1 ? *found++ : -1;
      int32_t* column = table.neighbors + word * 32 * table.slots + slot;
#pragma unroll
      for (int bit = 0; bit < 32; ++bit, column += table.slots) {
        if (word * 32 + bit < table.taps) *column = neighbors[bit];
      }
      for (int offset = kBundle / 2; offset; offset >>= 1) {
        mask |= __shfl_xor_sync(kFullWarp, mask, offset);
      }
      if (slot % kBundle == 0) table.masks[word * table.bundles + slot / kBundle] = mask;
    }
  }
}

// A block lists one part of one tap's bundles, after counting everything that comes before it.
__device__ void list_bundles(const ConvTable& table, int block) {
  const int parts = larger<int>(1, gridDim.x / table.taps), bundles = int(table.bundles);
  const int share = (bundles + parts - 1) / parts;
  for (int task = block; task < table.taps * parts; task += gridDim.x) {
    const int tap = task / parts, begin = task % parts * share;
    const uint32_t* masks = table.masks + tap / 32 * table.bundles;
    const uint32_t bit = 1u << tap % 32;
    int32_t earlier = 0;
    for (const uint32_t* m = table.masks + threadIdx.x; m < masks; m += kThreads)
      earlier += __popc(*m);
#pragma unroll 8
    for (int i = threadIdx.x; i < bundles; i += kThreads) {
      earlier += __popc(masks[i] & (i < begin ? bit | (bit - 1) : bit - 1));
    }
    int32_t position = block_sum(earlier);
    if (threadIdx.x == 0 && task % parts == 0) table.tap_starts[tap] = position;
    const int end = smaller(begin + share, bundles);
    for (int base = begin; base < end; base += kThreads) {
      const int i = base + threadIdx.x;
      const int32_t used = i < end && (masks[i] & bit);
      int32_t total;
      const int32_t offset = block_exclusive_scan(used, total);
      if (used) table.tap_bundles[position + offset] = i;
      position += total;
    }
    if (threadIdx.x == 0 && task + 1 == table.taps * parts) table.tap_starts[table.taps] = position;
  }
}

__global__ void __launch_bounds__(kThreads, 2) conv_table_kernel(const Parameters p, int slot) {
  const Grid grid(slot);
  if (grid.is_late()) return;
  const int count = int(p.rows.count());
  const int share = int(round_up((count + gridDim.x - 1) / gridDim.x, kWarps));
  const int key_bits = smaller(p.table.taps, int(kSignatureBits));

  SortPass pass{p, p.scratch.items[0], p.scratch.items[1], 0, share, count};
  for (; pass.shift < key_bits; pass.shift += kDigitBits) {
    grid.step([&](int block) {
      if (pass.shift == 0) {
        const int begin = int(smaller<int64_t>(int64_t(block) * share, count));
        const int end = int(smaller<int64_t>(int64_t(begin) + share, count));
        p.table.taps > 32 ? find_neighbors<true>(p, begin, end, key_bits)
                          : find_neighbors<false>(p, begin, end, key_bits);
      }
      pass.publish_histogram(block);
    });
    grid.step([&](int block) {
      if (!grid.is_whole()) pass.count_digits(block);
      pass.scatter(block);
    });
    int2* sorted = pass.to;
    pass.to = pass.from;
    pass.from = sorted;
  }

  grid.step([&](int block) { write_slots(p, block, pass.from, count); });
  grid.finish([&](int block) { list_bundles(p.table, block); });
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
  // A block a multiprocessor leaves room for an index or a second table beside this one.
  const int most = smaller(int(kMaxBlocks), context.multiprocessors);
  const int blocks = int(smaller<int64_t>(most, larger<int64_t>(2 * rows / kThreads + 1, 32)));
  const int64_t segments = larger(ceil_div(blocks, kSegmentBlocks), ceil_div(rows, kSegmentRows));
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
