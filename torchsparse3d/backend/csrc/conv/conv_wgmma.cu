// Convolution on wgmma. A persistent block takes tiles of slots by output channels from a counter.
// One warp walks a tile's taps, and copies their weights and row numbers into a ring of stages; a
// stage is one tap by up to four panels of input channels. Each consumer warpgroup owns 64 slots,
// and sits out the taps that they lack. It gathers its rows straight into registers, a stage ahead,
// so that an absent row costs no load. Tall tiles matter because the weight crosses L2 once a tile.
#include "conv/conv.cuh"
#include "core/wgmma.cuh"

namespace ts3d {
namespace {

constexpr int kConsumerRows = 64, kConsumerBundles = kConsumerRows / kBundle;

// The most consumers whose sums and rows fit in registers.
constexpr int tallest(int columns) { return columns == 32 ? 2 : columns == 64 ? 4 : 3; }

// Stages as thin as these need a second block to hide their latency.
constexpr int blocks_per_multiprocessor(int columns, int panels) {
  return columns <= 64 && panels == 2 ? 2 : 1;
}

struct Tiling {
  int columns, column_blocks;
  int panels, steps;  // a tap takes `steps` stages of `panels` panels
  bool is_tall;       // enough rows for the most consumers

  Tiling(const Context& context, const ConvShape& p) {
    columns = p.weight.outputs <= 32 ? 32 : tile_columns(p.weight.outputs);
    // Small layers need many tiles more than tall or wide ones.
    const int64_t low_tiles = p.slots / (2 * kConsumerRows) * ceil_div(p.weight.outputs, columns);
    is_tall = low_tiles >= 6 * context.multiprocessors;
    if (columns == 128 && low_tiles < context.multiprocessors) columns = 64;
    column_blocks = int(ceil_div(p.weight.outputs, columns));

    const int needed = int(ceil_div(p.weight.inputs * element_bytes(p.dtype), kPanelRowBytes));
    steps = int(ceil_div(needed, columns == 32 ? 2 : 4));
    panels = larger(2, int(ceil_div(needed, steps)));
  }
};

// [column block, tap, panel, column, 64 swizzled bytes]: a stage's weight is contiguous. A lane
// gathers words 4t to 4t + 3 of a row's panel, so piece i holds every fourth word, from word i.
template <typename T>
struct PanelLayout {
  static constexpr int kPerWord = 4 / sizeof(T);
  Tiling tiling;

  int64_t vectors(const Weight&) const {
    return int64_t(4) * tiling.column_blocks * tiling.steps * tiling.panels * tiling.columns;
  }

  __device__ void pack(const Weight& weight, int tap, int i, void* packed) const {
    const int panels = tiling.steps * tiling.panels;
    const int piece = i % 4, column = i / 4 % tiling.columns;
    const int panel = i / 4 / tiling.columns % panels, block = i / 4 / tiling.columns / panels;
    const int output = block * tiling.columns + tile_channel(column, 4);
    float values[4 * kPerWord];
    weight.run_at<kPerWord, 4 * kPerWord>(0, tap, (16 * panel + piece) * kPerWord, output, values);
    for (float& value : values) value = __uint_as_float(as_operand<T>(__float_as_uint(value)));
    const int64_t start = (int64_t(block * weight.taps + tap) * panels + panel) * tiling.columns;
    char* target = static_cast<char*>(packed) + start * kPanelRowBytes;
    store_narrowed(reinterpret_cast<T*>(target + panel_offset(column, piece)), values);
  }
};

struct Parameters {
  Features x;
  const uint8_t* packed;
  ConvTable table;
  Epilogue epilogue;
  int column_blocks, steps, stages, tiles;
  int* tile_counter;
  uint32_t zero = 0;  // for RowFragments
};

// A stage is the weight, the tile's input rows for its tap and, if it ends the tile, its output
// rows.
template <int kColumnCount, int kPanelCount, int kConsumerCount>
struct Shape {
  static constexpr int kColumns = kColumnCount, kPanels = kPanelCount, kConsumers = kConsumerCount;
  static constexpr int kBlocks = blocks_per_multiprocessor(kColumns, kPanels);
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
  static constexpr int kPanelBytes = kColumns * kPanelRowBytes,
                       kWeightBytes = kPanels * kPanelBytes;
  static constexpr int kListBytes = 4 * kConsumers * kConsumerRows;
  static constexpr int kInputRows = kWeightBytes, kOutputRows = kInputRows + kListBytes;
  static constexpr int kStageBytes = kOutputRows + kListBytes;
};

// A stage's note starts with a bit for each bundle that uses its tap, these flags and its step. The
// second word is its column block. A tile with no tap takes one stage, so that it gets the bias.
constexpr int kEndsTile = 1 << 16;  // shifted by the consumer, since the last tile may lack some
constexpr int kNoMoreTiles = 1 << 20;
constexpr int kStepShift = 21;

template <typename S>
__device__ __forceinline__ void produce(const Parameters& p, const Pipeline& pipeline) {
  const int lane = threadIdx.x & 31;
  RingPosition ring{0, 1};
  const auto open = [&](int flags, int block, int bytes) {
    pipeline.empty(ring.stage).wait(ring.parity);
    if (lane) return;
    pipeline.write_note(ring.stage, flags, block);
    pipeline.full(ring.stage).arrive_expecting(bytes);
  };
  const auto copy = [&](int offset, const void* source, int bytes) {
    const uint32_t target = pipeline.memory(ring.stage, S::kStageBytes) + offset;
    if (lane == 0) copy_bulk(target, source, bytes, pipeline.full(ring.stage));
  };
  wait_for_previous_kernel();
  for (int tile = blockIdx.x; tile < p.tiles;) {
    const int row_block = unsigned(tile) / unsigned(p.column_blocks);
    const int block = tile - row_block * p.column_blocks;
    const int first = row_block * S::kConsumers * kConsumerBundles;
    const int bundles = smaller(S::kConsumers * kConsumerBundles, int(p.table.bundles) - first);
    const int ends = (kEndsTile << bundles / kConsumerBundles) - kEndsTile;
    const int list_bytes = 4 * kBundle * bundles;
    const int64_t slot = int64_t(first) * kBundle;
    TapCursor cursor(p.table, first, bundles);
    int tap = cursor.next(p.table);
    if (tap < 0) {
      open(ends, block, list_bytes);
      copy(S::kOutputRows, p.table.rows + slot, list_bytes);
      ring.advance(p.stages);
    }
    for (int next; tap >= 0; tap = next) {
      const int users = cursor.bundles_using(tap);
      next = cursor.next(p.table);
      for (int step = 0; step < p.steps; ++step, ring.advance(p.stages)) {
        const bool is_last = next < 0 && step + 1 == p.steps;
        const int64_t piece = (block * p.table.taps + tap) * p.steps + step;
        open(users | (is_last ? ends : 0) | step << kStepShift, block,
             S::kWeightBytes + (is_last ? 2 : 1) * list_bytes);
        copy(S::kInputRows, p.table.neighbors + tap * p.table.slots + slot, list_bytes);
        copy(0, p.packed + piece * S::kWeightBytes, S::kWeightBytes);
        if (is_last) copy(S::kOutputRows, p.table.rows + slot, list_bytes);
      }
    }
    tile = gridDim.x + __shfl_sync(kFullWarp, lane ? 0 : atomicAdd(p.tile_counter, 1), 0);
  }
  open(kNoMoreTiles, 0, 0);
}

// Rows g and g + 8 of a warp's 16 are its slots 2g and 2g + 1.
__device__ __forceinline__ int2 own_rows(uint32_t list) {
  int2 rows;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(rows.x), "=r"(rows.y)
               : "r"(list + (threadIdx.x - kWarpgroup) / 4 * 8)
               : "memory");
  return rows;
}

template <typename T, typename S>
__device__ __forceinline__ void consume(const Parameters& p, const Pipeline& pipeline,
                                        int consumer) {
  const auto takes_part = [&](int flags) { return flags >> kConsumerBundles * consumer & 15; };
  uint4 upper[S::kPanels], lower[S::kPanels];
  // Starts to gather the rows of a stage, and returns its flags.
  const auto fetch = [&](RingPosition at) {
    pipeline.full(at.stage).wait(at.parity);
    const int2 rows = own_rows(pipeline.memory(at.stage, S::kStageBytes) + S::kInputRows);
    const int flags = pipeline.read_note(at.stage, 0);
    const int first = (flags >> kStepShift) * S::kPanels * kPanelRowBytes + threadIdx.x % 4 * 16;
    p.x.gather<T>(takes_part(flags) ? rows.x : -1, first, upper);
    p.x.gather<T>(takes_part(flags) ? rows.y : -1, first, lower);
    return flags;
  };

  wait_for_previous_kernel();
  float sums[S::kColumns / 8][4] = {};
  RingPosition ring;
  for (int flags = fetch(ring), next_flags; !(flags & kNoMoreTiles); flags = next_flags) {
    RowFragments<T> a[S::kPanels];
#pragma unroll
    for (int i = 0; i < S::kPanels; ++i) a[i] = {upper[i], lower[i], p.zero};
    const int stage = ring.stage;
    const uint32_t memory = pipeline.memory(stage, S::kStageBytes);
    ring.advance(p.stages);
    next_flags = fetch(ring);
    if (takes_part(flags)) {
      const uint64_t b = panel_descriptor(memory, 16);
      begin_wgmma(sums);
#pragma unroll
      for (int k = 0; k < 2 * S::kPanels; ++k)
        wgmma<T>(sums, a[k / 2].words[k % 2], b + ((k / 2 * S::kPanelBytes + k % 2 * 32) >> 4));
      finish_wgmma(sums);
    }
    if (!(flags & kEndsTile << consumer)) {
      pipeline.empty(stage).arrive();
      continue;
    }
    const int2 rows = own_rows(memory + S::kOutputRows);
    const int first = pipeline.read_note(stage, 1) * S::kColumns;
    pipeline.empty(stage).arrive();
    p.epilogue.store_tiles<T>(rows.x, 0, 0, first, sums);
    p.epilogue.store_tiles<T>(rows.y, 1, 0, first, sums);
#pragma unroll
    for (int i = 0; i < S::kColumns / 2; ++i) sums[i / 4][i % 4] = 0;
    pin_registers(sums);
  }
}

template <typename T, typename S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocks)
    conv_wgmma_kernel(const __grid_constant__ Parameters p) {
  // The producer's warpgroup gives all but about 32 registers a thread to the consumers.
  constexpr int kPool = 65536 / S::kBlocks / S::kThreads / 8 * 8 * (1 + S::kConsumers);
  constexpr int kEach = (kPool - 32) / S::kConsumers / 8 * 8;
  const Pipeline pipeline(p.stages, S::kConsumers * kWarpgroup);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  if (warp >= 4) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kEach));
    consume<T, S>(p, pipeline, warp / 4 - 1);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kPool - kEach * S::kConsumers));
    if (warp == 0) produce<S>(p, pipeline);
  }
}

template <typename T, typename S>
void run_shape(const Context& context, const ConvProblem& p, const Tiling& tiling) {
  constexpr int kRingBytes = 160 * 1024;  // the rest is L1, through which the rows come
  const int stages = smaller(kMaxStages, kRingBytes / S::kBlocks / S::kStageBytes);
  const int64_t tiles =
      ceil_div(p.table.slots, S::kConsumers * kConsumerRows) * tiling.column_blocks;
  TS3D_REQUIRE(tiles < INT32_MAX / 2 && tiling.steps <= INT32_MAX >> kStepShift);
  launch_after_packing(
      context, p, conv_wgmma_kernel<T, S>,
      dim3(smaller<int64_t>(tiles, S::kBlocks * context.multiprocessors)), S::kThreads,
      stages * S::kStageBytes + Pipeline::kOverhead,
      Parameters{p.x, static_cast<const uint8_t*>(p.packed), p.table, p.epilogue,
                 tiling.column_blocks, tiling.steps, stages, int(tiles), p.tile_counter});
}

template <typename T, int kColumns, int kPanels>
void run_height(const Context& context, const ConvProblem& p, const Tiling& tiling) {
  constexpr int kTall = blocks_per_multiprocessor(kColumns, kPanels) == 2 ? 2 : tallest(kColumns);
  constexpr int kLow = kColumns == 96 ? kTall : 2;
  tiling.is_tall ? run_shape<T, Shape<kColumns, kPanels, kTall>>(context, p, tiling)
                 : run_shape<T, Shape<kColumns, kPanels, kLow>>(context, p, tiling);
}

template <typename T, int kColumns>
void run_panels(const Context& context, const ConvProblem& p, const Tiling& tiling) {
  if (tiling.panels == 2) run_height<T, kColumns, 2>(context, p, tiling);
  if (tiling.panels == 3) run_height<T, kColumns, 3>(context, p, tiling);
  if (tiling.panels == 4) run_height<T, kColumns, 4>(context, p, tiling);
}

int64_t packed_bytes(const Context& context, const ConvShape& p) {
  return 16 * PanelLayout<float>{Tiling(context, p)}.vectors(p.weight) * p.weight.taps;
}

void run(const Context& context, const ConvProblem& p) {
  const Tiling tiling(context, p);
  dispatch_tensor_core(p.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    pack_weight<float>(context, p, PanelLayout<T>{tiling});
    if (tiling.columns == 32) run_height<T, 32, 2>(context, p, tiling);
    if (tiling.columns == 64) run_panels<T, 64>(context, p, tiling);
    if (tiling.columns == 96) run_panels<T, 96>(context, p, tiling);
    if (tiling.columns == 128) run_panels<T, 128>(context, p, tiling);
  });
}

void pack_many(const Context& context, const std::vector<Packing>& all) {
  dispatch_tensor_core(all[0].dtype, [&](auto type) {
    using Layout = PanelLayout<typename decltype(type)::type>;
    pack_weights(context, all, [&](const Packing& p) { return Layout{Tiling(context, p)}; });
  });
}

}  // namespace

ConvKernel hopper_conv() { return {8, packed_bytes, run, pack_many}; }

}  // namespace ts3d
