// Takes a piece that holds all rows of its group to its stored results.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cpu/nd_rows.h"
#include "cpu/threads.h"

namespace reduce::cpu {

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
  std::vector<Superaccumulator> sums(totals_of(job, piece));
  const int64_t count = add_shared(threads, loops, job, piece, sums.data());
  for (int c = 0; c < piece.outputs; ++c) {
    int64_t work[kExactWorkWords];
    std::copy_n(sums[c].view().word, kSuperaccumulatorWords, work);
    if (job.divides_by_weight())
      std::copy_n(sums.back().view().word, kSuperaccumulatorWords, work + kSuperaccumulatorWords);
    store_exact(job, {piece.group, piece.first_output + c, count}, work, layout_for<double>());
  }
}

// Calls `leave_undecided(output)`, in rising order, for those that their estimates do not settle.
template <class LeaveUndecided>
void store_estimates(const Threads& threads, const Loops& loops, const Job& job, const Piece& piece,
                     const LeaveUndecided& leave_undecided) {
  Totals<Estimate> totals(totals_of(job, piece));
  Estimate* sums = totals.data;
  const int64_t count = add_shared(threads, loops, job, piece, sums);
  for (int c = 0; c < piece.outputs; ++c) {
    const Target target{piece.group, piece.first_output + c, count};
    if (!(job.divides_by_weight() ? try_store(job, target, sums[c], sums[piece.outputs])
                                  : try_store(job, target, sums[c])))
      leave_undecided(target.output);
  }
}

// Open outputs, and any between them, are read again into exact sums.
inline void sum_by_estimates(const Threads& threads, const Loops& loops, const Job& job,
                             const Piece& piece) {
  Piece undecided{piece.group, piece.rows, 0, 0};
  store_estimates(threads, loops, job, piece, [&](int64_t output) {
    if (undecided.outputs == 0) undecided.first_output = output;
    undecided.outputs = static_cast<int>(output + 1 - undecided.first_output);
  });
  if (undecided.outputs > 0) sum_exactly(threads, loops, job, undecided);
}

// For a job that sums_outer_products(). The few entries that a long cloud leaves open lie anywhere,
// so each is read again alone.
inline void sum_by_matrix(const Threads& threads, const Loops& loops, const Job& job,
                          const Piece& piece) {
  Piece matrix = piece;
  matrix.sums_whole_matrix = true;
  store_estimates(threads, loops, job, matrix, [&](int64_t output) {
    sum_by_estimates(threads, loops, job, {piece.group, piece.rows, output, 1});
  });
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
