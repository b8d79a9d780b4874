// Turns the merged words of an output's shared accumulators into its results.
#pragma once

#include "cuda/accumulate/rounding_test.cuh"

namespace reduce::cuda {

// The rounding test for a superaccumulator of narrow terms. The whole kernel waits for the one
// thread that calls this, so it takes the usual cases in fewer instructions than store_exact().
REDUCE_DEVICE bool try_store_narrow(const Job& job, Target target, int64_t* words) {
  constexpr LimbLayout kLayout = layout_for<float>();
  if ((words[kLayout.limbs] | words[kLayout.limbs + 1] | words[kLayout.limbs + 2]) != 0)
    return false;
  // An Interval decides a float64 result only if the sum is exactly one float64, which is rare.
  if (job.wants_float64())
    return try_store_estimate(job, target, reduce::estimate_of(words, kLayout));
  return try_store(job, target, interval_of({words, kLayout}));
}

// In each of an output's sums, all words before `first` and after `last` are zero.
struct UsedWords {
  // The limb of 2^0 always counts as used, so that the range is never empty.
  static constexpr int kOnes = -layout_for<double>().lowest_bit / kLimbBits;

  int first = kOnes;
  int last = kOnes;
};

// The rounding test for sums of float64 terms. It reads only the few limbs that are in use.
REDUCE_DEVICE bool try_store_used(const Job& job, Target target, int64_t* words, UsedWords used) {
  constexpr LimbLayout kLayout = layout_for<double>();
  const LimbLayout layout{kLayout.weight(used.first), used.last + 1 - used.first};
  // interval_of() needs limb weights that are normal numbers, and finite when multiplied by 2^63.
  // These limits ensure both with a margin. The flag words follow the highest limb, so the upper
  // limit also turns away a sum that is not finite.
  if (layout.lowest_bit < -900 || kLayout.weight(used.last) > 900) return false;
  const SuperaccumulatorView sum{words + used.first, layout};
  if (job.divides_by_weight())
    return try_store(job, target, estimate_of(sum),
                     estimate_of(SuperaccumulatorView{sum.word + kSuperaccumulatorWords, layout}));
  if (job.term == TermKind::kValue && !job.wants_float64())
    return try_store(job, target, interval_of(sum));
  return try_store_estimate(job, target, estimate_of(sum));
}

// `words` holds the merged words of each of the output's sums, back to back.
template <bool kExtremes>
REDUCE_DEVICE void store_merged(const Job& job, Target target, int64_t* words, bool is_narrow,
                                UsedWords used) {
  const auto first = static_cast<uint64_t>(words[0]);
  const auto second = static_cast<uint64_t>(words[1]);
  if (job.combine == Combine::kIntegerSum)
    return store_total(job, target, IntegerSum<uint64_t>{first});
  if (!kExtremes) {
    if (is_narrow ? try_store_narrow(job, target, words) : try_store_used(job, target, words, used))
      return;
    return store_exact(job, target, words, is_narrow ? layout_for<float>() : layout_for<double>());
  }
  if (!is_narrow) return store_total<uint64_t>(job, target, {first, second});
  store_total<uint32_t>(job, target, {static_cast<uint32_t>(first), static_cast<uint32_t>(second)});
}

}  // namespace reduce::cuda
