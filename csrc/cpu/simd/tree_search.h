// The search for nearest neighbours, one query at a time. The lanes of a few vectors test the
// children of a node or the points of a leaf side by side.
//
// Keeping a list sorted would take an unpredictable branch for each candidate. So candidates are
// only appended. Now and then each one counts how many others are nearer, which gives its rank with
// no branch, and the best k are kept.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

template <class Real>
class TreeSearch {
 public:
  TreeSearch(const NeighborSearch& search, const KdTree<Real>& tree)
      : search_(search), tree_(tree), entries_(tree.entries.get()) {}

  void find(const Entry<Real>& query) {
    count_ = kept_ = 0;
    worst_ = search_.missing<Real>();
    worst_x_ = INFINITY;
    if (!query.takes_part() || !enter_cloud_of(query)) return;
    for (int axis = 0; axis < kAxes; ++axis) query_[axis] = query.at[axis] - Reals{};
    const int level = root_level(cloud_);
    visit(level, children_at(level, cloud_).begin / kFanout);
    if (count_ > kept_) keep_best();
  }

  // Stores what find() has found.
  void store_for(const Entry<Real>& query, int slot) const {
    const int first_row = search_.first_row_for(query.row);
    // The stores cannot change a copy, so its fields stay in registers.
    const NeighborSearch results = search_;
    for (int rank = 0; rank < results.k; ++rank) {
      results.store<Real>(slot, query.row, first_row, rank,
                          {distances_[rank], rank < count_ ? places_[rank] : kNoPlace}, entries_);
    }
    results.store_count(slot, query.row, count_);
  }

 private:
  static constexpr int kLanes = kVectorBytes / sizeof(Real);
  static constexpr int kVectors = kFanout / kLanes;
  using Reals = Vector<Real, kLanes>;
  using Integer = std::make_signed_t<BitsOf<Real>>;
  using Integers = Vector<Integer, kLanes>;
  // The candidates are ranked again once this many have been appended.
  static constexpr int kSpare = 12;
  // This many vectors of candidates are ranked side by side.
  static constexpr int kRankedVectors = kVectorBytes == 64 ? 2 : 4;
  static constexpr int kCapacity = kMaxNeighbors + kSpare + kFanout + kRankedVectors * kLanes;

  // Returns whether the query's cloud has any points.
  bool enter_cloud_of(const Entry<Real>& query) {
    const int64_t number = search_.queries.clouds.of(query.row);
    if (number != cloud_number_) cloud_ = places_of(number, search_.points.clouds, entries_);
    cloud_number_ = number;
    return !cloud_.is_empty();
  }

  // A bit for each of the kFanout numbers from `first` on that lies in `range`.
  static unsigned lanes_in(Range range, int first) {
    const auto below = [&](int limit) {
      return static_cast<unsigned>((uint64_t{1} << std::clamp(limit - first, 0, kFanout)) - 1);
    };
    return below(range.end) & ~below(range.begin);
  }

  // A bit for each of kFanout values that is at most `limit`.
  static REDUCE_INLINE unsigned lanes_up_to(Real limit, const Real* values) {
    unsigned lanes = 0;
    for (int v = 0; v < kVectors; ++v)
      lanes |= true_lanes(load<kLanes>(values + v * kLanes) <= limit) << (v * kLanes);
    return lanes;
  }

  // A bit for each of kFanout points or boxes that may precede the worst neighbour. Of the tie
  // rule, this tests only the first coordinate.
  REDUCE_INLINE unsigned within_reach(const Real* distances, const Real* x) const {
    unsigned lanes = 0;
    for (int v = 0; v < kVectors; ++v) {
      const Reals some = load<kLanes>(distances + v * kLanes);
      const auto may_win_tie =
          (some == worst_.distance) & (load<kLanes>(x + v * kLanes) <= worst_x_);
      lanes |= true_lanes((some < worst_.distance) | may_win_tie) << (v * kLanes);
    }
    return lanes;
  }

  static REDUCE_INLINE Reals larger(Reals a, Reals b) { return a > b ? a : b; }

  static REDUCE_INLINE Reals squared_length(const Reals (&offset)[kAxes]) {
    return offset[0] * offset[0] + offset[1] * offset[1] + offset[2] * offset[2];
  }

  // The waiting lane whose child has the first bound. Seen from far away, many boxes are equally
  // near. Taking those in any other order could make each one displace the one before.
  REDUCE_INLINE int nearest_of(unsigned waiting, const Real* distances,
                               const Node<Real>& node) const {
    unsigned tied = least_of(waiting, distances);
    // A tie winner has the lowest x of its box.
    if (!std::has_single_bit(tied)) tied = least_of(tied, node.low[0]);
    int nearest = __builtin_ctz(tied);
    while ((tied &= tied - 1) != 0) {
      const int lane = __builtin_ctz(tied);
      if (wins_tie(entries_, node.tie_winner[lane], node.tie_winner[nearest])) nearest = lane;
    }
    return nearest;
  }

  // Those of some lanes that hold the least of their values.
  static REDUCE_INLINE unsigned least_of(unsigned lanes, const Real* values) {
    Integers bits{};
    for (int lane = 0; lane < kLanes; ++lane) bits[lane] = 1 << lane;
    Reals least = INFINITY - Reals{};
    for (int v = 0; v < kVectors; ++v) {
      const Reals some = load<kLanes>(values + v * kLanes);
      const auto is_chosen = (bits & static_cast<Integer>(lanes >> (v * kLanes))) != 0;
      least = (is_chosen & (some < least)) != 0 ? some : least;
    }
    Real overall = least[0];
    for (int lane = 1; lane < kLanes; ++lane) overall = min<Real>(overall, least[lane]);
    return lanes & lanes_up_to(overall, values);
  }

  void visit(int level, int number) {
    const Node<Real>& node = tree_.nodes[level][number];
    Real distances[kFanout];
    for (int v = 0; v < kVectors; ++v) {
      Reals offset[kAxes];
      for (int axis = 0; axis < kAxes; ++axis) {
        const Reals below = load<kLanes>(node.low[axis] + v * kLanes) - query_[axis];
        const Reals above = query_[axis] - load<kLanes>(node.high[axis] + v * kLanes);
        offset[axis] = larger(larger(below, above), Reals{});
      }
      store(distances + v * kLanes, squared_length(offset));
    }
    const int first = number * kFanout;
    unsigned waiting = lanes_in(children_at(level, cloud_), first);
    while ((waiting &= within_reach(distances, node.low[0])) != 0) {
      const int lane = nearest_of(waiting, distances, node);
      waiting &= ~(1U << lane);
      const Candidate<Real> bound{distances[lane], node.tie_winner[lane]};
      if (!bound.precedes(worst_, entries_)) return;
      level == 0 ? read_leaf(first + lane) : visit(level - 1, first + lane);
    }
  }

  REDUCE_INLINE void read_leaf(int leaf) {
    Real distances[kFanout];
    for (int v = 0; v < kVectors; ++v) {
      Reals offset[kAxes];
      for (int axis = 0; axis < kAxes; ++axis)
        offset[axis] = load<kLanes>(tree_.leaves[leaf].at[axis] + v * kLanes) - query_[axis];
      store(distances + v * kLanes, squared_length(offset));
    }
    int count = count_;
    for (unsigned near =
             within_reach(distances, tree_.leaves[leaf].at[0]) & lanes_in(cloud_, leaf * kFanout);
         near != 0; near &= near - 1) {
      distances_[count] = distances[__builtin_ctz(near)];
      places_[count++] = leaf * kFanout + __builtin_ctz(near);
    }
    count_ = count;
    if (count >= search_.k + (kept_ == 0 ? 0 : kSpare)) keep_best();
  }

  // Sorts the candidates, and drops all but the first k.
  void keep_best() {
    const int count = count_;
    const int k = search_.k;
    Integer ranks[kCapacity];
    for (int first = 0; first < count; first += kRankedVectors * kLanes) {
      Reals mine[kRankedVectors];
      Integers nearer[kRankedVectors] = {};
      for (int v = 0; v < kRankedVectors; ++v)
        mine[v] = load<kLanes>(distances_ + first + v * kLanes);
#pragma GCC unroll 2
      for (int other = 0; other < count; ++other) {
        for (int v = 0; v < kRankedVectors; ++v) nearer[v] -= distances_[other] < mine[v];
      }
      for (int v = 0; v < kRankedVectors; ++v) store(ranks + first + v * kLanes, nearer[v]);
    }
    Real sorted_distances[kCapacity];
    int sorted_places[kCapacity];
    Integer total = 0;
    for (int i = 0; i < count; ++i) {
      sorted_distances[ranks[i]] = distances_[i];
      sorted_places[ranks[i]] = places_[i];
      total += ranks[i];
    }
    // Equally far candidates share their lowest rank, which lowers the sum of the ranks.
    if (total < count * (count - 1) / 2) sort_ties(ranks, sorted_distances, sorted_places);
    count_ = kept_ = min(count, k);
    for (int first = 0; first < kept_; first += kLanes) {
      memcpy(distances_ + first, sorted_distances + first, kLanes * sizeof(Real));
      memcpy(places_ + first, sorted_places + first, kLanes * sizeof(int));
    }
    if (kept_ < k) return;
    worst_ = {sorted_distances[k - 1], sorted_places[k - 1]};
    worst_x_ = entries_[worst_.place].at[0];
  }

  // Of the candidates that share a rank, only one has been stored at it. This function inserts the
  // others, so that they all take the positions from that rank on, in the order of the tie rule.
  void sort_ties(const Integer* ranks, Real* sorted_distances, int* sorted_places) const {
    int overwritten[kCapacity];
    int count = 0;
    for (int i = 0, all = count_; i < all; ++i) {
      overwritten[count] = i;
      count += (ranks[i] < search_.k) & (sorted_places[ranks[i]] != places_[i]);
    }
    uint8_t inserted[kMaxNeighbors] = {};
    for (const int i : std::span(overwritten, count)) {
      const auto rank = static_cast<int>(ranks[i]);
      int position = rank + ++inserted[rank];
      sorted_distances[position] = distances_[i];
      for (; position > rank && wins_tie(entries_, places_[i], sorted_places[position - 1]);
           --position)
        sorted_places[position] = sorted_places[position - 1];
      sorted_places[position] = places_[i];
    }
  }

  const NeighborSearch& search_;
  const KdTree<Real>& tree_;
  const Entry<Real>* entries_;
  int64_t cloud_number_ = -1;
  Range cloud_;
  Reals query_[kAxes];
  // The last of the best k when they were last ranked. Later candidates may since have displaced
  // it.
  Candidate<Real> worst_;
  Real worst_x_ = INFINITY;
  int count_ = 0;
  int kept_ = 0;  // how many candidates are sorted
  Real distances_[kCapacity] = {};
  int places_[kCapacity] = {};
};

template <class Real>
void search_tree(const NeighborSearch& search, const KdTree<Real>& tree, const Entry<Real>* queries,
                 Range slots) {
  TreeSearch<Real> searching(search, tree);
  const CloudNumbers& clouds = search.queries.clouds;
  for (int slot = slots.begin; slot < slots.end; ++slot) {
    const Entry<Real>& query = queries[slot];
    // Identical queries are mostly adjacent, and have the same neighbours.
    const bool repeats = slot > slots.begin &&
                         std::equal(query.at, query.at + kAxes, queries[slot - 1].at) &&
                         clouds.of(query.row) == clouds.of(queries[slot - 1].row);
    if (!repeats) searching.find(query);
    searching.store_for(query, slot);
  }
}

}  // namespace reduce::cpu::REDUCE_SET
