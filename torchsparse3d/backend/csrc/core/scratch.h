// Memory that a call needs only for its own kernels. It comes from torch's allocator.
#pragma once

#include "core/binding.h"

namespace ts3d {

// Allocating costs the host as much as a launch, so a small block is kept for the stream's next
// call. `Keep::No` is for what would then add to the peak memory of the layers that follow.
enum class Keep { IfSmall, No };

class Lender {
 public:
  static inline int64_t largest_kept = 0;

  // A uint8 array of at least `bytes`. A call may borrow once, on the thread that it came in on.
  virtual Array lend(const Context& context, int64_t bytes, Keep keep) = 0;
};

// Calls `lay_out(Workspace&)` twice, to measure and then on scratch memory, and returns its result.
template <typename LayOut>
auto in_scratch(const Context& context, LayOut&& lay_out, Keep keep = Keep::IfSmall) {
  Workspace measured;
  lay_out(measured);
  Workspace space(context.lender->lend(context, measured.used(), keep));
  return lay_out(space);
}

}  // namespace ts3d
