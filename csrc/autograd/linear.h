// The grouped sum, from which most derivative rules are built. It is linear in its rows and in its
// weights. collect() is the sum, spread() is its adjoint in the rows, and dots() is its adjoint in
// the weights. The derivatives of each of the three are made of the same three operators.
#pragma once

#include "autograd/rule.h"
#include "ops/private_operators.h"

namespace reduce::autograd {

inline constexpr Operator<ops::gather> kGather{"reduce::gather"};
inline constexpr Operator<ops::collect> kCollect{"reduce::_collect"};
inline constexpr Operator<ops::spread> kSpread{"reduce::_spread"};
inline constexpr Operator<ops::dots> kDots{"reduce::_dots"};
inline constexpr Operator<ops::quotient> kQuotient{"reduce::_quotient"};
inline constexpr Operator<ops::extremes> kExtremes{"reduce::_extremes"};
inline constexpr Operator<ops::precise_group_mean> kPreciseGroupMean{"reduce::_precise_group_mean"};

inline Tensor divided(const Tensor& x, const Tensor& divisors, ScalarType type) {
  return kQuotient(x, divisors, 1, type);
}

// Rounds `x` once to `type`. A formula made of torch's operators ends with this call, because
// torch's casts may round twice and the bits of its NaNs differ by device.
inline Tensor rounded(const Tensor& x, ScalarType type) {
  return kQuotient(x, std::nullopt, 1, type);
}

// A grouped sum or mean as a linear function of the rows. The fields are the arguments of
// ops::collect() and ops::spread().
struct Linear {
  ops::Lists lists;
  OptionalTensor weights;
  OptionalTensor ties;
  OptionalTensor counts;
  bool mean = false;

  auto fields() {
    return std::tie(lists.form, lists.list, lists.order, lists.num_groups, weights, ties, counts,
                    mean);
  }

  bool is_clouds() const { return lists.is(GroupLayout::kPadded); }

  c10::SymInt rows_in(c10::SymIntArrayRef shape) const {
    return shape[is_clouds() ? shape.size() - 2 : 0];
  }

  Linear weighted_by(const Tensor& others) const { return {lists, others}; }

  // The unweighted sum over the same groups, for tensors that already have a row for each member.
  // It has no `order`.
  Linear of_members() const { return {{lists.form, lists.list, std::nullopt, lists.num_groups}}; }

  Tensor collect(const Tensor& x, ScalarType type) const {
    const auto sum = [&](ScalarType sum_type) {
      return kCollect(x, lists.form, lists.list, lists.order, lists.num_groups, weights, ties, mean,
                      sum_type);
    };
    return counts ? divided(sum(working_type(x.scalar_type(), type)), *counts, type) : sum(type);
  }

  Tensor spread(const Tensor& shares, c10::SymIntArrayRef shape, ScalarType type) const {
    return kSpread(shares, lists.form, lists.list, lists.order, rows_in(shape), weights, ties,
                   counts, mean, type);
  }

  Tensor dots(const Tensor& shares, const Tensor& x, c10::SymIntArrayRef shape, ScalarType type,
              const OptionalTensor& center = {}) const {
    return kDots(shares, x, lists.form, lists.list, lists.order, center, shape, type);
  }

  // Each group's total weight, shaped to broadcast against `rank`-dimensional rows.
  Tensor total_of(const Tensor& some_weights, int64_t rank) const {
    return of_members().collect(with_rank(some_weights, rank), at::kDouble);
  }

  static Tensor with_rank(Tensor some_weights, int64_t rank) {
    while (some_weights.dim() < rank) some_weights = some_weights.unsqueeze(-1);
    return some_weights;
  }
};

// torch sums the gradient of a broadcast in an unspecified order. So times() and summed_products()
// are written as a grouped sum with one member, whose derivatives are reproducible.
inline Linear one_member(const Tensor& like) {
  return {ops::by_index(like.new_zeros({1}, at::kInt), 1, std::nullopt)};
}

// x * factors, where `factors` has the rank of `x` and broadcasts to it.
inline Tensor times(const Tensor& x, const Tensor& factors) {
  return one_member(x)
      .weighted_by(factors.unsqueeze(0))
      .spread(x.unsqueeze(0), {1}, working_type(x.scalar_type(), factors.scalar_type()))
      .squeeze(0);
}

// a * b, summed over the dimensions in which `shape` has size 1 or that it leaves off.
inline Tensor summed_products(const Tensor& a, const Tensor& b, Shape shape, ScalarType type) {
  shape.insert(shape.begin(), 1);
  return one_member(a).dots(a.unsqueeze(0), b.unsqueeze(0), shape, type).squeeze(0);
}

// The JVP of a function that is linear in each of two inputs. `first(type)` and `second(type)` give
// the parts that come from each input's tangent.
template <class First, class Second>
Tensor add_parts(bool has_first, bool has_second, ScalarType type, const First& first,
                 const Second& second) {
  if (!has_first || !has_second) return has_first ? first(type) : second(type);
  return rounded(first(working_type(type)).add(second(working_type(type))), type);
}

// The rule for every operator whose result is Linear::collect() of its rows.
struct CollectRule {
  static constexpr const char* kName = "ReduceGroupsBackward";
  Input x;
  Input weights;
  Linear linear;
  OptionalTensor x_values;  // if the weights need a derivative

  auto fields() { return std::tie(x, weights, linear, x_values); }
  Tensors backward(const Tensors& gradients) const;
  Tensors jvp(const Tensors& outputs) const;
};

}  // namespace reduce::autograd
