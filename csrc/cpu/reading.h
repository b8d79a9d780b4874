// Reads the terms of a piece of a job, and passes them to the summing loops. A strided job is read
// in place. Most other jobs first write their terms to a small buffer.
#pragma once

#include <cstdlib>

#include "cpu/summing.h"
#include "cpu/term_writers.h"
#include "job/strided_view.h"

namespace reduce::cpu {

// A buffer of this many float64 terms fits a 48 KiB L1 cache, together with the lanes that sum it.
inline constexpr int kBufferTerms = 4096;
// A block of this many rows repays the set-up of Loops::add_staged.
inline constexpr int64_t kStagedBlockRows = 2 * kBlockRows;

template <class Term, class Total>
__attribute__((noinline)) int64_t add_buffered(const Loops& loops, const Job& job,
                                               const Piece& piece, Total* totals,
                                               int64_t (*write)(const Job&, const Piece&, Term*)) {
  Term buffer[kBufferTerms];
  const int width = totals_of(job, piece);
  const int64_t capacity = kBufferTerms / width;
  int64_t kept = 0;
  for (Piece subpiece = piece; subpiece.rows.begin < piece.rows.end;
       subpiece.rows.begin = subpiece.rows.end) {
    subpiece.rows.end = subpiece.rows.begin + min(capacity, piece.rows.end - subpiece.rows.begin);
    const int64_t rows = write(job, subpiece, buffer);
    add_matrix(loops, Matrix<Term>{buffer, rows, width, width, 1}, totals);
    kept += rows;
  }
  return kept;
}

template <class T, class Total>
int64_t add_float_values(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  if (!is_strided(job)) return add_buffered<T>(loops, job, piece, totals, write_values<T>);
  const Operand& values = job.values;
  const T* data = values_of<T>(job, piece.group) + piece.rows.begin * values.row_stride +
                  piece.first_output * values.column_stride;
  add_matrix(
      loops,
      Matrix<T>{data, piece.rows.size(), piece.outputs, values.row_stride, values.column_stride},
      totals);
  return piece.rows.size();
}

// Whether add_gathered_blocks() takes the piece. That function reads rows where they lie, through a
// list of their numbers, which for unweighted rows pays only if a row fills a vector.
inline bool takes_gathered_blocks(const Job& job, const Piece& piece) {
  // With so few columns, finding each row and its weight would take most of the time.
  const bool is_thin = piece.outputs <= 4 && !job.values.gather && !job.drops_rows();
  if (job.weights) return sums_gathered_products(job) && !(is_thin && takes_staged_rows(job));
  return job.drops_rows() && piece.outputs >= kVectorLanes && has_adjacent_terms(job);
}

// Sums weighted or masked rows a block at a time, without copying them. It serves a group that is
// too long for a run, that drops rows, or that its run left undecided.
template <class T>
int64_t add_gathered_blocks(const Loops& loops, const Job& job, const Piece& piece,
                            Estimate* totals) {
  // Products get shorter blocks, since the error bound of a rough sum grows with its number of
  // rows.
  const int64_t step = job.weights ? kBlockRows / 4 : kBlockRows;
  int64_t sources[kBlockRows];
  int64_t numbers[kBlockRows];
  Job gathered = job;
  Lanes<double> lanes;
  int64_t kept = 0;
  for (Piece subpiece = piece; subpiece.rows.begin < piece.rows.end;
       subpiece.rows.begin = subpiece.rows.end) {
    subpiece.rows.end = subpiece.rows.begin + min(step, piece.rows.end - subpiece.rows.begin);
    RowRange rows = subpiece.rows;
    if (job.drops_rows()) {
      gathered.rows = for_each_kept_row<T>(
          job, subpiece, [&](int64_t place, int64_t row, const T* /*row_values*/) {
            sources[place] = job.values.gather[row];
            numbers[place] = job.unsorted(row);
          });
      gathered.values.gather.list = IndexArray::of(sources);
      gathered.weights.gather.list = IndexArray::of(numbers);
      rows = {0, gathered.rows};
    }
    kept += rows.size();
    const bool exact = is_exact(&lanes, [&] {
      const RowRange columns{piece.first_output, piece.first_output + piece.outputs};
      loops.of<T>().add_gathered(gathered, piece.group, rows, columns, lanes, 0);
    });
    if (!exact && !job.weights) {
      add_buffered<T>(loops, job, subpiece, totals, write_values<T>);
      continue;
    }
    const auto sum = [&](int lane, RoughField which) {
      return exact ? Estimate{lanes.field[which][lane]}
                   : rough_sum(lanes, lane, rows.size(), which);
    };
    for (int c = 0; c < piece.outputs; ++c) totals[c].merge(sum(c, kTermsField));
    if (job.divides_by_weight()) totals[piece.outputs].merge(sum(0, kWeightsField));
  }
  return kept;
}

// Whether add_staged_blocks() takes the piece.
inline bool takes_staged_blocks(const Job& job, const Piece& piece) {
  static_assert(OuterTerm::outputs(OuterTerm::kMaxColumns) <= kTileColumns);
  if (!takes_staged_rows(job) || has_thin_matrix(job)) return false;
  return job.term == TermKind::kValue || piece.outputs == job.outputs();
}

// Sums the products of a covariance, or weighted values, a block at a time.
inline int64_t add_staged_blocks(const Loops& loops, const Job& job, const Piece& piece,
                                 Estimate* totals) {
  const bool roughly =
      piece.has_rough_matrix || (has_narrow_products(job) && has_narrow_results(job));
  const RowRange outputs{piece.first_output, piece.first_output + piece.outputs};
  int64_t kept = 0;
  for (RowRange rows = piece.rows; rows.begin < piece.rows.end; rows.begin = rows.end) {
    rows.end = rows.begin + min(kStagedBlockRows, piece.rows.end - rows.begin);
    kept += loops.add_staged(job, piece.group, rows, outputs, roughly, totals);
  }
  return kept;
}

// Adds integer values to integer sums or to extremes, neither of which converts them to floats.
template <class T, class Total>
int64_t add_integers(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  const int64_t stride = job.values.column_stride;
  if (job.combine == Combine::kIntegerSum && piece.outputs == 1 && job.has_consecutive_rows() &&
      !job.drops_rows()) {
    const T* first =
        values_of<T>(job, piece.group) + piece.first_output * stride + piece.rows.begin;
    totals->add(loops.add_integers(first, job.values.dtype, piece.rows.size()));
    return piece.rows.size();
  }
  const uint64_t flipped_bits = integer_term(job, 0);
  return for_each_kept_row<T>(
      job, piece, [=](int64_t /*place*/, int64_t /*row*/, const T* row_values) {
        for (int c = 0; c < piece.outputs; ++c)
          totals[c].add(static_cast<int64_t>(row_values[(piece.first_output + c) * stride]) ^
                        flipped_bits);
      });
}

// Adds the terms of a piece to its totals_of() totals, and returns the number of rows kept.
template <class Total>
int64_t add_piece(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  if (piece.rows.size() == 0) return 0;
  return with_element_type(job.values.dtype, [&]<class T>(T /*zero*/) -> int64_t {
    if constexpr (kIsSum<Total>) {
      if constexpr (!kIsInteger<T> && sizeof(T) < 8 && std::is_same_v<Total, Estimate>) {
        if (takes_gathered_blocks(job, piece))
          return add_gathered_blocks<T>(loops, job, piece, totals);
      }
      if constexpr (std::is_same_v<Total, Estimate>) {
        if (takes_staged_blocks(job, piece)) return add_staged_blocks(loops, job, piece, totals);
      }
      if constexpr (!kIsInteger<T>) {
        if (job.are_float_values()) return add_float_values<T>(loops, job, piece, totals);
      }
      if (job.weights.has_heads() && !job.divides_by_weight())
        return add_buffered<double>(loops, job, piece, totals, write_heads);
      return add_buffered<double>(loops, job, piece, totals, write_terms);
    } else if constexpr (kIsInteger<T> && !std::is_same_v<Total, Extremes<uint32_t>>) {
      return add_integers<T>(loops, job, piece, totals);
    } else if constexpr (!kIsInteger<T> && std::is_same_v<Total, Extremes<BitsOf<T>>>) {
      return add_float_values<T>(loops, job, piece, totals);
    } else {
      std::abort();  // No job has these totals for this type.
    }
  });
}

}  // namespace reduce::cpu
