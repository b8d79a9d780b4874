// How a job's rows are dealt out to blocks, and the launches that follow such a plan.
#pragma once

#include "cuda/backend.h"

namespace reduce::cuda {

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

// Finds the long groups of a ragged job without a list of them. Every `spacing`-th row is a
// probe, so a group of at least that many rows covers one, and goes by the first that it covers.
struct Probes {
  int64_t spacing = INT64_MAX;
  int64_t count = 0;
  int64_t* owner = nullptr;  // the long group at each probe, or -1

  REDUCE_INLINE int64_t first_in(RowRange rows) const { return ceil_div(rows.begin, spacing); }
};

// Long groups are cut into parts of `part_rows`, a block and a slot for each. Padded groups have
// `parts` each. Ragged ones share `parts`, and part p of a group has slot p + its first probe.
struct Split {
  int64_t part_rows = 0;
  int64_t parts = 0;
  Probes probes;
};

// Reduces the groups under the length of a long one, and returns where the others are.
Probes reduce_short_groups(Context& context, const Job& job);
void reduce_long_groups(Context& context, const Job& job, const Probes& probes);
void merge_partials(const Context& context, const Job& job, const Split& split,
                    const Partials& partials);

}  // namespace reduce::cuda
