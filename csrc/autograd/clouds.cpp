// The derivatives of mean, bounds and covariance.
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <cfloat>

#include "autograd/rule.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::mean> kMean{"reduce::mean"};
constexpr Operator<ops::bounds> kBounds{"reduce::bounds"};
constexpr Operator<ops::covariance> kCovariance{"reduce::covariance"};

// Which points count. All tensors here are [..., N, C], with 1 for a dimension that they lack.
// Selecting, never multiplying by 0, keeps a NaN in a point left out from spreading.
struct Kept {
  Tensor rows;

  Tensor only(const Tensor& values) const { return at::where(rows, values, 0); }
  Tensor count() const { return rows.sum(-2, /*keepdim=*/true); }

  Tensor mean(const Tensor& values, ScalarType type, const Tensor& weights = {}) const {
    const auto flat = weights.defined() ? OptionalTensor(weights.squeeze(-1)) : std::nullopt;
    return kMean->call(values, std::nullopt, rows.squeeze(-1), flat, false, true, 0, type);
  }

  Tensor centred(const Tensor& values) const {
    return only(only(values).to(at::kDouble).sub(mean(values, at::kDouble)));
  }
};

// The saved tensors are the points (if the rule or skip_nonfinite needs them), lengths and mask.
class CloudRule : public Rule {
 public:
  CloudRule(const Tensor& points, bool skip_nonfinite, bool keepdim)
      : shape_(points.sym_sizes().vec()),
        type_(points.scalar_type()),
        is_flat_(points.dim() == 1),
        skip_nonfinite_(skip_nonfinite),
        keepdim_(keepdim) {
    if (is_flat_) shape_.emplace_back(1);
  }

 protected:
  Kept kept_of(const Tensors& saved, c10::Device device) const {
    std::vector<c10::SymInt> rows_shape(shape_.begin(), shape_.end() - 1);
    const auto options = at::TensorOptions(device);
    Tensor rows = saved[2].defined() ? saved[2] : at::ones({}, options.dtype(at::kBool));
    if (saved[1].defined()) {
      const Tensor numbers = at::arange(rows_shape.back(), options.dtype(at::kLong));
      rows = rows.logical_and(numbers.lt(saved[1].unsqueeze(-1)));
    }
    if (skip_nonfinite_) rows = rows.logical_and(as_cloud(saved[0]).isfinite().all(-1));
    return {rows.expand_symint(rows_shape).unsqueeze(-1)};
  }

  Tensor as_cloud(const Tensor& points) const { return is_flat_ ? points.unsqueeze(-1) : points; }

  Tensor as_points(const Tensor& cloud) const {
    const Tensor whole = cloud.to(type_).expand_symint(shape_);
    return is_flat_ ? whole.squeeze(-1) : whole;
  }

  Tensor as_row(const Tensor& result) const {
    return keepdim_ ? as_cloud(result) : as_cloud(result).unsqueeze(-2);
  }

  Tensor as_result(const Tensor& row) const {
    const Tensor result = keepdim_ ? row : row.squeeze(-2);
    return is_flat_ ? result.squeeze(-1) : result;
  }

  ScalarType working_type_for(const Tensor& other) const {
    return working_type(type_, other.scalar_type());
  }

  Tensor share_of_mean(const Kept& kept, const Tensor& gradient) const {
    return kept.only(
        as_row(gradient).to(working_type_for(gradient)).div(kept.count().clamp_min(1)));
  }

 private:
  std::vector<c10::SymInt> shape_;
  ScalarType type_;
  bool is_flat_;
  bool skip_nonfinite_;
  bool keepdim_;
};

class MeanRule final : public CloudRule {
 public:
  MeanRule(const Tensor& points, bool skip_nonfinite, bool keepdim, ScalarType result)
      : CloudRule(points, skip_nonfinite, keepdim), result_(result) {}

  Tensors backward(const Tensors& saved, const Tensors& gradients) const override {
    return {as_points(share_of_mean(kept_of(saved, gradients[0].device()), gradients[0]))};
  }

  Tensors jvp(const Tensors& saved, const Tensors& tangents) const override {
    return {as_result(kept_of(saved, tangents[0].device()).mean(as_cloud(tangents[0]), result_))};
  }

 private:
  ScalarType result_;
};

// The weights are saved fourth.
class WeightedMeanRule final : public CloudRule {
 public:
  using CloudRule::CloudRule;

  Tensors backward(const Tensors& saved, const Tensors& gradients) const override {
    const Weighting weighting = weighting_of(saved);
    const Tensor scaled = weighting.kept.only(as_row(gradients[0]).div(weighting.total));
    Tensors results(2);
    if (saved[0].requires_grad()) results[0] = as_points(scaled.mul(weighting.weights));
    if (saved[3].requires_grad())
      results[1] = scaled.mul(offsets(saved, weighting)).div(weighting.unit).sum(-1);
    return results;
  }

  Tensors jvp(const Tensors& saved, const Tensors& tangents) const override {
    const Weighting weighting = weighting_of(saved);
    Tensor terms;
    if (tangents[0].defined())
      terms = weighting.kept.only(as_cloud(tangents[0])).mul(weighting.weights);
    if (tangents[1].defined()) {
      terms = plus(terms, weighting.kept.only(tangents[1].unsqueeze(-1))
                              .div(weighting.unit)
                              .mul(offsets(saved, weighting)));
    }
    return {as_result(terms.sum(-2, /*keepdim=*/true).div(weighting.total))};
  }

 private:
  // In float64, and in a power of two near the largest weight, so that no total overflows or
  // vanishes. A cloud whose weights add up to zero gave `fill`, so it keeps no point.
  struct Weighting {
    Kept kept;
    Tensor weights;
    Tensor total;
    Tensor unit;
  };

  Weighting weighting_of(const Tensors& saved) const {
    const Kept chosen = kept_of(saved, saved[0].device());
    const Tensor given = chosen.only(saved[3].unsqueeze(-1)).to(at::kDouble);
    const Tensor largest = std::get<1>(
        kBounds->call(given.detach().abs(), std::nullopt, std::nullopt, false, true, 1));
    const Tensor unit = largest.log2().floor().clamp(DBL_MIN_EXP, DBL_MAX_EXP - 2).exp2();
    const Tensor weights = given.div(unit);
    const Tensor total = chosen.mean(weights, at::kDouble).mul(chosen.count());
    const Kept kept{chosen.rows.logical_and(total.ne(0))};
    return {kept, kept.only(weights), at::where(total.ne(0), total, 1), unit};
  }

  Tensor offsets(const Tensors& saved, const Weighting& weighting) const {
    const Tensor points = weighting.kept.only(as_cloud(saved[0])).to(at::kDouble);
    return weighting.kept.only(
        points.sub(weighting.kept.mean(points, at::kDouble, weighting.weights)));
  }
};

class BoundsRule final : public CloudRule {
 public:
  using CloudRule::CloudRule;

  Tensors backward(const Tensors& saved, const Tensors& gradients) const override {
    const std::array<Kept, 2> ties = ties_of(saved);
    Tensor total;
    for (size_t end = 0; end < ties.size(); ++end) {
      if (gradients[end].defined()) total = plus(total, share_of_mean(ties[end], gradients[end]));
    }
    return {as_points(total)};
  }

  Tensors jvp(const Tensors& saved, const Tensors& tangents) const override {
    const Tensor tangent = as_cloud(tangents[0]).to(working_type_for(tangents[0]));
    Tensors results;
    for (const Kept& tie : ties_of(saved)) {
      const Tensor total = tie.only(tangent).sum(-2, /*keepdim=*/true);
      results.push_back(as_result(total.div(tie.count().clamp_min(1))));
    }
    return results;
  }

 private:
  // The values that equal the minimum, and the maximum.
  std::array<Kept, 2> ties_of(const Tensors& saved) const {
    const Tensor points = as_cloud(saved[0]).detach();
    const Tensor rows = kept_of(saved, points.device()).rows;
    const auto [lowest, highest] =
        kBounds->call(points, std::nullopt, rows.squeeze(-1), false, true, std::nullopt);
    const auto tie_with = [&](const Tensor& end) {
      return Kept{kTies->call(points, end).logical_and(rows)};
    };
    return {tie_with(lowest), tie_with(highest)};
  }
};

// In float64, as the forward pass is. Centred points add up to zero, so the mean's own
// derivative drops out of the matrix's.
class CovarianceRule final : public CloudRule {
 public:
  CovarianceRule(const Tensor& points, bool skip_nonfinite, int64_t correction)
      : CloudRule(points, skip_nonfinite, false), correction_(correction) {}

  Tensors backward(const Tensors& saved, const Tensors& gradients) const override {
    const Kept kept = kept_of(saved, saved[0].device());
    Tensor total;
    if (gradients[0].defined()) total = share_of_mean(kept, gradients[0]);
    if (gradients[1].defined()) {
      const Tensor both = symmetric_share(kept, gradients[1].to(at::kDouble));
      total = plus(total, kept.only(kept.centred(saved[0]).matmul(both)));
    }
    return {as_points(total)};
  }

  Tensors jvp(const Tensors& saved, const Tensors& tangents) const override {
    const Kept kept = kept_of(saved, saved[0].device());
    const Tensor products = kept.centred(saved[0]).mT().matmul(kept.centred(tangents[0]));
    return {as_result(kept.mean(tangents[0], at::kDouble)), symmetric_share(kept, products)};
  }

 private:
  // Zero where too few points made the result NaN.
  Tensor symmetric_share(const Kept& kept, const Tensor& matrix) const {
    const Tensor divisor = kept.count().sub(correction_);
    return at::where(divisor.gt(0), matrix.add(matrix.mT()), 0).div(divisor.clamp_min(1));
  }

  int64_t correction_;
};

Tensor mean(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
            const OptionalTensor& mask, const OptionalTensor& weights, bool skip_nonfinite,
            bool keepdim, const OptionalScalar& fill, OptionalType dtype) {
  Tensor result = kMean.below_autograd(keys, points, lengths, mask, weights, skip_nonfinite,
                                       keepdim, fill, dtype);
  if (!needs_derivative(points) && !needs_derivative(weights.value_or(Tensor()))) return result;

  const bool takes_all = !is_given(lengths) && !is_given(mask) && !skip_nonfinite;
  if (is_given(weights)) {
    attach("ReduceWeightedMeanBackward",
           std::make_shared<WeightedMeanRule>(points, skip_nonfinite, keepdim), {points, *weights},
           {points, lengths, mask, weights}, {result});
  } else if (takes_all && !has_tangent(points) && result.scalar_type() == points.scalar_type()) {
    attach_mean_backward(points, row_dim(points), keepdim, result);
  } else {
    attach("ReduceMeanBackward",
           std::make_shared<MeanRule>(points, skip_nonfinite, keepdim, result.scalar_type()),
           {points}, {skip_nonfinite ? points : Tensor(), lengths, mask}, {result});
  }
  return result;
}

TensorPair bounds(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
                  const OptionalTensor& mask, bool skip_nonfinite, bool keepdim,
                  const OptionalScalar& fill) {
  TensorPair ends =
      kBounds.below_autograd(keys, points, lengths, mask, skip_nonfinite, keepdim, fill);
  if (needs_derivative(points)) {
    attach("ReduceBoundsBackward", std::make_shared<BoundsRule>(points, skip_nonfinite, keepdim),
           {points}, {points, lengths, mask}, {std::get<0>(ends), std::get<1>(ends)});
  }
  return ends;
}

TensorPair covariance(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
                      const OptionalTensor& mask, bool skip_nonfinite, int64_t correction,
                      OptionalType dtype) {
  TensorPair moments =
      kCovariance.below_autograd(keys, points, lengths, mask, skip_nonfinite, correction, dtype);
  if (needs_derivative(points)) {
    attach("ReduceCovarianceBackward",
           std::make_shared<CovarianceRule>(points, skip_nonfinite, correction), {points},
           {points, lengths, mask}, {std::get<0>(moments), std::get<1>(moments)});
  }
  return moments;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("mean", TORCH_FN(mean));
  library.impl("bounds", TORCH_FN(bounds));
  library.impl("covariance", TORCH_FN(covariance));
}

}  // namespace reduce::autograd
