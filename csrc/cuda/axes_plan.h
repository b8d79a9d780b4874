// What the plan and the launch of the axes route must agree on.
#pragma once

#include <algorithm>

#include "cuda/tuning.h"
#include "job/strided_view.h"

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

// Whether neighbouring rows lie closer than neighbouring outputs.
inline bool runs_along_rows(const NdLayout& nd_layout) {
  const Axis outputs = nd_layout.outputs.axis[0];
  return outputs.size == 1 || nd_layout.rows.axis[0].stride < outputs.stride;
}

// What one instruction loads: a value of any type, or of floats a value, 16 bytes of rows, or two
// or four outputs.
enum class AxesLoad : uint8_t { kAny, kValue, kRows, kPairs, kQuads };

inline AxesLoad axes_load_for(const Job& job, const NdLayout& nd_layout) {
  const int64_t outputs = job.groups * job.columns;
  const int64_t distance =
      max(nd_layout.outputs.offset_of(outputs - 1), nd_layout.rows.offset_of(job.rows - 1));
  if (!job.are_float_values() || job.divisor_for(job.rows) >= SmallCount::kLimit ||
      max(outputs, job.rows) > kIntLimit || distance > UINT32_MAX ||
      (job.result_dtype != job.values.dtype && job.result_dtype != DType::kFloat32))
    return AxesLoad::kAny;

  const int bytes = size_of(job.values.dtype);
  const auto has_packs = [&](const Axes& own, const Axes& other, int count) {
    const auto is_aligned = [&](const Axis& axis) { return axis.stride % count == 0; };
    return own.axis[0].stride == 1 && own.axis[0].size % count == 0 &&
           std::all_of(own.begin() + 1, own.end(), is_aligned) &&
           std::all_of(other.begin(), other.end(), is_aligned) &&
           reinterpret_cast<uintptr_t>(job.values.data) % (count * bytes) == 0;
  };
  const Axes& rows = nd_layout.rows;
  const bool has_few_edges =
      rows.count == 1 && rows.axis[0].stride == 1 && job.rows * bytes >= kMinUnalignedRowBytes;
  if (has_few_edges || has_packs(rows, nd_layout.outputs, 16 / bytes)) return AxesLoad::kRows;
  if (reinterpret_cast<uintptr_t>(job.result) % 16 != 0) return AxesLoad::kValue;
  if (bytes < 8 && has_packs(nd_layout.outputs, rows, 4)) return AxesLoad::kQuads;
  return has_packs(nd_layout.outputs, rows, 2) ? AxesLoad::kPairs : AxesLoad::kValue;
}

}  // namespace reduce::cuda
