// The derivatives of center and normalize.
//
// Centering is an orthogonal projection, so both its backward pass and its JVP are centering again.
// normalize gives y = (x - c) / r, where c is the centroid and r is the distance from c to the
// farthest rows. If several rows are equally far, r changes by the mean of their changes:
//
//   dc = the mean of dx      dr = the mean of y · (dx - dc) over the farthest rows
//   dy = (dx - dc) / r - y dr / r
//
// The backward pass is the transpose of these formulas. In the code for both modes, y is called
// `scaled`, and a row's `pull` is the factor that multiplies the row's y, such as -dr / r above.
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

struct CenterRule {
  static constexpr const char* kName = "ReduceCenterBackward";
  CloudArguments clouds;

  auto fields() { return std::tie(clouds); }

  Tensor centered(const Tensor& x) const {
    return kCenter(x, std::nullopt, CloudCall(clouds, x).mask, false);
  }

  Tensors backward(const Tensors& gradients) const { return {centered(gradients[0])}; }
  Tensors jvp(const Tensors& /*outputs*/) const { return {centered(clouds.points.tangent)}; }
};

// A call of normalize with its results, in the shapes that the private operators take.
struct Normalized : CloudCall {
  Normalized(const CloudArguments& clouds, const Tensor& scaled_points, Tensor radius,
             const Tensor& is_farthest)
      : CloudCall(clouds, scaled_points),
        scaled(as_cloud(scaled_points)),
        radius(std::move(radius)),
        farthest{.lists = ops::by_mask(is_farthest), .mean = true} {}

  Tensor scaled;
  Tensor radius;
  Linear farthest;

  // The exact sum over the columns, from [..., C] to [..., 1].
  static Tensor across_columns(const Tensor& x) {
    return Linear{ops::by_mask(std::nullopt)}.collect(x.unsqueeze(-1), x.scalar_type());
  }

  Tensor over_radius(const Tensor& x) const {
    return divided(x, radius.unsqueeze(-1), x.scalar_type());
  }

  // Calls _rescale. Rows that are not kept are copied from `x`, as normalize leaves them unchanged.
  Tensor rescaled(const Tensor& x, const Tensor& center, const Tensor& pulls,
                  const OptionalTensor& shift) const {
    const Tensor result = kRescale(x, mask, center, radius, pulls, scaled, shift);
    return as_points(mask ? at::where(mask->unsqueeze(-1), result, x) : result);
  }
};

struct NormalizeRule {
  static constexpr const char* kName = "ReduceNormalizeBackward";
  CloudArguments clouds;
  Tensor scaled;
  Tensor radius;
  Tensor is_farthest;

  auto fields() { return std::tie(clouds, scaled, radius, is_farthest); }

  Tensors backward(const Tensors& gradients) const {
    const Normalized call(clouds, scaled, radius, is_farthest);
    const ScalarType work = working_type(clouds.points.type);
    const Tensor grad_points = gradients[0].defined()
                                   ? call.as_cloud(gradients[0])
                                   : call.scaled.new_zeros({}).expand_as(call.scaled);
    const Tensor center = call.mean().collect(grad_points, work);
    Tensor projections = call.sum().weighted_by(grad_points).collect(call.scaled, work);
    // In exact arithmetic the rows of y add up to zero, so Σ g y equals Σ (g - mean g) y for the
    // gradient g. Once y is rounded to a half type, the first form would accumulate N rounding
    // errors times the mean of g. So the second form is used.
    if (work != clouds.points.type)
      projections = projections.sub(times(center, call.sum().collect(call.scaled, work)));
    Tensor grad_radius = call.over_radius(Normalized::across_columns(projections)).neg();
    if (gradients[2].defined()) grad_radius = grad_radius.add(gradients[2].unsqueeze(-1));
    const Tensor pulls = call.farthest.spread(grad_radius, call.shape, work).squeeze(-1);
    const Tensor grad_centroid =
        plus(call.sum().weighted_by(pulls).collect(call.scaled, work).neg(),
             call.as_cloud(gradients[1]));
    return {call.rescaled(grad_points, center, pulls, call.over_count(grad_centroid, work))};
  }

  Tensors jvp(const Tensors& outputs) const {
    const Normalized call(clouds, scaled, radius, is_farthest);
    const Tensor tangent = call.as_cloud(clouds.points.tangent).to(clouds.points.type);
    const Tensor center = call.mean().collect(tangent, at::kDouble);
    const Tensor radius_tangent = Normalized::across_columns(
        call.farthest.collect(times(call.scaled, tangent.sub(center.unsqueeze(-2))), at::kDouble));
    const Tensor pulls = call.for_each_row(call.over_radius(radius_tangent).neg());
    return {call.rescaled(tangent, center, pulls, std::nullopt),
            call.as_points(rounded(center, clouds.points.type)),
            rounded(radius_tangent.squeeze(-1), outputs[2].scalar_type())};
  }
};

// The values that the derivatives of _rescale need.
struct RescaleArguments {
  Tensor points;
  OptionalTensor mask;
  Tensor center;
  Tensor radius;
  Tensor pulls;
  Tensor scaled;

  auto fields() { return std::tie(points, mask, center, radius, pulls, scaled); }
};

// RescaleArguments converted to float64, and shaped to broadcast against the points. Only higher
// derivatives use this struct, so torch's arithmetic is good enough.
struct Rescaled {
  explicit Rescaled(const RescaleArguments& given)
      : mask(given.mask),
        has_radius(each_cloud(given.radius).ne(0)),
        divisor(at::where(has_radius, each_cloud(given.radius), 1)),
        quotients(kept(given.points.sub(given.center.unsqueeze(-2))).div(divisor)),
        pulls(given.pulls.unsqueeze(-1)),
        scaled(kept(given.scaled)) {}

  static Tensor each_cloud(const Tensor& x) {
    return x.unsqueeze(-1).unsqueeze(-1).to(at::kDouble);
  }

  Tensor kept(const Tensor& rows) const {
    return (mask ? at::where(mask->unsqueeze(-1), rows, 0) : rows).to(at::kDouble);
  }

  OptionalTensor mask;
  Tensor has_radius;
  Tensor divisor;
  Tensor quotients;
  Tensor pulls;
  Tensor scaled;
};

struct RescaleRule {
  static constexpr const char* kName = "ReduceRescaleBackward";
  Input points;
  Input center;
  Input radius;
  Input pulls;
  Input scaled;
  Input shift;
  RescaleArguments values;

  auto fields() { return std::tie(points, center, radius, pulls, scaled, shift, values); }

  Tensors backward(const Tensors& gradients) const {
    const Rescaled call(values);
    const Tensor gradient = call.kept(gradients[0]);
    const Tensor share = gradient.div(call.divisor);
    return {share,
            share.sum(-2).neg(),
            share.mul(call.quotients).mul(call.has_radius).sum({-2, -1}).neg(),
            gradient.mul(call.scaled).sum(-1),
            gradient.mul(call.pulls),
            shift.is_wanted ? gradient.sum(-2) : Tensor()};
  }

  Tensors jvp(const Tensors& outputs) const {
    const Rescaled call(values);
    Tensor result = call.scaled.new_zeros({}).expand_as(call.scaled);
    if (points.tangent.defined()) result = result.add(points.tangent);
    if (center.tangent.defined()) result = result.sub(center.tangent.unsqueeze(-2));
    if (radius.tangent.defined())
      result =
          result.sub(call.quotients.mul(Rescaled::each_cloud(radius.tangent).mul(call.has_radius)));
    result = result.div(call.divisor);
    if (pulls.tangent.defined()) result = result.add(call.scaled.mul(pulls.tangent.unsqueeze(-1)));
    if (scaled.tangent.defined()) result = result.add(call.pulls.mul(scaled.tangent));
    if (shift.tangent.defined()) result = result.add(shift.tangent.unsqueeze(-2));
    return {call.kept(result).to(outputs[0].scalar_type())};
  }
};

Tensor center(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
              const OptionalTensor& mask, bool skip_nonfinite) {
  Tensor result = kCenter.below_autograd(keys, points, lengths, mask, skip_nonfinite);
  if (!needs_derivative(points)) return result;
  attach(CenterRule{saving({points, lengths, mask, skip_nonfinite}, NeedsPoints::kNo)}, {result});
  return result;
}

TensorTriple normalize(c10::DispatchKeySet keys, const Tensor& points,
                       const OptionalTensor& lengths, const OptionalTensor& mask,
                       bool skip_nonfinite) {
  if (!needs_derivative(points))
    return kNormalize.below_autograd(keys, points, lengths, mask, skip_nonfinite);
  // The derivatives divide by the radius. A float16 radius overflows long before those quotients
  // would underflow, so the rule saves a float32 radius.
  const bool widens = points.scalar_type() == at::kHalf;
  const auto [scaled, centroid, radius, farthest] =
      widens ? kWideNormalize(points, lengths, mask, skip_nonfinite)
             : kMarkedNormalize(points, lengths, mask, skip_nonfinite);
  // The caller gets copies of the results that the rule saves, since callers often jitter their
  // clouds in place.
  return {scaled.clone(), centroid, widens ? rounded(radius, at::kHalf) : radius.clone()};
}

template <const auto& kOperator>
FourTensors marked_normalize(c10::DispatchKeySet keys, const Tensor& points,
                             const OptionalTensor& lengths, const OptionalTensor& mask,
                             bool skip_nonfinite) {
  const auto [scaled, centroid, radius, farthest] =
      kOperator.below_autograd(keys, points, lengths, mask, skip_nonfinite);
  const CloudArguments clouds = saving({points, lengths, mask, skip_nonfinite}, NeedsPoints::kNo);
  attach(NormalizeRule{clouds, scaled, radius, farthest}, {scaled, centroid, radius});
  return {scaled, centroid, radius, farthest};
}

Tensor rescale(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& mask,
               const Tensor& center, const Tensor& radius, const Tensor& pulls,
               const Tensor& scaled, const OptionalTensor& shift) {
  Tensor result = kRescale.below_autograd(keys, points, mask, center, radius, pulls, scaled, shift);
  const RescaleArguments values{points, mask, center, radius, pulls, scaled};
  attach(RescaleRule{points, center, radius, pulls, scaled, shift, values}, {result});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("center", &center);
  library.impl("normalize", &normalize);
  library.impl("_marked_normalize", &marked_normalize<kMarkedNormalize>);
  library.impl("_wide_normalize", &marked_normalize<kWideNormalize>);
  library.impl("_rescale", &rescale);
}

}  // namespace reduce::autograd
