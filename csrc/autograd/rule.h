// Joins an operator's derivatives to autograd the way torch's own operators do, which is the one
// way that serves backward mode, forward mode and torch.func alike.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <vector>

#include "ops/operators.h"

namespace reduce::autograd {

using Tensors = std::vector<Tensor>;

// Both directions are written with differentiable operators, so they nest. An undefined tensor
// stands for zeros; at least one of `gradients` or `tangents` is defined.
struct Rule {
  virtual ~Rule() = default;
  virtual Tensors backward(const Tensors& saved, const Tensors& gradients) const = 0;
  virtual Tensors jvp(const Tensors& saved, const Tensors& tangents) const = 0;
};

inline bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

inline bool needs_backward(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

inline bool needs_derivative(const Tensor& tensor) {
  return needs_backward(tensor) || has_tangent(tensor);
}

// Either may be undefined.
inline Tensor plus(const Tensor& a, const Tensor& b) {
  if (!a.defined()) return b;
  return b.defined() ? a.add(b) : a;
}

// Gradients are divided in float32 or wider.
inline ScalarType working_type(ScalarType input, ScalarType result) {
  return input == at::kDouble || result == at::kDouble ? at::kDouble : at::kFloat;
}

// The tensors that a rule needs go in `saved`, never in the rule itself: hooks, checkpointing
// and the check for in-place changes see only those.
void attach(const char* name, const std::shared_ptr<const Rule>& rule, const Tensors& inputs,
            at::ArrayRef<OptionalTensor> saved, const Tensors& outputs);

// The backward of torch's own flat sum, and of its sum over `dim` divided by that size. Compiled
// autograd knows these nodes, and their gradient is an expanded view.
void attach_sum_backward(const Tensor& input, const Tensor& output);
void attach_mean_backward(const Tensor& input, int64_t dim, bool keepdim, const Tensor& output);

// The one operator that `kKernel` serves, to be called through the dispatcher.
template <auto& kKernel>
struct Operator {
  const char* name;

  const auto* operator->() const {
    static const auto handle = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow(name, "")
                                   .typed<std::remove_reference_t<decltype(kKernel)>>();
    return &handle;
  }

  auto below_autograd(c10::DispatchKeySet keys, const auto&... arguments) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return (*this)->redispatch(keys & c10::after_autograd_keyset, arguments...);
  }
};

inline constexpr Operator<ops::ties> kTies{"reduce::_ties"};

}  // namespace reduce::autograd
