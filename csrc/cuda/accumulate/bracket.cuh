// Sums rounded down and up, which enclose the exact one.
#pragma once

#include "job/results.h"

namespace reduce::cuda {

// Not inlined, so that the quick path beside it keeps its registers.
inline __device__ __noinline__ bool try_store_estimate(const Job& job, Target target,
                                                       Estimate sum) {
  return try_store(job, target, sum);
}

// For narrow terms. Each addition rounds `low` down and `high` up, so low <= the exact sum <= high
// in any order, and neither can overflow. They part only when an addition rounds, which takes a
// term 2^29 times smaller than the sum so far. A NaN or an infinity makes both ends the result that
// it should be. If the ends round apart, the caller reads the rows again into an exact sum.
struct Bracket {
  double low = 0;
  double high = 0;

  __device__ __forceinline__ void add(double term) { merge({term, term}); }

  // Of two narrow values.
  __device__ __forceinline__ void add_product(double a, double b) {
    low = __fma_rd(a, b, low);
    high = __fma_ru(a, b, high);
  }

  __device__ __forceinline__ void merge(const Bracket& other) {
    low = __dadd_rd(low, other.low);
    high = __dadd_ru(high, other.high);
  }

  // Rounding never changes the order of two numbers, so ends that round alike settle the result.
  __device__ __forceinline__ Rounded try_round(SmallCount count, Kind kind) const {
    const uint64_t bits = count.round_mean(high, kind);
    return {bits, low == high || bits == count.round_mean(low, kind)};
  }

  // The same with no division.
  __device__ __forceinline__ Rounded try_round(Kind kind) const {
    const uint64_t bits = round_to(high + 0.0, kind);
    return {bits, low == high || bits == round_to(low + 0.0, kind)};
  }

  __device__ __forceinline__ bool try_store(const Job& job, Target target) const {
    if (target.count >= SmallCount::kLimit || !job.are_simple()) {
      return try_store_estimate(job, target, {high, 0, high - low});
    }
    const auto count = static_cast<int>(target.count);
    const Rounded rounded = try_round(job.small_divisor_for(count), job.result_kind);
    store_or_fill(job, job.result, target, rounded.bits);
    return rounded.decided;
  }
};

// float64 terms: a rounded sum, and a bracket around the sum of its errors.
struct HeadAndBracket {
  double head = 0;
  Bracket errors;
  double special = 0;  // the sum of the terms that are not finite

  __device__ __forceinline__ void add(double term) {
    if (!is_finite(term)) special += term;
    add_to_head(term);
  }

  __device__ __forceinline__ void merge(const HeadAndBracket& other) {
    special += other.special;
    errors.merge(other.errors);
    add_to_head(other.head);
  }

  __device__ __forceinline__ Estimate estimate() const {
    if (special != 0) return {special, 0, 0};
    return {head, errors.high, errors.high - errors.low};
  }

  // The exact mean is rough + rest / count, for a rest between `low` and `high`. A unit is the last
  // place of `rough`. high / count is under 4 units, as `remainder` and `sum.low` are each at most
  // about 2 * count units. Within 8 units, a tie lies a whole number of quarter units from `rough`.
  // That offset has at most 6 bits, so by SmallCount's proof the close quotient is below, on or
  // above it just as the true one is. A `low` further off rounds to another result, and decides
  // nothing. is_moderate() keeps these offsets from underflow.
  __device__ __forceinline__ Rounded try_round(SmallCount count, Kind kind) const {
    if (special != 0) return {round_to(special, kind), true};
    const Pair sum = two_sum(head, errors.high);
    if (sum.high == 0) return {0, errors.low == errors.high};
    if (kind != Kind::kFloat64 || !is_moderate(sum.high))
      return try_round_mean(estimate(), count.value(), kind);
    const auto [rough, remainder] = count.divide_roughly(sum.high);
    const double high = __dadd_ru(remainder, sum.low);
    const double low = __dadd_rd(__dadd_rd(remainder, sum.low), __dsub_rd(errors.low, errors.high));
    const double mean = rough + count.divide_closely(high);
    return {round_to(mean, kind), low == high || mean == rough + count.divide_closely(low)};
  }

  // With no division: the exact sum lies between `head` plus either end of `errors`. An overflow
  // decides nothing, as it may have happened on the way.
  __device__ __forceinline__ Rounded try_round(Kind kind) const {
    if (special != 0) return {round_to(special, kind), true};
    const uint64_t bits = round_sum(head, errors.high, kind);
    return {bits, is_finite(head + errors.high) && bits == round_sum(head, errors.low, kind)};
  }

  __device__ __forceinline__ bool try_store(const Job& job, Target target) const {
    return try_store_estimate(job, target, estimate());
  }

 private:
  __device__ __forceinline__ void add_to_head(double term) {
    const Pair sum = two_sum(head, term);
    head = sum.high;
    errors.add(sum.low);
  }
};

template <class Term>
using BracketOf = std::conditional_t<sizeof(Term) == 4, Bracket, HeadAndBracket>;

// Tiny groups are bound by their additions, so those of missing rows are skipped from these on.
constexpr __device__ bool is_worth_skipping(int row) { return row == 2 || row == 4; }

}  // namespace reduce::cuda
