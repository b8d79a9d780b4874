// Sums rounded down and up, which enclose the exact one.
#pragma once

#include "job/results.h"

namespace reduce::cuda {

// Not inlined, so that the quick path beside it keeps its registers.
inline __device__ __noinline__ bool try_store_estimate(const Job& job, Target target,
                                                       Estimate sum) {
  return try_store(job, target, sum);
}

// float32 terms. Their float64 sums seldom round at all.
struct NarrowBracket {
  double low = 0;
  double high = 0;

  __device__ __forceinline__ void add(double term) { merge({term, term}); }

  __device__ __forceinline__ void merge(const NarrowBracket& other) {
    low = __dadd_rd(low, other.low);
    high = __dadd_ru(high, other.high);
  }

  // Rounding never changes the order of two numbers, so ends that round alike settle the result.
  __device__ __forceinline__ Rounded try_round(SmallCount count, Kind kind) const {
    const uint64_t bits = count.round_mean(high, kind);
    return {bits, low == high || bits == count.round_mean(low, kind)};
  }

  __device__ __forceinline__ bool try_store(const Job& job, Target target) const {
    if (target.count == 0 || target.count >= SmallCount::kLimit || job.precise_mean != nullptr) {
      return try_store_estimate(job, target, {high, 0, high - low});
    }
    const SmallCount count(static_cast<int>(job.operation == Operation::kMean ? target.count : 1));
    const Rounded rounded = try_round(count, job.result.kind);
    job.result.store(position_of(job, target), rounded.bits);
    return rounded.decided;
  }
};

// float64 terms: a rounded sum, and a bracket around the sum of its errors.
struct WideBracket {
  double head = 0;
  NarrowBracket errors;
  double special = 0;  // the sum of the terms that are not finite

  __device__ __forceinline__ void add(double term) {
    if (!is_finite(term)) special += term;
    add_to_head(term);
  }

  __device__ __forceinline__ void merge(const WideBracket& other) {
    special += other.special;
    errors.merge(other.errors);
    add_to_head(other.head);
  }

  __device__ __forceinline__ Estimate estimate() const {
    if (special != 0) return {special, 0, 0};
    return {head, errors.high, errors.high - errors.low};
  }

  __device__ __forceinline__ Rounded try_round(SmallCount count, Kind kind) const {
    if (special != 0) return {narrow(special, kind), true};
    return try_round_mean(estimate(), count.value(), kind);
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

}  // namespace reduce::cuda
