// What a job that divides by its weights knows of them before it reads its values.
#pragma once

#include "exact/formats.h"

namespace reduce {

// A power of two by which a group's weights are multiplied. A mean does not depend on the weights'
// common scale, but their float64 products would overflow or underflow with it. The scale changes
// no bit of a result while the weights and products are normal numbers, both with it and without.
class WeightScale {
 public:
  REDUCE_INLINE explicit WeightScale(int exponent) : exponent_(exponent) {}

  // The scale that brings `size` into (1/2, 1].
  static REDUCE_INLINE WeightScale for_largest(double size) {
    if (size == 0 || !is_finite(size)) return WeightScale(0);
    const Scaled<int64_t> parts = decompose(size);
    return WeightScale(1 - parts.exponent - bit_width(2 * parts.integer - 1));
  }

  REDUCE_INLINE int exponent() const { return exponent_; }

  // The power may not be a normal number, so it has two factors. The one nearer to 1 comes first:
  // if that multiplication rounds, the weight is so small that the next one gives zero anyway.
  REDUCE_INLINE double scaled(double weight) const {
    const int most = max(-1022, min(exponent_, 1023));
    return weight * power_of_two(exponent_ - most) * power_of_two(most);
  }

  // Whether scaled() may round this weight, which then must not be multiplied with a large term.
  REDUCE_INLINE bool underflows(double weight) const {
    return exponent_ < 0 && weight != 0 && fabs(scaled(weight)) <= DBL_MIN;
  }

  // The scaled product, rounded once.
  REDUCE_INLINE double product(double weight, double term) const {
    return underflows(weight) ? balanced_product(weight, term, exponent_) : scaled(weight) * term;
  }

 private:
  // Each factor gets half of the product's exponent, and so stays a normal number. That exponent is
  // held above -2000, where the product is zero in any case.
  static REDUCE_OUTLINE double balanced_product(double weight, double term, int exponent) {
    int of_weight = 0;
    int of_term = 0;
    const double left = frexp(weight, &of_weight);
    if (!is_finite(term)) return left * term;
    const double right = frexp(term, &of_term);
    const int total = max(exponent + of_weight + of_term, -2000);
    return left * power_of_two(total / 2) * (right * power_of_two(total - total / 2));
  }

  int exponent_;
};

// Three sums over a group's scaled weights, from which reliability_divisor() follows. The map
// WeightTerms uses the same struct for what one row adds to them.
struct WeightSums {
  double highest_count;  // how many of the weights equal the highest
  double others;         // the sum of the rest
  double squares_of_others;
};

// The arrays go by group, and the first two then by head. Without them, weights are not scaled.
struct WeightSummary {
  const double* lowest = nullptr;
  const double* highest = nullptr;
  int64_t heads = 1;
  const WeightSums* sums = nullptr;  // of the weights before any lift()
  bool lifts = false;

  REDUCE_INLINE explicit operator bool() const { return lowest != nullptr; }

  REDUCE_INLINE double largest(int64_t group, int64_t head = 0) const {
    return max(fabs(lowest[group * heads + head]), fabs(highest[group * heads + head]));
  }

  // It brings the largest weight into (1/2, 1], and then lifts all of them by lift().
  REDUCE_INLINE WeightScale scale(int64_t group, int64_t head = 0) const {
    if (lowest == nullptr) return WeightScale(0);
    return WeightScale(WeightScale::for_largest(largest(group, head)).exponent() + lift(group));
  }

  // A further exponent for the scale. If one point has nearly all the weight and the correction is
  // 1, the covariance comes from the other points, whose products must then not underflow. 2^300
  // makes the smallest float64 a normal number with room to spare, and leaves these weights
  // under 1. The heavy point's product stays small too, as the mean is so near to that point.
  REDUCE_INLINE int lift(int64_t group) const {
    if (!lifts) return 0;
    const auto [count, others, squares] = sums[group];
    return count == 1 && fabs(others) < 0x1p-300 && squares < 0x1p-600 ? 300 : 0;
  }

  // W - correction * Q / W for the scaled weights, whose sum is W and whose squares add up to Q. It
  // is 0 if W is, and NaN if a weight is not finite.
  //
  // If one weight is far above the others, as after a sharp softmax, W^2 and Q agree in all their
  // bits. So the k weights that equal the highest, h, are kept apart from the others, whose sum is
  // R and whose squares add up to S. With A = k h,
  //
  //   W^2 - correction * Q = (k - correction) h A + R (2A + R) - correction * S.
  //
  // For positive weights and a correction of 1, only the last term is negative. It is under half of
  // the one before, as S < h R, so the difference loses one bit at most.
  REDUCE_OUTLINE double reliability_divisor(int64_t group, int64_t correction) const {
    const auto [count, others, squares] = sums[group];
    const double top = WeightScale::for_largest(largest(group)).scaled(highest[group]);
    const double tops = count * top;
    const double total = tops + others;
    const auto times = static_cast<double>(correction);
    const double lifted = power_of_two(lift(group));
    const double rest = others * lifted * (2 * tops + others) - times * squares * lifted;
    // Under a lift, count - times is zero.
    return total == 0 ? 0 : ((count - times) * top * tops + rest) / total;
  }
};

}  // namespace reduce
