// Minima and maxima with their ties or their winning rows.
#include "ops/grouped.h"

namespace reduce::ops {
namespace {

Ties ties_in(const Tensor& bits, const Tensor& counts) {
  return {bits.mutable_data_ptr<uint8_t>(), counts.mutable_data_ptr(),
          *kind_of(counts.scalar_type())};
}

// The values, the ties if they are wanted, and the winning rows.
TensorTriple with_winners(const Tensor& x, const Lists& lists, std::string_view reduce,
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
  const Winners winners{static_cast<uint64_t*>(indices.mutable_data_ptr()),
                        wants_ties ? ties.zero_().mutable_data_ptr<uint8_t>() : nullptr, shift,
                        grouped.job.is_strict ? static_cast<uint64_t>(x.size(0)) : Winners::kNone};
  grouped.reduce_rows(x,
                      {.reduce = reduce, .result = values, .fill = fill_bits, .winners = winners});
  return {values, ties, indices};
}

// The values, their ties, and how many each has.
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

  // Values tie before they are rounded to another type.
  const bool is_own = type == x.scalar_type();
  if (!is_own) grouped.reduce_rows(x, {reduce, values, fill_bits});
  const Tensor ends = is_own ? values : new_result(x, grouped.groups_shape(), x.scalar_type());
  grouped.reduce_rows(x, {.reduce = reduce,
                          .result = ends,
                          .fill = is_own ? fill_bits : 0,
                          .ties = ties_in(ties, counts)});
  return {values, ties, counts};
}

TensorPair pick(const Tensor& x, const Lists& lists, std::string_view reduce,
                const at::Scalar& fill) {
  const auto [values, ties, indices] = with_winners(x, lists, reduce, fill, /*wants_ties=*/false);
  return {values, indices};
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

TensorTriple extremes(const Tensor& x, int64_t form, const OptionalTensor& list,
                      const OptionalTensor& order, c10::SymInt num_groups, std::string_view reduce,
                      const at::Scalar& fill, OptionalType dtype, bool first) {
  const Lists lists{form, list, order, num_groups};
  Checks("_extremes", "x", x)
      .require(
          is_end(reduce) && (first ? !dtype && !lists.is(Form::kPadded) : x.is_floating_point()),
          "these arguments have no ties");
  return first ? with_winners(x, lists, reduce, fill, /*wants_ties=*/true)
               : with_ties(x, lists, reduce, fill, dtype);
}

TensorPair group_min(const Tensor& x, const OptionalTensor& index, OptionalSize num_groups,
                     const OptionalTensor& ptr, const OptionalTensor& order,
                     const at::Scalar& fill) {
  return pick(x, by_index_or_ptr("group_min", x, index, num_groups, ptr, order), "min", fill);
}

TensorPair group_max(const Tensor& x, const OptionalTensor& index, OptionalSize num_groups,
                     const OptionalTensor& ptr, const OptionalTensor& order,
                     const at::Scalar& fill) {
  return pick(x, by_index_or_ptr("group_max", x, index, num_groups, ptr, order), "max", fill);
}

// NOLINTEND(performance-unnecessary-value-param)

// Bits are compared, since a thread that flushes subnormals takes them all for zero.
Tensor ties(const Tensor& values, const Tensor& end) {
  const int64_t size = values.element_size();
  const ScalarType integer = size == 2 ? at::kShort : size == 4 ? at::kInt : at::kLong;
  const Tensor bits = values.view(integer);
  const Tensor end_bits = end.view(integer);
  const Tensor both_zero = bits.bitwise_or(end_bits).bitwise_left_shift_(1).eq(0);
  return bits.eq(end_bits).logical_or_(both_zero).logical_or_(values.isnan()).contiguous();
}

TensorPair find_ties(const Tensor& points, const OptionalTensor& mask, const Tensor& end) {
  const Checks checks("_find_ties", "points", points);
  checks.floats("points", points);
  Grouped grouped(checks, by_mask(mask), points.sym_sizes());
  checks.typed("end", end, points.scalar_type(), grouped.groups_shape());
  Tensor bits = new_result(points, grouped.ties_shape(), at::kByte);
  Tensor counts = new_result(points, grouped.groups_shape(), grouped.count_type());
  if (points.is_meta()) return {bits, counts};

  // A sum over the ties reads those of every row before it drops any.
  if (is_given(mask)) bits.zero_();
  Job& job = grouped.job;
  grouped.read_rows(points);
  job.combine = Combine::kExtremes;
  job.result_kind = job.values.kind;
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read.
  job.maximum = const_cast<void*>(grouped.keep(end.contiguous()).const_data_ptr());
  job.ties = ties_in(bits, counts);
  run_on(points.device(), [&](Backend& backend) { backend.find_ties(job); });
  return {bits, counts};
}

}  // namespace reduce::ops
