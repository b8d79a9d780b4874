// The derivatives of covariance, in float64 as the forward pass is. Centred points add up to zero,
// so the mean's own derivative drops out of the matrix's.
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "autograd/cloud_call.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::covariance> kCovariance{"reduce::covariance"};
constexpr Operator<ops::transform> kTransform{"reduce::_transform"};

// Divides [..., C] or [..., C, C] by the points kept less `correction`. That gives zero where too
// few points made the result NaN.
Tensor over_count(const CloudCall& call, const Tensor& x, int64_t correction, ScalarType type) {
  if (!call.mask)
    return kQuotient->call(x, std::nullopt, call.rows_shape().back() - correction, type);
  return divided(x, Linear::with_rank(call.mask->sum(-1).sub(correction).clamp_min(0), x.dim()),
                 type);
}

Tensor plus_transpose(const Tensor& matrix) { return matrix.add(matrix.mT()); }

Tensor less_centre(const Tensor& cloud, const Tensor& centre) {
  return cloud.sub(centre.unsqueeze(-2));
}

// The exact aᵀb over the points that are kept.
Tensor cross_products(const Linear& sum, const Tensor& a, const Tensor& b) {
  Tensors rows;
  for (const Tensor& column : a.unbind(-1))
    rows.push_back(sum.weighted_by(column).collect(b, at::kDouble));
  return rows.empty() ? a.mT().matmul(b.to(at::kDouble)) : at::stack(rows, -2);
}

constexpr Rule kCovarianceRule{
    "ReduceCovarianceBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const CloudCall call(saved, saved.tensors[0]);
      if (!gradients[1].defined())
        return {call.mean().spread(gradients[0], call.shape, saved.types[0])};
      const Tensor shift =
          gradients[0].defined() ? over_count(call, gradients[0], 0, at::kDouble) : Tensor();
      const Tensor matrix = over_count(call, gradients[1], saved.options[2], at::kDouble);
      return {kTransform->call(call.points, call.mask,
                               call.mean().collect(call.points, at::kDouble), matrix, shift,
                               saved.types[0])};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const CloudCall call(saved, tangents[0]);
      const auto centred = [&](const Tensor& cloud) {
        return less_centre(cloud, call.mean().collect(cloud, at::kDouble));
      };
      const ScalarType type = outputs[0].scalar_type();
      return {call.mean().collect(tangents[0], type),
              over_count(call,
                         plus_transpose(cross_products(call.sum(), centred(call.points),
                                                       centred(tangents[0]))),
                         saved.options[2], type)};
    }};

// Its inputs are the points, the centre, the matrix and the shift. It saves the mask, then the
// first three.
constexpr Rule kTransformRule{
    "ReduceTransformBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const Linear sum{ops::by_mask(saved.given(0))};
      const Tensor& centre = saved.tensors[2];
      const Tensor moved = kTransform->call(gradients[0], saved.given(0), at::zeros_like(centre),
                                            saved.tensors[3], std::nullopt, at::kDouble);
      Tensors results{
          moved.to(saved.types[0]), sum.collect(moved, at::kDouble).neg(),
          plus_transpose(cross_products(sum, less_centre(saved.tensors[1], centre), gradients[0]))};
      if (saved.wanted[3]) results.push_back(sum.collect(gradients[0], at::kDouble));
      return results;
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const auto tangent = [&](size_t input) {
        return tangents[input].defined() ? tangents[input]
                                         : at::zeros_like(saved.tensors[1 + input]);
      };
      const Tensor by_points = kTransform->call(tangent(0), saved.given(0), tangent(1),
                                                saved.tensors[3], tangents[3], at::kDouble);
      const Tensor by_matrix = kTransform->call(saved.tensors[1], saved.given(0), saved.tensors[2],
                                                tangent(2), std::nullopt, at::kDouble);
      return {rounded(by_points.add(by_matrix), outputs[0].scalar_type())};
    }};

TensorPair covariance(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
                      const OptionalTensor& mask, bool skip_nonfinite, int64_t correction,
                      OptionalType dtype) {
  const auto [mean, matrix] =
      kCovariance.below_autograd(keys, points, lengths, mask, skip_nonfinite, correction, dtype);
  if (needs_derivative(points)) {
    CloudCall::attach_to(kCovarianceRule, {points}, {mean, matrix},
                         {lengths, mask, skip_nonfinite, false, correction}, /*needs_points=*/true);
  }
  return {mean, matrix};
}

Tensor transform(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& mask,
                 const Tensor& centre, const Tensor& matrix, const OptionalTensor& shift,
                 ScalarType dtype) {
  Tensor result = kTransform.below_autograd(keys, points, mask, centre, matrix, shift, dtype);
  attach(kTransformRule, {points, centre, matrix, shift}, {result}, {mask, points, centre, matrix});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("covariance", TORCH_FN(covariance));
  library.impl("_transform", TORCH_FN(transform));
}

}  // namespace reduce::autograd
