// The schemas, which are public and stay, and the kernels behind them.
#include <torch/library.h>

#include "ops/operators.h"

namespace reduce::ops {
namespace {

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

}  // namespace

TORCH_LIBRARY(reduce, library) {
  // Any strides give the same bits, so the compiler is free to choose them.
  const std::vector<at::Tag> tags{at::Tag::flexible_layout, at::Tag::pt2_compliant_tag};
  library.def("sum(Tensor x, *, ScalarType? dtype=None) -> Tensor", tags);
  library.def(
      "mean(Tensor points, Tensor? lengths=None, Tensor? mask=None, Tensor? weights=None, *, "
      "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None, ScalarType? dtype=None) "
      "-> Tensor",
      tags);
  library.def(
      "bounds(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
      "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None) "
      "-> (Tensor min, Tensor max)",
      tags);
  library.def(
      "covariance(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
      "bool skip_nonfinite=False, int correction=1, ScalarType? dtype=None) "
      "-> (Tensor mean, Tensor cov)",
      tags);
  library.def(
      "segment(Tensor x, Tensor ptr, str reduce=\"mean\", Tensor? order=None, *, Scalar fill=0, "
      "ScalarType? dtype=None) -> Tensor",
      tags);
  library.def(
      "scatter(Tensor x, Tensor index, SymInt num_groups, str reduce=\"mean\", *, Scalar fill=0, "
      "ScalarType? dtype=None) -> Tensor",
      tags);
  library.def(
      "partial(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
      "bool skip_nonfinite=False) -> Tensor",
      tags);
  library.def("finish(Tensor state, str reduce, ScalarType dtype) -> Tensor", tags);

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
