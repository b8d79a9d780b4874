// The operators on groups of rows: segment and scatter, and the ties that their derivatives need.
#include "ops/matrices.h"

namespace reduce::ops {
namespace {

// What the two share: the checks of x and of the options, the result, and the job's terms.
class Grouped {
 public:
  Grouped(const Checks& checks, const Tensor& x, std::string_view reduce, const at::Scalar& fill,
          OptionalType dtype)
      : x_(x),
        reduce_(reduce),
        type_(checks.result_type(reduce, dtype)),
        fill_(checks.fill_bits(fill, type_)) {
    checks.input_rank(1, "[N, ...]");
  }

  Tensor new_groups(const c10::SymInt& groups) const {
    Sizes shape(x_.sym_sizes().begin(), x_.sym_sizes().end());
    shape[0] = groups;
    return new_result(x_, shape, type_);
  }

  void reduce_into(const Tensor& result, const Groups& groups, const Gather& gather = {}) const {
    for_each_matrix(x_, result, [&](const Tensor& rows, const Tensor& own_result) {
      Call call(x_.device());
      call.read_values(rows);
      static_cast<Groups&>(call.job) = groups;
      call.job.values.gather = gather;
      call.reduce(outputs_for(reduce_, own_result, fill_));
    });
  }

 private:
  const Tensor& x_;
  std::string_view reduce_;
  ScalarType type_;
  uint64_t fill_;
};

void check_rising(const Checks& checks, const Tensor& ptr) {
  if (!ptr.is_cpu()) return;
  index_array(ptr).visit([&](const auto* offsets) {
    const int64_t fall = std::is_sorted_until(offsets, offsets + ptr.numel()) - offsets;
    if (fall == ptr.numel()) return;
    checks.require(false, "ptr must not decrease, but ptr[", fall - 1, "] is ", offsets[fall - 1],
                   " and ptr[", fall, "] is ", offsets[fall]);
  });
}

}  // namespace

Tensor segment(const Tensor& x, const Tensor& ptr, std::string_view reduce,
               const OptionalTensor& order, const at::Scalar& fill, OptionalType dtype) {
  const Checks checks("segment", "x", x);
  const Grouped grouped(checks, x, reduce, fill, dtype);
  checks.index_list("ptr", ptr);
  checks.require(holds(ptr.sym_size(0).sym_ge(1)), "ptr must have G + 1 entries, but has none");
  if (is_given(order)) checks.index_list("order", *order);
  Tensor result = grouped.new_groups(ptr.sym_size(0) - 1);
  if (x.is_meta()) return result;

  const Tensor offsets = ptr.contiguous();
  const Tensor members = is_given(order) ? order->contiguous() : Tensor();
  const int64_t rows = (is_given(order) ? members : x).size(0);
  if (is_given(order)) checks.entries("order", members, 0, x.size(0) - 1, "the last row of x");
  checks.entries("ptr", offsets, 0, rows,
                 is_given(order) ? "the length of order" : "the rows of x");
  check_rising(checks, offsets);
  grouped.reduce_into(
      result, {result.size(0), rows, index_array(offsets), Form::kSegments},
      is_given(order) ? Gather{index_array(members), x.size(0), rows > 0} : Gather{});
  return result;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
Tensor scatter(const Tensor& x, const Tensor& index, c10::SymInt num_groups,
               std::string_view reduce, const at::Scalar& fill, OptionalType dtype) {
  const Checks checks("scatter", "x", x);
  const Grouped grouped(checks, x, reduce, fill, dtype);
  checks.one_for_each_row("index", index);
  checks.require(holds(num_groups.sym_ge(0)), "num_groups must not be negative, but is ",
                 num_groups, " (the third argument is not dim)");
  Tensor result = grouped.new_groups(num_groups);
  if (x.is_meta()) return result;

  const Tensor list = index.contiguous();
  // No groups is nearly always `dim=0` by habit. That is worth a wait, since an assertion on the
  // device would leave CUDA unusable for the rest of the process.
  const bool checks_on_host = result.size(0) == 0 && x.is_cuda() && !is_capturing(x.device());
  checks.entries("index", checks_on_host ? list.cpu() : list, INT64_MIN, result.size(0) - 1,
                 "num_groups - 1; the third argument is not dim");
  grouped.reduce_into(result, {result.size(0), x.size(0), index_array(list), Form::kIndex});
  return result;
}

// Bits are compared, since a thread that flushes subnormals takes them all for zero. It is an
// operator because vmap has no rule for a view of the bits.
Tensor ties(const Tensor& values, const Tensor& end) {
  const int64_t size = values.element_size();
  const ScalarType integer = size == 2 ? at::kShort : size == 4 ? at::kInt : at::kLong;
  const Tensor bits = values.view(integer);
  const Tensor end_bits = end.view(integer);
  const Tensor both_zero = bits.bitwise_or(end_bits).bitwise_left_shift_(1).eq(0);
  return bits.eq(end_bits).logical_or_(both_zero).logical_or_(values.isnan()).contiguous();
}

}  // namespace reduce::ops
