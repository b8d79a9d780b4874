// Minima and maxima as maxima of unsigned keys, so that one integer operation merges both.
#pragma once

#include "exact/formats.h"

namespace reduce {

// Keys sort as -NaN < -inf < -0 < +0 < +inf < +NaN. `Value` is float, double, int64 or uint64.
template <class Value>
REDUCE_INLINE BitsOf<Value> key_of(Value value) {
  using Key = BitsOf<Value>;
  constexpr int kTop = 8 * sizeof(Key) - 1;
  const auto bits = std::bit_cast<Key>(value);
  if constexpr (std::is_floating_point_v<Value>) {
    return bits ^ (static_cast<Key>(std::bit_cast<std::make_signed_t<Key>>(value) >> kTop) |
                   Key{1} << kTop);
  } else {
    return std::is_signed_v<Value> ? bits ^ Key { 1 } << kTop : bits;
  }
}

template <class Real>
REDUCE_INLINE Real value_of_key(BitsOf<Real> key) {
  constexpr BitsOf<Real> kSign = BitsOf<Real>{1} << (8 * sizeof(Real) - 1);
  return std::bit_cast<Real>((key & kSign) != 0 ? key ^ kSign : ~key);
}

// Zeros are the empty state. A NaN ends up at one end or the other.
template <class Key>
struct Extremes {
  Key inverted_lowest = 0;
  Key highest = 0;

  REDUCE_INLINE void add(Key key) { merge({static_cast<Key>(~key), key}); }

  REDUCE_INLINE void merge(const Extremes& other) {
    inverted_lowest = max(inverted_lowest, other.inverted_lowest);
    highest = max(highest, other.highest);
  }

  REDUCE_INLINE Key lowest() const { return ~inverted_lowest; }
};

}  // namespace reduce
