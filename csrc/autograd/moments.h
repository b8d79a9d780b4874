// Float64 operations on the offsets of rows from their groups' centers, for the derivatives of
// covariances.
#pragma once

#include <ATen/ops/stack.h>

#include "autograd/linear.h"

namespace reduce::autograd {

inline constexpr Operator<ops::group_covariance> kGroupCovariance{"reduce::group_covariance"};
inline constexpr Operator<ops::transform> kTransform{"reduce::_transform"};
inline constexpr Operator<ops::quadratic> kQuadratic{"reduce::_quadratic"};

inline Tensor plus_transpose(const Tensor& matrix) { return matrix.add(matrix.mT()); }

// Each row of `x` times its weight, if there are weights.
inline Tensor weighed(const Tensor& x, const OptionalTensor& weights) {
  return is_given(weights) ? times(x, weights->unsqueeze(-1)) : x;
}

// Gathers the source rows `x` into a row for each member. With an `order` this is a copy, which
// only forward mode and higher derivatives need.
inline Tensor as_members(const Linear& sum, const Tensor& x) {
  return sum.lists.order ? kGather(x, sum.lists.order_of_kept(), 0) : x;
}

inline Tensor offsets_of(const Linear& sum, const Tensor& x, const Tensor& center) {
  if (sum.is_clouds()) return x.sub(center.unsqueeze(-2));
  const Tensor members = as_members(sum, x);
  return members.sub(sum.of_members().spread(center, members.sym_sizes(), at::kDouble));
}

// For each group, the matrix aᵀb over its members, with exact sums.
inline Tensor cross_products(const Linear& sum, const Tensor& a, const Tensor& b) {
  Tensors rows;
  for (const Tensor& column : a.unbind(-1))
    rows.push_back(sum.of_members().weighted_by(column).collect(b, at::kDouble));
  if (!rows.empty()) return at::stack(rows, -2);
  // With no columns, each group's matrix is 0×0.
  return sum.of_members().collect(b, at::kDouble).unsqueeze(-2).narrow(-2, 0, 0);
}

inline Tensor transformed(const Linear& sum, const Tensor& x, const Tensor& center,
                          const Tensor& matrix, const OptionalTensor& shift, ScalarType type) {
  return kTransform(x, sum.lists.form, sum.lists.list, sum.lists.order, sum.weights, center, matrix,
                    shift, type);
}

inline Tensor quadratic_of(const Linear& sum, const Tensor& x, const Tensor& center,
                           const Tensor& matrix, const OptionalTensor& shift,
                           const OptionalTensor& constant, ScalarType type) {
  return kQuadratic(x, sum.lists.form, sum.lists.list, sum.lists.order, center, matrix, shift,
                    constant, type);
}

}  // namespace reduce::autograd
