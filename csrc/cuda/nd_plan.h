// What plan.cpp, thread_layout.cpp and the N-d loaders must agree on.
#pragma once

#include <algorithm>

#include "job/job.h"

namespace reduce::cuda {

// For a job that sums_whole_groups(), and has no group offsets.
inline NdLayout nd_layout_of(const Job& job) {
  if (job.nd_layout != nullptr) return *job.nd_layout;
  NdLayout nd_layout;
  nd_layout.outputs.append({job.columns, job.values.column_stride});
  nd_layout.outputs.append({job.groups, job.values.group_stride});
  nd_layout.rows.append({job.rows, job.values.row_stride});
  return nd_layout;
}

// Whether neighbouring rows lie closer in memory than neighbouring outputs.
inline bool runs_along_rows(const NdLayout& nd_layout) {
  const Axis outputs = nd_layout.outputs.axis[0];
  return outputs.size == 1 || nd_layout.rows.axis[0].stride < outputs.stride;
}

// Whether the first axis of `along` is whole, aligned vectors of `count` values, at every position
// of the remaining axes and of `other`.
inline bool has_vectors_along(const Job& job, const Axes& along, const Axes& other, int count) {
  const auto is_aligned = [&](const Axis& axis) { return axis.stride % count == 0; };
  const size_t alignment = static_cast<size_t>(count) * size_of(job.values.dtype);
  return along.axis[0].stride == 1 && along.axis[0].size % count == 0 &&
         std::all_of(along.begin() + 1, along.end(), is_aligned) &&
         std::all_of(other.begin(), other.end(), is_aligned) &&
         reinterpret_cast<uintptr_t>(job.values.data) % alignment == 0;
}

}  // namespace reduce::cuda
