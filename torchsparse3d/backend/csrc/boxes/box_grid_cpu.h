// Finds the boxes near a place, in a time that does not grow with the scene.
//
// A box is listed in each cell that it touches, of a hashed grid whose cells are as large as most
// boxes. Those that are much larger go to a further grid of their own, and so on. A search may also
// give boxes that are not near, so its caller still tests each.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "boxes/box.h"
#include "core/interrupt.h"

namespace ts3d {

// Bounds on the three axes, within one sample or group.
struct Extent {
  int64_t sample;
  double low[3], high[3];

  // It has room for the rounding of the exact tests, and for the margin of `holds`.
  template <typename T>
  static Extent of(const Box<T>& box, int64_t sample) {
    const double a = magnitude(box.half_x), b = magnitude(box.half_y),
                 slack = (a + b) / 1000 + 2e-5;
    const double c = magnitude(box.cos), s = magnitude(box.sin);
    const double x = a * c + b * s + slack, y = a * s + b * c + slack, z = 1.001 * box.half_z;
    return {sample, {box.x - x, box.y - y, box.z - z}, {box.x + x, box.y + y, box.z + z}};
  }
};

class BoxGrid {
  static constexpr int kMostCells = 64, kMostLevels = 8;

 public:
  // The boxes that may hold a point, with the `screen` of RoiRange.
  struct Candidates {
    struct List {
      const int32_t *next, *end;
    } lists[kMostLevels];  // none is empty
    int count = 0;

    template <typename IsNear, typename Visit>
    void screen(IsNear&& is_near, Visit&& visit) {
      while (count > 0) {
        List* lowest = lists;
        for (int i = 1; i < count; ++i) {
          if (*lists[i].next < *lowest->next) lowest = lists + i;
        }
        const int32_t box = *lowest->next++;
        if (lowest->next == lowest->end) *lowest = lists[--count];
        if (is_near(box) && !visit(box)) return;
      }
    }
  };

  // Fits the grids to the boxes, and lists none of them yet.
  explicit BoxGrid(std::vector<Extent> extents) : extents_(std::move(extents)) {
    std::vector<int32_t> left(extents_.size());
    std::iota(left.begin(), left.end(), 0);
    while (!left.empty()) {
      // The last grid has a single cell, which takes anything.
      Level& level = levels_.emplace_back();
      if (levels_.size() < kMostLevels) level.fit(extents_, left);
      const auto rest = std::remove_if(left.begin(), left.end(),
                                       [&](int32_t box) { return level.takes(extents_[box]); });
      while ((int64_t(1) << level.bits) < 4 * (left.end() - rest)) ++level.bits;
      level.buckets.resize(size_t(1) << level.bits);
      left.erase(rest, left.end());
    }
  }

  // Lists all of `count` boxes, so that `at` gives them in rising order.
  template <typename ExtentOf>
  static BoxGrid of_all(int64_t count, ExtentOf extent_of) {
    std::vector<Extent> extents(count);
    for (int64_t box = 0; box < count; ++box) extents[box] = extent_of(box);
    BoxGrid grid(std::move(extents));
    for (int32_t box = 0; box < count; ++box) grid.insert(box);
    return grid;
  }

  void insert(int32_t box) {
    if (box % 4096 == 0) check_interrupt();
    const Extent& extent = extents_[box];
    Level* level = levels_.data();
    while (!level->takes(extent)) ++level;
    level->members.push_back(box);
    level->any_cell(extent, [&](size_t bucket) {
      std::vector<int32_t>& boxes = level->buckets[bucket];
      if (boxes.empty() || boxes.back() != box) boxes.push_back(box);
      return false;
    });
  }

  template <typename T>
  Candidates at(int64_t sample, const T* point) const {
    Candidates found;
    for (const Level& level : levels_) {
      const size_t bucket = level.bucket(sample, level.cell(point[0], 0), level.cell(point[1], 1),
                                         level.cell(point[2], 2));
      const std::vector<int32_t>& boxes = level.buckets[bucket];
      if (!boxes.empty()) found.lists[found.count++] = {&boxes.front(), &boxes.back() + 1};
    }
    return found;
  }

  // Whether a listed box that may touch `box` passes the test. Some are tested more than once.
  template <typename Test>
  bool any_near(int32_t box, Test test) const {
    return std::any_of(levels_.begin(), levels_.end(), [&](const Level& level) {
      if (level.cells(extents_[box]) >= level.members.size()) {
        return std::any_of(level.members.begin(), level.members.end(), test);
      }
      return level.any_cell(extents_[box], [&](size_t bucket) {
        return std::any_of(level.buckets[bucket].begin(), level.buckets[bucket].end(), test);
      });
    });
  }

 private:
  struct Level {
    double scale[3] = {};  // cells a unit of length
    int bits = 1;
    std::vector<std::vector<int32_t>> buckets;
    std::vector<int32_t> members;

    // Makes a cell as wide as nine in ten of a sample of the boxes.
    void fit(const std::vector<Extent>& extents, const std::vector<int32_t>& boxes) {
      for (int axis = 0; axis < 3; ++axis) {
        std::vector<double> widths;
        for (size_t i = 0; i < boxes.size(); i += 1 + boxes.size() / 128) {
          const Extent& extent = extents[boxes[i]];
          widths.push_back(smaller(1e300, larger(1e-300, extent.high[axis] - extent.low[axis])));
        }
        const auto wide = widths.begin() + widths.size() * 9 / 10;
        std::nth_element(widths.begin(), wide, widths.end());
        scale[axis] = 1 / *wide;
      }
    }

    // It never falls as the position rises, which is all that a search relies on.
    int64_t cell(double position, int axis) const {
      constexpr double kFar = 0x1p40;
      return scale[axis] ? int64_t(kFar + smaller(kFar, larger(-kFar, position * scale[axis]))) : 0;
    }

    size_t bucket(uint64_t sample, uint64_t x, uint64_t y, uint64_t z) const {
      return (sample * 0x9e3779b97f4a7c15 + x * 0xd1b54a32d192ed03 + y * 0xabc98388fb8fac03 +
              z * 0x8cb92ba72f3d8dd7) >>
             (64 - bits);
    }

    double cells(const Extent& extent) const {
      double count = 1;
      for (int axis = 0; axis < 3; ++axis) {
        count *=
            larger<int64_t>(cell(extent.high[axis], axis) - cell(extent.low[axis], axis), 0) + 1;
      }
      return count;
    }

    bool takes(const Extent& extent) const { return cells(extent) <= kMostCells; }

    template <typename Test>
    bool any_cell(const Extent& extent, Test test) const {
      int64_t low[3], high[3];
      for (int a = 0; a < 3; ++a)
        low[a] = cell(extent.low[a], a), high[a] = cell(extent.high[a], a);
      for (int64_t x = low[0]; x <= high[0]; ++x) {
        for (int64_t y = low[1]; y <= high[1]; ++y) {
          for (int64_t z = low[2]; z <= high[2]; ++z) {
            if (test(bucket(extent.sample, x, y, z))) return true;
          }
        }
      }
      return false;
    }
  };

  std::vector<Extent> extents_;
  std::vector<Level> levels_;
};

}  // namespace ts3d
