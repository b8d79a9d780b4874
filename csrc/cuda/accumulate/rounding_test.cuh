// The rounding tests for enclosures of a sum. Rounding never reverses the order of two numbers, so
// if both bounds round to the same result, the exact sum does too. Otherwise the result is
// undecided, and the caller needs a more precise sum.
#pragma once

#include "cuda/accumulate/rounding_test_float32.cuh"
#include "job/results.h"

namespace reduce::cuda {

template <class Real>
REDUCE_DEVICE Estimate estimate_of(const CompensatedSum<Real>& sum) {
  if (!is_finite(sum.inward)) return {sum.inward, 0, 0};
  const double width = double{sum.errors.high} - sum.errors.low;
  return is_nan(width) ? Estimate{0, 0, HUGE_VAL} : Estimate{sum.leading, sum.errors.high, width};
}

// Each try_round() tests the mean if it takes a count, and otherwise the sum.

// Narrow terms in float64.

REDUCE_DEVICE Rounded try_round(const Interval<double>& sum, SmallCount count, DType dtype) {
  const uint64_t bits = count.round_mean(sum.high, dtype);
  return {bits, sum.low == sum.high || bits == count.round_mean(sum.low, dtype)};
}

REDUCE_DEVICE Rounded try_round(const Interval<double>& sum, DType dtype) {
  const uint64_t bits = round_to(sum.high + 0.0, dtype);
  return {bits, sum.low == sum.high || bits == round_to(sum.low + 0.0, dtype)};
}

// The correctly rounded float64 mean of a sum that is exactly one float64. By the proof at
// SmallCount, it may be rounded again to a narrow type.
//
// 1. A midpoint t between two float64 numbers has 54 significant bits, so t * count has at least
//    54, and is not the sum. Both are multiples of t's last bit, so they differ by at least that
//    bit.
// 2. The count is under 2^28, so the exact quotient differs from t by at least 2^-82 of itself.
// 3. divide_closely() is good to 100 bits before it rounds, so it is on the same side of every t.
REDUCE_DEVICE double mean_of_exact(const Interval<double>& sum, SmallCount count) {
  return count.divide_closely(sum.high + 0.0);
}

// Whether the interval is a single number. A NaN counts as exact too.
REDUCE_DEVICE bool is_exact(const Interval<double>& sum) { return !(sum.low < sum.high); }

// float64 terms.

inline __device__ __noinline__ Rounded try_round_rare_mean(CompensatedSum<double> sum, int count,
                                                           DType dtype) {
  return try_round_mean(estimate_of(sum), count, dtype);
}

// Rounds the mean of a sum whose upper bound is `near`, and whose width is that of `errors`. The
// sum must be moderate.
//
// The exact mean is rough + rest / count, for some rest between `low` and `high`. The test rounds
// that expression for both bounds. Why divide_closely() is precise enough, in ulps of `rough`:
//
// 1. `remainder` and `near.low` are each at most about 2 * count ulps, so high / count is under 4.
//    The test gives up unless high - low is under 2^-40 of the sum, so low / count is under 2^14.
// 2. That near to `rough`, each midpoint of any result type lies a whole number of quarter ulps
//    from `rough`. (Quarters occur in the binade below.) In a moderate sum, no such offset
//    underflows.
// 3. Such an offset has at most 16 bits. So, by the proof at SmallCount, divide_closely() is below,
//    on or above it just as the exact quotient is, and round_sum() rounds both alike.
// 4. `rough` itself may be a midpoint of a narrow type. A quotient that underflows to zero would
//    land on it, so the test also gives up on a rest that is tiny but not zero.
REDUCE_DEVICE Rounded try_round_moderate_mean(Pair near, Interval<double> errors, SmallCount count,
                                              DType dtype) {
  const auto [rough, remainder] = count.divide_roughly(near.high);
  const double high = add_up(remainder, near.low);
  const double low = add_down(add_down(remainder, near.low), add_down(errors.low, -errors.high));
  const auto survives = [&](double rest) {
    return dtype == DType::kFloat64 || rest == 0 || fabs(rest) >= 0x1p-960;
  };
  const uint64_t bits = round_sum(rough, count.divide_closely(high), dtype);
  if (low == high) return {bits, survives(high)};
  return {bits, survives(high) && survives(low) && high - low < fabs(near.high) * 0x1p-40 &&
                    bits == round_sum(rough, count.divide_closely(low), dtype)};
}

REDUCE_DEVICE Rounded try_round(const CompensatedSum<double>& sum, SmallCount count, DType dtype) {
  if (!is_finite(sum.inward)) return {round_to(sum.inward, dtype), true};
  const Pair near = two_sum(sum.leading, sum.errors.high);
  if (near.high == 0) return {0, sum.errors.low == sum.errors.high};
  if (!is_moderate(near.high)) return try_round_rare_mean(sum, count.value(), dtype);
  return try_round_moderate_mean(near, sum.errors, count, dtype);
}

// An overflow decides nothing, as only an intermediate sum may have overflowed.
REDUCE_DEVICE Rounded try_round(const CompensatedSum<double>& sum, DType dtype) {
  if (!is_finite(sum.inward)) return {round_to(sum.inward, dtype), true};
  const uint64_t bits = round_sum(sum.leading, sum.errors.high, dtype);
  return {bits, is_finite(sum.leading + sum.errors.high) &&
                    bits == round_sum(sum.leading, sum.errors.low, dtype)};
}

// Narrow terms in float32, for narrow results. The usual case needs no float64.

inline __device__ __noinline__ Rounded try_round_in_float64(TwoWordSum sum, int count,
                                                            DType dtype) {
  return try_round(in_float64(sum), SmallCount(count), dtype);
}

REDUCE_DEVICE Rounded try_round(const TwoWordSum& sum, DType dtype) {
  const Rounded rounded = try_round_sum(sum.leading, sum.errors, dtype);
  return __builtin_expect(rounded.decided, 1) ? rounded : try_round_in_float64(sum, 1, dtype);
}

REDUCE_DEVICE Rounded try_round(const TwoWordSum& sum, SmallCount count, DType dtype) {
  const Rounded rounded = dtype == DType::kFloat32 ? try_round_float_mean(sum, count.value())
                                                   : try_round_half_mean(sum, count.value(), dtype);
  return __builtin_expect(rounded.decided, 1) ? rounded
                                              : try_round_in_float64(sum, count.value(), dtype);
}

// Each try_store() stores the results that it decides, and returns whether it decided them all.

// For a job with a SmallCount as its divisor, whatever its formula and its results.
REDUCE_DEVICE bool try_store_moderate_mean(const Job& job, Target target, Estimate sum,
                                           SmallCount divisor) {
  const Interval<double> errors{add_down(sum.trailing, -2 * sum.error),
                                add_up(sum.trailing, 2 * sum.error)};
  const Pair near = two_sum(sum.leading, errors.high);
  return is_moderate(near.high) &&
         try_store_rounded(job, target, [&](DType dtype, uint64_t /*fill*/) {
           return try_round_moderate_mean(near, errors, divisor, dtype);
         });
}

__device__ REDUCE_LARGE bool try_store_estimate(const Job& job, Target target, Estimate sum) {
  const int64_t divisor = job.divide_by <= DivideBy::kCount ? job.divisor_for(target.count) : 0;
  return (divisor > 0 && divisor < SmallCount::kLimit &&
          try_store_moderate_mean(job, target, sum, SmallCount(static_cast<int>(divisor)))) ||
         try_store(job, target, sum);
}

// Whether an output is one result in its own column, and a SmallCount can divide it.
REDUCE_DEVICE bool is_simple(const Job& job, Target target) {
  return job.are_simple() && job.term == TermKind::kValue && target.count < SmallCount::kLimit;
}

// For an output that is_simple(). It stores even an undecided result, which the caller overwrites.
template <class Sum>
REDUCE_DEVICE bool try_store_simple(const Job& job, Target target, const Sum& sum) {
  const auto count = static_cast<int>(target.count);
  const Rounded rounded = try_round(sum, job.small_divisor_for(count), job.result_dtype);
  store_or_fill(job, job.result, target, rounded.bits);
  return rounded.decided;
}

REDUCE_DEVICE bool try_store(const Job& job, Target target, const Interval<double>& sum) {
  if (is_simple(job, target)) return try_store_simple(job, target, sum);
  return try_store_estimate(job, target, {sum.high, 0, sum.high - sum.low});
}

inline __device__ __noinline__ bool try_store_rare_sum(const Job& job, Target target,
                                                       Estimate sum) {
  return try_store_estimate(job, target, sum);
}

inline __device__ __noinline__ bool try_store_rare_ratio(const Job& job, Target target,
                                                         Estimate sum, Estimate weight) {
  return reduce::try_store(job, target, sum, weight);
}

// Sums in float32 words serve only short groups with narrow results, so most jobs are simple.
REDUCE_DEVICE bool try_store(const Job& job, Target target, const TwoWordSum& sum) {
  if (is_simple(job, target)) return try_store_simple(job, target, sum);
  return try_store_rare_sum(job, target, estimate_of(sum));
}

REDUCE_DEVICE bool try_store(const Job& job, Target target, const TwoWordSum& sum,
                             const TwoWordSum& weight) {
  const Rounded rounded = try_round_ratio(sum, weight, job.result_dtype);
  if (!rounded.decided || job.correction != 0)
    return try_store_rare_ratio(job, target, estimate_of(sum), estimate_of(weight));
  store_as(job.result_dtype, job.result, target.group * job.columns + target.output, rounded.bits);
  return true;
}

REDUCE_DEVICE bool try_store(const Job& job, Target target, const CompensatedSum<double>& sum) {
  if (is_simple(job, target)) return try_store_simple(job, target, sum);
  return try_store_estimate(job, target, estimate_of(sum));
}

REDUCE_DEVICE bool try_store(const Job& job, Target target, const CompensatedSum<double>& sum,
                             const CompensatedSum<double>& weight) {
  return reduce::try_store(job, target, estimate_of(sum), estimate_of(weight));
}

// Encloses integer * unit, where `unit` is a power of two. That must not overflow or underflow.
REDUCE_DEVICE Interval<double> interval_of_multiple(int64_t integer, double unit) {
  return {__ll2double_rd(integer) * unit, __ll2double_ru(integer) * unit};
}

// Encloses the value of the limbs, whose weights must suit interval_of_multiple(). The highest limb
// comes first, so that limbs which cancel do so before any addition rounds.
REDUCE_DEVICE Interval<double> interval_of(SuperaccumulatorView limbs) {
  Interval<double> sum;
#pragma unroll
  for (int k = limbs.layout.limbs - 1; k >= 0; --k)
    sum.merge(interval_of_multiple(limbs.word[k], power_of_two(limbs.layout.weight(k))));
  return sum;
}

}  // namespace reduce::cuda
