// The search for nearest neighbours. A warp takes one query at a time. Its lanes test the children
// of a node or the points of a leaf side by side, and together hold the list of neighbours.
#include "cuda/neighborhoods/neighbor_list.cuh"
#include "cuda/neighborhoods/tree.cuh"

namespace reduce::cuda {
namespace {

// A query, and where its search starts.
template <class Real>
struct alignas(16) Start {
  Entry<Real> query;
  Range cloud;    // empty if the query takes no part
  int seed;       // the first of the 32 places that the search reads first
  int first_row;  // see NeighborSearch::first_row_for()
};

// If the points are their own queries, they are taken in the tree's order, so that the warps of a
// block read the same leaves. A query's home is the place at which the curve passes it. The home of
// identical points is the first of them, which wins their ties.
template <class Real>
__global__ void find_starts(const __grid_constant__ NeighborSearch search,
                            const __grid_constant__ Tree<Real> tree, Range chunk,
                            Start<Real>* starts) {
  if (thread_in_grid() >= chunk.size()) return;
  const int number = chunk.begin + static_cast<int>(thread_in_grid());
  const Entry<Real> query =
      search.are_own_queries ? tree.entries[number] : search.queries.entry<Real>(number);
  Range cloud;
  if (query.takes_part())
    cloud = places_of(search.queries.clouds.of(query.row), search.points.clouds, tree.entries);
  const auto is_before = [&](int place) {
    return Separation<Real>(tree.entries[place], query).is_in_order;
  };
  const bool knows_home = search.are_own_queries && number > cloud.begin && is_before(number - 1);
  const int home = knows_home ? number : cloud.partition_point(is_before);
  const int seed = max(min(home - kWarp / 2, cloud.end - kWarp), cloud.begin);
  starts[thread_in_grid()] = {query, cloud, seed, search.first_row_for(query.row)};
}

// Shows the compiler that all lanes hold this value, which spares it later checks for divergence.
REDUCE_DEVICE int same_in_all_lanes(int value) { return __shfl_sync(kWholeWarp, value, 0); }

template <class Real>
REDUCE_DEVICE Real squared_length(Real x, Real y, Real z) {
  return x * x + y * y + z * z;
}

// One query's search. The list starts with the 32 points around the query's home, which are near as
// a rule, so that the search can skip most nodes from its first step.
template <class Real, int kEach>
class WarpSearch {
 public:
  REDUCE_DEVICE WarpSearch(const NeighborSearch& search, const Tree<Real>& tree,
                           const Start<Real>& start)
      : tree_(tree),
        start_(start),
        list_(search, tree.entries,
              candidate_at(start.seed + lane_in_warp(),
                           start.seed + lane_in_warp() < start.cloud.end)) {}

  REDUCE_DEVICE const NeighborList<Real, kEach>& list() const { return list_; }

  // Goes depth first through the tree, and always takes the nearest child that may hold a
  // neighbour.
  REDUCE_DEVICE void run() {
    // The nodes above that have further such children.
    Children above[kMaxDepth];
    int depth = 0;
    Children children = children_in(tree_.leaves == 1 ? Range{0, 1} : tree_.children[tree_.root]);
    while (true) {
      const bool is_waiting = may_hold_neighbor(children);
      const unsigned waiting = __ballot_sync(kWholeWarp, is_waiting);
      if (waiting == 0) {
        if (depth == 0) return;
        children = above[--depth];
        children.first = same_in_all_lanes(children.first);
        continue;
      }
      const bool has_several = (waiting & (waiting - 1)) != 0;
      const int lane = highest_lane(has_several ? nearest_lane(children, is_waiting) : waiting);
      if (lane == lane_in_warp()) children.distance = NAN;
      const Range opened = tree_.children[children.first + lane];
      if (children.first < tree_.leaves) {
        read_leaf(opened);
        continue;
      }
      if (has_several) above[depth++] = children;
      children = children_in(opened);
    }
  }

 private:
  // A node's children, one for each lane.
  struct Children {
    int first;
    Real distance;  // of this lane's child's box, or NaN if the search has no use for the child
  };

  static REDUCE_DEVICE int highest_lane(unsigned lanes) {
    return kWarp - 1 - __clz(static_cast<int>(lanes));
  }

  // The distance is NaN unless the point is wanted and takes part.
  REDUCE_DEVICE Candidate<Real> candidate_at(int place, bool is_wanted) const {
    if (!is_wanted) return {NAN, place};
    const Entry<Real> point = tree_.entries[place];
    const Real* query = start_.query.at;
    return {squared_length(point.at[0] - query[0], point.at[1] - query[1], point.at[2] - query[2]),
            place};
  }

  REDUCE_DEVICE Children children_in(Range nodes) const {
    const int node = nodes.begin + lane_in_warp();
    const Corner<Real> low = tree_.lows[min(node, nodes.end - 1)];
    const Corner<Real> high = tree_.highs[min(node, nodes.end - 1)];
    const auto along = [&](int axis) {
      const Real at = start_.query.at[axis];
      return fmax(fmax(low.at[axis] - at, at - high.at[axis]), Real{0});
    };
    const bool meets_cloud = (low.place < start_.cloud.end) & (high.place > start_.cloud.begin);
    const bool was_seeded = (low.place >= start_.seed) & (high.place <= start_.seed + kWarp);
    const Real distance = squared_length(along(0), along(1), along(2));
    return {nodes.begin, (node < nodes.end) & meets_cloud & !was_seeded ? distance : NAN};
  }

  REDUCE_DEVICE bool may_hold_neighbor(Children children) const {
    const Candidate<Real> worst = list_.worst();
    if (children.distance != worst.distance) return children.distance < worst.distance;
    return wins_tie(tree_.entries, tree_.tie_winners[children.first + lane_in_warp()], worst.place);
  }

  // The bit of the chosen lane whose child has the first bound. Seen from far away, many boxes are
  // equally near. Taking those in any other order could make each one displace the one before.
  REDUCE_DEVICE unsigned nearest_lane(Children children, bool is_chosen) const {
    const auto keep_least = [&](BitsOf<Real> key) {
      for (int shift = 8 * sizeof(key) - 32; shift >= 0; shift -= 32) {
        const auto word = static_cast<unsigned>(key >> shift);
        is_chosen &= word == warp_min(is_chosen ? word : kNoKey);
      }
      return __ballot_sync(kWholeWarp, is_chosen);
    };
    unsigned lanes = keep_least(std::bit_cast<BitsOf<Real>>(children.distance));
    if ((lanes & (lanes - 1)) == 0) return lanes;
    const int winner = is_chosen ? tree_.tie_winners[children.first + lane_in_warp()] : 0;
    const Entry<Real> point = tree_.entries[winner];
#pragma unroll
    for (const Real coordinate : point.at) lanes = keep_least(key_of(coordinate));
    // Identical points lie in the order of their rows.
    return lanes & (0 - lanes);
  }

  // Offers the list a leaf's points, nearest first.
  REDUCE_DEVICE void read_leaf(Range places) {
    const int place = places.begin + lane_in_warp();
    const bool was_seeded = static_cast<unsigned>(place - start_.seed) < kWarp;
    const Candidate<Real> mine =
        candidate_at(place, (place < places.end) & start_.cloud.holds(place) & !was_seeded);
    // The tie rule costs loads, so the loop drops waiting points by their distance alone. A point
    // that loses a tie may thus reach insert(), which leaves the list as it is.
    unsigned key = mine.precedes(list_.worst(), tree_.entries) ? rough_key(mine.distance) : kNoKey;
    for (unsigned nearest = warp_min(key); nearest != kNoKey; nearest = warp_min(key)) {
      const auto lane = static_cast<int>(nearest % kWarp);
      list_.insert({__shfl_sync(kWholeWarp, mine.distance, lane), places.begin + lane});
      if (key == nearest || mine.distance > list_.worst().distance) key = kNoKey;
    }
  }

  const Tree<Real>& tree_;
  const Start<Real> start_;
  NeighborList<Real, kEach> list_;
};

// A block takes `per_block` adjacent queries.
template <class Real, int kEach>
__global__ void __launch_bounds__(NeighborPolicy::kThreads)
    search_neighbors(const __grid_constant__ NeighborSearch search,
                     const __grid_constant__ Tree<Real> tree, const Start<Real>* starts, int count,
                     int per_block) {
  const int first = static_cast<int>(blockIdx.x) * per_block;
  const int end = min(count, first + per_block);
  const int warp = same_in_all_lanes(thread_in_block() / kWarp);
  for (int slot = first + warp; slot < end; slot += NeighborPolicy::kThreads / kWarp) {
    const Start<Real> start = starts[slot];
    WarpSearch<Real, kEach> searching(search, tree, start);
    if (!start.cloud.is_empty()) searching.run();
    searching.list().store(search, slot, start.query.row, start.first_row);
  }
}

}  // namespace

void CudaBackend::find_neighbors(const NeighborSearch& search, Callback<int> after_chunk) {
  with_distance_type(search, [&]<class Real>(Real /*zero*/) {
    const Tree<Real> tree = build_tree<Real>(context_, search.points);
    auto* starts = context_.scratch<Start<Real>>(search.chunk_size);
    const auto kernel = search.k <= kWarp       ? search_neighbors<Real, 1>
                        : search.k <= 2 * kWarp ? search_neighbors<Real, 2>
                                                : search_neighbors<Real, kMaxNeighbors / kWarp>;
    search.for_each_chunk([&](Range chunk) {
      const int count = chunk.size();
      const int per_block = NeighborPolicy::queries_per_block(count, context_.multiprocessors());
      launch(context_, find_starts<Real>, one_thread_each(count), search, tree, chunk, starts);
      launch(context_, kernel, {ceil_div(count, per_block), NeighborPolicy::kThreads}, search, tree,
             starts, count, per_block);
      after_chunk(count);
    });
  });
}

}  // namespace reduce::cuda
