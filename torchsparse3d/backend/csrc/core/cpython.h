// What the files that talk to CPython share.
#pragma once

#define Py_LIMITED_API 0x030A0000
#include <Python.h>

#include <memory>

#include "core/array.h"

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

}  // namespace ts3d
