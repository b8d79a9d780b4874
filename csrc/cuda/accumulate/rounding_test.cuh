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

// Rounds to float64 the mean of a sum whose upper bound is `near`, and whose width is that of
// `errors`.
//
// The exact mean is rough + rest / count, for some rest between `low` and `high`. The test rounds
// that expression for both bounds. Why divide_closely() is precise enough, in ulps of `rough`:
//
// 1. `remainder` and `near.low` are each at most about 2 * count ulps, so high / count is under 4.
// 2. Within 8 ulps, each midpoint between float64 numbers lies a whole number of quarter ulps from
//    `rough`. (Quarters occur in the binade below.) is_moderate() keeps such offsets from
//    underflow.
// 3. Such an offset has at most 6 bits. So, by the proof at SmallCount, divide_closely() is below,
//    on or above it just as the exact quotient is, and adding `rough` rounds both alike.
// 4. If low / count is beyond 8 ulps, it gives another result than `high`, and nothing is decided.
REDUCE_DEVICE Rounded try_round_moderate_mean(Pair near, Interval<double> errors,
                                              SmallCount count) {
  const auto [rough, remainder] = count.divide_roughly(near.high);
  const double high = add_up(remainder, near.low);
  const double low = add_down(add_down(remainder, near.low), add_down(errors.low, -errors.high));
  const double mean = rough + count.divide_closely(high);
  return {round_to(mean, DType::kFloat64),
          low == high || mean == rough + count.divide_closely(low)};
}

REDUCE_DEVICE Rounded try_round(const CompensatedSum<double>& sum, SmallCount count, DType dtype) {
  if (!is_finite(sum.inward)) return {round_to(sum.inward, dtype), true};
  const Pair near = two_sum(sum.leading, sum.errors.high);
  if (near.high == 0) return {0, sum.errors.low == sum.errors.high};
  if (dtype != DType::kFloat64 || !is_moderate(near.high))
    return try_round_rare_mean(sum, count.value(), dtype);
  return try_round_moderate_mean(near, sum.errors, count);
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

// For a job that wants a narrow mean and a precise one. The exact mean lies between the two
// neighbours of the float64 mean. If both round to the same narrow number, that is the narrow mean,
// with no second division.
REDUCE_DEVICE bool try_store_both_means(const Job& job, Target target, Estimate sum) {
  const Interval<double> errors{add_down(sum.trailing, -2 * sum.error),
                                add_up(sum.trailing, 2 * sum.error)};
  const Pair near = two_sum(sum.leading, errors.high);
  if (!is_moderate(near.high) || !is_finite(errors.high - errors.low)) return false;
  const Rounded mean =
      try_round_moderate_mean(near, errors, SmallCount(static_cast<int>(target.count)));
  const auto rounded = [&](uint64_t bits) {
    return round_to(std::bit_cast<double>(bits), job.result_dtype);
  };
  if (!mean.decided || rounded(mean.bits - 1) != rounded(mean.bits + 1)) return false;
  const int64_t place = target.group * job.columns + target.output;
  store_as(job.result_dtype, job.result, place, rounded(mean.bits));
  store_as(DType::kFloat64, job.precise_result, place,
           job.precise_bits(std::bit_cast<double>(mean.bits)));
  return true;
}

__device__ REDUCE_LARGE bool try_store_estimate(const Job& job, Target target, Estimate sum) {
  const bool is_precise_mean =
      job.precise_result != nullptr && job.result_dtype != DType::kFloat64 &&
      job.term == TermKind::kValue && job.divide_by == DivideBy::kCount && job.correction == 0 &&
      target.count > 0 && target.count < SmallCount::kLimit;
  return (is_precise_mean && try_store_both_means(job, target, sum)) || try_store(job, target, sum);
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
  if (is_simple(job, target) && job.result_dtype == DType::kFloat64)
    return try_store_simple(job, target, sum);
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
