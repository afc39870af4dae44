// How Python holds a program. The CPU module records it, and either module may run it.
#pragma once

#include "core/cpython.h"  // before any system header

#include "engine/program.h"

namespace ts3d::engine {

constexpr const char* kCapsuleName = "torchsparse3d.Program";

inline Program& program_in(PyObject* capsule) {
  return *static_cast<Program*>(checked(PyCapsule_GetPointer(capsule, kCapsuleName)));
}

inline Owned to_capsule(std::unique_ptr<Program> program) {
  const auto destroy = [](PyObject* capsule) {
    delete static_cast<Program*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  };
  Owned capsule = owned(PyCapsule_New(program.get(), kCapsuleName, destroy));
  program.release();
  return capsule;
}

// `convert` gives a new reference for each item.
template <typename Items, typename Convert>
Owned to_list(Items& items, Convert&& convert) {
  Owned list = owned(PyList_New(items.size()));
  for (size_t i = 0; i < items.size(); ++i)
    PyList_SetItem(list.get(), i, owned(convert(items[i])).release());
  return list;
}

}  // namespace ts3d::engine
