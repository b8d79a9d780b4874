// The derivatives of Σw·x / Σw, for groups and clouds alike, in float64. A group whose weights add
// up to zero gave `fill`; dividing by that total gives zero, and so it gets no gradient.
#pragma once

#include <ATen/ops/where.h>

#include "autograd/linear.h"

namespace reduce::autograd {

class WeightedMean {
 public:
  // `x` and `centre`, the mean in float64, are defined if the weights need a derivative.
  WeightedMean(Linear linear, c10::SymIntArrayRef shape, Tensor x, Tensor centre)
      : linear_(std::move(linear)),
        shape_(shape),
        rank_(static_cast<int64_t>(shape.size())),
        x_(std::move(x)),
        centre_(std::move(centre)) {
    // The order in which autograd adds three gradients differs by device. An alias makes them two.
    if (needs_derivative(linear_.weights)) linear_.weights = linear_.weights->alias();
    if (linear_.weights->scalar_type() == at::kDouble) rescale();
    total_ = linear_.total_of(*linear_.weights, rank_);
  }

  // A result that is not wanted has no type.
  Tensors backward(const Tensor& gradient, OptionalType x_type, OptionalType weights_type) const {
    const Tensor shares = divided(gradient, total_, at::kDouble);
    Tensors results(2);
    if (x_type) results[0] = linear_.spread(shares, shape_, *x_type);
    if (weights_type) {
      const Tensor unscaled = unit_.defined() ? divided(shares, unit_, at::kDouble) : shares;
      results[1] = linear_.dots(unscaled, x_, linear_.weights->sym_sizes(), *weights_type, centre_);
    }
    return results;
  }

  // For each of `outputs`, in its type.
  Tensors jvp(const Tensor& x_tangent, Tensor weights_tangent, const Tensors& outputs) const {
    Tensor moved = x_tangent.defined() ? linear_.collect(x_tangent, at::kDouble) : Tensor();
    if (weights_tangent.defined()) {
      if (unit_.defined()) weights_tangent = in_units(weights_tangent);
      const Tensor centre = at::where(total_.ne(0), centre_, 0);
      moved = plus(moved, linear_.weighted_by(weights_tangent)
                              .collect(x_, at::kDouble)
                              .sub(times(centre, linear_.total_of(weights_tangent, rank_))));
    }
    Tensors results;
    for (const Tensor& output : outputs)
      results.push_back(divided(moved, total_, output.scalar_type()));
    return results;
  }

 private:
  // Only float64 weights can overflow their total, or make their products vanish. Those of a group
  // that are that extreme are counted in a power of two.
  void rescale() {
    const Tensor weights = *linear_.weights;
    const ops::Lists& lists = linear_.lists;
    const Tensor largest = std::get<0>(
        kExtremes->call(Linear::with_rank(weights.detach().abs(), rank_), lists.form, lists.list,
                        std::nullopt, lists.num_groups, "max", 1, std::nullopt, false));
    unit_ = at::where(largest.gt(0x1p400), 0x1p600,
                      at::where(largest.lt(0x1p-400), 0x1p-600, largest.new_ones({})));
    linear_.weights = in_units(weights);
    if (!centre_.defined()) return;
    centre_ =
        std::get<1>(kPreciseGroupMean->call(x_, lists.form, lists.list, lists.order,
                                            lists.num_groups, *linear_.weights, 0, at::kDouble));
  }

  Tensor in_units(const Tensor& weights) const {
    const Tensor full = Linear::with_rank(weights, rank_);
    const Tensor units = linear_.of_members().spread(unit_, full.sym_sizes(), at::kDouble);
    return divided(full, units, at::kDouble).reshape_as(weights);
  }

  Linear linear_;
  c10::SymIntArrayRef shape_;
  int64_t rank_;
  Tensor x_;
  Tensor centre_;
  Tensor total_;
  Tensor unit_;
};

// The gradients of a mean and of its float64 twin.
inline Tensor both_gradients(const Tensors& gradients) {
  return gradients.size() == 1 ? gradients[0] : plus(gradients[0], gradients[1]);
}

}  // namespace reduce::autograd
