// A stable radix sort of curve keys in one launch, where torch's takes about twenty.
//
// It sorts only by the bits in which the keys differ, which a CUDA graph cannot know on the host.
// A row moves with three digits of its key at a time. The time goes to the grid's barriers, so
// several curves are sorted side by side, one in each row of the grid.
#include "core/binding.h"
#include "core/sort_pass.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = SortPass::kThreads, kBits = SortPass::kDigitBits;
constexpr int kWordBits = 63, kCarriedBits = 3 * kBits;

struct Parameters {
  const uint64_t* keys;  // [2, capacity]
  int capacity;
  const int32_t* count;
  int64_t* order;
  int2* items[2];          // [capacity] each
  int32_t* histograms;     // [blocks, digits]
  uint32_t* block_varied;  // [blocks, 4]
};

struct Curves {
  Parameters at[kMostGridRows];
};

// The bits in which any key differs from the first, as four words from the lowest on.
__device__ void find_varied_bits(const Parameters& p, const Grid& grid, int rows,
                                 uint32_t (&varied)[4]) {
  if (threadIdx.x < 4) varied[threadIdx.x] = 0;
  __syncthreads();
  grid.step([&](int block) {
    uint64_t own[2] = {};
    for (int row = block * kThreads + threadIdx.x; row < rows; row += gridDim.x * kThreads) {
      own[0] |= p.keys[row] ^ p.keys[0];
      own[1] |= p.keys[int64_t(p.capacity) + row] ^ p.keys[p.capacity];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bits = warp_or(uint32_t(own[i / 2] >> i % 2 * 32));
      if (lane_id() == 0) atomicOr(&varied[i], bits);
    }
    __syncthreads();
    if (threadIdx.x < 4) p.block_varied[4 * block + threadIdx.x] = varied[threadIdx.x];
  });
  if (threadIdx.x < 4 * gridDim.x) atomicOr(&varied[threadIdx.x % 4], p.block_varied[threadIdx.x]);
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads, 2)
    sort_rows(const __grid_constant__ Curves curves, int slot) {
  const Parameters& p = curves.at[blockIdx.y];
  const Grid grid(slot);
  if (grid.is_late()) return;
  __shared__ uint32_t varied[4];
  const int rows = p.count ? smaller(*p.count, p.capacity) : p.capacity;
  find_varied_bits(p, grid, rows, varied);

  const int share = int(round_up(ceil_div(rows, gridDim.x), SortPass::kWarps));
  SortPass pass{p.histograms, int(gridDim.x), p.items[0], p.items[1], 0, share, rows};
  bool has_moved = false;
  for (int word = 0; word < 2; ++word) {
    const uint64_t* keys = p.keys + int64_t(word) * p.capacity;
    const uint64_t to_sort = uint64_t(varied[2 * word + 1]) << 32 | varied[2 * word];
    for (int bit = 0, lowest_carried = -kCarriedBits; bit < kWordBits; bit += kBits) {
      if ((to_sort >> bit) % SortPass::kDigits == 0) continue;
      const bool loads_keys = bit >= lowest_carried + kCarriedBits;
      if (loads_keys) lowest_carried = bit;
      pass.shift = bit - lowest_carried;
      pass.run(grid, [&](int block) {
        const int end = loads_keys ? smaller((block + 1) * share, rows) : 0;
        for (int i = block * share + threadIdx.x; i < end; i += kThreads) {
          const int row = has_moved ? pass.from[i].y : i;
          pass.from[i] = {int((keys[row] >> bit) % (1 << kCarriedBits)), row};
        }
        __syncthreads();
      });
      has_moved = true;
    }
  }
  grid.finish([&](int block) {
    for (int i = block * kThreads + threadIdx.x; i < p.capacity; i += gridDim.x * kThreads)
      p.order[i] = has_moved && i < rows ? pass.from[i].y : i;
  });
}

// `keys` is [curves, 2, rows]: the low words and the high ones, none negative. `order` is
// [curves, rows]. Padding rows stay last.
void sort_keys(const Context& context, Array keys, Array count, Array order) {
  const int64_t curves = order.size(0), rows = order.size(1);
  TS3D_REQUIRE(rows <= INT32_MAX - 2 * SortPass::kSegmentBlocks * kThreads &&
               curves <= kMostGridRows);
  if (order.numel() == 0) return;
  const int most = resident_blocks(context, reinterpret_cast<const void*>(sort_rows), kThreads, 0);
  const int64_t share =
      smaller<int64_t>(larger<int64_t>(most / curves, 1), SortPass::kSegmentBlocks);
  const int blocks = int(smaller(share, rows / kThreads + 1));
  const Curves all = in_scratch(context, [&](Workspace& space) {
    Curves laid_out{};
    for (int i = 0; i < curves; ++i) {
      laid_out.at[i] = {keys.as<uint64_t>({curves, 2, rows}) + 2 * i * rows,
                        int(rows),
                        count.optional<int32_t>({1}),
                        order.as<int64_t>({curves, rows}) + i * rows,
                        {space.take<int2>(rows), space.take<int2>(rows)},
                        space.take<int32_t>(blocks * SortPass::kDigits),
                        space.take<uint32_t>(blocks * 4)};
    }
    return laid_out;
  });
  launch_in_steps(context, sort_rows, dim3(blocks, unsigned(curves)), kThreads, 0, all);
}
TS3D_EXPORT(sort_keys);

}  // namespace
}  // namespace ts3d
