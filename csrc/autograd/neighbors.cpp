// The derivatives of the squared distances of neighbours. With the pairs held fixed, a distance
// |p - q|² changes by 2 (p - q) · (dp - dq). A missing neighbour has no derivative.
#include "autograd/neighbors.h"

#include <torch/library.h>

namespace reduce::autograd {
namespace {

struct NeighborsRule {
  static constexpr const char* kName = "ReduceNeighborsBackward";
  Input points;
  Input queries;
  Tensor point_values;
  OptionalTensor query_values;
  Tensor indices;

  auto fields() { return std::tie(points, queries, point_values, query_values, indices); }

  // Each pair's row of `of_points` less its row of `of_queries`, either of which may be undefined.
  static Tensor differences(const NeighborPairs& pairs, const Tensor& of_points,
                            const Tensor& of_queries, ScalarType type) {
    const auto gathered = [&](const Tensor& clouds, const Tensor& rows) {
      return kGather(all_rows(clouds).to(type), rows, 0);
    };
    if (!of_queries.defined()) return gathered(of_points, pairs.points);
    const Tensor subtracted = gathered(of_queries, pairs.queries);
    return of_points.defined() ? gathered(of_points, pairs.points).sub(subtracted)
                               : subtracted.neg();
  }

  Tensor offsets(const NeighborPairs& pairs, ScalarType type) const {
    return differences(pairs, point_values, query_values.value_or(point_values), type);
  }

  Tensors backward(const Tensors& gradients) const {
    const NeighborPairs pairs(indices, point_values.sym_size(-2));
    const Tensor terms = offsets(pairs, gradients[0].scalar_type());
    const Tensor pulls = gradients[0].reshape_symint(pairs.points.sym_sizes());
    const auto summed = [&](const Tensor& rows, int factor, const Input& input, ScalarType type) {
      return Linear{ops::by_index(rows, rows_in_all(input.shape), std::nullopt), pulls.mul(factor)}
          .collect(terms, type)
          .view_symint(input.shape);
    };
    if (!query_values) {
      const Tensor as_points = summed(pairs.points, 2, points, at::kDouble);
      return {rounded(as_points.add(summed(pairs.queries, -2, points, at::kDouble)), points.type)};
    }
    return {points.is_wanted ? summed(pairs.points, 2, points, points.type) : Tensor(),
            queries.is_wanted ? summed(pairs.queries, -2, queries, queries.type) : Tensor()};
  }

  Tensors jvp(const Tensors& outputs) const {
    const ScalarType type = outputs[0].scalar_type();
    const NeighborPairs pairs(indices, point_values.sym_size(-2));
    const Tensor moves =
        differences(pairs, points.tangent, query_values ? queries.tangent : points.tangent, type);
    return {summed_products(offsets(pairs, type), moves.mul(2), {moves.sym_size(0)}, type)
                .view_as(indices)};
  }
};

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
TensorPair neighbors(c10::DispatchKeySet keys, const Tensor& points, c10::SymInt k,
                     const OptionalTensor& queries, std::optional<double> radius,
                     const OptionalTensor& batch, const OptionalTensor& query_batch) {
  TensorPair results =
      kNeighbors.below_autograd(keys, points, k, queries, radius, batch, query_batch);
  const auto& [indices, distances] = results;
  attach(NeighborsRule{points, queries, points, queries, indices}, {distances});
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) { library.impl("neighbors", &neighbors); }

}  // namespace reduce::autograd
