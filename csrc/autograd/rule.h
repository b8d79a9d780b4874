// Joins an operator's derivatives to autograd the way torch's own operators do, which is the one
// way that serves backward mode, forward mode, torch.func and compiled autograd alike.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

#include "ops/operators.h"

namespace reduce::autograd {

using Tensors = std::vector<Tensor>;

// All that a rule knows of a call. Hooks, checkpointing, the check for in-place changes and the
// cache of compiled autograd see just this, so a rule has no state of its own.
struct Saved {
  Tensors tensors;
  std::vector<int64_t> options;
  // For each input.
  std::vector<std::vector<c10::SymInt>> shapes;
  std::vector<ScalarType> types;
  std::vector<bool> wanted;  // in backward mode

  OptionalTensor given(size_t place) const {
    return tensors[place].defined() ? OptionalTensor(tensors[place]) : std::nullopt;
  }
};

inline OptionalType type_if_wanted(const Saved& saved, size_t input) {
  return saved.wanted[input] ? OptionalType(saved.types[input]) : std::nullopt;
}

// Both directions are written with differentiable operators, so they nest. An undefined tensor
// stands for zeros; at least one of `gradients` or `tangents` is defined.
struct Rule {
  const char* name;
  Tensors (*backward)(const Saved& saved, const Tensors& gradients);
  Tensors (*jvp)(const Saved& saved, const Tensors& tangents, const Tensors& outputs);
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

inline bool needs_derivative(const OptionalTensor& tensor) {
  return tensor && needs_derivative(*tensor);
}

// Saves `tensor` only for the derivative of `other`.
inline OptionalTensor for_sake_of(const OptionalTensor& other, const OptionalTensor& tensor) {
  return needs_derivative(other) ? tensor : std::nullopt;
}

// Either may be undefined.
inline Tensor plus(const Tensor& a, const Tensor& b) {
  if (!a.defined()) return b;
  return b.defined() ? a.add(b) : a;
}

// Does nothing unless one of `inputs` needs a derivative. `tensors` may hold outputs. `sizes`,
// which may be symbolic, follow the inputs' shapes.
void attach(const Rule& rule, at::ArrayRef<OptionalTensor> inputs, const Tensors& outputs,
            at::ArrayRef<OptionalTensor> tensors, at::IntArrayRef options = {},
            c10::SymIntArrayRef sizes = {});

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

}  // namespace reduce::autograd
