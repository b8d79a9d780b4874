// The gradient of weights: for each member and head, the sum of its products in one fixed order.
//
// Column c of a head is added, in rising order, to partial sum c % 32, which starts at +0. Then
// neighbouring partial sums are added in pairs, and those again, down to one. A lane holds four of
// them. No partial sum is ever -0, so lanes that get no column may be left out.
#pragma once

#include "elementwise/formulas.h"

namespace reduce {

struct Dots {
  static constexpr int kLaneColumns = 4;
  static constexpr int kMaxLanes = 8;

  Products products;
  Destination result;  // with a column for each head
  int64_t span = 0;
  bool in_float64 = false;

  // A power of two.
  REDUCE_INLINE int lanes() const {
    int lanes = 1;
    while (lanes < kMaxLanes && lanes * kLaneColumns < span) lanes *= 2;
    return lanes;
  }

  // For a member that is kept.
  template <class Work>
  REDUCE_INLINE Work lane_total(const Member& member, int64_t head, int lane) const {
    Work partial[kLaneColumns] = {};
    const auto add = [&](int64_t first, int place, auto count) REDUCE_INLINE_LAMBDA {
      constexpr int kCount = decltype(count)::value;
      const auto terms = products(Tile<Work, kCount>{member, head * span + first + place});
      for (int i = 0; i < kCount; ++i) partial[place + i] += terms[i];
    };
    int64_t first = int64_t{lane} * kLaneColumns;
    for (; first + kLaneColumns <= span; first += int64_t{kMaxLanes} * kLaneColumns)
      add(first, 0, std::integral_constant<int, kLaneColumns>{});
    if (span - first == 3) {
      add(first, 0, std::integral_constant<int, 3>{});
    } else {
      if (first < span) add(first, 0, std::integral_constant<int, 1>{});
      if (first + 1 < span) add(first, 1, std::integral_constant<int, 1>{});
    }
    return (partial[0] + partial[1]) + (partial[2] + partial[3]);
  }
};

}  // namespace reduce
