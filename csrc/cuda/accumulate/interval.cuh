// Sums rounded down and up, which enclose the exact one.
#pragma once

#include "elementwise/packs.h"
#include "exact/estimate.h"

namespace reduce::cuda {

__device__ __forceinline__ float add_down(float a, float b) { return __fadd_rd(a, b); }
__device__ __forceinline__ float add_up(float a, float b) { return __fadd_ru(a, b); }
__device__ __forceinline__ float add_inward(float a, float b) { return __fadd_rz(a, b); }
__device__ __forceinline__ double add_down(double a, double b) { return __dadd_rd(a, b); }
__device__ __forceinline__ double add_up(double a, double b) { return __dadd_ru(a, b); }
__device__ __forceinline__ double add_inward(double a, double b) { return __dadd_rz(a, b); }

// Each addition rounds `low` down and `high` up, so low <= the exact sum <= high in any order. They
// part only when an addition rounds. In float64, that takes a narrow term 2^29 times smaller than
// the sum so far; narrow terms cannot overflow it, and a NaN or an infinity makes both bounds the
// result that it should be.
template <class Real>
struct Interval {
  Real low = 0;
  Real high = 0;

  __device__ __forceinline__ void add(Real term) { merge({term, term}); }

  // Of two narrow values, in float64.
  __device__ __forceinline__ void add_product(Real a, Real b) {
    low = __fma_rd(a, b, low);
    high = __fma_ru(a, b, high);
  }

  __device__ __forceinline__ void merge(const Interval& other) {
    low = add_down(low, other.low);
    high = add_up(high, other.high);
  }
};

// Encloses a * b + c, also where that underflows.
__device__ __forceinline__ Interval<float> interval_of_fma(float a, float b, float c) {
  return {__fmaf_rd(a, b, c), __fmaf_ru(a, b, c)};
}

// A rounded sum, and an interval around the sum of its errors: twice the precision of `Real`. With
// it, narrow terms need no float64.
//
// The exact sum lies between `leading` plus either bound of `errors`. A leading part that
// overflows, or a term that is not finite, makes those bounds NaN for good. `inward` tells the two
// apart. It is the sum rounded toward zero, which never overflows, so it is finite unless a term is
// not, and then it is the result.
template <class Real>
struct CompensatedSum {
  Real leading = 0;
  Interval<Real> errors;
  Real inward = 0;

  __device__ __forceinline__ void add(Real term) {
    inward = add_inward(inward, term);
    add_to_leading(term);
  }

  // As two_sum(), the leading part grows by `taken` less an exact error. What that leaves of the
  // product takes one fused operation for each bound.
  __device__ __forceinline__ void add_product(float a, float b) {
    inward = __fmaf_rz(a, b, inward);
    const float sum = leading + a * b;
    const float taken = sum - leading;
    errors.add(leading - (sum - taken));
    errors.merge(interval_of_fma(a, b, -taken));
    leading = sum;
  }

  __device__ __forceinline__ void merge(const CompensatedSum& other) {
    inward = add_inward(inward, other.inward);
    errors.merge(other.errors);
    add_to_leading(other.leading);
  }

 private:
  __device__ __forceinline__ void add_to_leading(Real term) {
    const PairOf<Real> sum = two_sum(leading, term);
    leading = sum.high;
    errors.add(sum.low);
  }
};

template <class Term>
using Float64Sum = std::conditional_t<sizeof(Term) == 4, Interval<double>, CompensatedSum<double>>;

// Tiny groups are bound by their additions, so those of missing rows are skipped from these on.
constexpr __device__ bool is_worth_skipping(int row) { return row == 2 || row == 4; }

}  // namespace reduce::cuda
