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
      const Tensor share =
          kQuotient->call(gradient, std::nullopt, call.rows_shape().back(), saved.types[0]);
      return {call.as_points(share.unsqueeze(-2).expand_symint(call.shape))};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const CloudCall call(saved, tangents[0]);
      return {call.as_result(
          call.mean().collect(call.as_cloud(tangents[0]), outputs[0].scalar_type()))};
    }};

// The dimensions of `full` that `shape` is broadcast along, then the others.
std::pair<c10::DimVector, int64_t> broadcast_dims_first(c10::SymIntArrayRef shape,
                                                        c10::SymIntArrayRef full) {
  const size_t missing = full.size() - shape.size();
  c10::DimVector dims(full.size());
  std::iota(dims.begin(), dims.end(), 0);
  const auto* end = std::stable_partition(dims.begin(), dims.end(), [&](size_t d) {
    return d < missing || (TORCH_GUARD_OR_FALSE(shape[d - missing].sym_eq(1)) &&
                           !TORCH_GUARD_OR_FALSE(full[d].sym_eq(1)));
  });
  const int64_t count = end - dims.begin();
  return {dims, count};
}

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
      const auto [dims, broadcast] = broadcast_dims_first(saved.shapes[1], call.rows_shape());
      const bool is_summed = saved.wanted[1] && broadcast > 0;
      Tensors results = weighted_clouds(saved, call)
                            .backward(call.as_groups(gradient), type_if_wanted(saved, 0),
                                      is_summed ? at::kDouble : type_if_wanted(saved, 1));
      if (is_summed) {
        const Tensor entries = results[1].permute(dims);
        const Tensor rows =
            entries.reshape_symint({c10::multiply_integers(entries.sym_sizes().slice(0, broadcast)),
                                    c10::multiply_integers(saved.shapes[1])});
        results[1] = Linear{ops::by_mask(std::nullopt)}
                         .collect(rows, saved.types[1])
                         .reshape_symint(saved.shapes[1]);
      }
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
