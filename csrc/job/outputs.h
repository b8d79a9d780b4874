// How a group's terms combine, what divides them, and where the results go.
#pragma once

#include "exact/estimate.h"
#include "job/split_mean.h"

namespace reduce {

enum class Combine : uint8_t {
  kExactSum,    // gives `result`, or else `states`
  kExtremes,    // gives `minimum`, `maximum` or both
  kIntegerSum,  // gives `result`; it wraps around, as torch's does
  kMode,        // gives `result`: the lowest of the most frequent integers
};

// A total weight of zero gives `fill`, and so does a divisor of zero. A negative divisor gives
// `fill` too, except under kWeight. kReliability is WeightSummary::reliability_divisor().
enum class DivideBy : uint8_t { kOne, kCount, kWeight, kPositiveWeight, kReliability };

// Results are contiguous, and one that is null is not wanted.
struct Outputs {
  Combine combine = Combine::kExactSum;
  DivideBy divide_by = DivideBy::kOne;
  DType result_dtype = DType::kFloat32;
  bool splits_precise_result = false;  // stores each as a SplitMean<float>
  int64_t correction = 0;              // taken off the count or the weight
  uint64_t fill = 0;                   // the bits for a group with no row
  void* result = nullptr;
  void* minimum = nullptr;
  void* maximum = nullptr;
  double* precise_result = nullptr;  // `result` in float64, with NaN for `fill`
  int64_t* states = nullptr;         // the sums not rounded, and their counts

  // By a total weight that the job itself adds up.
  REDUCE_INLINE bool divides_by_weight() const {
    return divide_by == DivideBy::kWeight || divide_by == DivideBy::kPositiveWeight;
  }

  // The sum of the terms, then that of the weights if it divides.
  REDUCE_INLINE int sums_per_output() const { return divides_by_weight() ? 2 : 1; }

  // Whether each output is stored once, and divided by one or by just the count.
  REDUCE_INLINE bool are_simple() const {
    return divide_by <= DivideBy::kCount && correction == 0 && precise_result == nullptr &&
           states == nullptr;
  }

  // What `precise_result` holds for this value.
  REDUCE_INLINE uint64_t precise_bits(double value) const {
    return splits_precise_result ? std::bit_cast<uint64_t>(SplitMean<float>::of(value))
                                 : std::bit_cast<uint64_t>(value);
  }

  REDUCE_INLINE bool wants_float64() const {
    return result_dtype == DType::kFloat64 || precise_result != nullptr;
  }

  // For `count` kept rows, unless their weight divides. Not positive where the result is `fill`.
  template <class Count>
  REDUCE_INLINE Count divisor_for(Count count) const {
    if (count == 0) return 0;
    return divide_by == DivideBy::kCount ? count - static_cast<Count>(correction) : 1;
  }

  template <class Count, class Bits>
  REDUCE_INLINE Bits or_fill(Count count, Bits bits) const {
    return divisor_for(count) > 0 ? bits : static_cast<Bits>(fill);
  }

  // For simple outputs, whose rounded bits then go through or_fill().
  REDUCE_INLINE SmallCount small_divisor_for(int count) const {
    return SmallCount(max(divisor_for(count), 1));
  }
};

}  // namespace reduce
