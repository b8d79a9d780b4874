// How a job's rows are dealt out to blocks, and the launches that follow such a plan.
#pragma once

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tuning.h"
#include "job/results.h"

namespace reduce::cuda {

// The ways to combine terms. Each stage has its own accumulator for each.
enum class Combine : uint8_t { kExactSum, kExtremes, kIntegerSum };

template <Combine kHow, class Term>
using PlainTotal =
    std::conditional_t<kHow == Combine::kExtremes, Extremes<BitsOf<Term>>, IntegerSum>;

// A thread has under 2^10 additions in its cells since their last carry, so a block's limb is
// under 2^51, and this many add up in an int64. Scatter's limbs are twice that, and fewer.
inline constexpr int64_t kMaxParts = 4096;

// What blocks found for parts of groups: for each slot and sum, the cell's words and a count.
struct Partials {
  int64_t* words;
  int64_t sums;
  int width;
  bool narrow;  // the terms were float32

  REDUCE_INLINE int64_t* at(int64_t slot, int64_t sum) const {
    return words + (slot * sums + sum) * width;
  }
};

REDUCE_INLINE int64_t merge_words(int64_t a, int64_t b, bool by_maximum) {
  if (by_maximum) return static_cast<uint64_t>(a) < static_cast<uint64_t>(b) ? b : a;
  return wrapping_add(a, b);
}

struct alignas(16) Probe {
  int64_t group = -1;  // the long group there, if any
  // At a group's first probe, the parts that it touches.
  int first_part = 0;
  int end_part = 0;
};

// Finds the long groups of a ragged job without a list of them. Every `spacing`-th row is a
// probe, so a group of at least that many rows covers one, and goes by the first that it covers.
struct Probes {
  int spacing_log2 = 62;
  int64_t count = 0;
  Probe* found = nullptr;

  REDUCE_INLINE int64_t spacing() const { return int64_t{1} << spacing_log2; }
  REDUCE_INLINE int64_t first_from(int64_t row) const {
    return (row + spacing() - 1) >> spacing_log2;
  }
};

// Groups much longer than the average one are long, so that even batches stay with the teams.
inline Probes probes_for(const Job& job) {
  Probes probes;
  const int64_t typical = ceil_div(job.rows, job.groups);
  probes.spacing_log2 = bit_width(std::clamp(3 * typical, kMinLongRows, 2 * kShortRows) - 1);
  probes.count = job.rows < probes.spacing() ? 0 : probes.first_from(job.rows);
  return probes;
}

// Long groups are cut into parts of `part_rows`. Padded groups have `parts` each, and `sharers`
// blocks take turns along a part, a slot for each. Ragged groups share `parts`, a block for each,
// and part p of a group has slot p + its first probe.
struct Split {
  int64_t part_rows = 0;
  int64_t parts = 0;
  int64_t sharers = 1;
  Probes probes;

  REDUCE_INLINE int64_t slots_per_group() const { return parts * sharers; }

  // For the rows of a ragged group.
  REDUCE_INLINE bool is_long(const Job& job, RowRange rows) const {
    return job.holds(rows) && rows.size() >= probes.spacing();
  }

  REDUCE_INLINE RowRange slots_of(RowRange rows) const {
    const int64_t probe = probes.first_from(rows.begin);
    return {probe + rows.begin / part_rows, probe + ceil_div(rows.end, part_rows)};
  }
};

// For groups with no offsets. False, with nothing launched, if it does not apply.
bool try_reduce_medium_groups(Context& context, const Job& job);
// Of a ragged job, these two leave out the long groups. The first is false if it does not apply.
bool try_reduce_short_plain(Context& context, const Job& job);
void reduce_short_groups(Context& context, const Job& job);
// A ragged job's long groups overlap its short ones, so `launch_short` is called between taking the
// scratch and the first launch.
void reduce_long_groups(
    Context& context, const Job& job, const std::function<void()>& launch_short = [] {});
// False, with nothing launched, if the groups do not fit in shared memory.
bool try_scatter_to_few(Context& context, const Job& job, IndexArray index);
// Returns a device flag that is set if the results are not all right, or null if it did not try.
const int* scatter_in_fixed_point(Context& context, const Job& job, IndexArray index);
void merge_partials(Context& context, const Job& job, const Split& split, const Partials& partials);

}  // namespace reduce::cuda
