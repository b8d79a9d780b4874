// The derivatives of the operators on groups. Where a derivative needs more than the result, the
// operator hands the call to a private one that finds both.
#include <torch/library.h>

#include "autograd/weighted_mean.h"

namespace reduce::autograd {
namespace {

constexpr Operator<ops::segment> kSegment{"reduce::segment"};
constexpr Operator<ops::scatter> kScatter{"reduce::scatter"};
constexpr Operator<ops::group_min> kGroupMin{"reduce::group_min"};
constexpr Operator<ops::group_max> kGroupMax{"reduce::group_max"};

WeightedMean weighted_groups(const Saved& saved, const Tensor& groups) {
  return {Linear::from(saved, groups.sym_sizes()), saved.shapes[0], saved.tensors[Linear::kTensors],
          saved.tensors[Linear::kTensors + 1]};
}

// Its inputs are the rows and the weights. For the sake of those it saves the rows and the mean.
constexpr Rule kWeightedGroupsRule{
    "ReduceWeightedGroupsBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const Tensor gradient = both_gradients(gradients);
      return weighted_groups(saved, gradient)
          .backward(gradient, type_if_wanted(saved, 0), type_if_wanted(saved, 1));
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) {
      return weighted_groups(saved, outputs[0]).jvp(tangents[0], tangents[1], outputs);
    }};

// It saves the index.
constexpr Rule kGatherRule{
    "ReduceGatherBackward",
    [](const Saved& saved, const Tensors& gradients) -> Tensors {
      const Tensor index = saved.tensors[0].reshape(-1);
      std::vector<c10::SymInt> shape = saved.shapes[0];
      const Linear linear{
          ops::by_index(index, std::exchange(shape[0], index.sym_size(0)), std::nullopt)};
      return {linear.collect(gradients[0].reshape_symint(shape), saved.types[0])};
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& /*outputs*/) -> Tensors {
      return {kGather->call(tangents[0], saved.tensors[0], 0)};
    }};

TensorTriple find_with_ties(const Tensor& x, const ops::Lists& lists, std::string_view reduce,
                            const at::Scalar& fill, OptionalType dtype, bool first) {
  return kExtremes->call(x, lists.form, lists.list, lists.order, lists.num_groups, reduce, fill,
                         dtype, first);
}

// `run()` is the operator itself.
template <class Run>
Tensor reduce_groups(const Tensor& x, const ops::Lists& lists, std::string_view reduce,
                     const at::Scalar& fill, OptionalType dtype, const OptionalTensor& weights,
                     const Run& run) {
  if (!needs_derivative(x) && !needs_derivative(weights)) return run();
  if (is_end(reduce) && !is_given(weights))
    return std::get<0>(find_with_ties(x, lists, reduce, fill, dtype, /*first=*/false));
  const bool is_mean = reduce == "mean";
  if (is_mean && needs_derivative(weights))
    return std::get<0>(kPreciseGroupMean->call(x, lists.form, lists.list, lists.order,
                                               lists.num_groups, *weights, fill, dtype));
  Tensor result = run();
  const bool by_weight = is_mean && is_given(weights);
  Linear{lists, weights, {}, {}, is_mean && !by_weight}.attach_with(
      by_weight ? kWeightedGroupsRule : kCollectRule, {x, weights}, {result},
      for_sake_of(weights, x));
  return result;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor segment(c10::DispatchKeySet keys, const Tensor& x, const Tensor& ptr,
               std::string_view reduce, const OptionalTensor& order, const at::Scalar& fill,
               OptionalType dtype, const OptionalTensor& weights) {
  return reduce_groups(x, ops::by_ptr(ptr, order), usual_name(reduce), fill, dtype, weights, [&] {
    return kSegment.below_autograd(keys, x, ptr, reduce, order, fill, dtype, weights);
  });
}

Tensor scatter(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index,
               c10::SymInt num_groups, std::string_view reduce, const at::Scalar& fill,
               OptionalType dtype, const OptionalTensor& order, const OptionalTensor& weights) {
  return reduce_groups(x, ops::by_index(index, num_groups, order), usual_name(reduce), fill, dtype,
                       weights, [&] {
                         return kScatter.below_autograd(keys, x, index, num_groups, reduce, fill,
                                                        dtype, order, weights);
                       });
}

TensorPair precise_group_mean(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                              const OptionalTensor& list, const OptionalTensor& order,
                              c10::SymInt num_groups, const Tensor& weights, const at::Scalar& fill,
                              OptionalType dtype) {
  const auto [mean, precise] = kPreciseGroupMean.below_autograd(keys, x, form, list, order,
                                                                num_groups, weights, fill, dtype);
  Linear{{form, list, order}, weights}.attach_with(kWeightedGroupsRule, {x, weights},
                                                   {mean, precise}, x, precise);
  return {mean, precise};
}

TensorTriple extremes(c10::DispatchKeySet keys, const Tensor& x, int64_t form,
                      const OptionalTensor& list, const OptionalTensor& order,
                      c10::SymInt num_groups, std::string_view reduce, const at::Scalar& fill,
                      OptionalType dtype, bool first) {
  const auto [values, ties, counts] =
      kExtremes.below_autograd(keys, x, form, list, order, num_groups, reduce, fill, dtype, first);
  Linear{{form, list, order}, {}, ties, first ? OptionalTensor() : counts}.attach_with(
      kCollectRule, {x, std::nullopt}, {values});
  return {values, ties, counts};
}

template <bool kIsMaximum>
TensorPair pick(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& index,
                OptionalSize num_groups, const OptionalTensor& ptr, const OptionalTensor& order,
                const at::Scalar& fill) {
  if (!needs_derivative(x)) {
    return kIsMaximum ? kGroupMax.below_autograd(keys, x, index, num_groups, ptr, order, fill)
                      : kGroupMin.below_autograd(keys, x, index, num_groups, ptr, order, fill);
  }
  const ops::Lists lists = ops::by_index_or_ptr(kIsMaximum ? "group_max" : "group_min", x, index,
                                                num_groups, ptr, order);
  const auto [values, ties, indices] =
      find_with_ties(x, lists, kIsMaximum ? "max" : "min", fill, std::nullopt, /*first=*/true);
  return {values, indices};
}

// NOLINTEND(performance-unnecessary-value-param)

Tensor gather(c10::DispatchKeySet keys, const Tensor& x, const Tensor& index,
              const at::Scalar& fill) {
  Tensor result = kGather.below_autograd(keys, x, index, fill);
  attach(kGatherRule, {x}, {result}, {index});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("segment", TORCH_FN(segment));
  library.impl("scatter", TORCH_FN(scatter));
  library.impl("gather", TORCH_FN(gather));
  library.impl("group_min", TORCH_FN(pick<false>));
  library.impl("group_max", TORCH_FN(pick<true>));
  library.impl("_extremes", TORCH_FN(extremes));
  library.impl("_precise_group_mean", TORCH_FN(precise_group_mean));
}

}  // namespace reduce::autograd
