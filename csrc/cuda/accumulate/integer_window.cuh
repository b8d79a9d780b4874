// The thread stage of products in long groups. It adds float64 terms with no float64 operation,
// where a Window takes seven for each.
#pragma once

#include "cuda/accumulate/bins.cuh"

namespace reduce::cuda {

// A term whose exponent field is base + s, for s from 1 to kSpan, is its 53-bit mantissa times 2^s
// in units of the window, and a 128-bit integer adds those exactly. Other terms stray, and go
// straight to the bin. The base is never negative, and base + kSpan is a finite exponent, so zeros,
// subnormals, infinities and NaN lie outside.
template <class Rows, int kRows, int kSlots>
class IntegerWindow {
 public:
  // `rows.at(row, slot)` gives a term, and `own.bins()` the thread's bin for each slot.
  template <class OwnBins>
  __device__ __forceinline__ void add(const Rows& rows, const OwnBins& own) {
    if (__builtin_expect(bundles_left_ == 0, 0)) move(base_for(rows), own);
    --bundles_left_;
    bool has_strays = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (Rows::first_like(slot) != slot) continue;
        const double term = rows.at(row, slot);
        has_strays |= is_stray(term, base_);
        sums_[slot] += in_units(term, base_);
      }
    }
    if (__builtin_expect(!has_strays, 1)) return;
    const int base = add_strays(rows, base_, own.bins());
    additions_.count<Ops>(kRows * kSlots, own);
    if (base > base_) move(base, own);
  }

  template <class OwnBins>
  __device__ __forceinline__ void flush(const OwnBins& own) {
    const auto bins = own.bins();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      add_sum(bins[slot], sums_[Rows::first_like(slot)], base_);
#pragma unroll
    for (Sum& sum : sums_) sum = 0;
  }

 private:
  using Ops = BinOps<Combine::kExactSum, double>;
  using Sum = unsigned __int128;
  static constexpr Format kFormat = format_of(DType::kFloat64);
  static constexpr int kSpan = 63;
  // A term is under 2^(53 + kSpan), so a sum of this many bundles stays under 2^126.
  static constexpr int kBundleBudget = (1 << (126 - 53 - kSpan)) / kRows;
  static_assert(kFitsCarryBudget<kLongThreads, (kRows + 2) * kSlots>);

  static __device__ __forceinline__ int field_of(double term) {
    return __double2hiint(term) >> (kFormat.fraction_bits - 32) & kFormat.special_exponent();
  }

  static __device__ __forceinline__ bool is_inside(double term, int base) {
    return static_cast<unsigned>(field_of(term) - base - 1) < kSpan;
  }

  static __device__ __forceinline__ bool is_stray(double term, int base) {
    return !is_inside(term, base) &
           ((__double2hiint(term) & INT32_MAX | __double2loint(term)) != 0);
  }

  // 0 for a term outside. Shifts of its halves take half the instructions of a 128-bit one.
  static __device__ __forceinline__ Sum in_units(double term, int base) {
    constexpr int64_t kLeadingOne = int64_t{1} << kFormat.fraction_bits;
    const auto bits = std::bit_cast<int64_t>(term);
    const int64_t size = is_inside(term, base) ? (bits & (kLeadingOne - 1)) | kLeadingOne : 0;
    const int64_t mantissa = bits < 0 ? -size : size;
    const int shift = field_of(term) - base;
    return Sum{static_cast<uint64_t>(mantissa >> (-shift & 63))} << 64 |
           static_cast<uint64_t>(mantissa << (shift & 63));
  }

  // The rare steps are not inlined, or else the compiler keeps every term in registers for them.

  // Puts the largest finite term a little under the top.
  static __device__ __noinline__ int base_for(Rows rows) {
    int top = 0;
#pragma unroll
    for (int k = 0; k < kRows * kSlots; ++k) {
      const int field = field_of(rows.at(k / kSlots, k % kSlots));
      if (field != kFormat.special_exponent()) top = max(top, field);
    }
    return max(min(top + kProductHeadroom, kFormat.special_exponent() - 1) - kSpan, 0);
  }

  // Returns a higher base if a finite term lay above the window.
  template <class SlotBins>
  static __device__ __noinline__ int add_strays(Rows rows, int base, SlotBins bins) {
    bool is_too_low = false;
#pragma unroll
    for (int k = 0; k < kRows * kSlots; ++k) {
      const double term = rows.at(k / kSlots, k % kSlots);
      if (!is_stray(term, base)) continue;
      add_stray(bins[k % kSlots], term);
      is_too_low |= field_of(term) > base && field_of(term) != kFormat.special_exponent();
    }
    return is_too_low ? base_for(rows) : base;
  }

  static __device__ __noinline__ void add_stray(Bin bin, double term) { Ops::add(bin, term); }

  static __device__ __noinline__ void add_sum(Bin bin, Sum sum, int base) {
    if (sum == 0) return;
    const int exponent = base - 1 + kFormat.lowest_bit();
    const auto low = static_cast<int64_t>(sum);
    Ops::add_scaled(bin, Scaled<int64_t>{low, exponent});
    Ops::add_scaled(bin, Scaled<int64_t>{static_cast<int64_t>((sum - low) >> 64), exponent + 64});
  }

  template <class OwnBins>
  __device__ __forceinline__ void move(int base, const OwnBins& own) {
    flush(own);
    additions_.count<Ops>(2 * kSlots, own);
    base_ = base;
    bundles_left_ = kBundleBudget;
  }

  Sum sums_[kSlots] = {};
  int base_ = 0;
  int bundles_left_ = 0;  // before the sums could overflow
  Additions additions_;
};

}  // namespace reduce::cuda
