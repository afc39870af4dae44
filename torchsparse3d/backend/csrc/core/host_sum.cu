// The pinned memory that sums arrive in, and the wait for them.
#include <algorithm>
#include <chrono>
#include <mutex>

#include "core/host_sum.h"

namespace ts3d {
namespace {

constexpr int64_t kPending = INT64_MIN;
// After this the stream is waited for in the usual way, which also reports its errors.
constexpr std::chrono::microseconds kLongestPoll(500);

// Pinning is slow, so the memory is kept. There is as much as was ever in use at once.
std::mutex spare_mutex;
std::vector<volatile int64_t*> spare_parts;

volatile int64_t* take_parts() {
  const std::lock_guard<std::mutex> lock(spare_mutex);
  if (spare_parts.empty()) {
    int64_t* parts;
    check_cuda(cudaHostAlloc(&parts, HostSum::kMostParts * sizeof(int64_t),
                             cudaHostAllocPortable | cudaHostAllocMapped));
    return parts;
  }
  volatile int64_t* parts = spare_parts.back();
  spare_parts.pop_back();
  return parts;
}

}  // namespace

HostSum::HostSum(const Context& context, int part_count)
    : stream_(stream_of(context)), part_count_(part_count) {
  if (part_count == 0 || !runs_eagerly_on_gpu(context)) return;
  parts_ = take_parts();
  std::fill_n(parts_, part_count, kPending);
}

HostSum::~HostSum() {
  if (!parts_) return;
  if (!has_arrived()) cudaStreamSynchronize(stream_);  // or it would land in the next sum
  const std::lock_guard<std::mutex> lock(spare_mutex);
  spare_parts.push_back(parts_);
}

bool HostSum::has_arrived() const {
  return std::none_of(parts_, parts_ + part_count_, [](int64_t part) { return part == kPending; });
}

int64_t HostSum::wait() {
  if (!parts_) return 0;
  const auto deadline = std::chrono::steady_clock::now() + kLongestPoll;
  while (!has_arrived() && std::chrono::steady_clock::now() < deadline) continue;
  if (!has_arrived()) check_cuda(cudaStreamSynchronize(stream_));
  int64_t sum = 0;
  for (int part = 0; part < part_count_; ++part) sum += parts_[part];
  return sum;
}

}  // namespace ts3d
