// The fixed-point accumulator for products. It adds float64 terms with no float64 operation, where
// a FixedPointSum takes seven for each term.
#pragma once

#include "cuda/accumulate/shared_accumulators.cuh"

namespace reduce::cuda {

// The accumulator's range is the exponent fields base + s, for s from 1 to kSpan. Its unit is
// 2^(base - 1075), so a term in the range is its 53-bit mantissa times 2^s units, and a 128-bit
// integer adds such terms exactly. The base is never negative, and base + kSpan is the field of a
// finite number, so zeros, subnormals, infinities and NaN are always outside the range. A nonzero
// term outside is an outlier, and goes directly to the sink. FixedPointSum describes sinks.
template <class Rows, int kRows, int kSums>
class FixedPointProductSum {
 public:
  // Adds the terms of one step, which `rows.at(row, sum)` gives.
  template <class Sink>
  REDUCE_DEVICE void add(const Rows& rows, Sink& sink) {
    if (__builtin_expect(steps_left_ == 0, 0)) move_range(base_for(rows), sink);
    --steps_left_;
    bool has_outliers = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        if (Rows::first_like(sum) != sum) continue;
        const double term = rows.at(row, sum);
        has_outliers |= is_outlier(term, base_);
        totals_[sum] += in_units(term, base_);
      }
    }
    if (__builtin_expect(!has_outliers, 1)) return;
    const int base = add_outliers(rows, base_, sink.accumulators());
    sink.template count_additions<kRows * kSums>();
    if (base > base_) move_range(base, sink);
  }

  template <class Sink>
  REDUCE_DEVICE void flush(Sink& sink) {
    const auto accumulators = sink.accumulators();
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum)
      add_sum(accumulators[sum], totals_[Rows::first_like(sum)], base_);
#pragma unroll
    for (Total& total : totals_) total = 0;
  }

 private:
  using Ops = AccumulatorOps<Combine::kExactSum, double>;
  using Total = unsigned __int128;
  static constexpr Format kFormat = format_of(DType::kFloat64);
  static constexpr int kSpan = 63;
  // A term is under 2^(53 + kSpan) units, so the total of this many steps stays under 2^126.
  static constexpr int kStepBudget = (1 << (126 - 53 - kSpan)) / kRows;

  static REDUCE_DEVICE int field_of(double term) {
    return __double2hiint(term) >> (kFormat.fraction_bits - 32) & kFormat.special_exponent();
  }

  static REDUCE_DEVICE bool is_inside(double term, int base) {
    return static_cast<unsigned>(field_of(term) - base - 1) < kSpan;
  }

  static REDUCE_DEVICE bool is_outlier(double term, int base) {
    return !is_inside(term, base) &
           ((__double2hiint(term) & INT32_MAX | __double2loint(term)) != 0);
  }

  // A term outside the range gives 0. Two 64-bit shifts take half the instructions of a 128-bit
  // one.
  static REDUCE_DEVICE Total in_units(double term, int base) {
    constexpr int64_t kLeadingOne = int64_t{1} << kFormat.fraction_bits;
    const auto bits = std::bit_cast<int64_t>(term);
    const int64_t magnitude = is_inside(term, base) ? (bits & (kLeadingOne - 1)) | kLeadingOne : 0;
    const int64_t mantissa = bits < 0 ? -magnitude : magnitude;
    const int shift = field_of(term) - base;
    return Total{static_cast<uint64_t>(mantissa >> (-shift & 63))} << 64 |
           static_cast<uint64_t>(mantissa << (shift & 63));
  }

  // The rare paths are not inlined, or else the compiler keeps every term in registers for them.

  // The base that puts the largest finite term a little under the top of the range.
  static __device__ __noinline__ int base_for(Rows rows) {
    int top = 0;
#pragma unroll
    for (int k = 0; k < kRows * kSums; ++k) {
      const int field = field_of(rows.at(k / kSums, k % kSums));
      if (field != kFormat.special_exponent()) top = max(top, field);
    }
    return max(
        min(top + FixedPointPolicy::kProductHeadroom, kFormat.special_exponent() - 1) - kSpan, 0);
  }

  // Returns a higher base if a finite term lay above the range, and otherwise `base`.
  template <class Accumulators>
  static __device__ __noinline__ int add_outliers(Rows rows, int base, Accumulators accumulators) {
    bool is_above_range = false;
#pragma unroll
    for (int k = 0; k < kRows * kSums; ++k) {
      const double term = rows.at(k / kSums, k % kSums);
      if (!is_outlier(term, base)) continue;
      add_outlier(accumulators[k % kSums], term);
      is_above_range |= field_of(term) > base && field_of(term) != kFormat.special_exponent();
    }
    return is_above_range ? base_for(rows) : base;
  }

  static __device__ __noinline__ void add_outlier(SharedAccumulator accumulator, double term) {
    Ops::add(accumulator, term);
  }

  static __device__ __noinline__ void add_sum(SharedAccumulator accumulator, Total total,
                                              int base) {
    if (total == 0) return;
    const int exponent = base - 1 + kFormat.lowest_bit();
    const auto low = static_cast<int64_t>(total);
    Ops::add_scaled(accumulator, Scaled<int64_t>{low, exponent});
    Ops::add_scaled(accumulator,
                    Scaled<int64_t>{static_cast<int64_t>((total - low) >> 64), exponent + 64});
  }

  template <class Sink>
  REDUCE_DEVICE void move_range(int base, Sink& sink) {
    flush(sink);
    sink.template count_additions<2 * kSums>();
    base_ = base;
    steps_left_ = kStepBudget;
  }

  Total totals_[kSums] = {};
  int base_ = 0;
  int steps_left_ = 0;  // before the totals could overflow
};

}  // namespace reduce::cuda
