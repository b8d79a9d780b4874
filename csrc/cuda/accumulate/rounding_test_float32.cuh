// Rounding tests for narrow results of sums in float32 words, with no float64 operation. Each may
// leave its result undecided, and always does for a NaN. rounding_test.cuh then tries in float64.
#pragma once

#include "cuda/accumulate/interval.cuh"

namespace reduce::cuda {

// Tests whether two bounds give the same result. For float32, they must be the rounded exact
// bounds. For a half type, they must round to it as the exact bounds do. The result is taken from
// `high`, which is never -0: a sum that starts at +0 gives -0 only if it rounds down.
REDUCE_DEVICE Rounded try_round_bounds(float low, float high, DType dtype) {
  if (dtype == DType::kFloat32) return {std::bit_cast<uint32_t>(high), low == high};
  const uint32_t both =
      dtype == DType::kFloat16
          ? std::bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(low, high)))
          : std::bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  return {both >> 16, low <= high && both >> 16 == (both & 0xffff)};
}

// Encloses leading + errors. A sum that cancels rounds down to -0, and adding 0 makes that +0.
REDUCE_DEVICE Interval<float> bounds_of(float leading, Interval<float> errors) {
  return {add_down(leading, errors.low) + 0.0F, add_up(leading, errors.high)};
}

REDUCE_DEVICE Rounded try_round_sum(float leading, Interval<float> errors, DType dtype) {
  if (dtype == DType::kFloat32)
    return try_round_bounds(leading + errors.low, leading + errors.high, dtype);
  const Interval<float> bounds = bounds_of(leading, errors);
  return try_round_bounds(bounds.low, bounds.high, dtype);
}

// Divides a float32 d by a count n < 2^18. For any normal float32 t such that t * n is a float32
// too, divide_closely() is below, on or above t just as d / n is:
//
// 1. The reciprocal errs by at most 2^-22 of itself, so `rough` errs by at most 5 ulps.
// 2. The remainder d - rough * n is a whole number of those ulps, and under 5n, so it is exact.
// 3. Before its last rounding, the corrected quotient then errs by under 2^-43 of itself. So it
//    rounds to t if d is t * n.
// 4. Any other d is at least an ulp from t * n. That puts d / n at least 2^k / n half ulps from t,
//    where 2^k is the least power of two above n. This exceeds one half ulp by at least 2^-18 of
//    it, or 2^-43 of t. The error in 3 is smaller, so the quotient rounds away from t.
class FloatCount {
 public:
  REDUCE_DEVICE explicit FloatCount(int count) : count_(static_cast<float>(count)) {
    reciprocal_ = __fdividef(1, count_);
  }

  REDUCE_DEVICE float divide_roughly(float sum) const { return sum * reciprocal_; }

  REDUCE_DEVICE float divide_closely(float sum) const {
    const float rough = divide_roughly(sum);
    return fmaf(fmaf(-rough, count_, sum), reciprocal_, rough);
  }

  REDUCE_DEVICE Interval<float> remainder(float sum, float quotient) const {
    return interval_of_fma(-quotient, count_, sum);
  }

 private:
  float count_;
  float reciprocal_;
};

// From this magnitude on, a quarter of an ulp is a normal number, as FloatCount needs.
inline constexpr float kLeastFloatMean = 0x1p-100F;

// A midpoint t of a half type has at most 12 bits, so with a count under 2^12, t * count fits the
// 24 bits that FloatCount needs. If that product exceeds the largest float32, the sum is still at
// least an ulp from it, so step 4 of the proof holds.
REDUCE_DEVICE Rounded try_round_half_mean(const TwoWordSum& sum, int count, DType dtype) {
  const FloatCount divisor(count);
  const Interval<float> bounds = bounds_of(sum.leading, sum.errors);
  const float high = divisor.divide_closely(bounds.high);
  const Rounded rounded = try_round_bounds(divisor.divide_closely(bounds.low), high, dtype);
  // bfloat16 has midpoints that are subnormal in float32.
  const bool is_moderate = dtype == DType::kFloat16 || fabsf(high) >= kLeastFloatMean ||
                           (bounds.low == 0 && bounds.high == 0);
  return {rounded.bits, rounded.decided && is_moderate && count < 1 << 12};
}

// The exact mean is rough + r / count, for some r in `rest`. The test rounds that expression for
// both bounds of `rest`. Why divide_closely() is precise enough, in ulps of `rough`:
//
// 1. (leading + errors.high) / count is within 6 ulps of `rough`, and lies between the two bounds
//    of the mean. So if those round alike, both are within 16 ulps.
// 2. Within 16 ulps, each midpoint between float32 numbers lies a whole number of quarter ulps from
//    `rough`. That offset has at most 6 bits, which leaves FloatCount 18 bits for the count.
REDUCE_DEVICE Rounded try_round_float_mean(const TwoWordSum& sum, int count) {
  const FloatCount divisor(count);
  const float rough = divisor.divide_roughly(sum.leading + sum.errors.high);
  Interval<float> rest = divisor.remainder(sum.leading, rough);
  rest.merge(sum.errors);
  const Rounded rounded =
      try_round_bounds(rough + divisor.divide_closely(rest.low),
                       rough + divisor.divide_closely(rest.high), DType::kFloat32);
  const bool is_moderate = fabsf(rough) >= kLeastFloatMean || (rest.low == 0 && rest.high == 0);
  return {rounded.bits, rounded.decided && is_moderate && count < 1 << 18};
}

// Encloses the product of any number in `a` and any number in `b`, which must be positive.
REDUCE_DEVICE Interval<float> times_positive(Interval<float> a, Interval<float> b) {
  return {__fmul_rd(a.low, a.low < 0 ? b.high : b.low),
          __fmul_ru(a.high, a.high < 0 ? b.low : b.high)};
}

// For any `rough`, sum / weight = rough + (sum - rough * weight) / weight. This encloses the right
// side. It decides nothing if the quotient is a midpoint, or if the weight may not be positive.
REDUCE_DEVICE Rounded try_round_ratio(const TwoWordSum& sum, const TwoWordSum& weight,
                                      DType dtype) {
  const Interval<float> total = bounds_of(weight.leading, weight.errors);
  const Interval<float> reciprocal{__frcp_rd(total.high), __frcp_ru(total.low)};
  const float rough = (sum.leading + sum.errors.high) * reciprocal.low;
  Interval<float> rest = interval_of_fma(-rough, weight.leading, sum.leading);
  rest.merge(sum.errors);
  const Interval<float>& errors = weight.errors;
  rest.merge(times_positive(rough < 0 ? errors : Interval<float>{-errors.high, -errors.low},
                            {fabsf(rough), fabsf(rough)}));
  const Rounded rounded = try_round_sum(rough, times_positive(rest, reciprocal), dtype);
  return {rounded.bits, rounded.decided && total.low > 0};
}

}  // namespace reduce::cuda
