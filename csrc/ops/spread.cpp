// The private operators that take each group's row back to the group's members, and _quotient.

#include "ops/grouped.h"
#include "ops/library.h"

namespace reduce::ops {
namespace {

ScalarType type_or_float(const Tensor& tensor) {
  return tensor.defined() ? tensor.scalar_type() : at::kFloat;
}

// Makes `spread` divide by the number of members in each group.
void divide_by_sizes(Grouped& grouped, const Tensor& like, Spread& spread) {
  const Job& job = grouped.job;
  if (job.is_ragged()) {
    spread.offsets = job.list;
    return;
  }
  if (job.layout == GroupLayout::kPadded && !job.mask) {
    spread.divisor = job.rows;
    return;
  }
  const Tensor& sizes = grouped.keep(new_result(like, {job.groups}, at::kLong));
  spread.divisors = {{{{sizes.const_data_ptr(), DType::kInt64, 1}}}};
  run_on(like.device(), [&](Backend& backend) {
    if (job.layout == GroupLayout::kIndex)
      return backend.count(job, sizes.mutable_data_ptr<int64_t>());
    backend.reduce({{{job.groups, job.rows}}, {{job.mask, 1}, 1}, outputs_for("sum", sizes, 0)});
  });
}

TieBits bits_of(Grouped& grouped, const Tensor& ties) {
  return {grouped.keep(ties.contiguous()).const_data_ptr<uint8_t>(), ties.size(-1)};
}

// Spreads through an `order`. Many members may read one source row, so that row gets the exact sum
// of the shares of those members' groups. This is a scatter in which the groups and the source rows
// have swapped roles.
void collect_by_source(const Checks& checks, Grouped& grouped, const Tensor& shares,
                       const Reduction& wanted) {
  const Members members = grouped.single_column();
  const int64_t sources = wanted.result.size(0);
  const bool is_short = max(sources, members.groups) < INT32_MAX;
  const Tensor index = new_result(shares, {members.rows}, is_short ? at::kInt : at::kLong);
  const Tensor order = new_result(shares, {members.rows}, index.scalar_type());
  grouped.elementwise(members, Transpose{*dtype_of(index.scalar_type()), index.mutable_data_ptr(),
                                         order.mutable_data_ptr()});
  if (members.groups == 0) {
    wanted.result.zero_();
    return;
  }
  Grouped(checks, by_index(index, sources, order), shares.sym_sizes()).reduce_rows(shares, wanted);
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor spread(const Tensor& shares, int64_t form, const OptionalTensor& list,
              const OptionalTensor& order, c10::SymInt num_rows, const OptionalTensor& weights,
              const OptionalTensor& ties, const OptionalTensor& counts, bool mean,
              ScalarType dtype) {
  const Checks checks("_spread", "shares", shares);
  checks.floats("shares", shares);
  checks.result_type("mean", dtype);
  checks.input_rank(1, "[G, ...]");
  const Lists lists{form, list, order, shares.sym_size(0)};
  const Sizes shape = Grouped::rows_shape(lists, shares, num_rows);
  Grouped grouped(checks, lists, shape);
  checks.shape("shares", shares, grouped.groups_shape(), "ptr");
  checks.require(
      is_given(weights) + is_given(ties) + mean <= 1 && is_given(counts) <= is_given(ties),
      "weights, ties and mean exclude each other, and counts needs ties");
  if (is_given(weights)) grouped.check_weights(*weights);
  if (is_given(ties)) grouped.check_ties(*ties);
  if (is_given(counts)) {
    checks.indices("counts", *counts);
    checks.shape("counts", *counts, shares.sym_sizes());
  }
  Tensor result = new_result(shares, shape, dtype);
  if (shares.is_meta()) return result;

  const Tensor factors = as_floats(weights);
  const ScalarType work = working_type(shares.scalar_type(), dtype, type_or_float(factors));
  const Heads heads = grouped.heads_of(factors);
  Spread formula;
  if (mean) divide_by_sizes(grouped, shares, formula);
  if (is_given(counts)) formula.divisors = grouped.of_groups(heads, *counts);
  if (is_given(order)) {
    Tensor divided = shares;
    if (mean || is_given(counts)) {
      formula.shares = grouped.of_groups(heads, shares);
      divided = new_result(shares, shares.sym_sizes(), work);
      grouped.elementwise(each_row(shares.size(0), heads),
                          storing(formula, work, destination(divided, heads.columns())));
    }
    collect_by_source(checks, grouped, divided,
                      {.reduce = "sum",
                       .result = result,
                       .weights = factors,
                       .tie_weights = ties.value_or(Tensor())});
    return result;
  }
  // The gradient of a sum is an expanded view, which the fast kernels do not read.
  formula.shares =
      grouped.of_groups(heads, result.nbytes() > kMinCopyBytes ? shares.contiguous() : shares);
  if (factors.defined()) formula.weights = {heads.read_weights(grouped, factors)};
  if (is_given(ties)) formula.ties = bits_of(grouped, *ties);
  const Tensor rows = heads.stand_in(result);
  grouped.elementwise(grouped.members(heads),
                      storing(formula, work, destination(rows, heads.columns())));
  heads.copy_back(result, rows);
  return result;
}

Tensor quotient(const Tensor& x, const OptionalTensor& divisors, c10::SymInt count,
                ScalarType dtype) {
  const Checks checks("_quotient", "x", x);
  checks.floats("x", x);
  checks.result_type("mean", dtype);
  if (is_given(divisors)) {
    checks.real("divisors", *divisors);
    checks.require(divisors->dim() == x.dim(), "divisors must have the rank of x");
    checks.broadcasts("divisors", *divisors, x.sym_sizes());
  }
  Tensor result = new_result(x, x.sym_sizes(), dtype);
  if (x.is_meta() || x.numel() == 0) return result;

  Tensor denominators = divisors.value_or(Tensor());
  const bool are_counts = denominators.defined() && (denominators.scalar_type() == at::kInt ||
                                                     denominators.scalar_type() == at::kLong);
  const ScalarType work =
      working_type(x.scalar_type(), dtype, are_counts ? at::kFloat : type_or_float(denominators));
  if (denominators.defined() && !are_counts) denominators = denominators.to(work);
  // If `x` is 0-d, or the divisors broadcast along its first dimension, all of `x` counts as one
  // row.
  const bool has_rows =
      x.dim() > 0 && (!denominators.defined() || denominators.size(0) == x.size(0));
  const auto as_rows = [&](const Tensor& tensor) {
    return has_rows ? tensor : tensor.unsqueeze(0);
  };
  const Tensor rows = as_rows(x);
  const Heads heads(
      rows.sizes(),
      denominators.defined() ? as_rows(denominators).sizes().vec() : std::vector<int64_t>{}, 1);
  Call call(x.device());
  Spread formula{.shares = {heads.read(call, rows)},
                 .divisor = max<int64_t>(count.expect_int(), 0)};
  if (denominators.defined()) formula.divisors = {heads.read_weights(call, as_rows(denominators))};
  const Tensor whole = as_rows(result);
  const Tensor written = heads.stand_in(whole);
  call.elementwise(each_row(rows.size(0), heads),
                   storing(formula, work, destination(written, heads.columns())));
  heads.copy_back(whole, written);
  return result;
}

// NOLINTEND(performance-unnecessary-value-param)

Tensor spread_both(const Tensor& lowest, const Tensor& highest, const OptionalTensor& mask,
                   const Tensor& lowest_ties, const Tensor& highest_ties, ScalarType dtype) {
  const Checks checks("_spread_both", "lowest", lowest);
  checks.floats("lowest", lowest);
  checks.result_type("mean", dtype);
  checks.input_rank(1, "[..., C]");
  checks.typed("highest", highest, lowest.scalar_type(), lowest.sym_sizes());
  const Sizes shape = Grouped::rows_shape(by_mask(mask), lowest, lowest_ties.sym_size(-2));
  Grouped grouped(checks, by_mask(mask), shape);
  grouped.check_ties(lowest_ties);
  grouped.check_ties(highest_ties);
  Tensor result = new_result(lowest, shape, dtype);
  if (lowest.is_meta()) return result;

  const Heads heads = grouped.heads();
  const SpreadBoth formula{{grouped.of_groups(heads, lowest), grouped.of_groups(heads, highest)},
                           {bits_of(grouped, lowest_ties), bits_of(grouped, highest_ties)}};
  grouped.elementwise(grouped.members(heads),
                      storing(formula, working_type(lowest.scalar_type(), dtype),
                              destination(result, heads.columns())));
  return result;
}

Tensor dots(const Tensor& shares, const Tensor& x, int64_t form, const OptionalTensor& list,
            const OptionalTensor& order, const OptionalTensor& center, c10::SymIntArrayRef shape,
            ScalarType dtype) {
  const Checks checks("_dots", "shares", shares);
  checks.floats("shares", shares);
  checks.result_type("mean", dtype);
  checks.input_rank(1, "[G, ...]");
  checks.real("x", x);
  Grouped grouped(checks, {form, list, order, shares.sym_size(0)}, x.sym_sizes());
  checks.shape("shares", shares, grouped.groups_shape(), "x");
  if (is_given(center)) checks.typed("centre", *center, at::kDouble, shares.sym_sizes());
  grouped.check_weights_shape(shape);
  Tensor result = new_result(x, shape, dtype);
  if (x.is_meta()) return result;
  if (grouped.heads().columns() == 0) return result.zero_();

  const Heads heads = grouped.heads_of(result);
  const ScalarType work = working_type(shares.scalar_type(), x.scalar_type(), dtype,
                                       is_given(center) ? at::kDouble : at::kFloat);
  Products products{grouped.of_groups(heads, shares), grouped.of_rows(heads, as_floats(x), true)};
  if (is_given(center)) products.centers = grouped.of_groups(heads, *center);
  const Members members = grouped.members(heads);
  const Destination sums = destination(result, heads.count());
  if (heads.span() == 1) {
    grouped.elementwise(members, storing(products, work, sums));
  } else {
    run_on(x.device(), [&](Backend& backend) {
      backend.dots(members, {products, sums, heads.span(), work == at::kDouble});
    });
  }
  return result;
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<spread>(
      library,
      "_spread(Tensor shares, int form, Tensor? list, Tensor? order, SymInt num_rows, "
      "Tensor? weights, Tensor? ties, Tensor? counts, bool mean, ScalarType dtype) -> Tensor",
      {.shims = {10}});
  define<spread_both>(
      library,
      "_spread_both(Tensor lowest, Tensor highest, Tensor? mask, Tensor lowest_ties, "
      "Tensor highest_ties, ScalarType dtype) -> Tensor",
      {.shims = {6}});
  define<dots>(
      library,
      "_dots(Tensor shares, Tensor x, int form, Tensor? list, Tensor? order, Tensor? centre, "
      "SymInt[] shape, ScalarType dtype) -> Tensor",
      {.shims = {8}});
  define<quotient>(
      library, "_quotient(Tensor x, Tensor? divisors, SymInt count, ScalarType dtype) -> Tensor",
      {.shims = {4}});
}

}  // namespace reduce::ops
