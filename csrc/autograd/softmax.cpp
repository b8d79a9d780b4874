// The derivatives of group_softmax. Its Jacobian is symmetric, so one operator serves both modes.
#include <torch/library.h>

#include "autograd/linear.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::group_softmax> kSoftmax{"reduce::group_softmax"};
constexpr Operator<ops::strict_group_softmax> kStrictSoftmax{"reduce::_strict_group_softmax"};
constexpr Operator<ops::softmax_slope> kSoftmaxSlope{"reduce::_softmax_slope"};

// A softmax's grouping and its result.
struct Softmax {
  Linear linear;
  Tensor shares;

  auto fields() { return std::tie(linear, shares); }

  Tensor slope(const Tensor& x) const {
    return kSoftmaxSlope(x, shares, linear.lists.form, linear.lists.list, linear.lists.num_groups);
  }

  // Gives each member its group's sum of a * b.
  Tensor dot(const Tensor& a, const Tensor& b) const {
    const Tensor sums = linear.weighted_by(b).collect(a, working_type(a.scalar_type()));
    return linear.spread(sums, a.sym_sizes(), a.scalar_type());
  }
};

struct SoftmaxRule {
  static constexpr const char* kName = "ReduceSoftmaxBackward";
  Input x;
  Softmax softmax;

  auto fields() { return std::tie(x, softmax); }
  Tensors backward(const Tensors& gradients) const { return {softmax.slope(gradients[0])}; }
  Tensors jvp(const Tensors& /*outputs*/) const { return {softmax.slope(x.tangent)}; }
};

struct SlopeRule {
  static constexpr const char* kName = "ReduceSoftmaxSlopeBackward";
  Input x;
  Input shares;
  Softmax softmax;
  Tensor x_values;

  auto fields() { return std::tie(x, shares, softmax, x_values); }

  Tensor x_less_its_mean() const { return x_values.sub(softmax.dot(x_values, softmax.shares)); }

  Tensors backward(const Tensors& gradients) const {
    const Tensor& gradient = gradients[0];
    Tensors results(2);
    if (x.is_wanted) results[0] = softmax.slope(gradient);
    if (shares.is_wanted)
      results[1] =
          gradient.mul(x_less_its_mean()).sub(x_values.mul(softmax.dot(gradient, softmax.shares)));
    return results;
  }

  Tensors jvp(const Tensors& /*outputs*/) const {
    const Tensor from_x = x.tangent.defined() ? softmax.slope(x.tangent) : Tensor();
    if (!shares.tangent.defined()) return {from_x};
    return {plus(from_x, shares.tangent.mul(x_less_its_mean())
                             .sub(softmax.shares.mul(softmax.dot(x_values, shares.tangent))))};
  }
};

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor group_softmax(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& index,
                     OptionalSize num_groups, const OptionalTensor& ptr) {
  Tensor result = kSoftmax.below_autograd(keys, x, index, num_groups, ptr);
  const ops::Lists lists =
      ops::by_index_or_ptr("group_softmax", x, index, num_groups, ptr, std::nullopt);
  attach(SoftmaxRule{x, {{lists}, result}}, {result});
  return result;
}

Tensor strict_group_softmax(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index,
                            c10::SymInt num_groups) {
  Tensor result = kStrictSoftmax.below_autograd(keys, x, index, num_groups);
  attach(SoftmaxRule{x, {{ops::by_index(index, num_groups, std::nullopt)}, result}}, {result});
  return result;
}

Tensor softmax_slope(c10::DispatchKeySet keys, const Tensor& x, const Tensor& softmax, int64_t form,
                     const OptionalTensor& list, c10::SymInt num_groups) {
  Tensor result = kSoftmaxSlope.below_autograd(keys, x, softmax, form, list, num_groups);
  const Linear linear{{form, list, std::nullopt, num_groups}};
  attach(SlopeRule{x, softmax, {linear, softmax}, x}, {result});
  return result;
}

// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("group_softmax", &group_softmax);
  library.impl("_strict_group_softmax", &strict_group_softmax);
  library.impl("_softmax_slope", &softmax_slope);
}

}  // namespace reduce::autograd
