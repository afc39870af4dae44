// Turns rows of seven numbers into boxes, and checks them on the way.
#pragma once

#include "boxes/box.h"
#include "core/host_sum.h"

namespace ts3d {

// Counts the boxes that are not finite, or whose batch index is not from 0 to `samples` - 1.
template <typename T>
HostSum fill_frames(const Context& context, const Array& boxes, const Array& frames,
                    const int64_t* batch = nullptr, uint64_t samples = kAnySample) {
  const T* rows = boxes.as<T>({frames.size(0), 7});
  Box<T>* out = boxes_of<T>(frames);
  const auto fill = TS3D_LAMBDA(int64_t i) {
    out[i] = Box<T>::from_row(rows + 7 * i);
    return !all_finite(rows + 7 * i, 7) || (batch && uint64_t(batch[i]) >= samples);
  };
  return HostSum(context, frames.size(0), fill);
}

}  // namespace ts3d
