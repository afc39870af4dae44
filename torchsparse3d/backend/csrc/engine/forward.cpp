// The forward pass of a program: one or two kernels a block.
#include <deque>

#include "engine/geometry.h"
#include "engine/rowwise.h"
#include "norm/kernels.h"

namespace ts3d::engine {
namespace {

class Forward {
 public:
  Forward(const Context& context, Allocator& allocator, Program& program, Slots& slots)
      : scratch_(allocator),
        context_(context),
        allocator_(allocator),
        program_(program),
        slots_(slots),
        geometry_(context_, allocator, program, slots) {
    context_.lender = &scratch_;
  }

  std::vector<SetSize> run() {
    allocate_statistics();
    // The host has a backward pass to launch too, and should not wait behind long layers.
    if (!program_.segments.empty() && geometry_.is_large()) geometry_.finish_all();
    for (const Block& block : program_.blocks) {
      if (block.conv) convolve(block);
      if (block.norm_input != kNone) normalize(block);
      if (block.pool) pool(block);
      if (!block.conv && !block.norm && !block.pool)
        block.parts.empty() ? elementwise(block) : concatenate(block);
      if (program_.needs_grad[block.output]) note_shapes(block);
      for (int slot : block.release) slots_[slot].reset();
    }
    return geometry_.finish_all();
  }

 private:
  const Array& at(int slot) const { return view(slot == kNone ? nullptr : slots_[slot]); }

  void allocate_statistics() {
    std::vector<int> wanted;
    std::vector<int64_t> sizes;
    for (const Block& block : program_.blocks) {
      if (block.statistics == kNone || !block.conv || block.conv->dtype == DType::Float64) continue;
      wanted.push_back(block.statistics);
      sizes.push_back(4 * block.conv->out_channels);
    }
    if (wanted.size() < 2) return;
    const Slots vectors = allocator_.allocate_vectors(DType::Float32, sizes);
    for (size_t i = 0; i < wanted.size(); ++i) slots_[wanted[i]] = vectors[i];
  }

  void note_shapes(const Block& block) {
    program_.shapes.resize(slots_.size());
    block.for_each_read([&](int slot) { (program_.shapes[slot] = at(slot)).data = nullptr; });
  }

  void convolve(const Block& block) {
    const Convolution& layer = *block.conv;
    const KernelMap& map = program_.maps[layer.map];
    const Array &table = geometry_.table(map), &x = at(block.input);
    scratch_.trim();
    TS3D_REQUIRE(x.size(0) == geometry_.rows(map.inputs));

    const bool is_whole = block.norm_input == kNone;  // else `normalize` does the rest
    const Buffer& out = slots_[is_whole ? block.output : block.norm_input] =
        allocator_.allocate(x.dtype, {geometry_.rows(map.outputs), layer.out_channels});
    const Array& residual = at(is_whole ? block.residual : kNone);
    const bool relu = is_whole && block.relu;
#ifdef __CUDACC__
    if (packed_.empty()) pack_ahead(block);
    conv_packed(context_, packed_.front(), x, table, residual, relu, view(out));
    packed_.pop_front();
    if (packed_.empty()) packed_memory_.reset();
#else
    const ConvLayer l = layer_of(block);
    conv(context_, x, l.weight, table, l.groups, l.transposed, l.mirrored, l.allow_tf32, l.bias,
         l.gamma, l.beta, l.mean, l.variance, l.epsilon, residual, relu, view(out));
#endif
    scratch_.trim();
  }

  ConvLayer layer_of(const Block& block) const {
    const Convolution& layer = *block.conv;
    const KernelMap& map = program_.maps[layer.map];
    const BatchNorm none{kNone, kNone, kNone, kNone};
    const BatchNorm& norm = block.norm && block.norm_input == kNone ? *block.norm : none;
    const KernelWeight weight(at(layer.weight), layer, map);
    return {layer.dtype,       geometry_.known_rows(map.outputs),
            weight.array,      layer.groups,
            weight.transposed, false,
            layer.allow_tf32,  at(layer.bias),
            at(norm.gamma),    at(norm.beta),
            at(norm.mean),     at(norm.variance),
            norm.epsilon};
  }

#ifdef __CUDACC__
  // Packs the weights of this convolution and the next ones in one launch, as far as their rows are
  // known. In training that gains nothing, and a norm might change the statistics that one folds.
  void pack_ahead(const Block& first) {
    constexpr int64_t kMostBytes = 4 << 20;  // they add to the peak of memory
    PackedBatch batch(context_, kMostBytes);
    for (const Block* block = &first; block <= &program_.blocks.back(); ++block) {
      if (block->norm_input != kNone || program_.needs_grad[block->output]) break;
      if (!block->conv) continue;
      const ConvLayer layer = layer_of(*block);
      if (layer.rows == kNone || !batch.add(layer)) break;
    }
    if (batch.size() < 2) return packed_.push_back({layer_of(first)});
    packed_memory_ = allocator_.allocate(DType::UInt8, {batch.bytes()});
    for (const PackedLayer& layer : batch.pack(view(packed_memory_))) packed_.push_back(layer);
  }
#endif

  void normalize(const Block& block) {
    const BatchNorm& norm = *block.norm;
    const Array& x = at(block.norm_input);
    const DType wide = x.dtype == DType::Float64 ? x.dtype : DType::Float32;
    Buffer& statistics = slots_[block.statistics];
    if (!statistics) statistics = allocator_.allocate(wide, {4 * x.size(1)});
    slots_[block.output] = allocator_.allocate_like(x);
    batch_norm(context_, x, at(norm.count), at(norm.gamma), at(norm.beta), at(norm.mean),
               at(norm.variance), at(norm.batches), norm.momentum, norm.epsilon, norm.from_batch,
               at(block.residual), block.relu, at(block.output), as_statistics(view(statistics)));
    scratch_.trim();
  }

  void pool(const Block& block) {
    const Buffer windows = geometry_.linked_rows(*block.pool);
    const Array& x = at(block.input);
    slots_[block.output] = allocator_.allocate(x.dtype, {view(windows).size(0), x.size(1)});
    segment_max(context_, x, view(windows), {}, at(block.output));
  }

  void elementwise(const Block& block) {
    const Array& x = at(block.input);
    const Array& out = view(slots_[block.output] = allocator_.allocate_like(x));
    block.activation ? activate_rows(context_, *block.activation, x, out)
                     : add_rows(context_, x, at(block.residual), block.relu, out);
  }

  void concatenate(const Block& block) {
    std::vector<Array> parts;
    int64_t channels = 0;
    for (int slot : block.parts) channels += parts.emplace_back(at(slot)).size(1);
    slots_[block.output] = allocator_.allocate(parts[0].dtype, {parts[0].size(0), channels});
    join_columns(context_, parts, at(block.output));
  }

  RunScratch scratch_;
  Context context_;
  Allocator& allocator_;
  Program& program_;
  Slots& slots_;
  Geometry geometry_;
  std::deque<PackedLayer> packed_;  // the next convolutions
  Buffer packed_memory_;
};

}  // namespace

std::vector<SetSize> run_forward(const Context& context, Allocator& allocator, Program& program,
                                 Slots& slots) {
  slots.resize(program.slot_count());
  return Forward(context, allocator, program, slots).run();
}

}  // namespace ts3d::engine
