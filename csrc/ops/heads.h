// Lays out weighted rows of any shape as a matrix in which each weight applies to a run of adjacent
// columns. Such a run is a head.
#pragma once

#include <algorithm>
#include <numeric>

#include "ops/call.h"

namespace reduce::ops {

class Heads {
 public:
  // `shape` is the shape of the rows, and `weights` is the shape of their weights. In both, the
  // first `leading` dimensions number the rows. Each later dimension of the weights has the same
  // size as in `shape`, or has size 1, or is left off.
  Heads(at::IntArrayRef shape, at::IntArrayRef weights, int64_t leading)
      : leading_(leading), rank_(static_cast<int64_t>(shape.size())) {
    const auto varies = [&](size_t d) { return d < weights.size() && weights[d] != 1; };
    bool is_in_order = true;
    for (size_t d = leading; d < shape.size(); ++d) {
      is_in_order = is_in_order && (!varies(d) || span_ == 1);
      (varies(d) ? count_ : span_) *= shape[d];
    }
    if (is_in_order) return;
    dims_.resize(rank_);
    std::iota(dims_.begin(), dims_.end(), 0);
    std::stable_partition(dims_.begin() + leading, dims_.end(), varies);
  }

  int64_t count() const { return count_; }
  int64_t span() const { return span_; }
  int64_t columns() const { return count_ * span_; }
  // The value for Members::span, whose multiples no tile crosses.
  int64_t tile_span() const { return span_ > 1 ? span_ : count_; }

  // Flattens the dimensions after the leading ones, if there are any, so that each head's columns
  // are adjacent. The rows are copied if their strides allow no such view.
  Tensor flattened(Tensor rows) const {
    if (!dims_.empty()) {
      while (rows.dim() < rank_) rows = rows.unsqueeze(-1);
      rows = rows.permute(dims_);
    }
    return rows.dim() > leading_ + 1 ? rows.flatten(leading_) : rows;
  }

  Factor read(Call& call, const Tensor& rows) const {
    const Tensor matrix = call.keep(flattened(rows));
    const bool has_columns = matrix.dim() > leading_ && matrix.size(-1) > 1;
    return {{call.row_array(matrix, leading_ - 1), has_columns ? matrix.stride(-1) : 0}};
  }

  Factor read_weights(Call& call, const Tensor& weights) const {
    return {{read(call, weights)}, max<int64_t>(span_, 1)};
  }

  // The tensor that a kernel should write in place of the contiguous `result`. If flattened()
  // reorders the columns, this is a temporary in that order, and copy_back() then fills `result`.
  // Otherwise it is `result` itself.
  Tensor stand_in(const Tensor& result) const {
    if (dims_.empty() || !result.defined()) return result;
    return at::empty(result.permute(dims_).sizes(), result.options());
  }

  void copy_back(const Tensor& result, const Tensor& stand_in) const {
    if (!result.is_same(stand_in)) result.permute(dims_).copy_(stand_in);
  }

 private:
  int64_t leading_;
  int64_t rank_;
  int64_t count_ = 1;  // heads in a row
  int64_t span_ = 1;   // columns in a head
  // The permutation that makes each head's columns adjacent, or empty if they already are.
  c10::DimVector dims_;
};

}  // namespace reduce::ops
