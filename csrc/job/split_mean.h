// A mean in the form in which centering subtracts it.
#pragma once

#include "exact/formats.h"

namespace reduce {

// One column's float64 mean. For narrow points it is the sum of two float32 numbers, so that no
// point needs float64.
template <class Real>
struct alignas(8) SplitMean {
  float high;
  float low;

  static REDUCE_INLINE SplitMean of(double mean) {
    const auto high = static_cast<float>(mean);
    return {high, is_finite(high) ? static_cast<float>(mean - high) : 0};
  }

  // The result is within a last place of value - mean. The second subtraction errs by half of one.
  //
  // If value - high is exact, the only other error is that of `low`. No float32 is nearer to the
  // mean than `high`, so `low` is no larger than value - mean, and errs by the other half at most.
  // Otherwise value - high errs by the other half. It is then over |high| / 2, so that the error of
  // `low` is about 2^-24 of a last place, by which the bound may be passed.
  REDUCE_INLINE float taken_from(float value) const { return value - high - low; }
};

template <>
struct SplitMean<double> {
  double mean;

  REDUCE_INLINE double taken_from(double value) const { return value - mean; }
};

}  // namespace reduce
