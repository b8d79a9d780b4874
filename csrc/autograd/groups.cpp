// The derivatives of segment and scatter.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "autograd/rule.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::segment> kSegment{"reduce::segment"};
constexpr Operator<ops::scatter> kScatter{"reduce::scatter"};

// Members are the rows of x, or of x[order]. The saved tensors are x (for min and max), ptr or
// index, and order.
class GroupRule final : public Rule {
 public:
  GroupRule(bool by_offsets, const Tensor& x, std::string_view reduce, const Tensor& result)
      : by_offsets_(by_offsets),
        reduce_(reduce),
        rows_(x.sym_size(0)),
        groups_(result.sym_size(0)),
        input_(x.scalar_type()),
        working_(working_type(input_, result.scalar_type())) {}

  static bool picks_values(std::string_view reduce) { return reduce == "min" || reduce == "max"; }

  Tensors backward(const Tensors& saved, const Tensors& gradients) const override {
    const Tensor places = places_of(saved);
    Tensor gradient = gradients[0].to(working_);
    Tensor members;
    if (picks_values(reduce_)) {
      const Tensor ties = ties_of(saved, places);
      members = at::where(ties, spread(gradient.div(count(saved, ties)), places), 0);
    } else {
      if (reduce_ == "mean") {
        std::vector<c10::SymInt> shape(gradient.dim(), 1);
        shape[0] = places.sym_size(0);
        gradient = gradient.div(count(saved, places.new_ones({}).expand_symint(shape)));
      }
      members = spread(gradient, places);
    }
    if (!saved[2].defined()) return {members};
    return {kScatter->call(members, saved[2], rows_, "sum", 0, input_)};
  }

  Tensors jvp(const Tensors& saved, const Tensors& tangents) const override {
    const Tensor members = members_of(saved, tangents[0]);
    if (!picks_values(reduce_)) return {combine(saved, members, reduce_, working_)};
    const Tensor ties = ties_of(saved, places_of(saved));
    return {combine(saved, at::where(ties, members, 0), "sum", working_).div(count(saved, ties))};
  }

 private:
  static Tensor members_of(const Tensors& saved, const Tensor& x) {
    return saved[2].defined() ? x.index_select(0, saved[2]) : x;
  }

  Tensor combine(const Tensors& saved, const Tensor& members, std::string_view reduce,
                 OptionalType type) const {
    if (by_offsets_) return kSegment->call(members, saved[1], reduce, std::nullopt, 0, type);
    return kScatter->call(members, saved[1], groups_, reduce, 0, type);
  }

  // At least 1, so that it can divide.
  Tensor count(const Tensors& saved, const Tensor& flags) const {
    return combine(saved, flags, "sum", std::nullopt).clamp_min(1);
  }

  // Each member's group plus 1. A member of no group has 0, or the number of groups plus 1.
  Tensor places_of(const Tensors& saved) const {
    const Tensor list = saved[1].to(at::kLong);
    if (!by_offsets_) return list.clamp_min(-1).add(1);
    const c10::SymInt members = saved[2].defined() ? saved[2].sym_size(0) : rows_;
    return at::searchsorted(list.contiguous(), at::arange(members, list.options()),
                            /*out_int32=*/false, /*right=*/true);
  }

  // Gives each member its group's row, or zeros.
  static Tensor spread(const Tensor& groups, const Tensor& places) {
    std::vector<c10::SymInt> shape = groups.sym_sizes().vec();
    shape[0] = 1;
    const Tensor zeros = groups.new_zeros_symint(shape);
    return at::cat({zeros, groups, zeros}).index_select(0, places);
  }

  // The values that equal their group's result. A member of no group gets a zero gradient anyway.
  Tensor ties_of(const Tensors& saved, const Tensor& places) const {
    const Tensor members = members_of(saved, saved[0].detach());
    return kTies->call(members, spread(combine(saved, members, reduce_, std::nullopt), places));
  }

  bool by_offsets_;
  std::string reduce_;
  c10::SymInt rows_;
  c10::SymInt groups_;
  ScalarType input_;
  ScalarType working_;
};

Tensor with_derivatives(const Tensor& result, bool by_offsets, const Tensor& x, const Tensor& list,
                        const OptionalTensor& order, std::string_view reduce) {
  if (!needs_derivative(x)) return result;
  attach(by_offsets ? "ReduceSegmentBackward" : "ReduceScatterBackward",
         std::make_shared<GroupRule>(by_offsets, x, reduce, result), {x},
         {GroupRule::picks_values(reduce) ? x : Tensor(), list, order}, {result});
  return result;
}

Tensor segment(c10::DispatchKeySet keys, const Tensor& x, const Tensor& ptr,
               std::string_view reduce, const OptionalTensor& order, const at::Scalar& fill,
               OptionalType dtype) {
  const Tensor result = kSegment.below_autograd(keys, x, ptr, reduce, order, fill, dtype);
  return with_derivatives(result, /*by_offsets=*/true, x, ptr, order, reduce);
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signature.
Tensor scatter(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index,
               c10::SymInt num_groups, std::string_view reduce, const at::Scalar& fill,
               OptionalType dtype) {
  const Tensor result = kScatter.below_autograd(keys, x, index, num_groups, reduce, fill, dtype);
  return with_derivatives(result, /*by_offsets=*/false, x, index, std::nullopt, reduce);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("segment", TORCH_FN(segment));
  library.impl("scatter", TORCH_FN(scatter));
}

}  // namespace reduce::autograd
