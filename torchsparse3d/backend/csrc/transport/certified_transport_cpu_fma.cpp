// Certified transport on the CPU. A thread solves a pair, one bid or pivot at a time, with a vector
// lane for each box or point. When there is only one pair, the threads share its dual bounds.
#include <algorithm>

#include "transport/certified.h"
#include "transport/with_vectors.h"

namespace ts3d::transport {
namespace {

// The two cheapest points that a search saw.
template <typename T>
struct Choice {
  T best, second;
  int point;
};

// The two least values that each lane has seen.
template <typename V>
class LaneChoices {
 public:
  using T = Element<V>;

  // The values of consecutive points.
  TS3D_LANES void offer(V values, int first_point) {
    first_ = values < best_ ? V{} + T(first_point) : first_;
    second_ = least(second_, greatest(values, best_));
    best_ = least(best_, values);
  }

  TS3D_LANES Choice<T> choice() const {
    V points = first_;
    TS3D_UNROLL
    for (int lane = 0; lane < kLanes<V>; ++lane) points[lane] += T(lane);
    const T best = least_lane(best_);
    const T point = least_lane(best_ == best ? points : V{} + kInfinity<T>);
    return {best, least_lane(points == point ? second_ : best_), int(point)};
  }

 private:
  V best_ = V{} + kInfinity<T>, second_ = best_, first_ = {};
};

// A bit for each tile of a group that may hold a value of `limit` or less.
template <typename V, typename T, int kDims>
TS3D_LANES uint32_t promising_tiles(const Seeker<T, kDims>& seeker, const T* boxes, T limit) {
  using Bit = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Bits = Vector<Bit, sizeof(V)>;
  Bits bits, found = {};
  TS3D_UNROLL
  for (int lane = 0; lane < kLanes<V>; ++lane) bits[lane] = Bit(1) << lane;
  TS3D_UNROLL
  for (int lane = 0; lane < kTileSize; lane += kLanes<V>) {
    found |= seeker.template bounds<V>(boxes + lane) <= limit ? bits << lane : Bits{};
  }
  return uint32_t(fold(found, [](auto a, auto b) { return a | b; }));
}

// Exact for values up to `margin` above that of the point `known`, and never above that limit.
template <typename V, typename T, int kDims>
TS3D_LANES Choice<T> search(const Seeker<T, kDims> seeker, const Tiles<T, kDims> tiles, int known,
                            T margin) {
  const int place = known % kLanes<V>;
  const T limit = seeker.template limits<V>(tiles.point(known - place), margin)[place];
  LaneChoices<V> lanes;
  for (int group = 0; group < tiles.groups; ++group) {
    uint32_t promising = promising_tiles<V>(seeker, tiles.group_boxes(group), limit);
    for (; promising; promising &= promising - 1) {
      const int tile = tiles.tile_at(group, __builtin_ctz(promising));
      TS3D_UNROLL
      for (int lane = 0; lane < kTileSize; lane += kLanes<V>) {
        lanes.offer(seeker.template values<V>(tiles.tile(tile) + lane), tile * kTileSize + lane);
      }
    }
  }
  const Choice<T> choice = lanes.choice();
  return {choice.best, least(choice.second, limit), choice.point};
}

// The clerk of share_auction.h. It keeps the bidders that have an excess in the market's queue.
template <typename T, int kDims>
struct Clerk {
  ShareMarket<T, kDims>& market;
  int emptied = -1;

  void enqueue(int bidder) {
    market.queue[market.place(market.waiting++)].bidder = uint16_t(bidder);
  }
  void count_placed(int units) { market.unplaced -= units; }
  int take_unused() { return market.unused[--market.unused_count]; }

  void add_excess(int bidder, int units) {
    if (market.excess(bidder) == 0) enqueue(bidder);
    market.excess(bidder) += units;
  }

  // Passes over a few bidders that have less than the mean excess.
  int dequeue() {
    constexpr int kMostPassed = 8;
    for (int passed = 0;; ++passed) {
      const int bidder = market.queue[market.head].bidder;
      const bool is_large = int64_t(market.excess(bidder)) * market.waiting >= market.unplaced;
      market.head = market.place(1), --market.waiting;
      if (is_large || passed == kMostPassed) return bidder;
      enqueue(bidder);
    }
  }
};

struct Thread {
  static constexpr bool kSerial = true;
  static constexpr double kArcsPerNode = 0.4;

  template <typename Body>
  void each(int count, Body body) {
    for (int i = 0; i < count; ++i) body(i);
  }

  template <typename Body>
  void each_apart(int count, Body body) {
    each(count, body);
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

  template <typename Integer>
  void add(Integer* total, Integer term) {
    *total += term;
  }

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

  void halve(uint64_t* keys, int count, int run) {
    for (int first = 0; first + run / 2 < count; first += run) {
      std::nth_element(keys + first, keys + first + run / 2, keys + smaller(first + run, count));
    }
  }

  template <typename T, int kDims>
  void tighten(const Tiles<T, kDims>& x, const int* partners, const Tiles<T, kDims>& y) {
    parallel_for(x.size, 512, [&](int64_t begin, int64_t end) {
      with_vectors<T>([&](auto type) {
        using V = typename decltype(type)::type;
        for (int i = int(begin); i < end; ++i) {
          x.dual(i) = -search<V>(Seeker<T, kDims>(x, i), y, partners[i], T(0)).best;
        }
      });
    });
  }

  template <typename T, int kDims>
  void bid(Market<T, kDims>& market, T step) {
    const Tiles<T, kDims> objects = market.objects.tiles;
    with_vectors<T>([&](auto type) {
      using V = typename decltype(type)::type;
      for (; market.is_open() && market.bids_left > 0; --market.bids_left) {
        if (market.bids_left % 256 == 0) check_interrupt();
        const Waiting next = market.queue[market.head];
        const Seeker<T, kDims> seeker(market.bidders.tiles, next.bidder);
        const Choice<T> choice = search<V>(seeker, objects, next.wanted, step);
        const T price = objects.dual(choice.point);
        market.head = market.place(1), --market.waiting;
        objects.dual(choice.point) = raised(price, choice.second - choice.best, step);
        const int evicted = std::exchange(market.objects.partners[choice.point], next.bidder);
        if (evicted >= 0) {
          market.queue[market.place(market.waiting++)] = {uint16_t(evicted),
                                                          uint16_t(choice.point)};
        }
        const int tile = choice.point / kTileSize;
        if (price == objects.floor(tile)) update_floor(objects, tile);
      }
    });
  }

  template <typename T, int kDims>
  void bid(ShareMarket<T, kDims>& market, T step) {
    const Tiles<T, kDims> objects = market.objects.tiles;
    Clerk<T, kDims> clerk{market};
    market.head = market.waiting = 0;
    for (int k = 0; k < market.size; ++k) {
      if (market.excess(market.scattered(k)) > 0) clerk.enqueue(market.scattered(k));
    }
    with_vectors<T>([&](auto type) {
      using V = typename decltype(type)::type;
      for (; market.is_open() && market.bids_left > 0; --market.bids_left) {
        if (market.bids_left % 256 == 0) check_interrupt();
        const int bidder = clerk.dequeue();
        const Seeker<T, kDims> seeker(market.bidders.tiles, bidder);
        const Choice<T> choice =
            search<V>(seeker, objects, market.bidders.partners[bidder], market.kSearchSteps * step);
        const T price = objects.dual(choice.point);
        const T offer = raised(price, choice.second - choice.best, step);
        market.award(clerk, bidder, choice.point, offer, market.excess(bidder));
        if (market.excess(bidder) > 0) clerk.enqueue(bidder);
        const int tile = choice.point / kTileSize;
        if (price == objects.floor(tile)) update_floor(objects, tile);
      }
    });
  }

  template <int kDims>
  Minimum cheapest_arc(const Cloud<double, kDims>& x, int first, int rows,
                       const Cloud<double, kDims>& y, const double* a, const double* b) {
    check_interrupt();
    Minimum best{kInfinity<double>, 0};
    with_vectors<double>([&](auto type) {
      using V = typename decltype(type)::type;
      for (int row = 0; row < rows; ++row) {
        LaneChoices<V> lanes;
        for (int j = 0; j < y.size; j += kLanes<V>) {
          V square = {};
          for (int d = 0; d < x.dims(); ++d) {
            const V offset = load<V>(y.axis(d) + j) - x.axis(d)[first + row];
            square += offset * offset;
          }
          lanes.offer(root(square) + load<V>(b + j), j);
        }
        const Choice<double> choice = lanes.choice();
        const double value = choice.best + a[first + row];
        if (value < best.value) best = {value, row * y.size + choice.point};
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
      run_share_auction<T, kDims>(team, problem, pair, arena);
      run_simplex<kDims>(team, problem, pair, arena);
      report(team, problem, index, results, arena);
    }
  });
}

TS3D_EXPORT(certified_transport);

}  // namespace ts3d::transport
