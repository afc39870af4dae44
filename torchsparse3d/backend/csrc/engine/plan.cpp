// Turns a program as it was recorded into the one that runs.
#include <algorithm>
#include <utility>

#include "engine/program.h"

namespace ts3d::engine {
namespace {

// DistributedDataParallel's bucket size. It can reduce a segment's gradients while the next runs.
constexpr int64_t kSegmentBytes = 25 << 20;

std::vector<int> count_readers(const Program& program) {
  std::vector<int> readers(program.slot_count());
  for (const Block& block : program.blocks) {
    block.for_each_feature_read([&](int slot) { ++readers[slot]; });
  }
  return readers;
}

// Makes `step`, which reads the block's output, the block's next part, if their order allows it.
bool absorb(Block& block, const Block& step) {
  if (!block.parts.empty() || !step.parts.empty() || step.conv || block.relu) return false;
  if (block.activation || step.activation || block.pool || step.pool) return false;
  const bool reads_input = step.input == block.output;
  if (step.relu) {
    block.relu = reads_input;
    return reads_input;
  }
  if (block.residual != kNone) return false;
  if (step.norm) {
    if (block.norm || !reads_input) return false;
    block.norm = step.norm;
    return true;
  }
  if (!reads_input && step.residual != block.output) return false;
  block.residual = reads_input ? step.residual : step.input;
  return true;
}

// Joins neighbouring steps wherever nothing else reads the value between them.
void fuse(Program& program) {
  const std::vector<int> readers = count_readers(program);
  std::vector<Block> fused;
  for (Block& step : program.blocks) {
    const int between = fused.empty() ? kNone : fused.back().output;
    if (between != kNone && readers[between] == 1 && !program.is_wanted[between] &&
        absorb(fused.back(), step)) {
      fused.back().output = step.output;
    } else {
      fused.push_back(std::move(step));
    }
  }
  program.blocks = std::move(fused);
}

int add_slot(Program& program) {
  program.is_wanted.push_back(false);
  program.needs_grad.push_back(false);
  return program.slot_count() - 1;
}

void follow_gradients(Program& program) {
  for (Block& block : program.blocks) {
    bool needed = false;
    block.for_each_read([&](int slot) { needed |= program.needs_grad[slot]; });
    program.needs_grad[block.output] = needed;
    // With fixed statistics and no gradient, the convolution's epilogue applies the norm.
    if (!block.norm || (block.conv && !needed && !block.norm->from_batch)) continue;
    block.norm_input = block.conv ? add_slot(program) : block.input;
    block.statistics = add_slot(program);
  }
}

// For each slot, a bit for each result that has a gradient and depends on it.
std::vector<uint64_t> find_dependents(const Program& program) {
  std::vector<uint64_t> dependents(program.slot_count());
  int results = 0;
  for (auto block = program.blocks.rbegin(); block != program.blocks.rend(); ++block) {
    const int output = block->output;
    if (program.is_wanted[output] && program.needs_grad[output])
      dependents[output] |= uint64_t(1) << results++ % 64;
    block->for_each_feature_read([&](int slot) { dependents[slot] |= dependents[output]; });
  }
  return dependents;
}

// The blocks of a segment serve the same results, so a backward pass from any of them runs and
// frees just what it would with separate layers. A result ends its segment: later layers then send
// their gradients through that very tensor, where hooks and `autograd.grad` look for them.
void cut_segments(Program& program, const Slots& slots) {
  const std::vector<uint64_t> dependents = find_dependents(program);
  const int count = int(program.blocks.size());
  int64_t bytes = 0;
  for (int begin = 0, end = 1; end <= count; ++end) {
    const Block& block = program.blocks[end - 1];
    if (block.conv && program.needs_grad[block.conv->weight]) {
      const Array& weight = view(slots[block.conv->weight]);
      bytes += weight.numel() * element_bytes(weight.dtype);
    }
    const uint64_t served = dependents[block.output];
    // Inside a segment such a result would be computed again or only added, and not saved.
    const bool is_costly_end = block.norm && block.residual == kNone;
    const bool goes_on = end < count && dependents[program.blocks[end].output] == served &&
                         !program.is_wanted[block.output] &&
                         bytes < kSegmentBytes * (1 + is_costly_end);
    if (goes_on) continue;
    if (served) program.segments.push_back({begin, end});
    begin = end;
    bytes = 0;
  }
}

void add_once(std::vector<int>& list, int value) {
  if (std::find(list.begin(), list.end(), value) == list.end()) list.push_back(value);
}

// `last_reader` and `writer` give a block for each slot, or kNone.
void describe_segment(Program& program, Segment& segment, const std::vector<int>& readers,
                      const std::vector<int>& last_reader, const std::vector<int>& writer) {
  std::vector<char> is_saved(program.slot_count()), is_listed(program.slot_count());
  for (int i = segment.begin; i < segment.end; ++i) {
    Block& block = program.blocks[i];
    const auto save = [&](int slot) {
      if (std::exchange(is_saved[slot], true)) return;
      segment.saved.push_back(slot);
      block.saves.push_back(slot);
    };
    const int output = block.output;
    if (!program.needs_grad[output]) continue;
    const bool leaves = program.is_wanted[output] || last_reader[output] >= segment.end;
    if (leaves) segment.outputs.push_back(output);
    if (block.conv) {
      if (i == segment.begin || !program.blocks[i - 1].recomputed) save(block.input);
      save(block.conv->weight);
      add_once(segment.maps, block.conv->map);
      const KernelMap& map = program.maps[block.conv->map];
      if (map.inputs != map.outputs && program.needs_grad[block.input])
        add_once(segment.reversed_maps, block.conv->map);
    }
    if (block.norm) {
      for (int slot : {block.norm_input, block.statistics, block.norm->gamma, block.norm->beta})
        save(slot);
    }
    if (block.activation) save(block.activation->reads_output ? output : block.input);
    if (block.relu && (!block.norm || block.residual != kNone)) save(output);
    block.recomputed = block.norm && block.residual == kNone && !leaves && readers[output] == 1 &&
                       program.blocks[i + 1].conv && program.blocks[i + 1].input == output;
  }
  for (int i = segment.begin; i < segment.end; ++i) {
    if (!program.needs_grad[program.blocks[i].output]) continue;
    program.blocks[i].for_each_read([&](int slot) {
      const bool is_inner = writer[slot] >= segment.begin && program.needs_grad[slot];
      if (is_inner || std::exchange(is_listed[slot], true)) return;
      if (program.needs_grad[slot]) segment.inputs.push_back(slot);
      if (!is_saved[slot]) segment.unsaved.push_back(slot);
    });
  }
}

void describe_segments(Program& program) {
  const std::vector<int> readers = count_readers(program);
  std::vector<int> last_reader(program.slot_count(), kNone), writer = last_reader;
  for (int i = 0; i < int(program.blocks.size()); ++i) {
    program.blocks[i].for_each_feature_read([&](int slot) { last_reader[slot] = i; });
    writer[program.blocks[i].output] = i;
  }
  std::vector<Segment>& segments = program.segments;
  for (Segment& segment : segments)
    describe_segment(program, segment, readers, last_reader, writer);
  const auto is_unused = [](const Segment& segment) { return segment.outputs.empty(); };
  segments.erase(std::remove_if(segments.begin(), segments.end(), is_unused), segments.end());
  for (const Segment& segment : segments) {
    for (const auto* list : {&segment.inputs, &segment.outputs, &segment.saved, &segment.unsaved}) {
      for (int slot : *list) program.is_wanted[slot] = true;
    }
  }
}

void schedule_releases(Program& program) {
  std::vector<char> is_held = program.is_wanted;
  for (auto block = program.blocks.rbegin(); block != program.blocks.rend(); ++block) {
    const auto use = [&](int slot) {
      if (slot != kNone && !std::exchange(is_held[slot], true)) block->release.push_back(slot);
    };
    block->for_each_feature_read(use);
    for (int slot : {block->output, block->norm_input, block->statistics}) use(slot);
    if (!block->conv && !block->pool) continue;
    const KernelMap& map = block->pool ? *block->pool : program.maps[block->conv->map];
    use(map.table);
    for (int set : {map.inputs, map.outputs})
      use(program.sets[set].coords), use(program.sets[set].index);
  }
}

}  // namespace

void plan(Program& program, const Slots& slots) {
  fuse(program);
  follow_gradients(program);
  const std::vector<char>& needs_grad = program.needs_grad;
  if (std::find(needs_grad.begin(), needs_grad.end(), true) != needs_grad.end()) {
    cut_segments(program, slots);
    describe_segments(program);
  }
  schedule_releases(program);
}

}  // namespace ts3d::engine
