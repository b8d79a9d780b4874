// Joins an operator's derivatives to autograd the way torch's own operators do, which is the one
// way that serves backward mode, forward mode and torch.func alike.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <string>
#include <vector>

#include "ops/operators.h"

namespace reduce::autograd {

using ops::is_given;
using ops::OptionalScalar;
using ops::OptionalTensor;
using ops::OptionalType;
using ops::ScalarType;
using ops::Tensor;
using ops::TensorPair;
using Tensors = std::vector<Tensor>;

// Both directions are written with differentiable operators, so they nest. An undefined tensor
// stands for zeros; at least one of `gradients` or `tangents` is defined.
class Rule {
 public:
  virtual ~Rule() = default;
  virtual std::string name() const = 0;
  virtual Tensors backward(const Tensors& saved, const Tensors& gradients) const = 0;
  virtual Tensors jvp(const Tensors& saved, const Tensors& tangents) const = 0;
};

inline Tensor tensor_or_undefined(const OptionalTensor& tensor) {
  return tensor.value_or(Tensor());
}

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

// Where `values` equal their minimum or maximum `end`, of the same rank. A NaN is both, and the
// zeros tie.
Tensor ties_with(const Tensor& values, const Tensor& end);

// Gradients are divided in float32 or wider.
inline ScalarType working_type(ScalarType input, ScalarType result) {
  return input == at::kDouble || result == at::kDouble ? at::kDouble : at::kFloat;
}

// The tensors that a rule needs go in `saved`, never in the rule itself: hooks, checkpointing
// and the check for in-place changes see only those.
void attach(const std::shared_ptr<const Rule>& rule, const Tensors& inputs, const Tensors& saved,
            const Tensors& outputs);

// The backward of torch's own flat sum, and of its sum over `dim` divided by that size. Compiled
// autograd knows these nodes, and their gradient is an expanded view.
void attach_sum_backward(const Tensor& input, const Tensor& output);
void attach_mean_backward(const Tensor& input, int64_t dim, bool keepdim, const Tensor& output);

template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

// Runs the operator itself, below autograd.
template <class Operator, class... Arguments>
auto run_below(const Operator& op, c10::DispatchKeySet keys, const Arguments&... arguments) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return op.redispatch(keys & c10::after_autograd_keyset, arguments...);
}

}  // namespace reduce::autograd
