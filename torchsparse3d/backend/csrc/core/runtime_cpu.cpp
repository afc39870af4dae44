// The CPU module's link to torch's thread pool, and its choice of instruction set.
#include <exception>
#include <mutex>

#include "core/binding.h"
#include "core/parallel.h"

namespace ts3d {
namespace {

using RangeCallback = void (*)(int64_t, int64_t, void*);
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, RangeCallback, void*) = nullptr;
void (*openmp_parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
thread_local int threads_of_call = 1;  // it stays 1 in the pool's threads

// The same split as torch's, on the OpenMP threads that torch itself uses. A second pool would
// compete with those, which spin for a while after each of torch's ops.
void openmp_parallel_for(int64_t count, int64_t grain, RangeCallback run, void* state) {
  const int64_t ranges =
      smaller<int64_t>(threads_of_call, ceil_div(count, larger<int64_t>(grain, 1)));
  const int64_t length = ceil_div(count, ranges);
  std::atomic<int64_t> taken{0};
  auto work = [&] {
    for (int64_t begin; (begin = taken.fetch_add(length)) < count;) {
      run(begin, smaller(begin + length, count), state);
    }
  };
  openmp_parallel([](void* body) { (*static_cast<decltype(work)*>(body))(); }, &work,
                  threads_of_call, 0);
}

InstructionSet detect_instruction_set() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    return InstructionSet::Portable;
  }
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  return wide ? InstructionSet::Avx512 : InstructionSet::Avx2;
#else
  return InstructionSet::Portable;
#endif
}

std::atomic<InstructionSet> chosen{detect_instruction_set()};

// Lets the tests reach every kernel. Returns the instruction set that is then in use.
int64_t limit_instruction_set(const Context&, int64_t highest) {
  TS3D_REQUIRE(highest >= 0);
  chosen = InstructionSet(smaller(highest, int64_t(detect_instruction_set())));
  return int64_t(chosen.load());
}
TS3D_EXPORT(limit_instruction_set);

}  // namespace

InstructionSet instruction_set() { return chosen; }

void set_thread_pool(void* torch_loop, void* openmp_region) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(torch_loop);
  openmp_parallel = reinterpret_cast<decltype(openmp_parallel)>(openmp_region);
}

void set_thread_count(int count) {
  threads_of_call = torch_parallel_for || openmp_parallel ? count : 1;
}

int thread_count() { return threads_of_call; }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  if (count <= grain || threads_of_call == 1) return body(0, count);
  struct Shared {
    const std::function<void(int64_t, int64_t)>& body;
    std::mutex mutex;
    std::exception_ptr failure;
  } shared{body, {}, {}};
  const RangeCallback run = [](int64_t begin, int64_t end, void* pointer) {
    Shared& shared = *static_cast<Shared*>(pointer);
    try {
      shared.body(begin, end);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(shared.mutex);
      shared.failure = std::current_exception();
    }
  };
  if (!torch_parallel_for) {
    openmp_parallel_for(count, grain, run, &shared);
  } else if (torch_parallel_for(0, count, grain, run, &shared) != 0) {
    throw std::runtime_error("torch's thread pool failed");
  }
  if (shared.failure) std::rethrow_exception(shared.failure);
}

bool runs_eagerly_on_gpu(const Context&) { return false; }

Ints run_on_device(const Export& function, Context context, const Argument* arguments) {
  return function.call(context, arguments);
}

}  // namespace ts3d
