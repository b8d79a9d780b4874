// The derivatives of the operator bounds. Often only the minimum or only the maximum is used, so
// the ties are not found until the backward pass, which knows which extremes have gradients.
#include <torch/library.h>

#include "autograd/cloud_call.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::bounds> kBounds{"reduce::bounds"};
constexpr Operator<ops::find_ties> kTies{"reduce::_find_ties"};
constexpr Operator<ops::spread_both> kSpreadBoth{"reduce::_spread_both"};

struct BoundsRule {
  static constexpr const char* kName = "ReduceBoundsBackward";
  CloudArguments clouds;
  // These are copies of the results, since a caller may change the results in place.
  Tensor lowest;
  Tensor highest;

  auto fields() { return std::tie(clouds, lowest, highest); }

  // The linear function that averages the values that tie with `extreme`. Its derivatives serve as
  // the extreme's.
  static Linear tied_with(const CloudCall& call, const Tensor& extreme) {
    const auto [ties, counts] = kTies(call.points.detach(), call.mask, call.as_groups(extreme));
    return {ops::by_mask(call.mask), {}, ties, counts};
  }

  Tensors backward(const Tensors& gradients) const {
    const CloudCall call(clouds, lowest);
    const ScalarType type = clouds.points.type;
    const Tensor grad_lowest = call.as_groups(gradients[0]);
    const Tensor grad_highest = call.as_groups(gradients[1]);
    if (!grad_highest.defined())
      return {call.as_points(tied_with(call, lowest).spread(grad_lowest, call.shape, type))};
    if (!grad_lowest.defined())
      return {call.as_points(tied_with(call, highest).spread(grad_highest, call.shape, type))};
    const Linear low = tied_with(call, lowest);
    const Linear high = tied_with(call, highest);
    return {call.as_points(kSpreadBoth(divided(grad_lowest, *low.counts, working_type(type)),
                                       divided(grad_highest, *high.counts, working_type(type)),
                                       call.mask, *low.ties, *high.ties, type))};
  }

  Tensors jvp(const Tensors& /*outputs*/) const {
    const CloudCall call(clouds, lowest);
    const auto tangent_of = [&](const Tensor& extreme) {
      return call.as_result(tied_with(call, extreme)
                                .collect(call.as_cloud(clouds.points.tangent), clouds.points.type));
    };
    return {tangent_of(lowest), tangent_of(highest)};
  }
};

struct SpreadBothRule {
  static constexpr const char* kName = "ReduceSpreadBothBackward";
  Input lowest;
  Input highest;
  OptionalTensor mask;
  Tensor lowest_ties;
  Tensor highest_ties;

  auto fields() { return std::tie(lowest, highest, mask, lowest_ties, highest_ties); }

  Tensors backward(const Tensors& gradients) const {
    return {Linear{ops::by_mask(mask), {}, lowest_ties}.collect(gradients[0], lowest.type),
            Linear{ops::by_mask(mask), {}, highest_ties}.collect(gradients[0], highest.type)};
  }

  Tensors jvp(const Tensors& outputs) const {
    const auto or_zeros = [](const Input& input, const Input& other) {
      return input.tangent.defined() ? input.tangent : other.tangent.new_zeros_symint(input.shape);
    };
    return {kSpreadBoth(or_zeros(lowest, highest), or_zeros(highest, lowest), mask, lowest_ties,
                        highest_ties, outputs[0].scalar_type())};
  }
};

TensorPair bounds(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
                  const OptionalTensor& mask, bool skip_nonfinite, bool keepdim,
                  const OptionalScalar& fill) {
  const auto [lowest, highest] =
      kBounds.below_autograd(keys, points, lengths, mask, skip_nonfinite, keepdim, fill);
  if (needs_derivative(points)) {
    attach(BoundsRule{saving({points, lengths, mask, skip_nonfinite, keepdim}, NeedsPoints::kYes),
                      lowest.detach().clone(), highest.detach().clone()},
           {lowest, highest});
  }
  return {lowest, highest};
}

Tensor spread_both(c10::DispatchKeySet keys, const Tensor& lowest, const Tensor& highest,
                   const OptionalTensor& mask, const Tensor& lowest_ties,
                   const Tensor& highest_ties, ScalarType dtype) {
  Tensor result =
      kSpreadBoth.below_autograd(keys, lowest, highest, mask, lowest_ties, highest_ties, dtype);
  attach(SpreadBothRule{lowest, highest, mask, lowest_ties, highest_ties}, {result});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("bounds", &bounds);
  library.impl("_spread_both", &spread_both);
}

}  // namespace reduce::autograd
