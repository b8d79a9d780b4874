// The minima and maxima of groups, together with their ties or their arg-extremes.
#include "ops/grouped.h"
#include "ops/library.h"

namespace reduce::ops {
namespace {

Ties ties_in(const Tensor& bits, const Tensor& counts) {
  return {bits.mutable_data_ptr<uint8_t>(), counts.mutable_data_ptr(),
          *dtype_of(counts.scalar_type())};
}

// Returns the extremes, the tie bits if `wants_ties`, and the arg-extremes. Only the arg-extremes
// have their tie bits set.
TensorTriple with_arg_extremes(const Tensor& x, const Lists& lists, std::string_view reduce,
                               const at::Scalar& fill, bool wants_ties) {
  const Checks checks(reduce == "min" ? "group_min" : "group_max", "x", x);
  const ScalarType type = checks.result_type(reduce, std::nullopt);
  const uint64_t fill_bits = checks.fill_bits(fill, type);
  Grouped grouped(checks, lists, x.sym_sizes());
  Tensor values = new_result(x, grouped.groups_shape(), type);
  Tensor indices = new_result(x, grouped.groups_shape(), at::kLong);
  Tensor ties = wants_ties ? new_result(x, grouped.ties_shape(), at::kByte) : Tensor();
  if (x.is_meta()) return {values, ties, indices};

  const int shift = is_given(lists.order) ? bit_width(lists.order->size(0) | 1) : 0;
  checks.require(shift + bit_width(x.size(0) | 1) < 63, "x and order are too long together");
  const ArgExtremes arg_extremes{
      static_cast<uint64_t*>(indices.mutable_data_ptr()),
      wants_ties ? ties.zero_().mutable_data_ptr<uint8_t>() : nullptr, shift,
      lists.is_strict ? static_cast<uint64_t>(x.size(0)) : ArgExtremes::kNone};
  grouped.reduce_rows(
      x, {.reduce = reduce, .result = values, .fill = fill_bits, .arg_extremes = arg_extremes});
  return {values, ties, indices};
}

// Returns the extremes, the tie bits, and the number of ties of each extreme.
TensorTriple with_ties(const Tensor& x, const Lists& lists, std::string_view reduce,
                       const at::Scalar& fill, OptionalType dtype) {
  const Checks checks(lists.public_name(), "x", x);
  const ScalarType type = checks.result_type(reduce, dtype);
  const uint64_t fill_bits = checks.fill_bits(fill, type);
  Grouped grouped(checks, lists, x.sym_sizes());
  Tensor values = new_result(x, grouped.groups_shape(), type);
  Tensor ties = new_result(x, grouped.ties_shape(), at::kByte);
  Tensor counts = new_result(x, grouped.groups_shape(), grouped.count_type());
  if (x.is_meta()) return {values, ties, counts};

  // Ties are found in the type of `x`, before any rounding. So a result of another type needs a
  // reduction of its own.
  const bool keeps_type = type == x.scalar_type();
  if (!keeps_type) grouped.reduce_rows(x, {reduce, values, fill_bits});
  const Tensor unrounded =
      keeps_type ? values : new_result(x, grouped.groups_shape(), x.scalar_type());
  grouped.reduce_rows(x, {.reduce = reduce,
                          .result = unrounded,
                          .fill = keeps_type ? fill_bits : 0,
                          .ties = ties_in(ties, counts)});
  return {values, ties, counts};
}

TensorPair extremes_and_indices(const Tensor& x, const Lists& lists, std::string_view reduce,
                                const at::Scalar& fill) {
  const auto [values, ties, indices] =
      with_arg_extremes(x, lists, reduce, fill, /*wants_ties=*/false);
  return {values, indices};
}

TensorTriple extremes_for_derivatives(const Tensor& x, const Lists& lists, std::string_view reduce,
                                      const at::Scalar& fill, OptionalType dtype, bool first) {
  Checks("_extremes", "x", x)
      .require(is_extreme(reduce) &&
                   (first ? !dtype && !lists.is(GroupLayout::kPadded) : x.is_floating_point()),
               "these arguments have no ties");
  return first ? with_arg_extremes(x, lists, reduce, fill, /*wants_ties=*/true)
               : with_ties(x, lists, reduce, fill, dtype);
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

TensorTriple extremes(const Tensor& x, int64_t form, const OptionalTensor& list,
                      const OptionalTensor& order, c10::SymInt num_groups, std::string_view reduce,
                      const at::Scalar& fill, OptionalType dtype, bool first) {
  return extremes_for_derivatives(x, {form, list, order, num_groups}, reduce, fill, dtype, first);
}

TensorTriple strict_extremes(const Tensor& x, int64_t form, const OptionalTensor& list,
                             c10::SymInt num_groups, std::string_view reduce, OptionalType dtype,
                             bool first) {
  return extremes_for_derivatives(x, strictly({form, list, std::nullopt, num_groups}), reduce, 0,
                                  dtype, first);
}

TensorPair strict_group_extreme(const Tensor& x, const OptionalTensor& index,
                                OptionalSize num_groups, const OptionalTensor& ptr,
                                std::string_view reduce) {
  const char* name = "_strict_group_extreme";
  Checks(name, "x", x).require(is_extreme(reduce), R"(reduce must be "min" or "max")");
  return extremes_and_indices(
      x, strictly(by_index_or_ptr(name, x, index, num_groups, ptr, std::nullopt)), reduce, 0);
}

TensorPair group_min(const Tensor& x, const OptionalTensor& index, OptionalSize num_groups,
                     const OptionalTensor& ptr, const OptionalTensor& order,
                     const at::Scalar& fill) {
  return extremes_and_indices(x, by_index_or_ptr("group_min", x, index, num_groups, ptr, order),
                              "min", fill);
}

TensorPair group_max(const Tensor& x, const OptionalTensor& index, OptionalSize num_groups,
                     const OptionalTensor& ptr, const OptionalTensor& order,
                     const at::Scalar& fill) {
  return extremes_and_indices(x, by_index_or_ptr("group_max", x, index, num_groups, ptr, order),
                              "max", fill);
}

// NOLINTEND(performance-unnecessary-value-param)

TensorPair find_ties(const Tensor& points, const OptionalTensor& mask, const Tensor& extreme) {
  const Checks checks("_find_ties", "points", points);
  checks.floats("points", points);
  Grouped grouped(checks, by_mask(mask), points.sym_sizes());
  checks.typed("end", extreme, points.scalar_type(), grouped.groups_shape());
  Tensor bits = new_result(points, grouped.ties_shape(), at::kByte);
  Tensor counts = new_result(points, grouped.groups_shape(), grouped.count_type());
  if (points.is_meta()) return {bits, counts};

  // The kernel skips masked rows, but a later sum over the ties reads every row's bits before it
  // applies the mask. So those bits must be initialised.
  if (is_given(mask)) bits.zero_();
  Job& job = grouped.job;
  grouped.read_rows(points);
  job.combine = Combine::kExtremes;
  job.result_dtype = job.values.dtype;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): find_ties only reads the extremes.
  job.maximum = const_cast<void*>(grouped.keep(extreme.contiguous()).const_data_ptr());
  job.ties = ties_in(bits, counts);
  run_on(points.device(), [&](Backend& backend) { backend.find_ties(job); });
  return {bits, counts};
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<group_min>(
      library,
      "group_min(Tensor x, Tensor? index=None, SymInt? num_groups=None, Tensor? ptr=None, "
      "Tensor? order=None, Scalar fill=0) -> (Tensor values, Tensor indices)",
      {.shims = {6}});
  define<group_max>(
      library,
      "group_max(Tensor x, Tensor? index=None, SymInt? num_groups=None, Tensor? ptr=None, "
      "Tensor? order=None, Scalar fill=0) -> (Tensor values, Tensor indices)",
      {.shims = {6}});
  define<strict_group_extreme>(
      library,
      "_strict_group_extreme(Tensor x, Tensor? index, SymInt? num_groups, Tensor? ptr, "
      "str reduce) -> (Tensor values, Tensor indices)");
  define<extremes>(library,
                   "_extremes(Tensor x, int form, Tensor? list, Tensor? order, SymInt num_groups, "
                   "str reduce, Scalar fill, ScalarType? dtype, bool first) "
                   "-> (Tensor values, Tensor ties, Tensor counts)",
                   {.shims = {9}});
  define<strict_extremes>(
      library,
      "_strict_extremes(Tensor x, int form, Tensor? list, SymInt num_groups, str reduce, "
      "ScalarType? dtype, bool first) -> (Tensor values, Tensor ties, Tensor counts)");
  define<find_ties>(
      library,
      "_find_ties(Tensor points, Tensor? mask, Tensor end) -> (Tensor ties, Tensor counts)",
      {.has_derivative = false});
}

}  // namespace reduce::ops
