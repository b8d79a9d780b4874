// Defines the operators' schemas, and the shims through which AOTInductor calls them.
#include "ops/library.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/operators.h"

namespace reduce::ops {
namespace {

// The results' bits do not depend on the inputs' strides, so a compiler may choose any layout.
std::vector<at::Tag> usual_tags() { return {at::Tag::flexible_layout, at::Tag::pt2_compliant_tag}; }

// Forwards a call of a shim to its operator. Arguments that the operator has gained since the shim
// was defined get their defaults.
class Shim : public c10::OperatorKernel {
 public:
  explicit Shim(const std::string& operator_name) : name_("reduce::" + operator_name) {}

  void operator()(const c10::OperatorHandle& shim, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name_.c_str(), "");
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    for (size_t i = shim.schema().arguments().size(); i < arguments.size(); ++i)
      stack->push_back(arguments[i].default_value().value());
    op.callBoxed(stack);
  }

 private:
  std::string name_;
};

// The shims of `mean` are `_aoti_mean`, `_aoti_mean_2` and so on. A private operator's name loses
// its underscore.
std::string shim_name(const std::string& operator_name, size_t number) {
  return "_aoti_" + operator_name.substr(operator_name.starts_with('_') ? 1 : 0) +
         (number == 1 ? "" : "_" + std::to_string(number));
}

// A shim's schema has the first `count` arguments of `schema`. They are all positional and have no
// defaults, and a ScalarType becomes an int.
c10::FunctionSchema shim_schema(const c10::FunctionSchema& schema, std::string name, size_t count) {
  std::vector<c10::Argument> arguments;
  for (const c10::Argument& argument : at::ArrayRef(schema.arguments()).slice(0, count)) {
    // type() is int for both ScalarType and SymInt, and real_type() tells them apart.
    const bool is_dtype = argument.real_type()->str().starts_with("ScalarType");
    arguments.emplace_back(argument.name(), argument.type(),
                           is_dtype ? argument.type() : argument.real_type());
  }
  return {std::move(name), "", std::move(arguments), schema.returns()};
}

// For each operator's name, the name of the shim that newly built packages call.
c10::Dict<std::string, std::string>& newest_shims() {
  static c10::Dict<std::string, std::string> shims;
  return shims;
}

}  // namespace

void define_operator(torch::Library& library, KernelMaker make, const char* schema,
                     const Traits& traits) {
  std::vector<at::Tag> tags = traits.is_eager_only ? std::vector<at::Tag>() : usual_tags();
  if (traits.has_dynamic_shapes)
    tags.insert(tags.end(), {at::Tag::dynamic_output_shape, at::Tag::cudagraph_unsafe});
  library.def(schema, std::as_const(tags));  // Without the const, def() takes tags for a kernel.

  const c10::FunctionSchema parsed = torch::schema(schema);
  const std::string& name = parsed.name();
  // A build without CUDA also registers for CUDA, so that the kernel can say what is missing.
  for (const auto device : {at::kCPU, at::kCUDA}) library.impl(name.c_str(), device, make());
  if (!traits.has_dynamic_shapes && !traits.is_eager_only)
    library.impl(name.c_str(), at::kMeta, make());
  if (!traits.has_derivative)
    library.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
  for (size_t i = 0; i < traits.shims.size(); ++i) {
    const std::string shim = shim_name(name, i + 1);
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Shim>(name));
    library.def(shim_schema(parsed, shim, traits.shims[i]),
                torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel)),
                usual_tags());
    newest_shims().insert_or_assign(name, shim);
  }
}

TORCH_LIBRARY(reduce, library) {
  library.def("_instruction_set() -> str", &instruction_set);
  library.def("_newest_shims() -> Dict(str, str)", [] { return newest_shims().copy(); });
}

}  // namespace reduce::ops
