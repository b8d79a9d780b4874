// The private operators that derivatives are made of. The derivatives of each are made of them too,
// so every order is fused and reproducible.
//
// Most take a grouping as `form`, `list` and `order`, and tensors with a row for each source row,
// for each member (a source row after `order`), or for each group:
//
//   form       list                      source rows    members        groups
//   0, clouds  a bool [..., N], or none  [..., N, C]    the same       [..., C]
//   1          ptr                       [N, ...]       [M, ...]       [G, ...]
//   2          index                     [N, ...]       [M, ...]       [G, ...]
//
// Only an index needs `num_groups`. Weights go by member, with later dimensions left off or of size
// 1. `ties` is uint8, with each member's row flattened to a bit for each element.
#pragma once

#include "job/grouping.h"
#include "ops/operators.h"

namespace reduce::ops {

// A grouping, as operators name it.
struct Lists {
  int64_t form;
  OptionalTensor list;
  OptionalTensor order;
  c10::SymInt num_groups = 0;
  bool is_strict = false;  // as the strict operators below take them

  bool is(GroupLayout other) const { return form == static_cast<int64_t>(other); }
  const char* public_name() const { return is(GroupLayout::kIndex) ? "scatter" : "segment"; }

  // The same grouping, with as many groups as `groups` has rows.
  Lists sized_like(const Tensor& groups) const { return {form, list, order, groups.sym_size(0)}; }

  // `order` with -1 for each member that an index leaves out, as such a member may name any row.
  Tensor order_of_kept() const {
    return is(GroupLayout::kIndex) ? order->masked_fill(list->lt(0), -1) : *order;
  }
};

inline Lists by_mask(const OptionalTensor& mask) {
  return {static_cast<int64_t>(GroupLayout::kPadded), mask};
}

inline Lists by_ptr(const Tensor& ptr, const OptionalTensor& order) {
  return {static_cast<int64_t>(GroupLayout::kSegments), ptr, order};
}

inline Lists by_index(const Tensor& index, const c10::SymInt& groups, const OptionalTensor& order) {
  return {static_cast<int64_t>(GroupLayout::kIndex), index, order, groups};
}

inline Lists strictly(Lists lists) {
  lists.is_strict = true;
  return lists;
}

// For the operators that take exactly one of the two.
Lists by_index_or_ptr(const char* op, const Tensor& x, const OptionalTensor& index,
                      const OptionalSize& num_groups, const OptionalTensor& ptr,
                      const OptionalTensor& order);

// Source rows to groups: the exact sum of the members, times `weights` or where `ties` are set, or
// else their `mean`. An empty group gives 0.
Tensor collect(const Tensor& x, int64_t form, const OptionalTensor& list,
               const OptionalTensor& order, c10::SymInt num_groups, const OptionalTensor& weights,
               const OptionalTensor& ties, bool mean, ScalarType dtype);

// Groups to `num_rows` source rows: the adjoint of collect(), with `shares` first divided by
// `counts`, which goes by group and comes only with `ties`.
Tensor spread(const Tensor& shares, int64_t form, const OptionalTensor& list,
              const OptionalTensor& order, c10::SymInt num_rows, const OptionalTensor& weights,
              const OptionalTensor& ties, const OptionalTensor& counts, bool mean,
              ScalarType dtype);

// For clouds: spread() of two tensors, each to its own ties, added.
Tensor spread_both(const Tensor& lowest, const Tensor& highest, const OptionalTensor& mask,
                   const Tensor& lowest_ties, const Tensor& highest_ties, ScalarType dtype);

// To weights of that `shape`: shares * (x - center), added over the dimensions that the weights
// lack. `shares` and `center` go by group, and `x` by source row.
Tensor dots(const Tensor& shares, const Tensor& x, int64_t form, const OptionalTensor& list,
            const OptionalTensor& order, const OptionalTensor& center, c10::SymIntArrayRef shape,
            ScalarType dtype);

// x / divisors, or else x / count, and 0 where that is 0 or the count negative. `divisors` has the
// rank of x, and broadcasts to it.
Tensor quotient(const Tensor& x, const OptionalTensor& divisors, c10::SymInt count,
                ScalarType dtype);

// A grouped "min" or "max", its ties, and how many each result has. With `first`, only the lowest
// source row ties, and its number comes in place of the count. Members of no group have any ties.
TensorTriple extremes(const Tensor& x, int64_t form, const OptionalTensor& list,
                      const OptionalTensor& order, c10::SymInt num_groups, std::string_view reduce,
                      const at::Scalar& fill, OptionalType dtype, bool first);

// For clouds: the ties and their counts, for a minimum or maximum `end` that is known.
TensorPair find_ties(const Tensor& points, const OptionalTensor& mask, const Tensor& end);

// Which points of [..., N, C] these arguments of mean() keep, as a bool [..., N].
Tensor kept(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
            bool skip_nonfinite);

// Two weighted means that also give their result rounded to float64, with NaN for `fill`.
TensorPair precise_mean(const Tensor& points, const OptionalTensor& lengths,
                        const OptionalTensor& mask, const Tensor& weights, bool skip_nonfinite,
                        bool keepdim, const OptionalScalar& fill, OptionalType dtype);

TensorPair precise_group_mean(const Tensor& x, int64_t form, const OptionalTensor& list,
                              const OptionalTensor& order, c10::SymInt num_groups,
                              const Tensor& weights, const at::Scalar& fill, OptionalType dtype);

// Of [N, C] rows or clouds. Each source row gets the sum over its members of
// weight * ((x - center) @ (matrix + matrixᵀ) + shift). `weights` has one entry for each member.
// The other three go by group and are float64, with a C×C matrix for each.
Tensor transform(const Tensor& x, int64_t form, const OptionalTensor& list,
                 const OptionalTensor& order, const OptionalTensor& weights, const Tensor& center,
                 const Tensor& matrix, const OptionalTensor& shift, ScalarType dtype);

// For each member, with d = x - center: d · (matrix @ d + shift) + constant. Arguments are as in
// transform(), and `constant` has one entry for each group.
Tensor quadratic(const Tensor& x, int64_t form, const OptionalTensor& list,
                 const OptionalTensor& order, const Tensor& center, const Tensor& matrix,
                 const OptionalTensor& shift, const OptionalTensor& constant, ScalarType dtype);

// normalize(), and which points are kept and lie at the radius, as a bool [..., N].
FourTensors marked_normalize(const Tensor& points, const OptionalTensor& lengths,
                             const OptionalTensor& mask, bool skip_nonfinite);

// The same for float16 points. Its radius is float32, and so is finite where float16 overflows.
FourTensors wide_normalize(const Tensor& points, const OptionalTensor& lengths,
                           const OptionalTensor& mask, bool skip_nonfinite);

// For clouds: (points - center) / radius + pulls * scaled + shift, and 0 where the mask is false. A
// radius of 0 counts as 1. `scaled` has the points' type, and so has `radius` [...], unless it is
// float32. `pulls` [..., N] and the two [..., C] are float32 or float64, and no narrower than that.
Tensor rescale(const Tensor& points, const OptionalTensor& mask, const Tensor& center,
               const Tensor& radius, const Tensor& pulls, const Tensor& scaled,
               const OptionalTensor& shift);

// voxelize(), and the points in each voxel. To find them from `ptr` takes a tenth of a small call.
FiveTensors counted_voxelize(const Tensor& points, at::ArrayRef<double> size,
                             const OptionalTensor& batch, const OptionalTensor& origin);

// The squared distance in float64 of each row of [N, C] from its group's `center`, or 0.
Tensor squared_distances(const Tensor& x, const Tensor& index, const Tensor& center);

// `nearest` has a row of each group at its least distance. This gives the lexicographically
// smallest of the rows at that distance, and the lowest of equal ones.
Tensor break_ties(const Tensor& x, const Tensor& index, const Tensor& distances,
                  const Tensor& nearest);

// softmax * (x - the group's sum of softmax * x): the derivative of a softmax in both directions.
Tensor softmax_slope(const Tensor& x, const Tensor& softmax, int64_t form,
                     const OptionalTensor& list, c10::SymInt num_groups);

// The strict operators serve the layers in torch_reduce/compat. They follow two conventions of
// other libraries, each of which would otherwise cost a pass: a negative entry of an index is an
// error, and the row number of an empty group's extreme is N. Only eager calls use them, so no
// saved model holds them, and they have no rules for vmap or ONNX.

Tensor strict_scatter(const Tensor& x, const Tensor& index, c10::SymInt num_groups,
                      std::string_view reduce, OptionalType dtype);

Tensor strict_gather(const Tensor& x, const Tensor& index);

// group_min() or group_max(), as `reduce` says.
TensorPair strict_group_extreme(const Tensor& x, const OptionalTensor& index,
                                OptionalSize num_groups, const OptionalTensor& ptr,
                                std::string_view reduce);

TensorTriple strict_extremes(const Tensor& x, int64_t form, const OptionalTensor& list,
                             c10::SymInt num_groups, std::string_view reduce, OptionalType dtype,
                             bool first);

Tensor strict_group_softmax(const Tensor& x, const Tensor& index, c10::SymInt num_groups);

}  // namespace reduce::ops
