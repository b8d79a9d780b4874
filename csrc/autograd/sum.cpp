// The flat sum under autograd and autocast.
#include <torch/library.h>

#include "autograd/rule.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::sum> kSum{"reduce::sum"};

Tensor sum(c10::DispatchKeySet keys, const Tensor& x, OptionalType dtype) {
  Tensor result = kSum.below_autograd(keys, x, dtype);
  if (needs_backward(x)) attach_sum_backward(x, result);
  if (has_tangent(x)) {
    result._set_fw_grad(kSum->call(x._fw_grad(0), result.scalar_type()), 0,
                        /*is_inplace_op=*/false);
  }
  return result;
}

Tensor sum_under_autocast(const Tensor& x, OptionalType dtype) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastCUDA);
  const bool is_half = x.scalar_type() == at::kHalf || x.scalar_type() == at::kBFloat16;
  return kSum->call(x, is_half && !dtype ? at::kFloat : dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) { library.impl("sum", TORCH_FN(sum)); }
TORCH_LIBRARY_IMPL(reduce, AutocastCUDA, library) {
  library.impl("sum", TORCH_FN(sum_under_autocast));
}

}  // namespace reduce::autograd
