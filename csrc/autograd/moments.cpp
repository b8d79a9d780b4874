// The derivatives of _transform and _quadratic, which are the higher derivatives of a covariance.
// _transform is the gradient of _quadratic with respect to the rows.
#include "autograd/moments.h"

#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

namespace reduce::autograd {
namespace {

// The inputs that both operators have.
struct MomentInputs {
  Input x;
  Input center;
  Input matrix;
  Input shift;

  auto fields() { return std::tie(x, center, matrix, shift); }
};

// The values of the MomentInputs, and the grouping.
struct MomentValues {
  Linear sum;
  Tensor x;
  Tensor center;
  Tensor matrix;
  OptionalTensor shift;

  auto fields() { return std::tie(sum, x, center, matrix, shift); }

  // Each member's row of the transform, before any weight.
  Tensor slopes() const {
    return transformed(sum.of_members(), as_members(sum, x), center, matrix, shift, at::kDouble);
  }

  // A copy that holds the inputs' tangents in place of their values.
  MomentValues tangents(const MomentInputs& inputs) const {
    const auto or_zeros = [](const Input& input, const Tensor& like) {
      return input.tangent.defined() ? input.tangent : at::zeros_like(like);
    };
    return {sum, or_zeros(inputs.x, x), or_zeros(inputs.center, center),
            or_zeros(inputs.matrix, matrix), inputs.shift.tangent};
  }
};

struct TransformRule {
  static constexpr const char* kName = "ReduceTransformBackward";
  MomentInputs inputs;
  Input weights;
  MomentValues values;

  auto fields() { return std::tie(inputs, weights, values); }

  Tensors backward(const Tensors& gradients) const {
    const Tensor members = as_members(values.sum, gradients[0]);
    const Tensor total = values.sum.collect(gradients[0], at::kDouble);
    const Tensor offsets =
        weighed(offsets_of(values.sum, values.x, values.center), values.sum.weights);
    Tensors results{transformed(values.sum, gradients[0], at::zeros_like(values.center),
                                values.matrix, std::nullopt, inputs.x.type),
                    total.unsqueeze(-1).mul(plus_transpose(values.matrix)).sum(-2).neg(),
                    plus_transpose(cross_products(values.sum, offsets, members)),
                    inputs.shift.is_wanted ? total : Tensor()};
    if (weights.is_wanted) results.push_back(values.slopes().mul(members).sum(-1));
    return results;
  }

  Tensors jvp(const Tensors& outputs) const {
    const MomentValues tangents = values.tangents(inputs);
    Tensor tangent = transformed(values.sum, tangents.x, tangents.center, values.matrix,
                                 tangents.shift, at::kDouble)
                         .add(transformed(values.sum, values.x, values.center, tangents.matrix,
                                          std::nullopt, at::kDouble));
    if (weights.tangent.defined()) {
      tangent = tangent.add(transformed(values.sum.weighted_by(weights.tangent), values.x,
                                        values.center, values.matrix, values.shift, at::kDouble));
    }
    return {rounded(tangent, outputs[0].scalar_type())};
  }
};

struct QuadraticRule {
  static constexpr const char* kName = "ReduceQuadraticBackward";
  MomentInputs inputs;
  Input constant;
  MomentValues values;

  auto fields() { return std::tie(inputs, constant, values); }

  Tensors backward(const Tensors& gradients) const {
    const Linear members = values.sum.of_members().weighted_by(gradients[0]);
    const Tensor offsets = offsets_of(values.sum, values.x, values.center);
    Tensors results{transformed(values.sum.weighted_by(gradients[0]), values.x, values.center,
                                values.matrix, values.shift, inputs.x.type),
                    members.collect(values.slopes(), at::kDouble).neg(),
                    cross_products(values.sum, weighed(offsets, gradients[0]), offsets),
                    inputs.shift.is_wanted ? members.collect(offsets, at::kDouble) : Tensor()};
    if (constant.is_wanted)
      results.push_back(members.total_of(gradients[0], values.x.dim()).squeeze(-1));
    return results;
  }

  Tensors jvp(const Tensors& outputs) const {
    const MomentValues tangents = values.tangents(inputs);
    const Tensor by_rows =
        values.slopes().mul(offsets_of(values.sum, tangents.x, tangents.center)).sum(-1);
    return {rounded(by_rows.add(quadratic_of(values.sum, values.x, values.center, tangents.matrix,
                                             tangents.shift, constant.tangent, at::kDouble)),
                    outputs[0].scalar_type())};
  }
};

Tensor transform(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                 const OptionalTensor& list, const OptionalTensor& order,
                 const OptionalTensor& weights, const Tensor& center, const Tensor& matrix,
                 const OptionalTensor& shift, ScalarType dtype) {
  Tensor result =
      kTransform.below_autograd(keys, x, form, list, order, weights, center, matrix, shift, dtype);
  const Linear sum{ops::Lists{form, list, order}.sized_like(center), weights};
  attach(TransformRule{{x, center, matrix, shift}, weights, {sum, x, center, matrix, shift}},
         {result});
  return result;
}

Tensor quadratic(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                 const OptionalTensor& list, const OptionalTensor& order, const Tensor& center,
                 const Tensor& matrix, const OptionalTensor& shift, const OptionalTensor& constant,
                 ScalarType dtype) {
  Tensor result =
      kQuadratic.below_autograd(keys, x, form, list, order, center, matrix, shift, constant, dtype);
  const Linear sum{ops::Lists{form, list, order}.sized_like(center)};
  attach(QuadraticRule{{x, center, matrix, shift}, constant, {sum, x, center, matrix, shift}},
         {result});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("_transform", &transform);
  library.impl("_quadratic", &quadratic);
}

}  // namespace reduce::autograd
