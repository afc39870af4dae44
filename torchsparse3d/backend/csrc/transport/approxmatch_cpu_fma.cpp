// Approxmatch on the CPU: each lane of a vector holds one point, and walks the other cloud.
#include "transport/approxmatch.h"
#include "transport/with_vectors.h"

namespace ts3d::transport {

template <typename T, typename Pass>
void run_pass(const Context&, const Pass& pass) {
  constexpr int kGroup = 16, kChunk = 512;
  const int64_t groups = pass.own.stride / kGroup, grain = 1 + 4096 / (1 + pass.other.stride);
  parallel_for(pass.own.batch.pairs * groups, grain, [&](int64_t begin, int64_t end) {
    with_vectors<T>([&](auto type) {
      using V = typename decltype(type)::type;
      for (int64_t point = begin * kGroup; point < end * kGroup; point += kLanes<V>) {
        const int64_t pair = point / pass.own.stride;
        const int first = int(point % pass.own.stride), others = pass.other.batch.size(pair);
        const int lanes = smaller(kLanes<V>, pass.own.batch.size(pair) - first);
        if (lanes <= 0) continue;
        V sums[Pass::kSums] = {};
        // In chunks, so that rounding does not pile up over a large cloud.
        for (int j = 0; j < others; j += kChunk) {
          V part[Pass::kSums] = {};
          pass.accumulate(pair, first, j, smaller(j + kChunk, others), part);
          for (int s = 0; s < Pass::kSums; ++s) sums[s] += part[s];
        }
        for (int lane = 0; lane < lanes; ++lane) {
          T own[Pass::kSums];
          for (int s = 0; s < Pass::kSums; ++s) own[s] = sums[s][lane];
          pass.finish(pair, first + lane, own);
        }
      }
    });
  });
}

TS3D_EXPORT(approxmatch);

}  // namespace ts3d::transport
