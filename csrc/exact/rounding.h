// Rounds floats, scaled integers and quotients of superaccumulators to nearest, ties to even.
// Results are the bit patterns of the target format.
#pragma once

#include "exact/superaccumulator.h"

namespace reduce {

// Rounds magnitude * 2^exponent to `format`. `sticky` says that the true value has further nonzero
// bits below those of `magnitude`. In that case `magnitude` must have more bits than the format
// keeps.
REDUCE_INLINE uint64_t round_magnitude(uint64_t magnitude, int exponent, bool sticky,
                                       Format format) {
  if (magnitude == 0) return 0;
  const int top = exponent + bit_width(magnitude) - 1;
  if (top > format.bias()) return format.infinity();
  const int ulp_exponent = max(top - format.fraction_bits, format.lowest_bit());
  const int dropped = ulp_exponent - exponent;
  if (dropped > 64) return 0;
  uint64_t kept = 0;
  if (dropped <= 0) {
    kept = magnitude << -dropped;
  } else {
    const uint64_t half = uint64_t{1} << (dropped - 1);
    const bool past_half = sticky || (magnitude & (half - 1)) != 0;
    kept = magnitude >> (dropped - 1) >> 1;
    if ((magnitude & half) != 0 && (past_half || (kept & 1) != 0)) ++kept;
  }
  // `kept` includes the leading one of a normal number, which adds 1 to the exponent field. If
  // rounding carried out of the fraction, that carry lands in the exponent field too.
  return (static_cast<uint64_t>(ulp_exponent - format.lowest_bit()) << format.fraction_bits) + kept;
}

REDUCE_INLINE uint64_t magnitude_of(int64_t value) {
  return value < 0 ? 0 - static_cast<uint64_t>(value) : static_cast<uint64_t>(value);
}

// Rounds a value that is not NaN to a 16-bit format, with no branch. `shifter` is the power of two
// whose float64 ulp equals the result's ulp. Adding it makes the hardware round at that bit, and
// leaves the result's significand in the low bits of the sum.
REDUCE_INLINE uint64_t round_by_adding(double value, Format format) {
  constexpr Format kDouble = format_of(DType::kFloat64);
  const double size = min(fabs(value), power_of_two(format.bias() + 1));
  const double least_normal = power_of_two(1 - format.bias());
  const uint64_t binade = std::bit_cast<uint64_t>(max(size, least_normal)) & kDouble.infinity();
  const int dropped = kDouble.fraction_bits - format.fraction_bits;
  const uint64_t shifter = binade + (static_cast<uint64_t>(dropped) << kDouble.fraction_bits);
  const uint64_t kept = std::bit_cast<uint64_t>(size + std::bit_cast<double>(shifter)) - shifter;
  const uint64_t sign = std::bit_cast<uint64_t>(value) >> 63 << 15;
  return sign | (((binade - std::bit_cast<uint64_t>(least_normal)) >> dropped) + kept);
}

// Rounds `value` to the float type `dtype`. The hardware does the rounding, so it must be in its
// default mode. Every NaN becomes the quiet NaN whose sign and payload are clear.
REDUCE_INLINE uint64_t round_to(double value, DType dtype) {
  if (is_nan(value)) return format_of(dtype).nan();
  if (dtype == DType::kFloat32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == DType::kFloat64) return std::bit_cast<uint64_t>(value);
#ifdef __CUDA_ARCH__
  if (dtype == DType::kFloat16) return __half_as_ushort(__double2half(value));
#endif
#if __CUDA_ARCH__ >= 900
  return __bfloat16_as_ushort(__double2bfloat16(value));
#else
  return round_by_adding(value, format_of(dtype));
#endif
}

// This overload for float32 spares a GPU the conversion to float64.
REDUCE_INLINE uint64_t round_to(float value, DType dtype) {
  if (value != value) return format_of(dtype).nan();
  if (dtype == DType::kFloat32) return std::bit_cast<uint32_t>(value);
#ifdef __CUDA_ARCH__
  if (dtype == DType::kFloat16) return __half_as_ushort(__float2half_rn(value));
  if (dtype == DType::kBFloat16) return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
  // bfloat16 is the high half of float32. The carry from the low half rounds to nearest, and even.
  const auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == DType::kBFloat16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return round_to(static_cast<double>(value), dtype);
}

// What align_left() found: the sign and scale that the number had, before its limbs were replaced
// by its left-aligned magnitude.
struct Aligned {
  bool zero;
  bool negative;
  int top_bit;      // the magnitude was in [2^top_bit, 2^(top_bit + 1))
  int lowest_limb;  // after the shift, all limbs below this one are zero
};

// Replaces the number by its magnitude, shifted so that the leading one is bit 30 of the top limb.
// Bit 31 stays free because long division doubles its remainder.
REDUCE_OUTLINE Aligned align_left(SuperaccumulatorView number) {
  int64_t* limb = number.word;
  const int last = number.layout.limbs - 1;
  number.carry(0);
  const bool negative = limb[last] < 0;
  if (negative) {
    for (int k = 0; k <= last; ++k) limb[k] = wrapping_add(~limb[k], 1);
    number.carry(0);
  }
  limb[last] &= INT32_MAX;  // No real sum has higher bits, but a made-up state might.
  int top = last;
  while (top >= 0 && limb[top] == 0) --top;
  if (top < 0) return {true, false, 0, 0};

  const int leading = top * kLimbBits + bit_width(limb[top]) - 1;
  const int shift = last * kLimbBits + 30 - leading;
  int lowest_limb = last;
  for (int k = last; k >= 0; --k) {
    const int from = k - shift / kLimbBits;
    const uint64_t high = from >= 0 ? limb[from] : 0;
    const uint64_t low = from >= 1 ? limb[from - 1] : 0;
    limb[k] = static_cast<uint32_t>((high << kLimbBits | low) >> (kLimbBits - shift % kLimbBits));
    if (limb[k] != 0) lowest_limb = k;
  }
  return {false, negative, number.layout.lowest_bit + leading, lowest_limb};
}

// A truncated quotient, magnitude * 2^exponent. `sticky` says that the remainder was not zero.
struct Quotient {
  bool negative;
  uint64_t magnitude;
  int exponent;
  bool sticky;

  REDUCE_INLINE uint64_t rounded(Format format) const {
    return format.sign(negative) | round_magnitude(magnitude, exponent, sticky, format);
  }
};

// Binary long division of two finite numbers that have the same layout. The quotient has enough
// bits to be rounded to `format`, or to any coarser format. The divisor must not be zero, and must
// have been through align_left(), which gave `aligned_divisor`. The dividend is overwritten.
REDUCE_OUTLINE Quotient divide(SuperaccumulatorView dividend, SuperaccumulatorView divisor,
                               Aligned aligned_divisor, Format format) {
  const Aligned aligned_dividend = align_left(dividend);
  if (aligned_dividend.zero) return {};

  int64_t* remainder = dividend.word;
  const int first = min(aligned_dividend.lowest_limb, aligned_divisor.lowest_limb);
  const int last = dividend.layout.limbs - 1;
  // Each step gives one bit. The first may be zero; then come the leading one, the fraction and the
  // rounding bit.
  const int steps = format.fraction_bits + 3;
  uint64_t quotient = 0;
  bool sticky = false;
  for (int step = 0; step < steps; ++step) {
    int differing = last;
    while (differing > first && remainder[differing] == divisor.word[differing]) --differing;
    const bool fits = remainder[differing] >= divisor.word[differing];
    quotient = 2 * quotient + static_cast<uint64_t>(fits);
    int64_t carry = 0;
    sticky = false;
    for (int k = first; k <= last; ++k) {
      carry += 2 * (remainder[k] - (fits ? divisor.word[k] : 0));
      remainder[k] = static_cast<uint32_t>(carry);
      sticky = sticky || remainder[k] != 0;
      carry >>= kLimbBits;
    }
  }
  const int exponent = aligned_dividend.top_bit - aligned_divisor.top_bit - (steps - 1);
  return {aligned_dividend.negative != aligned_divisor.negative, quotient, exponent, sticky};
}

}  // namespace reduce
