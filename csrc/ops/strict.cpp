// Each `_strict_*` operator is its namesake, with the same arguments and two conventions of other
// libraries that would otherwise cost a pass each: negative entries of `index` are refused, and an
// empty group's winner is the row past the last. A graph would record only the namesake, so these
// are for eager calls alone.
#include "ops/strict.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

namespace reduce::ops {
namespace {

bool& strictness() {
  thread_local bool is_strict = false;
  return is_strict;
}

struct Strictly : c10::OperatorKernel {
  explicit Strictly(const c10::OperatorHandle& op) : op(op) {}
  c10::OperatorHandle op;

  void operator()(const c10::OperatorHandle& /*strict*/, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) const {
    strictness() = true;
    const auto unless_taken = c10::make_scope_exit([] { strictness() = false; });
    op.callBoxed(stack);
  }
};

}  // namespace

bool take_strictness() { return std::exchange(strictness(), false); }

void define_strict_operators(torch::Library& library) {
  for (const std::string name : {"scatter", "gather", "group_min", "group_max", "group_softmax"}) {
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("reduce::" + name).c_str(), "");
    library.def(op.schema().cloneWithName("_strict_" + name, ""),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Strictly>(op)));
  }
}

}  // namespace reduce::ops
