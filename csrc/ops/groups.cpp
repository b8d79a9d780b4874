// Sums, means, minima, maxima and modes of groups of rows, which an `index` or a `ptr` defines. The
// operators group and gather are here too.
#include "ops/grouped.h"
#include "ops/library.h"

namespace reduce::ops {
namespace {

// If `is_precise`, the second result is the same reduction rounded to float64. Otherwise it is
// undefined.
TensorPair reduce_groups(const Tensor& x, const Lists& lists, std::string_view reduce,
                         const at::Scalar& fill, OptionalType dtype, const OptionalTensor& weights,
                         bool is_precise = false) {
  const Checks checks(lists.public_name(), "x", x);
  const ScalarType type = checks.result_type(reduce, dtype);
  const uint64_t fill_bits = checks.fill_bits(fill, type);
  Grouped grouped(checks, lists, x.sym_sizes());
  if (is_given(weights)) {
    checks.require(reduce == "sum" || reduce == "mean",
                   R"(weights go with "sum" and "mean", but reduce is ")", reduce, "\"");
    checks.require(is_float_type(type), "x is ", TypeName{x.scalar_type()},
                   "; with weights, pass a float type as dtype");
    grouped.check_weights(*weights);
  }
  Tensor result = new_result(x, grouped.groups_shape(), type);
  Tensor precise = is_precise ? new_result(x, grouped.groups_shape(), at::kDouble) : Tensor();
  if (!x.is_meta()) {
    grouped.reduce_rows(x, {.reduce = reduce,
                            .result = result,
                            .fill = fill_bits,
                            .weights = weights.value_or(Tensor()),
                            .precise = precise});
  }
  return {std::move(result), std::move(precise)};
}

Tensor gather_rows(const Tensor& x, const Tensor& index, const at::Scalar& fill, bool is_strict) {
  const Checks checks("gather", "x", x);
  checks.real("x", x);
  checks.input_rank(1, "[N, ...]");
  checks.indices("index", index);
  const uint64_t fill_bits = checks.fill_bits(fill, x.scalar_type());
  Sizes shape(index.sym_sizes().begin(), index.sym_sizes().end());
  shape.append(x.sym_sizes().begin() + 1, x.sym_sizes().end());
  Tensor result = new_result(x, shape, x.scalar_type());
  if (x.is_meta()) return result;

  const Tensor list = index.contiguous();
  const Groups rows = checks.index_groups(list, x.size(0), is_strict, "the last row of x");
  Call call(x.device());
  const Tensor matrix = x.dim() > 2 ? x.flatten(1) : x;
  call.read_values(matrix);
  const int64_t columns = call.job.columns;
  const Members members{{rows}, {}, columns, columns, true};
  with_word_type(call.job.values.dtype, [&]<class Word>(Word /*zero*/) {
    call.elementwise(members,
                     CopyRows<Word>{{{call.job.values}}, destination(result, columns), fill_bits});
  });
  return result;
}

}  // namespace

Lists by_index_or_ptr(const char* op, const Tensor& x, const OptionalTensor& index,
                      const OptionalSize& num_groups, const OptionalTensor& ptr,
                      const OptionalTensor& order) {
  const Checks checks(op, "x", x);
  checks.require(is_given(index) != is_given(ptr), "pass exactly one of index and ptr");
  if (is_given(index)) {
    checks.require(num_groups.has_value(), "index needs num_groups");
    return by_index(*index, *num_groups, order);
  }
  checks.require(!num_groups || holds(num_groups->sym_eq(ptr->sym_numel() - 1)),
                 "num_groups must be one less than the entries of ptr, ", ptr->sym_numel(),
                 ", or be left out");
  return by_ptr(*ptr, order);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor segment(const Tensor& x, const Tensor& ptr, std::string_view reduce,
               const OptionalTensor& order, const at::Scalar& fill, OptionalType dtype,
               const OptionalTensor& weights) {
  return std::get<0>(
      reduce_groups(x, by_ptr(ptr, order), canonical_name(reduce), fill, dtype, weights));
}

Tensor scatter(const Tensor& x, const Tensor& index, c10::SymInt num_groups,
               std::string_view reduce, const at::Scalar& fill, OptionalType dtype,
               const OptionalTensor& order, const OptionalTensor& weights) {
  return std::get<0>(reduce_groups(x, by_index(index, num_groups, order), canonical_name(reduce),
                                   fill, dtype, weights));
}

Tensor strict_scatter(const Tensor& x, const Tensor& index, c10::SymInt num_groups,
                      std::string_view reduce, OptionalType dtype) {
  const Lists lists = strictly(by_index(index, num_groups, std::nullopt));
  return std::get<0>(reduce_groups(x, lists, reduce, 0, dtype, std::nullopt));
}

TensorPair precise_group_mean(const Tensor& x, int64_t form, const OptionalTensor& list,
                              const OptionalTensor& order, c10::SymInt num_groups,
                              const Tensor& weights, const at::Scalar& fill, OptionalType dtype) {
  return reduce_groups(x, {form, list, order, num_groups}, "mean", fill, dtype, weights,
                       /*is_precise=*/true);
}

Tensor collect(const Tensor& x, int64_t form, const OptionalTensor& list,
               const OptionalTensor& order, c10::SymInt num_groups, const OptionalTensor& weights,
               const OptionalTensor& ties, bool mean, ScalarType dtype) {
  const Checks checks("_collect", "x", x);
  checks.result_type("mean", dtype);
  Grouped grouped(checks, {form, list, order, num_groups}, x.sym_sizes());
  checks.require(is_given(weights) + is_given(ties) + mean <= 1,
                 "weights, ties and mean exclude each other");
  if (is_given(weights)) grouped.check_weights(*weights);
  if (is_given(ties)) grouped.check_ties(*ties);
  Tensor result = new_result(x, grouped.groups_shape(), dtype);
  if (x.is_meta()) return result;
  grouped.reduce_rows(x, {.reduce = mean ? "mean" : "sum",
                          .result = result,
                          .weights = weights.value_or(Tensor()),
                          .tie_weights = ties.value_or(Tensor())});
  return result;
}

TensorPair group(const Tensor& index, c10::SymInt num_groups) {
  const Checks checks("group", "index", index);
  checks.index_list("index", index);
  checks.group_count(num_groups);
  checks.require(holds(num_groups.sym_lt(INT64_MAX)), "num_groups must be below 2^63 - 1");
  Tensor order = new_result(index, index.sym_sizes(), at::kLong);
  Tensor ptr = new_result(index, {num_groups + 1}, at::kLong);
  if (index.is_meta()) return {order, ptr};

  const Tensor list = index.contiguous();
  const Groups groups = checks.group_entries(list, ptr.size(0) - 1);
  run_on(index.device(), [&](Backend& backend) {
    backend.group(groups, order.mutable_data_ptr<int64_t>(), ptr.mutable_data_ptr<int64_t>());
  });
  return {order, ptr};
}

// NOLINTEND(performance-unnecessary-value-param)

Tensor gather(const Tensor& x, const Tensor& index, const at::Scalar& fill) {
  return gather_rows(x, index, fill, /*is_strict=*/false);
}

Tensor strict_gather(const Tensor& x, const Tensor& index) {
  return gather_rows(x, index, 0, /*is_strict=*/true);
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<segment>(
      library,
      "segment(Tensor x, Tensor ptr, str reduce=\"mean\", Tensor? order=None, Scalar fill=0, "
      "ScalarType? dtype=None, Tensor? weights=None) -> Tensor",
      {.shims = {6, 7}});
  define<scatter>(
      library,
      "scatter(Tensor x, Tensor index, SymInt num_groups, str reduce=\"mean\", "
      "Scalar fill=0, ScalarType? dtype=None, Tensor? order=None, Tensor? weights=None) "
      "-> Tensor",
      {.shims = {6, 8}});
  define<strict_scatter>(library,
                         "_strict_scatter(Tensor x, Tensor index, SymInt num_groups, str reduce, "
                         "ScalarType? dtype) -> Tensor");
  define<precise_group_mean>(library,
                             "_precise_group_mean(Tensor x, int form, Tensor? list, Tensor? order, "
                             "SymInt num_groups, Tensor weights, Scalar fill, ScalarType? dtype) "
                             "-> (Tensor mean, Tensor precise)",
                             {.shims = {8}});
  define<collect>(library,
                  "_collect(Tensor x, int form, Tensor? list, Tensor? order, SymInt num_groups, "
                  "Tensor? weights, Tensor? ties, bool mean, ScalarType dtype) -> Tensor",
                  {.shims = {9}});
  define<group>(library, "group(Tensor index, SymInt num_groups) -> (Tensor order, Tensor ptr)",
                {.has_derivative = false});
  define<gather>(library, "gather(Tensor x, Tensor index, Scalar fill=0) -> Tensor",
                 {.shims = {3}});
  define<strict_gather>(library, "_strict_gather(Tensor x, Tensor index) -> Tensor");
}

}  // namespace reduce::ops
