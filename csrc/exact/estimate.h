// Sums in float64 that know their own error, and rounding that answers only when that error
// cannot change the result.
#pragma once

#include "exact/rounding.h"

namespace reduce {

// `Real` is double, or a vector of them.
template <class Real>
struct PairOf {
  Real high;
  Real low;
};

using Pair = PairOf<double>;

// high + low is a + b exactly, unless something overflows; then low is not finite.
template <class Real>
REDUCE_INLINE PairOf<Real> two_sum(const Real& a, const Real& b) {
  const Real high = a + b;
  const Real b_part = high - a;
  return {high, (a - (high - b_part)) + (b - b_part)};
}

// The true sum lies within 2 * error of head + tail. The 2 covers the rounding of `error` itself.
// A head that is not finite may come from overflow, unless `error` is 0.
struct Estimate {
  double leading = 0;
  double trailing = 0;
  double error = 0;

  REDUCE_INLINE void add(double term) {
    const Pair first = two_sum(leading, term);
    leading = first.high;
    if (first.low == 0) return;
    const Pair second = two_sum(trailing, first.low);
    trailing = second.high;
    error += fabs(second.low);
  }

  REDUCE_INLINE void merge(const Estimate& other) {
    add(other.leading);
    if (is_finite(other.leading)) add(other.trailing);
    error += other.error;
  }

  REDUCE_INLINE bool is_one_double() const { return trailing == 0 && error == 0; }
};

// Limbs that float64 cannot hold give an estimate that decides nothing.
REDUCE_INLINE Estimate estimate_of(SuperaccumulatorView sum) {
  Estimate estimate;
  for (int k = 0; k < sum.layout.limbs; ++k) {
    const int64_t limb = sum.word[k];
    if (limb == 0) continue;
    const int weight = sum.layout.weight(k);
    if (weight < -1000 || weight > 960 || magnitude_of(limb) >> 53 != 0) return {0, 0, HUGE_VAL};
    estimate.add(static_cast<double>(limb) * power_of_two(weight));
  }
  return estimate;
}

struct Rounded {
  uint64_t bits;
  bool decided;
};

// a + b, rounded once. Narrow types go through round-to-odd, which hides no tie.
REDUCE_INLINE uint64_t round_sum(double a, double b, DType dtype) {
  const Pair sum = two_sum(a, b);
  auto bits = std::bit_cast<int64_t>(sum.high);
  if (dtype != DType::kFloat64 && sum.low != 0 && (bits & 1) == 0) {
    bits += (sum.low < 0) == (sum.high < 0) ? 1 : -1;
  }
  return round_to(std::bit_cast<double>(bits), dtype);
}

// Far enough inside float64's range that remainders 2^-106 as large do not underflow.
REDUCE_INLINE bool is_moderate(double value) {
  return fabs(value) >= 0x1p-850 && fabs(value) <= 0x1p990;
}

// Intervals the quotient to about 100 bits, and decides if both ends round alike.
REDUCE_OUTLINE Rounded try_round_quotient(Estimate dividend, Estimate divisor, DType dtype) {
  const Pair above = two_sum(dividend.leading, dividend.trailing);
  const Pair below = two_sum(divisor.leading, divisor.trailing);
  const double divisor_doubt = divisor.error == 0 ? 0 : divisor.error / fabs(below.high);
  if (!is_moderate(below.high) || !(divisor_doubt < 0x1p-10)) return {0, false};
  if (above.high == 0) return {0, dividend.error == 0};

  const double doubt =
      divisor_doubt + (dividend.error == 0 ? 0 : dividend.error / fabs(above.high));
  const double quotient = above.high / below.high;
  if (!is_moderate(above.high) || !is_moderate(quotient) || !(doubt < 0x1p-10)) return {0, false};

  // The remainder of a rounded quotient is a float64, so the fused operation is exact.
  const Pair remainder = two_sum(fma(-quotient, below.high, above.high), above.low);
  const double rest = remainder.high - quotient * below.low;
  const double correction = rest / below.high;
  // Ties are common in short groups, and only an exact quotient can settle one.
  const bool exact = dividend.error == 0 && divisor.error == 0 && below.low == 0 &&
                     remainder.low == 0 && fma(correction, below.high, -rest) == 0 &&
                     (rest == 0 || is_moderate(rest));
  const double margin = exact ? 0 : fabs(quotient) * (4 * doubt + 0x1p-98);
  const uint64_t bits = round_sum(quotient, correction - margin, dtype);
  return {bits, bits == round_sum(quotient, correction + margin, dtype)};
}

// Rounds sum / count to a narrow type by way of float64. Rounding twice errs only if the float64
// quotient lands on a tie t of that type while the true one is beside it. But t has at most 25 bits
// and a count under kLimit at most 28, so t * count is a float64. A sum that differs from it does
// so by at least 2^-53 of it, so its quotient is over half a unit from t and does not round to t.
class SmallCount {
 public:
  static constexpr int64_t kLimit = int64_t{1} << 28;

  REDUCE_INLINE explicit SmallCount(int count) : count_(count), reciprocal_(1.0 / count) {}

  REDUCE_INLINE int value() const { return count_; }

  // A quotient within two units, and the remainder. That is under 2^30 such units, and so is exact.
  REDUCE_INLINE Pair divide_roughly(double sum) const {
    const double rough = sum * reciprocal_;
    return {rough, fma(-rough, static_cast<double>(count_), sum)};
  }

  // A GPU divides in software. One correction is good to 100 bits, so the proof above still holds.
  REDUCE_INLINE double divide_closely(double sum) const {
    const auto [rough, rest] = divide_roughly(sum);
    return fabs(rest) > 0 ? fma(rest, reciprocal_, rough) : rough;
  }

  REDUCE_INLINE uint64_t round_mean(double sum, DType dtype) const {
    const double unsigned_zero = sum + 0.0;
#ifdef __CUDA_ARCH__
    if (dtype != DType::kFloat64) return round_to(divide_closely(unsigned_zero), dtype);
#endif
    return round_to(unsigned_zero / count_, dtype);
  }

 private:
  int count_;
  double reciprocal_;
};

// `count` is positive.
REDUCE_INLINE Rounded try_round_mean(const Estimate& sum, int64_t count, DType dtype) {
  if (sum.is_one_double() && count < SmallCount::kLimit) {
    return {SmallCount(static_cast<int>(count)).round_mean(sum.leading, dtype), true};
  }
  if (count >> 53 != 0) return {0, false};
  return try_round_quotient(sum, {static_cast<double>(count), 0, 0}, dtype);
}

}  // namespace reduce
