// Checks a grouping, gives the shapes that go with it, and presents its tensors to jobs and
// elementwise operations. private_operators.h defines source rows, members and groups.
#pragma once

#include "ops/heads.h"
#include "ops/matrices.h"
#include "ops/private_operators.h"
#include "ops/weights.h"

namespace reduce::ops {

// The arguments of Grouped::reduce_rows() other than the rows, and the places for its results.
struct Reduction {
  std::string_view reduce;
  Tensor result;
  uint64_t fill = 0;
  Tensor weights;
  Tensor tie_weights;  // tie bits that are read in place of weights
  Tensor precise;      // if defined, receives the result in float64
  Ties ties;           // if set, receives the ties of a minimum or maximum
  ArgExtremes arg_extremes;
};

class Grouped : public Call {
 public:
  // `shape` is the shape of the source rows. For meta tensors the constructor only checks the
  // arguments, and leaves the job empty.
  Grouped(const Checks& checks, const Lists& lists, c10::SymIntArrayRef shape)
      : Call(checks.input().device()),
        checks_(checks),
        is_clouds_(lists.is(GroupLayout::kPadded)),
        has_order_(is_given(lists.order)),
        leading_(is_clouds_ ? static_cast<int64_t>(shape.size()) - 1 : 1),
        members_shape_(shape.begin(), shape.end()) {
    checks.require(
        0 <= lists.form && lists.form <= 2 && (is_clouds_ ? !has_order_ : is_given(lists.list)),
        "form ", lists.form, " does not take these lists");
    checks.require(shape.size() >= (is_clouds_ ? 2 : 1), "x must have shape ",
                   is_clouds_ ? "[..., N, C]" : "[N, ...]", ", but has shape ", shape);
    check_shapes(lists);
    if (!checks.input().is_meta()) read_lists(lists, shape[leading_ - 1].expect_int());
  }

  // The shape of `rows` source rows to which `shares` is spread. `shares` has a row for each group.
  static Sizes rows_shape(const Lists& lists, const Tensor& shares, const c10::SymInt& rows) {
    Sizes shape(shares.sym_sizes().begin(), shares.sym_sizes().end());
    if (lists.is(GroupLayout::kPadded)) {
      shape.insert(shape.end() - 1, rows);
    } else {
      shape[0] = rows;
    }
    return shape;
  }

  const Sizes& groups_shape() const { return groups_shape_; }
  const Sizes& members_shape() const { return members_shape_; }

  Sizes ties_shape() const {
    Sizes shape(members_shape_.begin(), members_shape_.begin() + leading_);
    c10::SymInt columns = 1;
    for (size_t d = leading_; d < members_shape_.size(); ++d) columns *= members_shape_[d];
    shape.push_back((columns + (kTiesPerByte - 1)) / kTiesPerByte);
    return shape;
  }

  // The type for counts of ties. An extreme cannot have more ties than there are members.
  ScalarType count_type() const {
    return TORCH_GUARD_OR_FALSE(members_shape_[leading_ - 1].sym_lt(INT32_MAX)) ? at::kInt
                                                                                : at::kLong;
  }

  void check_weights_shape(c10::SymIntArrayRef sizes) const {
    const auto rank = static_cast<int64_t>(sizes.size());
    bool fits = leading_ <= rank && sizes.size() <= members_shape_.size();
    for (int64_t d = 0; fits && d < rank; ++d) {
      fits = (d >= leading_ && TORCH_GUARD_OR_FALSE(sizes[d].sym_eq(1))) ||
             holds(sizes[d].sym_eq(members_shape_[d]));
    }
    checks_.require(fits, "weights must have the shape of the rows that are reduced, ",
                    c10::SymIntArrayRef(members_shape_),
                    ", with any later dimensions left off or of size 1, but has shape ", sizes);
  }

  void check_weights(const Tensor& weights) const {
    checks_.real("weights", weights);
    check_weights_shape(weights.sym_sizes());
  }

  void check_ties(const Tensor& ties) const {
    checks_.typed("ties", ties, at::kByte, ties_shape());
  }

  // The functions below must not be called for meta tensors.

  Heads heads(at::IntArrayRef weights = {}) const {
    return {c10::asIntArrayRefUnchecked(members_shape_), weights, leading_};
  }

  Heads heads_of(const Tensor& weights) const {
    return weights.defined() ? heads(weights.sizes()) : heads();
  }

  OfRows of_rows(const Heads& heads, const Tensor& rows, bool is_gathered = false) {
    return {heads.read(*this, rows), is_gathered};
  }

  OfGroups of_groups(const Heads& heads, const Tensor& groups) {
    if (!is_clouds_) return {heads.read(*this, groups)};
    const Tensor& matrix =
        keep(groups.dim() == 2 ? groups : groups.reshape({job.groups, groups.size(-1)}));
    return {{{row_array(matrix, 0), matrix.stride(1)}}};
  }

  Members members(const Heads& heads) const {
    return {job, gather_, heads.columns(), heads.tile_span()};
  }

  // The members, for an elementwise operation that runs once for each member and not for each
  // column.
  Members single_column() const { return {job, gather_, 1, 1}; }

  void reduce_rows(const Tensor& x, const Reduction& wanted) {
    const Heads heads = heads_of(wanted.weights);
    job.ties = wanted.ties;
    job.arg_extremes = wanted.arg_extremes;
    job.weights = {};
    job.weight_summary = {};
    if (wanted.weights.defined()) job.weights = heads.read_weights(*this, wanted.weights);
    job.weights_are_ties = wanted.tie_weights.defined();
    if (job.weights_are_ties) {
      job.weights = {{row_array(keep(wanted.tie_weights.contiguous()), leading_ - 1), 1},
                     kTiesPerByte};
    }
    const auto reduce_matrix = [&](const Tensor& matrix, const Tensor& result,
                                   const Tensor& precise) {
      read_rows(matrix);
      Outputs outputs = outputs_for(wanted.reduce, result, wanted.fill);
      if (wanted.reduce == "mean") divide_by_weights(*this, outputs);
      if (precise.defined()) outputs.precise_result = precise.mutable_data_ptr<double>();
      reduce(outputs);
    };
    // for_each_matrix() may reorder or split the columns. So it is used only if no array other than
    // the values and the result is indexed by column.
    if (!is_clouds_ && heads.count() == 1 && !job.weights_are_ties && !job.ties &&
        !job.arg_extremes && !wanted.precise.defined()) {
      return for_each_matrix(x, wanted.result, [&](const Tensor& rows, const Tensor& groups) {
        reduce_matrix(rows, groups, {});
      });
    }
    const Tensor result = heads.stand_in(wanted.result);
    const Tensor precise = heads.stand_in(wanted.precise);
    reduce_matrix(heads.flattened(x), result, precise);
    heads.copy_back(wanted.result, result);
    heads.copy_back(wanted.precise, precise);
  }

  // Makes `matrix` the job's values. read_values() overwrites the grouping, which is put back.
  void read_rows(const Tensor& matrix) {
    const Groups groups = job;
    read_values(matrix);
    job.set_groups(groups);
    job.values.gather = gather_;
  }

 private:
  void check_shapes(const Lists& lists) {
    if (has_order_) {
      checks_.index_list("order", *lists.order);
      members_shape_[0] = lists.order->sym_size(0);
    }
    groups_shape_ = members_shape_;
    const c10::SymIntArrayRef rows = c10::SymIntArrayRef(members_shape_).slice(0, leading_);
    if (is_clouds_) {
      if (is_given(lists.list)) checks_.typed("mask", *lists.list, at::kBool, rows);
      groups_shape_.erase(groups_shape_.end() - 2);
    } else if (lists.is(GroupLayout::kSegments)) {
      checks_.index_list("ptr", *lists.list);
      checks_.require(holds(lists.list->sym_size(0).sym_ge(1)),
                      "ptr must have G + 1 entries, but has none");
      groups_shape_[0] = lists.list->sym_size(0) - 1;
    } else {
      checks_.indices("index", *lists.list);
      checks_.shape("index", *lists.list, rows, has_order_ ? "order" : "x");
      checks_.group_count(lists.num_groups);
      groups_shape_[0] = lists.num_groups;
    }
  }

  void read_lists(const Lists& lists, int64_t source_rows) {
    const at::IntArrayRef groups = c10::asIntArrayRefUnchecked(groups_shape_);
    job.layout = static_cast<GroupLayout>(lists.form);
    job.groups = is_clouds_ ? c10::multiply_integers(groups.slice(0, leading_ - 1)) : groups[0];
    job.rows = members_shape_[leading_ - 1].expect_int();
    if (is_clouds_) {
      if (is_given(lists.list)) job.mask = row_array(*lists.list, leading_ - 1);
      return;
    }
    const Tensor list = keep(lists.list->contiguous());
    if (has_order_) {
      const Tensor& order = keep(lists.order->contiguous());
      const IndexArray index = job.layout == GroupLayout::kIndex ? index_array(list) : IndexArray{};
      checks_.entries("order", order, 0, source_rows - 1, "the last row of x", index);
      gather_ = {index_array(order), source_rows, job.is_ragged() && job.rows > 0};
    }
    if (job.layout == GroupLayout::kIndex) {
      job.set_groups(checks_.group_entries(list, job.groups, lists.is_strict));
      return;
    }
    job.list = index_array(list);
    checks_.entries("ptr", list, 0, job.rows, has_order_ ? "the length of order" : "the rows of x");
    checks_.non_decreasing(list);
  }

  const Checks& checks_;
  bool is_clouds_;
  bool has_order_;
  int64_t leading_;  // how many leading dimensions number the members
  Sizes members_shape_;
  Sizes groups_shape_;
  Gather gather_;
};

// Converts integers and bools to float64, since the elementwise formulas read only floats.
inline Tensor as_floats(const OptionalTensor& tensor) {
  if (!is_given(tensor)) return {};
  return tensor->is_floating_point() ? *tensor : tensor->to(at::kDouble);
}

// Members for an elementwise operation with no grouping: each row forms a group by itself.
inline Members each_row(int64_t rows, const Heads& heads) {
  return {{{rows, 1}}, {}, heads.columns(), heads.tile_span()};
}

inline Destination destination(const Tensor& result, int64_t columns) {
  return {result.mutable_data_ptr(), *dtype_of(result.scalar_type()), columns};
}

// The elementwise operation that evaluates `formula` in the type `work` and stores it in `result`.
template <class Formula>
ElementwiseOp storing(const Formula& formula, ScalarType work, const Destination& result) {
  if (work == at::kDouble) return Store<Formula, double>{formula, result};
  return Store<Formula, float>{formula, result};
}

}  // namespace reduce::ops
