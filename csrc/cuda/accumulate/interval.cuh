// Sums that are rounded both down and up, and so enclose the exact sum.
#pragma once

#include "elementwise/packs.h"
#include "exact/estimate.h"

namespace reduce::cuda {

REDUCE_DEVICE float add_down(float a, float b) { return __fadd_rd(a, b); }
REDUCE_DEVICE float add_up(float a, float b) { return __fadd_ru(a, b); }
REDUCE_DEVICE float add_inward(float a, float b) { return __fadd_rz(a, b); }
REDUCE_DEVICE double add_down(double a, double b) { return __dadd_rd(a, b); }
REDUCE_DEVICE double add_up(double a, double b) { return __dadd_ru(a, b); }
REDUCE_DEVICE double add_inward(double a, double b) { return __dadd_rz(a, b); }

// Each addition rounds `low` down and `high` up, so low <= the exact sum <= high in any order of
// the terms. The bounds part only when an addition rounds. In float64, that happens only once some
// narrow term is 2^29 times smaller than the running sum. Narrow terms cannot overflow float64, and
// a NaN or an infinity among them makes both bounds the right result.
template <class Real>
struct Interval {
  Real low = 0;
  Real high = 0;

  REDUCE_DEVICE void add(Real term) { merge({term, term}); }

  REDUCE_DEVICE void add_product(double a, double b) {
    low = __fma_rd(a, b, low);
    high = __fma_ru(a, b, high);
  }

  REDUCE_DEVICE void merge(const Interval& other) {
    low = add_down(low, other.low);
    high = add_up(high, other.high);
  }
};

// Encloses a * b + c, also where that underflows.
REDUCE_DEVICE Interval<float> interval_of_fma(float a, float b, float c) {
  return {__fmaf_rd(a, b, c), __fmaf_ru(a, b, c)};
}

// A rounded sum, and an enclosure of the sum of its rounding errors. The exact sum is `leading`
// plus a number in `errors`. That enclosure is an Interval, or another Expansion for a further word
// of precision. If `leading` overflows or a term is not finite, the innermost bounds become NaN.
template <class Real, class Errors = Interval<Real>>
struct Expansion {
  Real leading = 0;
  Errors errors;

  REDUCE_DEVICE void add(Real term) {
    const PairOf<Real> sum = two_sum(leading, term);
    leading = sum.high;
    errors.add(sum.low);
  }

  REDUCE_DEVICE void merge(const Expansion& other) {
    errors.merge(other.errors);
    add(other.leading);
  }
};

// An Expansion that can tell an overflow from a term that is not finite. `inward` is the sum
// rounded toward zero, which never overflows. So `inward` is finite if all terms are, and otherwise
// it is the infinity or NaN that the result must be.
template <class Real, class Errors = Interval<Real>>
struct CompensatedSum : Expansion<Real, Errors> {
  Real inward = 0;

  REDUCE_DEVICE void add(Real term) {
    inward = add_inward(inward, term);
    Expansion<Real, Errors>::add(term);
  }

  // For a product of two narrow values.
  REDUCE_DEVICE void add_product(float a, float b) {
    if constexpr (sizeof(Real) == 8) {
      add(double{a} * b);
    } else if constexpr (std::is_same_v<Errors, Interval<float>>) {
      // As in two_sum(), `leading` grows by `taken` less an exact error. The rest of the product,
      // a * b - taken, is enclosed by one fused operation for each bound.
      inward = __fmaf_rz(a, b, inward);
      const float sum = this->leading + a * b;
      const float taken = sum - this->leading;
      this->errors.add(this->leading - (sum - taken));
      this->errors.merge(interval_of_fma(a, b, -taken));
      this->leading = sum;
    } else {
      // The error of a rounded product is a float32, unless it underflows.
      inward = __fmaf_rz(a, b, inward);
      Expansion<Real, Errors>::add(a * b);
      const Interval<float> error = interval_of_fma(a, b, -(a * b));
      this->errors.add(error.low);
      this->errors.errors.merge({0, add_up(error.high, -error.low)});
    }
  }

  REDUCE_DEVICE void merge(const CompensatedSum& other) {
    inward = add_inward(inward, other.inward);
    Expansion<Real, Errors>::merge(other);
  }
};

// These enclose narrow terms with no float64 operation. The innermost Interval counts as one word.
// A term costs 9 instructions in two words and 15 in three, against 3 in a float64 Interval. Two
// words leave most long sums that cancel undecided, so they serve only where the loader leaves no
// registers for a third.
using TwoWordSum = CompensatedSum<float>;
using ThreeWordSum = CompensatedSum<float, Expansion<float>>;

template <class Term>
using Float64Sum = std::conditional_t<sizeof(Term) == 4, Interval<double>, CompensatedSum<double>>;

template <class Total>
auto with_one_more_word(Total) -> Total;
auto with_one_more_word(Interval<double>) -> CompensatedSum<double>;
template <class Real, class Errors>
auto with_one_more_word(CompensatedSum<Real, Errors>)
    -> CompensatedSum<Real, Expansion<Real, Errors>>;

// The next more precise enclosure. Any other total stays as it is.
template <class Total>
using OneMoreWord = decltype(with_one_more_word(Total{}));

// The rounding tests take two words at most. Once the first two words of a longer sum are added,
// they no longer cancel, and the sum can drop a word. Any other total stays as it is.
template <class Total>
REDUCE_DEVICE const Total& in_two_words(const Total& total) {
  return total;
}

template <class Real, class Errors>
REDUCE_DEVICE CompensatedSum<Real> in_two_words(
    const CompensatedSum<Real, Expansion<Real, Errors>>& sum) {
  const PairOf<Real> top = two_sum(sum.leading, sum.errors.leading);
  CompensatedSum<Real, Errors> shorter{{top.high, sum.errors.errors}, sum.inward};
  shorter.errors.add(top.low);
  return in_two_words(shorter);
}

// For a sum of narrow terms, which cannot overflow.
REDUCE_DEVICE Interval<double> in_one_word(const CompensatedSum<double>& sum) {
  if (!is_finite(sum.inward)) return {sum.inward, sum.inward};
  return {add_down(sum.leading, sum.errors.low), add_up(sum.leading, sum.errors.high)};
}

REDUCE_DEVICE Interval<double> widened(const Interval<float>& sum) { return {sum.low, sum.high}; }

template <class Errors>
REDUCE_DEVICE Interval<double> widened(const Expansion<float, Errors>& sum) {
  Interval<double> wide = widened(sum.errors);
  wide.add(sum.leading);
  return wide;
}

// Turns a sum in float32 words into a float64 Interval. Any other total stays as it is.
template <class Total>
REDUCE_DEVICE Total in_float64(const Total& total) {
  return total;
}

template <class Errors>
REDUCE_DEVICE Interval<double> in_float64(const CompensatedSum<float, Errors>& sum) {
  if (!is_finite(sum.inward)) return {sum.inward, sum.inward};
  const Interval<double> wide = widened(sum);
  // After an overflow nothing is known. These bounds round to opposite infinities, and so decide
  // no narrow result.
  return wide.low <= wide.high ? wide : Interval<double>{-0x1p200, 0x1p200};
}

}  // namespace reduce::cuda
