// Writes the terms of a piece to a buffer, for the jobs that cannot be summed in place.
#pragma once

#include <array>

#include "cpu/piece.h"
#include "cpu/summing.h"
#include "job/results.h"

namespace reduce::cpu {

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

}  // namespace reduce::cpu
