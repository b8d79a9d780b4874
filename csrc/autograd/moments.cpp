// The derivatives of _transform and _quadratic, which are the higher ones of a covariance. The
// first is the second's gradient in the rows.
#include "autograd/moments.h"

#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

namespace reduce::autograd {
namespace {

// Both operators' inputs start with the rows, the centre, the matrix and the shift, and both save
// those four.
struct MomentMap {
  explicit MomentMap(const Saved& saved)
      : x(saved.tensors[Linear::kTensors]),
        centre(saved.tensors[Linear::kTensors + 1]),
        matrix(saved.tensors[Linear::kTensors + 2]),
        shift(saved.given(Linear::kTensors + 3)),
        sum(Linear::from(saved, centre.sym_sizes())) {}

  Tensor x;
  Tensor centre;
  Tensor matrix;
  OptionalTensor shift;
  Linear sum;

  // Each member's row of the transform, before any weight.
  Tensor slopes() const {
    return transformed(sum.of_members(), as_members(sum, x), centre, matrix, shift, at::kDouble);
  }

  Tensors or_zeros(Tensors tangents) const {
    size_t input = 0;
    for (const Tensor& like : {x, centre, matrix}) {
      if (!tangents[input].defined()) tangents[input] = at::zeros_like(like);
      ++input;
    }
    return tangents;
  }
};

// Its last input is the weights.
constexpr Rule kTransformRule{
    "ReduceTransformBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const MomentMap map(saved);
      const Tensor members = as_members(map.sum, gradients[0]);
      const Tensor total = map.sum.collect(gradients[0], at::kDouble);
      const Tensor offsets = weighed(offsets_of(map.sum, map.x, map.centre), map.sum.weights);
      Tensors results{transformed(map.sum, gradients[0], at::zeros_like(map.centre), map.matrix,
                                  std::nullopt, saved.types[0]),
                      total.unsqueeze(-1).mul(plus_transpose(map.matrix)).sum(-2).neg(),
                      plus_transpose(cross_products(map.sum, offsets, members)),
                      saved.wanted[3] ? total : Tensor()};
      if (saved.wanted[4]) results.push_back(map.slopes().mul(members).sum(-1));
      return results;
    },
    [](const Saved& saved, const Tensors& given, const Tensors& outputs) -> Tensors {
      const MomentMap map(saved);
      const Tensors tangents = map.or_zeros(given);
      Tensor moved =
          transformed(map.sum, tangents[0], tangents[1], map.matrix, tangents[3], at::kDouble)
              .add(transformed(map.sum, map.x, map.centre, tangents[2], std::nullopt, at::kDouble));
      if (tangents[4].defined()) {
        moved = moved.add(transformed(map.sum.weighted_by(tangents[4]), map.x, map.centre,
                                      map.matrix, map.shift, at::kDouble));
      }
      return {rounded(moved, outputs[0].scalar_type())};
    }};

// Its last input is the constant.
constexpr Rule kQuadraticRule{
    "ReduceQuadraticBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const MomentMap map(saved);
      const Linear members = map.sum.of_members().weighted_by(gradients[0]);
      const Tensor offsets = offsets_of(map.sum, map.x, map.centre);
      Tensors results{transformed(map.sum.weighted_by(gradients[0]), map.x, map.centre, map.matrix,
                                  map.shift, saved.types[0]),
                      members.collect(map.slopes(), at::kDouble).neg(),
                      cross_products(map.sum, weighed(offsets, gradients[0]), offsets),
                      saved.wanted[3] ? members.collect(offsets, at::kDouble) : Tensor()};
      if (saved.wanted[4])
        results.push_back(members.total_of(gradients[0], map.x.dim()).squeeze(-1));
      return results;
    },
    [](const Saved& saved, const Tensors& given, const Tensors& outputs) -> Tensors {
      const MomentMap map(saved);
      const Tensors tangents = map.or_zeros(given);
      const Tensor by_rows =
          map.slopes().mul(offsets_of(map.sum, tangents[0], tangents[1])).sum(-1);
      return {rounded(by_rows.add(quadratic_of(map.sum, map.x, map.centre, tangents[2], tangents[3],
                                               tangents[4], at::kDouble)),
                      outputs[0].scalar_type())};
    }};

Tensor transform(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                 const OptionalTensor& list, const OptionalTensor& order,
                 const OptionalTensor& weights, const Tensor& centre, const Tensor& matrix,
                 const OptionalTensor& shift, ScalarType dtype) {
  Tensor result =
      kTransform.below_autograd(keys, x, form, list, order, weights, centre, matrix, shift, dtype);
  Linear{{form, list, order}, weights}.attach_with(
      kTransformRule, {x, centre, matrix, shift, weights}, {result}, x, centre, matrix, shift);
  return result;
}

Tensor quadratic(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                 const OptionalTensor& list, const OptionalTensor& order, const Tensor& centre,
                 const Tensor& matrix, const OptionalTensor& shift, const OptionalTensor& constant,
                 ScalarType dtype) {
  Tensor result =
      kQuadratic.below_autograd(keys, x, form, list, order, centre, matrix, shift, constant, dtype);
  Linear{{form, list, order}}.attach_with(kQuadraticRule, {x, centre, matrix, shift, constant},
                                          {result}, x, centre, matrix, shift);
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("_transform", TORCH_FN(transform));
  library.impl("_quadratic", TORCH_FN(quadratic));
}

}  // namespace reduce::autograd
