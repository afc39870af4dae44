// The forward pass of a program: one or two kernels a block.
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
    const BatchNorm none{kNone, kNone, kNone, kNone};
    const BatchNorm& norm = is_whole && block.norm ? *block.norm : none;
    const KernelWeight weight(at(layer.weight), layer, map);
    const Buffer& out = slots_[is_whole ? block.output : block.norm_input] =
        allocator_.allocate(x.dtype, {geometry_.rows(map.outputs), layer.out_channels});
    conv(context_, x, weight.array, table, layer.groups, weight.transposed, false, layer.allow_tf32,
         at(layer.bias), at(norm.gamma), at(norm.beta), at(norm.mean), at(norm.variance),
         norm.epsilon, at(is_whole ? block.residual : kNone), is_whole && block.relu, view(out));
    scratch_.trim();
  }

  void normalize(const Block& block) {
    const BatchNorm& norm = *block.norm;
    const Array& x = at(block.norm_input);
    const DType wide = x.dtype == DType::Float64 ? x.dtype : DType::Float32;
    slots_[block.statistics] = allocator_.allocate(wide, {4, x.size(1)});
    slots_[block.output] = allocator_.allocate_like(x);
    batch_norm(context_, x, at(norm.count), at(norm.gamma), at(norm.beta), at(norm.mean),
               at(norm.variance), at(norm.batches), norm.momentum, norm.epsilon, norm.from_batch,
               at(block.residual), block.relu, at(block.output), at(block.statistics));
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
};

}  // namespace

std::vector<SetSize> run_forward(const Context& context, Allocator& allocator, Program& program,
                                 Slots& slots) {
  slots.resize(program.slot_count());
  return Forward(context, allocator, program, slots).run();
}

}  // namespace ts3d::engine
