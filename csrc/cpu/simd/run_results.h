// Rounds the totals of a run and stores its results, in one vector loop.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

// Stores `bits_of(lane)` for each lane as an element of type T, or the fill if the lane's count is
// zero. The compiler vectorises the loop.
template <class T, class Word, class BitsOfLane>
REDUCE_INLINE void store_lanes(const Job& job, const GroupRun& run, const RunTotals<Word>& totals,
                               void* results, const BitsOfLane& bits_of) {
  if (results == nullptr) return;
  using Bits = StoredBitsOf<T>;
  Bits* __restrict stored =
      static_cast<Bits*>(results) + run.first * job.columns + run.first_column;
  const Outputs simple{.fill = job.fill};
  const int used = totals.used;
#pragma GCC unroll 1  // GCC would unroll the scalar loop that follows the vector loop.
  for (int lane = 0; lane < used; ++lane)
    stored[lane] = simple.or_fill(totals.counts[lane], static_cast<Bits>(bits_of(lane)));
}

// If the job wants a precise result, calls `store(job)` with a job that has it as its only result.
template <class Store>
REDUCE_INLINE void store_precise_results(const Job& job, const GroupRun& run,
                                         const RunTotals<double>& totals, const Store& store) {
  if (job.precise_result == nullptr) return;
  Job precise = job;
  precise.result = job.precise_result;
  precise.result_dtype = DType::kFloat64;
  precise.fill = format_of(DType::kFloat64).nan();
  store(precise);
  double* stored = job.precise_result + run.first * job.columns + run.first_column;
  for (int lane = 0; job.splits_precise_result && lane < totals.used; ++lane) {
    double mean = 0;
    std::memcpy(&mean, stored + lane, sizeof(mean));
    store_as(DType::kFloat64, stored, lane, job.precise_bits(mean));
  }
}

// Stores results that have no vector loop. `try_store_lane(target, lane)` returns false for an
// undecided result.
template <class Word, class TryStore>
REDUCE_INLINE UndecidedGroups store_one_by_one(const GroupRun& run, const RunTotals<Word>& totals,
                                               const TryStore& try_store_lane) {
  UndecidedGroups undecided;
  int lane = 0;
  for (int64_t group = run.first; group < totals.end; ++group) {
    for (int c = 0; c < run.columns; ++c, ++lane) {
      if (!try_store_lane({group, run.first_column + c, totals.counts[lane]}, lane))
        undecided[group - run.first] = true;
    }
  }
  return undecided;
}

// The groups that have rows, and a lane whose entry in `differences` is not zero.
template <class Bits>
__attribute__((noinline)) UndecidedGroups groups_that_differ(const GroupRun& run,
                                                             const RunTotals<double>& totals,
                                                             const Bits* differences) {
  return store_one_by_one(run, totals, [&](Target target, int lane) {
    return differences[lane] == 0 || target.count == 0;
  });
}

// The rounding test. `bounds_of(lane)` gives the bits of a result's lower and upper bound, each
// rounded to the result's type. The result is decided if the two are the same, or if its group is
// empty. Every lane stores its lower bound, so the caller must overwrite the undecided results.
template <class Result, class BoundsOfLane>
REDUCE_INLINE UndecidedGroups store_if_bounds_agree(const Job& job, const GroupRun& run,
                                                    const RunTotals<double>& totals,
                                                    const BoundsOfLane& bounds_of) {
  using Bits = StoredBitsOf<Result>;
  alignas(64) LaneRow<Bits> differences;
  Bits any = 0;
  store_lanes<Result>(job, run, totals, job.result, [&](int lane) REDUCE_INLINE_LAMBDA {
    const LowAndHigh bounds = bounds_of(lane);
    any |= differences[lane] = static_cast<Bits>(bounds.lowest ^ bounds.highest);
    return bounds.lowest;
  });
  if (any == 0) return {};
  return groups_that_differ(run, totals, differences);
}

// The divisor of a simple output. It is a template so that sums and means get separate copies of a
// loop, and the loop for sums has no division.
template <DivideBy kDivideBy>
REDUCE_INLINE SmallCount divisor_of(int count) {
  return Outputs{.divide_by = kDivideBy}.small_divisor_for(count);
}

template <class Result, DivideBy kDivideBy>
void store_exact_sums_as(const Job& job, const GroupRun& run, const RunTotals<double>& totals) {
  store_lanes<Result>(job, run, totals, job.result, [&](int lane) REDUCE_INLINE_LAMBDA {
    return divisor_of<kDivideBy>(totals.counts[lane])
        .round_mean(totals.lanes.field[0][lane], kDTypeOf<Result>);
  });
}

inline void store_exact_sums(const Job& job, const GroupRun& run, const RunTotals<double>& totals) {
  const auto store = with_float_type(job.result_dtype, [&]<class Result>(Result /*zero*/) {
    return job.divide_by == DivideBy::kOne ? store_exact_sums_as<Result, DivideBy::kOne>
                                           : store_exact_sums_as<Result, DivideBy::kCount>;
  });
  store(job, run, totals);
}

// The nearest float64 in that direction whose last bit is set, which may be `value` itself. A step
// from a zero towards the other sign gives a NaN.
REDUCE_INLINE double next_odd(double value, Direction direction) {
  const auto bits = std::bit_cast<uint64_t>(value);
  const uint64_t nears_zero = (bits >> 63) ^ (direction == Direction::kDown ? 1 : 0);
  return std::bit_cast<double>((bits - nears_zero) | 1);
}

// Stores the results whose sums lie in intervals: the same additions gave `low` when rounded down
// and `high` when rounded up. If the two are equal, they are the exact sum. Otherwise:
//
// 1. Both readings had the same operands up to the first addition that rounded, so that addition
//    rounded in both. Hence low < sum < high, strictly.
// 2. The rounded result changes only where the sum passes a boundary b = t * count, where t is zero
//    or a midpoint between two neighbouring values of the result's type.
// 3. t has at most 25 significant bits and the count at most 27, so b is a float64 whose last bit
//    is clear.
// 4. Move each bound inwards to the nearest float64 whose last bit is set, giving low' and high'.
//    By 3, neither is a boundary.
// 5. No float64 lies strictly between low and low', so b < low' implies b <= low < sum. Likewise
//    b > high' implies b >= high > sum.
//
// So if no boundary lies between low' and high', the sum rounds as both of them do. Unlike a test
// of `low` and `high` themselves, this also decides a sum one of whose bounds is on a boundary.
template <class Result, DivideBy kDivideBy>
UndecidedGroups store_intervals_as(const Job& job, const GroupRun& run,
                                   const RunTotals<double>& totals) {
  return store_if_bounds_agree<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
    const double high = totals.lanes.field[0][lane];
    const double low = totals.lanes.field[1][lane];
    const SmallCount count = divisor_of<kDivideBy>(totals.counts[lane]);
    const auto round = [&](double bound, Direction inwards) REDUCE_INLINE_LAMBDA {
      return count.round_mean(low < high ? next_odd(bound, inwards) : bound, kDTypeOf<Result>);
    };
    return LowAndHigh{round(low, Direction::kUp), round(high, Direction::kDown)};
  });
}

inline UndecidedGroups store_intervals(const Job& job, const GroupRun& run,
                                       const RunTotals<double>& totals) {
  const auto store = with_narrow_type(job.result_dtype, [&]<class Result>(Result /*zero*/) {
    return job.divide_by == DivideBy::kOne ? store_intervals_as<Result, DivideBy::kOne>
                                           : store_intervals_as<Result, DivideBy::kCount>;
  });
  return store(job, run, totals);
}

// Rounds the bounds value - margin and value + margin. An infinite value has an infinite margin,
// which makes one bound NaN, so the result stays undecided.
template <class Result>
REDUCE_INLINE LowAndHigh bounds_around(double value, double margin) {
  return {round_to(value - margin, kDTypeOf<Result>), round_to(value + margin, kDTypeOf<Result>)};
}

// Stores lanes whose fields 0 and 1 hold a lower and an upper bound on the result.
__attribute__((noinline)) inline UndecidedGroups store_between_bounds(
    const Job& job, const GroupRun& run, const RunTotals<double>& totals) {
  return with_float_type(job.result_dtype, [&]<class Result>(Result /*zero*/) {
    return store_if_bounds_agree<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
      return LowAndHigh{round_to(totals.lanes.field[0][lane], kDTypeOf<Result>),
                        round_to(totals.lanes.field[1][lane], kDTypeOf<Result>)};
    });
  });
}

// Stores lanes whose field 0 holds a result, and field 1 a margin. The margin must cover both the
// result's error and the rounding of the addition and the subtraction here.
inline UndecidedGroups store_with_margins(const Job& job, const GroupRun& run,
                                          RunTotals<double>& totals) {
  auto& field = totals.lanes.field;
  for (int lane = 0, used = totals.used; lane < used; lane += kDoubles) {
    const Doubles results = load<kDoubles>(field[0] + lane);
    const Doubles margins = load<kDoubles>(field[1] + lane);
    store(field[0] + lane, results - margins);
    store(field[1] + lane, results + margins);
  }
  return store_between_bounds(job, run, totals);
}

// Stores rough sums. Each of a sum's n additions errs by at most 2^-53 of the sum of magnitudes.
// The margin is four times the total of those errors, so it also covers the roundings that compute
// the margin and the two bounds.
template <class Result>
UndecidedGroups store_rough_sums(const Job& job, const GroupRun& run,
                                 const RunTotals<double>& totals) {
  return store_if_bounds_agree<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
    const double margin = totals.lanes.field[kTermsField + 1][lane] * totals.counts[lane] * 0x1p-51;
    return bounds_around<Result>(totals.lanes.field[kTermsField][lane], margin);
  });
}

// Stores weighted means from rough sums of n rows. Let W be the computed total weight, q the
// quotient of the computed sums, and S and V the sums of the magnitudes of the terms and of the
// weights. With e = n * 2^-53:
//
// 1. The sum of the terms errs by at most e * S, and W by at most e * V.
// 2. If 8 * e * V < W, the true total weight is over 7/8 * W. So q is within
//    8/7 * e * (S + |q| * V) / W of the true mean.
// 3. Computing q and a bound rounds three times. Each errs by under e * |q| * V / W, as V >= W.
//
// A margin of 8 * e * (S + |q| * V) / W covers both 2 and 3. A weight that fails the condition in 2
// gets infinite bounds, which leave the group undecided.
template <class Result>
UndecidedGroups store_rough_quotients(const Job& job, const GroupRun& run,
                                      const RunTotals<double>& totals) {
  return store_if_bounds_agree<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
    const auto& field = totals.lanes.field;
    const double reciprocal = 1 / field[kWeightsField][lane];
    const double quotient = field[kTermsField][lane] * reciprocal;
    const double error_factor = totals.counts[lane] * 0x1p-50;
    const double weight_magnitudes = field[kWeightsField + 1][lane];
    const double margin = error_factor *
                          (field[kTermsField + 1][lane] + fabs(quotient) * weight_magnitudes) *
                          reciprocal;
    const bool is_bounded = error_factor * weight_magnitudes < field[kWeightsField][lane];
    return LowAndHigh{round_to(is_bounded ? quotient - margin : -HUGE_VAL, kDTypeOf<Result>),
                      round_to(is_bounded ? quotient + margin : HUGE_VAL, kDTypeOf<Result>)};
  });
}

}  // namespace reduce::cpu::REDUCE_SET
