// What the derivatives of neighbors and of normals have in common.
#pragma once

#include <ATen/ops/arange.h>

#include "autograd/linear.h"

namespace reduce::autograd {

inline constexpr Operator<ops::neighbors> kNeighbors{"reduce::neighbors"};
inline constexpr Operator<ops::eigh> kEigh{"reduce::eigh"};

inline c10::SymInt rows_in_all(c10::SymIntArrayRef shape) {
  return c10::multiply_integers(shape.slice(0, shape.size() - 1));
}

// The rows of all clouds of [..., N, D], as one matrix.
// The vmap of torch.autograd.functional has no rule for flatten().
inline Tensor all_rows(const Tensor& clouds) {
  return clouds.reshape_symint({rows_in_all(clouds.sym_sizes()), clouds.sym_size(-1)});
}

// Each query with each of its neighbours, as two lists of row numbers in all_rows(). Both lists
// have -1 for a missing neighbour.
struct NeighborPairs {
  NeighborPairs(const Tensor& indices, const c10::SymInt& points_per_cloud) {
    const auto numbered = [&](int64_t dimensions) {
      Shape shape(indices.sym_sizes().begin(), indices.sym_sizes().begin() + dimensions);
      const c10::SymInt count = c10::multiply_integers(shape);
      shape.resize(indices.dim(), 1);
      return at::arange(count, indices.options()).view_symint(shape);
    };
    const Tensor is_missing = indices.lt(0);
    const Tensor first_rows = numbered(indices.dim() - 2).mul(points_per_cloud);
    points = indices.add(first_rows).masked_fill(is_missing, -1).flatten();
    queries = numbered(indices.dim() - 1).expand_as(indices).masked_fill(is_missing, -1).flatten();
  }

  Tensor points;
  Tensor queries;
};

}  // namespace reduce::autograd
