// What center and normalize do to a cloud once its mean is known, value by value.
#pragma once

#include "job/job.h"

namespace reduce {

template <class T>
REDUCE_INLINE T from_bits(uint64_t bits) {
  return std::bit_cast<T>(static_cast<StoredBitsOf<T>>(bits));
}

// Half types go through float32. It has over twice their bits, so rounding twice changes no
// difference or quotient.
template <class T>
REDUCE_INLINE T as_stored(RealOf<T> value) {
  return from_bits<T>(round_to(value, kDTypeOf<T>));
}

template <class T>
using MeanOf = SplitMean<RealOf<T>>;

template <class T>
REDUCE_INLINE RealOf<T> centered(T value, MeanOf<T> mean) {
  const RealOf<T> offset = mean.taken_from(as_real(value));
  return sizeof(T) == 2 ? as_real(as_stored<T>(offset)) : offset;
}

// Where float64 offsets or their squares overflow, they are taken times this.
inline constexpr double kFarScale = 0x1p-600;

// What centered() gives, but worked out again in float64 if it overflows T. For float64 points the
// result is times kFarScale.
template <class T>
REDUCE_INLINE double far_offset(T value, MeanOf<T> mean) {
  const double offset = centered(value, mean);
  if constexpr (sizeof(T) == 8) {
    return is_finite(offset) ? offset * kFarScale : value * kFarScale - mean.mean * kFarScale;
  } else {
    if (is_finite(offset)) return offset;
    // Either subtraction may be the one that overflowed. The larger in size overflows the radius
    // too.
    const double first = as_double(value) - mean.high;
    const double second = first - mean.low;
    return fabs(first) < fabs(second) ? second : first;
  }
}

// A row's reach rises with its distance from the mean, and is highest for a NaN. It holds the bits
// of the squared distance. float64 squares may leave the range, so there it is the distance; and if
// that overflows too, it is the distance times kFarScale, under a set top bit.
struct DistanceKey {
  uint64_t bits = 0;

  REDUCE_INLINE void merge(DistanceKey other) { bits = max(bits, other.bits); }

  REDUCE_INLINE bool is_nan() const { return bits == kNaN; }

  // `offset(c)` is what centered() gives in column c. If the squares overflow, the reach is a
  // NaN's.
  REDUCE_CALLS_EITHER_SIDE
  template <class T, class Count, class Offset>
  static REDUCE_INLINE DistanceKey of_near_row(Count columns, const Offset& offset) {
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
    // A power of two changes no bit unless a square left the range, and after this one none does.
    if constexpr (sizeof(T) == 8)
      size = size < 0x1p-900 ? scaled_down(sqrt(squares(0x1p600))) : sqrt(size);
    // Integers compare at full speed on cards with slow float64.
    const auto own = std::bit_cast<uint64_t>(size);
    return {own < format_of(DType::kFloat64).infinity() ? own : kNaN};
  }

  // For any row. `far(c)` is what far_offset() gives in column c.
  REDUCE_CALLS_EITHER_SIDE
  template <class T, class Count, class Offset, class Far>
  static REDUCE_INLINE DistanceKey of_row(Count columns, const Offset& offset, const Far& far) {
    const DistanceKey near = of_near_row<T>(columns, offset);
    if (__builtin_expect(!near.is_nan(), 1)) return near;
    double squares = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int64_t c = 0; c < columns; ++c) squares += far(c) * far(c);
    return of_far_squares<T>(squares);
  }

  // Of a cloud's largest reach: whether of_near_row() may fail for one of its rows.
  template <class T>
  REDUCE_INLINE bool may_have_overflowed() const {
    return !(as_double(radius<T>()) < (sizeof(T) == 8 ? 0x1p500 : HUGE_VAL));
  }

  // The distance, rounded up to `Result`.
  template <class T, class Result = T>
  REDUCE_INLINE Result radius() const {
    const bool is_far = bits >= kFar && !is_nan();
    const double own = is_far ? HUGE_VAL : distance<T>();
    const uint64_t nearest = round_to(own, kDTypeOf<Result>);
    return from_bits<Result>(nearest + (as_double(from_bits<Result>(nearest)) < own ? 1 : 0));
  }

  // If the radius overflows T, it is in the units of far_offset().
  template <class T>
  REDUCE_INLINE double distance() const {
    const auto size = std::bit_cast<double>(bits & ~kFar);
    return sizeof(T) == 8 ? size : sqrt(size);
  }

 private:
  static constexpr uint64_t kFar = uint64_t{1} << 63;
  static constexpr uint64_t kNaN = UINT64_MAX;

  template <class T>
  static REDUCE_INLINE DistanceKey of_far_squares(double squares) {
    if (reduce::is_nan(squares)) return {kNaN};
    if (sizeof(T) < 8) return {std::bit_cast<uint64_t>(squares)};
    const double scaled = sqrt(squares);
    const double whole = scaled * (1 / kFarScale);
    return {is_finite(whole) ? std::bit_cast<uint64_t>(whole)
                             : kFar | std::bit_cast<uint64_t>(scaled)};
  }

  // A subnormal may have so few bits that it must be rounded up to hold the cloud.
  static REDUCE_INLINE double scaled_down(double distance) {
    const double nearest = distance * 0x1p-600;
    return nearest * 0x1p600 < distance ? nearest + 0x1p-1074 : nearest;
  }
};

// For a radius that is not infinite. One of 0 scales nothing.
template <class T>
REDUCE_INLINE T moved(T value, MeanOf<T> mean, RealOf<T> radius) {
  const RealOf<T> offset = centered(value, mean);
  return as_stored<T>(radius == 0 ? offset : offset / radius);
}

// For a cloud whose radius overflows T.
template <class T>
REDUCE_OUTLINE T moved_far(T value, MeanOf<T> mean, DistanceKey farthest) {
  return from_bits<T>(round_to(far_offset(value, mean) / farthest.distance<T>(), kDTypeOf<T>));
}

// The job for the means of narrow points also gives them split, in memory that `scratch(count)`
// provides. The means of float64 points need no other form.
template <class Scratch>
Job with_split_means(Job job, const Scratch& scratch) {
  job.splits_precise_result = job.values.dtype != DType::kFloat64;
  if (job.splits_precise_result) job.precise_result = scratch(job.groups * job.columns);
  return job;
}

// One cloud's means, once that job has run.
template <class T>
REDUCE_INLINE const MeanOf<T>* means_of(const Job& job, int64_t group) {
  const void* means = sizeof(T) == 8 ? job.result : job.precise_result;
  return static_cast<const MeanOf<T>*>(means) + group * job.columns;
}

// It follows the job for the means of padded float clouds, in their own type and without
// skip_nonfinite. All three results are contiguous.
struct Centering {
  void* points = nullptr;
  void* radii = nullptr;        // if the points are to be scaled too
  uint8_t* farthest = nullptr;  // if wanted: whether each row is kept, and lies at its radius
  bool has_wide_radii = false;  // they are float32, for float16 points

  template <class T>
  REDUCE_INLINE void store_radius(int64_t group, T radius, DistanceKey distance) const {
    if (radii == nullptr) return;
    if (!std::is_same_v<T, Float16> || !has_wide_radii) {
      static_cast<T*>(radii)[group] = radius;
      return;
    }
    // The caller's radius is this one rounded to float16, which must overflow if `radius` did. So
    // this one is rounded up to float16's 11 bits.
    constexpr uint32_t kExtraBits = (1U << 13) - 1;
    const auto wide = std::bit_cast<uint32_t>(distance.radius<T, float>());
    static_cast<float*>(radii)[group] =
        std::isinf(as_real(radius)) ? std::bit_cast<float>((wide + kExtraBits) & ~kExtraBits)
                                    : static_cast<float>(as_real(radius));
  }
};

}  // namespace reduce
