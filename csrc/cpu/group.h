// Turns an index into segments.
#pragma once

#include "cpu/counting_sort.h"
#include "job/backend.h"

namespace reduce::cpu {

// Finds the offsets of the groups in a sorted index, or returns false if `index` is not sorted. A
// batch vector is sorted already, so its rows need no reordering.
template <class Index>
bool find_offsets(const Threads& threads, const Job& job, const Index* index,
                  std::vector<int64_t>& offsets) {
  std::atomic<bool> sorted{true};
  const int64_t parts = threads.useful_for(job.rows);
  threads.split(job.rows, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    if (!std::is_sorted(index + max<int64_t>(begin - 1, 0), index + end)) sorted = false;
  });
  if (!sorted) return false;

  offsets.resize(job.groups + 1);
  threads.split(job.groups + 1, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    int64_t row = std::lower_bound(index, index + job.rows, begin) - index;
    for (int64_t group = begin; group < end; ++group) {
      while (row < job.rows && index[row] < group) ++row;
      offsets[group] = row;
    }
  });
  return true;
}

// The three functions below call `use` with a job that has the same results as `job`, but has
// segments in place of an index.
//
// This function does so only if the index is already sorted, and says whether it did.
inline bool try_with_sorted_index(const Threads& threads, const Job& job,
                                  Callback<const Job&> use) {
  std::vector<int64_t> offsets;
  if (!job.list.visit(
          [&](const auto* index) { return find_offsets(threads, job, index, offsets); }))
    return false;
  Job segments = job;
  segments.layout = GroupLayout::kSegments;
  segments.list = IndexArray::of(offsets.data());
  use(segments);
  return true;
}

inline void with_rows_sorted(const Threads& threads, const Job& job, Callback<const Job&> use) {
  job.list.visit([&](const auto* groups) {
    with_row_number_type(max(job.rows, job.source_rows()), [&]<class Row>(Row /*zero*/) {
      const Gather gather = job.values.gather;
      const auto rows = scratch_array<Row>(gather ? 2 * job.rows : job.rows);
      Row* order = rows.get();
      const std::vector<Row> offsets = counting_sort<Row>(
          threads, job.rows, job.groups, [groups](int64_t row) { return groups[row]; },
          [order](Row place) { __builtin_prefetch(order + place); },
          [order](int64_t row, Row place) { order[place] = static_cast<Row>(row); });
      Row* sources = gather ? order + job.rows : order;
      for (Row place = 0; gather && place < offsets.back(); ++place)
        sources[place] = static_cast<Row>(gather[order[place]]);
      use(job.sorted(offsets.data(), offsets.back(), order, sources));
    });
  });
}

inline void with_segments(const Threads& threads, const Job& job, Callback<const Job&> use) {
  if (!try_with_sorted_index(threads, job, use)) with_rows_sorted(threads, job, use);
}

}  // namespace reduce::cpu
