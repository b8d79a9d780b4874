// The derivatives of group_softmax. Its Jacobian is symmetric, so one operator serves both modes.
#include <torch/library.h>

#include "autograd/linear.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::group_softmax> kSoftmax{"reduce::group_softmax"};
constexpr Operator<ops::softmax_slope> kSoftmaxSlope{"reduce::_softmax_slope"};

// Both rules save the list and the softmax, with the form as their option and the number of groups
// as their size. The slope's also saves its x.
struct Softmax {
  explicit Softmax(const Saved& saved)
      : linear{{saved.options[0], saved.tensors[0], std::nullopt, saved.shapes.back()[0]}},
        shares(saved.tensors[1]) {}

  Linear linear;
  Tensor shares;

  Tensor slope(const Tensor& x) const {
    return kSoftmaxSlope->call(x, shares, linear.lists.form, linear.lists.list,
                               linear.lists.num_groups);
  }

  // Gives each member its group's sum of a * b.
  Tensor dot(const Tensor& a, const Tensor& b) const {
    const Tensor sums = linear.weighted_by(b).collect(a, working_type(a.scalar_type()));
    return linear.spread(sums, a.sym_sizes(), a.scalar_type());
  }
};

constexpr Rule kSoftmaxRule{
    "ReduceSoftmaxBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      return {Softmax(saved).slope(gradients[0])};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& /*outputs*/) -> Tensors {
      return {Softmax(saved).slope(tangents[0])};
    }};

// Its inputs are x and the softmax.
constexpr Rule kSlopeRule{
    "ReduceSoftmaxSlopeBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const Softmax softmax(saved);
      const Tensor& x = saved.tensors[2];
      Tensors results(2);
      if (saved.wanted[0]) results[0] = softmax.slope(gradients[0]);
      if (!saved.wanted[1]) return results;
      results[1] = gradients[0]
                       .mul(x.sub(softmax.dot(x, softmax.shares)))
                       .sub(x.mul(softmax.dot(gradients[0], softmax.shares)));
      return results;
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& /*outputs*/) -> Tensors {
      const Softmax softmax(saved);
      const Tensor& x = saved.tensors[2];
      const Tensor own = tangents[0].defined() ? softmax.slope(tangents[0]) : Tensor();
      if (!tangents[1].defined()) return {own};
      return {plus(own, tangents[1]
                            .mul(x.sub(softmax.dot(x, softmax.shares)))
                            .sub(softmax.shares.mul(softmax.dot(x, tangents[1]))))};
    }};

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor group_softmax(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& index,
                     OptionalSize num_groups, const OptionalTensor& ptr) {
  Tensor result = kSoftmax.below_autograd(keys, x, index, num_groups, ptr);
  const ops::Lists lists =
      ops::by_index_or_ptr("group_softmax", x, index, num_groups, ptr, std::nullopt);
  attach(kSoftmaxRule, {x}, {result}, {lists.list, result}, {lists.form}, {lists.num_groups});
  return result;
}

Tensor softmax_slope(c10::DispatchKeySet keys, const Tensor& x, const Tensor& softmax, int64_t form,
                     const OptionalTensor& list, c10::SymInt num_groups) {
  Tensor result = kSoftmaxSlope.below_autograd(keys, x, softmax, form, list, num_groups);
  attach(kSlopeRule, {x, softmax}, {result}, {list, softmax, x}, {form}, {num_groups});
  return result;
}

// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("group_softmax", TORCH_FN(group_softmax));
  library.impl("_softmax_slope", TORCH_FN(softmax_slope));
}

}  // namespace reduce::autograd
