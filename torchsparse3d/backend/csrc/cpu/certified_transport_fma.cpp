// Certified transport on the CPU. A thread solves a pair, one bid or pivot at a time, scanning the
// other cloud with vectors. When there is only one pair, the threads share its dual bounds.
#include "common/transport/certified.h"
#include "cpu/with_vectors.h"

namespace ts3d::transport {
namespace {

// The distances from point i of x to the points of y from j.
template <typename V, typename T, int kDims>
TS3D_LANES V distances(const Cloud<T, kDims>& x, int i, const Cloud<T, kDims>& y, int j) {
  V square = {};
  for (int d = 0; d < x.dims(); ++d) {
    const V offset = load<V>(y.axis(d) + j) - x.axis(d)[i];
    square += offset * offset;
  }
  return root(square);
}

template <typename V, typename T, int kDims>
TS3D_LANES Choice<T> choose(const Cloud<T, kDims> x, int i, const Cloud<T, kDims> y,
                            const T* prices) {
  V best = V{} + kInfinity<T>, second = best, start = {}, here = {};
  for (int j = 0; j < y.size; j += kLanes<V>, here += T(kLanes<V>)) {
    const V value = distances<V>(x, i, y, j) + load<V>(prices + j);
    start = value < best ? here : start;
    second = least(second, greatest(value, best));
    best = least(best, value);
  }
  Choice<T> choice{kInfinity<T>, kInfinity<T>, 0};
  int winner = 0;
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    choice.second = least(least(choice.second, second[lane]), greatest(choice.best, best[lane]));
    winner = best[lane] < choice.best ? lane : winner;
    choice.best = least(choice.best, best[lane]);
  }
  choice.object = int(start[winner]) + winner;
  return choice;
}

struct Thread {
  static constexpr bool kSerial = true;
  static constexpr int kArcsPerNode = 2;

  template <typename Body>
  void each(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <typename Term>
  double sum(int count, Term term) {
    double total = 0;
    for (int i = 0; i < count; ++i) total += term(i);
    return total;
  }

  template <typename Value>
  Minimum argmin(int count, Value value_of) {
    Minimum best{kInfinity<double>, 0};
    for (int i = 0; i < count; ++i) {
      const double value = value_of(i);
      if (value < best.value) best = {value, i};
    }
    return best;
  }

  template <typename Test, typename Body>
  int select(int count, Test test, Body body) {
    int passed = 0;
    for (int i = 0; i < count; ++i) {
      if (test(i)) body(passed++, i);
    }
    return passed;
  }

  void add(int64_t* total, int64_t term) { *total += term; }

  template <typename T, int kDims>
  void tighten(const Cloud<T, kDims>& x, const Cloud<T, kDims>& y, const T* y_duals, T* x_duals) {
    parallel_for(x.stride / 16, 1 + 16384 / y.size, [&](int64_t begin, int64_t end) {
      with_vectors<T>([&](auto type) {
        using V = typename decltype(type)::type;
        for (int i = int(begin) * 16; i < smaller(int(end) * 16, x.size); i += kLanes<V>) {
          const V duals = tightest_dual<V>(x, i, y, y_duals);
          std::memcpy(x_duals + i, &duals, sizeof(T) * smaller(kLanes<V>, x.size - i));
        }
      });
    });
  }

  template <typename T, int kDims>
  void bid(Market<T, kDims>& market, T step, int spare) {
    with_vectors<T>([&](auto type) {
      using V = typename decltype(type)::type;
      for (; market.waiting > spare && market.bids_left > 0; --market.bids_left) {
        const int bidder = market.queue[market.head];
        const Choice<T> choice = choose<V>(market.bidders, bidder, market.objects, market.prices);
        market.prices[choice.object] = choice.raised(market.prices[choice.object], step);
        const int evicted = std::exchange(market.owners[choice.object], bidder);
        if (evicted >= 0) market.queue[market.place(market.waiting)] = evicted;
        market.waiting -= evicted < 0;
        market.head = market.place(1);
      }
    });
  }

  template <int kDims>
  Minimum cheapest_arc(const Cloud<double, kDims>& x, int first, int rows,
                       const Cloud<double, kDims>& y, const double* a, const double* b) {
    Minimum best{kInfinity<double>, 0};
    with_vectors<double>([&](auto type) {
      using V = typename decltype(type)::type;
      for (int row = 0; row < rows; ++row) {
        const Choice<double> choice = choose<V>(x, first + row, y, b);
        const double value = choice.best + a[first + row];
        if (value < best.value) best = {value, row * y.size + choice.object};
      }
    });
    return best;
  }
};

}  // namespace

template <typename T, int kDims>
void solve_pairs(const Context&, const Problem& problem, const Results<T>& results) {
  parallel_tasks(problem.x.pairs, [&](const auto& next) {
    for (int64_t index; (index = next()) >= 0;) {
      Thread team;
      const Pair pair(problem, index);
      const Arena arena(problem.scratch + index * problem.scratch_bytes, nullptr, 0);
      survey(team, pair);
      run_auction<T, kDims>(team, problem, pair, arena);
      run_simplex<kDims>(team, problem, pair, arena);
      report(team, problem, index, results, arena);
    }
  });
}

TS3D_EXPORT(certified_transport_bytes);
TS3D_EXPORT(certified_transport);

}  // namespace ts3d::transport
