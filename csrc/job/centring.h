// What center and normalize do to a cloud once its mean is known, value by value.
#pragma once

#include "job/job.h"

namespace reduce {

// It follows the job for the means of padded float clouds, in their own type and without
// skip_nonfinite. All three results are contiguous.
struct Centring {
  void* points = nullptr;
  void* radii = nullptr;        // if the points are to be scaled too
  uint8_t* farthest = nullptr;  // if wanted: whether each row is kept, and lies at its radius
};

template <class T>
REDUCE_INLINE T from_bits(uint64_t bits) {
  return std::bit_cast<T>(static_cast<StoredBitsOf<T>>(bits));
}

// Half types go through float32. It has over twice their bits, so rounding twice changes no
// difference or quotient.
template <class T>
REDUCE_INLINE T as_stored(RealOf<T> value) {
  return from_bits<T>(round_to(value, kKindOf<T>));
}

template <class T>
REDUCE_INLINE RealOf<T> centred(T value, T centroid) {
  const RealOf<T> offset = as_real(value) - as_real(centroid);
  return sizeof(T) == 2 ? as_real(as_stored<T>(offset)) : offset;
}

// A row's reach rises with its distance from the centroid, and is highest for a NaN. It holds the
// bits of the squared distance. float64 squares may leave the range, so there it is the distance.
struct Reach {
  uint64_t bits = 0;

  REDUCE_INLINE void merge(Reach other) { bits = larger(bits, other.bits); }

  // `offset(c)` is the centred value in column c.
  REDUCE_CALLS_EITHER_SIDE
  template <class T, class Count, class Offset>
  static REDUCE_INLINE Reach of_row(Count columns, const Offset& offset) {
    const auto squares = [&](double scale) REDUCE_INLINE_LAMBDA {
      double sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 16
#endif
      for (int64_t c = 0; c < columns; ++c) {
        const double scaled = offset(c) * scale;
        sum += scaled * scaled;
      }
      return sum;
    };
    double size = squares(1);
    if constexpr (sizeof(T) == 8) {
      // A power of two changes no bit unless a square left the range, and after these none does.
      size = size > DBL_MAX    ? sqrt(squares(0x1p-600)) * 0x1p600
             : size < 0x1p-900 ? scaled_down(sqrt(squares(0x1p600)))
                               : sqrt(size);
    }
    return {std::bit_cast<uint64_t>(size) & INT64_MAX};
  }

  // The distance, rounded up to T.
  template <class T>
  REDUCE_INLINE T radius() const {
    const double distance =
        sizeof(T) == 8 ? std::bit_cast<double>(bits) : sqrt(std::bit_cast<double>(bits));
    const uint64_t nearest = round_to(distance, kKindOf<T>);
    return from_bits<T>(nearest + (as_double(from_bits<T>(nearest)) < distance ? 1 : 0));
  }

 private:
  // A subnormal may have so few bits that it must be rounded up to hold the cloud.
  static REDUCE_INLINE double scaled_down(double distance) {
    const double nearest = distance * 0x1p-600;
    return nearest * 0x1p600 < distance ? nearest + 0x1p-1074 : nearest;
  }
};

// A radius of 0 scales nothing. An infinite one gives zeros, also where the offset overflowed.
template <class T>
REDUCE_INLINE T moved(T value, T centroid, RealOf<T> radius) {
  const RealOf<T> offset = centred(value, centroid);
  if (radius == 0) return as_stored<T>(offset);
  const RealOf<T> sign = std::copysign(RealOf<T>{1}, offset);
  return as_stored<T>((std::isinf(radius) ? sign : offset) / radius);
}

}  // namespace reduce
