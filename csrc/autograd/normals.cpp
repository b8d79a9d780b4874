// The derivatives of normals. A call that needs any keeps all its lists of neighbours, and takes
// the steps of neighborhoods/normals.h with differentiable operators. The bits are the same either
// way.
#include "neighborhoods/normals.h"

#include <ATen/ops/where.h>
#include <torch/library.h>

#include "autograd/moments.h"
#include "autograd/neighbors.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::normals> kNormals{"reduce::_normals"};

// The float64 covariance of each point's neighbours, as [..., N, 3, 3].
Tensor neighborhood_covariances(const Tensor& points, const Tensor& indices) {
  const NeighborPairs pairs(indices, points.sym_size(-2));
  const Tensor rows = all_rows(points);
  Shape shape = points.sym_sizes().vec();
  shape.emplace_back(kAxes);
  return std::get<1>(kGroupCovariance(rows, pairs.queries, rows.sym_size(0), std::nullopt,
                                      pairs.points, std::nullopt, kNormalsCorrection, std::nullopt,
                                      at::kDouble))
      .view_symint(shape);
}

Tensor turned_to(const Tensor& viewpoint, const Tensor& points, const Tensor& vectors) {
  const Tensor sights = viewpoint.detach().to(at::kDouble).sub(points.detach().to(at::kDouble));
  const Tensors products = vectors.detach().mul(sights).unbind(-1);
  const Tensor faces_away = products[0].add(products[1]).add(products[2]).lt(0);
  return at::where(faces_away.unsqueeze(-1), vectors.neg(), vectors).add(0.0);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
TensorPair normals(c10::DispatchKeySet keys, const Tensor& points, c10::SymInt k,
                   std::optional<double> radius, const OptionalTensor& batch,
                   const OptionalTensor& viewpoint) {
  if (!needs_derivative(points))
    return kNormals.below_autograd(keys, points, k, radius, batch, viewpoint);
  ops::check_normals(points, k, radius, batch, viewpoint);
  const Tensor indices =
      std::get<0>(kNeighbors(points.detach(), k, std::nullopt, radius, batch, std::nullopt));
  const auto [values, vectors] = kEigh(neighborhood_covariances(points, indices));
  const Tensor least = values.select(-1, 0).clamp_min(0);
  const Tensor total = least.add(values.select(-1, 1)).add(values.select(-1, 2));
  Tensor normal = vectors.select(-1, 0);
  if (is_given(viewpoint)) normal = turned_to(*viewpoint, points, normal);
  return {rounded(normal, points.scalar_type()), divided(least, total, points.scalar_type())};
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) { library.impl("_normals", &normals); }

}  // namespace reduce::autograd
