// A point in a stream, which the host or another stream can wait for.
#pragma once

#include "core/launch.cuh"

namespace ts3d {

class Event {
 public:
  Event() { check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record(const Context& context) { check_cuda(cudaEventRecord(event_, stream_of(context))); }
  void synchronize() const { check_cuda(cudaEventSynchronize(event_)); }

  // Later work on the context's stream waits for it.
  void hold_back(const Context& context) const {
    check_cuda(cudaStreamWaitEvent(stream_of(context), event_));
  }

 private:
  cudaEvent_t event_;
};

}  // namespace ts3d
