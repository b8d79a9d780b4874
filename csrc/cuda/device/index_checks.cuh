// Checked reads of a job's lengths, offsets, index and gather, which the host has not checked.
#pragma once

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// A failed assertion stops the kernel. These functions are not inlined and never return, so that
// they take no registers from the loops around them.
[[noreturn]] inline __device__ __noinline__ void fail_on_rows(bool is_ragged) {
  assert(is_ragged && "torch_reduce: lengths must lie in 0..N");
  assert(false && "torch_reduce: ptr must not decrease, and must lie in 0..rows");
  __builtin_unreachable();
}

[[noreturn]] inline __device__ __noinline__ void fail_on_order() {
  assert(false && "torch_reduce: order must hold row numbers of x");
  __builtin_unreachable();
}

[[noreturn]] inline __device__ __noinline__ void fail_on_index(int64_t entry, bool is_strict,
                                                               bool of_rows) {
  assert(entry >= 0 && "torch_reduce: index must not be negative");
  assert(!is_strict && "torch_reduce: index must be below the size that it indexes");
  assert(!of_rows && "torch_reduce: index must be below the number of rows of x");
  assert(false && "torch_reduce: index must be below num_groups (the third argument is not dim)");
  __builtin_unreachable();
}

// Returns no rows for a bad range. With `reports` false, another kernel must report the error.
REDUCE_DEVICE RowRange checked_rows(const Groups& groups, int64_t group, bool reports = true) {
  if (!groups.list) return {0, groups.rows};
  const RowRange rows = groups.rows_of(group);
  const bool is_valid = groups.holds(rows);
  if (reports && !is_valid) fail_on_rows(groups.is_ragged());
  return {is_valid ? rows.begin : 0, is_valid ? rows.end : 0};
}

// Returns -1 for a row that the index leaves out, and for an absent row, whose `entry` must be -1.
REDUCE_DEVICE int64_t checked_group(const Groups& index, int64_t entry, bool is_present = true,
                                    bool of_rows = false) {
  if (static_cast<uint64_t>(entry) < static_cast<uint64_t>(index.groups)) return entry;
  if (entry >= 0 || (index.is_strict && is_present)) fail_on_index(entry, index.is_strict, of_rows);
  return -1;
}

// The whole grid checks the entries of the values' gather outside the `skipped` rows. A row that an
// index leaves out may have any entry.
REDUCE_DEVICE void check_gather(const Job& job, RowRange skipped = {}) {
  for (int64_t k = thread_in_grid(); k < job.rows - skipped.size(); k += threads_in_grid()) {
    const int64_t row = k < skipped.begin ? k : k + skipped.size();
    if (!job.values.has_source(row) && (job.layout != GroupLayout::kIndex || job.list[row] >= 0))
      fail_on_order();
  }
}

// Checks the gather outside all segments. The kernel's loader checks the entries that it reads.
inline __device__ __noinline__ void check_unread_gather(const Job& job) {
  const RowRange used{job.list[0], job.list[job.groups]};
  if (!job.holds(used)) return fail_on_rows(true);
  check_gather(job, used);
}

}  // namespace reduce::cuda
