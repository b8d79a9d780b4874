// The derivatives of the weighted mean Σw·x / Σw, for groups and clouds alike, in float64. A group
// whose weights add up to zero has `fill` as its mean. divided() gives zero for a divisor of zero,
// so such a group gets no gradient.
#pragma once

#include <ATen/ops/where.h>

#include "autograd/linear.h"

namespace reduce::autograd {

// Keeps float64 weights in a range where their total cannot overflow and their products do not
// vanish. Weights of other types need no such care. If the largest magnitude among a group's
// weights is above 2^400 or below 2^-400, all its weights are divided by 2^600 or by 2^-600.
class WeightScaling {
 public:
  // Replaces the weights of `linear` with the scaled weights. So a class that holds both a Linear
  // and a WeightScaling must declare the Linear first. The rows have `rank` dimensions.
  WeightScaling(Linear& linear, int64_t rank) : members_(linear.of_members()), rank_(rank) {
    if (!linear.weights || linear.weights->scalar_type() != at::kDouble) return;
    const ops::Lists& lists = linear.lists;
    const Tensor largest = std::get<0>(
        kExtremes(Linear::with_rank(linear.weights->detach().abs(), rank), lists.form, lists.list,
                  std::nullopt, lists.num_groups, "max", 1, std::nullopt, false));
    divisors_ = at::where(largest.gt(0x1p400), 0x1p600,
                          at::where(largest.lt(0x1p-400), 0x1p-600, largest.new_ones({})));
    linear.weights = divide_members(*linear.weights);
  }

  // Both functions divide `x` by each group's power of two. divide_groups() takes a tensor with a
  // row for each group, and divide_members() takes a tensor shaped like the weights.

  Tensor divide_groups(const Tensor& x) const {
    return divisors_.defined() ? divided(x, divisors_, at::kDouble) : x;
  }

  Tensor divide_members(const Tensor& x) const {
    if (!divisors_.defined() || !x.defined()) return x;
    const Tensor full = Linear::with_rank(x, rank_);
    const Tensor divisors = members_.spread(divisors_, full.sym_sizes(), at::kDouble);
    return divided(full, divisors, at::kDouble).reshape_as(x);
  }

 private:
  Linear members_;
  int64_t rank_;
  Tensor divisors_;
};

class WeightedMean {
 public:
  // `center` is the mean in float64. `x` and `center` must be defined if the weights need a
  // derivative.
  WeightedMean(Linear linear, c10::SymIntArrayRef shape, Tensor x, Tensor center)
      : linear_(with_aliased_weights(std::move(linear))),
        shape_(shape),
        rank_(static_cast<int64_t>(shape.size())),
        scaling_(linear_, rank_),
        x_(std::move(x)),
        center_(std::move(center)),
        total_(linear_.total_of(*linear_.weights, rank_)) {}

  // Returns the gradients of x and of the weights. An empty type means that gradient is not wanted.
  Tensors backward(const Tensor& gradient, OptionalType x_type, OptionalType weights_type) const {
    const Tensor shares = divided(gradient, total_, at::kDouble);
    Tensors results(2);
    if (x_type) results[0] = linear_.spread(shares, shape_, *x_type);
    if (weights_type) {
      results[1] = linear_.dots(scaling_.divide_groups(shares), x_, linear_.weights->sym_sizes(),
                                *weights_type, center_);
    }
    return results;
  }

  // Returns the mean's tangent once for each of `outputs`, in the type of that output.
  Tensors jvp(const Tensor& x_tangent, Tensor weights_tangent, const Tensors& outputs) const {
    Tensor numerator = x_tangent.defined() ? linear_.collect(x_tangent, at::kDouble) : Tensor();
    if (weights_tangent.defined()) {
      weights_tangent = scaling_.divide_members(weights_tangent);
      const Tensor center = at::where(total_.ne(0), center_, 0);
      numerator =
          plus(numerator, linear_.weighted_by(weights_tangent)
                              .collect(x_, at::kDouble)
                              .sub(times(center, linear_.total_of(weights_tangent, rank_))));
    }
    Tensors results;
    for (const Tensor& output : outputs)
      results.push_back(divided(numerator, total_, output.scalar_type()));
    return results;
  }

 private:
  // The order in which autograd adds three gradients of one tensor differs by device, whereas the
  // sum of two has no order. An alias first collects the gradients from this class, so that no
  // tensor receives more than two.
  static Linear with_aliased_weights(Linear linear) {
    if (needs_derivative(linear.weights)) linear.weights = linear.weights->alias();
    return linear;
  }

  Linear linear_;
  c10::SymIntArrayRef shape_;
  int64_t rank_;
  WeightScaling scaling_;
  Tensor x_;
  Tensor center_;
  Tensor total_;
};

// The float64 mean of `rows` under the weights of `sum`, with zeros in place of `fill`.
inline Tensor weighted_mean_of(const Linear& sum, const Tensor& rows) {
  const ops::Lists& lists = sum.lists;
  return std::get<0>(kPreciseGroupMean(rows, lists.form, lists.list, lists.order, lists.num_groups,
                                       *sum.weights, 0, at::kDouble));
}

// The total gradient of a mean. The precise operators return the mean twice, the second time in
// float64, and then both results may have a gradient.
inline Tensor both_gradients(const Tensors& gradients) {
  return gradients.size() == 1 ? gradients[0] : plus(gradients[0], gradients[1]);
}

}  // namespace reduce::autograd
