// The derivatives of covariances, in float64 as the forward pass is. With offsets d from the mean,
// weights w that add up to W, and a correction k,
//
//   mean = Σ w x / W      cov = Σ w d dᵀ / (W - k)
//
// Since Σ w d is zero, the mean's own derivative drops out of the matrix's. A result that was
// filled gets a divisor of zero here, so it gives its finite rows no derivative. W is rounded
// before k is taken off, which errs no more than a last bit of one weight would.
#include <torch/library.h>

#include "autograd/cloud_call.h"
#include "autograd/moments.h"
#include "autograd/weighted_mean.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::covariance> kCovariance{"reduce::covariance"};
constexpr Operator<ops::group_covariance> kGroupCovariance{"reduce::group_covariance"};

// For clouds and groups alike. N scalars come and go as one column.
class CovarianceCall {
 public:
  CovarianceCall(Linear sum, const Tensor& x, bool is_flat, int64_t correction)
      : sum_(std::move(sum)),
        x_(x.is_floating_point() ? x : x.to(at::kDouble)),
        is_flat_(is_flat),
        correction_(correction) {
    if (is_flat) x_ = x_.reshape_symint({x.sym_size(0), 1});
    const ops::Lists& lists = sum_.lists;
    if (sum_.weights) {
      total_ = sum_.total_of(*sum_.weights, x_.dim());
    } else if (!sum_.is_clouds()) {
      const c10::SymInt members = (lists.order ? *lists.order : x_).sym_size(0);
      total_ = sum_.total_of(x_.new_ones({}).expand_symint({members}), 2);
    } else if (lists.list) {
      total_ = lists.list->sum(-1, /*keepdim=*/true);
    }
  }

  // A result that is not wanted has no type.
  Tensors backward(const Tensors& gradients, OptionalType x_type, OptionalType weights_type) const {
    const Tensor of_mean =
        gradients[0].defined() && is_flat_ ? gradients[0].unsqueeze(-1) : gradients[0];
    Tensors results(2);
    if (gradients[1].defined()) {
      const Tensor centre = mean_of(x_);
      const Tensor shift = of_mean.defined() ? over_total(of_mean) : Tensor();
      const Tensor matrix = over_divisor(as_matrices(gradients[1]), at::kDouble);
      if (x_type) results[0] = transformed(sum_, x_, centre, matrix, shift, *x_type);
      if (weights_type) {
        std::vector<c10::SymInt> shape = matrix.sym_sizes().vec();
        shape.resize(shape.size() - 2);
        const Tensor constant = summed_products(matrix, covariance(), shape, at::kDouble).neg();
        results[1] = quadratic_of(sum_, x_, centre, matrix, shift, constant, *weights_type);
      }
    } else if (sum_.weights) {
      results = WeightedMean(sum_, x_.sym_sizes(), x_, weights_type ? mean_of(x_) : Tensor())
                    .backward(of_mean, x_type, weights_type);
    } else {
      results[0] = unweighted_mean().spread(of_mean, x_.sym_sizes(), *x_type);
    }
    if (is_flat_ && results[0].defined()) results[0] = results[0].squeeze(-1);
    return results;
  }

  Tensors jvp(const Tensor& x_tangent, const Tensor& weights_tangent, ScalarType type) const {
    const Tensor offsets = offsets_of(sum_, x_, mean_of(x_));
    Tensor mean;
    Tensor matrix;
    if (x_tangent.defined()) {
      const Tensor rows = x_tangent.reshape_as(x_);
      mean = mean_of(rows);
      matrix = cross_products(sum_, weighed(offsets, sum_.weights), offsets_of(sum_, rows, mean));
    }
    if (weights_tangent.defined()) {
      const Linear moved = sum_.of_members().weighted_by(weights_tangent);
      mean = plus(mean, over_total(moved.collect(offsets, at::kDouble)));
      const Tensor total = moved.total_of(weights_tangent, x_.dim()).unsqueeze(-1);
      const Tensor whole = cross_products(sum_, weighed(offsets, weights_tangent), offsets)
                               .sub(times(covariance(), total));
      matrix = plus(matrix, whole.div(2));
    }
    mean = rounded(mean, type);
    matrix = over_divisor(plus_transpose(matrix), type);
    if (is_flat_) return {mean.squeeze(-1), matrix.squeeze(-1).squeeze(-1)};
    return {mean, matrix};
  }

 private:
  Linear unweighted_mean() const { return {.lists = sum_.lists, .mean = true}; }

  Tensor as_matrices(const Tensor& x) const { return is_flat_ ? x.unsqueeze(-1).unsqueeze(-1) : x; }

  // These two give zeros in place of `fill`.

  Tensor mean_of(const Tensor& rows) const {
    if (!sum_.weights) return unweighted_mean().collect(rows, at::kDouble);
    const ops::Lists& lists = sum_.lists;
    return std::get<0>(kPreciseGroupMean->call(rows, lists.form, lists.list, lists.order,
                                               lists.num_groups, *sum_.weights, 0, at::kDouble));
  }

  Tensor covariance() const {
    const ops::Lists& lists = sum_.lists;
    if (sum_.is_clouds()) {
      return std::get<1>(kCovariance->call(x_, std::nullopt, lists.list, false, correction_,
                                           at::kDouble, sum_.weights, 0));
    }
    const bool has_index = lists.is(Form::kIndex);
    return std::get<1>(kGroupCovariance->call(x_, has_index ? lists.list : std::nullopt,
                                              lists.num_groups,
                                              has_index ? std::nullopt : lists.list, lists.order,
                                              sum_.weights, correction_, 0, at::kDouble));
  }

  Tensor over_total(const Tensor& x) const {
    if (total_.defined()) return divided(x, total_, at::kDouble);
    return kQuotient->call(x, std::nullopt, x_.sym_size(-2), at::kDouble);
  }

  Tensor over_divisor(const Tensor& matrices, ScalarType type) const {
    if (!total_.defined())
      return kQuotient->call(matrices, std::nullopt, x_.sym_size(-2) - correction_, type);
    Tensor divisors = total_.sub(correction_).clamp_min(0);
    if (correction_ < 0) divisors = divisors.mul(total_.ne(0));
    return divided(matrices, divisors.unsqueeze(-1), type);
  }

  Linear sum_;
  Tensor x_;
  bool is_flat_;
  int64_t correction_;
  Tensor total_;  // as [..., 1], unless it is N for every cloud
};

CovarianceCall of_clouds(const Saved& saved, const CloudCall& call) {
  Linear sum = call.sum();
  if (saved.given(CloudCall::kTensors))
    sum.weights = call.for_each_row(saved.tensors[CloudCall::kTensors]);
  return {sum, saved.tensors[0], saved.shapes[0].size() == 1, saved.options[2]};
}

// Both rules' inputs are the rows and the weights, and they save both.
constexpr Rule kCovarianceRule{
    "ReduceCovarianceBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const CloudCall call(saved, saved.tensors[0]);
      return call.with_summed_weights(saved, [&](OptionalType weights_type) {
        return of_clouds(saved, call).backward(gradients, type_if_wanted(saved, 0), weights_type);
      });
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) {
      const CloudCall call(saved, saved.tensors[0]);
      return of_clouds(saved, call)
          .jvp(tangents[0], call.for_each_row(tangents[1]), outputs[0].scalar_type());
    }};

// `like` has a row for each group.
CovarianceCall of_groups(const Saved& saved, const Tensor& like) {
  return {Linear::from(saved, like.sym_sizes()), saved.tensors[Linear::kTensors],
          saved.shapes[0].size() == 1, saved.options[2]};
}

constexpr Rule kGroupCovarianceRule{
    "ReduceGroupCovarianceBackward",
    [](const Saved& saved, const Tensors& gradients) {
      return of_groups(saved, gradients[gradients[0].defined() ? 0 : 1])
          .backward(gradients, type_if_wanted(saved, 0), type_if_wanted(saved, 1));
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) {
      return of_groups(saved, outputs[0]).jvp(tangents[0], tangents[1], outputs[0].scalar_type());
    }};

TensorPair covariance(c10::DispatchKeySet keys, const Tensor& points, const OptionalTensor& lengths,
                      const OptionalTensor& mask, bool skip_nonfinite, int64_t correction,
                      OptionalType dtype, const OptionalTensor& weights,
                      const OptionalScalar& fill) {
  const auto [mean, matrix] = kCovariance.below_autograd(
      keys, points, lengths, mask, skip_nonfinite, correction, dtype, weights, fill);
  if (needs_derivative(points) || needs_derivative(weights)) {
    CloudCall::attach_to(kCovarianceRule, {points, weights}, {mean, matrix},
                         {lengths, mask, skip_nonfinite, false, correction}, /*needs_points=*/true,
                         weights);
  }
  return {mean, matrix};
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
TensorPair group_covariance(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& index,
                            OptionalSize num_groups, const OptionalTensor& ptr,
                            const OptionalTensor& order, const OptionalTensor& weights,
                            int64_t correction, const OptionalScalar& fill, OptionalType dtype) {
  const auto [mean, matrix] = kGroupCovariance.below_autograd(
      keys, x, index, num_groups, ptr, order, weights, correction, fill, dtype);
  if (needs_derivative(x) || needs_derivative(weights)) {
    const ops::Lists lists =
        ops::by_index_or_ptr("group_covariance", x, index, num_groups, ptr, order);
    attach(kGroupCovarianceRule, {x, weights}, {mean, matrix},
           {lists.list, order, weights, {}, {}, x}, {lists.form, 0, correction});
  }
  return {mean, matrix};
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("covariance", TORCH_FN(covariance));
  library.impl("group_covariance", TORCH_FN(group_covariance));
}

}  // namespace reduce::autograd
