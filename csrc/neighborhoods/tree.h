// What the search trees of both devices have in common.
//
// A tree's entries are sorted by cloud, and within a cloud so that near points tend to be adjacent.
// A leaf is up to 32 adjacent entries, and any other node has up to 32 adjacent nodes as children.
// Each node has the bounding box of its points. The order and the cuts affect only the speed, so
// each device chooses its own: see cpu/kd_tree.h and cuda/neighborhoods/tree.cuh.
//
// A search skips a node unless its bound precedes the worst neighbour so far. The bound is a
// Candidate: the squared distance of the node's box, with the place of the node's point that wins
// all ties. No point of the node precedes that bound, so the search is exact:
//
// 1. Along each axis, the query is no farther from the box than from any point in the box.
// 2. Rounding never reverses the order of two numbers. So each rounded difference, square and sum
//    in a squared distance is no larger for the box than for the point.
// 3. If the two distances are equal, the tie rule decides, and the bound's place wins or is the
//    point itself.
//
// Step 3 is what keeps a search among a million identical points from reading them all.
#pragma once

#include "neighborhoods/search.h"

namespace reduce {

inline constexpr int kFanoutLog2 = 5;
inline constexpr int kFanout = 1 << kFanoutLog2;

// The box around some points. An empty box is infinitely far from every query.
template <class Real>
struct Box {
  Real low[kAxes] = {INFINITY, INFINITY, INFINITY};
  Real high[kAxes] = {-INFINITY, -INFINITY, -INFINITY};
  int tie_winner = kNoPlace;

  static REDUCE_INLINE Box of(const Entry<Real>* entries, int place) {
    const Entry<Real> entry = entries[place];
    if (!entry.takes_part()) return {};
    return {
        {entry.at[0], entry.at[1], entry.at[2]}, {entry.at[0], entry.at[1], entry.at[2]}, place};
  }

  REDUCE_INLINE void merge(const Box& other, const Entry<Real>* entries) {
    // A tie winner has the lowest x of its box, so the boxes decide most merges by themselves.
    const bool other_wins = other.low[0] == low[0] ? wins_tie(entries, other.tie_winner, tie_winner)
                                                   : other.low[0] < low[0];
    tie_winner = other_wins ? other.tie_winner : tie_winner;
    for (int axis = 0; axis < kAxes; ++axis) {
      low[axis] = min(low[axis], other.low[axis]);
      high[axis] = max(high[axis], other.high[axis]);
    }
  }
};

// The places of one cloud's points among a tree's entries.
template <class Real>
REDUCE_INLINE Range places_of(int64_t cloud, const CloudNumbers& clouds,
                              const Entry<Real>* entries) {
  if (!clouds.batch) {
    const int begin = static_cast<int>(cloud) * clouds.rows_each;
    return {begin, begin + clouds.rows_each};
  }
  const auto cloud_at = [&](int place) { return clouds.batch[entries[place].row]; };
  const Range all{0, clouds.rows};
  return {all.partition_point([&](int place) { return cloud_at(place) < cloud; }),
          all.partition_point([&](int place) { return cloud_at(place) <= cloud; })};
}

}  // namespace reduce
