// What the files that talk to CPython share.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <memory>
#include <new>

#include "core/array.h"

// One build serves every Python from 3.10, whichever headers it saw. Those of 3.12 and later take
// these objects for immortal and return them without a reference, which older Pythons then lose.
// Those of 3.13 and later also break the "#" formats of PyArg_ParseTuple and its kin: use none.
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

namespace ts3d {

struct PythonError {};  // the exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

inline Owned owned(PyObject* object) {
  if (!object) throw PythonError();
  return Owned(object);
}

template <typename T>
T checked(T value) {
  if (PyErr_Occurred()) throw PythonError();
  return value;
}

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

struct WithGil {
  PyGILState_STATE before = PyGILState_Ensure();
  ~WithGil() { PyGILState_Release(before); }
};

// The result of `body()`, or null with a Python exception that starts with `name`.
template <typename Body>
PyObject* with_python_errors(const char* name, Body&& body) {
  try {
    return body();
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_Format(PyExc_ValueError, "%s: %s", name, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_Format(PyExc_RuntimeError, "%s: %s", name, error.what());
  }
  return nullptr;
}

// A name to keep in a static variable.
inline PyObject* interned(const char* name) {
  return owned(PyUnicode_InternFromString(name)).release();
}

inline Owned to_tuple(const Ints& values) {
  Owned tuple = owned(PyTuple_New(values.size));
  for (int i = 0; i < values.size; ++i) {
    PyTuple_SetItem(tuple.get(), i, owned(PyLong_FromLongLong(values[i])).release());
  }
  return tuple;
}

}  // namespace ts3d
