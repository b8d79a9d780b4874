// Adds some rows of a job to totals: in place if the job is plain, else through a small buffer.
#pragma once

#include <bit>

#include "cpu/matrix.h"
#include "job/terms.h"

namespace reduce::cpu {

// Some rows and some outputs of one group.
struct Piece {
  int64_t group;
  RowRange rows;
  int64_t first_output;
  int outputs;  // at most kTileColumns
};

// Each output has a total. The weights have one more, which comes last.
REDUCE_INLINE int totals_of(const Job& job, const Piece& piece) {
  return piece.outputs + (job.weights ? 1 : 0);
}

// With its lanes, a buffer of this many float64 terms fits a 48 KiB L1 cache.
inline constexpr int kBufferTerms = 4096;

// Calls `function(count)`, with a constant for the widths of points, whose loops then unroll.
template <class T, class Count, class Function>
REDUCE_INLINE auto with_fixed_count(Count count, const Function& function) {
  if constexpr (!kIsInteger<T>) {
    if (count == 3) return function(std::integral_constant<int, 3>{});
    if (count == 4) return function(std::integral_constant<int, 4>{});
  }
  return function(count);
}

// Bit i says whether the job keeps row `first + i`, of `count` up to 64.
// A job that drops rows has no order.
template <class T>
uint64_t kept_rows(const Job& job, int64_t group, int64_t first, int count) {
  uint64_t kept = ~uint64_t{0} >> (64 - count);
  const auto keep_if = [&](const auto& keeps) {
    uint64_t bits = 0;
    for (int i = count - 1; i >= 0; --i) bits = 2 * bits + static_cast<uint64_t>(keeps(i));
    kept &= bits;
  };
  if (job.mask) keep_if([&](int i) { return mask_keeps(job, group, first + i); });
  if constexpr (!kIsInteger<T>) {
    if (!job.skip_nonfinite) return kept;
    const T* values = static_cast<const T*>(job.values.data) + job.values.offset_of(group, first);
    with_fixed_count<T>(job.columns, [&](auto columns) {
      keep_if([&](int i) {
        int finite = 1;
        for (int64_t c = 0; c < columns; ++c)
          finite &= is_finite(widen(values[i * job.values.row_stride + c * job.column_stride]));
        return finite;
      });
    });
  }
  return kept;
}

// `write(row number, row's values, terms)` makes one row of terms. Returns the rows kept.
template <class T, class Term, class Total, class Write>
int64_t add_buffered(const Loops& loops, const Job& job, const Piece& piece, Total* totals,
                     Write write) {
  Term buffer[kBufferTerms];
  const int width = totals_of(job, piece);
  const int64_t capacity = kBufferTerms / width;
  const IndexArray order = job.order;
  const int64_t row_stride = job.values.row_stride;
  const T* values = static_cast<const T*>(job.values.data) + job.values.start_of(piece.group);
  int64_t kept = 0;
  for (int64_t first = piece.rows.begin; first < piece.rows.end;) {
    const int64_t end = smaller(piece.rows.end, first + capacity);
    int64_t rows = 0;
    // A word of bits spares a branch for each row, which could not be predicted.
    for (; first < end; first = smaller(end, first + 64)) {
      const auto count = static_cast<int>(smaller<int64_t>(64, end - first));
      for (uint64_t bits = kept_rows<T>(job, piece.group, first, count); bits != 0;
           bits &= bits - 1) {
        const int64_t place = first + std::countr_zero(bits);
        const int64_t row = order ? order[place] : place;
        write(row, values + row * row_stride, buffer + rows++ * width);
      }
    }
    add_matrix(loops, Matrix<Term>{buffer, rows, width, width, 1}, totals);
    kept += rows;
  }
  return kept;
}

// Rows by number. They lie anywhere, so the loop is kept short enough to have many reads in flight.
template <class T, class Total, class Row, class Count>
void add_gathered(const Loops& loops, const Job& job, const Piece& piece, const Row* order,
                  Count columns, Total* totals) {
  T buffer[kBufferTerms];
  const int64_t row_stride = job.values.row_stride;
  const int64_t column_stride = job.column_stride;
  const int64_t last = job.rows - 1;
  const T* values = static_cast<const T*>(job.values.data) + piece.first_output * column_stride;
  const int64_t capacity = kBufferTerms / columns;
  for (int64_t first = piece.rows.begin; first < piece.rows.end; first += capacity) {
    const int64_t rows = smaller(capacity, piece.rows.end - first);
    for (int64_t i = 0; i < rows; ++i) {
      // Past the end of this group, these are the next one's rows.
      __builtin_prefetch(values + order[smaller(first + i + kPrefetchRows, last)] * row_stride);
      const T* row = values + order[first + i] * row_stride;
      for (int c = 0; c < columns; ++c) buffer[i * columns + c] = row[c * column_stride];
    }
    add_matrix(loops, Matrix<T>{buffer, rows, columns, columns, 1}, totals);
  }
}

// Returns the rows kept.
template <class T, class Total>
int64_t add_values(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  if (piece.rows.size() == 0) return 0;
  const int64_t stride = job.column_stride;
  const int64_t first = piece.first_output * stride;
  if (job.is_plain()) {
    const T* data = static_cast<const T*>(job.values.data) +
                    job.values.offset_of(piece.group, piece.rows.begin) + first;
    add_matrix(loops,
               Matrix<T>{data, piece.rows.size(), piece.outputs, job.values.row_stride, stride},
               totals);
    return piece.rows.size();
  }
  return with_fixed_count<T>(piece.outputs, [&](auto columns) {
    if (job.order) {
      job.order.visit(
          [&](const auto* order) { add_gathered<T>(loops, job, piece, order, columns, totals); });
      return piece.rows.size();
    }
    return add_buffered<T, T>(loops, job, piece, totals, [=](int64_t, const T* row, T* terms) {
      for (int c = 0; c < columns; ++c) terms[c] = row[first + c * stride];
    });
  });
}

template <class T>
REDUCE_INLINE double as_double(T value) {
  if constexpr (kIsInteger<T>) {
    return static_cast<double>(value);
  } else {
    return widen(value);
  }
}

template <class T, class Total>
int64_t add_products(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  const double* centre = job.centre + piece.group * job.columns;
  const auto product = [centre, stride = job.column_stride](const T* row, ColumnPair pair) {
    return centred_product(as_double(row[pair.first * stride]), centre[pair.first],
                           as_double(row[pair.second * stride]), centre[pair.second]);
  };
  if (piece.first_output == 0 && piece.outputs == 6) {
    return add_buffered<T, double>(
        loops, job, piece, totals, [product](int64_t, const T* row, double* __restrict terms) {
          constexpr ColumnPair kPairs[] = {column_pair(0), column_pair(1), column_pair(2),
                                           column_pair(3), column_pair(4), column_pair(5)};
          for (int c = 0; c < 6; ++c) terms[c] = product(row, kPairs[c]);
        });
  }
  ColumnPair pairs[kTileColumns];
  for (int c = 0; c < piece.outputs; ++c) pairs[c] = column_pair(piece.first_output + c);
  return add_buffered<T, double>(loops, job, piece, totals,
                                 [&](int64_t, const T* row, double* terms) {
                                   for (int c = 0; c < piece.outputs; ++c)
                                     terms[c] = product(row, pairs[c]);
                                 });
}

// Weighted values, and integers read as float64.
template <class T, class Total>
int64_t add_converted(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  // weight_at() would find the group again for each row, which slows N×3 data by a fifth.
  const RowArray weights = job.weights;
  const int64_t first_weight = weights.start_of(piece.group);
  const int64_t stride = job.column_stride;
  const int64_t first = piece.first_output * stride;
  return with_fixed_count<T>(piece.outputs, [&](auto columns) {
    return add_buffered<T, double>(
        loops, job, piece, totals, [=](int64_t number, const T* row, double* __restrict terms) {
          double weight = 1;
          if (weights) {
            const int64_t offset = first_weight + number * weights.row_stride;
            terms[columns] = weight = load_float(weights.data, weights.kind, offset);
          }
          for (int c = 0; c < columns; ++c) terms[c] = weight * as_double(row[first + c * stride]);
        });
  });
}

template <class T, class Total>
__attribute__((noinline)) int64_t add_terms(const Loops& loops, const Job& job, const Piece& piece,
                                            Total* totals) {
  if constexpr (!kIsInteger<T>) {
    if (job.centre != nullptr) return add_products<T>(loops, job, piece, totals);
    if (!job.weights) return add_values<T>(loops, job, piece, totals);
  }
  return add_converted<T>(loops, job, piece, totals);
}

// For integer results: `add(total, value)` takes each value as it is.
template <class T, class Total, class Add>
int64_t add_each_integer(const Job& job, const Piece& piece, Total* totals, const Add& add) {
  const T* values = static_cast<const T*>(job.values.data) + piece.first_output * job.column_stride;
  for (int64_t place = piece.rows.begin; place < piece.rows.end; ++place) {
    const T* row = values + (job.order ? job.order[place] : place) * job.values.row_stride;
    for (int c = 0; c < piece.outputs; ++c) add(totals[c], row[c * job.column_stride]);
  }
  return piece.rows.size();
}

}  // namespace reduce::cpu
