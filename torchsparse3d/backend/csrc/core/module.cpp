// The CPython module. It is the one place where tensors become pointers.
#include "core/cpython.h"  // before any system header

#include <algorithm>
#include <new>

#include "core/dlpack.h"
#include "core/lender.h"

namespace ts3d {

std::vector<Export>& exports() {
  static std::vector<Export> all;
  return all;
}

Array borrow_scratch(const Context& context, int64_t bytes, Keep keep) {
  return context.lender->lend(context, bytes, keep);
}

namespace {

constexpr int kMaxParameters = 32;
constexpr int kNoDevice = -2;

const dlpack::Exchange* exchange = nullptr;
PyObject* as_bytes = nullptr;  // {"dtype": torch.uint8}

int read_sequence(PyObject* sequence, int64_t* values, int capacity) {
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

Array read_tensor(PyObject* tensor, int& device) {
  Array array;
  if (tensor == Py_None) return array;
  dlpack::Tensor view;
  if (exchange->view(tensor, &view)) throw PythonError();
  const bool on_host = view.device_type == dlpack::kCpu || view.device_type == dlpack::kPinned;
  require(TS3D_IS_CUDA ? view.device_type == dlpack::kCuda : on_host,
          "tensors are on different devices");
  if (TS3D_IS_CUDA) {
    require(device == kNoDevice || device == view.device, "tensors are on different GPUs");
    device = view.device;
  }
  require(view.dims <= Array::kMaxDims, "a tensor has too many dimensions");
  array.dtype = view.dtype();
  array.dims = view.dims;
  std::copy_n(view.shape, view.dims, array.shape);
  if (array.numel() == 0) return array;
  require(view.data != nullptr, "a tensor has no storage");
  require(view.is_contiguous(), "a tensor is not contiguous");
  array.data = view.data + view.byte_offset;
  return array;
}

std::vector<Array> read_tensors(PyObject* list, int& device) {
  require(PyList_Check(list), "expected a list of tensors");
  std::vector<Array> arrays(PyList_Size(list));
  for (size_t i = 0; i < arrays.size(); ++i)
    arrays[i] = read_tensor(PyList_GetItem(list, i), device);
  return arrays;
}

Owned new_bytes(PyObject* like, int64_t bytes, Array& view) {
  const Owned method = owned(PyObject_GetAttrString(like, "new_empty"));
  const Owned size = owned(Py_BuildValue("(L)", static_cast<long long>(bytes)));
  Owned tensor = owned(PyObject_Call(method.get(), size.get(), as_bytes));
  int device = kNoDevice;
  view = read_tensor(tensor.get(), device);
  return tensor;
}

PyObject* to_python(const Ints& result, Kind kind) {
  if (kind == Kind::None) Py_RETURN_NONE;
  if (kind == Kind::Integer) return PyLong_FromLongLong(result[0]);
  Owned tuple = owned(PyTuple_New(result.size));
  for (int i = 0; i < result.size; ++i) {
    PyTuple_SetItem(tuple.get(), i, owned(PyLong_FromLongLong(result[i])).release());
  }
  return tuple.release();
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

PyObject* convert_and_run(const Export& function, PyObject* const* args, Py_ssize_t count) {
  require(exchange != nullptr, "the module is not initialised");
  require(count == Py_ssize_t(function.parameters.size()) && count <= kMaxParameters,
          "wrong number of arguments");
  alignas(Argument) char storage[kMaxParameters * sizeof(Argument)];  // left uninitialised
  Argument* arguments = reinterpret_cast<Argument*>(storage);
  std::vector<std::vector<Array>> lists;
  int device = kNoDevice;
  PyObject* first_tensor = nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) {
    Argument& argument = arguments[i];
    switch (function.parameters[i]) {
      case Kind::Array:
        argument.array = read_tensor(args[i], device);
        if (argument.array && !first_tensor) first_tensor = args[i];
        break;
      case Kind::Arrays:
        lists.push_back(read_tensors(args[i], device));
        argument.arrays = {lists.back().data(), int(lists.back().size())};
        break;
      case Kind::Ints:
        argument.ints.size = read_sequence(args[i], argument.ints.values, Ints::kMaxSize);
        break;
      case Kind::Real:
        argument.real = checked(PyFloat_AsDouble(args[i]));
        break;
      default:
        argument.integer = checked(PyLong_AsLongLong(args[i]));
    }
  }
  Lender lender(new_bytes, first_tensor);
  Context context;
  context.lender = &lender;
  if (device >= 0) {
    context.device = device;
    if (exchange->current_stream(dlpack::kCuda, device, &context.stream)) throw PythonError();
  }
  Ints result;
  {
    WithoutGil released;
    lender.thread = released.state;
    result = run_on_device(function, context, arguments);
  }
  return to_python(result, function.result);
}

PyObject* call(PyObject* position, PyObject* const* args, Py_ssize_t count) {
  const Export& function = exports()[PyLong_AsSize_t(position)];
  try {
    return convert_and_run(function, args, count);
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_Format(PyExc_ValueError, "%s: %s", function.name, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s: %s", function.name, error.what());
  }
  return nullptr;
}

// initialize(exchange, as_bytes, *rest): torch's DLPack capsule, and the options of a uint8 tensor.
// Then on CUDA the most scratch memory to keep, and on the CPU torch's two thread functions.
PyObject* initialize(PyObject*, PyObject* args) {
  PyObject *capsule, *options;
  unsigned long long rest[2] = {};
  if (!PyArg_ParseTuple(args, TS3D_IS_CUDA ? "OOK" : "OOKK", &capsule, &options, rest, rest + 1))
    return nullptr;
  auto* found =
      static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  while (found && found->major != 1) found = found->older;
  if (!found || !found->view) {
    PyErr_SetString(PyExc_ImportError,
                    "this torch does not offer version 1 of the DLPack interface");
    return nullptr;
  }
  exchange = found;
  as_bytes = Py_NewRef(options);
#if TS3D_IS_CUDA
  Lender::largest_kept = rest[0];
#else
  set_thread_pool(reinterpret_cast<void*>(rest[0]), reinterpret_cast<void*>(rest[1]));
#endif
  Py_RETURN_NONE;
}

// Sets whether this thread's calls may keep scratch memory, and returns what was set before.
PyObject* keep_scratch(PyObject*, PyObject* allowed) {
  return PyBool_FromLong(std::exchange(Lender::may_keep, allowed == Py_True));
}

PyObject* drop_scratch(PyObject*, PyObject*) {
  Lender::drop_kept();
  Py_RETURN_NONE;
}

#define TS3D_STRING_(x) #x
#define TS3D_STRING(x) TS3D_STRING_(x)
#define TS3D_INIT_(name) PyInit_##name
#define TS3D_INIT(name) TS3D_INIT_(name)

PyObject* create_module() {
  static PyMethodDef methods[] = {{"initialize", initialize, METH_VARARGS, nullptr},
                                  {"keep_scratch", keep_scratch, METH_O, nullptr},
                                  {"drop_scratch", drop_scratch, METH_NOARGS, nullptr},
                                  {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, TS3D_STRING(TS3D_MODULE), nullptr, -1,
                                   methods};
  static std::vector<PyMethodDef> functions(exports().size());

  Owned module = owned(PyModule_Create(&definition));
  checked(PyModule_AddStringConstant(module.get(), "fingerprint", TS3D_FINGERPRINT));
  checked(PyModule_AddStringConstant(module.get(), "architectures", TS3D_ARCHITECTURES));
  for (size_t i = 0; i < functions.size(); ++i) {
    const char* name = exports()[i].name;
    functions[i] = {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)),
                    METH_FASTCALL, nullptr};
    const Owned position = owned(PyLong_FromSize_t(i));
    const Owned function = owned(PyCFunction_NewEx(&functions[i], position.get(), nullptr));
    checked(PyModule_AddObjectRef(module.get(), name, function.get()));
  }
  return module.release();
}

}  // namespace
}  // namespace ts3d

PyMODINIT_FUNC TS3D_INIT(TS3D_MODULE)() {
  try {
    return ts3d::create_module();
  } catch (const ts3d::PythonError&) {
    return nullptr;
  }
}
