// A job's lists as the device reads them. Their entries come unchecked, so each read checks.
#pragma once

#include "cuda/launch.cuh"

namespace reduce::cuda {

// Not inlined: an assertion's arguments would crowd the loops around it.
inline __device__ __noinline__ void fail_on_rows(const Groups& groups) {
  assert(groups.is_ragged() && "torch_reduce: lengths must lie in 0..N");
  assert(false && "torch_reduce: ptr must not decrease, and must lie in 0..rows");
}

inline __device__ __noinline__ void fail_on_order() {
  assert(false && "torch_reduce: order must hold row numbers of x");
}

inline __device__ __noinline__ void fail_on_index(int64_t entry, bool is_strict, bool of_rows) {
  assert(entry >= 0 && "torch_reduce: index must not be negative");
  assert(!is_strict && "torch_reduce: index must be below the size that it indexes");
  assert(!of_rows && "torch_reduce: index must be below the number of rows of x");
  assert(false && "torch_reduce: index must be below num_groups (the third argument is not dim)");
}

// None for a bad range. A kernel that leaves the report to a later one needs no stack.
template <bool kReports = true>
__device__ __forceinline__ RowRange checked_rows(const Groups& groups, int64_t group) {
  if (!groups.list) return {0, groups.rows};
  const RowRange rows = groups.rows_of(group);
  if (groups.holds(rows)) return rows;
  if (kReports) fail_on_rows(groups);
  return {0, 0};
}

// -1 for a row left out, and for one that is not present, whose entry is -1.
__device__ __forceinline__ int64_t checked_group(const Groups& index, int64_t entry,
                                                 bool is_present = true, bool of_rows = false) {
  if (static_cast<uint64_t>(entry) < static_cast<uint64_t>(index.groups)) return entry;
  if (entry >= 0 || (index.is_strict && is_present)) fail_on_index(entry, index.is_strict, of_rows);
  return -1;
}

// The whole grid checks the entries of the values' gather outside `skipped`.
__device__ __forceinline__ void check_gather_outside(const Job& job, RowRange skipped) {
  for (int64_t k = thread_in_grid(); k < job.rows - skipped.size(); k += threads_in_grid()) {
    if (!job.values.has_source(k < skipped.begin ? k : k + skipped.size())) fail_on_order();
  }
}

}  // namespace reduce::cuda
