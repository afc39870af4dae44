// The voxel sets and neighbour tables of a run, each built when a layer first needs it.
//
// The host needs a set's size before it can launch anything on it. So a set is started as soon as
// its source is there, ahead of the source's layers, which keep the GPU busy while the host waits.
#pragma once

#include <utility>

#include "conv/kernels.h"
#include "core/device_memory.h"
#include "engine/executor.h"
#include "index/index_build.h"
#include "index/kernels.h"

namespace ts3d::engine {

class Geometry {
 public:
  Geometry(const Context& context, Allocator& allocator, const Program& program, Slots& slots)
      : context_(context),
        allocator_(allocator),
        program_(program),
        slots_(slots),
        builds_(program.sets.size()),
        sizes_(program.sets.size()) {}

  int64_t rows(int set) {
    finish(set);
    return sizes_[set].rows;
  }

  bool is_large() const {
    return !builds_.empty() && view(slots_[program_.sets[0].coords]).size(0) > kManyRows;
  }

  // kNone if asking would mean a wait.
  int64_t known_rows(int set) const { return builds_[set].is_finished ? sizes_[set].rows : kNone; }

  const Array& table(const KernelMap& map) {
    finish(map.inputs);
    finish(map.outputs);
    if (!slots_[map.table]) build_table(map);
    return view(slots_[map.table]);
  }

  // int64 [outputs, taps]: the input row of each tap, or -1.
  Buffer linked_rows(const KernelMap& map) {
    const VoxelSet &inputs = program_.sets[map.inputs], &outputs = program_.sets[map.outputs];
    const int64_t input_rows = rows(map.inputs), taps = Window(map.window, true).taps();
    const Buffer links = allocator_.allocate(DType::Int64, {rows(map.outputs), taps});
    neighbors(context_, view(slots_[outputs.coords]), view(slots_[outputs.count]), map.window, true,
              view(slots_[inputs.index]), inputs.is_sorted ? 0 : input_rows, view(links));
    return links;
  }

  const std::vector<SetSize>& finish_all() {
    for (int set = 0; set < int(builds_.size()); ++set) finish(set);
    return sizes_;
  }

 private:
  // These follow geometry/sites.py, which builds the sets of single layers.
  static constexpr int64_t kMostRows = INT32_MAX - 2047, kSpareNodes = 4096;
  static constexpr int64_t kMostSpareRows = 1 << 16;

  struct Build {
    int64_t nodes = 0, rows = 0;  // its capacities
    Buffer source;                // the coordinates that it indexes or derives from
    AwaitedHeader header;
    bool is_started = false, is_finished = false;
  };

  // Whether a voxel may lie in several windows.
  static bool overlaps(const Ints& window) {
    return window[0] > window[3] || window[1] > window[4] || window[2] > window[5];
  }

  void start(int number) {
    const VoxelSet& set = program_.sets[number];
    Build& build = builds_[number];
    if (std::exchange(build.is_started, true) || slots_[set.index]) return;
    const bool derives = set.source != kNone;
    build.source = slots_[derives ? program_.sets[set.source].coords : set.coords];
    const int64_t rows = view(build.source).size(0);
    build.nodes = (derives ? 2 : 3) * rows;
    if (derives) build.rows = smaller(overlaps(set.window) ? 2 * rows : rows, kMostRows);
    launch(set, build);
  }

  void launch(const VoxelSet& set, Build& build) {
    const bool derives = set.source != kNone;
    if (derives) slots_[set.coords] = allocator_.allocate(DType::Int32, {build.rows, 4});
    const Array& coords = view(build.source);
    const int64_t nodes = smaller<int64_t>(build.nodes + kSpareNodes, INT32_MAX);
    const int64_t words = kHeaderWords + 4 * nodes + (derives ? 0 : coords.size(0));
    const Array& index = view(slots_[set.index] = allocator_.allocate(DType::Int32, {words}));
    const Ints pointwise{1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 1};
    build.header = start_index(
        context_, derives ? IndexBuild(coords, {}, set.window, false, set.shape, index,
                                       view(slots_[set.coords]))
                          : IndexBuild(coords, {}, pointwise, true, {0, 0, 0}, index, {}));
  }

  void finish(int number) {
    const VoxelSet& set = program_.sets[number];
    Build& build = builds_[number];
    if (build.is_finished) return;
    if (set.source != kNone) finish(set.source);
    start(number);
    if (set.source == kNone) start_derived(number);  // they need only its coordinates
    if (build.header) {
      const IndexHeader header = wait(set, build);
      set.source == kNone ? check(set, header) : trim(slots_[set.coords], header.count);
      sizes_[number].samples = larger<int64_t>(header.high[0] + int64_t(1), 0);
    }
    sizes_[number].rows = view(slots_[set.coords]).size(0);
    build.source.reset();
    build.is_finished = true;
    start_derived(number);
  }

  void start_derived(int source) {
    for (int other = source + 1; other < int(builds_.size()); ++other) {
      if (program_.sets[other].source == source) start(other);
    }
  }

  // Builds it again, larger, until it fits.
  IndexHeader wait(const VoxelSet& set, Build& build) {
    for (;; launch(set, build)) {
      const IndexHeader header = std::exchange(build.header, {})();
      if (header.status == kIndexOk) return header;
      if (header.status == kNeedsMoreNodes && build.nodes < kMostRows) {
        build.nodes *= 5;
      } else {
        require(header.status == kNeedsMoreRows && header.rows_needed <= kMostRows,
                "a layer's coordinates must fit in int32, and their bounding box in 2^62 cells");
        build.rows = header.rows_needed;
      }
    }
  }

  void check(const VoxelSet& set, const IndexHeader& header) const {
    bool is_valid = header.count == view(slots_[set.coords]).size(0) && header.low[0] >= 0 &&
                    (set.batch_size == kNone || header.high[0] < set.batch_size);
    for (int axis = 0; axis < 3 && set.shape[axis]; ++axis) {
      is_valid &= header.low[1 + axis] >= 0 && header.high[1 + axis] < set.shape[axis];
    }
    require(is_valid, "the coordinates must be distinct and in bounds");
  }

  void trim(Buffer& coords, int64_t rows) {
    if (coords->array.shape[0] - rows > kMostSpareRows) {
      const Buffer exact = allocator_.allocate(DType::Int32, {rows, 4});
      copy(context_, coords->array.data, rows * sizeof(Voxel), exact->array.data);
      coords = exact;
    }
    coords->array.shape[0] = rows;
  }

  void build_table(const KernelMap& map) {
    const VoxelSet &inputs = program_.sets[map.inputs], &outputs = program_.sets[map.outputs];
    const int64_t rows = sizes_[map.outputs].rows, taps = Window(map.window, true).taps();
    const Array& count = view(slots_[outputs.count]);
    const Array& table = view(slots_[map.table] = new_table(rows, taps));
    if (map.inputs == map.outputs && taps == 1) return identity_table(context_, rows, count, table);
    conv_table(context_, view(slots_[outputs.coords]), count, map.window, !map.transposed,
               view(slots_[inputs.index]), inputs.is_sorted ? 0 : sizes_[map.inputs].rows, table);
  }

  Buffer new_table(int64_t rows, int64_t taps) {
#ifdef __CUDACC__
    return allocator_.allocate(DType::UInt8, {conv_table_bytes(context_, rows, taps)});
#else
    return allocator_.allocate(DType::Int32, {taps, rows});
#endif
  }

  const Context& context_;
  Allocator& allocator_;
  const Program& program_;
  Slots& slots_;
  std::vector<Build> builds_;
  std::vector<SetSize> sizes_;
};

}  // namespace ts3d::engine
