// The flat sum: one column if the elements lie one stride apart, else the sum of columns' states.
#include <ATen/CollapseDims.h>
#include <ATen/core/functional.h>

#include "job/results.h"
#include "ops/matrices.h"

namespace reduce::ops {
namespace {

// The states of this many columns take 2 MiB.
constexpr int64_t kMaxColumns = 4096;

// The same elements in as few dimensions as their strides allow, largest stride first. Not for 0-d.
Tensor coalesced(const Tensor& x) {
  const c10::DimVector order = dims_by_stride(x, 0);
  auto sizes = c10::fmap(order, [&](int64_t d) { return x.size(d); });
  auto strides = c10::fmap(order, [&](int64_t d) { return x.stride(d); });
  const size_t dims = at::collapse_dims(sizes.data(), strides.data(), x.dim()).second;
  return x.as_strided({sizes.data(), dims}, {strides.data(), dims});
}

// What adds up exactly with `+`: a state, or an integer sum as a state of one word.
Tensor addable_sum(const Tensor& x, bool wraps) {
  const Tensor view = coalesced(x);
  const int64_t split_dim = view.dim() == 2 && view.size(1) < view.size(0) ? 1 : 0;
  const bool too_large = view.dim() == 2
                             ? view.size(split_dim) > kMaxColumns
                             : view.dim() > 2 && view.numel() * view.element_size() > kMinCopyBytes;
  if (too_large) {
    const std::vector<Tensor> halves = view.chunk(2, split_dim);
    return addable_sum(halves[0], wraps).add(addable_sum(halves[1], wraps));
  }
  const Tensor columns = view.dim() != 2 ? view.reshape({-1}) : split_dim == 1 ? view : view.t();
  Call call(x.device());
  call.read_values(columns);
  const Tensor states = new_result(x, {call.job.columns, wraps ? 1 : kStateWords}, at::kLong);
  call.reduce(wraps ? outputs_for("sum", states, 0) : state_outputs(states));
  return states.sum(0);
}

}  // namespace

Tensor sum(const Tensor& x, OptionalType dtype) {
  const ScalarType type =
      Checks("sum", "x", x).result_type("sum", dtype, " (the second argument is not dim)");
  if (x.is_meta()) return new_result(x, {}, type);

  Call call(x.device());
  if (x.numel() <= 1 || x.is_non_overlapping_and_dense()) {
    call.job.groups = call.job.columns = 1;
    call.job.rows = x.numel();
    call.job.values = {{x.const_data_ptr(), *kind_of(x.scalar_type()), 1}, 1};
  } else if (const Tensor view = coalesced(x); view.dim() == 1) {
    call.read_values(view);
  } else if (type == at::kLong) {
    return addable_sum(view, /*wraps=*/true).sum();
  } else {
    return finish(addable_sum(view, /*wraps=*/false), "sum", type);
  }
  Tensor result = new_result(x, {}, type);
  call.reduce(outputs_for("sum", result, 0));
  return result;
}

}  // namespace reduce::ops
