// Presents rows of any shape and strides as the [N, C] matrices that kernels read.
#pragma once

#include <ATen/TensorUtils.h>

#include <algorithm>
#include <numeric>

#include "ops/call.h"

namespace reduce::ops {

// Fills contiguous `groups` from `rows`, which is [N, C] or [N].
using MatrixReduction = c10::function_ref<void(const Tensor& rows, const Tensor& groups)>;

// A view that does not flatten to a matrix is copied in pieces. A piece of up to this size is never
// split further.
inline constexpr int64_t kMinCopyBytes = int64_t{2} << 20;
// Each piece costs a pass over the index, so a large input is split into only about this many.
inline constexpr int64_t kCopiedPieces = 16;

// The dimensions of `x`, with the dimensions from `first` on sorted by decreasing stride.
inline c10::DimVector dims_by_stride(const Tensor& x, int64_t first) {
  c10::DimVector dims(x.dim());
  std::iota(dims.begin(), dims.end(), 0);
  std::stable_sort(dims.begin() + first, dims.end(),
                   [&](int64_t a, int64_t b) { return x.stride(a) > x.stride(b); });
  return dims;
}

inline bool flattens_in_place(const Tensor& x) {
  const c10::DimVector matrix{x.size(0), c10::multiply_integers(x.sizes().slice(1))};
  return at::detail::computeStride(x.sizes(), x.strides(), matrix).has_value();
}

// Halves the outermost dimension of a row until each piece either flattens without a copy or is
// small enough to copy, and reduces each piece.
inline void reduce_in_pieces(const Tensor& x, const Tensor& result, int64_t copy_bytes,
                             MatrixReduction reduce) {
  if (!flattens_in_place(x) && x.numel() > copy_bytes / x.element_size()) {
    int64_t dim = 1;
    while (x.size(dim) == 1) ++dim;
    const std::vector<Tensor> halves = x.chunk(2, dim);
    const std::vector<Tensor> results = result.chunk(2, dim);
    for (int i = 0; i < 2; ++i) reduce_in_pieces(halves[i], results[i], copy_bytes, reduce);
    return;
  }
  if (result.is_contiguous()) return reduce(x.flatten(1), result);
  const Tensor groups = at::empty(result.sizes(), result.options());
  reduce(x.flatten(1), groups);
  result.copy_(groups);
}

// Fills a contiguous `result`, [G, ...], from `x`, [N, ...], by calling `reduce` on one or more
// matrices that together hold the columns of `x`.
inline void for_each_matrix(const Tensor& x, const Tensor& result, MatrixReduction reduce) {
  if (x.dim() <= 2) return reduce(x, result);
  if (flattens_in_place(x)) return reduce(x.flatten(1), result);
  // A channels-last row does flatten once its dimensions are sorted by stride.
  const c10::DimVector dims = dims_by_stride(x, 1);
  const int64_t copy_bytes = std::max(kMinCopyBytes, x.numel() / kCopiedPieces * x.element_size());
  reduce_in_pieces(x.permute(dims), result.permute(dims), copy_bytes, reduce);
}

}  // namespace reduce::ops
