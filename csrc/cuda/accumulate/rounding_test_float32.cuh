// Narrow results from a float32 leading part and its errors, with no float64. Each step may leave
// its result undecided, and a NaN always does; settle.cuh then goes on in float64.
#pragma once

#include "cuda/accumulate/interval.cuh"

namespace reduce::cuda {

// Of bounds that are float32 results, or that round to a half type as the true ones do. A sum that
// starts at +0 and does not round down never gives -0, so `high` has the right sign of zero.
REDUCE_DEVICE Rounded try_round_ends(float low, float high, DType dtype) {
  if (dtype == DType::kFloat32) return {std::bit_cast<uint32_t>(high), low == high};
  const uint32_t both =
      dtype == DType::kFloat16
          ? std::bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(low, high)))
          : std::bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  return {both >> 16, low <= high && both >> 16 == (both & 0xffff)};
}

// Encloses leading + errors. Adding 0 makes a bound that cancels +0, where rounding down gave -0.
REDUCE_DEVICE Interval<float> ends_of(float leading, Interval<float> errors) {
  return {add_down(leading, errors.low) + 0.0F, add_up(leading, errors.high)};
}

REDUCE_DEVICE Rounded try_round_sum(float leading, Interval<float> errors, DType dtype) {
  if (dtype == DType::kFloat32)
    return try_round_ends(leading + errors.low, leading + errors.high, dtype);
  const Interval<float> ends = ends_of(leading, errors);
  return try_round_ends(ends.low, ends.high, dtype);
}

// Divides a float32 d by a count n < 2^18, so closely that the quotient is below, on or above a
// normal number t just as d / n is, if t * n is a float32.
//
// The reciprocal errs by 2^-22 at most, so `rough` errs by 5 of its last places. The remainder is
// under 5n of those, and so is exact. Before its last rounding the quotient then errs by under
// 2^-43 of itself, and so gives t if d is t * n. Any other d is a last place or more from t * n.
// That puts d / n at least 2^k / n half places from t, where 2^k is the least power of two above n.
// This exceeds one half place by 2^-18 of it, or 2^-43 of t, so the quotient rounds away from t.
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

// Above it, a quarter of a last place is a normal number.
inline constexpr float kLeastFloatMean = 0x1p-100F;

// A tie of a half type has 12 bits at most, which leaves 12 for the count. If their product is past
// the largest float32, the sum is a last place or more from it, as the proof needs.
REDUCE_DEVICE Rounded try_round_half_mean(const TwoWordSum& sum, int count, DType dtype) {
  const FloatCount divisor(count);
  const Interval<float> ends = ends_of(sum.leading, sum.errors);
  const float high = divisor.divide_closely(ends.high);
  const Rounded rounded = try_round_ends(divisor.divide_closely(ends.low), high, dtype);
  // bfloat16 has ties that are not normal in float32.
  const bool is_moderate = dtype == DType::kFloat16 || fabsf(high) >= kLeastFloatMean ||
                           (ends.low == 0 && ends.high == 0);
  return {rounded.bits, rounded.decided && is_moderate && count < 1 << 12};
}

// The exact mean is rough + rest / count, for a rest in that interval. A unit is the last place of
// `rough`. Within 16 units, a tie lies a whole number of quarter units from `rough`: 6 bits, which
// leaves 18 for the count. Both bounds lie that near if they agree, since between them lies
// (leading + errors.high) / count, which is within 6 units.
REDUCE_DEVICE Rounded try_round_float_mean(const TwoWordSum& sum, int count) {
  const FloatCount divisor(count);
  const float rough = divisor.divide_roughly(sum.leading + sum.errors.high);
  Interval<float> rest = divisor.remainder(sum.leading, rough);
  rest.merge(sum.errors);
  const Rounded rounded =
      try_round_ends(rough + divisor.divide_closely(rest.low),
                     rough + divisor.divide_closely(rest.high), DType::kFloat32);
  const bool is_moderate = fabsf(rough) >= kLeastFloatMean || (rest.low == 0 && rest.high == 0);
  return {rounded.bits, rounded.decided && is_moderate && count < 1 << 18};
}

// Encloses a * b for all that lie in their intervals, where those of b are positive.
REDUCE_DEVICE Interval<float> times_positive(Interval<float> a, Interval<float> b) {
  return {__fmul_rd(a.low, a.low < 0 ? b.high : b.low),
          __fmul_ru(a.high, a.high < 0 ? b.low : b.high)};
}

// For any `rough`, sum / weight = rough + (sum - rough * weight) / weight, and each step here
// encloses its part of that. It leaves ties undecided, and weights that may not be positive.
REDUCE_DEVICE Rounded try_round_ratio(const TwoWordSum& sum, const TwoWordSum& weight,
                                      DType dtype) {
  const Interval<float> total = ends_of(weight.leading, weight.errors);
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
