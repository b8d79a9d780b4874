// The derivatives of mean.
#include <torch/library.h>

#include "autograd/cloud_call.h"
#include "autograd/dims.h"
#include "autograd/weighted_mean.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::precise_mean> kPreciseMean{"reduce::_precise_mean"};

constexpr Rule kMeanRule{
    "ReduceMeanBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const CloudCall call(saved, gradients[0]);
      const Tensor gradient = call.as_groups(gradients[0]);
      if (call.mask)
        return {call.as_points(call.mean().spread(gradient, call.shape, saved.types[0]))};
      // All rows get the same, so a view will do.
      const Tensor share = call.over_count(gradient, saved.types[0]);
      return {call.as_points(share.unsqueeze(-2).expand_symint(call.shape))};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const CloudCall call(saved, tangents[0]);
      return {call.as_result(
          call.mean().collect(call.as_cloud(tangents[0]), outputs[0].scalar_type()))};
    }};

WeightedMean weighted_clouds(const Saved& saved, const CloudCall& call) {
  return {call.sum().weighted_by(call.for_each_row(saved.tensors[CloudCall::kTensors])), call.shape,
          call.points, call.as_groups(saved.tensors[CloudCall::kTensors + 1])};
}

// It saves the weights and, for their sake, the mean.
constexpr Rule kWeightedMeanRule{
    "ReduceWeightedMeanBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const Tensor gradient = both_gradients(gradients);
      const CloudCall call(saved, gradient);
      const Tensors results = call.with_summed_weights(saved, [&](OptionalType weights_type) {
        return weighted_clouds(saved, call)
            .backward(call.as_groups(gradient), type_if_wanted(saved, 0), weights_type);
      });
      return {call.as_points(results[0]), results[1]};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) {
      const CloudCall call(saved, outputs[0]);
      Tensors results =
          weighted_clouds(saved, call)
              .jvp(call.as_cloud(tangents[0]), call.for_each_row(tangents[1]), outputs);
      for (Tensor& result : results) result = call.as_result(result);
      return results;
    }};

Tensor mean(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
            const OptionalTensor& mask, const OptionalTensor& weights, bool skip_nonfinite,
            bool keepdim, const OptionalScalar& fill, OptionalType dtype,
            at::OptionalIntArrayRef dim) {
  if (needs_derivative(weights) && !dim)
    return std::get<0>(
        kPreciseMean->call(points, lengths, mask, *weights, skip_nonfinite, keepdim, fill, dtype));
  Tensor result = kMean.below_autograd(keys, points, lengths, mask, weights, skip_nonfinite,
                                       keepdim, fill, dtype, dim);
  if (!needs_derivative(points)) return result;
  if (dim) {
    attach_over_dims(points, result, dim, /*is_mean=*/true);
    return result;
  }
  CloudCall::attach_to(is_given(weights) ? kWeightedMeanRule : kMeanRule, {points, weights},
                       {result}, {lengths, mask, skip_nonfinite, keepdim}, /*needs_points=*/false,
                       weights);
  return result;
}

TensorPair precise_mean(c10::DispatchKeySet keys, const Tensor& points,
                        const OptionalTensor& lengths, const OptionalTensor& mask,
                        const Tensor& weights, bool skip_nonfinite, bool keepdim,
                        const OptionalScalar& fill, OptionalType dtype) {
  const auto [result, precise] = kPreciseMean.below_autograd(keys, points, lengths, mask, weights,
                                                             skip_nonfinite, keepdim, fill, dtype);
  CloudCall::attach_to(kWeightedMeanRule, {points, weights}, {result, precise},
                       {lengths, mask, skip_nonfinite, keepdim}, /*needs_points=*/true, weights,
                       precise);
  return {result, precise};
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("mean", TORCH_FN(mean));
  library.impl("_precise_mean", TORCH_FN(precise_mean));
}

}  // namespace reduce::autograd
