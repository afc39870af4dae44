// Device selection, cached device facts and error reporting for the CUDA module.
#include <atomic>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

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
    if (capability < 70) return card + ", and torchsparse3d needs sm_70 or newer";
    const std::string toolkit = capability < 75 ? " with nvcc 12" : "";
    return card + ", which torchsparse3d was not built for. Rebuild" + toolkit +
           ": TORCH_CUDA_ARCH_LIST=" + dotted(capability / 10, capability % 10) + " " + reinstall;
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

__global__ void probe_kernel() {}

struct Device {
  int multiprocessors = 0, capability, architecture, shared_bytes, driver;
};

// The device must be current.
Device describe(int device) {
  static thread_local std::vector<Device> known;  // one for each thread needs no lock
  if (device >= int(known.size())) known.resize(device + 1);
  if (known[device].multiprocessors == 0) {
    cudaFuncAttributes probe;
    check_cuda(cudaFuncGetAttributes(&probe, probe_kernel));
    int driver;
    check_cuda(cudaDriverGetVersion(&driver));
    known[device] = {device_attribute(cudaDevAttrMultiProcessorCount, device),
                     capability_of(device), probe.ptxVersion,
                     device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device), driver};
  }
  return known[device];
}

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

// For the device of a tensor: `architecture` and `shared_memory_limit`.
Ints code_in_use(const Context& context, Array) {
  return {architecture(context), shared_memory_limit(context)};
}
TS3D_EXPORT(code_in_use);

}  // namespace

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status) +
                           remedy(status));
}

int architecture(const Context& context) { return describe(context.device).architecture; }

int shared_memory_limit(const Context& context) {
  const Device device = describe(context.device);
  if (device.architecture == 75) return 64 * 1024;
  const bool modest = device.architecture < 75 || sm80_path_forced;
  return modest ? smaller(device.shared_bytes, 96 * 1024) : device.shared_bytes;
}

bool use_hopper(const Context& context) {
  return context.capability == 90 && architecture(context) >= 80 && !sm80_path_forced;
}

bool can_launch_early(const Context& context) {
  const Device device = describe(context.device);
  // Graphs capture such a launch from CUDA 12.3 on, and the driver may be older than the toolkit.
  return device.architecture >= 90 && smaller(CUDART_VERSION, device.driver) >= 12030 &&
         !sm80_path_forced;
}

void allow_shared_memory(const Context& context, const void* kernel, int bytes) {
  static std::map<std::pair<const void*, int>, int> allowed;
  const std::lock_guard<std::mutex> lock(cache_mutex);
  int& limit = allowed[{kernel, context.device}];
  if (limit >= bytes) return;
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  const int needed = bytes + int(attributes.sharedSizeBytes), most = shared_memory_limit(context);
  if (needed > most) {
    throw std::runtime_error("a kernel needs " + std::to_string(needed) +
                             " bytes of shared memory, and this GPU allows " +
                             std::to_string(most));
  }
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

void run_on_device(Context context, const std::function<void(const Context&)>& body) {
  if (context.device < 0) return body(context);
  const DeviceGuard guard(context.device);
  const Device device = describe(context.device);
  context.multiprocessors = device.multiprocessors;
  context.capability = device.capability;
  body(context);
}

}  // namespace ts3d
