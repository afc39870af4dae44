// Gives each stream a slot for the counters of its kernels in steps, which it runs one at a time.
// A graph may be replayed on any stream, so it gets slots of its own, for as long as it lives.
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "core/grid.cuh"

namespace ts3d {
namespace {

using Owner =
    std::tuple<int, void*, unsigned long long, bool>;  // device, stream, an id, is a capture

struct Slots {
  std::mutex mutex;
  std::map<Owner, int> owned;
  std::vector<int> returned;
};

Slots& slots() {
  static Slots& all = *new Slots;  // the driver may drop a graph after the statics are gone
  return all;
}

void give_back(void* owner) {
  const std::unique_ptr<Owner> key(static_cast<Owner*>(owner));
  const std::lock_guard<std::mutex> lock(slots().mutex);
  slots().returned.push_back(slots().owned.extract(*key).mapped());
}

}  // namespace

int grid_slot(const Context& context) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  const cudaStream_t stream = stream_of(context);
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id, &graph));
  const bool is_captured = status == cudaStreamCaptureStatusActive;
  // Each green context has a default stream of its own, under the same handle.
  if (!stream) check_cuda(cudaStreamGetId(stream, &id));
  const Owner owner{context.device, stream, is_captured || !stream ? id : 0, is_captured};
  int slot;
  {
    Slots& all = slots();
    const std::lock_guard<std::mutex> lock(all.mutex);
    if (const auto found = all.owned.find(owner); found != all.owned.end()) return found->second;
    slot = all.returned.empty() ? int(all.owned.size()) : all.returned.back();
    if (slot >= kGridSlots) throw std::runtime_error("too many CUDA streams and graphs are in use");
    if (!all.returned.empty()) all.returned.pop_back();
    all.owned[owner] = slot;
  }
  if (is_captured) {
    cudaUserObject_t lease;
    check_cuda(cudaUserObjectCreate(&lease, new Owner(owner), give_back, 1,
                                    cudaUserObjectNoDestructorSync));
    check_cuda(cudaGraphRetainUserObject(graph, lease, 1, cudaGraphUserObjectMove));
  }
  return slot;
}

}  // namespace ts3d
