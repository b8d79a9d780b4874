// The derivatives of bounds. Often just one end is used, so ties are found only when it is known
// which.
#include <torch/library.h>

#include "autograd/cloud_call.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::bounds> kBounds{"reduce::bounds"};
constexpr Operator<ops::find_ties> kTies{"reduce::_find_ties"};
constexpr Operator<ops::spread_both> kSpreadBoth{"reduce::_spread_both"};

// The mean of the values that tie with the minimum (0) or the maximum (1).
Linear tied_with(const Saved& saved, const CloudCall& call, size_t end) {
  const auto [ties, counts] = kTies->call(call.points.detach(), call.mask,
                                          call.as_groups(saved.tensors[CloudCall::kTensors + end]));
  return {ops::by_mask(call.mask), {}, ties, counts};
}

// It saves copies of both ends, as a caller may change the results in place.
constexpr Rule kBoundsRule{
    "ReduceBoundsBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const CloudCall call(saved, saved.tensors[0]);
      const ScalarType type = saved.types[0];
      if (!gradients[0].defined() || !gradients[1].defined()) {
        const size_t end = gradients[0].defined() ? 0 : 1;
        return {call.as_points(
            tied_with(saved, call, end).spread(call.as_groups(gradients[end]), call.shape, type))};
      }
      const std::array<Linear, 2> ends{tied_with(saved, call, 0), tied_with(saved, call, 1)};
      const auto share = [&](size_t end) {
        return divided(call.as_groups(gradients[end]), *ends[end].counts, working_type(type));
      };
      return {call.as_points(
          kSpreadBoth->call(share(0), share(1), call.mask, *ends[0].ties, *ends[1].ties, type))};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& /*outputs*/) {
      const CloudCall call(saved, tangents[0]);
      Tensors results;
      for (size_t end = 0; end < 2; ++end)
        results.push_back(call.as_result(
            tied_with(saved, call, end).collect(call.as_cloud(tangents[0]), saved.types[0])));
      return results;
    }};

// It saves the mask and both ties.
constexpr Rule kSpreadBothRule{
    "ReduceSpreadBothBackward",
    [](const Saved& saved, const Tensors& gradients) {
      Tensors results;
      for (size_t end = 0; end < 2; ++end)
        results.push_back(Linear{ops::by_mask(saved.given(0)), {}, saved.tensors[1 + end]}.collect(
            gradients[0], saved.types[end]));
      return results;
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const auto or_zeros = [&](size_t end) {
        return tangents[end].defined() ? tangents[end]
                                       : tangents[1 - end].new_zeros_symint(saved.shapes[end]);
      };
      return {kSpreadBoth->call(or_zeros(0), or_zeros(1), saved.given(0), saved.tensors[1],
                                saved.tensors[2], outputs[0].scalar_type())};
    }};

TensorPair bounds(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
                  const OptionalTensor& mask, bool skip_nonfinite, bool keepdim,
                  const OptionalScalar& fill) {
  const auto [lowest, highest] =
      kBounds.below_autograd(keys, points, lengths, mask, skip_nonfinite, keepdim, fill);
  if (needs_derivative(points)) {
    CloudCall::attach_to(kBoundsRule, {points}, {lowest, highest},
                         {lengths, mask, skip_nonfinite, keepdim},
                         /*needs_points=*/true, lowest.detach().clone(), highest.detach().clone());
  }
  return {lowest, highest};
}

Tensor spread_both(c10::DispatchKeySet keys, const Tensor& lowest, const Tensor& highest,
                   const OptionalTensor& mask, const Tensor& lowest_ties,
                   const Tensor& highest_ties, ScalarType dtype) {
  Tensor result =
      kSpreadBoth.below_autograd(keys, lowest, highest, mask, lowest_ties, highest_ties, dtype);
  attach(kSpreadBothRule, {lowest, highest}, {result}, {mask, lowest_ties, highest_ties});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("bounds", TORCH_FN(bounds));
  library.impl("_spread_both", TORCH_FN(spread_both));
}

}  // namespace reduce::autograd
