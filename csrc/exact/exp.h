// An exponential that gives the same bits on every device, because it is one fixed sequence of IEEE
// operations.
#pragma once

#include <utility>

#include "exact/formats.h"

namespace reduce {

template <int kNumber>
inline constexpr double kInverseFactorial = kInverseFactorial<kNumber - 1> / kNumber;
template <>
inline constexpr double kInverseFactorial<0> = 1;

// e^x for x <= 0 or NaN, accurate to a few units in the last place.
//
// With k the whole number nearest to x / ln 2, e^x = 2^k e^r, where r = x - k ln 2 is under 0.35 in
// magnitude. ln 2 is split in two, and its leading part has so few bits that k * kLn2Leading is
// exact. The Taylor series of e^r stops where the next term is under 2^-27 for float32, and under
// 2^-57 for float64.
template <class Real>
REDUCE_INLINE Real exp_of_nonpositive(Real x) {
  using Bits = BitsOf<Real>;
  constexpr Format kFormat = format_of(kDTypeOf<Real>);
  constexpr bool kIsNarrow = sizeof(Real) == 4;
  constexpr int kDegree = kIsNarrow ? 7 : 13;
  constexpr Real kLn2Leading = kIsNarrow ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  constexpr auto kLn2Trailing =
      static_cast<Real>(kIsNarrow ? 1.4286068203094172e-6 : 1.9082149292705877e-10);
  // For any x at or below this, the result is 0.
  constexpr Real kLeast = kIsNarrow ? -105 : -746;
  // Adding this constant rounds to a whole number, and leaves that number in the sum's low bits.
  constexpr auto kShifter = static_cast<Real>(Bits{3} << (kFormat.fraction_bits - 1));

  const Real bounded = x < kLeast ? kLeast : x;
  const Real shifted = bounded * static_cast<Real>(1.4426950408889634) + kShifter;
  const Real k = shifted - kShifter;
  const Real r = (bounded - k * kLn2Leading) - k * kLn2Trailing;

  const Real series = [r]<int... kStep>(std::integer_sequence<int, kStep...>) REDUCE_INLINE_LAMBDA {
    Real sum = 0;
    ((sum = sum * r + static_cast<Real>(kInverseFactorial<kDegree - kStep>)), ...);
    return sum;
  }(std::make_integer_sequence<int, kDegree + 1>{});

  // 2^k may be subnormal, but 2^(k + 64) is normal. So of the two products below, only the one by
  // 2^-64 can round.
  const Bits field = std::bit_cast<Bits>(shifted) + kFormat.bias() + 64;
  const auto scale = std::bit_cast<Real>(static_cast<Bits>(field << kFormat.fraction_bits));
  return series * scale * static_cast<Real>(0x1p-64);
}

}  // namespace reduce
