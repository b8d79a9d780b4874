// From what was accumulated to what is stored: empty groups, NaN, infinities, and the rounding.
#pragma once

#include "exact/estimate.h"
#include "exact/extremes.h"
#include "job/job.h"

namespace reduce {

// A state is a float64 accumulator with balanced limbs, then the count.
inline constexpr int kStateWords = kWideWords + 1;
static_assert(kStateWords == 72, "stored Accumulator states have this layout");

// One result of a job, and the number of rows that went into it.
struct Target {
  int64_t group;
  int64_t output;
  int64_t count;
};

REDUCE_INLINE int64_t position_of(const Job& job, Target target) {
  return target.group * job.columns + target.output;
}

REDUCE_INLINE void store_bits(const Job& job, Target target, uint64_t bits) {
  if (job.centre == nullptr) {
    job.result.store(position_of(job, target), bits);
    return;
  }
  const ColumnPair pair = column_pair(target.output);
  const int64_t first_row = target.group * job.columns;
  job.result.store((first_row + pair.first) * job.columns + pair.second, bits);
  job.result.store((first_row + pair.second) * job.columns + pair.first, bits);
}

// Not positive if the result is job.fill.
REDUCE_INLINE int64_t divisor_of(const Job& job, Target target) {
  if (target.count == 0) return 0;
  return job.operation == Operation::kMean ? target.count - job.correction : 1;
}

REDUCE_INLINE Rounded try_round(const Job& job, int64_t divisor, const Estimate& sum, Kind kind) {
  if (divisor <= 0) return {kind == job.result.kind ? job.fill : format_of(kind).nan(), true};
  if (is_finite(sum.head)) return try_round_mean(sum, divisor, kind);
  return {narrow(sum.head, kind), job.has_narrow_terms() || sum.error == 0};
}

// Stores the result if the estimate settles it, and says whether it did.
REDUCE_INLINE bool try_store(const Job& job, Target target, const Estimate& sum) {
  const int64_t divisor = divisor_of(job, target);
  const Rounded rounded = try_round(job, divisor, sum, job.result.kind);
  if (!rounded.decided) return false;
  store_bits(job, target, rounded.bits);
  if (job.precise_mean == nullptr) return true;
  const Rounded precise = try_round(job, divisor, sum, Kind::kFloat64);
  job.precise_mean[position_of(job, target)] = bit_cast<double>(precise.bits);
  return precise.decided;
}

REDUCE_INLINE bool try_store_weighted(const Job& job, Target target, const Estimate& sum,
                                      const Estimate& weight) {
  const Rounded rounded = weight.head == 0 && weight.is_one_double()
                              ? Rounded{job.fill, true}
                              : try_round_quotient(sum, weight, job.result.kind);
  if (rounded.decided) store_bits(job, target, rounded.bits);
  return rounded.decided;
}

// Equal sums give equal words: a sum that is not finite keeps only its one flag.
REDUCE_OUTLINE void store_state(const Job& job, Target target, WideView sum) {
  const WideView state{
      static_cast<int64_t*>(job.result.data) + position_of(job, target) * kStateWords,
      layout_for<double>()};
  state.clear();
  state.word[kWideWords] = target.count;
  const double special = sum.special();
  if (special != 0) {
    state.word[state.layout.special_word(special)] = 1;
    return;
  }
  sum.balance();
  int64_t* limb = state.word + (sum.layout.lowest_bit - state.layout.lowest_bit) / kLimbBits;
  for (int k = 0; k < sum.layout.limbs; ++k) limb[k] = sum.word[k];
}

REDUCE_OUTLINE void store_weighted(const Job& job, Target target, WideView sum, WideView weight) {
  const Format format = format_of(job.result.kind);
  const double special = sum.special();
  if (weight.special() != 0) {
    store_bits(job, target, format.nan());
  } else if (special != 0) {
    const Aligned total = align_left(weight);
    store_bits(job, target,
               total.zero ? job.fill : round_double(total.negative ? -special : special, format));
  } else if (!try_store_weighted(job, target, estimate_of(sum), estimate_of(weight))) {
    store_bits(job, target, round_quotient(sum, weight, format, job.fill));
  }
}

// Long division by the count. Both accumulators are overwritten.
REDUCE_OUTLINE uint64_t round_exactly(WideView sum, WideView spare, int64_t divisor, Kind kind) {
  const double special = sum.special();
  if (special != 0) return round_double(special, format_of(kind));
  spare.clear();
  spare.add({divisor, 0});
  return round_quotient(sum, spare, format_of(kind), 0);
}

// The room that store_exact() needs.
inline constexpr int kExactWorkSums = 3;
inline constexpr int kExactWorkWords = kExactWorkSums * kWideWords;

// `work` starts with the output's sums in `layout`, and is overwritten.
REDUCE_OUTLINE void store_exact(const Job& job, Target target, int64_t* work, WideLayout layout) {
  const WideView sum{work, layout};
  const WideView second{work + layout.words(), layout};
  if (job.operation == Operation::kState) return store_state(job, target, sum);
  if (job.weights) return store_weighted(job, target, sum, second);

  const int64_t divisor = divisor_of(job, target);
  if ((divisor <= 0 || sum.special() == 0) && try_store(job, target, estimate_of(sum))) return;
  if (job.precise_mean != nullptr) {
    const WideView copy{second.word + layout.words(), layout};
    for (int k = 0; k < layout.words(); ++k) copy.word[k] = sum.word[k];
    job.precise_mean[position_of(job, target)] =
        bit_cast<double>(round_exactly(copy, second, divisor, Kind::kFloat64));
  }
  store_bits(job, target, round_exactly(sum, second, divisor, job.result.kind));
}

// The `finish` operator: job.values holds one state for each of job.columns outputs.
REDUCE_INLINE void store_from_state(const Job& job, int64_t output, int64_t* work) {
  const int64_t* state = static_cast<const int64_t*>(job.values.data) + output * kStateWords;
  for (int k = 0; k < kWideWords; ++k) work[k] = state[k];
  store_exact(job, {0, output, state[kWideWords]}, work, layout_for<double>());
}

struct Ends {
  uint64_t lowest;
  uint64_t highest;
};

template <class Key>
REDUCE_INLINE Ends float_ends(Extremes<Key> extremes, Kind kind) {
  using Real = std::conditional_t<sizeof(Key) == 4, float, double>;
  const Real lowest = real_of<Real>(extremes.lowest());
  const Real highest = real_of<Real>(extremes.highest);
  if (!(lowest <= highest)) return {format_of(kind).nan(), format_of(kind).nan()};
  if (kind == kKindOf<Real>) return {bit_cast<Key>(lowest), bit_cast<Key>(highest)};
  return {narrow(lowest, kind), narrow(highest, kind)};
}

REDUCE_INLINE uint64_t integer_end(const Job& job, uint64_t key) {
  const uint64_t bits = job.values.kind == Kind::kUInt64 ? key : key ^ key_of(int64_t{0});
  if (!is_float(job.result.kind)) return bits;
  return narrow(integer_to_double(static_cast<int64_t>(bits), job.values.kind), job.result.kind);
}

template <class Key>
REDUCE_INLINE void store_extremes(const Job& job, Target target, Extremes<Key> extremes) {
  Ends ends{job.fill, job.fill};
  if (target.count != 0) {
    ends = sizeof(Key) == 4 || is_float(job.values.kind)
               ? float_ends(extremes, job.result.kind)
               : Ends{integer_end(job, extremes.lowest()), integer_end(job, extremes.highest)};
  }
  if (job.result) job.result.store(position_of(job, target), ends.lowest);
  if (job.maximum) job.maximum.store(position_of(job, target), ends.highest);
}

REDUCE_INLINE uint64_t key_of_integer(int64_t value, Kind kind) {
  return kind == Kind::kUInt64 ? static_cast<uint64_t>(value) : key_of(value);
}

struct IntegerSum {
  uint64_t sum = 0;

  REDUCE_INLINE void add(uint64_t term) { sum += term; }
  REDUCE_INLINE void merge(IntegerSum other) { sum += other.sum; }
};

REDUCE_INLINE void store_integer_sum(const Job& job, Target target, IntegerSum total) {
  store_bits(job, target, target.count == 0 ? job.fill : total.sum);
}

}  // namespace reduce
