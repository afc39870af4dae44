// Convolution on wgmma. A persistent block takes tiles of 128 or 256 slots by 64 to 128 output
// channels from a counter. A stage is one tap by two or three panels of input channels: the rows
// come by gathering copies, the weight by one bulk copy. Each consumer warpgroup owns 64 slots and
// sits out the taps that they lack. Tall tiles matter because the weight is read from L2 once a
// tile. Row 8j + q of a consumer's panel is its slot 8q + j, so that a lane's indices are adjacent.
#include "conv/conv.cuh"
#include "core/wgmma.cuh"

namespace ts3d {
namespace {

constexpr int kMaxConsumers = 4;
constexpr int kConsumerRows = 64;
constexpr int kRowPanelBytes = kConsumerRows * kPanelRowBytes;

struct Tiling {
  int columns, column_blocks;
  int panels, steps;  // a tap takes `steps` stages of `panels` panels
  int consumers, blocks_per_multiprocessor;

  Tiling(const Context& context, const ConvShape& p) {
    const int needed = int(ceil_div(p.weight.inputs, kPanelChannels));
    panels = round_up(needed, 3) < round_up(needed, 2) ? 3 : 2;
    steps = int(ceil_div(needed, panels));
    columns = tile_columns(p.weight.outputs);
    const auto fills = [&](int consumers, double share) {
      const int64_t tiles =
          p.slots / (consumers * kConsumerRows) * ceil_div(p.weight.outputs, columns);
      return tiles >= share * context.multiprocessors;
    };
    // Small layers need many tiles more than tall or wide ones, and thin stages a second block.
    // The bounds leave room for a captured graph, where a third of the slots may be empty.
    consumers = columns == 128 && fills(kMaxConsumers, 3) ? kMaxConsumers : 2;
    if (columns == 128 && !fills(2, 1)) columns = 64;
    blocks_per_multiprocessor = columns == 64 && panels == 2 && fills(2, 1.2) ? 2 : 1;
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
    weight.run_at(0, tap, panel * kPanelChannels + piece * 8, output, values);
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

// A stage's note is its tile (-1 when the work is done) and these flags. A tile with no tap still
// takes one stage, so that its rows get the bias.
constexpr int kEndsTile = 1 << 16;  // below it, bit b: bundle b of the tile uses this tap

__device__ __forceinline__ bool consumer_takes_part(int flags, int consumer) {
  return flags >> 4 * consumer & 15;
}

template <int kPanels>
class Producer {
 public:
  __device__ Producer(const Parameters& p, const Pipeline& pipeline, int stage)
      : p_(p), pipeline_(pipeline), stage_(stage), turn_(stage) {}

  __device__ __forceinline__ void run() {
    __shared__ int next_tiles[2];
    for (int tile = blockIdx.x, side = 0; tile < p_.tiles; side ^= 1) {
      fill_tile(tile);
      if (threadIdx.x == 0) {
        wait_for_previous_kernel();
        next_tiles[side] = gridDim.x + atomicAdd(p_.tile_counter, 1);
      }
      asm volatile("bar.sync 1, %0;" ::"r"(32 * p_.stages) : "memory");
      tile = next_tiles[side];
    }
    if (turn_ == 0) fill_note_only(-1);
  }

 private:
  // `turn_` counts the stages, from the start of the current run, until this warp's next one.
  __device__ __forceinline__ void fill_tile(int tile) {
    const int lane = threadIdx.x & 31, steps = p_.tiling.steps;
    const int row_block = unsigned(tile) / unsigned(p_.tiling.column_blocks);
    const int block = tile - row_block * p_.tiling.column_blocks;
    const int64_t slot = int64_t(row_block) * p_.tiling.consumers * kConsumerRows;
    const auto bundle_mask = [&](int word) {
      const uint32_t* masks = p_.table.masks + word * p_.table.bundles + slot / kBundle;
      return lane < 4 * p_.tiling.consumers ? __ldg(masks + lane) : 0;
    };
    int last_word = p_.table.mask_words - 1;
    while (last_word > 0 && !__any_sync(kFullWarp, bundle_mask(last_word))) --last_word;

    for (int word = 0; word <= last_word; ++word) {
      const uint32_t own = bundle_mask(word), taps = warp_or(own);
      const int rank = taps >> lane & 1 ? __popc(taps & ((1u << lane) - 1)) : -1;
      const int count = taps == 0 && last_word == 0 ? 1 : __popc(taps) * steps;
      for (; turn_ < count; turn_ += p_.stages) {
        if (taps == 0) {
          fill_note_only(tile);
          continue;
        }
        const int ordinal = unsigned(turn_) / unsigned(steps), step = turn_ - ordinal * steps;
        const int bit = __ffs(__ballot_sync(kFullWarp, rank == ordinal)) - 1, tap = 32 * word + bit;
        const int flags = __ballot_sync(kFullWarp, own >> bit & 1) |
                          (word == last_word && turn_ + 1 == count ? kEndsTile : 0);
        const int64_t piece = int64_t(block * p_.table.taps + tap) * steps + step;
        fill(tile, flags, p_.table.neighbors + tap * p_.table.slots + slot, step,
             p_.packed + piece * p_.tiling.weight_bytes());
      }
      turn_ -= count;
    }
  }

  __device__ __forceinline__ void fill(int tile, int flags, const int32_t* entries, int step,
                                       const uint8_t* weights) {
    const int lane = threadIdx.x & 31, weight_bytes = p_.tiling.weight_bytes();
    int4 neighbors[kMaxConsumers][2];
#pragma unroll
    for (int c = 0; c < kMaxConsumers; ++c) {
      if (!consumer_takes_part(flags, c)) continue;
      const int4* own = reinterpret_cast<const int4*>(entries + c * kConsumerRows + lane / 4 * 8);
      neighbors[c][0] = __ldg(own);
      neighbors[c][1] = __ldg(own + 1);
    }
    const int channel = step * kPanels * kPanelChannels + lane % 4 * 8;
    const char* x = static_cast<const char*>(p_.x.data) + 2 * channel;
    const int row_bytes = 2 * p_.x.stride;
    bool inside[kPanels];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      inside[panel] = channel + panel * kPanelChannels < p_.x.width;
    const uint32_t base = pipeline_.memory(stage_, p_.tiling.stage_bytes());
    const uint32_t target = base + weight_bytes + panel_offset(lane / 4, lane % 4);

    open(tile, flags);
    wait_for_previous_kernel();
    if (lane == 0) {
      pipeline_.copied(stage_).arrive_expecting(weight_bytes);
      copy_bulk(base, weights, weight_bytes, pipeline_.copied(stage_));
    }
#pragma unroll
    for (int c = 0; c < kMaxConsumers; ++c) {
      if (!consumer_takes_part(flags, c)) continue;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int4 four = neighbors[c][j / 4];
        const int32_t row = j % 4 == 0   ? four.x
                            : j % 4 == 1 ? four.y
                            : j % 4 == 2 ? four.z
                                         : four.w;
        const char* source = x + int64_t(row) * row_bytes;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          copy_piece(target + (c * kPanels + panel) * kRowPanelBytes + j * 8 * kPanelRowBytes,
                     source + panel * kPanelRowBytes, row >= 0 && inside[panel]);
        }
      }
    }
    pipeline_.copied(stage_).wait(copy_parity_);
    copy_parity_ ^= 1;
    pipeline_.publish(stage_);
  }

  __device__ __forceinline__ void fill_note_only(int tile) {
    open(tile, kEndsTile);
    pipeline_.publish(stage_);
  }

  __device__ __forceinline__ void open(int tile, int flags) {
    pipeline_.empty(stage_).wait(parity_);
    parity_ ^= 1;
    if ((threadIdx.x & 31) == 0) pipeline_.write_note(stage_, tile, flags);
  }

  const Parameters& p_;
  const Pipeline pipeline_;
  const int stage_;
  int turn_, parity_ = 1, copy_parity_ = 0;
};

template <typename T, int kTiles, int kPanels>
__device__ __forceinline__ void consume(const Parameters& p, const Pipeline& pipeline,
                                        int consumer) {
  constexpr int kWeightPanelBytes = 8 * kTiles * kPanelRowBytes;
  RingPosition ring;
  wait_for_previous_kernel();
  while (true) {
    pipeline.full(ring.stage).wait(ring.parity);
    const int tile = pipeline.read_note(ring.stage, 0);
    if (tile < 0) return;
    const int row_block = unsigned(tile) / unsigned(p.tiling.column_blocks);
    const int64_t slot = (int64_t(row_block) * p.tiling.consumers + consumer) * kConsumerRows +
                         threadIdx.x % 32 / 4 * 8 + threadIdx.x / 32 % 4 * 2;
    const int2 rows = __ldg(reinterpret_cast<const int2*>(p.table.rows + slot));

    float sums[kTiles][4] = {};
    for (int flags = 0; !(flags & kEndsTile); ring.advance(p.stages)) {
      const uint64_t b = panel_descriptor(pipeline.memory(ring.stage, p.tiling.stage_bytes()), 16);
      const uint64_t a = b + (kPanels * (kWeightPanelBytes + consumer * kRowPanelBytes) >> 4);
      pipeline.full(ring.stage).wait(ring.parity);
      flags = pipeline.read_note(ring.stage, 1);
      if (consumer_takes_part(flags, consumer)) {
        begin_wgmma(sums);
#pragma unroll
        for (int k = 0; k < 2 * kPanels; ++k) {
          wgmma<T, false>(sums, a + ((k / 2 * kRowPanelBytes + k % 2 * 32) >> 4),
                          b + ((k / 2 * kWeightPanelBytes + k % 2 * 32) >> 4));
        }
        finish_wgmma(sums);
      }
      pipeline.release(ring.stage);
    }
    const int first = (tile - row_block * p.tiling.column_blocks) * 8 * kTiles;
    p.epilogue.store_tiles<T>(rows.x, 0, 0, first, sums);
    p.epilogue.store_tiles<T>(rows.y, 1, 0, first, sums);
  }
}

template <typename T, int kTiles, int kPanels>
__global__ void __launch_bounds__(kMaxWarpgroups* kWarpgroup, 1)
    conv_wgmma_kernel(const __grid_constant__ Parameters p) {
  const Pipeline pipeline(p.stages, p.tiling.consumers);
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / 32, 0);
  const int consumer = warp / 4 - Pipeline::producer_warpgroups(p.stages);
  if (consumer >= 0) {
    consume<T, kTiles, kPanels>(p, pipeline, consumer);
  } else if (warp < p.stages) {
    Producer<kPanels>(p, pipeline, warp).run();
  }
}

int64_t packed_bytes(const Context& context, const ConvShape& p) {
  return 16 * PanelLayout<__half>{Tiling(context, p)}.vectors(p.weight) * p.weight.taps;
}

void run(const Context& context, const ConvProblem& p) {
  const Tiling tiling(context, p);
  const int blocks = tiling.blocks_per_multiprocessor;
  const int stages =
      smaller(kMaxStages / blocks,
              Pipeline::stages_that_fit(tiling.stage_bytes(), tiling.consumers, blocks));
  const int64_t tiles = p.table.slots / (tiling.consumers * kConsumerRows) * tiling.column_blocks;
  TS3D_REQUIRE(tiles < INT32_MAX / 2);
  const Parameters parameters{p.x,        static_cast<const uint8_t*>(p.packed),
                              p.table,    p.epilogue,
                              tiling,     stages,
                              int(tiles), p.tile_counter};
  const dim3 grid(smaller<int64_t>(tiles, blocks * context.multiprocessors));
  dispatch_wgmma(p.dtype, tiling.columns, [&](auto type, auto tile_count) {
    using T = typename decltype(type)::type;
    constexpr int kTiles = decltype(tile_count)::value;
    pack_weight<float>(context, p, PanelLayout<T>{tiling});
    const auto kernel =
        tiling.panels == 2 ? conv_wgmma_kernel<T, kTiles, 2> : conv_wgmma_kernel<T, kTiles, 3>;
    launch_after_packing(context, p, kernel, grid,
                         (Pipeline::producer_warpgroups(stages) + tiling.consumers) * kWarpgroup,
                         stages * tiling.stage_bytes() + Pipeline::kOverhead, parameters);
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
