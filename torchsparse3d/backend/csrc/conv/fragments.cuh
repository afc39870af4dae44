// The packed weight of the mma.sync convolutions, in the order of its B fragments.
//
// A lane holds 16 consecutive bytes of input channels, both of the weight and of a gathered row.
// That shuffles k in the same way on both sides, so neither needs a transposing load.
#pragma once

#include "conv/conv.cuh"

namespace ts3d {

// [group, column block, tap, chunk, tile, lane]; a chunk is 64 bytes of input channels.
template <typename T>
struct FragmentLayout {
  static constexpr int kPerLane = 16 / sizeof(T), kChunk = 4 * kPerLane;
  int tiles, blocks, chunks;

  FragmentLayout(const Weight& weight, int tiles)
      : tiles(tiles),
        blocks(int(ceil_div(weight.outputs, 8 * tiles))),
        chunks(int(ceil_div(weight.inputs, kChunk))) {}

  int64_t vectors(const Weight& weight) const {
    return int64_t(weight.groups) * blocks * chunks * tiles * 32;
  }

  __device__ void pack(const Weight& weight, int tap, int i, void* packed) const {
    const int per_block = chunks * tiles * 32, block = i / per_block, within = i % per_block;
    const int input = within / (tiles * 32) * kChunk + i % 4 * kPerLane;
    const int output = block % blocks * tiles * 8 + tile_channel(within / 4 % (tiles * 8), tiles);
    float values[kPerLane];
    weight.run_at(block / blocks, tap, input, output, values);
    for (float& value : values) value = __uint_as_float(as_operand<T>(__float_as_uint(value)));
    const int64_t position = int64_t(block * weight.taps + tap) * per_block + within;
    store_narrowed(static_cast<T*>(packed) + position * kPerLane, values);
  }
};

inline int64_t fragment_bytes(const ConvShape& p, int tiles) {
  const int64_t vectors = p.dtype == DType::Float32
                              ? FragmentLayout<float>(p.weight, tiles).vectors(p.weight)
                              : FragmentLayout<__half>(p.weight, tiles).vectors(p.weight);
  return 16 * vectors * p.weight.taps;
}

struct FragmentProblem {
  Features x;
  const uint4* packed;
  ConvTable table;
  Epilogue epilogue;
  int blocks, chunks;
  uint32_t zero = 0;  // for RowFragments

  template <typename Layout>
  FragmentProblem(const ConvProblem& p, Layout layout)
      : x(p.x),
        packed(static_cast<const uint4*>(p.packed)),
        table(p.table),
        epilogue(p.epilogue),
        blocks(layout.blocks),
        chunks(layout.chunks) {}
};

}  // namespace ts3d
