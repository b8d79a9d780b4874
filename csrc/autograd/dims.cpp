// Sums and means over dimensions, under autograd and autocast.
#include "autograd/dims.h"

#include <torch/library.h>

#include "autograd/linear.h"
#include "ops/dims.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::sum> kSum{"reduce::sum"};

// The options of both rules are the reduced dimensions, in rising order.

bool has_kept_dims(const Saved& saved, const Tensor& result) {
  return result.dim() == std::ssize(saved.shapes[0]);
}

// All values of a result get the same, so a view will do.
Tensor to_each_value(const Saved& saved, Tensor share) {
  if (share.dim() > 0 && !has_kept_dims(saved, share)) {
    for (const int64_t d : saved.options) share = share.unsqueeze(d);
  }
  return share.expand_symint(saved.shapes[0]);
}

// A 0-d input has none, and takes dimension 0.
std::vector<int64_t> dim_of(const Saved& saved) {
  return saved.options.empty() ? std::vector<int64_t>{0} : saved.options;
}

constexpr Rule kSumRule{
    "ReduceSumBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const bool is_own = gradients[0].scalar_type() == saved.types[0];
      return {to_each_value(saved, is_own ? gradients[0] : rounded(gradients[0], saved.types[0]))};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      return {kSum->call(tangents[0], outputs[0].scalar_type(), dim_of(saved),
                         has_kept_dims(saved, outputs[0]))};
    }};

constexpr Rule kMeanOverDimsRule{
    "ReduceMeanOverDimsBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      c10::SymInt count = 1;
      for (const int64_t d : saved.options) count *= saved.shapes[0][d];
      return {
          to_each_value(saved, kQuotient->call(gradients[0], std::nullopt, count, saved.types[0]))};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      return {kMean->call(tangents[0], std::nullopt, std::nullopt, std::nullopt,
                          /*skip_nonfinite=*/false, has_kept_dims(saved, outputs[0]), /*fill=*/0,
                          outputs[0].scalar_type(), dim_of(saved))};
    }};

Tensor sum(c10::DispatchKeySet keys, const Tensor& x, OptionalType dtype,
           at::OptionalIntArrayRef dim, bool keepdim) {
  Tensor result = kSum.below_autograd(keys, x, dtype, dim, keepdim);
  if (needs_derivative(x)) attach_over_dims(x, result, dim, /*is_mean=*/false);
  return result;
}

Tensor sum_under_autocast(const Tensor& x, OptionalType dtype, at::OptionalIntArrayRef dim,
                          bool keepdim) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
  const bool is_half = x.scalar_type() == at::kHalf || x.scalar_type() == at::kBFloat16;
  return kSum->call(x, is_half && !dtype ? at::kFloat : dtype, dim, keepdim);
}

}  // namespace

void attach_over_dims(const Tensor& x, const Tensor& result, at::OptionalIntArrayRef dim,
                      bool is_mean) {
  const ops::Dims dims(ops::Checks(is_mean ? "mean" : "sum", "x", x), dim);
  attach(is_mean ? kMeanOverDimsRule : kSumRule, {x}, {result}, {}, dims.list());
}

TORCH_LIBRARY_IMPL(reduce, Autograd, library) { library.impl("sum", TORCH_FN(sum)); }
TORCH_LIBRARY_IMPL(reduce, AutocastCUDA, library) {
  library.impl("sum", TORCH_FN(sum_under_autocast));
}

}  // namespace reduce::autograd
