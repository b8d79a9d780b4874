// The one autograd node that runs every rule, in eager and compiled autograd, and the setting of
// tangents in forward mode.
#include "autograd/rule.h"

// Without this macro, the headers below declare every operator of torch, which takes seconds.
#define AT_PER_OPERATOR_HEADERS
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>
#include <torch/version.h>

#include <algorithm>

namespace reduce::autograd {
namespace {

namespace engine = torch::autograd;
namespace compiler = torch::dynamo::autograd;

template <class NodeType, class... Arguments>
auto make_node(const Arguments&... arguments) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
  return std::shared_ptr<NodeType>(new NodeType(arguments...), engine::deleteNode);
#else
  return c10::make_intrusive<NodeType>(arguments...);
#endif
}

bool is_among(const Tensor& tensor, const Tensors& outputs) {
  return std::any_of(outputs.begin(), outputs.end(),
                     [&](const Tensor& output) { return output.is_same(tensor); });
}

Tensors run_backward(const ErasedRule& rule, const Saved& saved, const Tensors& gradients) {
  const bool has_any =
      std::any_of(gradients.begin(), gradients.end(), std::mem_fn(&Tensor::defined));
  Tensors results = has_any ? rule.backward(saved, gradients) : Tensors();
  results.resize(saved.types.size());
  return results;
}

class RuleNode final : public engine::Node {
 public:
  RuleNode(const ErasedRule& rule, Saved call) : rule_(rule), call_(std::move(call)) {}

  // Call this only after the outputs have this node as their grad_fn and have their tangents, since
  // a SavedVariable records both.
  void save(const Tensors& tensors, const Tensors& outputs) {
    for (const Tensor& tensor : tensors) {
      are_outputs_.push_back(is_among(tensor, outputs));
      variables_.emplace_back(tensor, are_outputs_.back());
    }
  }

  std::string name() const override { return rule_.name; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (engine::SavedVariable& variable : variables_) variable.reset_data();
  }

  Tensors apply(Tensors&& gradients) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return run_backward(rule_, unpacked(), gradients);
  }

  [[gnu::cold]] void compiled_args(compiler::CompiledNodeArgs& arguments) const override {
    arguments.collect(name());
    for (size_t i = 0; i < variables_.size(); ++i)
      arguments.collect(variables_[i], are_outputs_[i]);
    arguments.collect(call_.options);
    arguments.collect(call_.shapes);
    arguments.collect(call_.types);
  }

  // Records a call of the rule in compiled autograd's graph. The tensors and shapes vary between
  // runs, so they are the call's arguments. Everything else is part of the cache key, and so can be
  // bound into the function as constants.
  [[gnu::cold]] Tensors apply_with_saved(const Tensors& gradients,
                                         compiler::SwapSavedVariables& swap) override {
    swap.before(variables_);
    swap.before(call_.shapes);
    Saved fixed = unpacked();
    compiler::PackedArgs varying;
    for (const Tensor& tensor : fixed.tensors) varying.pack(tensor);
    for (const auto& shape : fixed.shapes) varying.pack(shape);
    std::vector<at::TypePtr> types(fixed.tensors.size(), at::TensorType::get());
    types.resize(varying.vec().size(), at::ListType::ofSymInts());
    fixed.tensors = Tensors(fixed.tensors.size());
    fixed.shapes.assign(fixed.shapes.size(), {});
    const auto run = [&rule = rule_, fixed](const Tensors& given,
                                            const std::vector<c10::IValue>& values) {
      Saved saved = fixed;
      compiler::PackedArgs packed(values);
      for (Tensor& tensor : saved.tensors) tensor = packed.unpack<Tensor>();
      for (auto& shape : saved.shapes) shape = packed.unpack<Shape>();
      return run_backward(rule, saved, given);
    };
    const auto& python = compiler::getPyCompilerInterface();
    const std::string function =
        python->bind_function(swap.get_py_compiler(), name(), run, types,
                              /*is_custom_function=*/true, /*is_traceable=*/true);
    using Metadata = std::vector<std::optional<engine::InputMetadata>>;
    Tensors results = python->call_function(
        swap.get_py_compiler(), "apply_functional", function, gradients, varying.vec(),
        compiler::IValuePacker<Metadata>::pack(compiler::get_input_metadata(next_edges())));
    swap.after(variables_);
    swap.after(call_.shapes);
    return results;
  }

 private:
  Saved unpacked() {
    Saved saved = call_;
    for (const engine::SavedVariable& variable : variables_)
      saved.tensors.push_back(variable.unpack(getptr()));
    for (size_t i = 0; i < num_outputs(); ++i)
      saved.wanted.push_back(task_should_compute_output(i));
    return saved;
  }

  const ErasedRule& rule_;
  Saved call_;  // without its tensors, which are in variables_
  std::vector<engine::SavedVariable> variables_;
  std::vector<bool> are_outputs_;
};

// Runs the rule's JVP and gives `outputs` their tangents. `saved.tensors` is empty on entry, and is
// filled with the primals of `tensors`.
void set_tangents(const ErasedRule& rule, Saved saved, const Tensors& tensors,
                  const Tensors& inputs, const Tensors& outputs) {
  for (const Tensor& tensor : tensors)
    saved.tensors.push_back(has_tangent(tensor) ? tensor._fw_primal(0) : tensor);
  for (const Tensor& input : inputs)
    saved.tangents.push_back(has_tangent(input) ? input._fw_grad(0) : Tensor());
  const Tensors results = rule.jvp(saved, outputs);
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i]._set_fw_grad(results[i], 0, /*is_inplace_op=*/false);
}

}  // namespace

void attach_erased(const ErasedRule& rule, Saved saved, const Tensors& inputs,
                   const Tensors& outputs) {
  const Tensors tensors = std::exchange(saved.tensors, {});
  const bool has_backward = std::any_of(inputs.begin(), inputs.end(), needs_backward);
  const auto node = has_backward ? make_node<RuleNode>(rule, saved) : nullptr;
  if (has_backward) {
    node->set_next_edges(engine::collect_next_edges(inputs));
    engine::set_history(outputs, node);
  }
  if (std::any_of(inputs.begin(), inputs.end(), has_tangent))
    set_tangents(rule, std::move(saved), tensors, inputs, outputs);
  if (has_backward) node->save(tensors, outputs);
}

}  // namespace reduce::autograd
