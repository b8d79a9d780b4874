// Registers operators with torch. Each source file defines its operators below their kernels.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

namespace reduce::ops {

struct Traits {
  // False if the inputs or the results are all integers or bools, so that there is nothing to
  // differentiate.
  bool has_derivative = true;

  // Whether the results' shapes depend on the data. Such a kernel waits for the device, and takes
  // no meta tensors.
  bool has_dynamic_shapes = false;

  // AOTInductor misreads ScalarType arguments and numeric defaults, so its packages call a shim: a
  // forwarding operator that has neither. This field lists how many of the operator's arguments
  // each shim takes, from the oldest shim to the newest. A package passes exactly its shim's
  // arguments, so an entry never changes: an operator that gains an argument also gains an entry.
  std::vector<size_t> shims;
};

// Defines the schema and its shims, and returns the operator's name.
std::string define_schema(torch::Library& library, const char* schema, const Traits& traits);

template <class Kernel>
void define(torch::Library& library, Kernel kernel, const char* schema, const Traits& traits = {}) {
  const std::string name = define_schema(library, schema, traits);
  // A build without CUDA also registers for CUDA, so that the kernel can say what is missing.
  for (const auto device : {at::kCPU, at::kCUDA}) library.impl(name.c_str(), device, kernel);
  if (!traits.has_dynamic_shapes) library.impl(name.c_str(), at::kMeta, kernel);
}

}  // namespace reduce::ops
