// The list of one query's best candidates, which the lanes of a warp hold together. All lanes call
// each function here together.
#pragma once

#include "cuda/device/launch.cuh"
#include "neighborhoods/search.h"

namespace reduce::cuda {

REDUCE_DEVICE unsigned warp_min(unsigned value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(kWholeWarp, value);
#else
  for (int distance = 1; distance < kWarp; distance *= 2)
    value = min(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
#endif
}

// The first 32 bits of a squared distance, with the lane's number in place of the last five of
// them. Such keys order the lanes nearly by distance, at the cost of one integer comparison.
template <class Real>
REDUCE_DEVICE unsigned rough_key(Real distance) {
  const auto leading = std::bit_cast<BitsOf<Real>>(distance) >> (8 * sizeof(Real) - 32);
  return (static_cast<unsigned>(leading) & ~(kWarp - 1U)) | lane_in_warp();
}

inline constexpr unsigned kNoKey = ~0U;

template <class Real>
REDUCE_DEVICE Candidate<Real> from_lane(Candidate<Real> candidate, int lane) {
  return {__shfl_sync(kWholeWarp, candidate.distance, lane),
          __shfl_sync(kWholeWarp, candidate.place, lane)};
}

// The first lane gets its own candidate.
template <class Real>
REDUCE_DEVICE Candidate<Real> from_lane_below(Candidate<Real> candidate) {
  return {__shfl_up_sync(kWholeWarp, candidate.distance, 1),
          __shfl_up_sync(kWholeWarp, candidate.place, 1)};
}

// Sorts one candidate from each lane. A bitonic network sorts their rough keys. That leaves only
// ties and near ties out of order, which an odd-even transposition sort then mends.
template <class Real>
REDUCE_DEVICE Candidate<Real> sorted_in_warp(Candidate<Real> mine, const Entry<Real>* entries) {
  const int lane = lane_in_warp();
  unsigned key = rough_key(mine.distance);
#pragma unroll
  for (int run = 2; run <= kWarp; run *= 2) {
#pragma unroll
    for (int step = run / 2; step > 0; step /= 2) {
      const unsigned other = __shfl_xor_sync(kWholeWarp, key, step == run / 2 ? run - 1 : step);
      key = (lane & step) == 0 ? min(key, other) : max(key, other);
    }
  }
  mine = from_lane(mine, static_cast<int>(key % kWarp));
  // The odd and the even lanes take turns to swap with the lane below, if they are out of order.
  constexpr unsigned kOddLanes = 0xaaaaaaaaU;
  for (unsigned turn = kOddLanes;; turn = ~turn) {
    const Candidate<Real> below = from_lane_below(mine);
    // Comparing the places first spares the first lane a tie with itself.
    const unsigned misplaced =
        __ballot_sync(kWholeWarp, below.place != mine.place && mine.precedes(below, entries));
    if (misplaced == 0) return mine;
    const unsigned swapping = (misplaced & turn) >> lane;
    const bool swaps_down = (swapping & 1) != 0;
    const bool swaps_up = (swapping & 2) != 0;
    mine = from_lane(mine, lane - swaps_down + swaps_up);
  }
}

// The k best candidates so far, in order. Each lane holds kEach adjacent ones. The list ends in the
// last lane, and is padded at its front with candidates that nothing precedes.
template <class Real, int kEach>
class NeighborList {
 public:
  // Starts with the best k of one candidate from each lane.
  REDUCE_DEVICE NeighborList(const NeighborSearch& search, const Entry<Real>* entries,
                             Candidate<Real> mine)
      : entries_(entries), first_rank_((lane_in_warp() - kWarp) * kEach + search.k) {
    const Candidate<Real> missing = search.missing<Real>();
    const Candidate<Real> sorted =
        sorted_in_warp(mine.distance <= missing.distance ? mine : missing, entries);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int rank = first_rank_ + i;
      held_[i] = from_lane(sorted, rank);
      if (rank < 0) held_[i] = {-1, kNoPlace};
      if (kEach > 1 && rank >= kWarp) held_[i] = missing;
    }
    worst_ = from_lane(held_[kEach - 1], kWarp - 1);
  }

  REDUCE_DEVICE Candidate<Real> worst() const { return worst_; }

  // All lanes pass the same candidate. The candidates that it precedes move up by one.
  REDUCE_DEVICE void insert(Candidate<Real> candidate) {
    bool moves[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) moves[i] = candidate.precedes(held_[i], entries_);
    const bool lane_below_moves =
        (__ballot_sync(kWholeWarp, moves[kEach - 1]) << 1 & 1U << lane_in_warp()) != 0;
    const Candidate<Real> below = from_lane_below(held_[kEach - 1]);
#pragma unroll
    for (int i = kEach - 1; i > 0; --i) {
      if (moves[i]) held_[i] = moves[i - 1] ? held_[i - 1] : candidate;
    }
    if (moves[0]) held_[0] = lane_below_moves ? below : candidate;
    worst_ = from_lane(held_[kEach - 1], kWarp - 1);
  }

  REDUCE_DEVICE void store(const NeighborSearch& search, int slot, int query_row,
                           int first_row) const {
    int found = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (first_rank_ + i >= 0)
        search.store(slot, query_row, first_row, first_rank_ + i, held_[i], entries_);
      found += __popc(__ballot_sync(kWholeWarp, held_[i].place != kNoPlace));
    }
    if (lane_in_warp() == 0) search.store_count(slot, query_row, found);
  }

 private:
  const Entry<Real>* entries_;
  int first_rank_;  // of this lane's first candidate; it is negative in the padding
  Candidate<Real> held_[kEach];
  Candidate<Real> worst_;
};

}  // namespace reduce::cuda
