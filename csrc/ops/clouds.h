// Checks [..., N, C] clouds and the arguments that select or weight their points, and makes a job
// of them.
#pragma once

#include "ops/call.h"

namespace reduce::ops {

// For meta tensors the constructor only checks the arguments, and leaves the job empty.
class Clouds : public Call {
 public:
  Clouds(const Checks& checks, const Tensor& points, const OptionalTensor& lengths,
         const OptionalTensor& mask, bool skip_nonfinite, const OptionalTensor& weights = {})
      : Call(points.device()), points_(points), row_dim_(row_dim(points)) {
    checks.input_rank(1, "[..., N, C] or [N]");
    if (is_given(lengths)) {
      checks.indices("lengths", *lengths);
      checks.shape("lengths", *lengths, batch_shape());
    }
    if (is_given(mask)) {
      checks.require(mask->scalar_type() == at::kBool, "mask must be bool, but is ",
                     TypeName{mask->scalar_type()});
      checks.broadcasts("mask", *mask, rows_shape());
    }
    if (is_given(weights)) {
      checks.real("weights", *weights);
      checks.broadcasts("weights", *weights, rows_shape());
    }
    if (points.is_meta()) return;
    read_values(points);
    if (is_given(lengths)) {
      const Tensor& list = keep(lengths->contiguous());
      job.list = index_array(list);
      checks.entries("lengths", list, 0, job.rows, "the points in a cloud");
    }
    if (is_given(mask)) job.mask = for_each_row(*mask);
    if (is_given(weights)) job.weights = {{for_each_row(*weights)}};
    job.skip_nonfinite = skip_nonfinite && is_float(job.values.dtype);
  }

  c10::SymIntArrayRef batch_shape() const { return points_.sym_sizes().slice(0, row_dim_); }
  c10::SymIntArrayRef rows_shape() const { return points_.sym_sizes().slice(0, row_dim_ + 1); }

  Sizes result_shape(bool keepdim) const {
    Sizes shape(batch_shape().begin(), batch_shape().end());
    if (keepdim) shape.emplace_back(1);
    if (points_.dim() > 1) shape.push_back(points_.sym_size(-1));
    return shape;
  }

  RowArray for_each_row(const Tensor& tensor) {
    return row_array(tensor.expand_symint(rows_shape()), row_dim_);
  }

 private:
  const Tensor& points_;
  int64_t row_dim_;
};

}  // namespace reduce::ops
