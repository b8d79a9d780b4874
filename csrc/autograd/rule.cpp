#include "autograd/rule.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/library.h>

#include <algorithm>

#include "autograd/torch_compat.h"

namespace reduce::autograd {
namespace {

namespace engine = torch::autograd;

class RuleNode final : public engine::Node {
 public:
  RuleNode(std::shared_ptr<const Rule> rule, const Tensors& saved) : rule_(std::move(rule)) {
    for (const Tensor& tensor : saved) saved_.emplace_back(tensor, /*is_output=*/false);
  }

  std::string name() const override { return rule_->name(); }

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
  std::shared_ptr<const Rule> rule_;
  std::vector<engine::SavedVariable> saved_;
};

void set_tangents(const Rule& rule, const Tensors& inputs, const Tensors& saved,
                  const Tensors& outputs) {
  Tensors primals;
  for (const Tensor& tensor : saved) {
    primals.push_back(has_tangent(tensor) ? tensor._fw_primal(0) : tensor);
  }
  Tensors tangents;
  for (const Tensor& input : inputs)
    tangents.push_back(has_tangent(input) ? input._fw_grad(0) : Tensor());
  const Tensors results = rule.jvp(primals, tangents);
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i]._set_fw_grad(results[i].to(outputs[i].scalar_type()), 0, /*is_inplace_op=*/false);
  }
}

// Bits are compared, since a thread that flushes subnormals takes them all for zero. It is an
// operator because vmap has no rule for a view of the bits.
Tensor ties_by_bits(const Tensor& values, const Tensor& end) {
  const int64_t size = values.element_size();
  const ScalarType integer = size == 2 ? at::kShort : size == 4 ? at::kInt : at::kLong;
  const Tensor bits = values.view(integer);
  const Tensor end_bits = end.view(integer);
  const Tensor both_zero = bits.bitwise_or(end_bits).bitwise_left_shift_(1).eq(0);
  return bits.eq(end_bits).logical_or_(both_zero).logical_or_(values.isnan()).contiguous();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  library.def("_ties(Tensor values, Tensor end) -> Tensor");
  library.impl("_ties", c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(ties_by_bits));
  library.impl("_ties", c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

Tensor ties_with(const Tensor& values, const Tensor& end) {
  static const auto op = find_operator<decltype(ties_by_bits)>("reduce::_ties");
  return op.call(values, end);
}

void attach(const std::shared_ptr<const Rule>& rule, const Tensors& inputs, const Tensors& saved,
            const Tensors& outputs) {
  if (std::any_of(inputs.begin(), inputs.end(), needs_backward)) {
    const auto node = make_node<RuleNode>(rule, saved);
    node->set_next_edges(engine::collect_next_edges(inputs));
    engine::set_history(outputs, node);
  }
  if (std::any_of(inputs.begin(), inputs.end(), has_tangent))
    set_tangents(*rule, inputs, saved, outputs);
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
