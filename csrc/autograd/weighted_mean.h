// The derivatives of Σw·x / Σw, for groups and clouds alike, in float64. A group whose weights add
// up to zero gave `fill`; dividing by that total gives zero, and so it gets no gradient.
#pragma once

#include <ATen/ops/where.h>

#include "autograd/linear.h"

namespace reduce::autograd {

// Only float64 weights can overflow their total, or make their products vanish. Those of a group
// that are that extreme are counted in a power of two, its unit.
class WeightUnits {
 public:
  // Replaces the weights of `linear` with those in units, so a class that holds both declares
  // `linear` first. Its rows have `rank` dimensions.
  WeightUnits(Linear& linear, int64_t rank) : members_(linear.of_members()), rank_(rank) {
    if (!linear.weights || linear.weights->scalar_type() != at::kDouble) return;
    const ops::Lists& lists = linear.lists;
    const Tensor largest = std::get<0>(
        kExtremes->call(Linear::with_rank(linear.weights->detach().abs(), rank), lists.form,
                        lists.list, std::nullopt, lists.num_groups, "max", 1, std::nullopt, false));
    units_ = at::where(largest.gt(0x1p400), 0x1p600,
                       at::where(largest.lt(0x1p-400), 0x1p-600, largest.new_ones({})));
    linear.weights = of_members(*linear.weights);
  }

  // Both divide by the units: a tensor with a row for each group, or one shaped as the weights.

  Tensor of_groups(const Tensor& x) const {
    return units_.defined() ? divided(x, units_, at::kDouble) : x;
  }

  Tensor of_members(const Tensor& x) const {
    if (!units_.defined() || !x.defined()) return x;
    const Tensor full = Linear::with_rank(x, rank_);
    const Tensor units = members_.spread(units_, full.sym_sizes(), at::kDouble);
    return divided(full, units, at::kDouble).reshape_as(x);
  }

 private:
  Linear members_;
  int64_t rank_;
  Tensor units_;
};

class WeightedMean {
 public:
  // `x` and `center`, the mean in float64, are defined if the weights need a derivative.
  WeightedMean(Linear linear, c10::SymIntArrayRef shape, Tensor x, Tensor center)
      : linear_(with_aliased_weights(std::move(linear))),
        shape_(shape),
        rank_(static_cast<int64_t>(shape.size())),
        units_(linear_, rank_),
        x_(std::move(x)),
        center_(std::move(center)),
        total_(linear_.total_of(*linear_.weights, rank_)) {}

  // A result that is not wanted has no type.
  Tensors backward(const Tensor& gradient, OptionalType x_type, OptionalType weights_type) const {
    const Tensor shares = divided(gradient, total_, at::kDouble);
    Tensors results(2);
    if (x_type) results[0] = linear_.spread(shares, shape_, *x_type);
    if (weights_type) {
      results[1] = linear_.dots(units_.of_groups(shares), x_, linear_.weights->sym_sizes(),
                                *weights_type, center_);
    }
    return results;
  }

  // For each of `outputs`, in its type.
  Tensors jvp(const Tensor& x_tangent, Tensor weights_tangent, const Tensors& outputs) const {
    Tensor moved = x_tangent.defined() ? linear_.collect(x_tangent, at::kDouble) : Tensor();
    if (weights_tangent.defined()) {
      weights_tangent = units_.of_members(weights_tangent);
      const Tensor center = at::where(total_.ne(0), center_, 0);
      moved = plus(moved, linear_.weighted_by(weights_tangent)
                              .collect(x_, at::kDouble)
                              .sub(times(center, linear_.total_of(weights_tangent, rank_))));
    }
    Tensors results;
    for (const Tensor& output : outputs)
      results.push_back(divided(moved, total_, output.scalar_type()));
    return results;
  }

 private:
  // The order in which autograd adds three gradients differs by device. An alias makes them two.
  static Linear with_aliased_weights(Linear linear) {
    if (needs_derivative(linear.weights)) linear.weights = linear.weights->alias();
    return linear;
  }

  Linear linear_;
  c10::SymIntArrayRef shape_;
  int64_t rank_;
  WeightUnits units_;
  Tensor x_;
  Tensor center_;
  Tensor total_;
};

// The float64 mean of `rows` under the weights of `sum`, with zeros in place of `fill`.
inline Tensor weighted_mean_of(const Linear& sum, const Tensor& rows) {
  const ops::Lists& lists = sum.lists;
  return std::get<0>(kPreciseGroupMean->call(rows, lists.form, lists.list, lists.order,
                                             lists.num_groups, *sum.weights, 0, at::kDouble));
}

// The sum of the gradients of a mean and, if the operator gives it too, of the same mean in
// float64.
inline Tensor both_gradients(const Tensors& gradients) {
  return gradients.size() == 1 ? gradients[0] : plus(gradients[0], gradients[1]);
}

}  // namespace reduce::autograd
