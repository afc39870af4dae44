// Convolution on mma.sync, with no shared memory and no barrier. A warp owns one or two bundles
// and up to 64 output channels. Each lane gathers 16 bytes of an input row straight into its A
// fragments, and the weight comes through L1. The next step's rows are in flight while this one
// multiplies.
#include "conv/fragments.cuh"

namespace ts3d {
namespace {

constexpr int kWarps = 4;

int tiles_of(const Weight& weight) {
  return weight.outputs <= 16 ? 2 : weight.outputs <= 32 || weight.outputs == 96 ? 4 : 8;
}

template <typename T, int kTiles, int kBundles>
__global__ void __launch_bounds__(32 * kWarps) conv_mma_kernel(const FragmentProblem p) {
  constexpr int kPerLane = FragmentLayout<T>::kPerLane, kChunk = FragmentLayout<T>::kChunk;
  constexpr int kRows = 2 * kBundles;
  const int lane = threadIdx.x & 31;
  const int64_t bundle = (int64_t(blockIdx.x / p.blocks) * kWarps + threadIdx.x / 32) * kBundles;
  const int64_t slot = bundle * kBundle + lane / 4;
  const int group = blockIdx.y, block = blockIdx.x % p.blocks;
  const int own_channel = lane % 4 * kPerLane;
  const T* x = static_cast<const T*>(p.x.data) + group * p.x.width + own_channel;
  const uint4* weights =
      p.packed + int64_t(group * p.blocks + block) * p.table.taps * p.chunks * kTiles * 32 + lane;

  const auto load_neighbors = [&](int tap, int32_t (&neighbors)[kRows]) {
    const int32_t* entries = p.table.neighbors + tap * p.table.slots + slot;
#pragma unroll
    for (int r = 0; r < kRows; ++r) neighbors[r] = tap >= 0 ? __ldg(entries + 8 * r) : -1;
  };
  const auto gather = [&](const int32_t (&neighbors)[kRows], int chunk, uint4(&rows)[kRows]) {
    const bool inside = chunk * kChunk + own_channel < p.x.width;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto* source =
          reinterpret_cast<const uint4*>(x + int64_t(neighbors[r]) * p.x.stride + chunk * kChunk);
      rows[r] = inside && neighbors[r] >= 0 ? __ldg(source) : uint4{};
    }
  };

  float sums[kBundles][kTiles][4] = {};
  int32_t neighbors[kRows], next_neighbors[kRows];
  uint4 incoming[kRows];
  TapCursor cursor(p.table, bundle, kBundles);
  int tap = cursor.next(p.table), next_tap = cursor.next(p.table), chunk = 0;
  load_neighbors(tap, neighbors);
  load_neighbors(next_tap, next_neighbors);
  gather(neighbors, 0, incoming);
  wait_for_previous_kernel();
  while (tap >= 0) {
    RowFragments<T> a[kBundles];
    uint4 b[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      b[tile] = weights[((tap * p.chunks + chunk) * kTiles + tile) * 32];
    }
#pragma unroll
    for (int m = 0; m < kBundles; ++m) a[m] = {incoming[2 * m], incoming[2 * m + 1], 0};
    if (++chunk == p.chunks) {
      chunk = 0;
      tap = next_tap;
      next_tap = cursor.next(p.table);
#pragma unroll
      for (int r = 0; r < kRows; ++r) neighbors[r] = next_neighbors[r];
      load_neighbors(next_tap, next_neighbors);
    }
    gather(neighbors, chunk, incoming);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int m = 0; m < kBundles; ++m) a[m].multiply(b[tile], sums[m][tile]);
    }
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) neighbors[r] = __ldg(p.table.rows + slot + 8 * r);
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    p.epilogue.store_tiles<T>(neighbors[r], r % 2, group, block * kTiles * 8, sums[r / 2]);
  }
}

template <typename T, int kTiles>
void launch_tiles(const Context& context, const ConvProblem& p, FragmentLayout<T> layout) {
  // Two bundles a warp halve the weight traffic, but only pay once every multiprocessor is full.
  const int64_t warps = p.table.bundles * layout.blocks * p.weight.groups;
  const bool paired = warps >= 18 * context.multiprocessors;
  const dim3 grid(p.table.bundles / (kWarps * (paired ? 2 : 1)) * layout.blocks, p.weight.groups);
  launch_after_packing(context, p,
                       paired ? conv_mma_kernel<T, kTiles, 2> : conv_mma_kernel<T, kTiles, 1>, grid,
                       32 * kWarps, 0, FragmentProblem(p, layout));
}

int64_t packed_bytes(const Context&, const ConvShape& p) {
  return fragment_bytes(p, tiles_of(p.weight));
}

void run(const Context& context, const ConvProblem& p) {
  dispatch_tensor_core(p.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const FragmentLayout<T> layout(p.weight, tiles_of(p.weight));
    pack_weight<float>(context, p, layout);
    if (layout.tiles == 2) launch_tiles<T, 2>(context, p, layout);
    if (layout.tiles == 4) launch_tiles<T, 4>(context, p, layout);
    if (layout.tiles == 8) launch_tiles<T, 8>(context, p, layout);
  });
}

void pack_many(const Context& context, const std::vector<Packing>& all) {
  dispatch_tensor_core(all[0].dtype, [&](auto type) {
    using Layout = FragmentLayout<typename decltype(type)::type>;
    pack_weights(context, all,
                 [](const Packing& p) { return Layout(p.weight, tiles_of(p.weight)); });
  });
}

}  // namespace

ConvKernel mma_conv() { return {8, packed_bytes, run, pack_many}; }

}  // namespace ts3d
