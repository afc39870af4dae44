// The CPU module's link to torch's thread pool, its watch for Ctrl-C, and its choice of instruction
// set.
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

#include "core/binding.h"
#include "core/parallel.h"

namespace ts3d {
namespace {

using RangeCallback = void (*)(int64_t, int64_t, void*);
int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, RangeCallback, void*) = nullptr;
void (*openmp_parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
thread_local int threads_of_call = 1;  // it stays 1 in the pool's threads

using Clock = std::chrono::steady_clock;
using Body = std::function<void(int64_t, int64_t)>;
constexpr std::chrono::milliseconds kSignalInterval(100);
thread_local Clock::time_point next_signal_check;
thread_local const std::atomic<bool>* loop_has_failed = nullptr;

// Only there does Python run signal handlers. A daemon thread must not take the GIL during exit.
bool is_main_thread() {
#ifdef __APPLE__
  return pthread_main_np();
#else
  return syscall(SYS_gettid) == getpid();
#endif
}

void run_in_slices(const Body& body, int64_t begin, int64_t end, int64_t grain) {
  const int64_t slice = 4 * std::clamp<int64_t>(grain, 1, end);
  for (; end - begin > slice; begin += slice) {
    body(begin, begin + slice);
    check_interrupt();
  }
  body(begin, end);
}

// What the threads of a `parallel_for` share.
struct Loop {
  const Body& body;
  const int64_t grain;
  std::atomic<int64_t> left;
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> has_failed{false};
  std::exception_ptr failure{};

  template <typename Work>
  void attempt(const Work& work) {
    const auto* outer = std::exchange(loop_has_failed, &has_failed);
    try {
      work();
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
    loop_has_failed = outer;
  }

  void run(int64_t begin, int64_t end) {
    attempt([&] { run_in_slices(body, begin, end, grain); });
    left -= end - begin;
  }

  // The caller waits for the others here, because at the pool's barrier it would see no signal.
  void watch() {
    if (std::this_thread::get_id() != caller) return;
    attempt([&] {
      for (const auto start = Clock::now(); left > 0; check_interrupt()) {
        const Clock::duration nap = (Clock::now() - start) / 64;
        if (nap < std::chrono::microseconds(100)) {
          std::this_thread::yield();
        } else {
          std::this_thread::sleep_for(smaller<Clock::duration>(nap, kSignalInterval / 10));
        }
      }
    });
  }
};

// The same split as torch's, on the OpenMP threads that torch itself uses. A second pool would
// compete with those, which spin for a while after each of torch's ops.
void openmp_parallel_for(int64_t count, Loop& loop) {
  const int64_t ranges =
      smaller<int64_t>(threads_of_call, ceil_div(count, larger<int64_t>(loop.grain, 1)));
  const int64_t length = ceil_div(count, ranges);
  std::atomic<int64_t> taken{0};
  auto work = [&] {
    for (int64_t begin; (begin = taken.fetch_add(length)) < count;) {
      loop.run(begin, smaller(begin + length, count));
    }
    loop.watch();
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

void check_interrupt() {
  if (loop_has_failed && *loop_has_failed) throw std::runtime_error("another thread failed");
  if (Clock::now() < next_signal_check) return;
  if (is_main_thread()) run_signal_handlers();
  next_signal_check = Clock::now() + kSignalInterval;
}

void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  if (count <= grain || threads_of_call == 1) return run_in_slices(body, 0, count, grain);
  Loop loop{body, grain, count};
  // torch gives each thread one range.
  const RangeCallback run = [](int64_t begin, int64_t end, void* shared) {
    static_cast<Loop*>(shared)->run(begin, end);
    static_cast<Loop*>(shared)->watch();
  };
  if (!torch_parallel_for) {
    openmp_parallel_for(count, loop);
  } else if (torch_parallel_for(0, count, grain, run, &loop) != 0) {
    throw std::runtime_error("torch's thread pool failed");
  }
  if (loop.failure) std::rethrow_exception(loop.failure);
}

bool runs_eagerly_on_gpu(const Context&) { return false; }

void run_on_device(Context context, const std::function<void(const Context&)>& body) {
  next_signal_check = Clock::now() + kSignalInterval;  // a short call is never cut in two
  body(context);
}

}  // namespace ts3d
