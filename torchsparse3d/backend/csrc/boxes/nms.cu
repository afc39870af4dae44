// Greedy suppression in rounds of 1,024 boxes, best first, with no N x N mask.
//
// `compare` gives each box of the round a block, which tests it against the boxes kept so far and
// writes a bit for each better box of the round that would suppress it. `decide`, one block, then
// settles all of the round together: a box falls once a rival is kept, and is kept once all its
// rivals have fallen. That takes as many steps as the longest chain of rivals, usually a few.
#include "boxes/nms.h"
#include "core/any_floats.h"
#include "core/block.cuh"

namespace ts3d {
namespace {

constexpr int kRound = 1024, kWords = kRound / 32, kThreads = 256;

struct Tally {
  int32_t kept, fault;
};

template <typename Shape>
struct NmsState {
  Tally* tally;
  Shape *shapes, *kept_shapes;     // [count], by rank and in the order kept
  int64_t *groups, *kept_groups;   // the same
  uint32_t *rivals, *group_mates;  // [kWords, kRound]: bits for the better boxes of the round
  int32_t* room;                   // [kRound]: what its group may still keep; 0 if suppressed

  NmsState(Workspace& workspace, int64_t count)
      : tally(workspace.take<Tally>(1)),
        shapes(workspace.take<Shape>(count)),
        kept_shapes(workspace.take<Shape>(count)),
        groups(workspace.take<int64_t>(count)),
        kept_groups(workspace.take<int64_t>(count)),
        rivals(workspace.take<uint32_t>(kWords * kRound)),
        group_mates(workspace.take<uint32_t>(kWords * kRound)),
        room(workspace.take<int32_t>(kRound)) {}
};

template <typename Shape>
__global__ void load_boxes(NmsProblem<Shape> problem, NmsState<Shape> state, AnyFloats scores) {
  const int rank = blockIdx.x * kThreads + threadIdx.x;
  if (rank >= problem.count) return;
  const bool finite = problem.load(rank, state.shapes[rank], state.groups[rank]);
  if (!finite || isnan(scores.get_or<float>(rank, 0))) state.tally->fault = 1;
}

template <typename Shape>
__global__ void __launch_bounds__(kThreads)
    compare(NmsProblem<Shape> problem, NmsState<Shape> state, int first) {
  const int own = blockIdx.x, kept = state.tally->kept;
  if (!problem.groups && kept >= problem.max_keep) return;
  const Shape shape = state.shapes[first + own];
  const int64_t group = state.groups[first + own];

  int mates = 0;
  bool suppressed = false;
  for (int i = threadIdx.x; i < kept && !suppressed; i += kThreads) {
    if (problem.groups && state.kept_groups[i] != group) continue;
    ++mates;
    suppressed = problem.suppresses(state.kept_shapes[i], shape);
  }
  suppressed = __syncthreads_or(suppressed);
  const int room = suppressed ? 0 : smaller(problem.max_keep, problem.count) - block_sum(mates);
  if (threadIdx.x == 0) state.room[own] = room;
  if (room <= 0) return;

  for (int word = threadIdx.x / 32; word <= own / 32; word += kThreads / 32) {
    const int other = 32 * word + lane_id();
    const bool mate = other < own && state.groups[first + other] == group;
    const bool rival = mate && problem.suppresses(state.shapes[first + other], shape);
    const uint32_t mate_bits = __ballot_sync(kFullWarp, mate);
    const uint32_t rival_bits = __ballot_sync(kFullWarp, rival);
    if (lane_id() == 0) {
      state.group_mates[word * kRound + own] = mate_bits;
      state.rivals[word * kRound + own] = rival_bits;
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kRound)
    decide(NmsProblem<Shape> problem, NmsState<Shape> state, int first) {
  __shared__ uint32_t kept_bits[kWords], open_bits[kWords];
  const int own = threadIdx.x, warp = own / 32, kept_before = state.tally->kept;
  if (!problem.groups && kept_before >= problem.max_keep) return;
  const int room = first + own < problem.count ? state.room[own] : 0;
  bool open = room > 0, kept = false;
  uint32_t rivals[kWords];
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    rivals[word] = open && word <= warp ? state.rivals[word * kRound + own] : 0;
  }

  while (true) {
    const uint32_t kept_lanes = __ballot_sync(kFullWarp, kept);
    const uint32_t open_lanes = __ballot_sync(kFullWarp, open);
    if (lane_id() == 0) kept_bits[warp] = kept_lanes, open_bits[warp] = open_lanes;
    if (!__syncthreads_or(open)) break;
    if (open) {
      uint32_t kept_rivals = 0, open_rivals = 0;
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        kept_rivals |= rivals[word] & kept_bits[word];
        open_rivals |= rivals[word] & open_bits[word];
      }
      kept = !kept_rivals && !open_rivals;
      open = !kept_rivals && open_rivals;
    }
    __syncthreads();
  }

  if (kept && room <= own) {
    int mates = 0;
    for (int word = 0; word <= warp; ++word) {
      mates += __popc(state.group_mates[word * kRound + own] & kept_bits[word]);
    }
    kept = mates < room;
  }
  int total;
  const int slot = kept_before + block_exclusive_scan(int(kept), total);
  if (own == 0) state.tally->kept = kept_before + total;
  if (kept) {
    state.kept_shapes[slot] = state.shapes[first + own];
    state.kept_groups[slot] = state.groups[first + own];
    problem.kept[slot] = problem.order[first + own];
  }
}

template <typename Shape>
int64_t suppress(const Context& context, const NmsProblem<Shape>& problem, AnyFloats scores) {
  const auto state =
      in_scratch(context, [&](Workspace& space) { return NmsState<Shape>(space, problem.count); });
  const cudaStream_t stream = stream_of(context);
  check_cuda(cudaMemsetAsync(state.tally, 0, sizeof(Tally), stream));
  launch(context, load_boxes<Shape>, ceil_div(problem.count, kThreads), kThreads, 0, problem, state,
         scores);
  for (int first = 0; first < problem.count; first += kRound) {
    const int boxes = smaller<int64_t>(kRound, problem.count - first);
    launch(context, compare<Shape>, boxes, kThreads, 0, problem, state, first);
    launch(context, decide<Shape>, 1, kRound, 0, problem, state, first);
  }
  Tally tally;
  check_cuda(cudaMemcpyAsync(&tally, state.tally, sizeof(Tally), cudaMemcpyDeviceToHost, stream));
  check_cuda(cudaStreamSynchronize(stream));
  return tally.fault ? -1 : tally.kept;
}

}  // namespace

// The number of boxes kept, or -1 if a box is not finite or a score is NaN. Waits for the stream.
int64_t nms(const Context& context, Array boxes, Array sorted_scores, Array order, Array groups,
            double threshold, int64_t max_keep, Array kept) {
  const AnyFloats scores(sorted_scores, boxes.size(0));
  int64_t count = 0;
  dispatch_nms(boxes, order, groups, threshold, max_keep, kept,
               [&](const auto& problem) { count = suppress(context, problem, scores); });
  return count;
}
TS3D_EXPORT(nms);

}  // namespace ts3d
