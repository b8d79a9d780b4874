// How long groups are cut into parts, and how the blocks' findings for those reach the merge.
#pragma once

#include "cuda/backend.h"
#include "job/results.h"

namespace reduce::cuda {

// Why no merged word overflows. When a block publishes, each of its FixedPointPolicy::kThreads
// threads has made under 2^10 additions to a bin since it last carried, each of under 2^16 to a
// digit. A limb is two digits, the upper one times 2^16, so over all replicas it is under 2^9 *
// 2^10 * 2^32 = 2^51. This many such limbs add up in an int64. A scatter's limbs are twice that, in
// far fewer blocks.
inline constexpr int64_t kMaxParts = 4096;
static_assert(FixedPointPolicy::kThreads <= 1 << 9 && kMaxParts <= int64_t{1} << (63 - 51));

// What blocks found for parts of groups: for each record and sum, the bin's words and a count.
struct Partials {
  int64_t* words;
  int64_t sums;
  int width;
  bool narrow;  // the terms were float32

  REDUCE_INLINE int64_t* at(int64_t record, int64_t sum) const {
    return words + (record * sums + sum) * width;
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

// Long groups are cut into parts of `part_rows`, and a block's findings for one are a record.
// Padded groups have `parts` each, and `sharers` blocks take turns along a part, a record for each.
//
// Ragged groups share `parts`, a block for each, and a group's stretch of part p has record
// p + its first probe. No two get the same: of two long groups, the later one has a higher first
// probe, and touches no part below the other's last. So parts + probes records are enough.
struct Chunking {
  int64_t part_rows = 0;
  int64_t parts = 0;
  int64_t sharers = 1;
  Probes probes;
  OnlyIf only_if;

  REDUCE_INLINE int64_t records_per_group() const { return parts * sharers; }

  // For the rows of a ragged group.
  REDUCE_INLINE bool is_long(const Job& job, RowRange rows) const {
    return job.holds(rows) && rows.size() >= probes.spacing();
  }

  REDUCE_INLINE RowRange records_of(RowRange rows) const {
    const int64_t probe = probes.first_from(rows.begin);
    return {probe + rows.begin / part_rows, probe + ceil_div(rows.end, part_rows)};
  }
};

void merge_partials(Context& context, const Job& job, const Chunking& split,
                    const Partials& partials);

}  // namespace reduce::cuda
