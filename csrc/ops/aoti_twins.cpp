// AOTInductor misreads an operator's ScalarType arguments and its keyword defaults, so its packages
// call twins that have neither. A package passes exactly its twin's arguments, so these schemas are
// released and never change. When an operator gains an argument, it also gains a further twin.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace reduce::ops {
namespace {

// Operators gain arguments only at the end, with defaults that keep the earlier behaviour.
struct Twin : c10::OperatorKernel {
  explicit Twin(const char* name) : name(name) {}
  const char* name;

  void operator()(const c10::OperatorHandle& twin, c10::DispatchKeySet /*keys*/,
                  torch::jit::Stack* stack) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    for (size_t i = twin.schema().arguments().size(); i < arguments.size(); ++i)
      stack->push_back(arguments[i].default_value().value());
    op.callBoxed(stack);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  const auto twin_of = [&](const char* name, const char* schema) {
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Twin>(name));
    library.def(schema,
                torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel)),
                {at::Tag::flexible_layout, at::Tag::pt2_compliant_tag});
  };
  twin_of("reduce::sum", "_aoti_sum(Tensor x, int? dtype) -> Tensor");
  twin_of("reduce::mean",
          "_aoti_mean(Tensor points, Tensor? lengths, Tensor? mask, Tensor? weights, "
          "bool skip_nonfinite, bool keepdim, Scalar? fill, int? dtype) -> Tensor");
  twin_of("reduce::bounds",
          "_aoti_bounds(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite, "
          "bool keepdim, Scalar? fill) -> (Tensor min, Tensor max)");
  twin_of("reduce::covariance",
          "_aoti_covariance(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite, "
          "int correction, int? dtype) -> (Tensor mean, Tensor cov)");
  twin_of("reduce::segment",
          "_aoti_segment(Tensor x, Tensor ptr, str reduce, Tensor? order, Scalar fill, int? dtype) "
          "-> Tensor");
  twin_of("reduce::scatter",
          "_aoti_scatter(Tensor x, Tensor index, SymInt num_groups, str reduce, Scalar fill, "
          "int? dtype) -> Tensor");
  twin_of("reduce::finish", "_aoti_finish(Tensor state, str reduce, int dtype) -> Tensor");
  twin_of("reduce::segment",
          "_aoti_segment_2(Tensor x, Tensor ptr, str reduce, Tensor? order, Scalar fill, "
          "int? dtype, Tensor? weights) -> Tensor");
  twin_of("reduce::scatter",
          "_aoti_scatter_2(Tensor x, Tensor index, SymInt num_groups, str reduce, Scalar fill, "
          "int? dtype, Tensor? order, Tensor? weights) -> Tensor");
  twin_of("reduce::gather", "_aoti_gather(Tensor x, Tensor index, Scalar fill) -> Tensor");
  twin_of("reduce::group_min",
          "_aoti_group_min(Tensor x, Tensor? index, SymInt? num_groups, Tensor? ptr, "
          "Tensor? order, Scalar fill) -> (Tensor values, Tensor indices)");
  twin_of("reduce::group_max",
          "_aoti_group_max(Tensor x, Tensor? index, SymInt? num_groups, Tensor? ptr, "
          "Tensor? order, Scalar fill) -> (Tensor values, Tensor indices)");
  twin_of("reduce::sum", "_aoti_sum_2(Tensor x, int? dtype, int[]? dim, bool keepdim) -> Tensor");
  twin_of("reduce::mean",
          "_aoti_mean_2(Tensor points, Tensor? lengths, Tensor? mask, Tensor? weights, "
          "bool skip_nonfinite, bool keepdim, Scalar? fill, int? dtype, int[]? dim) -> Tensor");
  twin_of(
      "reduce::covariance",
      "_aoti_covariance_2(Tensor points, Tensor? lengths, Tensor? mask, bool skip_nonfinite, "
      "int correction, int? dtype, Tensor? weights, Scalar? fill) -> (Tensor mean, Tensor cov)");
  twin_of("reduce::group_covariance",
          "_aoti_group_covariance(Tensor x, Tensor? index, SymInt? num_groups, Tensor? ptr, "
          "Tensor? order, Tensor? weights, int correction, Scalar? fill, int? dtype) "
          "-> (Tensor mean, Tensor cov)");

  // For models that take a gradient.
  twin_of("reduce::_collect",
          "_aoti_collect(Tensor x, int form, Tensor? list, Tensor? order, SymInt num_groups, "
          "Tensor? weights, Tensor? ties, bool mean, int dtype) -> Tensor");
  twin_of("reduce::_spread",
          "_aoti_spread(Tensor shares, int form, Tensor? list, Tensor? order, SymInt num_rows, "
          "Tensor? weights, Tensor? ties, Tensor? counts, bool mean, int dtype) -> Tensor");
  twin_of("reduce::_spread_both",
          "_aoti_spread_both(Tensor lowest, Tensor highest, Tensor? mask, Tensor lowest_ties, "
          "Tensor highest_ties, int dtype) -> Tensor");
  twin_of("reduce::_dots",
          "_aoti_dots(Tensor shares, Tensor x, int form, Tensor? list, Tensor? order, Tensor? "
          "centre, SymInt[] shape, int dtype) -> Tensor");
  twin_of("reduce::_quotient",
          "_aoti_quotient(Tensor x, Tensor? divisors, SymInt count, int dtype) -> Tensor");
  twin_of("reduce::_extremes",
          "_aoti_extremes(Tensor x, int form, Tensor? list, Tensor? order, SymInt num_groups, str "
          "reduce, Scalar fill, int? dtype, bool first) -> (Tensor values, Tensor ties, Tensor "
          "counts)");
  twin_of(
      "reduce::_precise_mean",
      "_aoti_precise_mean(Tensor points, Tensor? lengths, Tensor? mask, Tensor weights, bool "
      "skip_nonfinite, bool keepdim, Scalar? fill, int? dtype) -> (Tensor mean, Tensor precise)");
  twin_of("reduce::_precise_group_mean",
          "_aoti_precise_group_mean(Tensor x, int form, Tensor? list, Tensor? order, SymInt "
          "num_groups, Tensor weights, Scalar fill, int? dtype) -> (Tensor mean, Tensor precise)");
  twin_of("reduce::_transform",
          "_aoti_transform(Tensor x, int form, Tensor? list, Tensor? order, Tensor? weights, "
          "Tensor centre, Tensor matrix, Tensor? shift, int dtype) -> Tensor");
  twin_of("reduce::_quadratic",
          "_aoti_quadratic(Tensor x, int form, Tensor? list, Tensor? order, Tensor centre, "
          "Tensor matrix, Tensor? shift, Tensor? constant, int dtype) -> Tensor");
}

}  // namespace reduce::ops
