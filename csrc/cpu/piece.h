// The part of a job that one call reads, and which of its rows the job keeps.
#pragma once

#include "cpu/fixed_count.h"
#include "job/job.h"

namespace reduce::cpu {

// A piece is a range of rows and a range of outputs of one group. It is what one call reads.
struct Piece {
  int64_t group;
  RowRange rows;
  int64_t first_output;
  int outputs;  // at most kTileColumns
  // Asks for the estimates of a covariance that are quick but loose.
  bool has_rough_matrix = false;
};

// The number of totals of a piece: one for each output, and then one for the weights if the job
// divides by their sum. There is only one such total, so in that case a piece lies within one head.
REDUCE_INLINE int totals_of(const Job& job, const Piece& piece) {
  return piece.outputs + job.sums_per_output() - 1;
}

template <class T>
REDUCE_INLINE const T* values_of(const Job& job, int64_t group) {
  return static_cast<const T*>(job.values.data) + job.values.start_of(group);
}

// Bit i of either result says whether row `first + i` passes the test. `count` is from 1 to 64.
uint64_t unmasked_rows(const Job& job, int64_t group, int64_t first, int count);
uint64_t finite_rows(const Job& job, int64_t group, int64_t first, int count);

// The rows that a job keeps, among up to kMost consecutive rows of a group.
struct KeptRows {
  static constexpr int kMost = 64;

  int64_t first;
  uint64_t bits;  // Bit i says whether row `first + i` is kept.

  // Calls `visit(number of rows kept so far, row)` for each kept row, and returns their number.
  // Walking the set bits of a word avoids an unpredictable branch for each row.
  template <class Visit>
  REDUCE_INLINE int64_t for_each(const Visit& visit) const {
    int64_t kept = 0;
    for (uint64_t left = bits; left != 0; left &= left - 1)
      visit(kept++, first + std::countr_zero(left));
    return kept;
  }
};

// Examines the rows from `first` on, up to `end` or else the first KeptRows::kMost of them.
inline KeptRows kept_rows(const Job& job, int64_t group, int64_t first, int64_t end) {
  const auto count = static_cast<int>(min<int64_t>(KeptRows::kMost, end - first));
  const uint64_t all = ~uint64_t{0} >> (KeptRows::kMost - count);
  const auto finite = [&] {
    return is_float(job.values.dtype) ? finite_rows(job, group, first, count) : all;
  };
  return {first, job.kept(all, [&] { return unmasked_rows(job, group, first, count); }, finite)};
}

// Stores the weight that each of `rows` has for `head`, and returns the number of rows.
int64_t read_weights(const Job& job, int64_t group, int64_t head, KeptRows rows,
                     double* __restrict found);

// Calls `visit(number of rows kept so far, row, pointer to the row's values)` for each kept row of
// the piece. Returns the number of rows kept.
template <class T, class Visit>
REDUCE_INLINE int64_t for_each_kept_row(const Job& job, const Piece& piece, const Visit& visit) {
  const Gather gather = job.values.gather;
  const int64_t row_stride = job.values.row_stride;
  const T* values = values_of<T>(job, piece.group);
  int64_t kept = 0;
  for (int64_t first = piece.rows.begin; first < piece.rows.end; first += KeptRows::kMost) {
    kept_rows(job, piece.group, first, piece.rows.end)
        .for_each([&](int64_t /*place*/, int64_t row) REDUCE_INLINE_LAMBDA {
          visit(kept++, row, values + gather[row] * row_stride);
        });
  }
  return kept;
}

}  // namespace reduce::cpu
