// Reducers: each takes a piece that holds all rows of its group, adds up the terms, and stores the
// results. The reducers of float sums fall back from estimates to superaccumulators.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cpu/nd_rows.h"
#include "cpu/threads.h"

namespace reduce::cpu {

// Splits the piece's rows among threads, and merges the threads' totals into `totals`. Returns the
// number of rows kept.
template <class Total>
int64_t add_in_parallel(const Threads& threads, const Loops& loops, const Job& job,
                        const Piece& piece, Total* totals) {
  const int64_t parts = threads.useful_for(piece.rows.size(), piece.outputs);
  if (parts == 1) return add_rows(loops, job, piece, totals);
  std::mutex merging;
  int64_t kept = 0;
  threads.split(piece.rows.size(), parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    Piece subpiece = piece;
    subpiece.rows = {piece.rows.begin + begin, piece.rows.begin + end};
    std::vector<Total> part_totals(totals_of(job, piece));
    const int64_t part_kept = add_rows(loops, job, subpiece, part_totals.data());
    const std::lock_guard<std::mutex> lock(merging);
    kept += part_kept;
    for (size_t i = 0; i < part_totals.size(); ++i) totals[i].merge(part_totals[i]);
  });
  return kept;
}

// Room for the totals of one piece. Most pieces have few outputs, so this is a union, which lets
// the constructor clear only the totals in use.
template <class Total>
union Totals {
  explicit Totals(int count) { std::uninitialized_value_construct_n(data, count); }
  Total data[kTileColumns + 1];
};

inline void sum_exactly(const Threads& threads, const Loops& loops, const Job& job,
                        const Piece& piece) {
  std::vector<Superaccumulator> sums(totals_of(job, piece));
  const int64_t count = add_in_parallel(threads, loops, job, piece, sums.data());
  for (int c = 0; c < piece.outputs; ++c) {
    int64_t work[kExactWorkWords];
    std::copy_n(sums[c].view().word, kSuperaccumulatorWords, work);
    if (job.divides_by_weight())
      std::copy_n(sums.back().view().word, kSuperaccumulatorWords, work + kSuperaccumulatorWords);
    store_exact(job, {piece.group, piece.first_output + c, count}, work, layout_for<double>());
  }
}

// Estimates the piece's sums, and stores each output that passes the rounding test. Calls
// `leave_undecided(output)` for each other output, in rising order.
__attribute__((noinline)) inline void store_estimates(const Threads& threads, const Loops& loops,
                                                      const Job& job, const Piece& piece,
                                                      Callback<int64_t> leave_undecided) {
  Totals<Estimate> totals(totals_of(job, piece));
  Estimate* sums = totals.data;
  const int64_t count = add_in_parallel(threads, loops, job, piece, sums);
  for (int c = 0; c < piece.outputs; ++c) {
    const Target target{piece.group, piece.first_output + c, count};
    if (!(job.divides_by_weight() ? try_store(job, target, sums[c], sums[piece.outputs])
                                  : try_store(job, target, sums[c])))
      leave_undecided(target.output);
  }
}

// Tries estimates first. The exact fallback then takes one range of outputs, from the first
// undecided output to the last.
inline void sum_by_estimates(const Threads& threads, const Loops& loops, const Job& job,
                             const Piece& piece) {
  Piece undecided{piece.group, piece.rows, 0, 0};
  store_estimates(threads, loops, job, piece, [&](int64_t output) {
    if (undecided.outputs == 0) undecided.first_output = output;
    undecided.outputs = static_cast<int>(output + 1 - undecided.first_output);
  });
  if (undecided.outputs > 0) sum_exactly(threads, loops, job, undecided);
}

// The reducer for a job that has_rough_matrix(). In a long cloud few entries of the matrix stay
// undecided, and they may lie anywhere, so each undecided entry is summed again by itself.
inline void sum_by_matrix(const Threads& threads, const Loops& loops, const Job& job,
                          const Piece& piece) {
  Piece matrix = piece;
  matrix.has_rough_matrix = true;
  store_estimates(threads, loops, job, matrix, [&](int64_t output) {
    sum_by_estimates(threads, loops, job, {piece.group, piece.rows, output, 1});
  });
}

// The reducer for extremes and integer sums, whose totals are exact and need no fallback.
template <class Total>
void reduce_in_one_pass(const Threads& threads, const Loops& loops, const Job& job,
                        const Piece& piece) {
  Totals<Total> totals(piece.outputs);
  const int64_t count = add_in_parallel(threads, loops, job, piece, totals.data);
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
