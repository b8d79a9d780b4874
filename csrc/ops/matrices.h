// Rows of any shape and strides, as the [N, C] matrices that kernels read.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ops/operators.h"

namespace reduce::ops {

// Fills contiguous `groups` from `rows`, which is [N, C] or [N].
using MatrixReduction = c10::function_ref<void(const Tensor& rows, const Tensor& groups)>;

// Fills a contiguous `result`, [G, ...], from `x`, [N, ...], with as few calls as the strides
// allow.
void for_each_matrix(const Tensor& x, const Tensor& result, MatrixReduction reduce);

}  // namespace reduce::ops
