// How the files that talk to CPython read a tensor, make one, and learn where a call runs.
// Their names end in module.cpp, for which the build adds Python's headers and TS3D_IS_CUDA.
// All of it needs the GIL. Without torch's DLPack exchange it uses tensors' Python attributes.
#pragma once

#include "core/cpython.h"  // before any system header

#include <algorithm>

#include "core/binding.h"
#include "core/dlpack.h"

namespace ts3d {

constexpr int kNoDevice = -2;

// What the module's `initialize` was given. These references are never dropped.
struct Torch {
  const dlpack::Exchange* exchange = nullptr;  // null if this torch has none
  PyObject* dtypes = nullptr;                  // a tuple, in the order of DType
  PyObject* current_stream = nullptr;          // CUDA: from a device's index to a handle
  PyObject* thread_count = nullptr;            // CPU: torch.get_num_threads
};
inline Torch torch;

inline int read_sequence(PyObject* sequence, int64_t* values, int capacity) {
  const bool is_tuple = PyTuple_Check(sequence);
  require(is_tuple || PyList_Check(sequence), "expected a tuple of integers");
  const Py_ssize_t size = is_tuple ? PyTuple_Size(sequence) : PyList_Size(sequence);
  require(size <= capacity, "a tuple is too long");
  for (Py_ssize_t i = 0; i < size; ++i) {
    PyObject* item = is_tuple ? PyTuple_GetItem(sequence, i) : PyList_GetItem(sequence, i);
    values[i] = checked(PyLong_AsLongLong(item));
  }
  return int(size);
}

namespace detail {

struct TensorFacts {
  Array array;
  bool is_ours;  // on the kind of device that this module serves
  bool is_cuda, is_contiguous;
  int device;
};

inline TensorFacts facts_by_exchange(PyObject* tensor) {
  dlpack::Tensor view;
  if (torch.exchange->view(tensor, &view)) throw PythonError();
  require(view.dims <= Array::kMaxDims, "a tensor has too many dimensions");
  Array array{view.data ? view.data + view.byte_offset : nullptr, view.dtype(), view.dims};
  std::copy_n(view.shape, view.dims, array.shape);
  const bool on_host = view.device_type == dlpack::kCpu || view.device_type == dlpack::kPinned;
  const bool is_ours = TS3D_IS_CUDA ? view.device_type == dlpack::kCuda : on_host;
  return {array, is_ours, view.device_type == dlpack::kCuda, view.is_contiguous(), view.device};
}

inline TensorFacts facts_by_attributes(PyObject* tensor) {
  static PyObject *const is_cuda = interned("is_cuda"), *const is_cpu = interned("is_cpu"),
                         *const shape = interned("shape"), *const dtype = interned("dtype"),
                         *const data_ptr = interned("data_ptr"),
                         *const is_contiguous = interned("is_contiguous"),
                         *const get_device = interned("get_device");
  const auto get = [&](PyObject* name) { return owned(PyObject_GetAttr(tensor, name)); };
  const auto call = [&](PyObject* name) {
    return owned(PyObject_CallMethodObjArgs(tensor, name, nullptr));
  };
  Array array;
  const Owned sizes = get(shape), type = get(dtype);
  require(checked(PyObject_Size(sizes.get())) <= Array::kMaxDims,
          "a tensor has too many dimensions");
  array.dims = read_sequence(sizes.get(), array.shape, Array::kMaxDims);
  for (int i = 0; i < int(DType::Unknown); ++i) {
    if (PyTuple_GetItem(torch.dtypes, i) == type.get()) array.dtype = DType(i);
  }
  array.data = checked(PyLong_AsVoidPtr(call(data_ptr).get()));
  const bool on_cuda = get(is_cuda).get() == Py_True;
  const bool is_ours = TS3D_IS_CUDA ? on_cuda : !on_cuda && get(is_cpu).get() == Py_True;
  const int device = on_cuda ? int(checked(PyLong_AsLong(call(get_device).get()))) : -1;
  return {array, is_ours, on_cuda, call(is_contiguous).get() == Py_True, device};
}

inline TensorFacts facts_of(PyObject* tensor) {
  return torch.exchange ? facts_by_exchange(tensor) : facts_by_attributes(tensor);
}

}  // namespace detail

// The view of a contiguous tensor, or of None. `device` starts as kNoDevice; on CUDA it becomes
// the first tensor's, which the later ones must share.
inline Array read_tensor(PyObject* tensor, int& device) {
  if (tensor == Py_None) return Array();
  detail::TensorFacts facts = detail::facts_of(tensor);
  require(facts.is_ours, "tensors are on different devices");
  if (TS3D_IS_CUDA) {
    require(device == kNoDevice || device == facts.device, "tensors are on different GPUs");
    device = facts.device;
  }
  if (facts.array.numel() == 0) {
    facts.array.data = nullptr;
  } else {
    require(facts.array.data != nullptr, "a tensor has no storage");
    require(facts.is_contiguous, "a tensor is not contiguous");
  }
  return facts.array;
}

// An uninitialised tensor on the device of `like`, and its view.
inline Owned new_tensor(PyObject* like, DType dtype, const Ints& shape, Array& view) {
  static PyObject *const new_empty = interned("new_empty"), *const keyword = interned("dtype");
  const Owned method = owned(PyObject_GetAttr(like, new_empty));
  // torch reads separate sizes in half the time of a tuple of them.
  const Owned arguments = shape.size ? to_tuple(shape) : owned(Py_BuildValue("(())"));
  const Owned options = owned(PyDict_New());
  checked(
      PyDict_SetItem(options.get(), keyword, checked(PyTuple_GetItem(torch.dtypes, int(dtype)))));
  Owned tensor = owned(PyObject_Call(method.get(), arguments.get(), options.get()));
  int device = kNoDevice;
  view = read_tensor(tensor.get(), device);
  return tensor;
}

// Where a call on the `device` that `read_tensor` found runs: on torch's current stream there, or
// on as many CPU threads as torch uses. Every call into kernels starts with this.
inline Context current_context([[maybe_unused]] int device) {
  Context context;
#if TS3D_IS_CUDA
  if (device < 0) return context;
  context.device = device;
  if (torch.exchange) {
    if (torch.exchange->current_stream(dlpack::kCuda, device, &context.stream)) throw PythonError();
  } else {
    const Owned handle = owned(PyObject_CallFunction(torch.current_stream, "i", device));
    context.stream = checked(PyLong_AsVoidPtr(handle.get()));
  }
#else
  const Owned count = owned(PyObject_CallNoArgs(torch.thread_count));
  set_thread_count(int(checked(PyLong_AsLong(count.get()))));
#endif
  return context;
}

}  // namespace ts3d
