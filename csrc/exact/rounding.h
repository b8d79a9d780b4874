// Rounding to nearest, ties to even. Results are bit patterns.
#pragma once

#include "exact/superaccumulator.h"

namespace reduce {

// Rounds magnitude * 2^exponent. `sticky` says that the true value is a little larger; the
// magnitude then has more bits than the format.
REDUCE_INLINE uint64_t round_magnitude(uint64_t magnitude, int exponent, bool sticky,
                                       Format format) {
  if (magnitude == 0) return 0;
  const int top = exponent + bit_width(magnitude) - 1;
  if (top > format.bias()) return format.infinity();
  const int unit = max(top - format.fraction_bits, format.lowest_bit());
  const int dropped = unit - exponent;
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
  // The leading one, and a carry out of the fraction, both land in the exponent field.
  return (static_cast<uint64_t>(unit - format.lowest_bit()) << format.fraction_bits) + kept;
}

REDUCE_INLINE uint64_t magnitude_of(int64_t value) {
  return value < 0 ? 0 - static_cast<uint64_t>(value) : static_cast<uint64_t>(value);
}

// For a 16-bit format, with no branch. Adding a power of two whose last bit is the result's
// makes the hardware round there.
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

// By the hardware, in the default mode. Every NaN becomes the one with sign and payload clear.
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

// The same, which spares a GPU the way through float64.
REDUCE_INLINE uint64_t round_to(float value, DType dtype) {
  if (value != value) return format_of(dtype).nan();
  if (dtype == DType::kFloat32) return std::bit_cast<uint32_t>(value);
#ifdef __CUDA_ARCH__
  if (dtype == DType::kFloat16) return __half_as_ushort(__float2half_rn(value));
  if (dtype == DType::kBFloat16) return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#endif
  return round_to(static_cast<double>(value), dtype);
}

// The sign and size of a number whose limbs were replaced by its left-aligned magnitude.
struct Aligned {
  bool zero;
  bool negative;
  int top_bit;      // the magnitude was in [2^top_bit, 2^(top_bit + 1))
  int lowest_limb;  // the limbs below it are zero
};

// Puts the leading one on bit 30 of the top limb, which leaves long division one bit to grow.
REDUCE_OUTLINE Aligned align_left(SuperaccumulatorView number) {
  int64_t* limb = number.word;
  const int last = number.layout.limbs - 1;
  number.carry(0);
  const bool negative = limb[last] < 0;
  if (negative) {
    for (int k = 0; k <= last; ++k) limb[k] = wrapping_add(~limb[k], 1);
    number.carry(0);
  }
  limb[last] &= INT32_MAX;  // No sum reaches further; a made-up state might.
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

struct Quotient {
  bool negative;
  uint64_t magnitude;
  int exponent;
  bool sticky;

  REDUCE_INLINE uint64_t rounded(Format format) const {
    return format.sign(negative) | round_magnitude(magnitude, exponent, sticky, format);
  }
};

// Long division of two finite numbers in one layout, to enough bits for `format` or a coarser one.
// The divisor is aligned already, and not zero. The dividend is overwritten.
REDUCE_OUTLINE Quotient divide(SuperaccumulatorView dividend, SuperaccumulatorView divisor,
                               Aligned below, Format format) {
  const Aligned above = align_left(dividend);
  if (above.zero) return {};

  int64_t* rest = dividend.word;
  const int first = min(above.lowest_limb, below.lowest_limb);
  const int last = dividend.layout.limbs - 1;
  // The first bit may be zero; then come the leading one, the fraction and the half bit.
  const int steps = format.fraction_bits + 3;
  uint64_t quotient = 0;
  bool sticky = false;
  for (int step = 0; step < steps; ++step) {
    int differing = last;
    while (differing > first && rest[differing] == divisor.word[differing]) --differing;
    const bool fits = rest[differing] >= divisor.word[differing];
    quotient = 2 * quotient + static_cast<uint64_t>(fits);
    int64_t carry = 0;
    sticky = false;
    for (int k = first; k <= last; ++k) {
      carry += 2 * (rest[k] - (fits ? divisor.word[k] : 0));
      rest[k] = static_cast<uint32_t>(carry);
      sticky = sticky || rest[k] != 0;
      carry >>= kLimbBits;
    }
  }
  const int exponent = above.top_bit - below.top_bit - (steps - 1);
  return {above.negative != below.negative, quotient, exponent, sticky};
}

}  // namespace reduce
