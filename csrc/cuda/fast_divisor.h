// Division by a number that is fixed for a launch, as one multiplication.
#pragma once

#include "exact/formats.h"

namespace reduce::cuda {

// With H = 2^(kBits - 1), the quotient of n >= 0 by d is exact if n * d < H. The reciprocal exceeds
// H / d by at most 1, so n * reciprocal / H exceeds n / d by at most n / H < 1 / d. That is too
// little to reach the next integer.
template <class Integer>
struct FastDivisor {
  using Bits = BitsOf<Integer>;
  static constexpr int kBits = 8 * sizeof(Bits);

  Integer value;
  Bits reciprocal;

  explicit FastDivisor(Integer divisor)
      : value(divisor), reciprocal((Bits{1} << (kBits - 1)) / divisor + 1) {}

#ifdef __CUDACC__
  REDUCE_DEVICE Integer quotient(Integer number) const {
    if constexpr (kBits == 32) {
      return static_cast<Integer>(__umulhi(2 * static_cast<Bits>(number), reciprocal));
    } else {
      return static_cast<Integer>(__umul64hi(2 * static_cast<Bits>(number), reciprocal));
    }
  }

  REDUCE_DEVICE Integer remainder(Integer number) const {
    return number - quotient(number) * value;
  }
#endif
};

}  // namespace reduce::cuda
