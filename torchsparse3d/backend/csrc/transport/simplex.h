// The network simplex method in float64, for what the auctions could not prove.
//
// Nodes are the larger cloud's n points (sources) and then the other's m (sinks). The basis is a
// spanning tree. Each node knows its place in a depth-first order and its subtree's size, so
// "is an ancestor of" is a range test, and a pivot is a few loops over independent nodes.
#pragma once

#include "transport/dense.h"

namespace ts3d::transport {

template <int kDims>
class Simplex {
 public:
  TS3D_HD Simplex(Arena& arena, int n, int m, int dims)
      : n_(n),
        m_(m),
        nodes_(n + m),
        place_(arena.take<int>(nodes_)),
        span_(arena.take<int>(nodes_)),
        depth_(arena.take<int>(nodes_)),
        order_(arena.take<int>(nodes_)),
        moving_(arena.take<int>(nodes_)),
        duals_(arena.take<double>(n + padded(m))),
        path_(arena.take<int>(2 * nodes_)),
        flow_(arena.take<int64_t>(nodes_)),
        sinks_(arena.cloud<double, kDims>(m, dims)),
        stem_(arena.take<Stem>(nodes_)),
        parent_(arena.take<int>(nodes_)),
        sources_(arena.cloud<double, kDims>(n, dims)),
        source_duals_(arena.take<double>(padded(n))),
        sink_duals_(arena.take<double>(padded(m))) {}

  template <typename Team>
  TS3D_LANES void solve(Team& team, const Problem& problem, const Pair& pair) {
    const Progress start = *pair.progress;
    load_cloud(team, pair.large, start.exponent, sources_);
    load_cloud(team, pair.small, start.exponent, sinks_);
    clear_duals(team, duals_ + n_, m_);
    clear_duals(team, source_duals_, n_);
    clear_duals(team, sink_duals_, m_);
    team.each(1, [&](int) { build_staircase(); });

    // Each step searches a block of sources, about as much work as the pivot that follows.
    const int rows = smaller(n_, int(ceil(Team::kArcsPerNode * nodes_ / m_)));
    const int blocks = int(ceil_div(n_, rows));
    // How far the duals can drift from their tree's.
    const double noise = 64 * kEpsilon<double> * nodes_ * sources_.dims() * start.extent;
    Bounds bounds = start.bounds;
    int64_t steps_left = problem.effort * nodes_ / 4;
    for (int block = 0, idle = 0;;) {
      review(team, pair, bounds);
      if (idle == blocks) bounds.rounding += noise;  // no arc is worth a pivot: this is optimal
      if (bounds.proves(problem.tolerance) || idle == blocks || steps_left <= 0) break;
      for (int step = 0; step < nodes_ / 2 && idle < blocks; ++step, --steps_left) {
        const int first = block * rows;
        const Minimum arc = team.cheapest_arc(sources_, first, smaller(rows, n_ - first), sinks_,
                                              duals_, duals_ + n_);
        block = block + 1 < blocks ? block + 1 : 0;
        idle = arc.value < -noise ? 0 : idle + 1;
        if (idle == 0) pivot(team, first + arc.index / m_, n_ + arc.index % m_, arc.value);
      }
    }
    team.each(1, [&](int) { pair.progress->bounds = bounds; });
  }

 private:
  // A node of the path that a pivot turns upside down, as it was before.
  struct Stem {
    int place, span;
    int64_t flow;
  };

  // Each source supplies one more than a multiple of this, and the last sink takes the extra. No
  // flow of a tree is then zero, so pivots cannot cycle, and rounding gives the true flows.
  TS3D_LANES int64_t grain() const { return 2 * int64_t(n_) + 1; }

  TS3D_LANES double link_length(int node) const {
    return distance(sources_, smaller(node, parent_[node]), sinks_,
                    larger(node, parent_[node]) - n_);
  }

  // The first tree fills the sinks in order from the sources in order.
  TS3D_LANES void build_staircase() {
    const auto amount = [&](int node) {
      return node < n_ ? m_ * grain() + 1 : n_ * grain() + (node == nodes_ - 1 ? n_ : 0);
    };
    parent_[0] = -1, place_[0] = order_[0] = depth_[0] = 0, duals_[0] = 0, flow_[0] = 0;
    int source = 0, sink = n_ - 1;
    int64_t supply = amount(0), demand = 0;
    for (int place = 1; place < nodes_; ++place) {
      const bool is_sink = demand == 0;
      const int node = is_sink ? ++sink : ++source, parent = is_sink ? source : sink;
      (is_sink ? demand : supply) = amount(node);
      const int64_t flow = smaller(supply, demand);
      supply -= flow, demand -= flow;
      parent_[node] = parent, flow_[node] = flow;
      place_[node] = place, order_[place] = node, depth_[node] = depth_[parent] + 1;
      span_[node] = 1, span_[parent] = nodes_ - place_[parent];
      duals_[node] = -link_length(node) - duals_[parent];
    }
  }

  // Updates both bounds, and keeps the tree's plan if it is the best yet.
  template <typename Team>
  TS3D_LANES void review(Team& team, const Pair& pair, Bounds& bounds) {
    const auto units = [&](int node) { return (flow_[node] + n_) / grain(); };
    const auto link_cost = [&](int node) { return node ? units(node) * link_length(node) : 0; };
    const double cost = team.sum(nodes_, link_cost) / n_ / m_;
    if (cost < bounds.cost) {
      bounds.cost = cost;
      team.each(nodes_, [&](int node) {
        const bool is_source = node < n_;
        const int point = is_source ? node : node - n_;
        const int partner = is_source ? parent_[node] - n_ : parent_[node];
        (is_source ? pair.large.partners : pair.small.partners)[point] = units(node) ? partner : -1;
        (is_source ? pair.large.units : pair.small.units)[point] = units(node);
      });
    }
    team.each(m_, [&](int j) { sink_duals_[j] = duals_[n_ + j]; });
    team.tighten(sources_, sinks_, sink_duals_, source_duals_);
    team.tighten(sinks_, sources_, source_duals_, sink_duals_);
    const auto term = [&](int k) {
      return k < n_ ? source_duals_[k] / n_ : sink_duals_[k - n_] / m_;
    };
    raise_lower_bound<double>(team, nodes_, term, sources_.dims(), bounds);
  }

  // Lists the nodes from each end up to their common ancestor, and returns that one's depth.
  template <typename Team>
  TS3D_LANES int trace_cycle(Team& team, int source, int sink) {
    int *const source_path = path_, *const sink_path = path_ + nodes_;
    const int source_depth = depth_[source], sink_depth = depth_[sink];
    if constexpr (Team::kSerial) {
      while (source != sink) {
        if (depth_[source] > depth_[sink]) {
          source_path[source_depth - depth_[source]] = source;
          source = parent_[source];
        } else {
          sink_path[sink_depth - depth_[sink]] = sink;
          sink = parent_[sink];
        }
      }
      return depth_[source];
    } else {
      const int source_place = place_[source], sink_place = place_[sink];
      return team.highest(nodes_, [&](int node) {
        const bool over_source = unsigned(source_place - place_[node]) < unsigned(span_[node]);
        const bool over_sink = unsigned(sink_place - place_[node]) < unsigned(span_[node]);
        if (over_source && over_sink) return depth_[node];
        if (over_source) source_path[source_depth - depth_[node]] = node;
        if (over_sink) sink_path[sink_depth - depth_[node]] = node;
        return 0;
      });
    }
  }

  template <typename Team>
  TS3D_LANES void pivot(Team& team, int source, int sink, double reduced_cost) {
    const int source_depth = depth_[source], sink_depth = depth_[sink];
    const int top = trace_cycle(team, source, sink);
    const int source_links = source_depth - top, links = source_links + sink_depth - top;
    const auto height_of = [&](int k) { return k < source_links ? k : k - source_links; };
    const auto node_of = [&](int k) {
      return path_[height_of(k) + (k < source_links ? 0 : nodes_)];
    };

    // On both paths the links at even heights lose flow, and the first to run dry leaves the tree.
    const Minimum dry = team.argmin(links, [&](int k) {
      return height_of(k) % 2 ? kInfinity<double> : double(flow_[node_of(k)]);
    });
    const int64_t moved = int64_t(dry.value);
    const bool cut_source = dry.index < source_links;
    const int cut = height_of(dry.index);
    const int* const stem_nodes = cut_source ? path_ : path_ + nodes_;
    const int anchor = cut_source ? sink : source;
    const int old_start = place_[stem_nodes[cut]], size = span_[stem_nodes[cut]];
    const int anchor_place = place_[anchor];
    team.each(links, [&](int k) {
      const int node = node_of(k), height = height_of(k);
      flow_[node] += height % 2 ? moved : -moved;
      if ((k < source_links) != cut_source) {
        span_[node] += size;
      } else if (height > cut) {
        span_[node] -= size;
      } else {
        stem_[height] = {place_[node], span_[node], flow_[node]};
      }
    });

    // The cut subtree, rooted anew at its end of the arc, becomes the anchor's first child.
    const bool earlier = anchor_place < old_start;
    const int new_start = earlier ? anchor_place + 1 : anchor_place + 1 - size;
    const int passed_start = earlier ? new_start : old_start + size;
    const int passed = earlier ? old_start - new_start : new_start - old_start;
    const int shift = earlier ? size : -size;
    const int descent = 1 + (cut_source ? sink_depth - source_depth : source_depth - sink_depth);
    int height = 0;
    team.each(size + passed, [&](int k) {
      const int place = k < size ? old_start + k : passed_start + k - size;
      const int node = moving_[k] = order_[place];
      if (k >= size) {
        place_[node] = place + shift;
        return;
      }
      height = lowest_stem_over(place, cut, height);
      const Stem below = height ? stem_[height - 1] : Stem{0, 0, moved};
      place_[node] = new_start + place - stem_[height].place + (place < below.place) * below.span;
      depth_[node] += descent + 2 * height;
      duals_[node] += (1 - 2 * ((node < n_) == cut_source)) * reduced_cost;
      if (place == stem_[height].place) {
        parent_[node] = height ? stem_nodes[height - 1] : anchor;
        flow_[node] = below.flow;
        span_[node] = size - below.span;
      }
    });
    team.each(size + passed, [&](int k) { order_[place_[moving_[k]]] = moving_[k]; });
  }

  // The height of the lowest stem node that has `place` in its subtree. Neighbouring places mostly
  // have the same answer, so `guess` comes first.
  TS3D_LANES int lowest_stem_over(int place, int high, int guess) const {
    const auto is_over = [&](int height) {
      return unsigned(place - stem_[height].place) < unsigned(stem_[height].span);
    };
    if (is_over(guess) && (guess == 0 || !is_over(guess - 1))) return guess;
    int low = 0;
    while (low < high) {
      const int middle = (low + high) / 2;
      const bool over = is_over(middle);
      high = over ? middle : high;
      low = over ? low : middle + 1;
    }
    return low;
  }

  int n_, m_, nodes_;
  // In the order of their claim to fast memory.
  int *place_, *span_, *depth_, *order_, *moving_;
  double* duals_;
  int* path_;      // [2, nodes]
  int64_t* flow_;  // on the link to the parent
  Cloud<double, kDims> sinks_;
  Stem* stem_;
  int* parent_;
  Cloud<double, kDims> sources_;
  double *source_duals_, *sink_duals_;  // tightened copies
};

// The team also has `cheapest_arc(x, first, rows, y, a, b)`: the least c(i, j) + a[i] + b[j] over
// `rows` points of x, at index (i - first) * y.size + j. One that is not kSerial has `highest`.
template <int kDims, typename Team>
TS3D_LANES void run_simplex(Team& team, const Problem& problem, const Pair& pair, Arena arena) {
  if (!pair.progress->solvable || pair.progress->bounds.proves(problem.tolerance)) return;
  Simplex<kDims>(arena, pair.large.size, pair.small.size, problem.x.dims)
      .solve(team, problem, pair);
}

}  // namespace ts3d::transport
