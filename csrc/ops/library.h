// Registers operators with torch. Each source file defines its operators below their kernels.
#pragma once

#include <torch/library.h>

#include <vector>

namespace reduce::ops {

struct Traits {
  // False if the inputs or the results are all integers or bools, so that there is nothing to
  // differentiate.
  bool has_derivative = true;

  // Whether the results' shapes depend on the data. Such a kernel waits for the device, and takes
  // no meta tensors.
  bool has_dynamic_shapes = false;

  // Whether only eager calls use the operator. It then makes no promises to compilers, and takes no
  // meta tensors.
  bool is_eager_only = false;

  // AOTInductor misreads ScalarType arguments and numeric defaults, so its packages call a shim: a
  // forwarding operator that has neither. This field lists how many of the operator's arguments
  // each shim takes, from the oldest shim to the newest. A package passes exactly its shim's
  // arguments, so an entry never changes: an operator that gains an argument also gains an entry.
  std::vector<size_t> shims;
};

// A registration consumes its torch::CppFunction, so each device needs a new one.
using KernelMaker = torch::CppFunction (*)();

[[gnu::cold]] void define_operator(torch::Library& library, KernelMaker make, const char* schema,
                                   const Traits& traits);

// Adds the dispatch keys to a kernel's parameters, which gives it the signature of its autograd
// kernel. The two kernels then share torch's boxing wrappers, which are slow to compile. torch
// instantiates those once for each type of function pointer, but with TORCH_FN once for each
// kernel.
template <auto& kKernel, class Result, class... Arguments>
constexpr auto with_keys(Result (& /*kernel*/)(Arguments...)) {
  return +[](c10::DispatchKeySet /*keys*/, Arguments... arguments) {
    return kKernel(std::forward<Arguments>(arguments)...);
  };
}

// Defines the schema and its shims, and registers the kernel for each device.
template <auto& kKernel>
void define(torch::Library& library, const char* schema, const Traits& traits = {}) {
  define_operator(
      library,
      []() __attribute__((cold)) { return torch::CppFunction(with_keys<kKernel>(kKernel)); },
      schema, traits);
}

}  // namespace reduce::ops
