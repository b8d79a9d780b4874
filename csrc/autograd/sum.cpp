// The flat sum under autograd and autocast.
#include <torch/library.h>

#include "autograd/linear.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::sum> kSum{"reduce::sum"};

constexpr Rule kSumRule{
    "ReduceSumBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const bool is_own = gradients[0].scalar_type() == saved.types[0];
      return {(is_own ? gradients[0] : rounded(gradients[0], saved.types[0]))
                  .expand_symint(saved.shapes[0])};
    },
    [](const Saved& /*saved*/, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      return {kSum->call(tangents[0], outputs[0].scalar_type())};
    }};

Tensor sum(c10::DispatchKeySet keys, const Tensor& x, OptionalType dtype) {
  Tensor result = kSum.below_autograd(keys, x, dtype);
  if (needs_derivative(x)) attach(kSumRule, {x}, {result}, {});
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
