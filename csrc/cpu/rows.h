// Adds some rows of a job to totals: in place if the job is plain, else through a small buffer.
#pragma once

#include "cpu/matrix.h"
#include "job/terms.h"

namespace reduce::cpu {

// Some rows and some sums of one group.
struct Piece {
  int64_t group;
  RowRange rows;
  int64_t first_sum;
  int sums;  // at most kMaxLanes
};

// With its lanes, a buffer of this many float64 terms fits a 48 KiB L1 cache.
inline constexpr int kBufferTerms = 4096;
// Rows to look ahead when `order` makes the reads jump.
inline constexpr int kPrefetchRows = 32;

template <class T>
REDUCE_INLINE bool is_finite_row(const Job& job, const T* row) {
  bool finite = true;
  for (int64_t c = 0; c < job.columns; ++c) finite &= is_finite(widen(row[c * job.column_stride]));
  return finite;
}

// `write(row number, row's values, terms)` makes one row of terms. Returns the rows kept.
template <class T, class Term, class Total, class Write>
int64_t add_buffered(InstructionSet set, const Job& job, const Piece& piece, Total* totals,
                     const Write& write) {
  Term buffer[kBufferTerms];
  const T* values = static_cast<const T*>(job.values.data) + job.values.start_of(piece.group);
  int64_t kept = 0;
  for (int64_t place = piece.rows.begin; place < piece.rows.end;) {
    int64_t rows = 0;
    for (; place < piece.rows.end && (rows + 1) * piece.sums <= kBufferTerms; ++place) {
      const int64_t row = job.order ? job.order[place] : place;
      const T* source = values + row * job.values.row_stride;
      write(row, source, buffer + rows * piece.sums);
      // A row left out is overwritten by the next, which spares a branch that cannot be predicted.
      bool keep = mask_keeps(job, piece.group, row);
      if constexpr (!std::is_integral_v<T>)
        keep &= !job.skip_nonfinite || is_finite_row(job, source);
      rows += keep ? 1 : 0;
    }
    add_matrix(set, Matrix<Term>{buffer, rows, piece.sums, piece.sums, 1}, totals);
    kept += rows;
  }
  return kept;
}

// Rows by number. They lie anywhere, so the loop is kept short enough to have many reads in flight.
template <class T, class Total, class Row>
void add_gathered(InstructionSet set, const Job& job, const Piece& piece, const Row* order,
                  Total* totals) {
  T buffer[kBufferTerms];
  const int64_t row_stride = job.values.row_stride;
  const int64_t column_stride = job.column_stride;
  const int64_t last = job.rows - 1;
  const T* values = static_cast<const T*>(job.values.data) + piece.first_sum * column_stride;
  const auto gather = [&](auto columns) {
    const int64_t capacity = kBufferTerms / columns;
    for (int64_t first = piece.rows.begin; first < piece.rows.end; first += capacity) {
      const int64_t rows = smaller(capacity, piece.rows.end - first);
      for (int64_t i = 0; i < rows; ++i) {
        // Past the end of this group, these are the next one's rows.
        __builtin_prefetch(values + order[smaller(first + i + kPrefetchRows, last)] * row_stride);
        const T* row = values + order[first + i] * row_stride;
        for (int c = 0; c < columns; ++c) buffer[i * columns + c] = row[c * column_stride];
      }
      add_matrix(set, Matrix<T>{buffer, rows, columns, columns, 1}, totals);
    }
  };
  if (piece.sums == 3) return gather(std::integral_constant<int, 3>{});
  gather(piece.sums);
}

// Returns the rows kept.
template <class T, class Total>
REDUCE_INLINE int64_t add_values(InstructionSet set, const Job& job, const Piece& piece,
                                 Total* totals) {
  const int64_t first = piece.first_sum * job.column_stride;
  if (job.order) {
    job.order.visit([&](const auto* order) { add_gathered<T>(set, job, piece, order, totals); });
    return piece.rows.size();
  }
  if (job.drops_rows()) {
    return add_buffered<T, T>(set, job, piece, totals, [&](int64_t, const T* row, T* terms) {
      for (int c = 0; c < piece.sums; ++c) terms[c] = row[first + c * job.column_stride];
    });
  }
  if (piece.rows.size() == 0) return 0;
  const T* data = static_cast<const T*>(job.values.data) +
                  job.values.offset_of(piece.group, piece.rows.begin) + first;
  add_matrix(
      set, Matrix<T>{data, piece.rows.size(), piece.sums, job.values.row_stride, job.column_stride},
      totals);
  return piece.rows.size();
}

template <class T>
REDUCE_INLINE double as_double(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<double>(value);
  } else {
    return widen(value);
  }
}

template <class T, class Total>
int64_t add_products(InstructionSet set, const Job& job, const Piece& piece, Total* totals) {
  ColumnPair pairs[kMaxLanes];
  for (int sum = 0; sum < piece.sums; ++sum) pairs[sum] = column_pair(piece.first_sum + sum);
  const double* centre = job.centre + piece.group * job.columns;
  return add_buffered<T, double>(
      set, job, piece, totals, [&](int64_t, const T* row, double* terms) {
        for (int sum = 0; sum < piece.sums; ++sum) {
          const auto [i, j] = pairs[sum];
          terms[sum] = centred_product(as_double(row[i * job.column_stride]), centre[i],
                                       as_double(row[j * job.column_stride]), centre[j]);
        }
      });
}

// Weighted values, and integers read as float64.
template <class T, class Total>
int64_t add_converted(InstructionSet set, const Job& job, const Piece& piece, Total* totals) {
  const int per_output = job.sums_per_output();
  const int64_t first = piece.first_sum / per_output;
  const int64_t outputs = piece.sums / per_output;
  const auto write = [&](int64_t number, const T* row, double* terms) {
    const double weight = job.weights ? weight_at(job, piece.group, number) : 1;
    for (int64_t c = 0; c < outputs; ++c) {
      terms[c * per_output + per_output - 1] = weight;
      terms[c * per_output] = weight * as_double(row[(first + c) * job.column_stride]);
    }
  };
  return add_buffered<T, double>(set, job, piece, totals, write);
}

template <class T, class Total>
REDUCE_INLINE int64_t add_terms(InstructionSet set, const Job& job, const Piece& piece,
                                Total* totals) {
  if constexpr (!std::is_integral_v<T>) {
    if (job.centre != nullptr) return add_products<T>(set, job, piece, totals);
    if (!job.weights) return add_values<T>(set, job, piece, totals);
  }
  return add_converted<T>(set, job, piece, totals);
}

// For integer results: `add(total, value)` takes each value as it is.
template <class T, class Total, class Add>
int64_t add_integers(const Job& job, const Piece& piece, Total* totals, const Add& add) {
  const T* values = static_cast<const T*>(job.values.data) + piece.first_sum * job.column_stride;
  if (piece.sums == 1 && job.values.row_stride == 1 && !job.order) {
    Total total = totals[0];
    for (int64_t row = piece.rows.begin; row < piece.rows.end; ++row) add(total, values[row]);
    totals[0] = total;
    return piece.rows.size();
  }
  for (int64_t place = piece.rows.begin; place < piece.rows.end; ++place) {
    const T* row = values + (job.order ? job.order[place] : place) * job.values.row_stride;
    for (int c = 0; c < piece.sums; ++c) add(totals[c], row[c * job.column_stride]);
  }
  return piece.rows.size();
}

}  // namespace reduce::cpu
