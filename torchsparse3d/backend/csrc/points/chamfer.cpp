// The chamfer distance, and the gradients of it and of the nearest distances. At the usual sizes
// the host's time outweighs the GPU's, so the search, the means and their reduction are one call.
#include <numeric>

#include "core/for_each.h"
#include "points/nearest.h"

#ifdef __CUDACC__
#include "core/block.cuh"
#endif

namespace ts3d::cloud {

// Cuts a flat tensor into x's part `[count, n]` and y's `[count, m]`.
template <typename T>
std::pair<Array, Array> split(const Array& flat, int64_t count, int64_t n, int64_t m) {
  T* elements = flat.as<T>({count * (n + m)});
  return {{elements, flat.dtype, 2, {count, n}}, {elements + count * n, flat.dtype, 2, {count, m}}};
}

template <typename T>
struct Distances {
  Clouds<T> clouds;
  const T* squared;  // [count, size]

  // The part of the mean that comes from every `step`-th point.
  TS3D_HD double mean(int64_t cloud, bool euclidean, int first, int step) const {
    const int length = clouds.length(cloud);
    double sum = 0;
    for (int i = first; i < length; i += step) {
      const T distance = squared[cloud * clouds.size + i];
      sum += euclidean ? std::sqrt(distance) / 2 : distance;
    }
    return length ? sum / length : kInfinity<double>;
  }
};

#ifdef __CUDACC__
// Unlike block_sum it subtracts nothing, so an inf stays one.
__device__ __forceinline__ double sum_over_block(double own) {
  __shared__ double by_warp[32];
  own = warp_sum(own);
  if (lane_id() == 0) by_warp[threadIdx.x / 32] = own;
  __syncthreads();
  return warp_sum(lane_id() < blockDim.x / 32 ? by_warp[lane_id()] : 0.0);
}

// A block a pair.
template <typename T>
__global__ void __launch_bounds__(1024)
    add_means(Distances<T> x, Distances<T> y, bool euclidean, T* values) {
  const double value = sum_over_block(x.mean(blockIdx.x, euclidean, threadIdx.x, blockDim.x) +
                                      y.mean(blockIdx.x, euclidean, threadIdx.x, blockDim.x));
  if (threadIdx.x == 0) values[blockIdx.x] = T(value);
}

// One block, in a launch of its own: a grid-wide barrier would wait for other streams' kernels.
template <typename T>
__global__ void __launch_bounds__(1024)
    add_pairs(const T* values, int64_t count, double weight, T* total) {
  double own = 0;
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) own += values[i];
  const double sum = sum_over_block(own);
  if (threadIdx.x == 0) *total = T(weight * sum);
}
#endif

// `indices` gets those of x's neighbours, then those of y's. `bytes` holds the trees, if any, and
// then a real for each index and each pair. `out` gets each pair's value or, if it is a scalar,
// `weight` times their sum.
void chamfer_distance(const Context& context, Array x_points, Array y_points, Array x_lengths,
                      Array y_lengths, Array x_order, Array y_order, Array bytes,
                      int64_t tree_bytes, bool euclidean, double weight, Array indices, Array out) {
  dispatch_real(x_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> x_clouds(x_points, x_lengths), y_clouds(y_points, y_lengths);
    const int64_t count = x_clouds.count, n = x_clouds.size, m = y_clouds.size;
    const int64_t rows = count * (n + m);
    TS3D_REQUIRE(tree_bytes >= 0 && tree_bytes % sizeof(T) == 0);
    T* squared = reinterpret_cast<T*>(
        bytes.as<uint8_t>({tree_bytes + (rows + count) * int64_t(sizeof(T))}) + tree_bytes);
    const Array trees = tree_bytes ? Array{bytes.data, bytes.dtype, 1, {tree_bytes}} : Array();
    const auto distances = split<T>({squared, x_points.dtype, 1, {rows}}, count, n, m);
    const auto matches = split<int64_t>(indices, count, n, m);
    nearest(context, x_points, y_points, x_lengths, y_lengths, x_order, y_order, trees,
            distances.first, matches.first, distances.second, matches.second);

    const Distances<T> x{x_clouds, squared}, y{y_clouds, squared + count * n};
    T* values = out.dims ? out.as<T>({count}) : squared + rows;
#ifdef __CUDACC__
    const int threads = larger(n, m) > 1024 ? 1024 : 128;
    launch(context, add_means<T>, dim3(count), threads, 0, x, y, euclidean, values);
    if (!out.dims) launch(context, add_pairs<T>, 1, threads, 0, values, count, weight, out.as<T>());
#else
    const auto add = [&](int64_t cloud) {
      values[cloud] = T(x.mean(cloud, euclidean, 0, 1) + y.mean(cloud, euclidean, 0, 1));
    };
    for_each(context, count, add, 1 + 32768 / (1 + n));
    if (!out.dims) *out.as<T>() = T(weight * std::accumulate(values, values + count, 0.0));
#endif
  });
}
TS3D_EXPORT(chamfer_distance);

// What the incoming gradient belongs to.
enum class Loss { Distances, Squared, Euclidean };

template <typename T>
struct Incoming {
  Loss loss;
  const T* grads;  // of the distances [count, size], of each pair [count], or of the whole batch
  bool whole_batch = false;
  T weight = 1;
};

// Each point is pulled towards its neighbour, and the neighbour towards it.
template <typename T>
struct Pulls {
  Clouds<T> from, to;
  const int64_t* indices;  // [count, size]
  Incoming<T> incoming;
  T *from_grad, *to_grad;  // [count, size, dims]

  // What multiplies (point - neighbour) in the point's gradient. A non-finite point gets NaN, so
  // that an overflow upstream reaches a gradient scaler.
  TS3D_HD T factor(int64_t cloud, int64_t row, const T* point, const T* neighbor) const {
    const Loss loss = incoming.loss;
    const T grad = incoming.grads[loss == Loss::Distances ? row : incoming.whole_batch ? 0 : cloud];
    if (!neighbor) {
      const bool is_padding = row - cloud * from.size >= from.length(cloud);
      return !is_padding && grad != 0 && to.length(cloud) && !is_finite(point, from.dims) ? kNaN<T>
                                                                                          : T(0);
    }
    if (loss == Loss::Distances) return 2 * grad;
    const T share = grad * incoming.weight / from.length(cloud);
    if (loss == Loss::Squared) return 2 * share;
    const T distance = squared_distance(point, neighbor, from.dims);
    return distance > 0 ? share / (2 * std::sqrt(distance)) : T(0);
  }

  // Sets one coordinate of a point's gradient, or adds it to its neighbour's.
  TS3D_HD void apply(int64_t cloud, int64_t row, int d, bool on_neighbor) const {
    const int64_t index = indices[row], own = row * to.dims;
    const bool matched = uint64_t(index) < uint64_t(to.size);
    const int64_t other = matched ? (cloud * to.size + index) * to.dims : 0;
    T pull = factor(cloud, row, from.points + own, matched ? to.points + other : nullptr);
    if (matched) pull *= from.points[own + d] - to.points[other + d];
    if (!on_neighbor) {
      from_grad[own + d] = pull;
    } else if (matched) {
#ifdef __CUDA_ARCH__
      atomicAdd(to_grad + other + d, -pull);
#else
      to_grad[other + d] -= pull;
#endif
    }
  }
};

#ifdef __CUDACC__
// A thread a coordinate, so that the atomics of one point share a memory sector.
template <typename T, typename Index>
void apply_pulls(const Context& context, Pulls<T> x, Pulls<T> y, bool on_neighbor) {
  const Index x_size = x.from.size, both = x_size + y.from.size, dims = x.to.dims;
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
    const int64_t cloud = task / 2, size = side.from.size;
    for (int64_t row = cloud * size; row < (cloud + 1) * size; ++row) {
      for (int d = 0; d < side.to.dims; ++d) side.apply(cloud, row, d, on_neighbor);
    }
  };
  for_each(context, 2 * x.to.count, apply, 1 + 8192 / (1 + int64_t(x.to.size)));
}
#endif

// Without `scatter`, the pulls on the neighbours are left for the caller to add.
template <typename T>
void write_gradients(const Context& context, const Clouds<T>& x, const Clouds<T>& y,
                     const std::pair<Array, Array>& indices, const Incoming<T>& x_incoming,
                     const Incoming<T>& y_incoming, bool scatter, const Array& x_out,
                     const Array& y_out) {
  x.require_like(y);
  const int64_t count = x.count, n = x.size, m = y.size, dims = x.dims;
  T *x_grad = x_out.as<T>({count, n, dims}), *y_grad = y_out.as<T>({count, m, dims});
  const Pulls<T> from_x{x, y, indices.first.as<int64_t>({count, n}), x_incoming, x_grad, y_grad};
  const Pulls<T> from_y{y, x, indices.second.as<int64_t>({count, m}), y_incoming, y_grad, x_grad};
  const auto apply =
      count * (n + m) * dims >> 32 ? apply_pulls<T, uint64_t> : apply_pulls<T, uint32_t>;
  apply(context, from_x, from_y, false);
  if (scatter) apply(context, from_x, from_y, true);
}

void nn_distance_backward(const Context& context, Array x_points, Array y_points, Array x_lengths,
                          Array y_lengths, Array x_indices, Array y_indices, Array x_grads,
                          Array y_grads, bool scatter, Array x_out, Array y_out) {
  dispatch_real(x_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> x(x_points, x_lengths), y(y_points, y_lengths);
    const Incoming<T> x_incoming{Loss::Distances, x_grads.as<T>({x.count, x.size})};
    const Incoming<T> y_incoming{Loss::Distances, y_grads.as<T>({y.count, y.size})};
    write_gradients(context, x, y, {x_indices, y_indices}, x_incoming, y_incoming, scatter, x_out,
                    y_out);
  });
}
TS3D_EXPORT(nn_distance_backward);

void chamfer_distance_backward(const Context& context, Array x_points, Array y_points,
                               Array x_lengths, Array y_lengths, Array indices, Array grads,
                               bool euclidean, double weight, bool scatter, Array x_out,
                               Array y_out) {
  dispatch_real(x_points.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const Clouds<T> x(x_points, x_lengths), y(y_points, y_lengths);
    const Incoming<T> incoming{euclidean ? Loss::Euclidean : Loss::Squared,
                               grads.dims ? grads.as<T>({x.count}) : grads.as<T>(), !grads.dims,
                               T(weight)};
    write_gradients(context, x, y, split<int64_t>(indices, x.count, x.size, y.size), incoming,
                    incoming, scatter, x_out, y_out);
  });
}
TS3D_EXPORT(chamfer_distance_backward);

}  // namespace ts3d::cloud
