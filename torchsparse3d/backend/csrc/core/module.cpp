// The CPython module. It turns the arguments of each exported function into C++ values.
#include "core/cpython.h"  // before any system header

#include "core/interrupt.h"
#include "core/lender.h"
#include "core/tensors.h"

namespace ts3d {

std::vector<Export>& exports() {
  static std::vector<Export> all;
  return all;
}

// In engine/.
PyObject* set_up_recorder(PyObject*, PyObject* dict);
PyObject* describe_segment(PyObject*, PyObject* args);
PyObject* run_program(PyObject*, PyObject* args);
PyObject* run_segment_backward(PyObject*, PyObject* args);

void run_signal_handlers() {
  const WithGil held;
  if (PyErr_CheckSignals()) throw PythonError();
}

namespace {

constexpr int kMaxParameters = 32;

std::vector<Array> read_tensors(PyObject* list, int& device) {
  require(PyList_Check(list), "expected a list of tensors");
  std::vector<Array> arrays(PyList_Size(list));
  for (size_t i = 0; i < arrays.size(); ++i)
    arrays[i] = read_tensor(PyList_GetItem(list, i), device);
  return arrays;
}

PyObject* to_python(const Ints& result, Kind kind) {
  if (kind == Kind::None) Py_RETURN_NONE;
  if (kind == Kind::Integer) return PyLong_FromLongLong(result[0]);
  return to_tuple(result).release();
}

PyObject* convert_and_run(const Export& function, PyObject* const* args, Py_ssize_t count) {
  require(torch.dtypes != nullptr, "the module is not initialised");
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
  CallLender lender(first_tensor);
  Context context = current_context(device);
  context.lender = &lender;
  Ints result;
  {
    const WithoutGil released;
    run_on_device(context, [&](const Context& own) { result = function.call(own, arguments); });
  }
  return to_python(result, function.result);
}

PyObject* call(PyObject* position, PyObject* const* args, Py_ssize_t count) {
  const Export& function = exports()[PyLong_AsSize_t(position)];
  return with_python_errors(function.name, [&] { return convert_and_run(function, args, count); });
}

// Version 1 of the interface in torch's DLPack capsule, if there is one.
const dlpack::Exchange* exchange_in(PyObject* capsule) {
  const char* name = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule, name)) return nullptr;
  auto* found = static_cast<const dlpack::Exchange*>(PyCapsule_GetPointer(capsule, name));
  while (found && found->major != 1) found = found->older;
  return found && found->view ? found : nullptr;
}

// CUDA: initialize(capsule, dtypes, current_stream, most scratch memory to keep).
// CPU: initialize(capsule, dtypes, thread_count, the two addresses of `set_thread_pool`).
PyObject* initialize(PyObject*, PyObject* args) {
  PyObject *capsule, *dtypes, *function;
  unsigned long long rest[2] = {};
  if (!PyArg_ParseTuple(args, TS3D_IS_CUDA ? "OOOK" : "OOOKK", &capsule, &dtypes, &function, rest,
                        rest + 1))
    return nullptr;
  torch.exchange = exchange_in(capsule);
  torch.dtypes = Py_NewRef(dtypes);
#if TS3D_IS_CUDA
  torch.current_stream = Py_NewRef(function);
  Lender::largest_kept = rest[0];
#else
  torch.thread_count = Py_NewRef(function);
  set_thread_pool(reinterpret_cast<void*>(rest[0]), reinterpret_cast<void*>(rest[1]));
#endif
  Py_RETURN_NONE;
}

// Sets whether this thread's calls may keep scratch memory, and returns what was set before.
PyObject* keep_scratch(PyObject*, PyObject* allowed) {
  return PyBool_FromLong(std::exchange(CallLender::may_keep, allowed == Py_True));
}

PyObject* drop_scratch(PyObject*, PyObject*) {
  CallLender::drop_kept();
  Py_RETURN_NONE;
}

#define TS3D_STRING_(x) #x
#define TS3D_STRING(x) TS3D_STRING_(x)
#define TS3D_INIT_(name) PyInit_##name
#define TS3D_INIT(name) TS3D_INIT_(name)

PyObject* create_module() {
  static PyMethodDef methods[] = {
      {"initialize", initialize, METH_VARARGS, nullptr},
      {"keep_scratch", keep_scratch, METH_O, nullptr},
      {"drop_scratch", drop_scratch, METH_NOARGS, nullptr},

#if !TS3D_IS_CUDA
      {"set_up_recorder", set_up_recorder, METH_O, nullptr},
#endif
      {"describe_segment", describe_segment, METH_VARARGS, nullptr},
      {"run_program", run_program, METH_VARARGS, nullptr},
      {"run_segment_backward", run_segment_backward, METH_VARARGS, nullptr},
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
