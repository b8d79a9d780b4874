// A mean in the form in which centering subtracts it.
#pragma once

#include "exact/formats.h"

namespace reduce {

// One column's float64 mean. For narrow points it is split into the sum of two float32 numbers, so
// that centering a point needs no float64 arithmetic.
template <class Real>
struct alignas(8) SplitMean {
  float high;
  float low;

  static REDUCE_INLINE SplitMean of(double mean) {
    const auto high = static_cast<float>(mean);
    return {high, is_finite(high) ? static_cast<float>(mean - high) : 0};
  }

  // Returns value - mean to within about one ulp. The second subtraction errs by at most half an
  // ulp. The other errors come from the first subtraction and from the rounding of `low`:
  //
  // 1. If value - high is exact, only the error of `low` remains. No float32 is nearer to the mean
  //    than `high`, and `value` is a float32, so |low| is no larger than |value - mean|. The
  //    rounding of `low` therefore errs by at most half an ulp of the result.
  // 2. Otherwise value - high errs by at most half an ulp. By Sterbenz's lemma, an inexact
  //    difference is over |high| / 2 in magnitude, so the error of `low` is only about 2^-24 ulp.
  //    The total may exceed one ulp by that much.
  REDUCE_INLINE float taken_from(float value) const { return value - high - low; }
};

template <>
struct SplitMean<double> {
  double mean;

  REDUCE_INLINE double taken_from(double value) const { return value - mean; }
};

}  // namespace reduce
