// How the recorder's ops read Python's objects. Only recorder_cpu_module.cpp includes it.
#pragma once

#include "core/cpython.h"  // before any system header

#include "engine/record.h"

namespace ts3d {
namespace {

using namespace engine;

#define TS3D_NAME(name)                           \
  ([] {                                           \
    static PyObject* const kept = interned(name); \
    return kept;                                  \
  }())

// What `set_up_recorder` was given. These references are never dropped.
struct {
  PyObject *tensor_type, *parameter_type, *held_kinds, *pending_type, *value_type, *pointwise,
      *global_hooks;
  PyObject *is_grad_enabled, *is_in_inference, *has_dispatch_mode, *has_saved_tensor_hooks;
  PyObject *current_stream, *weak_reference_count;
  PyObject *is_autocast_enabled, *autocast_dtype, *uses_tf32, *has_cuda, *edit_count;
} given;

// What the recorder knows of a pending tensor: `Value` in _pending.py.
struct ValueObject {
  PyObject_HEAD PyObject *recorder, *sites;
  int64_t generation, rows, channels, slot, device;
  DType dtype;
};

struct RecorderObject {
  PyObject_HEAD Record* record;  // null between programs
  int64_t generation;            // how many programs have ended
  bool watches_torch;
  int64_t start_after;  // on CUDA, a program runs once it has this many convolutions
};

struct Refusal {};  // the op returns None

void refuse_unless(bool condition) {
  if (!condition) throw Refusal();
}

Owned attribute(PyObject* object, PyObject* name) { return owned(PyObject_GetAttr(object, name)); }
int64_t integer(PyObject* object) { return checked(PyLong_AsLongLong(object)); }
bool is_true(PyObject* object) { return checked(PyObject_IsTrue(object)); }
bool ask(PyObject* function) { return is_true(owned(PyObject_CallNoArgs(function)).get()); }

PyObject* item(PyObject* dict, PyObject* name) {
  PyObject* found = checked(PyDict_GetItemWithError(dict, name));
  refuse_unless(found);
  return found;
}

double real(PyObject* number) {
  refuse_unless(PyFloat_Check(number) || PyLong_Check(number));
  return checked(PyFloat_AsDouble(number));
}

Ints read_window(PyObject* window) {
  Ints flat;
  for (int part = 0; part < 4; ++part)
    flat.size += read_sequence(checked(PyTuple_GetItem(window, part)), flat.values + flat.size, 3);
  return flat;
}

Ints read_bounds(PyObject* shape) {
  Ints bounds{0, 0, 0};
  if (shape != Py_None) read_sequence(shape, bounds.values, 3);
  return bounds;
}

SitesFacts read_sites(PyObject* sites) {
  SitesFacts facts{attribute(sites, TS3D_NAME("coords")), attribute(sites, TS3D_NAME("count"))};
  const Owned index = attribute(sites, TS3D_NAME("built_index"));
  const Owned limits = attribute(sites, TS3D_NAME("limits"));
  const bool has_index = index.get() != Py_None;
  facts.words = Owned(Py_NewRef(has_index ? checked(PyTuple_GetItem(index.get(), 0)) : Py_None));
  facts.is_sorted = has_index && !is_true(checked(PyTuple_GetItem(index.get(), 1)));
  facts.shape = read_bounds(checked(PyTuple_GetItem(limits.get(), 0)));
  facts.rows = integer(attribute(sites, TS3D_NAME("rows")).get());
  PyObject* batch_size = checked(PyTuple_GetItem(limits.get(), 1));
  facts.batch_size = batch_size == Py_None ? kNone : integer(batch_size);
  return facts;
}

PyObject* type_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }

ValueObject& value_of(PyObject* pending) {
  const Owned value = owned(PyObject_GenericGetAttr(pending, TS3D_NAME("_value")));
  TS3D_REQUIRE(type_of(value.get()) == given.value_type);
  return *reinterpret_cast<ValueObject*>(value.get());  // the tensor holds it
}

// A real, floating-point tensor that its device's kernels can read.
struct Operand : Array {
  int device;
  bool is_contiguous;

  explicit Operand(PyObject* tensor) {
    refuse_unless(type_of(tensor) == given.tensor_type || type_of(tensor) == given.parameter_type);
    detail::TensorFacts facts;
    try {
      facts = detail::facts_of(tensor);
    } catch (const PythonError&) {  // it has no storage, or another layout
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
      PyErr_Clear();
      throw Refusal();
    } catch (const std::invalid_argument&) {
      throw Refusal();
    }
    refuse_unless(facts.is_ours || (facts.is_cuda && given.has_cuda == Py_True));
    static_cast<Array&>(*this) = facts.array;
    device = facts.is_cuda ? facts.device : -1;
    is_contiguous = facts.is_contiguous || numel() == 0;
    refuse_unless(dtype <= DType::Float64 && (facts.is_cuda || dtype >= DType::Float32));
  }
};

struct Features {
  Owned tensor, sites;  // `sites` is None if they are unknown
  int slot = kNone;     // of pending ones
  int64_t rows, channels;
  DType dtype;
  int device;
  int64_t edits = 0;  // of real ones

  bool is_pending() const { return slot != kNone; }
};

}  // namespace
}  // namespace ts3d
