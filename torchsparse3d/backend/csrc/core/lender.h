// The binding's side of scratch.h. Only module.cpp includes it.
#pragma once

#include "core/cpython.h"  // before any system header

#include <map>
#include <mutex>
#include <utility>

#include "core/scratch.h"
#include "core/tensors.h"

namespace ts3d {

// Lends one call its scratch memory. It is made and destroyed with the GIL, and lends without.
class CallLender : public Lender {
 public:
  static inline thread_local bool may_keep = true;

  explicit CallLender(PyObject* like) : like_(like) {}
  CallLender(const CallLender&) = delete;

  ~CallLender() {
    if (home_) {
      const std::lock_guard<std::mutex> lock(mutex_);
      std::swap(*home_, block_);
    }
    Py_XDECREF(block_.tensor);
  }

  Array lend(const Context& context, int64_t bytes, Keep keep) override {
    require(like_ && !block_.tensor, "a call with tensors may borrow scratch memory once");
    // A graph must own what it points to.
    if (keep == Keep::IfSmall && may_keep && bytes <= largest_kept &&
        runs_eagerly_on_gpu(context)) {
      // Taken out meanwhile, so that another thread's kernels cannot come between this call's.
      const std::lock_guard<std::mutex> lock(mutex_);
      home_ = &kept_[{context.device, context.stream}];
      std::swap(*home_, block_);
    }
    if (!block_.tensor || block_.view.numel() < bytes) renew(bytes);
    return block_.view;
  }

  static void drop_kept() {
    std::vector<Owned> dropped;
    const std::lock_guard<std::mutex> lock(mutex_);
    for (auto& [stream, block] : kept_) dropped.emplace_back(std::exchange(block, {}).tensor);
  }

 private:
  struct Block {
    PyObject* tensor = nullptr;
    Array view;
  };

  void renew(int64_t bytes) {
    const WithGil held;
    Py_XDECREF(std::exchange(block_, {}).tensor);
    block_.tensor = new_tensor(like_, DType::UInt8, {bytes}, block_.view).release();
  }

  static inline std::mutex mutex_;
  // One block for each device and stream, whose launches are in order.
  static inline std::map<std::pair<int, void*>, Block> kept_;

  PyObject* like_;
  Block block_;
  Block* home_ = nullptr;
};

}  // namespace ts3d
