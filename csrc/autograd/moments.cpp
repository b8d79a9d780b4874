// The derivatives of _transform and _quadratic, which are the higher ones of a covariance. The
// first is the second's gradient in the rows.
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

// The values of those inputs, and the grouping.
struct MomentMap {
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

  // The same map with the inputs' tangents in place of their values.
  MomentMap tangents(const MomentInputs& inputs) const {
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
  MomentMap map;

  auto fields() { return std::tie(inputs, weights, map); }

  Tensors backward(const Tensors& gradients) const {
    const Tensor members = as_members(map.sum, gradients[0]);
    const Tensor total = map.sum.collect(gradients[0], at::kDouble);
    const Tensor offsets = weighed(offsets_of(map.sum, map.x, map.center), map.sum.weights);
    Tensors results{transformed(map.sum, gradients[0], at::zeros_like(map.center), map.matrix,
                                std::nullopt, inputs.x.type),
                    total.unsqueeze(-1).mul(plus_transpose(map.matrix)).sum(-2).neg(),
                    plus_transpose(cross_products(map.sum, offsets, members)),
                    inputs.shift.is_wanted ? total : Tensor()};
    if (weights.is_wanted) results.push_back(map.slopes().mul(members).sum(-1));
    return results;
  }

  Tensors jvp(const Tensors& outputs) const {
    const MomentMap tangents = map.tangents(inputs);
    Tensor moved =
        transformed(map.sum, tangents.x, tangents.center, map.matrix, tangents.shift, at::kDouble)
            .add(transformed(map.sum, map.x, map.center, tangents.matrix, std::nullopt,
                             at::kDouble));
    if (weights.tangent.defined()) {
      moved = moved.add(transformed(map.sum.weighted_by(weights.tangent), map.x, map.center,
                                    map.matrix, map.shift, at::kDouble));
    }
    return {rounded(moved, outputs[0].scalar_type())};
  }
};

struct QuadraticRule {
  static constexpr const char* kName = "ReduceQuadraticBackward";
  MomentInputs inputs;
  Input constant;
  MomentMap map;

  auto fields() { return std::tie(inputs, constant, map); }

  Tensors backward(const Tensors& gradients) const {
    const Linear members = map.sum.of_members().weighted_by(gradients[0]);
    const Tensor offsets = offsets_of(map.sum, map.x, map.center);
    Tensors results{transformed(map.sum.weighted_by(gradients[0]), map.x, map.center, map.matrix,
                                map.shift, inputs.x.type),
                    members.collect(map.slopes(), at::kDouble).neg(),
                    cross_products(map.sum, weighed(offsets, gradients[0]), offsets),
                    inputs.shift.is_wanted ? members.collect(offsets, at::kDouble) : Tensor()};
    if (constant.is_wanted)
      results.push_back(members.total_of(gradients[0], map.x.dim()).squeeze(-1));
    return results;
  }

  Tensors jvp(const Tensors& outputs) const {
    const MomentMap tangents = map.tangents(inputs);
    const Tensor by_rows =
        map.slopes().mul(offsets_of(map.sum, tangents.x, tangents.center)).sum(-1);
    return {rounded(by_rows.add(quadratic_of(map.sum, map.x, map.center, tangents.matrix,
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
  const Linear sum{{form, list, order, center.sym_size(0)}, weights};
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
  const Linear sum{{form, list, order, center.sym_size(0)}};
  attach(QuadraticRule{{x, center, matrix, shift}, constant, {sum, x, center, matrix, shift}},
         {result});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("_transform", TORCH_FN(transform));
  library.impl("_quadratic", TORCH_FN(quadratic));
}

}  // namespace reduce::autograd
