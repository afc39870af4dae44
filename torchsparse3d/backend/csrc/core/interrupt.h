// Lets Ctrl-C stop a long call on the CPU.
#pragma once

#include "core/scalar.h"

namespace ts3d {

#ifdef __CUDACC__
TS3D_HD void check_interrupt() {}
#else
// On the main thread this runs Python's signal handlers ten times a second, and throws if one
// raises. On the pool's threads it throws once their loop has failed. `parallel_for` and
// `parallel_tasks` call it between items; a kernel calls it where one item can take long.
void check_interrupt();
#endif

// Needs no GIL, and throws PythonError. Defined in module.cpp.
void run_signal_handlers();

}  // namespace ts3d
