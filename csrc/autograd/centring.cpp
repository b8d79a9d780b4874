// The derivatives of center and normalize.
//
// Centring is a projection, and so its own derivative in both directions. normalize gives
// y = (x - c) / r, where r moves with the mean of the rows that lie at it:
//
//   dc = the mean of dx      dr = the mean of y · (dx - dc) over the farthest rows
//   dy = (dx - dc) / r - y dr / r
//
// The backward pass is the transpose of that. In both, y is called `scaled`, and a row's `pull` is
// the factor of its y.
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "autograd/cloud_call.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::center> kCenter{"reduce::center"};
constexpr Operator<ops::normalize> kNormalize{"reduce::normalize"};
constexpr Operator<ops::marked_normalize> kMarkedNormalize{"reduce::_marked_normalize"};
constexpr Operator<ops::wide_normalize> kWideNormalize{"reduce::_wide_normalize"};
constexpr Operator<ops::rescale> kRescale{"reduce::_rescale"};

Tensors centred_alike(const Saved& saved, const Tensors& given) {
  return {kCenter->call(given[0], std::nullopt, CloudCall(saved, given[0]).mask, false)};
}

constexpr Rule kCenterRule{
    "ReduceCenterBackward", centred_alike,
    [](const Saved& saved, const Tensors& tangents, const Tensors& /*outputs*/) {
      return centred_alike(saved, tangents);
    }};

// It saves the scaled points, the radius and the farthest rows.
struct Normalized : CloudCall {
  explicit Normalized(const Saved& saved)
      : CloudCall(saved, saved.tensors[kTensors]),
        scaled(as_cloud(saved.tensors[kTensors])),
        radius(saved.tensors[kTensors + 1]),
        farthest{.lists = ops::by_mask(saved.tensors[kTensors + 2]), .mean = true} {}

  Tensor scaled;
  Tensor radius;
  Linear farthest;

  // [..., C] to [..., 1], exactly.
  static Tensor across_columns(const Tensor& x) {
    return Linear{ops::by_mask(std::nullopt)}.collect(x.unsqueeze(-1), x.scalar_type());
  }

  Tensor over_radius(const Tensor& x) const {
    return divided(x, radius.unsqueeze(-1), x.scalar_type());
  }

  // Rows that are left out pass through.
  Tensor rescaled(const Tensor& x, const Tensor& centre, const Tensor& pulls,
                  const OptionalTensor& shift) const {
    const Tensor moved = kRescale->call(x, mask, centre, radius, pulls, scaled, shift);
    return as_points(mask ? at::where(mask->unsqueeze(-1), moved, x) : moved);
  }
};

constexpr Rule kNormalizeRule{
    "ReduceNormalizeBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const Normalized call(saved);
      const ScalarType work = working_type(saved.types[0]);
      const Tensor of_points = gradients[0].defined()
                                   ? call.as_cloud(gradients[0])
                                   : call.scaled.new_zeros({}).expand_as(call.scaled);
      const Tensor centre = call.mean().collect(of_points, work);
      Tensor along = call.sum().weighted_by(of_points).collect(call.scaled, work);
      // y adds up to zero, but not once it is rounded to a half type, and N errors would add up
      // here.
      if (work != saved.types[0])
        along = along.sub(times(centre, call.sum().collect(call.scaled, work)));
      Tensor of_radius = call.over_radius(Normalized::across_columns(along)).neg();
      if (gradients[2].defined()) of_radius = of_radius.add(gradients[2].unsqueeze(-1));
      const Tensor pulls = call.farthest.spread(of_radius, call.shape, work).squeeze(-1);
      const Tensor of_centroid =
          plus(call.sum().weighted_by(pulls).collect(call.scaled, work).neg(),
               call.as_cloud(gradients[1]));
      return {call.rescaled(of_points, centre, pulls, call.over_count(of_centroid, work))};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const Normalized call(saved);
      const Tensor tangent = call.as_cloud(tangents[0]).to(saved.types[0]);
      const Tensor centre = call.mean().collect(tangent, at::kDouble);
      const Tensor growth = Normalized::across_columns(call.farthest.collect(
          times(call.scaled, tangent.sub(centre.unsqueeze(-2))), at::kDouble));
      const Tensor pulls = call.for_each_row(call.over_radius(growth).neg());
      return {call.rescaled(tangent, centre, pulls, std::nullopt),
              call.as_points(rounded(centre, saved.types[0])),
              rounded(growth.squeeze(-1), outputs[2].scalar_type())};
    }};

// The inputs of _rescale but the shift, then the mask: in float64, and ready to broadcast. Only
// higher derivatives come here, so torch's own arithmetic will do.
struct Rescaled {
  explicit Rescaled(const Saved& saved)
      : mask(saved.given(5)),
        scales(each_cloud(saved.tensors[2]).ne(0)),
        divisor(at::where(scales, each_cloud(saved.tensors[2]), 1)),
        quotients(kept(saved.tensors[0].sub(saved.tensors[1].unsqueeze(-2))).div(divisor)),
        pulls(saved.tensors[3].unsqueeze(-1)),
        scaled(kept(saved.tensors[4])) {}

  static Tensor each_cloud(const Tensor& x) {
    return x.unsqueeze(-1).unsqueeze(-1).to(at::kDouble);
  }

  Tensor kept(const Tensor& rows) const {
    return (mask ? at::where(mask->unsqueeze(-1), rows, 0) : rows).to(at::kDouble);
  }

  OptionalTensor mask;
  Tensor scales;
  Tensor divisor;
  Tensor quotients;
  Tensor pulls;
  Tensor scaled;
};

constexpr Rule kRescaleRule{
    "ReduceRescaleBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const Rescaled call(saved);
      const Tensor gradient = call.kept(gradients[0]);
      const Tensor share = gradient.div(call.divisor);
      return {share,
              share.sum(-2).neg(),
              share.mul(call.quotients).mul(call.scales).sum({-2, -1}).neg(),
              gradient.mul(call.scaled).sum(-1),
              gradient.mul(call.pulls),
              saved.wanted[5] ? gradient.sum(-2) : Tensor()};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const Rescaled call(saved);
      Tensor moved = call.scaled.new_zeros({}).expand_as(call.scaled);
      if (tangents[0].defined()) moved = moved.add(tangents[0]);
      if (tangents[1].defined()) moved = moved.sub(tangents[1].unsqueeze(-2));
      if (tangents[2].defined())
        moved = moved.sub(call.quotients.mul(Rescaled::each_cloud(tangents[2]).mul(call.scales)));
      moved = moved.div(call.divisor);
      if (tangents[3].defined()) moved = moved.add(call.scaled.mul(tangents[3].unsqueeze(-1)));
      if (tangents[4].defined()) moved = moved.add(call.pulls.mul(tangents[4]));
      if (tangents[5].defined()) moved = moved.add(tangents[5].unsqueeze(-2));
      return {call.kept(moved).to(outputs[0].scalar_type())};
    }};

Tensor center(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
              const OptionalTensor& mask, bool skip_nonfinite) {
  Tensor result = kCenter.below_autograd(keys, points, lengths, mask, skip_nonfinite);
  if (needs_derivative(points)) {
    CloudCall::attach_to(kCenterRule, {points}, {result}, {lengths, mask, skip_nonfinite},
                         /*needs_points=*/false);
  }
  return result;
}

TensorTriple normalize(c10::DispatchKeySet keys, const Tensor& points,
                       const OptionalTensor& lengths, const OptionalTensor& mask,
                       bool skip_nonfinite) {
  if (!needs_derivative(points))
    return kNormalize.below_autograd(keys, points, lengths, mask, skip_nonfinite);
  // The derivatives divide by the radius, which overflows float16 long before they underflow.
  const bool widens = points.scalar_type() == at::kHalf;
  const auto [scaled, centroid, radius, farthest] =
      widens ? kWideNormalize->call(points, lengths, mask, skip_nonfinite)
             : kMarkedNormalize->call(points, lengths, mask, skip_nonfinite);
  // Copies of what the rule saves, since callers jitter their clouds in place.
  return {scaled.clone(), centroid, widens ? rounded(radius, at::kHalf) : radius.clone()};
}

template <const auto& kOperator>
FourTensors marked_normalize(c10::DispatchKeySet keys, const Tensor& points,
                             const OptionalTensor& lengths, const OptionalTensor& mask,
                             bool skip_nonfinite) {
  const auto [scaled, centroid, radius, farthest] =
      kOperator.below_autograd(keys, points, lengths, mask, skip_nonfinite);
  CloudCall::attach_to(kNormalizeRule, {points}, {scaled, centroid, radius},
                       {lengths, mask, skip_nonfinite}, /*needs_points=*/false, scaled, radius,
                       farthest);
  return {scaled, centroid, radius, farthest};
}

Tensor rescale(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& mask,
               const Tensor& centre, const Tensor& radius, const Tensor& pulls,
               const Tensor& scaled, const OptionalTensor& shift) {
  Tensor result = kRescale.below_autograd(keys, points, mask, centre, radius, pulls, scaled, shift);
  attach(kRescaleRule, {points, centre, radius, pulls, scaled, shift}, {result},
         {points, centre, radius, pulls, scaled, mask});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("center", TORCH_FN(center));
  library.impl("normalize", TORCH_FN(normalize));
  library.impl("_marked_normalize", TORCH_FN(marked_normalize<kMarkedNormalize>));
  library.impl("_wide_normalize", TORCH_FN(marked_normalize<kWideNormalize>));
  library.impl("_rescale", TORCH_FN(rescale));
}

}  // namespace reduce::autograd
