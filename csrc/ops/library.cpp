// The schemas, which are public and stay, and the kernels behind them.
#include <torch/library.h>

#include "ops/private_operators.h"
#include "ops/strict.h"

namespace reduce::ops {

TORCH_LIBRARY(reduce, library) {
  // An operator `waits` for the device if its shapes depend on the data, and has no meta kernel.
  const auto define = [&](auto kernel, const char* schema, bool waits = false) {
    // Any strides give the same bits, so the compiler is free to choose them.
    std::vector<at::Tag> tags{at::Tag::flexible_layout, at::Tag::pt2_compliant_tag};
    if (waits) tags.insert(tags.end(), {at::Tag::dynamic_output_shape, at::Tag::cudagraph_unsafe});
    library.def(schema, std::as_const(tags));  // Without the const, it takes them for a kernel.
    const std::string name = torch::schema(schema).name();
    // CUDA also in a build without it, where the kernels then say what is missing.
    for (const auto device : {at::kCPU, at::kCUDA}) library.impl(name.c_str(), device, kernel);
    if (!waits) library.impl(name.c_str(), at::kMeta, kernel);
  };
  define(
      TORCH_FN(sum),
      "sum(Tensor x, *, ScalarType? dtype=None, int[1]? dim=None, bool keepdim=False) -> Tensor");
  define(TORCH_FN(mean),
         "mean(Tensor points, Tensor? lengths=None, Tensor? mask=None, Tensor? weights=None, *, "
         "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None, "
         "ScalarType? dtype=None, int[1]? dim=None) -> Tensor");
  define(TORCH_FN(bounds),
         "bounds(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
         "bool skip_nonfinite=False, bool keepdim=False, Scalar? fill=None) "
         "-> (Tensor min, Tensor max)");
  define(TORCH_FN(covariance),
         "covariance(Tensor points, Tensor? lengths=None, Tensor? mask=None, "
         "bool skip_nonfinite=False, int correction=1, ScalarType? dtype=None, "
         "Tensor? weights=None, Scalar? fill=None) -> (Tensor mean, Tensor cov)");
  define(TORCH_FN(center),
         "center(Tensor points, Tensor? lengths=None, Tensor? mask=None, "
         "bool skip_nonfinite=False) -> Tensor");
  define(TORCH_FN(normalize),
         "normalize(Tensor points, Tensor? lengths=None, Tensor? mask=None, "
         "bool skip_nonfinite=False) -> (Tensor points, Tensor centroid, Tensor radius)");
  define(TORCH_FN(segment),
         "segment(Tensor x, Tensor ptr, str reduce=\"mean\", Tensor? order=None, Scalar fill=0, "
         "ScalarType? dtype=None, Tensor? weights=None) -> Tensor");
  define(TORCH_FN(scatter),
         "scatter(Tensor x, Tensor index, SymInt num_groups, str reduce=\"mean\", Scalar fill=0, "
         "ScalarType? dtype=None, Tensor? order=None, Tensor? weights=None) -> Tensor");
  define(TORCH_FN(gather), "gather(Tensor x, Tensor index, Scalar fill=0) -> Tensor");
  define(TORCH_FN(group), "group(Tensor index, SymInt num_groups) -> (Tensor order, Tensor ptr)");
  define(TORCH_FN(group_min),
         "group_min(Tensor x, Tensor? index=None, SymInt? num_groups=None, Tensor? ptr=None, "
         "Tensor? order=None, Scalar fill=0) -> (Tensor values, Tensor indices)");
  define(TORCH_FN(group_max),
         "group_max(Tensor x, Tensor? index=None, SymInt? num_groups=None, Tensor? ptr=None, "
         "Tensor? order=None, Scalar fill=0) -> (Tensor values, Tensor indices)");
  define(TORCH_FN(group_softmax),
         "group_softmax(Tensor x, Tensor? index=None, SymInt? num_groups=None, Tensor? ptr=None) "
         "-> Tensor");
  define(TORCH_FN(group_covariance),
         "group_covariance(Tensor x, Tensor? index=None, SymInt? num_groups=None, "
         "Tensor? ptr=None, Tensor? order=None, Tensor? weights=None, int correction=1, "
         "Scalar? fill=None, ScalarType? dtype=None) -> (Tensor mean, Tensor cov)");
  define(TORCH_FN(partial),
         "partial(Tensor points, Tensor? lengths=None, Tensor? mask=None, *, "
         "bool skip_nonfinite=False) -> Tensor");
  define(TORCH_FN(finish), "finish(Tensor state, str reduce, ScalarType dtype) -> Tensor");
  define(TORCH_FN(voxelize),
         "voxelize(Tensor points, float[] size, Tensor? batch=None, Tensor? origin=None) "
         "-> (Tensor cells, Tensor inverse, Tensor order, Tensor ptr)",
         /*waits=*/true);
  define(TORCH_FN(counted_voxelize),
         "_counted_voxelize(Tensor points, float[] size, Tensor? batch, Tensor? origin) "
         "-> (Tensor cells, Tensor inverse, Tensor order, Tensor ptr, Tensor counts)",
         /*waits=*/true);
  library.def("_check_voxelize(Tensor points, float[] size, Tensor? batch, Tensor? origin) -> ()");
  library.impl("_check_voxelize", at::kMeta, TORCH_FN(check_voxelize));
  library.def("_instruction_set() -> str", TORCH_FN(instruction_set));

  // Those of private_operators.h. A model saved with its backward pass holds them, so they stay
  // too.
  define(TORCH_FN(ties), "_ties(Tensor values, Tensor end) -> Tensor");
  define(TORCH_FN(collect),
         "_collect(Tensor x, int form, Tensor? list, Tensor? order, SymInt num_groups, Tensor? "
         "weights, Tensor? ties, bool mean, ScalarType dtype) -> Tensor");
  define(TORCH_FN(spread),
         "_spread(Tensor shares, int form, Tensor? list, Tensor? order, SymInt num_rows, Tensor? "
         "weights, Tensor? ties, Tensor? counts, bool mean, ScalarType dtype) -> Tensor");
  define(TORCH_FN(spread_both),
         "_spread_both(Tensor lowest, Tensor highest, Tensor? mask, Tensor lowest_ties, Tensor "
         "highest_ties, ScalarType dtype) -> Tensor");
  define(TORCH_FN(dots),
         "_dots(Tensor shares, Tensor x, int form, Tensor? list, Tensor? order, Tensor? centre, "
         "SymInt[] shape, ScalarType dtype) -> Tensor");
  define(TORCH_FN(quotient),
         "_quotient(Tensor x, Tensor? divisors, SymInt count, ScalarType dtype) -> Tensor");
  define(
      TORCH_FN(extremes),
      "_extremes(Tensor x, int form, Tensor? list, Tensor? order, SymInt num_groups, str reduce, "
      "Scalar fill, ScalarType? dtype, bool first) -> (Tensor values, Tensor ties, Tensor counts)");
  define(TORCH_FN(find_ties),
         "_find_ties(Tensor points, Tensor? mask, Tensor end) -> (Tensor ties, Tensor counts)");
  define(TORCH_FN(kept),
         "_kept(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite) -> Tensor");
  define(TORCH_FN(precise_mean),
         "_precise_mean(Tensor points, Tensor? lengths, Tensor? mask, Tensor weights, bool "
         "skip_nonfinite, bool keepdim, Scalar? fill, ScalarType? dtype) -> (Tensor mean, Tensor "
         "precise)");
  define(TORCH_FN(precise_group_mean),
         "_precise_group_mean(Tensor x, int form, Tensor? list, Tensor? order, SymInt num_groups, "
         "Tensor weights, Scalar fill, ScalarType? dtype) -> (Tensor mean, Tensor precise)");
  define(TORCH_FN(transform),
         "_transform(Tensor x, int form, Tensor? list, Tensor? order, Tensor? weights, "
         "Tensor centre, Tensor matrix, Tensor? shift, ScalarType dtype) -> Tensor");
  define(TORCH_FN(quadratic),
         "_quadratic(Tensor x, int form, Tensor? list, Tensor? order, Tensor centre, "
         "Tensor matrix, Tensor? shift, Tensor? constant, ScalarType dtype) -> Tensor");
  define(TORCH_FN(marked_normalize),
         "_marked_normalize(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite) "
         "-> (Tensor points, Tensor centroid, Tensor radius, Tensor farthest)");
  define(TORCH_FN(wide_normalize),
         "_wide_normalize(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite) "
         "-> (Tensor points, Tensor centroid, Tensor radius, Tensor farthest)");
  define(TORCH_FN(rescale),
         "_rescale(Tensor points, Tensor? mask, Tensor centre, Tensor radius, Tensor pulls, "
         "Tensor scaled, Tensor? shift) -> Tensor");
  define(TORCH_FN(squared_distances),
         "_squared_distances(Tensor x, Tensor index, Tensor centre) -> Tensor");
  define(TORCH_FN(break_ties),
         "_break_ties(Tensor x, Tensor index, Tensor distances, Tensor nearest) -> Tensor");
  define(TORCH_FN(softmax_slope),
         "_softmax_slope(Tensor x, Tensor softmax, int form, Tensor? list, SymInt num_groups) -> "
         "Tensor");

  define_strict_operators(library);

  // These have integers or bools on one side, or only serve to choose rows, so there is nothing to
  // differentiate.
  for (const char* name : {"partial", "finish", "voxelize", "_counted_voxelize", "group", "_ties",
                           "_find_ties", "_kept", "_squared_distances", "_break_ties"})
    library.impl(name, c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

}  // namespace reduce::ops
