// Takes a piece that holds all rows of its group to its stored results.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cpu/nested_rows.h"
#include "cpu/threads.h"

namespace reduce::cpu {

// A run reads consecutive rows with full vectors, so it takes longer groups of them.
inline constexpr int64_t kShortConsecutiveRows = 8192;
static_assert(kShortConsecutiveRows <= kMaxBracketRows);

// The longest group that a run takes, or -1. Longer ones are likelier to round, and as blocks
// they fill the vectors better.
inline int64_t short_rows(const Job& job) {
  const bool has_product_loops =
      sums_listed_products(job) || (sums_outer_products(job) && job.values.column_stride == 1);
  if (has_product_loops && !job.drops_rows()) return kBlockRows;
  if (!takes_every_value(job) || job.states != nullptr) return -1;
  return job.has_consecutive_rows() ? kShortConsecutiveRows : kBlockRows;
}

// Adds parts of the rows on several threads, and merges what they found. Returns the rows kept.
template <class Total>
int64_t add_shared(const Threads& threads, const Loops& loops, const Job& job, const Piece& piece,
                   Total* totals) {
  const int64_t parts = threads.useful_for(piece.rows.size(), piece.outputs);
  if (parts == 1) return add_rows(loops, job, piece, totals);
  std::mutex merging;
  int64_t kept = 0;
  threads.split(piece.rows.size(), parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    Piece part = piece;
    part.rows = {piece.rows.begin + begin, piece.rows.begin + end};
    std::vector<Total> own(totals_of(job, piece));
    const int64_t own_kept = add_rows(loops, job, part, own.data());
    const std::lock_guard<std::mutex> lock(merging);
    kept += own_kept;
    for (size_t i = 0; i < own.size(); ++i) totals[i].merge(own[i]);
  });
  return kept;
}

// Totals for one piece. Only those in use are cleared, since most pieces have a few.
template <class Total>
union Totals {
  explicit Totals(int count) { std::uninitialized_value_construct_n(data, count); }
  Total data[kTileColumns + 1];
};

inline void sum_exactly(const Threads& threads, const Loops& loops, const Job& job,
                        const Piece& piece) {
  std::vector<ExactSum> sums(totals_of(job, piece));
  const int64_t count = add_shared(threads, loops, job, piece, sums.data());
  for (int c = 0; c < piece.outputs; ++c) {
    int64_t work[kExactWorkWords];
    std::copy_n(sums[c].view().word, kExactWords, work);
    if (job.divides_by_weight())
      std::copy_n(sums.back().view().word, kExactWords, work + kExactWords);
    store_exact(job, {piece.group, piece.first_output + c, count}, work, layout_for<double>());
  }
}

// Returns the outputs that their estimates leave open, and any between them.
inline Piece store_estimates(const Threads& threads, const Loops& loops, const Job& job,
                             const Piece& piece) {
  Totals<Estimate> totals(totals_of(job, piece));
  Estimate* sums = totals.data;
  const int64_t count = add_shared(threads, loops, job, piece, sums);
  int first_open = piece.outputs;
  int end_open = 0;
  for (int c = 0; c < piece.outputs; ++c) {
    const Target target{piece.group, piece.first_output + c, count};
    if (job.divides_by_weight() ? try_store(job, target, sums[c], sums[piece.outputs])
                                : try_store(job, target, sums[c]))
      continue;
    first_open = smaller(first_open, c);
    end_open = c + 1;
  }
  return {piece.group, piece.rows, piece.first_output + first_open,
          larger(end_open - first_open, 0)};
}

// Each reading is slower than the one before, and takes what that one left open.
inline void sum_by_estimates(const Threads& threads, const Loops& loops, const Job& job,
                             const Piece& piece) {
  Piece open = piece;
  // A run has tried the same loop on the groups that it takes.
  open.takes_outer_loop = sums_outer_products(job) && piece.rows.size() > short_rows(job);
  if (open.takes_outer_loop) open = store_estimates(threads, loops, job, open);
  if (open.outputs > 0) open = store_estimates(threads, loops, job, open);
  if (open.outputs > 0) sum_exactly(threads, loops, job, open);
}

// For totals that are exact as they stand.
template <class Total>
void reduce_in_one_pass(const Threads& threads, const Loops& loops, const Job& job,
                        const Piece& piece) {
  Totals<Total> totals(piece.outputs);
  const int64_t count = add_shared(threads, loops, job, piece, totals.data);
  for (int c = 0; c < piece.outputs; ++c)
    store_total(job, {piece.group, piece.first_output + c, count}, totals.data[c]);
}

using Reducer = void (*)(const Threads&, const Loops&, const Job&, const Piece&);

inline Reducer reducer_for(const Job& job) {
  if (job.combine == Combine::kExactSum)
    return job.states != nullptr ? sum_exactly : sum_by_estimates;
  if (job.combine == Combine::kIntegerSum) return reduce_in_one_pass<IntegerSum<uint64_t>>;
  return job.has_narrow_terms() ? reduce_in_one_pass<Extremes<uint32_t>>
                                : reduce_in_one_pass<Extremes<uint64_t>>;
}

}  // namespace reduce::cpu
