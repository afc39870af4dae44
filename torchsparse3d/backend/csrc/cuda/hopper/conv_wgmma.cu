// Convolution on wgmma. A persistent block takes tiles of 64 to 256 slots by 64 to 128 output
// channels from a counter. One producer warpgroup fills a ring of stages, each one tap by two or
// three panels of input channels: rows by gathering copies, the weight by one bulk copy. Each
// consumer warpgroup owns 64 slots and sits out the taps that they lack. Tall tiles matter because
// the weight is read from L2 once per tile.
#include "cuda/conv.cuh"
#include "cuda/hopper/wgmma.cuh"

namespace ts3d {
namespace {

constexpr int kMaxConsumers = 4;
constexpr int kConsumerRows = 64;
constexpr int kRowPanelBytes = kConsumerRows * kPanelRowBytes;

struct Tiling {
  int columns, column_blocks;
  int panels, steps;  // a tap takes `steps` stages of `panels` panels
  int consumers;

  Tiling(const Context& context, const ConvShape& p) {
    const int needed = int(ceil_div(p.weight.inputs, kPanelChannels));
    panels = round_up(needed, 3) < round_up(needed, 2) ? 3 : 2;
    steps = int(ceil_div(needed, panels));
    columns = wgmma_columns(p.weight.outputs);
    const auto tiles = [&] {
      return p.slots / (consumers * kConsumerRows) * ceil_div(p.weight.outputs, columns);
    };
    consumers = kMaxConsumers;
    while (consumers > 1 && tiles() < 3 * context.multiprocessors / 2) consumers /= 2;
    if (tuning(1)) consumers = tuning(1);
    if (tuning(2)) columns = tuning(2);
    column_blocks = int(ceil_div(p.weight.outputs, columns));
  }

  __host__ __device__ int weight_bytes() const { return panels * columns * kPanelRowBytes; }
  __host__ __device__ int stage_bytes() const {
    return weight_bytes() + consumers * panels * kRowPanelBytes;
  }
};

// [column block, tap, panel, column, 64 swizzled bytes]: a stage's weight is contiguous.
template <typename T>
struct PanelLayout {
  Tiling tiling;

  int64_t vectors(const Weight&) const {
    return int64_t(tiling.column_blocks) * tiling.steps * tiling.weight_bytes() / 16;
  }

  __device__ void pack(const Weight& weight, int tap, int i, void* packed) const {
    const int panels = tiling.steps * tiling.panels;
    const int piece = i % 4, column = i / 4 % tiling.columns;
    const int panel = i / 4 / tiling.columns % panels, block = i / 4 / tiling.columns / panels;
    const int output = block * tiling.columns + tile_channel(column, 4);
    float values[8];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      values[j] = weight.at<float>(0, tap, panel * kPanelChannels + piece * 8 + j, output);
    }
    const int64_t start = (int64_t(block * weight.taps + tap) * panels + panel) * tiling.columns;
    store_narrowed(
        static_cast<T*>(packed) + start * kPanelChannels + panel_offset(column, piece) / 2, values);
  }
};

struct Parameters {
  Features x;
  const uint8_t* packed;
  ConvTable table;
  Epilogue epilogue;
  Tiling tiling;
  int stages, tiles;
  int* tile_counter;
};

// What a stage holds. A tile with no tap still takes one stage, so that its rows get the bias.
struct StageNote {
  int tile;        // -1 when the work is done
  uint16_t users;  // bit b: bundle b of the tile uses this tap
  uint16_t ends_tile;
};

struct Shared {
  Pipeline pipeline;
  StageNote notes[kMaxStages];
  int next_tiles[2];
};

template <int kPanels>
__device__ __forceinline__ void produce(const Parameters& p, Shared& shared) {
  const int consumers = p.tiling.consumers, weight_bytes = p.tiling.weight_bytes();
  // A thread copies one piece of rows `own_row` and `own_row + 32` of each consumer.
  const int own_row = threadIdx.x / 4, piece = threadIdx.x % 4;
  const uint16_t* x = static_cast<const uint16_t*>(p.x.data);
  RingPosition ring;

  const auto open_stage = [&](StageNote note, const uint8_t* weights) {
    shared.pipeline.empty[ring.stage].wait(ring.parity ^ 1);
    const uint32_t base = stage_memory() + ring.stage * p.tiling.stage_bytes();
    if (threadIdx.x == 0) {
      Barrier& full = shared.pipeline.full[ring.stage];
      shared.notes[ring.stage] = note;
      full.arrive_expecting(weights ? weight_bytes : 0);
      if (weights) copy_bulk(base, weights, weight_bytes, full);
    }
    return base + weight_bytes + panel_offset(own_row, piece);
  };
  const auto close_stage = [&] {
    shared.pipeline.full[ring.stage].arrive_after_copies();
    ring.advance(p.stages);
  };

  for (int tile = blockIdx.x, turn = 0; tile < p.tiles; turn ^= 1) {
    int next_tile;
    if (threadIdx.x == 0) next_tile = gridDim.x + atomicAdd(p.tile_counter, 1);
    const int block = tile % p.tiling.column_blocks;
    const int64_t slot = int64_t(tile / p.tiling.column_blocks) * consumers * kConsumerRows;
    TapCursor cursor(p.table, slot / kBundle, consumers * kConsumerRows / kBundle);
    int32_t incoming[2 * kMaxConsumers];
    unsigned next_users = 0;
    const auto look_ahead = [&] {
      const int tap = cursor.next(p.table);
      if (tap < 0) return tap;
      next_users = cursor.users(tap);
      const int32_t* entries = p.table.neighbors + tap * p.table.slots + slot + own_row;
#pragma unroll
      for (int i = 0; i < 2 * kMaxConsumers; ++i) {
        if (next_users >> (i / 2 * 4) & 15) incoming[i] = __ldg(entries + 32 * i);
      }
      return tap;
    };

    int tap = look_ahead();
    if (tap < 0) {
      open_stage({tile, 0, 1}, nullptr);
      close_stage();
    }
    while (tap >= 0) {
      const unsigned users = next_users;
      int32_t neighbors[2 * kMaxConsumers];
#pragma unroll
      for (int i = 0; i < 2 * kMaxConsumers; ++i) neighbors[i] = incoming[i];
      const uint8_t* weights =
          p.packed + int64_t(block * p.table.taps + tap) * p.tiling.steps * weight_bytes;
      tap = look_ahead();
      for (int step = 0; step < p.tiling.steps; ++step, weights += weight_bytes) {
        const bool ends_tile = tap < 0 && step + 1 == p.tiling.steps;
        const uint32_t target = open_stage({tile, uint16_t(users), ends_tile}, weights);
        const int channel = step * kPanels * kPanelChannels + piece * 8;
#pragma unroll
        for (int i = 0; i < 2 * kMaxConsumers; ++i) {
          if (!(users >> (i / 2 * 4) & 15)) continue;
          const uint16_t* source = x + larger(neighbors[i], 0) * p.x.stride + channel;
#pragma unroll
          for (int panel = 0; panel < kPanels; ++panel) {
            copy_piece(
                target + (i / 2 * kPanels + panel) * kRowPanelBytes + i % 2 * kRowPanelBytes / 2,
                source + panel * kPanelChannels,
                neighbors[i] >= 0 && channel + panel * kPanelChannels < p.x.width);
          }
        }
        close_stage();
      }
    }
    if (threadIdx.x == 0) shared.next_tiles[turn] = next_tile;
    asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroup) : "memory");
    tile = shared.next_tiles[turn];
  }
  open_stage({-1, 0, 1}, nullptr);
  close_stage();
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <typename T, int kTiles, int kPanels>
__device__ __forceinline__ void consume(const Parameters& p, Shared& shared, int consumer) {
  constexpr int kWeightPanelBytes = 8 * kTiles * kPanelRowBytes;
  const int own_row = consumer * kConsumerRows + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  RingPosition ring;
  while (true) {
    shared.pipeline.full[ring.stage].wait(ring.parity);
    const int tile = shared.notes[ring.stage].tile;
    if (tile < 0) return;
    const int32_t* rows =
        p.table.rows + own_row +
        int64_t(tile / p.tiling.column_blocks) * p.tiling.consumers * kConsumerRows;
    const int32_t upper_row = __ldg(rows), lower_row = __ldg(rows + 8);

    float sums[kTiles][4] = {};
    for (bool ends_tile = false; !ends_tile; ring.advance(p.stages)) {
      shared.pipeline.full[ring.stage].wait(ring.parity);
      const StageNote note = shared.notes[ring.stage];
      // The shuffle tells the compiler that the branch is uniform.
      const int flags = __shfl_sync(kFullWarp, note.users << 1 | note.ends_tile, 0);
      ends_tile = flags & 1;
      if (flags >> (1 + 4 * consumer) & 15) {
        const uint32_t base = stage_memory() + ring.stage * p.tiling.stage_bytes();
        const uint64_t b = panel_descriptor(base, 16);
        const uint64_t a = b + (kPanels * (kWeightPanelBytes + consumer * kRowPanelBytes) >> 4);
        begin_wgmma(sums);
#pragma unroll
        for (int k = 0; k < 2 * kPanels; ++k) {
          wgmma<T, false>(sums, a + ((k / 2 * kRowPanelBytes + k % 2 * 32) >> 4),
                          b + ((k / 2 * kWeightPanelBytes + k % 2 * 32) >> 4));
        }
        finish_wgmma(sums);
      }
      shared.pipeline.release(ring.stage);
    }
    const int first = tile % p.tiling.column_blocks * 8 * kTiles;
    p.epilogue.store_tiles<T>(upper_row, 0, 0, first, sums);
    p.epilogue.store_tiles<T>(lower_row, 1, 0, first, sums);
  }
}

template <typename T, int kTiles, int kPanels>
__global__ void __launch_bounds__((1 + kMaxConsumers) * kWarpgroup, 1)
    conv_wgmma_kernel(const __grid_constant__ Parameters p) {
  __shared__ Shared shared;
  shared.pipeline.init(p.stages, kWarpgroup + 1);
  const int warpgroup = __shfl_sync(kFullWarp, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    produce<kPanels>(p, shared);
  } else {
    consume<T, kTiles, kPanels>(p, shared, warpgroup - 1);
  }
}

int64_t packed_bytes(const Context& context, const ConvShape& p) {
  return 16 * PanelLayout<__half>{Tiling(context, p)}.vectors(p.weight) * p.weight.taps;
}

void run(const Context& context, const ConvProblem& p) {
  const Tiling tiling(context, p);
  const int blocks_per_multiprocessor = tuning(3) ? tuning(3) : 1;
  const int room = kMaxSharedBytes / blocks_per_multiprocessor - 3 * 1024;
  const int stages = smaller(kMaxStages, room / tiling.stage_bytes());
  const int64_t tiles = p.table.slots / (tiling.consumers * kConsumerRows) * tiling.column_blocks;
  TS3D_REQUIRE(tiles < INT32_MAX / 2);
  const Parameters parameters{p.x,        static_cast<const uint8_t*>(p.packed),
                              p.table,    p.epilogue,
                              tiling,     stages,
                              int(tiles), p.tile_counter};
  const dim3 grid(smaller<int64_t>(tiles, blocks_per_multiprocessor * context.multiprocessors));
  dispatch_wgmma(p.dtype, tiling.columns, [&](auto type, auto tile_count) {
    using T = typename decltype(type)::type;
    constexpr int kTiles = decltype(tile_count)::value;
    pack_weight<float>(context, p, PanelLayout<T>{tiling});
    const auto kernel =
        tiling.panels == 2 ? conv_wgmma_kernel<T, kTiles, 2> : conv_wgmma_kernel<T, kTiles, 3>;
    launch(context, kernel, grid, (1 + tiling.consumers) * kWarpgroup,
           stages * tiling.stage_bytes() + 1024, parameters);
  });
}

}  // namespace

ConvKernel hopper_conv() { return {packed_bytes, run}; }

}  // namespace ts3d
