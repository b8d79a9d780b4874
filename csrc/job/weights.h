// What a job that divides by its weights learns about those weights before it reads its values.
#pragma once

#include "exact/formats.h"

namespace reduce {

// A power of two by which a group's weights are multiplied. A mean does not depend on the common
// scale of its weights, but very large or small weights would make the float64 products overflow or
// underflow. Scaling changes no bit of a result as long as the weights and products are normal
// numbers both with and without the scale.
class WeightScale {
 public:
  REDUCE_INLINE explicit WeightScale(int exponent) : exponent_(exponent) {}

  // The scale that brings the magnitude `size` into (1/2, 1]. It is 1 if `size` is zero or not
  // finite.
  static REDUCE_INLINE WeightScale for_largest(double size) {
    if (size == 0 || !is_finite(size)) return WeightScale(0);
    const Scaled<int64_t> parts = decompose(size);
    return WeightScale(1 - parts.exponent - bit_width(2 * parts.integer - 1));
  }

  REDUCE_INLINE int exponent() const { return exponent_; }

  // 2^exponent may not be a normal number, so it is applied as two factors. The factor nearer to 1
  // comes first: if that multiplication rounds, the weight is so small that the second
  // multiplication gives zero anyway.
  REDUCE_INLINE double scaled(double weight) const {
    const int clamped = max(-1022, min(exponent_, 1023));
    return weight * power_of_two(exponent_ - clamped) * power_of_two(clamped);
  }

  // Whether scaled() may round this weight. Multiplying the rounded weight by a large term would
  // magnify the error, so product() avoids that.
  REDUCE_INLINE bool underflows(double weight) const {
    return exponent_ < 0 && weight != 0 && fabs(scaled(weight)) <= DBL_MIN;
  }

  // weight * term * 2^exponent, rounded once.
  REDUCE_INLINE double product(double weight, double term) const {
    return underflows(weight) ? balanced_product(weight, term, exponent_) : scaled(weight) * term;
  }

 private:
  // Gives each factor half of the product's exponent, so that both stay normal numbers and only the
  // last multiplication rounds. That exponent is clamped at -2000, where the product is zero in any
  // case.
  static REDUCE_OUTLINE double balanced_product(double weight, double term, int exponent) {
    int weight_exponent = 0;
    int term_exponent = 0;
    const double left = frexp(weight, &weight_exponent);
    if (!is_finite(term)) return left * term;
    const double right = frexp(term, &term_exponent);
    const int total = max(exponent + weight_exponent + term_exponent, -2000);
    return left * power_of_two(total / 2) * (right * power_of_two(total - total / 2));
  }

  int exponent_;
};

// The three sums over a group's scaled weights that reliability_divisor() needs. The elementwise
// operation WeightTerms uses the same struct for what one row adds to the sums.
struct WeightSums {
  double highest_count;  // how many of the weights equal the highest
  double others;         // the sum of the other weights
  double squares_of_others;
};

// The range of each group's weights, which gives their scale, and the sums for
// reliability_divisor(). `lowest` and `highest` are [groups, heads], and `sums` is [groups]. If
// `lowest` is null, the weights are not scaled.
struct WeightSummary {
  const double* lowest = nullptr;
  const double* highest = nullptr;
  int64_t heads = 1;
  const WeightSums* sums = nullptr;  // taken at the scale before any lift()
  bool lifts = false;                // whether lift() applies; only for a correction of 1

  REDUCE_INLINE explicit operator bool() const { return lowest != nullptr; }

  // The largest magnitude among the weights.
  REDUCE_INLINE double largest(int64_t group, int64_t head = 0) const {
    return max(fabs(lowest[group * heads + head]), fabs(highest[group * heads + head]));
  }

  // The scale that brings the largest magnitude into (1/2, 1], times 2^lift().
  REDUCE_INLINE WeightScale scale(int64_t group, int64_t head = 0) const {
    if (lowest == nullptr) return WeightScale(0);
    return WeightScale(WeightScale::for_largest(largest(group, head)).exponent() + lift(group));
  }

  // A further exponent for the scale: 300 if one point has nearly all the weight, and else 0.
  //
  // With such a point and a correction of 1, the covariance comes from the other points, whose
  // products must then not underflow. A factor of 2^300 makes the smallest float64 a normal number
  // with room to spare, and leaves the other points' weights under 1. The heavy point's product
  // stays small too, since the mean is so near to that point.
  REDUCE_INLINE int lift(int64_t group) const {
    if (!lifts) return 0;
    const auto [count, others, squares] = sums[group];
    return count == 1 && fabs(others) < 0x1p-300 && squares < 0x1p-600 ? 300 : 0;
  }

  // The divisor of a covariance with reliability weights: W - correction * Q / W, where W is the
  // sum of the scaled weights and Q is the sum of their squares. It is 0 if W is 0, and NaN if a
  // weight is not finite.
  //
  // This is computed as (W^2 - correction * Q) / W. If one weight is far above the others, as after
  // a sharp softmax, W^2 and Q agree in all their bits. So the k weights that equal the highest
  // weight h are kept apart from the others, whose sum is R and whose squares add up to S. With
  // A = k h, we have W = A + R and Q = h A + S, so
  //
  //   W^2 - correction * Q = (k - correction) h A + R (2A + R) - correction * S.
  //
  // For positive weights and a correction of 1, only the last term is negative. Each of the other
  // weights is under h, so S < h R <= A R. The last term is therefore under half of the middle
  // term, and the subtraction loses at most one bit.
  REDUCE_OUTLINE double reliability_divisor(int64_t group, int64_t correction) const {
    const auto [count, others, squares] = sums[group];
    const double highest_scaled = WeightScale::for_largest(largest(group)).scaled(highest[group]);
    const double sum_of_highest = count * highest_scaled;
    const double total = sum_of_highest + others;
    const auto real_correction = static_cast<double>(correction);
    const double lift_factor = power_of_two(lift(group));
    const double rest = others * lift_factor * (2 * sum_of_highest + others) -
                        real_correction * squares * lift_factor;
    // With a lift, k and the correction are both 1, so the first term is zero and needs no lifting.
    return total == 0
               ? 0
               : ((count - real_correction) * highest_scaled * sum_of_highest + rest) / total;
  }
};

}  // namespace reduce
