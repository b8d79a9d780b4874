// The arithmetic of center and normalize on each value of a cloud, once the cloud's mean is known.
#pragma once

#include "job/job.h"

namespace reduce {

template <class T>
REDUCE_INLINE T from_bits(uint64_t bits) {
  return std::bit_cast<T>(static_cast<StoredBitsOf<T>>(bits));
}

// Rounds a result of arithmetic to the points' type T. The 16-bit types are worked on in float32,
// which has over twice their bits, so rounding twice changes no difference or quotient.
template <class T>
REDUCE_INLINE T as_stored(RealOf<T> value) {
  return from_bits<T>(round_to(value, kDTypeOf<T>));
}

template <class T>
using MeanOf = SplitMean<RealOf<T>>;

// The offset of a value from its mean, rounded to T.
template <class T>
REDUCE_INLINE RealOf<T> centered(T value, MeanOf<T> mean) {
  const RealOf<T> offset = mean.taken_from(as_real(value));
  return sizeof(T) == 2 ? as_real(as_stored<T>(offset)) : offset;
}

// Where the offsets of float64 points or their squares overflow, the offsets are multiplied by
// this.
inline constexpr double kFarScale = 0x1p-600;

// The offset that centered() gives, but worked out again in float64 if it overflows T. For float64
// points, the result is always multiplied by kFarScale.
template <class T>
REDUCE_INLINE double far_offset(T value, MeanOf<T> mean) {
  const double offset = centered(value, mean);
  if constexpr (sizeof(T) == 8) {
    return is_finite(offset) ? offset * kFarScale : value * kFarScale - mean.mean * kFarScale;
  } else {
    if (is_finite(offset)) return offset;
    // Either subtraction of SplitMean::taken_from() may be the one that overflowed. Returning the
    // difference of larger magnitude makes sure that the radius overflows T too.
    const double first = as_double(value) - mean.high;
    const double second = first - mean.low;
    return fabs(first) < fabs(second) ? second : first;
  }
}

// An unsigned key that rises with a row's distance from the mean, and is highest for a NaN. The
// largest key of a cloud gives its radius.
//
// For narrow points, the key holds the float64 bits of the squared distance. The squares of float64
// offsets may leave float64's range, so for float64 points the key holds the bits of the distance.
// If the distance overflows too, the key holds distance * kFarScale and has its top bit set.
struct DistanceKey {
  uint64_t bits = 0;

  REDUCE_INLINE void merge(DistanceKey other) { bits = max(bits, other.bits); }

  REDUCE_INLINE bool is_nan() const { return bits == kNaN; }

  // The key of a row whose squared offsets do not overflow. If they do, this gives the key of a
  // NaN. `offset(c)` is what centered() gives in column c.
  REDUCE_CALLS_EITHER_SIDE
  template <class T, class Count, class Offset>
  static REDUCE_INLINE DistanceKey of_near_row(Count columns, const Offset& offset) {
    const auto squares = [&](double scale) REDUCE_INLINE_LAMBDA {
      return sum_of_squares<16>(columns,
                                [&](int64_t c) REDUCE_INLINE_LAMBDA { return offset(c) * scale; });
    };
    double size = squares(1);
    // The squares of tiny float64 offsets may have underflowed, so they are added again at a scale
    // of 2^600, where none does. If none had underflowed, that power of two changes no bit.
    if constexpr (sizeof(T) == 8)
      size = size < 0x1p-900 ? scaled_down(sqrt(squares(0x1p600))) : sqrt(size);
    // The test is on the bits, since integers compare at full speed on cards with slow float64.
    const auto key = std::bit_cast<uint64_t>(size);
    return {key < format_of(DType::kFloat64).infinity() ? key : kNaN};
  }

  // The key of any row. `far(c)` is what far_offset() gives in column c.
  REDUCE_CALLS_EITHER_SIDE
  template <class T, class Count, class Offset, class Far>
  static REDUCE_INLINE DistanceKey of_row(Count columns, const Offset& offset, const Far& far) {
    const DistanceKey near = of_near_row<T>(columns, offset);
    if (__builtin_expect(!near.is_nan(), 1)) return near;
    return of_far_squares<T>(sum_of_squares<1>(columns, far));
  }

  // Given that this is a cloud's largest key, whether of_near_row() may overflow on one of the
  // cloud's rows.
  template <class T>
  REDUCE_INLINE bool may_have_overflowed() const {
    return !(as_double(radius<T>()) < (sizeof(T) == 8 ? 0x1p500 : HUGE_VAL));
  }

  // The distance, rounded up to `Result` so that no point lies beyond the radius.
  template <class T, class Result = T>
  REDUCE_INLINE Result radius() const {
    const bool is_far = bits >= kFar && !is_nan();
    const double unrounded = is_far ? HUGE_VAL : distance<T>();
    const uint64_t nearest = round_to(unrounded, kDTypeOf<Result>);
    return from_bits<Result>(nearest + (as_double(from_bits<Result>(nearest)) < unrounded ? 1 : 0));
  }

  // The distance in float64. If the radius overflows T, the distance is scaled as the results of
  // far_offset() are.
  template <class T>
  REDUCE_INLINE double distance() const {
    const auto size = std::bit_cast<double>(bits & ~kFar);
    return sizeof(T) == 8 ? size : sqrt(size);
  }

 private:
  static constexpr uint64_t kFar = uint64_t{1} << 63;
  static constexpr uint64_t kNaN = UINT64_MAX;

  // The squares are added in the order of their columns, which fixes the bits of the sum. `columns`
  // is their number, or else an object that finds such a sum by itself.
  REDUCE_CALLS_EITHER_SIDE
  template <int kUnrolled, class Count, class Value>
  static REDUCE_INLINE double sum_of_squares(Count columns, const Value& value) {
    const auto square = [&](int64_t c) REDUCE_INLINE_LAMBDA {
      const double root = value(c);
      return root * root;
    };
    if constexpr (std::is_convertible_v<Count, int64_t>) {
      double sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll kUnrolled
#endif
      for (int64_t c = 0; c < columns; ++c) sum += square(c);
      return sum;
    } else {
      return columns.sum_in_order(square);
    }
  }

  // `squares` is the sum of the squares of a row's far_offset() values.
  template <class T>
  static REDUCE_INLINE DistanceKey of_far_squares(double squares) {
    if (reduce::is_nan(squares)) return {kNaN};
    if (sizeof(T) < 8) return {std::bit_cast<uint64_t>(squares)};
    const double scaled = sqrt(squares);
    const double whole = scaled * (1 / kFarScale);
    return {is_finite(whole) ? std::bit_cast<uint64_t>(whole)
                             : kFar | std::bit_cast<uint64_t>(scaled)};
  }

  // distance * 2^-600, rounded up. A subnormal result may have so few bits that rounding to nearest
  // would leave points beyond the radius.
  static REDUCE_INLINE double scaled_down(double distance) {
    const double nearest = distance * 0x1p-600;
    return nearest * 0x1p600 < distance ? nearest + 0x1p-1074 : nearest;
  }
};

// A value once it is centered and divided by the radius, which must not be infinite. A radius of 0
// leaves the offset unscaled.
template <class T>
REDUCE_INLINE T moved(T value, MeanOf<T> mean, RealOf<T> radius) {
  const RealOf<T> offset = centered(value, mean);
  return as_stored<T>(radius == 0 ? offset : offset / radius);
}

// Replaces moved() for a cloud whose radius overflows T. `farthest` is the cloud's largest key.
template <class T>
REDUCE_OUTLINE T moved_far(T value, MeanOf<T> mean, DistanceKey farthest) {
  return from_bits<T>(round_to(far_offset(value, mean) / farthest.distance<T>(), kDTypeOf<T>));
}

// Makes a job for the means of narrow points also store each mean as a SplitMean, in memory that
// `scratch(count)` provides. The means of float64 points are subtracted as they are, and need no
// second form.
template <class Scratch>
Job with_split_means(Job job, const Scratch& scratch) {
  job.splits_precise_result = job.values.dtype != DType::kFloat64;
  if (job.splits_precise_result) job.precise_result = scratch(job.groups * job.columns);
  return job;
}

// One cloud's means, once the job from with_split_means() has run.
template <class T>
REDUCE_INLINE const MeanOf<T>* means_of(const Job& job, int64_t group) {
  const void* means = sizeof(T) == 8 ? job.result : job.precise_result;
  return static_cast<const MeanOf<T>*>(means) + group * job.columns;
}

// The epilogue of center and normalize. It follows a job for the means of padded float clouds,
// whose results have the points' type and which has no skip_nonfinite. All three arrays are
// contiguous.
struct Centering {
  void* points = nullptr;
  void* radii = nullptr;        // if the points are to be scaled too
  uint8_t* farthest = nullptr;  // if wanted: whether each row is kept, and lies at its radius
  bool has_wide_radii = false;  // whether the radii of float16 points are stored as float32

  // `distance` is the cloud's largest key, and `radius` is its radius<T>().
  template <class T>
  REDUCE_INLINE void store_radius(int64_t group, T radius, DistanceKey distance) const {
    if (radii == nullptr) return;
    if (!std::is_same_v<T, Float16> || !has_wide_radii) {
      static_cast<T*>(radii)[group] = radius;
      return;
    }
    // The radius that the user gets is this float32 radius rounded to float16, which must overflow
    // if `radius` did. So in that case the float32 radius is rounded up to float16's 11 bits.
    constexpr uint32_t kExtraBits = (1U << 13) - 1;
    const auto wide = std::bit_cast<uint32_t>(distance.radius<T, float>());
    static_cast<float*>(radii)[group] =
        std::isinf(as_real(radius)) ? std::bit_cast<float>((wide + kExtraBits) & ~kExtraBits)
                                    : static_cast<float>(as_real(radius));
  }
};

}  // namespace reduce
