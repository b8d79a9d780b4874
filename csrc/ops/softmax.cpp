// The softmax of each column of each group. One reduction finds the maximum, and a second finds the
// exact sum of the exponentials. A single pass that rescales as it goes would make the result
// depend on the order of the rows.
#include "ops/grouped.h"
#include "ops/library.h"

namespace reduce::ops {
namespace {

constexpr int64_t kMinSharedSortRows = 1 << 19;
constexpr int64_t kMinSharedSortColumns = 9;

Tensor find_softmax(const Tensor& x, const Lists& lists) {
  const Checks checks("group_softmax", "x", x);
  checks.floats("x", x);
  Grouped grouped(checks, lists, x.sym_sizes());
  Tensor result = new_result(x, x.sym_sizes(), x.scalar_type());
  if (x.is_meta()) return result;

  const ScalarType work = working_type(x.scalar_type());
  const Heads heads = grouped.heads();
  // With an index, both reductions can share one sort. For a small input, the sort's kernel
  // launches cost more than sharing saves, and rows of a few columns are reduced with no sort.
  std::optional<Grouped> sorted;
  if (lists.is(GroupLayout::kIndex) && x.size(0) >= kMinSharedSortRows &&
      heads.columns() >= kMinSharedSortColumns) {
    const auto [order, offsets] = group(*lists.list, lists.num_groups);
    sorted.emplace(checks, by_ptr(offsets, order), x.sym_sizes());
  }
  const auto step = [&](SoftmaxStep::Step which, std::string_view reduce, const Tensor& from,
                        const Tensor& to) {
    const Tensor reduced = new_result(x, grouped.groups_shape(), from.scalar_type());
    (sorted ? *sorted : grouped).reduce_rows(from, {reduce, reduced});
    const SoftmaxStep formula{which, grouped.of_rows(heads, from),
                              grouped.of_groups(heads, reduced)};
    grouped.elementwise(grouped.members(heads),
                        storing(formula, work, destination(to, heads.columns())));
  };
  const Tensor exponentials = work == x.scalar_type() ? result : new_result(x, x.sym_sizes(), work);
  step(SoftmaxStep::Step::kExponential, "max", x, exponentials);
  step(SoftmaxStep::Step::kShare, "sum", exponentials, result);
  return result;
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor group_softmax(const Tensor& x, const OptionalTensor& index, OptionalSize num_groups,
                     const OptionalTensor& ptr) {
  return find_softmax(x, by_index_or_ptr("group_softmax", x, index, num_groups, ptr, std::nullopt));
}

Tensor strict_group_softmax(const Tensor& x, const Tensor& index, c10::SymInt num_groups) {
  return find_softmax(x, strictly(by_index(index, num_groups, std::nullopt)));
}

Tensor softmax_slope(const Tensor& x, const Tensor& softmax, int64_t form,
                     const OptionalTensor& list, c10::SymInt num_groups) {
  const Checks checks("_softmax_slope", "x", x);
  checks.floats("x", x);
  checks.typed("softmax", softmax, x.scalar_type(), x.sym_sizes());
  Grouped grouped(checks, {form, list, std::nullopt, num_groups}, x.sym_sizes());
  Tensor result = new_result(x, x.sym_sizes(), x.scalar_type());
  if (x.is_meta()) return result;

  const ScalarType work = working_type(x.scalar_type());
  const Tensor sums = new_result(x, grouped.groups_shape(), work);
  grouped.reduce_rows(softmax, {.reduce = "sum", .result = sums, .weights = x});
  const Heads heads = grouped.heads();
  const SoftmaxStep formula{SoftmaxStep::Step::kSlope, grouped.of_rows(heads, x),
                            grouped.of_groups(heads, sums), grouped.of_rows(heads, softmax)};
  grouped.elementwise(grouped.members(heads),
                      storing(formula, work, destination(result, heads.columns())));
  return result;
}

// NOLINTEND(performance-unnecessary-value-param)

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<group_softmax>(library,
                        "group_softmax(Tensor x, Tensor? index=None, SymInt? num_groups=None, "
                        "Tensor? ptr=None) -> Tensor");
  define<strict_group_softmax>(
      library, "_strict_group_softmax(Tensor x, Tensor index, SymInt num_groups) -> Tensor");
  define<softmax_slope>(
      library,
      "_softmax_slope(Tensor x, Tensor softmax, int form, Tensor? list, SymInt num_groups) "
      "-> Tensor");
}

}  // namespace reduce::ops
