#pragma once

#include "autograd/rule.h"

namespace reduce::autograd {

inline constexpr Operator<ops::mean> kMean{"reduce::mean"};

// Gives the sum or mean of `x` over `dim`, which has been checked, its derivatives.
void attach_over_dims(const Tensor& x, const Tensor& result, at::OptionalIntArrayRef dim,
                      bool is_mean);

}  // namespace reduce::autograd
