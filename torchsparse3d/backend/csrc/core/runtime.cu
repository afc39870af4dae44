// Device selection, cached device facts and error reporting for the CUDA module.
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>

#include "core/launch.cuh"

namespace ts3d {
namespace {

std::mutex cache_mutex;
std::atomic<bool> sm80_path_forced{false};

int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

int capability_of(int device) {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor, device) +
         device_attribute(cudaDevAttrComputeCapabilityMinor, device);
}

std::string dotted(int major, int minor) {
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string remedy(cudaError_t status) {
  const std::string reinstall =
      "pip install --force-reinstall --no-deps --no-cache-dir <the torchsparse3d source>";
  if (status == cudaErrorNoKernelImageForDevice) {
    int device = 0;
    cudaGetDevice(&device);
    const int capability = capability_of(device);
    const std::string card = ". This GPU is sm_" + std::to_string(capability);
    if (capability < 80) return card + ", and torchsparse3d needs sm_80 or newer";
    return card + ", which torchsparse3d was not built for. Rebuild: TORCH_CUDA_ARCH_LIST=" +
           dotted(capability / 10, capability % 10) + " " + reinstall;
  }
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    return ". torchsparse3d was built with CUDA " +
           dotted(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10) +
           " and the driver supports CUDA " + dotted(driver / 1000, driver % 1000 / 10) +
           ". Update the driver, or rebuild with an older toolkit: CUDA_HOME=... " + reinstall;
  }
  return "";
}

void describe_device(Context& context) {
  static std::map<int, std::pair<int, int>> known;
  const std::lock_guard<std::mutex> lock(cache_mutex);
  auto found = known.find(context.device);
  if (found == known.end()) {
    const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount, context.device);
    found = known.try_emplace(context.device, multiprocessors, capability_of(context.device)).first;
  }
  std::tie(context.multiprocessors, context.capability) = found->second;
}

__global__ void probe_kernel() {}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check_cuda(cudaGetDevice(&previous_));
    if (previous_ != device_) check_cuda(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

// Lets tests and benchmarks run on Hopper what other cards run.
void force_sm80_path(const Context&, bool forced) { sm80_path_forced = forced; }
TS3D_EXPORT(force_sm80_path);

}  // namespace

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status) +
                           remedy(status));
}

bool use_hopper(const Context& context) { return context.capability == 90 && !sm80_path_forced; }

bool can_launch_early(const Context& context) {
  if (CUDART_VERSION < 12030 || sm80_path_forced) return false;  // graphs need 12.3 to capture it
  static std::map<int, int> versions;
  const std::lock_guard<std::mutex> lock(cache_mutex);
  int& version = versions[context.device];
  if (version == 0) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel));
    version = attributes.ptxVersion;
  }
  return version >= 90;
}

void allow_shared_memory(const Context& context, const void* kernel, int bytes) {
  static std::map<std::pair<const void*, int>, int> allowed;
  const std::lock_guard<std::mutex> lock(cache_mutex);
  int& limit = allowed[{kernel, context.device}];
  if (limit >= bytes) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  limit = bytes;
}

int resident_blocks(const Context& context, const void* kernel, int threads, int shared_bytes) {
  static std::map<std::tuple<const void*, int, int, int>, int> known;
  if (shared_bytes > 32 * 1024) allow_shared_memory(context, kernel, shared_bytes);
  const std::lock_guard<std::mutex> lock(cache_mutex);
  int& blocks = known[{kernel, context.device, threads, shared_bytes}];
  if (blocks == 0) {
    check_cuda(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  }
  return blocks * context.multiprocessors;
}

bool runs_eagerly_on_gpu(const Context& context) {
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(stream_of(context), &capture));
  return capture == cudaStreamCaptureStatusNone;
}

Ints run_on_device(const Export& function, Context context, const Argument* arguments) {
  if (context.device < 0) return function.call(context, arguments);
  const DeviceGuard guard(context.device);
  describe_device(context);
  return function.call(context, arguments);
}

}  // namespace ts3d
