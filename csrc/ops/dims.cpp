// Sums and means over any dimensions of a tensor, which is read in place where its strides allow.
#include "ops/dims.h"

#include "ops/library.h"
#include "ops/matrices.h"

namespace reduce::ops {
namespace {

// This many consecutive rows fill a good part of a cache line.
constexpr int64_t kCacheLineRows = 16;

void run_nd(const Tensor& x, const NdLayout& nd_layout, const Outputs& outputs) {
  const Axis rows = nd_layout.rows.axis[0];
  const Axis first = nd_layout.outputs.axis[0];
  // Usually the outputs' fastest axis becomes the job's columns, which are read side by side. That
  // gains nothing if an output's rows lie closer together than adjacent outputs do, so each output
  // then becomes a group with one column. If the rows have just one axis, this is done only when
  // the outputs have one axis too, since a strided job has a single stride for its groups.
  const bool reads_alone =
      rows.size > 1 && rows.stride < first.stride &&
      (nd_layout.rows.count > 1 ? rows.size >= kCacheLineRows : nd_layout.outputs.count == 1);
  const Axis columns = reads_alone || first.size == 1 ? Axis{1, 1} : first;
  Call call(x.device());
  Job& job = call.job;
  job.columns = columns.size;
  job.groups = nd_layout.outputs.size() / columns.size;
  job.rows = nd_layout.rows.size();
  job.values = {{x.const_data_ptr(), *dtype_of(x.scalar_type())}, columns.stride};
  if (nd_layout.rows.count > 1 || nd_layout.outputs.count > 2) {
    job.nd_layout = &nd_layout;
  } else {
    job.values.row_stride = rows.size > 1 ? rows.stride : columns.size * columns.stride;
    job.values.group_stride = nd_layout.outputs.axis[reads_alone ? 0 : 1].stride;
  }
  call.reduce(outputs);
}

// `result` is contiguous, and has the dimensions of `x` that are not reduced, in their original
// order.
void fill_result(const Tensor& x, const Dims& dims, const Tensor& result, std::string_view reduce,
                 uint64_t fill) {
  if (x.numel() == 0 || (result.numel() == 1 && x.is_non_overlapping_and_dense())) {
    const NdLayout flat{{.axis = {{result.numel(), 0}}}, {.axis = {{x.numel(), 1}}}};
    if (result.numel() > 0) run_nd(x, flat, outputs_for(reduce, result, fill));
    return;
  }
  c10::DimVector order = dims_by_stride(x, 0);
  const auto reduced = std::stable_partition(
      order.begin(), order.end(), [&](int64_t d) { return x.size(d) > 1 && !dims.has(d); });
  NdLayout nd_layout;
  bool fits = true;
  for (auto d = order.end(); d-- != order.begin();)
    fits &= (d < reduced ? nd_layout.outputs : nd_layout.rows).append({x.size(*d), x.stride(*d)});
  Tensor copy;
  if (!fits) {
    copy = x.permute(order).contiguous();
    const int64_t rows = x.numel() / result.numel();
    nd_layout = {{.axis = {{result.numel(), rows}}}, {.axis = {{rows, 1}}}};
  }
  const Tensor& values = fits ? x : copy;
  if (std::is_sorted(order.begin(), reduced))
    return run_nd(values, nd_layout, outputs_for(reduce, result, fill));

  // The outputs are computed in the memory order of `x`, so that adjacent outputs read the same
  // cache lines. They are then copied into the order of `result`.
  const Tensor permuted = result.view_symint(dims.result_shape(x.sym_sizes(), true)).permute(order);
  const Tensor outputs = new_result(x, permuted.sym_sizes(), result.scalar_type());
  run_nd(values, nd_layout, outputs_for(reduce, outputs, fill));
  permuted.copy_(outputs);
}

}  // namespace

Tensor reduce_dims(const Checks& checks, const Dims& dims, bool keepdim, std::string_view reduce,
                   ScalarType type, uint64_t fill) {
  const Tensor& x = checks.input();
  Tensor result = new_result(x, dims.result_shape(x.sym_sizes(), keepdim), type);
  if (!x.is_meta()) fill_result(x, dims, result, reduce, fill);
  return result;
}

Tensor sum(const Tensor& x, OptionalType dtype, at::OptionalIntArrayRef dim, bool keepdim) {
  const Checks checks("sum", "x", x);
  const ScalarType type = checks.result_type("sum", dtype, " (the second argument is not dim)");
  return reduce_dims(checks, Dims(checks, dim), keepdim, "sum", type, 0);
}

TORCH_LIBRARY_FRAGMENT(reduce, library) {
  define<sum>(library,
              "sum(Tensor x, *, ScalarType? dtype=None, int[1]? dim=None, bool keepdim=False) "
              "-> Tensor",
              {.shims = {2, 4}});
}

}  // namespace reduce::ops
