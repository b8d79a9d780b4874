// The divisor of a covariance with float weights w and a correction k, for its derivatives. With
// W = Σ w, and p = (W - k w) / W for each member,
//
//   divisor = W - k Σ w² / W = Σ w p      d divisor / d w = 2 p - divisor / W
//
// After a sharp softmax, one weight can be so much larger than the rest that W rounds to that
// weight. The divisor is then tiny, and W - k w would lose it to cancellation. So the weights above
// W / 2, which are called dominant, are summed separately from the others.
#pragma once

#include "autograd/weighted_mean.h"

namespace reduce::autograd {

class Reliability {
 public:
  // The rows have `rank` dimensions, and `total` is W as [..., 1].
  Reliability(const Linear& sum, int64_t rank, Tensor total, int64_t correction)
      : sum_(sum), members_(sum.of_members()), total_(std::move(total)) {
    const Tensor weights = Linear::with_rank(*sum.weights, rank).to(at::kDouble);
    shape_ = weights.sym_sizes().vec();
    const Tensor totals = for_members(total_);
    is_dominant_ = divided(weights.detach(), totals.detach(), at::kDouble).gt(0.5);
    dominant_ = members_.collect(at::where(is_dominant_, weights, 0), at::kDouble);
    others_ = members_.collect(at::where(is_dominant_, 0, weights), at::kDouble);
    const Tensor denominators = at::where(dominant_.ne(0), dominant_, total_).detach();
    ratios_ = divided(weights, for_members(denominators), at::kDouble);
    const Tensor rests =
        for_members(dominant_).sub(weights.mul(correction)).add(for_members(others_));
    shares_ = divided(rests, totals, at::kDouble);
    divisor_ = members_.weighted_by(weights).collect(shares_, at::kDouble);
  }

  // The shape is [..., 1].
  const Tensor& divisor() const { return divisor_; }

  // The divisor's derivative with respect to each weight, with a last dimension of size 1.
  Tensor slopes() const {
    return shares_.mul(2).sub(for_members(divided(divisor_, total_, at::kDouble)));
  }

  // The weighted mean of `x` in float64. As in the forward pass, the weights are divided by the
  // dominant weight, so that a dominant point's product is exact.
  Tensor center(const Tensor& x) const { return weighted_mean_of(sum_.weighted_by(ratios_), x); }

  // The true mean of `x` minus its rounded value `center`. A dominant point may lie less than an
  // ulp from the mean, so that its offset from `center` is all error. That matters because the tiny
  // divisor makes the point's gradient as large as any other point's.
  Tensor center_error(const Tensor& x, const Tensor& center) const {
    const auto moment_of = [&](const Tensor& is_part, const Tensor& total) {
      const Linear part = sum_.weighted_by(at::where(is_part, ratios_.detach(), 0));
      return times(weighted_mean_of(part, x.detach()).sub(center.detach()), total.detach());
    };
    const Tensor moment =
        moment_of(is_dominant_, dominant_).add(moment_of(is_dominant_.logical_not(), others_));
    // If the weights that are not dominant add up to zero, their points have no mean. The
    // denominator here is then 0, for which divided() gives 0, so the center is not corrected.
    return divided(moment, total_.detach().mul(others_.ne(0)), at::kDouble);
  }

 private:
  Tensor for_members(const Tensor& x) const { return members_.spread(x, shape_, at::kDouble); }

  Linear sum_;
  Linear members_;
  Tensor total_;
  std::vector<c10::SymInt> shape_;
  Tensor is_dominant_;
  Tensor dominant_;  // the total of the dominant weights
  Tensor others_;    // the total of the other weights
  Tensor ratios_;    // the weights divided by `dominant_`, or by W if none is dominant
  Tensor shares_;    // p in the formulas above
  Tensor divisor_;
};

}  // namespace reduce::autograd
