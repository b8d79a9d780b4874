// The derivatives of collect, spread, dots and quotient.
#include "autograd/linear.h"

#include <torch/library.h>

namespace reduce::autograd {

const Rule kCollectRule{
    "ReduceGroupsBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const Linear linear = Linear::from(saved, gradients[0].sym_sizes());
      Tensors results(2);
      if (saved.wanted[0])
        results[0] = linear.spread(gradients[0], saved.shapes[0], saved.types[0]);
      if (saved.wanted[1])
        results[1] = linear.dots(gradients[0], saved.tensors[Linear::kTensors], saved.shapes[1],
                                 saved.types[1]);
      return results;
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const Linear linear = Linear::from(saved, outputs[0].sym_sizes());
      return {add_parts(
          tangents[0].defined(), tangents[1].defined(), outputs[0].scalar_type(),
          [&](int input, ScalarType type) {
            if (input == 0) return linear.collect(tangents[0], type);
            return linear.weighted_by(tangents[1]).collect(saved.tensors[Linear::kTensors], type);
          })};
    }};

namespace {

// Its inputs are the shares and the weights, and it saves the shares for the sake of the weights.
constexpr Rule kSpreadRule{
    "ReduceSpreadBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const Linear linear = Linear::from(saved, saved.shapes[0]);
      Tensors results(2);
      if (saved.wanted[0]) results[0] = linear.collect(gradients[0], saved.types[0]);
      if (saved.wanted[1])
        results[1] = linear.dots(saved.tensors[Linear::kTensors], gradients[0], saved.shapes[1],
                                 saved.types[1]);
      return results;
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const Linear linear = Linear::from(saved, saved.shapes[0]);
      const c10::SymIntArrayRef shape = outputs[0].sym_sizes();
      return {add_parts(tangents[0].defined(), tangents[1].defined(), outputs[0].scalar_type(),
                        [&](int input, ScalarType type) {
                          if (input == 0) return linear.spread(tangents[0], shape, type);
                          return linear.weighted_by(tangents[1])
                              .spread(saved.tensors[Linear::kTensors], shape, type);
                        })};
    }};

// Its inputs are the shares, the rows and the centre, and it saves all three.
constexpr Rule kDotsRule{
    "ReduceDotsBackward",
    [](const Saved& saved, const Tensors& gradients) {
      const Tensor& shares = saved.tensors[Linear::kTensors];
      const Tensor& x = saved.tensors[Linear::kTensors + 1];
      const Tensor& centre = saved.tensors[Linear::kTensors + 2];
      const Linear linear = Linear::from(saved, shares.sym_sizes()).weighted_by(gradients[0]);
      Tensors results(3);
      if (saved.wanted[0]) results[0] = linear.collect(x, saved.types[0]);
      if (saved.wanted[1]) results[1] = linear.spread(shares, saved.shapes[1], saved.types[1]);
      if (!centre.defined()) return results;
      const Tensor negated_total = linear.total_of(gradients[0], x.dim()).neg();
      if (saved.wanted[0])
        results[0] = rounded(results[0].add(times(centre, negated_total)), saved.types[0]);
      if (saved.wanted[2]) results[2] = times(shares, negated_total);
      return results;
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      const Tensor& shares = saved.tensors[Linear::kTensors];
      const Tensor& x = saved.tensors[Linear::kTensors + 1];
      const OptionalTensor centre = saved.given(Linear::kTensors + 2);
      const Linear linear = Linear::from(saved, shares.sym_sizes());
      const c10::SymIntArrayRef shape = outputs[0].sym_sizes();
      const bool rows_move = tangents[1].defined() || tangents[2].defined();
      return {add_parts(tangents[0].defined(), rows_move, outputs[0].scalar_type(),
                        [&](int input, ScalarType type) {
                          if (input == 0) return linear.dots(tangents[0], x, shape, type, centre);
                          const Tensor rows =
                              tangents[1].defined() ? tangents[1] : x.new_zeros({}).expand_as(x);
                          return linear.dots(shares, rows, shape, type, tangents[2]);
                        })};
    }};

// It saves the divisors and, for their sake, x. The count comes after the inputs' shapes.
constexpr Rule kQuotientRule{
    "ReduceQuotientBackward",
    [](const Saved& saved, const Tensors& gradients) {
      Tensors results{
          kQuotient->call(gradients[0], saved.given(0), saved.shapes[2][0], saved.types[0]), {}};
      if (!saved.wanted[1]) return results;
      const Tensor quotient = divided(saved.tensors[1], saved.tensors[0], at::kDouble);
      results[1] = summed_products(results[0], quotient, saved.shapes[1], saved.types[1]).neg();
      return results;
    },
    [](const Saved& saved, const Tensors& tangents, const Tensors& outputs) -> Tensors {
      Tensor moved = tangents[0];
      if (tangents[1].defined())
        moved = plus(
            moved,
            times(divided(saved.tensors[1], saved.tensors[0], at::kDouble), tangents[1]).neg());
      return {kQuotient->call(moved, saved.given(0), saved.shapes[2][0], outputs[0].scalar_type())};
    }};

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor collect(c10::DispatchKeySet keys, const Tensor& x, int64_t form, const OptionalTensor& list,
               const OptionalTensor& order, c10::SymInt num_groups, const OptionalTensor& weights,
               const OptionalTensor& ties, bool mean, ScalarType dtype) {
  Tensor result =
      kCollect.below_autograd(keys, x, form, list, order, num_groups, weights, ties, mean, dtype);
  Linear{{form, list, order}, weights, ties, {}, mean}.attach_with(
      kCollectRule, {x, weights}, {result}, for_sake_of(weights, x));
  return result;
}

Tensor spread(c10::DispatchKeySet keys, const Tensor& shares, int64_t form,
              const OptionalTensor& list, const OptionalTensor& order, c10::SymInt num_rows,
              const OptionalTensor& weights, const OptionalTensor& ties,
              const OptionalTensor& counts, bool mean, ScalarType dtype) {
  Tensor result = kSpread.below_autograd(keys, shares, form, list, order, num_rows, weights, ties,
                                         counts, mean, dtype);
  Linear{{form, list, order}, weights, ties, counts, mean}.attach_with(
      kSpreadRule, {shares, weights}, {result}, for_sake_of(weights, shares));
  return result;
}

Tensor quotient(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& divisors,
                c10::SymInt count, ScalarType dtype) {
  Tensor result = kQuotient.below_autograd(keys, x, divisors, count, dtype);
  attach(kQuotientRule, {x, divisors}, {result}, {divisors, for_sake_of(divisors, x)}, {}, {count});
  return result;
}

// NOLINTEND(performance-unnecessary-value-param)

Tensor dots(c10::DispatchKeySet keys, const Tensor& shares, const Tensor& x, int64_t form,
            const OptionalTensor& list, const OptionalTensor& order, const OptionalTensor& centre,
            c10::SymIntArrayRef shape, ScalarType dtype) {
  Tensor result = kDots.below_autograd(keys, shares, x, form, list, order, centre, shape, dtype);
  Linear{{form, list, order}}.attach_with(kDotsRule, {shares, x, centre}, {result}, shares, x,
                                          centre);
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("_collect", TORCH_FN(collect));
  library.impl("_spread", TORCH_FN(spread));
  library.impl("_dots", TORCH_FN(dots));
  library.impl("_quotient", TORCH_FN(quotient));
}

}  // namespace reduce::autograd
