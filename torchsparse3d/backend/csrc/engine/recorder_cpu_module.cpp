// The Python types of the recorder and of its pending values. The ops are in ops_cpu.h.
#include "core/cpython.h"  // before any system header

#include "engine/layers_cpu.h"

namespace ts3d {
namespace {

using Method = Owned (*)(PyObject* recorder, PyObject* const* args);

template <Owned (Op::*op)(PyObject* const*)>
Owned run_op(PyObject* recorder, PyObject* const* args) {
  return (Op(recorder).*op)(args);
}

template <Method body, int kArguments>
PyObject* call_method(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  return with_python_errors("recording", [&]() -> PyObject* {
    require(count == kArguments, "wrong number of arguments");
    try {
      return body(self, args).release();
    } catch (const Refusal&) {
      Py_RETURN_NONE;
    }
  });
}

template <Method body, int kArguments>
PyMethodDef method(const char* name) {
  const auto function = reinterpret_cast<void*>(call_method<body, kArguments>);
  return {name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, nullptr};
}

template <Owned (Op::*body)(PyObject* const*), int kArguments>
PyMethodDef op(const char* name) {
  return method<run_op<body>, kArguments>(name);
}

// Ends the open program. Returns the fields of `Recorded` in engine/run.py, or None.
PyObject* end_program(PyObject* self, PyObject*) {
  return with_python_errors("end_program", [&]() -> PyObject* {
    RecorderObject& recorder = *reinterpret_cast<RecorderObject*>(self);
    const std::unique_ptr<Record> record(std::exchange(recorder.record, nullptr));
    if (!record) Py_RETURN_NONE;
    ++recorder.generation;
    const auto slot_of = [](PyObject* pending) { return int(value_of(pending).slot); };
    return record->finish(slot_of).release();
  });
}

Owned may_skip_layer(PyObject*, PyObject* const* args) {
  return Owned(PyBool_FromLong(may_skip(attributes_of(args[0]).get()) && !has_global_hooks()));
}

PyObject* is_open(PyObject* self, void*) {
  return PyBool_FromLong(reinterpret_cast<RecorderObject*>(self)->record != nullptr);
}

PyObject* generation(PyObject* self, void*) {
  return PyLong_FromLongLong(reinterpret_cast<RecorderObject*>(self)->generation);
}

int initialize(PyObject* self, PyObject* args, PyObject*) {
  long long start_after;
  int watches_torch;
  if (!PyArg_ParseTuple(args, "Lp", &start_after, &watches_torch)) return -1;
  reinterpret_cast<RecorderObject*>(self)->watches_torch = watches_torch;
  reinterpret_cast<RecorderObject*>(self)->start_after = start_after;
  return 0;
}

void free_object(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  reinterpret_cast<freefunc>(PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

void destroy(PyObject* self) {
  delete reinterpret_cast<RecorderObject*>(self)->record;
  free_object(self);
}

Owned make_recorder_type() {
  static PyMethodDef methods[] = {op<&Op::convolve, 6>("convolve"),
                                  op<&Op::multiply, 5>("multiply"),
                                  op<&Op::max_pool, 2>("max_pool"),
                                  op<&Op::normalize, 3>("normalize"),
                                  op<&Op::normalize_as_torch, 9>("normalize_as_torch"),
                                  method<add_layer, 5>("add_layer"),
                                  method<add_container, 4>("add_container"),
                                  op<&Op::relu, 2>("relu"),
                                  op<&Op::activate, 4>("activate"),
                                  op<&Op::add, 3>("add"),
                                  op<&Op::concatenate, 1>("concatenate"),
                                  op<&Op::derive, 4>("add_derived"),
                                  {"end_program", end_program, METH_NOARGS, nullptr},
                                  method<may_skip_layer, 1>("may_skip"),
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

const ValueObject& as_value(PyObject* self) { return *reinterpret_cast<ValueObject*>(self); }

template <PyObject* ValueObject::* field>
PyObject* get_object(PyObject* self, void*) {
  return Py_NewRef(as_value(self).*field);
}

template <int64_t ValueObject::* field>
PyObject* get_integer(PyObject* self, void*) {
  return PyLong_FromLongLong(as_value(self).*field);
}

PyObject* get_rows(PyObject* self, void*) {
  const int64_t rows = as_value(self).rows;
  return rows == kNone ? Py_NewRef(Py_None) : PyLong_FromLongLong(rows);
}

PyObject* get_dtype(PyObject* self, void*) {
  return Py_NewRef(PyTuple_GetItem(torch.dtypes, int(as_value(self).dtype)));
}

void destroy_value(PyObject* self) {
  Py_XDECREF(as_value(self).recorder);
  Py_XDECREF(as_value(self).sites);
  free_object(self);
}

Owned make_value_type() {
  static PyGetSetDef properties[] = {{"recorder", get_object<&ValueObject::recorder>},
                                     {"sites", get_object<&ValueObject::sites>},
                                     {"generation", get_integer<&ValueObject::generation>},
                                     {"channels", get_integer<&ValueObject::channels>},
                                     {"device", get_integer<&ValueObject::device>},
                                     {"rows", get_rows},
                                     {"dtype", get_dtype},
                                     {}};
  static PyType_Slot slots[] = {
      {Py_tp_getset, properties}, {Py_tp_dealloc, reinterpret_cast<void*>(destroy_value)}, {}};
  static PyType_Spec spec = {"torchsparse3d.Value", sizeof(ValueObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  return owned(PyType_FromSpec(&spec));
}

}  // namespace

// Takes a dict with the fields of `given`, and returns the base class of recorders.
PyObject* set_up_recorder(PyObject*, PyObject* dict) {
  return with_python_errors("set_up_recorder", [&] {
#define TS3D_TAKE(name) given.name = owned(PyMapping_GetItemString(dict, #name)).release()
    TS3D_TAKE(tensor_type), TS3D_TAKE(parameter_type), TS3D_TAKE(pending_type),
        TS3D_TAKE(pointwise);
    TS3D_TAKE(global_hooks), TS3D_TAKE(is_grad_enabled), TS3D_TAKE(is_in_inference);
    TS3D_TAKE(has_dispatch_mode), TS3D_TAKE(current_stream), TS3D_TAKE(is_autocast_enabled);
    TS3D_TAKE(autocast_dtype), TS3D_TAKE(uses_tf32), TS3D_TAKE(has_cuda), TS3D_TAKE(held_kinds);
    TS3D_TAKE(edit_count), TS3D_TAKE(has_saved_tensor_hooks), TS3D_TAKE(weak_reference_count);
    given.value_type = make_value_type().release();
    return make_recorder_type().release();
  });
}

}  // namespace ts3d
