// The chamfer distance from the nearest distances, and the gradients of both.
#include "common/for_each.h"
#include "common/point_cloud.h"

#ifdef __CUDACC__
#include "cuda/block.cuh"
#endif

namespace ts3d::cloud {

// One cloud of each pair, with its points' nearest neighbours in the other.
template <typename T>
struct Matches {
  Clouds<T> clouds;
  const T* distances;      // [count, size], squared
  const int64_t* indices;  // [count, size]

  Matches(const Array& points, const Array& lengths, const Array& distances, const Array& indices)
      : clouds(points, lengths),
        distances(distances.as<T>({clouds.count, clouds.size})),
        indices(indices.optional<int64_t>({clouds.count, clouds.size})) {}

  // The part of the mean that comes from every `step`-th point.
  TS3D_HD double mean(int64_t cloud, bool euclidean, int first, int step) const {
    const int length = clouds.length(cloud);
    double sum = 0;
    for (int i = first; i < length; i += step) {
      const T distance = distances[cloud * clouds.size + i];
      sum += euclidean ? std::sqrt(distance) / 2 : distance;
    }
    return length ? sum / length : kInfinity<double>;
  }
};

#ifdef __CUDACC__
template <typename T>
__global__ void add_means(Matches<T> x, Matches<T> y, bool euclidean, T* out) {
  __shared__ double by_warp[32];
  const double own = warp_sum(x.mean(blockIdx.x, euclidean, threadIdx.x, blockDim.x) +
                              y.mean(blockIdx.x, euclidean, threadIdx.x, blockDim.x));
  if (lane_id() == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();
  const double total = warp_sum(lane_id() < blockDim.x / 32 ? by_warp[lane_id()] : 0.0);
  if (threadIdx.x == 0) out[blockIdx.x] = T(total);
}
#endif

void chamfer_distance(const Context& context, Array x_points, Array y_points, Array x_lengths,
                      Array y_lengths, Array x_distances, Array y_distances, bool euclidean,
                      Array out) {
  dispatch_real(x_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Matches<T> x(x_points, x_lengths, x_distances, {}),
        y(y_points, y_lengths, y_distances, {});
    x.clouds.require_like(y.clouds);
    T* values = out.as<T>({x.clouds.count});
#ifdef __CUDACC__
    const int threads = larger(x.clouds.size, y.clouds.size) > 1024 ? 1024 : 128;
    launch(context, add_means<T>, dim3(x.clouds.count), threads, 0, x, y, euclidean, values);
#else
    const auto add = [&](int64_t cloud) {
      values[cloud] = T(x.mean(cloud, euclidean, 0, 1) + y.mean(cloud, euclidean, 0, 1));
    };
    for_each(context, x.clouds.count, add, 1 + 32768 / (1 + int64_t(x.clouds.size)));
#endif
  });
}
TS3D_EXPORT(chamfer_distance);

// Each point is pulled towards its neighbour, and the neighbour towards it.
template <typename T>
struct Pulls {
  Matches<T> from;
  Clouds<T> to;
  const T* grads;  // [count, size] of the distances, or [count] of the chamfer distance
  bool per_pair, euclidean;
  T *from_grad, *to_grad;  // [count, size, dims]; null if not wanted

  // What multiplies (point - neighbour) in the point's gradient. A non-finite point gets NaN, so
  // that an overflow upstream reaches a gradient scaler.
  TS3D_HD T factor(int64_t cloud, int64_t row, bool matched) const {
    const T grad = grads[per_pair ? cloud : row], distance = from.distances[row];
    if (!matched) return distance != distance && grad != 0 && to.length(cloud) ? kNaN<T> : T(0);
    if (!per_pair) return 2 * grad;
    const T share = grad / from.clouds.length(cloud);
    if (!euclidean) return 2 * share;
    return distance > 0 ? share / (2 * std::sqrt(distance)) : T(0);
  }

  // Sets one coordinate of a point's gradient, or adds it to its neighbour's.
  TS3D_HD void apply(int64_t cloud, int64_t row, int d, bool on_neighbor) const {
    const int64_t index = from.indices[row], own = row * to.dims + d;
    const bool matched = uint64_t(index) < uint64_t(to.size);
    const int64_t other = (cloud * to.size + index) * to.dims + d;
    T pull = factor(cloud, row, matched);
    if (matched) pull *= from.clouds.points[own] - to.points[other];
    if (!on_neighbor) {
      from_grad[own] = pull;
    } else if (matched) {
#ifdef __CUDA_ARCH__
      atomicAdd(to_grad + other, -pull);
#else
      to_grad[other] -= pull;
#endif
    }
  }

  TS3D_HD int size(bool on_neighbor) const {
    return (on_neighbor ? to_grad : from_grad) ? from.clouds.size : 0;
  }
};

#ifdef __CUDACC__
// A thread a coordinate, so that the atomics of one point share a memory sector.
template <typename T, typename Index>
void apply_pulls(const Context& context, Pulls<T> x, Pulls<T> y, bool on_neighbor) {
  const Index x_size = x.size(on_neighbor), both = x_size + y.size(on_neighbor), dims = x.to.dims;
  const auto apply = TS3D_LAMBDA(int64_t task) {
    const Index point = Index(task) / dims, cloud = point / both, i = point % both;
    const int d = int(Index(task) % dims);
    if (i < x_size) {
      x.apply(cloud, int64_t(cloud) * x_size + i, d, on_neighbor);
    } else {
      y.apply(cloud, int64_t(cloud) * (both - x_size) + (i - x_size), d, on_neighbor);
    }
  };
  for_each(context, x.to.count * both * dims, apply);
}
#else
// A thread a cloud, which adds in a fixed order.
template <typename T, typename Index>
void apply_pulls(const Context& context, Pulls<T> x, Pulls<T> y, bool on_neighbor) {
  const auto apply = [&](int64_t task) {
    const Pulls<T>& side = task % 2 ? y : x;
    const int64_t cloud = task / 2, size = side.size(on_neighbor);
    for (int64_t row = cloud * size; row < (cloud + 1) * size; ++row) {
      for (int d = 0; d < side.to.dims; ++d) side.apply(cloud, row, d, on_neighbor);
    }
  };
  for_each(context, 2 * x.to.count, apply, 1 + 8192 / (1 + int64_t(x.to.size)));
}
#endif

// `x_grads` and `y_grads` are those of the two distances, or both that of the chamfer distance.
// Without `scatter`, the pulls on the neighbours are left for the caller to add.
void nn_distance_backward(const Context& context, Array x_points, Array y_points, Array x_lengths,
                          Array y_lengths, Array x_distances, Array x_indices, Array y_distances,
                          Array y_indices, Array x_grads, Array y_grads, bool euclidean,
                          bool scatter, Array x_out, Array y_out) {
  dispatch_real(x_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Matches<T> x(x_points, x_lengths, x_distances, x_indices);
    const Matches<T> y(y_points, y_lengths, y_distances, y_indices);
    x.clouds.require_like(y.clouds);
    TS3D_REQUIRE(x_indices && y_indices);
    const int64_t count = x.clouds.count, n = x.clouds.size, m = y.clouds.size;
    const int64_t dims = x.clouds.dims;
    const bool per_pair = x_grads.dims == 1;
    const auto grads = [&](const Array& array, int64_t size) {
      return per_pair ? array.as<T>({count}) : array.as<T>({count, size});
    };
    T *x_grad = x_out.optional<T>({count, n, dims}), *y_grad = y_out.optional<T>({count, m, dims});
    const Pulls<T> from_x{x, y.clouds, grads(x_grads, n), per_pair, euclidean, x_grad, y_grad};
    const Pulls<T> from_y{y, x.clouds, grads(y_grads, m), per_pair, euclidean, y_grad, x_grad};
    const auto apply =
        count * (n + m) * dims >> 32 ? apply_pulls<T, uint64_t> : apply_pulls<T, uint32_t>;
    apply(context, from_x, from_y, false);
    if (scatter) apply(context, from_x, from_y, true);
  });
}
TS3D_EXPORT(nn_distance_backward);

}  // namespace ts3d::cloud
