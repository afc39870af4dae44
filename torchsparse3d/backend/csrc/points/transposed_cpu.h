// A cloud in its own order, in blocks with one row an axis, so that the distances to a block
// vectorise. The points to skip are NaN.
#pragma once

#include <vector>

#include "points/point_cloud.h"

namespace ts3d::cloud {

constexpr int kBlock = 64;

template <typename T>
class Transposed {
 public:
  int blocks = 0;

  void load(const Clouds<T>& clouds, int64_t cloud) {
    dims_ = clouds.dims;
    blocks = int(ceil_div(clouds.length(cloud), kBlock));
    values_.assign(int64_t(blocks) * dims_ * kBlock, kNaN<T>);
    for (int i = 0; i < clouds.length(cloud); ++i) {
      if (!clouds.usable(cloud, i)) continue;
      T* column = &values_[int64_t(i / kBlock) * dims_ * kBlock + i % kBlock];
      for (int64_t d = 0; d < dims_; ++d) column[d * kBlock] = clouds.point(cloud, i)[d];
    }
  }

  void measure(int block, const T* point, T* __restrict distances) const {
    const T* row = &values_[int64_t(block) * dims_ * kBlock];
    for (int i = 0; i < kBlock; ++i) distances[i] = (row[i] - point[0]) * (row[i] - point[0]);
    for (int d = 1; d < dims_; ++d) {
      row += kBlock;
      for (int i = 0; i < kBlock; ++i) {
        distances[i] = std::fma(row[i] - point[d], row[i] - point[d], distances[i]);
      }
    }
  }

 private:
  int dims_ = 0;
  std::vector<T> values_;
};

}  // namespace ts3d::cloud
