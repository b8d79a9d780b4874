// The derivatives of sums and means over dimensions, and the autocast rule of sum.
#include "autograd/dims.h"

#include <torch/library.h>

#include "autograd/linear.h"
#include "ops/dims.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::sum> kSum{"reduce::sum"};

// The input of a sum or mean over dimensions.
struct OverDims {
  Input x;
  std::vector<int64_t> dims;  // in increasing order

  auto fields() { return std::tie(x, dims); }

  bool keeps_dims(const Tensor& result) const { return result.dim() == std::ssize(x.shape); }

  // All values that were reduced together get the same gradient, so an expanded view is enough.
  Tensor to_each_value(Tensor share) const {
    if (share.dim() > 0 && !keeps_dims(share)) {
      for (const int64_t d : dims) share = share.unsqueeze(d);
    }
    return share.expand_symint(x.shape);
  }

  // A 0-d input has no dimension to list, but the operators accept dimension 0 for such an input.
  std::vector<int64_t> dim_argument() const {
    return dims.empty() ? std::vector<int64_t>{0} : dims;
  }
};

struct SumRule : OverDims {
  static constexpr const char* kName = "ReduceSumBackward";

  Tensors backward(const Tensors& gradients) const {
    const Tensor& gradient = gradients[0];
    return {to_each_value(gradient.scalar_type() == x.type ? gradient : rounded(gradient, x.type))};
  }

  Tensors jvp(const Tensors& outputs) const {
    return {kSum(x.tangent, outputs[0].scalar_type(), dim_argument(), keeps_dims(outputs[0]))};
  }
};

struct MeanOverDimsRule : OverDims {
  static constexpr const char* kName = "ReduceMeanOverDimsBackward";

  Tensors backward(const Tensors& gradients) const {
    c10::SymInt count = 1;
    for (const int64_t d : dims) count *= x.shape[d];
    return {to_each_value(kQuotient(gradients[0], std::nullopt, count, x.type))};
  }

  Tensors jvp(const Tensors& outputs) const {
    return {kMean(x.tangent, std::nullopt, std::nullopt, std::nullopt,
                  /*skip_nonfinite=*/false, keeps_dims(outputs[0]), /*fill=*/0,
                  outputs[0].scalar_type(), dim_argument())};
  }
};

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
  return kSum(x, is_half && !dtype ? at::kFloat : dtype, dim, keepdim);
}

}  // namespace

void attach_over_dims(const Tensor& x, const Tensor& result, at::OptionalIntArrayRef dim,
                      bool is_mean) {
  const ops::Dims dims(ops::Checks(is_mean ? "mean" : "sum", "x", x), dim);
  const OverDims input{x, at::IntArrayRef(dims.list()).vec()};
  is_mean ? attach(MeanOverDimsRule{input}, {result}) : attach(SumRule{input}, {result});
}

TORCH_LIBRARY_IMPL(reduce, Autograd, library) { library.impl("sum", &sum); }
TORCH_LIBRARY_IMPL(reduce, AutocastCUDA, library) { library.impl("sum", &sum_under_autocast); }

}  // namespace reduce::autograd
