// The derivatives of the operators on groups. Where a derivative needs more than the result, such
// as the ties or a float64 mean, the call is passed to a private operator that returns both.
#include <torch/library.h>

#include "autograd/weighted_mean.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::segment> kSegment{"reduce::segment"};
constexpr Operator<ops::scatter> kScatter{"reduce::scatter"};
constexpr Operator<ops::group_min> kGroupMin{"reduce::group_min"};
constexpr Operator<ops::group_max> kGroupMax{"reduce::group_max"};
constexpr Operator<ops::strict_scatter> kStrictScatter{"reduce::_strict_scatter"};
constexpr Operator<ops::strict_gather> kStrictGather{"reduce::_strict_gather"};
constexpr Operator<ops::strict_group_extreme> kStrictGroupExtreme{"reduce::_strict_group_extreme"};
constexpr Operator<ops::strict_extremes> kStrictExtremes{"reduce::_strict_extremes"};

struct WeightedGroupsRule {
  static constexpr const char* kName = "ReduceWeightedGroupsBackward";
  Input x;
  Input weights;
  Linear linear;
  // x_values and precise_mean are defined if the weights need a derivative.
  Tensor x_values;
  Tensor precise_mean;

  auto fields() { return std::tie(x, weights, linear, x_values, precise_mean); }
  WeightedMean mean() const { return {linear, x.shape, x_values, precise_mean}; }

  Tensors backward(const Tensors& gradients) const {
    return mean().backward(both_gradients(gradients), x.type_if_wanted(), weights.type_if_wanted());
  }

  Tensors jvp(const Tensors& outputs) const {
    return mean().jvp(x.tangent, weights.tangent, outputs);
  }
};

struct GatherRule {
  static constexpr const char* kName = "ReduceGatherBackward";
  Input x;
  Tensor index;

  auto fields() { return std::tie(x, index); }

  Tensors backward(const Tensors& gradients) const {
    const Tensor flat_index = index.reshape(-1);
    Shape members_shape = x.shape;
    members_shape[0] = flat_index.sym_size(0);
    const Linear linear{ops::by_index(flat_index, x.shape[0], std::nullopt)};
    return {linear.collect(gradients[0].reshape_symint(members_shape), x.type)};
  }

  Tensors jvp(const Tensors& /*outputs*/) const { return {kGather(x.tangent, index, 0)}; }
};

TensorTriple find_with_ties(const Tensor& x, const ops::Lists& lists, std::string_view reduce,
                            const at::Scalar& fill, OptionalType dtype, bool first) {
  if (lists.is_strict)
    return kStrictExtremes(x, lists.form, lists.list, lists.num_groups, reduce, dtype, first);
  return kExtremes(x, lists.form, lists.list, lists.order, lists.num_groups, reduce, fill, dtype,
                   first);
}

// Returns the extremes and the arg-extremes. Only the arg-extremes get a derivative.
TensorPair find_with_arg_extremes(const Tensor& x, const ops::Lists& lists, std::string_view reduce,
                                  const at::Scalar& fill) {
  const auto [values, ties, indices] =
      find_with_ties(x, lists, reduce, fill, std::nullopt, /*first=*/true);
  return {values, indices};
}

// Attaches to each extreme the derivatives of the mean of its ties. `results` come from
// ops::extremes().
TensorTriple with_rule_of_ties(const Tensor& x, const ops::Lists& lists, bool first,
                               TensorTriple results) {
  const auto& [values, ties, counts] = results;
  const Linear linear{lists.sized_like(values), {}, ties, first ? OptionalTensor() : counts};
  attach(CollectRule{.x = x, .linear = linear}, {values});
  return results;
}

// `run()` calls the operator below autograd.
template <class Run>
Tensor reduce_groups(const Tensor& x, const ops::Lists& lists, std::string_view reduce,
                     const at::Scalar& fill, OptionalType dtype, const OptionalTensor& weights,
                     const Run& run) {
  if (!needs_derivative(x) && !needs_derivative(weights)) return run();
  if (is_extreme(reduce) && !is_given(weights))
    return std::get<0>(find_with_ties(x, lists, reduce, fill, dtype, /*first=*/false));
  const bool is_mean = reduce == "mean";
  if (is_mean && needs_derivative(weights))
    return std::get<0>(kPreciseGroupMean(x, lists.form, lists.list, lists.order, lists.num_groups,
                                         *weights, fill, dtype));
  Tensor result = run();
  if (is_mean && is_given(weights)) {
    attach(WeightedGroupsRule{x, weights, {lists.sized_like(result), weights}}, {result});
  } else {
    const Linear linear{lists.sized_like(result), weights, {}, {}, is_mean};
    attach(CollectRule{x, weights, linear, for_sake_of(weights, x)}, {result});
  }
  return result;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor segment(c10::DispatchKeySet keys, const Tensor& x, const Tensor& ptr,
               std::string_view reduce, const OptionalTensor& order, const at::Scalar& fill,
               OptionalType dtype, const OptionalTensor& weights) {
  return reduce_groups(
      x, ops::by_ptr(ptr, order), canonical_name(reduce), fill, dtype, weights,
      [&] { return kSegment.below_autograd(keys, x, ptr, reduce, order, fill, dtype, weights); });
}

Tensor scatter(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index,
               c10::SymInt num_groups, std::string_view reduce, const at::Scalar& fill,
               OptionalType dtype, const OptionalTensor& order, const OptionalTensor& weights) {
  return reduce_groups(x, ops::by_index(index, num_groups, order), canonical_name(reduce), fill,
                       dtype, weights, [&] {
                         return kScatter.below_autograd(keys, x, index, num_groups, reduce, fill,
                                                        dtype, order, weights);
                       });
}

Tensor strict_scatter(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index,
                      c10::SymInt num_groups, std::string_view reduce, OptionalType dtype) {
  const ops::Lists lists = ops::strictly(ops::by_index(index, num_groups, std::nullopt));
  return reduce_groups(x, lists, reduce, 0, dtype, std::nullopt, [&] {
    return kStrictScatter.below_autograd(keys, x, index, num_groups, reduce, dtype);
  });
}

TensorPair precise_group_mean(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                              const OptionalTensor& list, const OptionalTensor& order,
                              c10::SymInt num_groups, const Tensor& weights, const at::Scalar& fill,
                              OptionalType dtype) {
  const auto [mean, precise] = kPreciseGroupMean.below_autograd(keys, x, form, list, order,
                                                                num_groups, weights, fill, dtype);
  const Linear linear{ops::Lists{form, list, order}.sized_like(mean), weights};
  attach(WeightedGroupsRule{x, weights, linear, x, precise}, {mean, precise});
  return {mean, precise};
}

TensorTriple extremes(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                      const OptionalTensor& list, const OptionalTensor& order,
                      c10::SymInt num_groups, std::string_view reduce, const at::Scalar& fill,
                      OptionalType dtype, bool first) {
  return with_rule_of_ties(
      x, {form, list, order}, first,
      kExtremes.below_autograd(keys, x, form, list, order, num_groups, reduce, fill, dtype, first));
}

TensorTriple strict_extremes(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                             const OptionalTensor& list, c10::SymInt num_groups,
                             std::string_view reduce, OptionalType dtype, bool first) {
  return with_rule_of_ties(
      x, {form, list}, first,
      kStrictExtremes.below_autograd(keys, x, form, list, num_groups, reduce, dtype, first));
}

template <bool kIsMaximum>
TensorPair group_extreme(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& index,
                         OptionalSize num_groups, const OptionalTensor& ptr,
                         const OptionalTensor& order, const at::Scalar& fill) {
  if (!needs_derivative(x)) {
    return kIsMaximum ? kGroupMax.below_autograd(keys, x, index, num_groups, ptr, order, fill)
                      : kGroupMin.below_autograd(keys, x, index, num_groups, ptr, order, fill);
  }
  const ops::Lists lists = ops::by_index_or_ptr(kIsMaximum ? "group_max" : "group_min", x, index,
                                                num_groups, ptr, order);
  return find_with_arg_extremes(x, lists, kIsMaximum ? "max" : "min", fill);
}

TensorPair strict_group_extreme(c10::DispatchKeySet keys, const Tensor& x,
                                const OptionalTensor& index, OptionalSize num_groups,
                                const OptionalTensor& ptr, std::string_view reduce) {
  if (!needs_derivative(x))
    return kStrictGroupExtreme.below_autograd(keys, x, index, num_groups, ptr, reduce);
  const ops::Lists lists =
      ops::by_index_or_ptr("_strict_group_extreme", x, index, num_groups, ptr, std::nullopt);
  return find_with_arg_extremes(x, ops::strictly(lists), reduce, 0);
}

// NOLINTEND(performance-unnecessary-value-param)

Tensor gather(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index,
              const at::Scalar& fill) {
  Tensor result = kGather.below_autograd(keys, x, index, fill);
  attach(GatherRule{x, index}, {result});
  return result;
}

Tensor strict_gather(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index) {
  Tensor result = kStrictGather.below_autograd(keys, x, index);
  attach(GatherRule{x, index}, {result});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("segment", &segment);
  library.impl("scatter", &scatter);
  library.impl("gather", &gather);
  library.impl("group_min", &group_extreme<false>);
  library.impl("group_max", &group_extreme<true>);
  library.impl("_extremes", &extremes);
  library.impl("_precise_group_mean", &precise_group_mean);
  library.impl("_strict_scatter", &strict_scatter);
  library.impl("_strict_gather", &strict_gather);
  library.impl("_strict_group_extreme", &strict_group_extreme);
  library.impl("_strict_extremes", &strict_extremes);
}

}  // namespace reduce::autograd
