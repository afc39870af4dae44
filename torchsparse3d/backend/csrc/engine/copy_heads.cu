// Copies the starts of several tensors in one launch: a CUDA graph's results, to their true size.
#include "core/launch.cuh"

namespace ts3d {
namespace {

constexpr int kThreads = 256, kBlockBytes = 4 * 16 * kThreads, kMostCopies = 96;

struct Copies {
  struct {
    const char* source;
    char* target;
    int64_t bytes;
  } at[kMostCopies];
  int32_t first_block[kMostCopies + 1];
  int count;
};

__global__ void __launch_bounds__(kThreads) copy_heads_kernel(const __grid_constant__ Copies all) {
  int which = 0;
  for (int step = 64; step; step >>= 1) {
    if (which + step < all.count && all.first_block[which + step] <= blockIdx.x) which += step;
  }
  const int64_t start = int64_t(blockIdx.x - all.first_block[which]) * kBlockBytes;
  const char* __restrict__ source = all.at[which].source + start;
  char* __restrict__ target = all.at[which].target + start;
  const int bytes = int(smaller<int64_t>(kBlockBytes, all.at[which].bytes - start));
  const bool aligned = (uintptr_t(source) | uintptr_t(target)) % 16 == 0;
  const int vectors = aligned ? bytes / 16 : 0;
  uint4 values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = i * kThreads + threadIdx.x;
    if (at < vectors) values[i] = reinterpret_cast<const uint4*>(source)[at];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = i * kThreads + threadIdx.x;
    if (at < vectors) reinterpret_cast<uint4*>(target)[at] = values[i];
  }
  for (int at = 16 * vectors + threadIdx.x; at < bytes; at += kThreads) target[at] = source[at];
}

int bytes_of(DType dtype) {
  constexpr int kBytes[] = {2, 2, 4, 8, 4, 8, 1, 1};
  require(dtype != DType::Unknown, "a tensor has an unsupported dtype");
  return kBytes[int(dtype)];
}

// Each pair copies as many elements as the smaller of the two has.
void copy_heads(const Context& context, Arrays sources, Arrays targets) {
  TS3D_REQUIRE(sources.size == targets.size);
  for (int first = 0; first < sources.size; first += kMostCopies) {
    Copies all = {};
    all.count = smaller(sources.size - first, int(kMostCopies));
    for (int i = 0; i < all.count; ++i) {
      const Array &source = sources.at[first + i], &target = targets.at[first + i];
      TS3D_REQUIRE(source.dtype == target.dtype);
      const int64_t bytes = smaller(source.numel(), target.numel()) * bytes_of(source.dtype);
      all.at[i] = {static_cast<const char*>(source.data), static_cast<char*>(target.data), bytes};
      all.first_block[i + 1] = all.first_block[i] + int32_t(ceil_div(bytes, kBlockBytes));
    }
    launch(context, copy_heads_kernel, dim3(all.first_block[all.count]), kThreads, 0, all);
  }
}
TS3D_EXPORT(copy_heads);

}  // namespace
}  // namespace ts3d
