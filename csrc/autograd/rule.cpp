#include "autograd/rule.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/version.h>

#include <algorithm>

namespace reduce::autograd {
namespace {

namespace engine = torch::autograd;

template <class NodeType, class... Arguments>
auto make_node(const Arguments&... arguments) {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
  return std::shared_ptr<NodeType>(new NodeType(arguments...), engine::deleteNode);
#else
  return c10::make_intrusive<NodeType>(arguments...);
#endif
}

class RuleNode final : public engine::Node {
 public:
  RuleNode(const char* name, std::shared_ptr<const Rule> rule, at::ArrayRef<OptionalTensor> saved)
      : name_(name), rule_(std::move(rule)) {
    for (const OptionalTensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (engine::SavedVariable& variable : saved_) variable.reset_data();
  }

  // The engine sums each result down to its input's shape, and casts it to the input's type.
  Tensors apply(Tensors&& gradients) override {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!std::any_of(gradients.begin(), gradients.end(), std::mem_fn(&Tensor::defined)))
      return Tensors(num_outputs());
    Tensors saved;
    for (const engine::SavedVariable& variable : saved_) saved.push_back(variable.unpack());
    return rule_->backward(saved, gradients);
  }

 private:
  const char* name_;
  std::shared_ptr<const Rule> rule_;
  std::vector<engine::SavedVariable> saved_;
};

}  // namespace

void attach(const char* name, const std::shared_ptr<const Rule>& rule, const Tensors& inputs,
            at::ArrayRef<OptionalTensor> saved, const Tensors& outputs) {
  if (std::any_of(inputs.begin(), inputs.end(), needs_backward)) {
    const auto node = make_node<RuleNode>(name, rule, saved);
    node->set_next_edges(engine::collect_next_edges(inputs));
    engine::set_history(outputs, node);
  }
  if (!std::any_of(inputs.begin(), inputs.end(), has_tangent)) return;
  Tensors primals;
  for (const OptionalTensor& given : saved) {
    const Tensor tensor = given.value_or(Tensor());
    primals.push_back(has_tangent(tensor) ? tensor._fw_primal(0) : tensor);
  }
  Tensors tangents;
  for (const Tensor& input : inputs)
    tangents.push_back(has_tangent(input) ? input._fw_grad(0) : Tensor());
  const Tensors results = rule->jvp(primals, tangents);
  for (size_t i = 0; i < outputs.size(); ++i)
    outputs[i]._set_fw_grad(results[i].to(outputs[i].scalar_type()), 0, /*is_inplace_op=*/false);
}

void attach_sum_backward(const Tensor& input, const Tensor& output) {
  const auto sum = make_node<engine::generated::SumBackward0>();
  sum->set_next_edges(engine::collect_next_edges(input));
  sum->self_sym_sizes = input.sym_sizes().vec();
  engine::set_history(output, sum);
}

void attach_mean_backward(const Tensor& input, int64_t dim, bool keepdim, const Tensor& output) {
  const auto sum = make_node<engine::generated::SumBackward1>();
  sum->set_next_edges(engine::collect_next_edges(input));
  sum->dim = at::OptionalIntArrayRef(at::IntArrayRef(dim));
  sum->keepdim = keepdim;
  sum->self_sym_sizes = input.sym_sizes().vec();
  sum->add_input_metadata(output);

  const auto division = make_node<engine::generated::DivBackward1>();
  division->set_next_edges({engine::Edge(sum, 0)});
  division->other = input.sym_size(dim);
  division->self_scalar_type = output.scalar_type();
  engine::set_history(output, division);
}

}  // namespace reduce::autograd
