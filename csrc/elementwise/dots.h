// The gradient of the weights: for each member and head, a sum of products. The order of addition
// is fixed, so that the bits are the same on every device.
//
// The columns of a head are taken in rising order, and column c is added to partial sum c % 32,
// which starts at +0. Then neighbouring partial sums are added in pairs, and the results in pairs
// again, until one sum is left. Each lane holds four consecutive partial sums. No partial sum is
// ever -0, so adding +0 changes nothing, and lanes that get no column may be left out.
#pragma once

#include "elementwise/formulas.h"

namespace reduce {

struct Dots {
  static constexpr int kLaneColumns = 4;
  static constexpr int kMaxLanes = 8;

  Products products;
  Destination result;       // with a column for each head
  int64_t span = 0;         // the number of columns in a head
  bool in_float64 = false;  // whether the arithmetic is float64 rather than float32

  // The number of lanes that share a head, which is a power of two.
  REDUCE_INLINE int lanes() const {
    int lanes = 1;
    while (lanes < kMaxLanes && lanes * kLaneColumns < span) lanes *= 2;
    return lanes;
  }

  // The products of a lane's columns from `first` on, with zeros past the end of the head.
  template <class Work>
  REDUCE_INLINE Pack<Work, kLaneColumns> products_from(const Member& member, int64_t head,
                                                       int64_t first) const {
    if (first + kLaneColumns <= span)
      return products(Tile<Work, kLaneColumns>{member, head * span + first});
    return Pack<Work, kLaneColumns>::of([&](int i) {
      return first + i < span ? products(Tile<Work, 1>{member, head * span + first + i})[0] : 0;
    });
  }

  // The total of one lane's four partial sums. The member must be kept.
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
