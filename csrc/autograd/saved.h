// What a derivative rule keeps of a call. A rule is a struct with named fields, and autograd stores
// flat lists, so this file converts between the two.
#pragma once

#include <tuple>
#include <vector>

#include "ops/operators.h"

namespace reduce::autograd {

using Tensors = std::vector<Tensor>;
using Shape = std::vector<c10::SymInt>;

// A differentiable argument of a call. The argument's values are not saved, so a rule that needs
// them must also hold the tensor in another field.
struct Input {
  Input() = default;
  // These two constructors are implicit, so that a rule can be initialised directly with the
  // operator's arguments.
  Input(Tensor tensor) : argument(std::move(tensor)) {}
  Input(const OptionalTensor& tensor) : argument(tensor.value_or(Tensor())) {}

  // `argument` is set only until the rule is attached. The other fields are set only in the
  // restored rule on which backward() or jvp() runs.
  Tensor argument;
  Shape shape;
  ScalarType type = at::kFloat;
  bool is_wanted = false;  // in backward mode
  Tensor tangent;          // in forward mode; undefined for zeros

  OptionalType type_if_wanted() const { return is_wanted ? OptionalType(type) : std::nullopt; }
};

// Calls `visit` on each field that `rule.fields()` lists. A field that has a fields() method too is
// visited field by field.
template <class Struct, class Visit>
void for_each_field(Struct& rule, Visit&& visit) {
  if constexpr (requires { rule.fields(); }) {
    std::apply([&](auto&... field) { (for_each_field(field, visit), ...); }, rule.fields());
  } else {
    visit(rule);
  }
}

// A rule's fields, sorted into flat lists. Saved-tensor hooks, checkpointing and the check for
// in-place changes see `tensors`. Compiled autograd lets `tensors` and `shapes` vary between runs,
// and keys its cache on the rest.
struct Saved {
  Tensors tensors;
  std::vector<Shape> shapes;
  std::vector<int64_t> options;
  // The next three lists have an entry for each Input. But `wanted` is filled only in backward
  // mode, and `tangents` only in forward mode.
  std::vector<ScalarType> types;
  std::vector<bool> wanted;
  Tensors tangents;
};

// The larger steps of the next two visitors are not inlined, so that all rules share them.

// Appends each field that it visits to `saved`, and each Input's tensor to `inputs`.
struct FieldWriter {
  Saved saved;
  Tensors inputs;

  C10_NOINLINE void operator()(const Input& input) {
    const Tensor& tensor = inputs.emplace_back(input.argument);
    saved.shapes.push_back(tensor.defined() ? tensor.sym_sizes().vec() : Shape());
    saved.types.push_back(tensor.defined() ? tensor.scalar_type() : input.type);
  }
  C10_NOINLINE void operator()(const Tensor& tensor) { saved.tensors.push_back(tensor); }
  C10_NOINLINE void operator()(const OptionalTensor& tensor) { (*this)(tensor.value_or(Tensor())); }
  C10_NOINLINE void operator()(const c10::SymInt& size) { saved.shapes.push_back({size}); }
  void operator()(std::integral auto option) { saved.options.push_back(option); }
  void operator()(const std::vector<int64_t>& options) {
    saved.options.push_back(std::ssize(options));
    saved.options.insert(saved.options.end(), options.begin(), options.end());
  }
};

// Sets each field that it visits, in the order in which FieldWriter wrote them.
class FieldReader {
 public:
  explicit FieldReader(const Saved& saved) : saved_(saved) {}

  C10_NOINLINE void operator()(Input& input) {
    input.shape = saved_.shapes[shapes_++];
    input.type = saved_.types[inputs_];
    input.is_wanted = !saved_.wanted.empty() && saved_.wanted[inputs_];
    if (!saved_.tangents.empty()) input.tangent = saved_.tangents[inputs_];
    ++inputs_;
  }
  C10_NOINLINE void operator()(Tensor& tensor) { tensor = saved_.tensors[tensors_++]; }
  C10_NOINLINE void operator()(OptionalTensor& optional) {
    const Tensor& tensor = saved_.tensors[tensors_++];
    if (tensor.defined()) optional = tensor;
  }
  void operator()(c10::SymInt& size) { size = saved_.shapes[shapes_++][0]; }
  template <std::integral Option>
  void operator()(Option& option) {
    option = static_cast<Option>(saved_.options[options_++]);
  }
  void operator()(std::vector<int64_t>& options) {
    options.resize(saved_.options[options_++]);
    for (int64_t& option : options) (*this)(option);
  }

 private:
  const Saved& saved_;
  // How many entries of each list have been read.
  size_t inputs_ = 0;
  size_t tensors_ = 0;
  size_t shapes_ = 0;
  size_t options_ = 0;
};

template <class Rule>
Rule restored(const Saved& saved) {
  Rule rule{};
  for_each_field(rule, FieldReader(saved));
  return rule;
}

}  // namespace reduce::autograd
