// The flat sum: one column if the elements lie one stride apart, else the sum of columns' states.
#include <algorithm>

#include "job/results.h"
#include "ops/call.h"

namespace reduce::ops {
namespace {

// The states of this many columns take 2 MiB.
constexpr int64_t kMaxColumns = 4096;

// The same elements in as few dimensions as their strides allow, largest stride first.
Tensor coalesced(const Tensor& x) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (x.size(d) != 1) dims.emplace_back(x.stride(d), x.size(d));
  }
  std::sort(dims.begin(), dims.end(), std::greater<>());
  c10::DimVector sizes;
  c10::DimVector strides;
  for (const auto& [stride, size] : dims) {
    if (!sizes.empty() && strides.back() == stride * size) {
      sizes.back() *= size;
      strides.back() = stride;
    } else {
      sizes.push_back(size);
      strides.push_back(stride);
    }
  }
  return x.as_strided(sizes, strides);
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
