// The Python types of the recorder and of its pending values. The ops are in ops_cpu.h.
#include "core/cpython.h"  // before any system header

#include "engine/ops_cpu.h"

namespace ts3d {
namespace {

template <PyObject* (Op::*method)(PyObject* const*), int kArguments>
PyObject* call_op(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return with_python_errors("recording", [&]() -> PyObject* {
    require(count == kArguments, "wrong number of arguments");
    try {
      return (Op(self).*method)(args);
    } catch (const Refusal&) {
      Py_RETURN_NONE;
    }
  });
}

template <PyObject* (Op::*method)(PyObject* const*), int kArguments>
PyMethodDef op(const char* name) {
  const auto function = reinterpret_cast<void*>(call_op<method, kArguments>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

// Ends the open program. Returns the fields of `Recorded` in engine/run.py, or None.
PyObject* end_program(PyObject* self, PyObject*) {
  return with_python_errors("end_program", [&]() -> PyObject* {
    RecorderObject& recorder = *reinterpret_cast<RecorderObject*>(self);
    const std::unique_ptr<Record> record(std::exchange(recorder.record, nullptr));
    if (!record) Py_RETURN_NONE;
    ++recorder.generation;
    const auto slot_of = [](PyObject* pending) {
      const Owned value = owned(PyObject_GenericGetAttr(pending, TS3D_NAME("_value")));
      return int(integer(PyTuple_GetItem(value.get(), kSlot)));
    };
    return record->finish(slot_of).release();
  });
}

PyObject* may_skip_layer(PyObject*, PyObject* layer) {
  return with_python_errors("may_skip", [&] { return PyBool_FromLong(may_skip(layer)); });
}

PyObject* is_open(PyObject* self, void*) {
  return PyBool_FromLong(reinterpret_cast<RecorderObject*>(self)->record != nullptr);
}

PyObject* generation(PyObject* self, void*) {
  return PyLong_FromLongLong(reinterpret_cast<RecorderObject*>(self)->generation);
}

int initialize(PyObject* self, PyObject* args, PyObject*) {
  long long start_after;
  if (!PyArg_ParseTuple(args, "L", &start_after)) return -1;
  reinterpret_cast<RecorderObject*>(self)->start_after = start_after;
  return 0;
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete reinterpret_cast<RecorderObject*>(self)->record;
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

Owned make_recorder_type() {
  static PyMethodDef methods[] = {op<&Op::convolve, 6>("convolve"),
                                  op<&Op::multiply, 5>("multiply"),
                                  op<&Op::normalize, 4>("normalize"),
                                  op<&Op::normalize_as_torch, 9>("normalize_as_torch"),
                                  op<&Op::add_layers, 6>("add_layers"),
                                  op<&Op::relu, 2>("relu"),
                                  op<&Op::activate, 4>("activate"),
                                  op<&Op::add, 3>("add"),
                                  op<&Op::concatenate, 1>("concatenate"),
                                  op<&Op::derive, 4>("add_derived"),
                                  {"end_program", end_program, METH_NOARGS, nullptr},
                                  {"may_skip", may_skip_layer, METH_O, nullptr},
                                  {}};
  static PyGetSetDef properties[] = {{"is_open", is_open}, {"generation", generation}, {}};
  static PyType_Slot slots[] = {{Py_tp_methods, methods},
                                {Py_tp_getset, properties},
                                {Py_tp_new, reinterpret_cast<void*>(PyType_GenericNew)},
                                {Py_tp_init, reinterpret_cast<void*>(initialize)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                                {}};
  static PyType_Spec spec = {"torchsparse3d.NativeRecorder", sizeof(RecorderObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return owned(PyType_FromSpec(&spec));
}

Owned make_value_type() {
  static PyStructSequence_Field fields[] = {{"recorder"}, {"generation"}, {"slot"},
                                            {"rows"},     {"channels"},   {"dtype"},
                                            {"sites"},    {"device"},     {}};
  static PyStructSequence_Desc description = {"torchsparse3d.Value", nullptr, fields, kFields};
  return owned(reinterpret_cast<PyObject*>(PyStructSequence_NewType(&description)));
}

}  // namespace

// Takes a dict with the fields of `given`, and returns the base class of recorders.
PyObject* set_up_recorder(PyObject*, PyObject* dict) {
  return with_python_errors("set_up_recorder", [&] {
#define TS3D_TAKE(name) given.name = owned(PyMapping_GetItemString(dict, #name)).release()
    TS3D_TAKE(tensor_type), TS3D_TAKE(parameter_type), TS3D_TAKE(pending_type),
        TS3D_TAKE(pointwise);
    TS3D_TAKE(global_hooks), TS3D_TAKE(is_grad_enabled), TS3D_TAKE(is_in_inference);
    TS3D_TAKE(must_run_plainly), TS3D_TAKE(current_stream), TS3D_TAKE(is_autocast_enabled);
    TS3D_TAKE(autocast_dtype), TS3D_TAKE(uses_tf32), TS3D_TAKE(has_cuda), TS3D_TAKE(norm_type);
    TS3D_TAKE(edit_count);
    given.value_type = make_value_type().release();
    return make_recorder_type().release();
  });
}

}  // namespace ts3d
