// Connects an operator's derivatives to autograd with a node and tangents, as torch's built-in
// operators do. No other way serves backward mode, forward mode, torch.func and compiled autograd
// alike.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "autograd/saved.h"

namespace reduce::autograd {

inline bool has_tangent(const Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

inline bool needs_backward(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

inline bool needs_derivative(const Tensor& tensor) {
  return needs_backward(tensor) || has_tangent(tensor);
}

inline bool needs_derivative(const OptionalTensor& tensor) {
  return tensor && needs_derivative(*tensor);
}

// Returns `tensor` if `other` needs a derivative, and else nothing. A rule uses this to avoid
// saving a tensor that only the derivative with respect to `other` would read.
inline OptionalTensor for_sake_of(const OptionalTensor& other, const OptionalTensor& tensor) {
  return needs_derivative(other) ? tensor : std::nullopt;
}

// a + b, where an undefined tensor stands for zeros.
inline Tensor plus(const Tensor& a, const Tensor& b) {
  if (!a.defined()) return b;
  return b.defined() ? a.add(b) : a;
}

// A rule with its C++ type erased, so that one class of autograd node serves all rules.
struct ErasedRule {
  const char* name;
  Tensors (*backward)(const Saved& saved, const Tensors& gradients);
  Tensors (*jvp)(const Saved& saved, const Tensors& outputs);
};

void attach_erased(const ErasedRule& rule, Saved saved, const Tensors& inputs,
                   const Tensors& outputs);

// Gives `outputs` their derivatives, if one of the rule's inputs needs any. A rule is a struct with
//
//   kName                the name of its autograd node
//   fields()             a std::tie of all its fields, which may hold outputs
//   backward(gradients)  a gradient for each Input, in the order of fields()
//   jvp(outputs)         a tangent for each output
//
// backward() and jvp() are written with differentiable operators, so they can be differentiated
// again. An undefined tensor stands for zeros. At least one of the gradients, or of the inputs'
// tangents, is defined.
template <class Rule>
void attach(Rule rule, const Tensors& outputs) {
  bool is_needed = false;
  for_each_field(rule, [&]<class Field>(const Field& field) {
    if constexpr (std::is_same_v<Field, Input>) is_needed |= needs_derivative(field.argument);
  });
  if (!is_needed) return;
  static constexpr ErasedRule kErased{Rule::kName,
                                      [](const Saved& saved, const Tensors& gradients) {
                                        return restored<Rule>(saved).backward(gradients);
                                      },
                                      [](const Saved& saved, const Tensors& results) {
                                        return restored<Rule>(saved).jvp(results);
                                      }};
  FieldWriter writer;
  for_each_field(rule, writer);
  attach_erased(kErased, std::move(writer.saved), writer.inputs, outputs);
}

C10_NOINLINE inline c10::OperatorHandle find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Calls the operator `name` through the dispatcher. `kKernel` is the operator's kernel, and gives
// the signature. The handle is cached for each kernel, so a kernel must serve only one operator.
template <auto& kKernel, class Signature = std::remove_reference_t<decltype(kKernel)>>
struct Operator;

template <auto& kKernel, class Result, class... Arguments>
struct Operator<kKernel, Result(Arguments...)> {
  const char* name;

  // torch forces its dispatch code inline, and this function keeps that code out of each caller.
  C10_NOINLINE Result operator()(Arguments... arguments) const {
    return handle().call(std::forward<Arguments>(arguments)...);
  }

  Result below_autograd(c10::DispatchKeySet keys, Arguments... arguments) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return handle().redispatch(keys & c10::after_autograd_keyset,
                               std::forward<Arguments>(arguments)...);
  }

  const c10::TypedOperatorHandle<Result(Arguments...)>& handle() const {
    static const auto found = find_operator(name).template typed<Result(Arguments...)>();
    return found;
  }
};

}  // namespace reduce::autograd
