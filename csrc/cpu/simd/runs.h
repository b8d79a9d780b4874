// Walks the groups of a run.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

// A run stops once it has read this many elements, so that a second reading finds them in the
// cache.
inline constexpr int64_t kRunElements = 1 << 15;

// Walks the groups of a run until the run must stop, and records their counts in `totals`.
// `reduce_columns(group, first value, rows, first lane)` must fill the lanes of `width` columns.
template <class T, class Word, class Reduce>
__attribute__((noinline)) void for_each_group(const Job& given, GroupRun run, int width,
                                              RunTotals<Word>& totals, Reduce reduce_columns) {
  // No store can change a local copy of the job, so its fields stay in registers.
  const Job job = given;
  const T* values =
      static_cast<const T*>(job.values.data) + run.first_column * job.values.column_stride;
  int64_t group = run.first;
  int used = 0;
  for (int64_t read = 0; group < run.end && used + run.columns <= kMaxLanes && read < kRunElements;
       ++group, used += run.columns) {
    const RowRange rows = job.rows_of(group);
    if (rows.size() > run.most_rows) break;
    const T* first = values + job.values.start_of(group);
    for (int c = 0; c < run.columns; c += width)
      reduce_columns(group, first + c * job.values.column_stride, rows, used + c);
    constexpr int kInts = kVectorBytes / 4;
    int lane = 0;
    do {
      store(totals.counts + used + lane, Vector<int, kInts>{} + static_cast<int>(rows.size()));
    } while ((lane += kInts) < run.columns);
    read += rows.size() * run.columns;
  }
  totals.end = group;
  totals.used = used;
}

}  // namespace reduce::cpu::REDUCE_SET
