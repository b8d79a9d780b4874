// How long groups are cut into chunks of rows, and where blocks leave their sums for the merge.
#pragma once

#include "cuda/backend.h"
#include "job/results.h"

namespace reduce::cuda {

// With at most this many partials for a group, no merged limb overflows:
// 1. When a block writes its partial, each of its at most 2^9 threads has made under 2^10 additions
//    to a shared accumulator since it last carried. Each addition changes a digit by under 2^16.
// 2. A limb is two digits, the upper one times 2^16. Summed over all replicas, it is therefore
//    under 2^9 * 2^10 * 2^32 = 2^51, and 2^12 such limbs fit an int64.
// The limbs of a shared scatter can be twice as large, but it has far fewer blocks.
inline constexpr int64_t kMaxPartials = 4096;
static_assert(FixedPointPolicy::kThreads <= 1 << 9 && kMaxPartials <= int64_t{1} << (63 - 51));

// A partial is what one block has summed for one group. For each of the group's sums, it holds the
// words of a shared accumulator and then the number of rows that were kept.
struct Partials {
  int64_t* words;
  int64_t sums;
  int words_per_sum;
  bool is_narrow;    // whether the terms were float32
  int meeting = -1;  // Context::meeting(), if meetings take the place of `words`

  REDUCE_INLINE int64_t* at(int64_t partial, int64_t sum) const {
    return words + (partial * sums + sum) * words_per_sum;
  }
};

REDUCE_INLINE int64_t merge_words(int64_t a, int64_t b, bool by_maximum) {
  if (by_maximum) return static_cast<uint64_t>(a) < static_cast<uint64_t>(b) ? b : a;
  return wrapping_add(a, b);
}

struct alignas(16) Probe {
  int64_t group = -1;  // the long group that holds the probe's row, if any
  // The chunks that the group touches. Only the group's first probe has them.
  int first_chunk = 0;
  int end_chunk = 0;
};

// Finds the long groups of a ragged job without a list of them. Every spacing()-th row is a probe,
// so a group of at least that many rows covers a probe. The first that it covers identifies it.
struct Probes {
  int spacing_log2 = 62;
  int64_t count = 0;
  Probe* found = nullptr;

  REDUCE_INLINE int64_t spacing() const { return int64_t{1} << spacing_log2; }
  REDUCE_INLINE int64_t first_from(int64_t row) const {
    return (row + spacing() - 1) >> spacing_log2;
  }
};

// Each padded group is cut into `chunks` of `chunk_rows`. `blocks_per_chunk` blocks take the steps
// of a chunk in turn, and each writes one partial.
//
// A ragged job's rows are cut into `chunks` regardless of the groups, with one block for each
// chunk. A long group's rows in chunk c give partial number c + p, where p is the group's first
// probe. These numbers are distinct: of two long groups, the later one has a higher p, and no chunk
// below the earlier one's last. So chunks + probes.count partials are enough.
struct Chunking {
  int64_t chunk_rows = 0;
  int64_t chunks = 0;
  int64_t blocks_per_chunk = 1;
  Probes probes;
  OnlyIf only_if;

  REDUCE_INLINE int64_t partials_per_group() const { return chunks * blocks_per_chunk; }
};

void merge_partials(Context& context, const Job& job, const Chunking& chunking,
                    const Partials& partials);

}  // namespace reduce::cuda
