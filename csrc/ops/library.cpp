// The schemas, which are public and stay, and the kernels behind them.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/operators.h"

namespace reduce::ops {
namespace {

constexpr std::string_view kTwinPrefix = "_aoti_";

void register_kernels(torch::Library& library) {
  library.impl("sum", TORCH_FN(sum));
  library.impl("mean", TORCH_FN(mean));
  library.impl("bounds", TORCH_FN(bounds));
  library.impl("covariance", TORCH_FN(covariance));
  library.impl("segment", TORCH_FN(segment));
  library.impl("scatter", TORCH_FN(scatter));
  library.impl("partial", TORCH_FN(partial));
  library.impl("finish", TORCH_FN(finish));
}

void register_device_kernels(torch::Library& library) {
  register_kernels(library);
  library.impl("voxelize", TORCH_FN(voxelize));
}

void call_public_twin(const c10::OperatorHandle& twin, torch::jit::Stack* stack) {
  std::string name = twin.operator_name().name;
  name.erase(name.find(kTwinPrefix), kTwinPrefix.size());
  c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").callBoxed(stack);
}

// AOTInductor misreads an operator's ScalarType arguments and its keyword defaults. Its packages
// call a twin that has neither, so the twins' names are released too.
void define_with_twin(torch::Library& library, const char* schema,
                      const std::vector<at::Tag>& tags) {
  library.def(schema, tags);
  std::string twin = std::string(kTwinPrefix) + schema;
  for (size_t at = 0; (at = twin.find('=')) != std::string::npos;) {
    twin.erase(at, twin.find_first_of(",)", at) - at);
  }
  if (const size_t at = twin.find("*, "); at != std::string::npos) twin.erase(at, 3);
  constexpr std::string_view kTypeName = "ScalarType";
  if (const size_t at = twin.find(kTypeName); at != std::string::npos)
    twin.replace(at, kTypeName.size(), "int");
  library.def(twin.c_str(), tags);
  library.impl(twin.substr(0, twin.find('(')).c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                               torch::CppFunction::makeFromBoxedFunction<call_public_twin>()));
}

}  // namespace

TORCH_LIBRARY(reduce, library) {
  // Any strides give the same bits, so the compiler is free to choose them.
  const std::vector<at::Tag> tags{at::Tag::flexible_layout, at::Tag::pt2_compliant_tag};
  define_with_twin(library, "sum(Tensor x, *, ScalarType? dtype=None) -> Tensor", tags);
  define_with_twin(
      library,
      "mean(Tensor points, Tensor? lengths=None, Tensor? mask=None, Tensor? weights=None, *, "
      "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None, ScalarType? dtype=None) "
      "-> Tensor",
      tags);
  define_with_twin(library,
                   "bounds(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
                   "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None) "
                   "-> (Tensor min, Tensor max)",
                   tags);
  define_with_twin(library,
                   "covariance(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
                   "bool skip_nonfinite=False, int correction=1, ScalarType? dtype=None) "
                   "-> (Tensor mean, Tensor cov)",
                   tags);
  define_with_twin(
      library,
      "segment(Tensor x, Tensor ptr, str reduce=\"mean\", Tensor? order=None, *, Scalar fill=0, "
      "ScalarType? dtype=None) -> Tensor",
      tags);
  define_with_twin(
      library,
      "scatter(Tensor x, Tensor index, SymInt num_groups, str reduce=\"mean\", *, Scalar fill=0, "
      "ScalarType? dtype=None) -> Tensor",
      tags);
  library.def(
      "partial(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
      "bool skip_nonfinite=False) -> Tensor",
      tags);
  define_with_twin(library, "finish(Tensor state, str reduce, ScalarType dtype) -> Tensor", tags);

  const std::vector<at::Tag> waiting_tags{at::Tag::flexible_layout, at::Tag::pt2_compliant_tag,
                                          at::Tag::dynamic_output_shape, at::Tag::cudagraph_unsafe};
  library.def(
      "voxelize(Tensor points, float[] size, Tensor? batch=None, Tensor? origin=None) "
      "-> (Tensor cells, Tensor inverse, Tensor order, Tensor ptr)",
      waiting_tags);

  library.def("_check_voxelize(Tensor points, float[] size, Tensor? batch, Tensor? origin) -> ()");
  library.def("_instruction_set() -> str", TORCH_FN(instruction_set));
}

TORCH_LIBRARY_IMPL(reduce, CPU, library) { register_device_kernels(library); }

// Also in a build without CUDA, where the kernels then say what is missing.
TORCH_LIBRARY_IMPL(reduce, CUDA, library) { register_device_kernels(library); }

TORCH_LIBRARY_IMPL(reduce, Meta, library) {
  register_kernels(library);
  library.impl("_check_voxelize", TORCH_FN(check_voxelize));
}

// These have integers on one side, so there is nothing to differentiate.
TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  for (const char* name : {"partial", "finish", "voxelize"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace reduce::ops
