// The derivatives of collect, spread, dots and quotient.
#include "autograd/linear.h"

#include <torch/library.h>

namespace reduce::autograd {

Tensors CollectRule::backward(const Tensors& gradients) const {
  Tensors results(2);
  if (x.is_wanted) results[0] = linear.spread(gradients[0], x.shape, x.type);
  if (weights.is_wanted)
    results[1] = linear.dots(gradients[0], *x_values, weights.shape, weights.type);
  return results;
}

Tensors CollectRule::jvp(const Tensors& outputs) const {
  return {add_parts(
      x.tangent.defined(), weights.tangent.defined(), outputs[0].scalar_type(),
      [&](ScalarType type) { return linear.collect(x.tangent, type); },
      [&](ScalarType type) {
        return linear.weighted_by(weights.tangent).collect(*x_values, type);
      })};
}

namespace {

struct SpreadRule {
  static constexpr const char* kName = "ReduceSpreadBackward";
  Input shares;
  Input weights;
  Linear linear;
  OptionalTensor share_values;  // if the weights need a derivative

  auto fields() { return std::tie(shares, weights, linear, share_values); }

  Tensors backward(const Tensors& gradients) const {
    Tensors results(2);
    if (shares.is_wanted) results[0] = linear.collect(gradients[0], shares.type);
    if (weights.is_wanted)
      results[1] = linear.dots(*share_values, gradients[0], weights.shape, weights.type);
    return results;
  }

  Tensors jvp(const Tensors& outputs) const {
    const c10::SymIntArrayRef shape = outputs[0].sym_sizes();
    return {add_parts(
        shares.tangent.defined(), weights.tangent.defined(), outputs[0].scalar_type(),
        [&](ScalarType type) { return linear.spread(shares.tangent, shape, type); },
        [&](ScalarType type) {
          return linear.weighted_by(weights.tangent).spread(*share_values, shape, type);
        })};
  }
};

struct DotsRule {
  static constexpr const char* kName = "ReduceDotsBackward";
  Input shares;
  Input x;
  Input center;
  Linear linear;
  Tensor share_values;
  Tensor x_values;
  OptionalTensor center_values;

  auto fields() {
    return std::tie(shares, x, center, linear, share_values, x_values, center_values);
  }

  Tensors backward(const Tensors& gradients) const {
    const Linear weighted = linear.weighted_by(gradients[0]);
    Tensors results(3);
    if (shares.is_wanted) results[0] = weighted.collect(x_values, shares.type);
    if (x.is_wanted) results[1] = weighted.spread(share_values, x.shape, x.type);
    if (!center_values) return results;
    const Tensor negated_total = weighted.total_of(gradients[0], x_values.dim()).neg();
    if (shares.is_wanted)
      results[0] = rounded(results[0].add(times(*center_values, negated_total)), shares.type);
    if (center.is_wanted) results[2] = times(share_values, negated_total);
    return results;
  }

  Tensors jvp(const Tensors& outputs) const {
    const c10::SymIntArrayRef shape = outputs[0].sym_sizes();
    const auto from_shares = [&](ScalarType type) {
      return linear.dots(shares.tangent, x_values, shape, type, center_values);
    };
    const auto from_rows = [&](ScalarType type) {
      const Tensor rows =
          x.tangent.defined() ? x.tangent : x_values.new_zeros({}).expand_as(x_values);
      return linear.dots(share_values, rows, shape, type, center.tangent);
    };
    return {add_parts(shares.tangent.defined(), x.tangent.defined() || center.tangent.defined(),
                      outputs[0].scalar_type(), from_shares, from_rows)};
  }
};

struct QuotientRule {
  static constexpr const char* kName = "ReduceQuotientBackward";
  Input x;
  Input divisors;
  OptionalTensor divisor_values;
  OptionalTensor x_values;  // if the divisors need a derivative
  c10::SymInt count;

  auto fields() { return std::tie(x, divisors, divisor_values, x_values, count); }

  Tensor quotient() const { return divided(*x_values, *divisor_values, at::kDouble); }

  Tensors backward(const Tensors& gradients) const {
    const Tensor grad_x = kQuotient(gradients[0], divisor_values, count, x.type);
    if (!divisors.is_wanted) return {grad_x};
    return {grad_x, summed_products(grad_x, quotient(), divisors.shape, divisors.type).neg()};
  }

  Tensors jvp(const Tensors& outputs) const {
    Tensor numerator = x.tangent;
    if (divisors.tangent.defined())
      numerator = plus(numerator, times(quotient(), divisors.tangent).neg());
    return {kQuotient(numerator, divisor_values, count, outputs[0].scalar_type())};
  }
};

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the signatures.

Tensor collect(c10::DispatchKeySet keys, const Tensor& x, int64_t form, const OptionalTensor& list,
               const OptionalTensor& order, c10::SymInt num_groups, const OptionalTensor& weights,
               const OptionalTensor& ties, bool mean, ScalarType dtype) {
  Tensor result =
      kCollect.below_autograd(keys, x, form, list, order, num_groups, weights, ties, mean, dtype);
  const Linear linear{ops::Lists{form, list, order}.sized_like(result), weights, ties, {}, mean};
  attach(CollectRule{x, weights, linear, for_sake_of(weights, x)}, {result});
  return result;
}

Tensor spread(c10::DispatchKeySet keys, const Tensor& shares, int64_t form,
              const OptionalTensor& list, const OptionalTensor& order, c10::SymInt num_rows,
              const OptionalTensor& weights, const OptionalTensor& ties,
              const OptionalTensor& counts, bool mean, ScalarType dtype) {
  Tensor result = kSpread.below_autograd(keys, shares, form, list, order, num_rows, weights, ties,
                                         counts, mean, dtype);
  const Linear linear{ops::Lists{form, list, order}.sized_like(shares), weights, ties, counts,
                      mean};
  attach(SpreadRule{shares, weights, linear, for_sake_of(weights, shares)}, {result});
  return result;
}

Tensor quotient(c10::DispatchKeySet keys, const Tensor& x, const OptionalTensor& divisors,
                c10::SymInt count, ScalarType dtype) {
  Tensor result = kQuotient.below_autograd(keys, x, divisors, count, dtype);
  attach(QuotientRule{x, divisors, divisors, for_sake_of(divisors, x), count}, {result});
  return result;
}

// NOLINTEND(performance-unnecessary-value-param)

Tensor dots(c10::DispatchKeySet keys, const Tensor& shares, const Tensor& x, int64_t form,
            const OptionalTensor& list, const OptionalTensor& order, const OptionalTensor& center,
            c10::SymIntArrayRef shape, ScalarType dtype) {
  Tensor result = kDots.below_autograd(keys, shares, x, form, list, order, center, shape, dtype);
  const Linear linear{ops::Lists{form, list, order}.sized_like(shares)};
  attach(DotsRule{shares, x, center, linear, shares, x, center}, {result});
  return result;
}

}  // namespace

TORCH_LIBRARY_IMPL(reduce, Autograd, library) {
  library.impl("_collect", &collect);
  library.impl("_spread", &spread);
  library.impl("_dots", &dots);
  library.impl("_quotient", &quotient);
}

}  // namespace reduce::autograd
