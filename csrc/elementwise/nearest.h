// Chooses among the points that lie equally near their voxel's mean.
#pragma once

#include "elementwise/members.h"

namespace reduce {

// Each member replaces its group's entry of `nearest` if it comes before the row in that entry. The
// order is total, so the same row remains however the threads interleave. Few members ever write,
// since `nearest` starts with the lowest-numbered of each group's nearest rows. This is applied
// once to each member, as if the members had one column.
struct BreakTies {
  Operand points;  // of any type
  int64_t rows = 0;
  int64_t columns = 0;
  const double* distances = nullptr;
  int64_t* nearest = nullptr;

  // Orders rows by distance, then by each coordinate in turn, then by row number.
  REDUCE_INLINE bool comes_before(int64_t row, int64_t other) const {
    if (row == other || other < 0 || other >= rows) return false;
    if (distances[row] != distances[other]) return distances[row] < distances[other];
    for (int64_t c = 0; c < columns; ++c) {
      const double coordinate = points.at(0, row, c);
      const double other_coordinate = points.at(0, other, c);
      if (coordinate != other_coordinate) return coordinate < other_coordinate;
    }
    return row < other;
  }

  template <int kCount>
  REDUCE_INLINE void apply(const Member& member, int64_t /*column*/) const {
    if (!member.is_kept()) return;
    int64_t* entry = nearest + member.group;
#ifdef __CUDA_ARCH__
    for (int64_t held = *static_cast<volatile int64_t*>(entry); comes_before(member.row, held);) {
      const auto found = static_cast<int64_t>(
          atomicCAS(reinterpret_cast<unsigned long long*>(entry), held, member.row));
      held = found == held ? member.row : found;
    }
#else
    int64_t held = __atomic_load_n(entry, __ATOMIC_RELAXED);
    while (comes_before(member.row, held) &&
           !__atomic_compare_exchange_n(entry, &held, member.row, /*weak=*/true, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED)) {
    }
#endif
  }
};

}  // namespace reduce
