// Turns `skip_nonfinite` into a mask.
#pragma once

#include "cpu/counting_sort.h"
#include "cpu/piece.h"
#include "cpu/summing.h"

namespace reduce::cpu {

// Whether the job is better served by a mask. Without one, each tile of outputs checks every value
// of a row, so a row of several tiles takes time in the square of its width.
inline bool checks_rows_for_each_tile(const Job& job) {
  return job.skip_nonfinite && job.outputs() > kTileColumns && is_float(job.values.dtype);
}

// Calls `use` with a copy of the job in which a mask of the kept rows replaces `skip_nonfinite`.
// The mask has entries only for rows that lie in a group, since an expanded view can have far more
// rows than that.
inline void with_finite_rows_marked(const Threads& threads, const Job& job,
                                    Callback<const Job&> use) {
  std::vector<int64_t> starts(job.groups + 1);
  for (int64_t group = 0; group < job.groups; ++group)
    starts[group + 1] = starts[group] + job.rows_of(group).size();
  const int64_t places = starts.back();
  const auto marks = scratch_array<uint8_t>(places);
  const auto mark = [&](int64_t /*part*/, int64_t place, int64_t end) {
    while (place < end) {
      const int64_t group = std::ranges::upper_bound(starts, place) - starts.begin() - 1;
      const int64_t count =
          std::min<int64_t>({KeptRows::kMost, end - place, starts[group + 1] - place});
      const int64_t first = job.rows_of(group).begin + place - starts[group];
      const uint64_t bits = kept_rows(job, group, first, first + count).bits;
      for (int i = 0; i < count; ++i) marks[place++] = bits >> i & 1;
    }
  };
  threads.split(places, threads.useful_for(places, job.columns), mark);

  for (int64_t group = 0; group < job.groups; ++group) starts[group] -= job.rows_of(group).begin;
  Job marked = job;
  marked.skip_nonfinite = false;
  marked.mask = {
      .data = marks.get(), .dtype = DType::kBool, .row_stride = 1, .group_offsets = starts.data()};
  use(marked);
}

}  // namespace reduce::cpu
