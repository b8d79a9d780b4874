// The two operators with which voxel_sample finds the point nearest to each voxel's mean.
#include "ops/grouped.h"
#include "ops/library.h"

namespace reduce::ops {

Tensor squared_distances(const Tensor& x, const Tensor& index, const Tensor& center) {
  const Checks checks("_squared_distances", "x", x);
  checks.real("x", x);
  checks.require(x.dim() == 2 && center.dim() == 2, "x and centre must be matrices");
  Grouped grouped(checks, by_index(index, center.sym_size(0), std::nullopt), x.sym_sizes());
  checks.typed("centre", center, at::kDouble, grouped.groups_shape());
  Tensor result = new_result(x, index.sym_sizes(), at::kDouble);
  if (x.is_meta()) return result;

  grouped.read_rows(x);
  const SquaredDistance formula{grouped.job.values, x.size(1),
                                grouped.keep(center.contiguous()).const_data_ptr<double>()};
  grouped.elementwise(grouped.single_column(),
                      Store<SquaredDistance, double>{formula, destination(result, 1)});
  return result;
}

Tensor break_ties(const Tensor& x, const Tensor& index, const Tensor& distances,
                  const Tensor& nearest) {
  const Checks checks("_break_ties", "x", x);
  checks.real("x", x);
  checks.require(x.dim() == 2 && nearest.dim() == 1, "x must be a matrix, and nearest a list");
  Grouped grouped(checks, by_index(index, nearest.sym_size(0), std::nullopt), x.sym_sizes());
  checks.typed("distances", distances, at::kDouble, index.sym_sizes());
  checks.typed("nearest", nearest, at::kLong, nearest.sym_sizes());
  Tensor result = new_result(x, nearest.sym_sizes(), at::kLong);
  if (x.is_meta()) return result;

  grouped.read_rows(x);
  grouped.elementwise(grouped.single_column(),
                      BreakTies{grouped.job.values, x.size(0), x.size(1),
                                grouped.keep(distances.contiguous()).const_data_ptr<double>(),
                                result.copy_(nearest).mutable_data_ptr<int64_t>()});
  return result;
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<squared_distances>(library,
                            "_squared_distances(Tensor x, Tensor index, Tensor centre) -> Tensor",
                            {.has_derivative = false});
  define<break_ties>(
      library, "_break_ties(Tensor x, Tensor index, Tensor distances, Tensor nearest) -> Tensor",
      {.has_derivative = false});
}

}  // namespace reduce::ops
