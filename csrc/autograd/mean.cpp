// The derivatives of mean.
#include <torch/library.h>

#include "autograd/cloud_call.h"
#include "autograd/dims.h"
#include "autograd/weighted_mean.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::precise_mean> kPreciseMean{"reduce::_precise_mean"};

struct MeanRule {
  static constexpr const char* kName = "ReduceMeanBackward";
  CloudArguments clouds;

  auto fields() { return std::tie(clouds); }

  Tensors backward(const Tensors& gradients) const {
    const CloudCall call(clouds, gradients[0]);
    const Tensor gradient = call.as_groups(gradients[0]);
    const ScalarType type = clouds.points.type;
    if (call.mask) return {call.as_points(call.mean().spread(gradient, call.shape, type))};
    // All rows get the same gradient, so an expanded view is enough.
    return {
        call.as_points(call.over_count(gradient, type).unsqueeze(-2).expand_symint(call.shape))};
  }

  Tensors jvp(const Tensors& outputs) const {
    const CloudCall call(clouds, outputs[0]);
    return {call.as_result(
        call.mean().collect(call.as_cloud(clouds.points.tangent), outputs[0].scalar_type()))};
  }
};

struct WeightedMeanRule {
  static constexpr const char* kName = "ReduceWeightedMeanBackward";
  CloudArguments clouds;
  Input weights;
  Tensor weight_values;
  Tensor precise_mean;  // if the weights need a derivative

  auto fields() { return std::tie(clouds, weights, weight_values, precise_mean); }

  WeightedMean mean_of(const CloudCall& call) const {
    return {call.sum().weighted_by(call.for_each_row(weight_values)), call.shape, call.points,
            call.as_groups(precise_mean)};
  }

  Tensors backward(const Tensors& gradients) const {
    const Tensor gradient = both_gradients(gradients);
    const CloudCall call(clouds, gradient);
    const Tensors results = call.with_summed_weights(weights, [&](OptionalType weights_type) {
      return mean_of(call).backward(call.as_groups(gradient), clouds.points.type_if_wanted(),
                                    weights_type);
    });
    return {call.as_points(results[0]), results[1]};
  }

  Tensors jvp(const Tensors& outputs) const {
    const CloudCall call(clouds, outputs[0]);
    Tensors results = mean_of(call).jvp(call.as_cloud(clouds.points.tangent),
                                        call.for_each_row(weights.tangent), outputs);
    for (Tensor& result : results) result = call.as_result(result);
    return results;
  }
};

Tensor mean(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
            const OptionalTensor& mask, const OptionalTensor& weights, bool skip_nonfinite,
            bool keepdim, const OptionalScalar& fill, OptionalType dtype,
            at::OptionalIntArrayRef dim) {
  if (needs_derivative(weights) && !dim)
    return std::get<0>(
        kPreciseMean(points, lengths, mask, *weights, skip_nonfinite, keepdim, fill, dtype));
  Tensor result = kMean.below_autograd(keys, points, lengths, mask, weights, skip_nonfinite,
                                       keepdim, fill, dtype, dim);
  if (!needs_derivative(points)) return result;
  if (dim) {
    attach_over_dims(points, result, dim, /*is_mean=*/true);
    return result;
  }
  const CloudArguments clouds =
      saving({points, lengths, mask, skip_nonfinite, keepdim}, NeedsPoints::kNo);
  if (is_given(weights)) {
    attach(WeightedMeanRule{clouds, weights, *weights}, {result});
  } else {
    attach(MeanRule{clouds}, {result});
  }
  return result;
}

TensorPair precise_mean(c10::DispatchKeySet keys, const Tensor& points,
                        const OptionalTensor& lengths, const OptionalTensor& mask,
                        const Tensor& weights, bool skip_nonfinite, bool keepdim,
                        const OptionalScalar& fill, OptionalType dtype) {
  const auto [result, precise] = kPreciseMean.below_autograd(keys, points, lengths, mask, weights,
                                                             skip_nonfinite, keepdim, fill, dtype);
  const CloudArguments clouds =
      saving({points, lengths, mask, skip_nonfinite, keepdim}, NeedsPoints::kYes);
  attach(WeightedMeanRule{clouds, weights, weights, precise}, {result, precise});
  return {result, precise};
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("mean", &mean);
  library.impl("_precise_mean", &precise_mean);
}

}  // namespace reduce::autograd
