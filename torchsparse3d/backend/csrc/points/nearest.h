// The results of a nearest-neighbour search, and the search by brute force.
#pragma once

#include "core/binding.h"
#include "points/point_cloud.h"

namespace ts3d::cloud {

// The neighbours of x in y and, given y's outputs, those of y in x. Brute force without the bytes
// for the trees. Large clouds on the GPU come with their orders. Each module has its own
// definition.
void nearest(const Context& context, Array x_points, Array y_points, Array x_lengths,
             Array y_lengths, Array x_order, Array y_order, Array bytes, Array x_distances,
             Array x_indices, Array y_distances, Array y_indices);

// Neighbours are ranked by distance, then by index, so no result depends on the order of a search.
template <typename T, typename Index>
TS3D_HD bool is_closer(T distance, Index index, T other_distance, Index other_index) {
  return (distance < other_distance) | ((distance == other_distance) & (index < other_index));
}

// The k closest points offered so far, as a heap with the farthest of them in slot 0.
template <typename T>
struct NeighborHeap {
  T* distances;
  int64_t* indices;
  int k;

  TS3D_HD void clear() const {
    for (int i = 0; i < k; ++i) set(i, kInfinity<T>, kNoPoint);
  }

  TS3D_HD void replace_farthest(T distance, int64_t index) const { sift(k, distance, index); }

  // Nearest first. It is no heap afterwards.
  TS3D_HD void sort() const {
    for (int size = k - 1; size > 0; --size) {
      const T distance = distances[size];
      const int64_t index = indices[size];
      set(size, distances[0], indices[0]);
      sift(size, distance, index);
    }
  }

 private:
  TS3D_HD void set(int slot, T distance, int64_t index) const {
    distances[slot] = distance;
    indices[slot] = index;
  }

  TS3D_HD void sift(int size, T distance, int64_t index) const {
    int slot = 0;
    for (int child = 1; child < size; child = 2 * slot + 1) {
      const int next = child + 1;
      if (next < size) {
        child += is_closer(distances[child], indices[child], distances[next], indices[next]);
      }
      if (!is_closer(distance, index, distances[child], indices[child])) break;
      set(slot, distances[child], indices[child]);
      slot = child;
    }
    set(slot, distance, index);
  }
};

template <typename T>
struct Search {
  Clouds<T> queries, targets;
  int k;
  T* distances;      // [count, queries, k]
  int64_t* indices;  // [count, queries, k]

  // The outputs may leave out their last dimension when k is 1.
  Search(const Clouds<T>& queries, const Clouds<T>& targets, const Array& distances,
         const Array& indices)
      : queries(queries),
        targets(targets),
        k(distances.dims == 3 ? int(smaller(distances.size(2), kMaxPoints)) : 1),
        distances(distances.as<T>()),
        indices(indices.as<int64_t>()) {
    queries.require_like(targets);
    const int64_t slots = queries.count * queries.size * k;
    require(k > 0 && distances.numel() == slots && indices.numel() == slots,
            "an output has the wrong shape");
  }

  TS3D_HD NeighborHeap<T> row(int64_t cloud, int query) const {
    const int64_t offset = (cloud * queries.size + query) * k;
    return {distances + offset, indices + offset, k};
  }

  // Padding reads 0, a non-finite query NaN and a missing neighbour inf, each with index -1.
  TS3D_HD void write(int64_t cloud, int query, int rank, bool usable, T distance,
                     int64_t index) const {
    const NeighborHeap<T> out = row(cloud, query);
    out.distances[rank] = usable ? distance : query < queries.length(cloud) ? kNaN<T> : T(0);
    out.indices[rank] = usable && index != kNoPoint ? index : -1;
  }

  TS3D_HD void write(int64_t cloud, int query, bool usable, const NeighborHeap<T>& heap) const {
    heap.sort();
    for (int rank = 0; rank < k; ++rank) {
      write(cloud, query, rank, usable, heap.distances[rank], heap.indices[rank]);
    }
  }
};

// Any number of dimensions. Several targets share each read of the query, and their sums overlap.
template <typename T>
TS3D_HD void search_all_targets(const Search<T>& search, int64_t cloud, int query,
                                const NeighborHeap<T>& heap) {
  constexpr int kAtOnce = 8;
  const bool usable = search.queries.usable(cloud, query);
  const int length = usable ? search.targets.length(cloud) : 0, dims = search.queries.dims;
  const T* point = search.queries.point(cloud, query);
  T farthest = kInfinity<T>;
  heap.clear();
  for (int first = 0; first < length; first += kAtOnce) {
    const T* targets[kAtOnce];
    T sums[kAtOnce] = {};
    for (int i = 0; i < kAtOnce; ++i) {
      targets[i] = search.targets.point(cloud, smaller(first + i, length - 1));
    }
    for (int d = 0; d < dims; ++d) {
      for (int i = 0; i < kAtOnce; ++i) {
        const T difference = point[d] - targets[i][d];
        sums[i] = std::fma(difference, difference, sums[i]);
      }
    }
    for (int i = 0; i < kAtOnce; ++i) {
      if (!(sums[i] <= farthest) || first + i >= length) continue;
      if (sums[i] == farthest && (heap.indices[0] != kNoPoint || !is_finite(targets[i], dims))) {
        continue;
      }
      heap.replace_farthest(sums[i], first + i);
      farthest = heap.distances[0];
    }
  }
  search.write(cloud, query, usable, heap);
}

}  // namespace ts3d::cloud
