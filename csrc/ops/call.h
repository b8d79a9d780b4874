// Builds a job from tensors, keeps alive what the job points to, and runs it.
#pragma once

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "job/huge_pages.h"
#include "ops/checks.h"
#include "ops/devices.h"

namespace reduce::ops {

inline Tensor new_result(const Tensor& like, c10::SymIntArrayRef shape, ScalarType type) {
  Tensor result = at::empty_symint(shape, like.options().dtype(type));
  if (like.is_cpu() && result.nbytes() >= kMinHugeBytes)
    ask_for_huge_pages(result.mutable_data_ptr(), result.nbytes());
  return result;
}

// The outputs of a job that writes the reduction named `reduce` to `result`. The caller has checked
// the name.
inline Outputs outputs_for(std::string_view reduce, const Tensor& result, uint64_t fill) {
  Outputs outputs{.result_dtype = *dtype_of(result.scalar_type()), .fill = fill};
  if (reduce == "min" || reduce == "max") {
    outputs.combine = Combine::kExtremes;
    (reduce == "min" ? outputs.minimum : outputs.maximum) = result.mutable_data_ptr();
    return outputs;
  }
  if (!is_float(outputs.result_dtype)) outputs.combine = Combine::kIntegerSum;
  if (reduce == "mode") outputs.combine = Combine::kMode;
  if (reduce == "mean") outputs.divide_by = DivideBy::kCount;
  outputs.result = result.mutable_data_ptr();
  return outputs;
}

inline Outputs state_outputs(const Tensor& states) {
  return {.states = states.mutable_data_ptr<int64_t>()};
}

class Call {
 public:
  explicit Call(c10::Device device) : device_(device) {}

  Job job;

  // Makes `points` the job's values, with a padded group for each cloud. `points` is
  // [batch..., N, C], or [N] for one column.
  void read_values(const Tensor& points) {
    const int64_t batch_dims = row_dim(points);
    job.groups = c10::multiply_integers(points.sizes().slice(0, batch_dims));
    job.rows = points.size(batch_dims);
    job.columns = points.dim() == 1 ? 1 : points.size(-1);
    // The stride of a dimension of size 1 is arbitrary, and must not choose the kernel.
    job.values = {row_array(points, batch_dims), job.columns > 1 ? points.stride(-1) : 1};
    if (job.rows <= 1) job.values.row_stride = job.columns * job.values.column_stride;
  }

  // Describes the rows of `tensor`, whose first `batch_dims` dimensions number the groups. If no
  // single stride steps through the groups, the array gets a table of their offsets.
  RowArray row_array(const Tensor& tensor, int64_t batch_dims) {
    RowArray array{tensor.const_data_ptr(), *dtype_of(tensor.scalar_type()),
                   tensor.stride(batch_dims)};
    int64_t groups = 1;
    for (int64_t d = batch_dims - 1; d >= 0; --d) {
      if (tensor.size(d) == 1) continue;
      if (groups == 1) array.group_stride = tensor.stride(d);
      if (tensor.stride(d) != groups * array.group_stride) {
        array.group_offsets = group_offsets(tensor, batch_dims);
        break;
      }
      groups *= tensor.size(d);
    }
    return array;
  }

  // Keeps `tensor` alive as long as this object. The returned reference is valid only until the
  // next keep().
  const Tensor& keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

  c10::Device device() const { return device_; }

  // Uninitialised device memory that lives as long as this object.
  template <class T>
  T* scratch(int64_t count) {
    const auto options = at::TensorOptions(device_).dtype(at::kByte);
    return static_cast<T*>(keep(at::empty({count, sizeof(T)}, options)).mutable_data_ptr());
  }

  // For padded groups: writes a byte for each row, which is 1 if the job keeps the row and else 0.
  void mark_kept_rows(uint8_t* marks) const {
    elementwise({job, {}, 1, 1},
                MarkKept{{{job.values}}, job.skip_nonfinite ? job.columns : 0, marks});
  }

  // Turns skip_nonfinite into a mask, for steps that do not read the values.
  void mark_nonfinite_rows() {
    if (!job.skip_nonfinite) return;
    auto* marks = scratch<uint8_t>(job.groups * job.rows);
    mark_kept_rows(marks);
    job.mask = {marks, DType::kBool, 1, job.rows};
    job.skip_nonfinite = false;
  }

  void reduce(const Outputs& outputs) {
    job.set_outputs(outputs);
    reduce_other(job);
  }

  void reduce_other(const Job& other) const {
    run_on(device_, [&](Backend& backend) { backend.reduce(other); });
  }

  void elementwise(const Members& members, const ElementwiseOp& op) const {
    run_on(device_, [&](Backend& backend) { backend.elementwise(members, op); });
  }

 private:
  const int64_t* group_offsets(const Tensor& tensor, int64_t batch_dims) {
    const auto options = tensor.options().dtype(at::kLong);
    Tensor offsets = at::zeros({}, options);
    for (int64_t d = 0; d < batch_dims; ++d)
      offsets = offsets.unsqueeze(-1).add(at::arange(tensor.size(d), options), tensor.stride(d));
    return keep(offsets.contiguous()).const_data_ptr<int64_t>();
  }

  c10::Device device_;
  c10::SmallVector<Tensor, 4> kept_;
};

}  // namespace reduce::ops
