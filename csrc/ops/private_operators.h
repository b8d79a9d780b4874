// Declares the private operators, most of which are the building blocks of derivatives. Their
// derivatives are built from the same operators, so every order of derivative is fused and
// reproducible.
//
// Most operators here take a grouping as three arguments: `form`, which is a GroupLayout as an
// integer, `list` and `order`. Each of their tensors has a row for each source row, for each
// member, or for each group. The members are the source rows as `order` gathers them, or simply the
// source rows if there is no `order`. The shapes are:
//
//   form       list                      source rows    members        groups
//   0, clouds  a bool [..., N], or none  [..., N, C]    the same       [..., C]
//   1          ptr                       [N, ...]       [M, ...]       [G, ...]
//   2          index                     [N, ...]       [M, ...]       [G, ...]
//
// Only an index needs `num_groups`. `weights` has a row for each member, and its later dimensions
// may be left off or have size 1. `ties` is uint8, and holds each member's row flattened, with a
// bit for each element.
#pragma once

#include "job/grouping.h"
#include "ops/operators.h"

namespace reduce::ops {

// The arguments that give an operator its grouping.
struct Lists {
  int64_t form;
  OptionalTensor list;
  OptionalTensor order;
  c10::SymInt num_groups = 0;
  bool is_strict = false;  // whether the conventions of the strict operators below apply

  bool is(GroupLayout other) const { return form == static_cast<int64_t>(other); }
  const char* public_name() const { return is(GroupLayout::kIndex) ? "scatter" : "segment"; }

  // The same grouping, with as many groups as `groups` has rows.
  Lists sized_like(const Tensor& groups) const { return {form, list, order, groups.sym_size(0)}; }

  // `order`, with -1 for each member that a negative entry of the index leaves out. The entry of
  // `order` for such a member is not checked, and may be out of range.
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

// The grouping of an operator that takes exactly one of `index` and `ptr`.
Lists by_index_or_ptr(const char* op, const Tensor& x, const OptionalTensor& index,
                      const OptionalSize& num_groups, const OptionalTensor& ptr,
                      const OptionalTensor& order);

// Reduces source rows to groups. Each group gets the exact sum of its members, which are multiplied
// by `weights` or selected by `ties` if either is given. With `mean` it gets their mean instead. An
// empty group gives 0.
Tensor collect(const Tensor& x, int64_t form, const OptionalTensor& list,
               const OptionalTensor& order, c10::SymInt num_groups, const OptionalTensor& weights,
               const OptionalTensor& ties, bool mean, ScalarType dtype);

// The adjoint of collect(): takes `shares`, which has a row for each group, to `num_rows` source
// rows. If `counts` is given, `shares` is first divided by it. `counts` has the shape of `shares`,
// and is allowed only with `ties`.
Tensor spread(const Tensor& shares, int64_t form, const OptionalTensor& list,
              const OptionalTensor& order, c10::SymInt num_rows, const OptionalTensor& weights,
              const OptionalTensor& ties, const OptionalTensor& counts, bool mean,
              ScalarType dtype);

// For clouds: the sum of spread() of `lowest` to `lowest_ties` and of `highest` to `highest_ties`.
Tensor spread_both(const Tensor& lowest, const Tensor& highest, const OptionalTensor& mask,
                   const Tensor& lowest_ties, const Tensor& highest_ties, ScalarType dtype);

// The gradient of collect() with respect to weights of the given `shape`: each member's shares * (x
// - center), summed over the dimensions that the weights lack. `shares` and `center` have a row for
// each group, and `x` holds the source rows.
Tensor dots(const Tensor& shares, const Tensor& x, int64_t form, const OptionalTensor& list,
            const OptionalTensor& order, const OptionalTensor& center, c10::SymIntArrayRef shape,
            ScalarType dtype);

// x / divisors, or x / count if there are no divisors. The result is 0 where the divisor is 0, or
// if `count` is used and is negative. `divisors` has the rank of x, and broadcasts to x.
Tensor quotient(const Tensor& x, const OptionalTensor& divisors, c10::SymInt count,
                ScalarType dtype);

// Returns the "min" or "max" of each group, the tie bits, and the number of ties of each extreme.
// With `first`, only the arg-extreme counts as a tie, and the third result holds its source row in
// place of the count. The tie bits of a member that is in no group are unspecified.
TensorTriple extremes(const Tensor& x, int64_t form, const OptionalTensor& list,
                      const OptionalTensor& order, c10::SymInt num_groups, std::string_view reduce,
                      const at::Scalar& fill, OptionalType dtype, bool first);

// For clouds: the tie bits and the counts of ties, for a minimum or maximum that is already known.
TensorPair find_ties(const Tensor& points, const OptionalTensor& mask, const Tensor& extreme);

// Which points of [..., N, C] these arguments of mean() keep, as a bool [..., N].
Tensor kept(const Tensor& points, const OptionalTensor& lengths, const OptionalTensor& mask,
            bool skip_nonfinite);

// The weighted means of clouds and of groups. The second result of each operator is the same mean
// rounded to float64, with NaN in place of `fill`.
TensorPair precise_mean(const Tensor& points, const OptionalTensor& lengths,
                        const OptionalTensor& mask, const Tensor& weights, bool skip_nonfinite,
                        bool keepdim, const OptionalScalar& fill, OptionalType dtype);

TensorPair precise_group_mean(const Tensor& x, int64_t form, const OptionalTensor& list,
                              const OptionalTensor& order, c10::SymInt num_groups,
                              const Tensor& weights, const at::Scalar& fill, OptionalType dtype);

// `x` is [N, C] rows or [..., N, C] clouds. Each source row gets this sum over the members that
// read it:
//
//   Σ weight * ((x - center) @ (matrix + matrixᵀ) + shift)
//
// `weights` has one entry for each member. `center`, `matrix` and `shift` are float64, and hold a
// row, a C×C matrix and a row for each group.
Tensor transform(const Tensor& x, int64_t form, const OptionalTensor& list,
                 const OptionalTensor& order, const OptionalTensor& weights, const Tensor& center,
                 const Tensor& matrix, const OptionalTensor& shift, ScalarType dtype);

// Gives each member d · (matrix @ d + shift) + constant, where d = x - center. The arguments are as
// in transform(), and `constant` has one entry for each group.
Tensor quadratic(const Tensor& x, int64_t form, const OptionalTensor& list,
                 const OptionalTensor& order, const Tensor& center, const Tensor& matrix,
                 const OptionalTensor& shift, const OptionalTensor& constant, ScalarType dtype);

// The results of normalize(), then a bool [..., N] that marks the kept points that lie at the
// radius.
FourTensors marked_normalize(const Tensor& points, const OptionalTensor& lengths,
                             const OptionalTensor& mask, bool skip_nonfinite);

// marked_normalize() for float16 points, but with a float32 radius, which stays finite where a
// float16 radius would overflow.
FourTensors wide_normalize(const Tensor& points, const OptionalTensor& lengths,
                           const OptionalTensor& mask, bool skip_nonfinite);

// For clouds: (points - center) / radius + pulls * scaled + shift, and 0 where the mask is false. A
// radius of 0 counts as 1. `scaled` has the shape and type of the points. `radius` is [...], and is
// float32 or has the points' type. `pulls` is [..., N], and `center` and `shift` are [..., C].
// These three are all float32 or all float64, and no narrower than the points.
Tensor rescale(const Tensor& points, const OptionalTensor& mask, const Tensor& center,
               const Tensor& radius, const Tensor& pulls, const Tensor& scaled,
               const OptionalTensor& shift);

// The results of voxelize(), then the number of points in each voxel. Computing these counts from
// `ptr` afterwards would take a tenth of the time of a small call.
FiveTensors counted_voxelize(const Tensor& points, at::ArrayRef<double> size,
                             const OptionalTensor& batch, const OptionalTensor& origin);

// The float64 squared distance of each row of `x`, [N, C], from its group's `center`. A row that is
// in no group gets 0.
Tensor squared_distances(const Tensor& x, const Tensor& index, const Tensor& center);

// For each group, `nearest` holds the number of a row at the group's least distance. Among all the
// group's rows at that distance, this operator chooses the lexicographically smallest, and among
// equal rows the lowest row number.
Tensor break_ties(const Tensor& x, const Tensor& index, const Tensor& distances,
                  const Tensor& nearest);

// The operator behind torch_reduce.normals(), and its argument checks.
TensorPair normals(const Tensor& points, c10::SymInt k, std::optional<double> radius,
                   const OptionalTensor& batch, const OptionalTensor& viewpoint);
void check_normals(const Tensor& points, const c10::SymInt& k, std::optional<double> radius,
                   const OptionalTensor& batch, const OptionalTensor& viewpoint);

// softmax * (x - the group's sum of softmax * x). This is the derivative of a softmax in both
// backward and forward mode.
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
