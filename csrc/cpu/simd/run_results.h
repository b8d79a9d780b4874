// From the totals of a run to its stored results, with one vector loop of rounding.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

// Stores `bits_of(lane)` as elements of type T, in a loop that the compiler vectorises.
template <class T, class Word, class BitsOfLane>
REDUCE_INLINE void store_lanes(const Job& job, const GroupRun& run, const RunTotals<Word>& totals,
                               void* results, const BitsOfLane& bits_of) {
  if (results == nullptr) return;
  using Bits = StoredBitsOf<T>;
  Bits* __restrict stored =
      static_cast<Bits*>(results) + run.first * job.columns + run.first_column;
  const Outputs simple{.fill = job.fill};
  const int used = totals.used;
  for (int lane = 0; lane < used; ++lane)
    stored[lane] = simple.or_fill(totals.counts[lane], static_cast<Bits>(bits_of(lane)));
}

// For what has no vector loop.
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

// `ends_of(lane)` gives the bits of a result's two ends. It is settled if they are the same.
template <class Result, class EndsOfLane>
REDUCE_INLINE UndecidedGroups store_ends(const Job& job, const GroupRun& run,
                                         const RunTotals<double>& totals,
                                         const EndsOfLane& ends_of) {
  using Bits = StoredBitsOf<Result>;
  alignas(64) LaneRow<Bits> differences;
  Bits any = 0;
  store_lanes<Result>(job, run, totals, job.result, [&](int lane) REDUCE_INLINE_LAMBDA {
    const LowAndHigh ends = ends_of(lane);
    any |= differences[lane] = static_cast<Bits>(ends.lowest ^ ends.highest);
    return ends.lowest;
  });
  if (any == 0) return {};
  return store_one_by_one(run, totals, [&](Target target, int lane) {
    return differences[lane] == 0 || target.count == 0;
  });
}

// Calls `store(a zero of the results' type, simple outputs)`. Each divisor gets its own loop, so
// that a sum's has no division.
template <class Store>
REDUCE_INLINE auto with_simple_outputs(const Job& job, const Store& store) {
  return with_float_type(job.result_dtype, [&](auto zero) {
    if (job.divide_by == DivideBy::kOne) return store(zero, Outputs{.divide_by = DivideBy::kOne});
    return store(zero, Outputs{.divide_by = DivideBy::kCount});
  });
}

inline void store_whole_sums(const Job& job, const GroupRun& run, const RunTotals<double>& totals) {
  with_simple_outputs(
      job, [&]<class Result>(Result /*zero*/, const Outputs& simple) REDUCE_INLINE_LAMBDA {
        store_lanes<Result>(job, run, totals, job.result, [&](int lane) REDUCE_INLINE_LAMBDA {
          return simple.small_divisor_for(totals.counts[lane])
              .round_mean(totals.lanes.part[0][lane], kDTypeOf<Result>);
        });
      });
}

// The nearest float64 in that direction whose last bit is set, which may be `value` itself.
REDUCE_INLINE double next_odd(double value, Direction direction) {
  const auto bits = std::bit_cast<uint64_t>(value);
  const uint64_t nears_zero = (bits >> 63) ^ (direction == Direction::kDown ? 1 : 0);
  return std::bit_cast<double>((bits - nears_zero) | 1);
}

// The same additions gave `low` rounded down and `high` rounded up. If those differ, then the first
// addition that rounded did so in both, and low < sum < high.
//
// A result changes only where the sum passes some b = t * count, with t zero or a tie of its type.
// t has at most 25 bits and the count at most 27, so b is a float64 whose last bit is clear. Move
// each end inwards to an odd float64. If b lies under the new low, then b <= low < sum; likewise
// above. So if no b parts the new ends, the sum rounds as they do, even if `low` was on a tie.
inline UndecidedGroups store_intervals(const Job& job, const GroupRun& run,
                                       const RunTotals<double>& totals) {
  return with_simple_outputs(
      job, [&]<class Result>(Result /*zero*/, const Outputs& simple) REDUCE_INLINE_LAMBDA {
        return store_ends<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
          const double high = totals.lanes.part[0][lane];
          const double low = totals.lanes.part[1][lane];
          const SmallCount count = simple.small_divisor_for(totals.counts[lane]);
          const auto round = [&](double end, Direction inwards) REDUCE_INLINE_LAMBDA {
            return count.round_mean(low < high ? next_odd(end, inwards) : end, kDTypeOf<Result>);
          };
          return LowAndHigh{round(low, Direction::kUp), round(high, Direction::kDown)};
        });
      });
}

// An infinite value has an infinite margin, which makes one end NaN.
template <class Result>
REDUCE_INLINE LowAndHigh ends_around(double value, double margin) {
  return {round_to(value - margin, kDTypeOf<Result>), round_to(value + margin, kDTypeOf<Result>)};
}

// For lanes that hold a result, then a margin that covers its error and the rounding of its ends.
inline UndecidedGroups store_bounded(const Job& job, const GroupRun& run,
                                     const RunTotals<double>& totals) {
  return with_float_type(job.result_dtype, [&]<class Result>(Result /*zero*/) {
    return store_ends<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
      return ends_around<Result>(totals.lanes.part[0][lane], totals.lanes.part[1][lane]);
    });
  });
}

// Each of n additions errs by at most 2^-53 of the sum of sizes. The margin is four times that,
// which also covers its own rounding and that of the two ends.
template <class Result>
UndecidedGroups store_rough_sums(const Job& job, const GroupRun& run,
                                 const RunTotals<double>& totals) {
  return store_ends<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
    const double margin = totals.lanes.part[kTermsPart + 1][lane] * totals.counts[lane] * 0x1p-51;
    return ends_around<Result>(totals.lanes.part[kTermsPart][lane], margin);
  });
}

// With e = n * 2^-53, the sum errs by at most e * S and the weight W by e * V, for sums of sizes S
// and V. If 8 * e * V < W, their quotient q is then within 8/7 * e * (S + |q| * V) / W of the true
// one. Making q and an end rounds three times, each by under e * |q| * V / W, as V >= W. A margin
// of 8 * e * (S + |q| * V) / W covers it all. Any other weight leaves the group open.
template <class Result>
UndecidedGroups store_rough_quotients(const Job& job, const GroupRun& run,
                                      const RunTotals<double>& totals) {
  return store_ends<Result>(job, run, totals, [&](int lane) REDUCE_INLINE_LAMBDA {
    const auto& part = totals.lanes.part;
    const double reciprocal = 1 / part[kWeightsPart][lane];
    const double quotient = part[kTermsPart][lane] * reciprocal;
    const double doubt = totals.counts[lane] * 0x1p-50;
    const double weight_sizes = part[kWeightsPart + 1][lane];
    const double margin =
        doubt * (part[kTermsPart + 1][lane] + fabs(quotient) * weight_sizes) * reciprocal;
    const bool is_bounded = doubt * weight_sizes < part[kWeightsPart][lane];
    return LowAndHigh{round_to(is_bounded ? quotient - margin : -HUGE_VAL, kDTypeOf<Result>),
                      round_to(is_bounded ? quotient + margin : HUGE_VAL, kDTypeOf<Result>)};
  });
}

}  // namespace reduce::cpu::REDUCE_SET
