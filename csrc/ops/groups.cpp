// The operators on groups of rows: segment and scatter.
#include "ops/call.h"

namespace reduce::ops {
namespace {

// What the two share: the checks of x and of the options, the result, and the job's terms.
class Grouped {
 public:
  Grouped(const Checks& checks, const Tensor& x, std::string_view reduce, const at::Scalar& fill,
          OptionalType dtype)
      : x_(x),
        reduction_(checks.reduction(reduce)),
        type_(checks.result_type(reduction_, dtype)),
        fill_(checks.fill_bits(fill, type_)) {
    checks.input_rank(1, "[N, ...]");
  }

  Tensor new_groups(const c10::SymInt& groups) const {
    Shape shape(x_.sym_sizes().begin(), x_.sym_sizes().end());
    shape[0] = groups;
    return new_result(x_, shape, type_);
  }

  Call call(const Tensor& result) {
    rows_ = x_.dim() > 2 ? x_.flatten(1) : x_;
    Call call(x_.device());
    call.read_values(rows_);
    Job& job = call.job;
    job.groups = result.size(0);
    job.operation = operation_for(reduction_, type_);
    job.fill = fill_;
    job.result = result_array(result);
    if (reduction_ == Reduction::kMax) job.maximum.data = std::exchange(job.result.data, nullptr);
    job.maximum.kind = job.result.kind;
    return call;
  }

 private:
  const Tensor& x_;
  Tensor rows_;
  Reduction reduction_;
  ScalarType type_;
  uint64_t fill_;
};

void check_rising(const Checks& checks, const Job& job) {
  for (int64_t group = 0; group < job.groups; ++group) {
    const RowRange rows = job.rows_of(group);
    if (rows.size() >= 0) continue;
    checks.require(false, "ptr must not decrease, but ptr[", group, "] is ", rows.begin,
                   " and ptr[", group + 1, "] is ", rows.end);
  }
}

}  // namespace

Tensor segment(const Tensor& x, const Tensor& ptr, std::string_view reduce,
               const OptionalTensor& order, const at::Scalar& fill, OptionalType dtype) {
  const Checks checks("segment", "x", x);
  Grouped grouped(checks, x, reduce, fill, dtype);
  checks.index_list("ptr", ptr);
  checks.require(holds(ptr.sym_size(0).sym_ge(1)), "ptr must have G + 1 entries, but has none");
  if (is_given(order)) checks.index_list("order", *order);
  Tensor result = grouped.new_groups(ptr.sym_size(0) - 1);
  if (x.is_meta()) return result;

  Call call = grouped.call(result);
  Job& job = call.job;
  if (is_given(order)) {
    job.order = call.index_array(*order);
    job.source_rows = std::exchange(job.rows, order->size(0));
    job.checks_order = job.rows > 0;
    checks.entries("order", job.order, job.rows, 0, job.source_rows - 1, "the last row of x");
  }
  job.offsets = call.index_array(ptr);
  checks.entries("ptr", job.offsets, job.groups + 1, 0, job.rows,
                 is_given(order) ? "the length of order" : "the rows of x");
  if (x.is_cpu()) check_rising(checks, job);
  call.reduce();
  return result;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
Tensor scatter(const Tensor& x, const Tensor& index, c10::SymInt num_groups,
               std::string_view reduce, const at::Scalar& fill, OptionalType dtype) {
  const Checks checks("scatter", "x", x);
  Grouped grouped(checks, x, reduce, fill, dtype);
  checks.one_for_each_row("index", index);
  checks.require(holds(num_groups.sym_ge(0)), "num_groups must not be negative, but is ",
                 num_groups);
  Tensor result = grouped.new_groups(num_groups);
  if (x.is_meta()) return result;

  Call call = grouped.call(result);
  const Job& job = call.job;
  const IndexArray groups = call.index_array(index);
  checks.entries("index", groups, job.rows, INT64_MIN, job.groups - 1, "num_groups - 1");
  if (job.has_results() || x.is_cuda()) {
    run_on(x.device(), [&](Backend& backend) { backend.scatter(job, groups); });
  }
  return result;
}

}  // namespace reduce::ops
