// Reads the terms of a piece of a job, and passes them to the summing loops. A strided job is read
// in place. Most other jobs first write their terms to a small buffer.
#pragma once

#include <array>
#include <cstdlib>

#include "cpu/fixed_count.h"
#include "cpu/summing.h"
#include "job/results.h"
#include "job/strided_view.h"

namespace reduce::cpu {

// A piece is a range of rows and a range of outputs of one group. It is what one call reads.
struct Piece {
  int64_t group;
  RowRange rows;
  int64_t first_output;
  int outputs;  // at most kTileColumns
  // Asks for add_outer_blocks(), whose estimates are quick but loose.
  bool sums_whole_matrix = false;
};

// The number of totals of a piece: one for each output, and then one for the weights if the job
// divides by their sum. There is only one such total, so in that case a piece lies within one head.
REDUCE_INLINE int totals_of(const Job& job, const Piece& piece) {
  return piece.outputs + job.sums_per_output() - 1;
}

// A buffer of this many float64 terms fits a 48 KiB L1 cache, together with the lanes that sum it.
inline constexpr int kBufferTerms = 4096;

template <class T>
REDUCE_INLINE const T* values_of(const Job& job, int64_t group) {
  return static_cast<const T*>(job.values.data) + job.values.start_of(group);
}

// Bit i of the result is `holds(first + i)`. `count` is from 1 to 64.
template <class Holds>
REDUCE_INLINE uint64_t rows_where(int64_t first, int count, const Holds& holds) {
  uint64_t bits = 0;
  for (int i = count - 1; i >= 0; --i) bits = 2 * bits + static_cast<uint64_t>(holds(first + i));
  return bits;
}

__attribute__((noinline)) inline uint64_t unmasked_rows(const Job& job, int64_t group,
                                                        int64_t first, int count) {
  return rows_where(first, count, [&](int64_t row) { return job.mask_at(group, row); });
}

template <class T>
__attribute__((noinline)) uint64_t finite_rows(const Job& job, int64_t group, int64_t first,
                                               int count) {
  return with_fixed_count(job.columns, [&, values = values_of<T>(job, group)](auto columns) {
    return rows_where(first, count, [&](int64_t row) {
      const T* row_values = values + job.values.gather[row] * job.values.row_stride;
      int good = 1;
      for (int64_t c = 0; c < columns; ++c)
        good &= is_finite(as_real(row_values[c * job.values.column_stride]));
      return good;
    });
  });
}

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
    if (!is_float(job.values.dtype)) return all;
    return with_float_type(job.values.dtype, [&]<class T>(T /*zero*/) {
      return finite_rows<T>(job, group, first, count);
    });
  };
  return {first, job.kept(all, [&] { return unmasked_rows(job, group, first, count); }, finite)};
}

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

// Each write_ function below fills `buffer` with totals_of() terms for each row that the job keeps,
// and returns the number of rows written.

template <class T>
int64_t write_values(const Job& job, const Piece& piece, T* __restrict buffer) {
  const int64_t stride = job.values.column_stride;
  const int64_t first = piece.first_output * stride;
  return with_fixed_count(piece.outputs, [&](auto columns) {
    const auto copy = [=](int64_t place, const T* row_values) {
      for (int c = 0; c < columns; ++c) buffer[place * columns + c] = row_values[c * stride];
    };
    if (job.drops_rows() || !job.values.gather)
      return for_each_kept_row<T>(job, piece,
                                  [=](int64_t place, int64_t /*row*/, const T* row_values) {
                                    copy(place, row_values + first);
                                  });
    // Gathered rows lie anywhere, so this loop is kept short enough to have many reads in flight.
    job.values.gather.list.visit([&, rows = piece.rows, last = job.rows - 1](const auto* list) {
      const T* values = values_of<T>(job, piece.group) + first;
      const int64_t row_stride = job.values.row_stride;
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        // Near the end of this group, this prefetches the rows of the next group.
        __builtin_prefetch(values + list[min(row + kPrefetchRows, last)] * row_stride);
        copy(row - rows.begin, values + list[row] * row_stride);
      }
    });
    return piece.rows.size();
  });
}

// Writes the terms of `rows`, each multiplied by its row's entry in `factors`, and returns the
// number of rows. This loop is the only part of write_terms() that is compiled for each type.
template <class T, class Formula>
int64_t write_products(const Job& job, const Piece& piece, KeptRows rows, const double* factors,
                       double* __restrict buffer) {
  const Operand operand = job.values;
  const T* values = values_of<T>(job, piece.group);
  const int width = totals_of(job, piece);
  const auto write = [&]<class Count>(Count outputs, const auto& formula_of) REDUCE_INLINE_LAMBDA {
    constexpr bool kIsPoint = Formula::kInputs > 1 && !std::is_integral_v<Count>;
    return rows.for_each([&](int64_t place, int64_t row) REDUCE_INLINE_LAMBDA {
      const T* row_values = values + operand.gather[row] * operand.row_stride;
      const auto read = [&](int64_t column) {
        return as_double(row_values[column * operand.column_stride]);
      };
      const double factor = factors[place];
      double* terms = buffer + place * width;
      if constexpr (kIsPoint) {
        // Each value enters several terms, and is converted only once.
        const double point[] = {read(0), read(1), read(2)};
        for (int c = 0; c < outputs; ++c)
          terms[c] = factor * term_of(formula_of(c), [&](int column) { return point[column]; });
      } else {
        for (int c = 0; c < outputs; ++c) terms[c] = factor * term_of(formula_of(c), read);
      }
    });
  };
  const auto formula_of = [&, first = piece.first_output](int c) {
    return Formula::of(job, piece.group, first + c);
  };
  if constexpr (Formula::kInputs == 1) {
    return with_fixed_count(piece.outputs,
                            [&](auto outputs) { return write(outputs, formula_of); });
  } else {
    if (piece.first_output == 0 && piece.outputs == Formula::outputs(3)) {
      // The piece has all outputs of three-column points. With constant output numbers, the
      // compiler knows which columns each formula reads, and keeps those in registers.
      return [&]<int... kOutput>(std::integer_sequence<int, kOutput...> all) {
        const Formula known[] = {
            Formula::of(job, piece.group, std::integral_constant<int, kOutput>{})...};
        return write(std::integral_constant<int, all.size()>{},
                     [&](int c) REDUCE_INLINE_LAMBDA { return known[c]; });
      }(std::make_integer_sequence<int, Formula::outputs(3)>{});
    }
    Formula formulas[kTileColumns];
    for (int c = 0; c < piece.outputs; ++c) formulas[c] = formula_of(c);
    return write(piece.outputs, [&](int c) { return formulas[c]; });
  }
}

// The write_products() for the job's type and formula.
inline auto products_writer(const Job& job) {
  return with_element_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    return with_formula(job.term,
                        [](auto formula) { return &write_products<T, decltype(formula)>; });
  });
}

// The factors that leave terms as they are.
inline constexpr auto kOnes = [] {
  std::array<double, KeptRows::kMost> ones{};
  ones.fill(1);
  return ones;
}();

// Stores the weight that each of `rows` has for `head`, and returns the number of rows.
__attribute__((noinline)) inline int64_t read_weights(const Job& job, int64_t group, int64_t head,
                                                      KeptRows rows, double* __restrict found) {
  const Operand weights = job.weights;
  const int64_t start = weights.start_of(group) + head * weights.column_stride;
  return with_element_type(weights.dtype, [&]<class T>(T /*zero*/) {
    return rows.for_each([&](int64_t place, int64_t row) {
      found[place] =
          as_double(load_as<T>(weights.data, start + weights.gather[row] * weights.row_stride));
    });
  });
}

// The writer for a piece with at most one weight for each row.
inline int64_t write_terms(const Job& job, const Piece& piece, double* __restrict buffer) {
  const auto write = products_writer(job);
  const int width = totals_of(job, piece);
  const int64_t head = job.weights.head_of(piece.first_output);
  const WeightScale scale = job.weight_summary.scale(piece.group, head);
  int64_t kept = 0;
  for (int64_t first = piece.rows.begin; first < piece.rows.end; first += KeptRows::kMost) {
    const KeptRows rows = kept_rows(job, piece.group, first, piece.rows.end);
    double* terms = buffer + kept * width;
    if (!job.weights) {
      kept += write(job, piece, rows, kOnes.data(), terms);
      continue;
    }
    double weights[KeptRows::kMost];
    double scaled[KeptRows::kMost];
    const int64_t count = read_weights(job, piece.group, head, rows, weights);
    bool underflows = false;
    for (int64_t i = 0; i < count; ++i) {
      scaled[i] = scale.scaled(weights[i]);
      underflows |= scale.underflows(weights[i]);
      if (width > piece.outputs) terms[i * width + piece.outputs] = scaled[i];
    }
    // A weight that underflows when it is scaled must be applied to the finished term.
    kept += write(job, piece, rows, underflows ? kOnes.data() : scaled, terms);
    for (int64_t i = 0; underflows && i < count; ++i, terms += width) {
      for (int c = 0; c < piece.outputs; ++c) terms[c] = scale.product(weights[i], terms[c]);
    }
  }
  return kept;
}

// Whether the job is the weighted mean of every point of a float32 cloud. In write_terms(), such a
// job would spend most of its time finding the rows, so it has write_points() instead.
inline bool weighs_whole_points(const Job& job) {
  return job.term == TermKind::kValue && job.columns == 3 && job.divides_by_weight() &&
         job.values.dtype == DType::kFloat32 && job.weights.dtype == DType::kFloat32 &&
         !job.weights.has_heads() && !job.drops_rows() && !job.values.gather;
}

inline int64_t write_points(const Job& job, const Piece& piece, double* __restrict buffer) {
  const Operand values = job.values;
  const float* point =
      static_cast<const float*>(values.data) + values.offset_of(piece.group, piece.rows.begin);
  const float* weight = static_cast<const float*>(job.weights.data) +
                        job.weights.offset_of(piece.group, piece.rows.begin);
  for (int64_t row = 0; row < piece.rows.size(); ++row, buffer += 4) {
    buffer[3] = weight[row * job.weights.row_stride];
    for (int c = 0; c < 3; ++c)
      buffer[c] = buffer[3] * point[row * values.row_stride + c * values.column_stride];
  }
  return piece.rows.size();
}

// The writer for a piece that may cover several heads, and so several weights in a row. A job that
// divides by its weights has no such piece.
inline int64_t write_heads(const Job& job, const Piece& piece, double* buffer) {
  const auto write = products_writer(job);
  int64_t head[kTileColumns];
  for (int c = 0; c < piece.outputs; ++c) head[c] = job.weights.head_of(piece.first_output + c);
  int64_t kept = 0;
  for (int64_t first = piece.rows.begin; first < piece.rows.end; first += KeptRows::kMost) {
    const KeptRows rows = kept_rows(job, piece.group, first, piece.rows.end);
    double* written = buffer + kept * piece.outputs;
    kept += write(job, piece, rows, kOnes.data(), written);
    rows.for_each([&](int64_t place, int64_t row) {
      double* terms = written + place * piece.outputs;
      double weight = 0;
      for (int c = 0; c < piece.outputs; ++c) {
        if (c == 0 || head[c] != head[c - 1]) weight = job.weights.at(piece.group, row, head[c]);
        terms[c] = weighted(job, terms[c], weight, piece.first_output + c);
      }
    });
  }
  return kept;
}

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
  if (job.weights) return sums_gathered_products(job);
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

// Sums the products of a job that sums_outer_products(), a block at a time. The piece must have
// every output of the job.
template <class T>
int64_t add_outer_blocks(const Loops& loops, const Job& job, const Piece& piece, Estimate* totals) {
  static_assert(OuterTerm::outputs(OuterTerm::kMaxColumns) <= kTileColumns);
  const auto columns = static_cast<int>(job.columns);
  const Operand& values = job.values;
  const bool reads_in_place = values.column_stride == 1 && !values.gather && !job.drops_rows();
  T buffer[kBlockRows * OuterTerm::kMaxColumns];
  Lanes<double> lanes;
  int64_t kept = 0;
  for (int64_t first = piece.rows.begin; first < piece.rows.end; first += kBlockRows) {
    const RowRange rows{first, first + min(kBlockRows, piece.rows.end - first)};
    const Block<T> block =
        reads_in_place
            ? Block<T>{values_of<T>(job, piece.group) + first * values.row_stride, rows.size(),
                       columns, values.row_stride}
            : Block<T>{buffer, write_values(job, {piece.group, rows, 0, columns}, buffer), columns,
                       columns};
    loops.of<T>().add_outer(block, job.center + piece.group * columns, lanes);
    Estimate* total = totals;
    for (int i = 0; i < columns; ++i) {
      for (int lane = i * columns; lane <= i * columns + i; ++lane)
        (total++)->merge({lanes.field[0][lane], 0, lanes.field[1][lane]});
    }
    kept += block.rows;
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
      if (piece.outputs == 3 && weighs_whole_points(job))
        return add_buffered<double>(loops, job, piece, totals, write_points);
      if constexpr (!kIsInteger<T> && sizeof(T) < 8 && std::is_same_v<Total, Estimate>) {
        if (takes_gathered_blocks(job, piece))
          return add_gathered_blocks<T>(loops, job, piece, totals);
        if (piece.sums_whole_matrix) return add_outer_blocks<T>(loops, job, piece, totals);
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
