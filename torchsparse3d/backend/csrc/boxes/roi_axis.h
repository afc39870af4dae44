// The rules of RoIPool and RoIAlign along one axis, in float64 and exact integers. Only the
// last steps to a float32 weight are in float32, since most cards have little float64.
#pragma once

#include "boxes/roi_kernels.h"
#include "core/any_floats.h"

namespace ts3d {

// Mirrored in backend/roi.py. Up to here the products of lengths and bin numbers fit in int64.
constexpr double kFarthestCorner = double(int64_t(1) << 40);

// Both ends are included.
template <typename T>
struct Span {
  T first, last;
};

// Turns the corners of RoIs [count, 7] into cells.
struct RoiScaling {
  int64_t count, samples;
  AnyFloats rois;
  double scales[3];
  double* scaled;

  RoiScaling(const Array& rois, int64_t samples, double scale_0, double scale_1, double scale_2,
             const Array& scaled)
      : count(rois.size(0)),
        samples(samples),
        rois(rois, 7 * count),
        scales{scale_0, scale_1, scale_2},
        scaled(scaled.as<double>({count, 7})) {
    TS3D_REQUIRE(samples <= INT32_MAX);
  }

  // The RoI's sample, or -1 if there is none such or a corner is not finite or too far.
  TS3D_HD int64_t scale(int64_t roi) const {
    const double sample = scaled[7 * roi] = rois.get<double>(7 * roi);
    bool valid = sample >= 0 && sample < samples && sample == std::floor(sample);
    for (int i = 0; i < 6; ++i) {
      const double corner = rois.get<double>(7 * roi + 1 + i) * scales[i % 3];
      scaled[7 * roi + 1 + i] = corner;
      valid &= magnitude(corner) <= kFarthestCorner;
    }
    return valid ? int64_t(sample) : -1;
  }
};

// Axis-aligned RoIs, already scaled, and what to do with them.
struct RoiGrids {
  int64_t count;
  const double* rows;  // [count, 7]: batch, low corner, high corner
  int bins[3], bin_count;
  int64_t shape[3];  // -1 for unbounded space
  bool interpolated, aligned;
  int sampling_ratio;

  // `settings` is the output size, the input's shape, interpolated, aligned and sampling_ratio.
  RoiGrids(const Array& rois, const Ints& settings)
      : count(rois.size(0)),
        rows(rois.as<double>({count, 7})),
        bins{int(settings[0]), int(settings[1]), int(settings[2])},
        bin_count(checked_bins(settings, count)),
        shape{settings[3], settings[4], settings[5]},
        interpolated(settings[6]),
        aligned(settings[7]),
        sampling_ratio(int(settings[8])) {
    TS3D_REQUIRE(settings[8] <= 1024);
  }

  TS3D_HD double sample(int64_t roi) const { return rows[7 * roi]; }
  TS3D_HD double low(int64_t roi, int axis) const { return bounded(rows[7 * roi + 1 + axis]); }
  TS3D_HD double high(int64_t roi, int axis) const { return bounded(rows[7 * roi + 4 + axis]); }

 private:
  static TS3D_HD double bounded(double corner) {
    return magnitude(corner) <= kFarthestCorner ? corner : 0;
  }
};

class PoolAxis {
 public:
  TS3D_HD PoolAxis(const RoiGrids& grids, int64_t roi, int axis)
      : start_(int64_t(std::round(grids.low(roi, axis)))),
        length_(larger<int64_t>(int64_t(std::round(grids.high(roi, axis))) - start_ + 1, 1)),
        bins_(grids.bins[axis]) {}

  TS3D_HD Span<int64_t> cells_of(int bin) const {
    return {start_ + bin * length_ / bins_, start_ + ceil_div((bin + 1) * length_, bins_) - 1};
  }

  TS3D_HD Span<int> bins_near(int64_t cell) const {
    const int64_t offset = cell - start_;
    if (offset < 0 || offset >= length_) return {0, -1};
    return {int(quotient(offset * bins_, length_)),
            int(quotient((offset + 1) * bins_ - 1, length_))};
  }

  template <typename Real>
  TS3D_HD Real weight(int, int64_t) const {
    return 1;
  }

 private:
  int64_t start_, length_, bins_;
};

// Trilinear weights are a product over the axes, and so are their sums over a bin's samples.
class AlignAxis {
 public:
  static constexpr double kReach = 1.001;  // of a sample, in cells, with room for rounding

  TS3D_HD AlignAxis(const RoiGrids& grids, int64_t roi, int axis)
      : bins_(grids.bins[axis]), size_(double(grids.shape[axis])) {
    const double length = grids.high(roi, axis) - grids.low(roi, axis);
    start_ = grids.low(roi, axis) - (grids.aligned ? 0.5 : 0);
    bin_size_ = (grids.aligned ? length : larger(length, 1.0)) / bins_;
    samples_ = grids.sampling_ratio > 0 ? grids.sampling_ratio : std::ceil(bin_size_);
    share_ = samples_ < 1 ? 0 : 1 / samples_;
    bins_per_cell_ = 1 / bin_size_;
    near_samples_ = samples_ >= 1 && samples_ <= 4 && magnitude(bin_size_) <= 8 ? int(samples_) : 0;
    near_step_ = near_samples_ ? float(bin_size_ * share_) : 0;
    last_cell_ = int(smaller<int64_t>(grids.shape[axis] - 1, INT32_MAX));
  }

  // Whether later bins lie at lower cells.
  TS3D_HD bool reversed() const { return bin_size_ < 0; }

  // For bounded space only.
  TS3D_HD Span<int64_t> cells_of(int bin) const {
    if (samples_ < 1) return {0, -1};
    const double a = position(bin, 0), b = position(bin, samples_ - 1);
    const double low = smaller(a, b), high = larger(a, b);
    if (high < -1 || low > size_) return {0, -1};
    return {int64_t(clamped(low, 0.0, size_ - 1)), int64_t(std::ceil(larger(high, 0.0)))};
  }

  // Includes every bin that gives the cell any weight.
  TS3D_HD Span<int> bins_near(int64_t cell) const {
    if (samples_ < 1) return {0, -1};
    const Span<double> near = steps_near(cell, start_, bins_per_cell_, bins_);
    return {int(near.first), int(near.last)};
  }

  template <typename Real>
  TS3D_HD Real weight(int bin, int64_t cell) const {
    const bool is_inner = last_cell_ < 0 || (cell > 0 && cell < last_cell_);
    if (std::is_same_v<Real, double> || !near_samples_ || !is_inner) {
      return Real(exact_weight(bin, cell));
    }
    // Measured from the cell, a small bin's samples are small numbers, which float32 holds well.
    const float first = float(start_ + bin * bin_size_ - double(cell));
    float sum = 0;
    for (int sample = 0; sample < near_samples_; ++sample) {
      sum += relu(1 - magnitude(first + (sample + 0.5f) * near_step_));
    }
    return sum / near_samples_;
  }

 private:
  TS3D_HD double exact_weight(int bin, int64_t cell) const {
    Span<double> near = {0, samples_ - 1};
    if (samples_ > 4) {
      near = steps_near(cell, start_ + bin * bin_size_, bins_per_cell_ * samples_, samples_);
    }
    double sum = 0;
    for (double sample = near.first; sample <= near.last; ++sample) {
      double at = position(bin, sample);
      if (size_ >= 0) {
        if (at < -1 || at > size_) continue;
        at = clamped(at, 0.0, size_ - 1);
      }
      sum += relu(1 - magnitude(at - double(cell)));
    }
    return sum * share_;
  }

  TS3D_HD double position(int bin, double sample) const {
    return start_ + (bin + (sample + 0.5) * share_) * bin_size_;
  }

  // Which of `count` equal steps from `start` come within a cell's reach.
  static TS3D_HD Span<double> steps_near(int64_t cell, double start, double per_cell,
                                         double count) {
    if (std::isinf(per_cell)) return {0, magnitude(cell - start) <= kReach ? count - 1 : -1};
    const double a = (cell - kReach - start) * per_cell, b = (cell + kReach - start) * per_cell;
    return {clamped(std::floor(smaller(a, b)), 0.0, count),
            clamped(std::floor(larger(a, b)), -1.0, count - 1)};
  }

  int bins_, last_cell_;
  int near_samples_;  // 0 unless a bin is small and has few samples
  float near_step_;
  double size_, start_, bin_size_, bins_per_cell_, samples_, share_;
};

}  // namespace ts3d
