// Lets the autograd kernel of mean use the rules for sums and means over dimensions.
#pragma once

#include "autograd/rule.h"

namespace reduce::autograd {

inline constexpr Operator<ops::mean> kMean{"reduce::mean"};

// Attaches derivatives to `result`, which is the sum or mean of `x` over `dim`. The operator has
// already checked `dim`.
void attach_over_dims(const Tensor& x, const Tensor& result, at::OptionalIntArrayRef dim,
                      bool is_mean);

}  // namespace reduce::autograd
