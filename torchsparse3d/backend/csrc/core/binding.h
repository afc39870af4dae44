// Exports C++ functions to Python without any Python header in the kernel's own file.
//
//   void scale(const Context& context, Array x, double factor, Array out) { ... }
//   TS3D_EXPORT(scale);
//
// Parameters are Array, Arrays, Ints, int64_t, double or bool. The result is void, int64_t or Ints.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "core/array.h"

namespace ts3d {

class Lender;

// Where a call runs: the device of its tensors, and torch's current stream there.
struct Context {
  int device = -1;
  void* stream = nullptr;
  int multiprocessors = 0;
  int capability = 0;        // 90 for sm_90
  Lender* lender = nullptr;  // see scratch.h
};

// A list of tensors.
struct Arrays {
  const Array* at;
  int size;
};

struct Argument {
  Array array;
  Arrays arrays;
  Ints ints;
  int64_t integer;
  double real;
};

enum class Kind { None, Array, Arrays, Ints, Integer, Real };

struct Export {
  const char* name;
  std::vector<Kind> parameters;
  Kind result;
  Ints (*call)(const Context&, const Argument*);
};

std::vector<Export>& exports();

// Runs `body` with the context's device current. Each module has its own definition.
void run_on_device(Context context, const std::function<void(const Context&)>& body);

// False on the CPU, and while a CUDA graph is recorded. Each module has its own definition.
bool runs_eagerly_on_gpu(const Context& context);

// In the CPU module only. The addresses of `torch_parallel_for` and `GOMP_parallel` may be null.
void set_thread_pool(void* torch_loop, void* openmp_region);
void set_thread_count(int count);  // for this thread's calls

namespace detail {

template <typename T>
constexpr Kind kind_of() {
  if (std::is_same_v<T, Array>) return Kind::Array;
  if (std::is_same_v<T, Arrays>) return Kind::Arrays;
  if (std::is_same_v<T, Ints>) return Kind::Ints;
  if (std::is_same_v<T, double>) return Kind::Real;
  return std::is_void_v<T> ? Kind::None : Kind::Integer;
}

template <typename T>
T unpack(const Argument& argument) {
  if constexpr (std::is_same_v<T, Array>) {
    return argument.array;
  } else if constexpr (std::is_same_v<T, Arrays>) {
    return argument.arrays;
  } else if constexpr (std::is_same_v<T, Ints>) {
    return argument.ints;
  } else if constexpr (std::is_same_v<T, double>) {
    return argument.real;
  } else {
    static_assert(std::is_same_v<T, int64_t> || std::is_same_v<T, bool>);
    return T(argument.integer);
  }
}

template <auto function, typename Result, typename... Parameters, size_t... i>
Ints invoke(const Context& context, const Argument* arguments, std::index_sequence<i...>) {
  if constexpr (std::is_void_v<Result>) {
    function(context, unpack<Parameters>(arguments[i])...);
    return Ints();
  } else {
    return Ints{function(context, unpack<Parameters>(arguments[i])...)};
  }
}

template <auto function, typename Result, typename... Parameters>
bool add_export(const char* name, Result (*)(const Context&, Parameters...)) {
  exports().push_back({name,
                       {kind_of<Parameters>()...},
                       kind_of<Result>(),
                       [](const Context& context, const Argument* arguments) {
                         return invoke<function, Result, Parameters...>(
                             context, arguments, std::index_sequence_for<Parameters...>{});
                       }});
  return true;
}

}  // namespace detail
}  // namespace ts3d

#define TS3D_EXPORT(function) \
  static const bool exported_##function = ::ts3d::detail::add_export<function>(#function, function)
