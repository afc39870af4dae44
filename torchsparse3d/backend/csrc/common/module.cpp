// The CPython module. It is the one place where tensors become pointers: it reads them through
// their Python attributes, so it depends on no torch header, library or version.
#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <memory>
#include <new>

#include "common/binding.h"

namespace ts3d {

std::vector<Export>& exports() {
  static std::vector<Export> all;
  return all;
}

namespace {

constexpr int kMaxParameters = 32;
constexpr int kNoDevice = -2;

struct PythonError {};  // the exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

Owned owned(PyObject* object) {
  if (!object) throw PythonError();
  return Owned(object);
}

template <typename T>
T checked(T value) {
  if (PyErr_Occurred()) throw PythonError();
  return value;
}

struct {
  PyObject *data_ptr, *dtype, *shape, *is_contiguous, *is_right_device, *get_device;
} names;
PyObject* dtypes = nullptr;
PyObject* current_stream = nullptr;

Owned attribute(PyObject* object, PyObject* name) { return owned(PyObject_GetAttr(object, name)); }

Owned method(PyObject* object, PyObject* name) {
  return owned(PyObject_CallMethodObjArgs(object, name, nullptr));
}

int read_sequence(PyObject* sequence, int64_t* values, int capacity) {
  const bool is_tuple = PyTuple_Check(sequence);
  const Py_ssize_t size = checked(is_tuple ? PyTuple_Size(sequence) : PyList_Size(sequence));
  require(size <= capacity, "a shape or tuple is too long");
  for (Py_ssize_t i = 0; i < size; ++i) {
    PyObject* item = is_tuple ? PyTuple_GetItem(sequence, i) : PyList_GetItem(sequence, i);
    values[i] = checked(PyLong_AsLongLong(item));
  }
  return int(size);
}

Array read_tensor(PyObject* tensor, int& device) {
  Array array;
  if (tensor == Py_None) return array;
  require(attribute(tensor, names.is_right_device).get() == Py_True,
          "tensors are on different devices");
  if (TS3D_IS_CUDA) {
    const int index = int(checked(PyLong_AsLong(method(tensor, names.get_device).get())));
    require(device == kNoDevice || device == index, "tensors are on different GPUs");
    device = index;
  }
  require(method(tensor, names.is_contiguous).get() == Py_True, "a tensor is not contiguous");
  const Owned dtype = attribute(tensor, names.dtype);
  for (int i = 0; i < int(DType::Unknown) && array.dtype == DType::Unknown; ++i) {
    if (PyTuple_GetItem(dtypes, i) == dtype.get()) array.dtype = DType(i);
  }
  array.dims = read_sequence(attribute(tensor, names.shape).get(), array.shape, Array::kMaxDims);
  array.data = checked(PyLong_AsVoidPtr(method(tensor, names.data_ptr).get()));
  require(array.data || array.numel() == 0, "a tensor has no storage");
  return array;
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
  require(dtypes != nullptr, "the module is not initialised");
  require(count == Py_ssize_t(function.parameters.size()) && count <= kMaxParameters,
          "wrong number of arguments");
  alignas(Argument) char storage[kMaxParameters * sizeof(Argument)];  // left uninitialised
  Argument* arguments = reinterpret_cast<Argument*>(storage);
  int device = kNoDevice;
  for (Py_ssize_t i = 0; i < count; ++i) {
    Argument& argument = arguments[i];
    switch (function.parameters[i]) {
      case Kind::Array:
        argument.array = read_tensor(args[i], device);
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
  Context context;
  if (device >= 0) {
    const Owned index = owned(PyLong_FromLong(device));
    const Owned stream = owned(PyObject_CallFunctionObjArgs(current_stream, index.get(), nullptr));
    context.device = device;
    context.stream = checked(PyLong_AsVoidPtr(stream.get()));
  }
  Ints result;
  {
    WithoutGil released;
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

// initialize(dtypes, hooks): `hooks` is the stream getter on CUDA, and two addresses on the CPU.
PyObject* initialize(PyObject*, PyObject* args) {
  PyObject *types, *hooks;
  if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &types, &hooks)) return nullptr;
#if TS3D_IS_CUDA
  current_stream = Py_NewRef(hooks);
#else
  unsigned long long parallel_for, thread_count;
  if (!PyArg_ParseTuple(hooks, "KK", &parallel_for, &thread_count)) return nullptr;
  set_thread_pool(reinterpret_cast<void*>(parallel_for), reinterpret_cast<void*>(thread_count));
#endif
  dtypes = Py_NewRef(types);
  Py_RETURN_NONE;
}

#define TS3D_STRING_(x) #x
#define TS3D_STRING(x) TS3D_STRING_(x)
#define TS3D_INIT_(name) PyInit_##name
#define TS3D_INIT(name) TS3D_INIT_(name)

PyObject* create_module() {
  static PyMethodDef methods[] = {{"initialize", initialize, METH_VARARGS, nullptr}, {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, TS3D_STRING(TS3D_MODULE), nullptr, -1,
                                   methods};
  static std::vector<PyMethodDef> functions(exports().size());

  const auto intern = [](const char* name) {
    return owned(PyUnicode_InternFromString(name)).release();
  };
  names = {intern("data_ptr"),
           intern("dtype"),
           intern("shape"),
           intern("is_contiguous"),
           intern(TS3D_IS_CUDA ? "is_cuda" : "is_cpu"),
           intern("get_device")};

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
