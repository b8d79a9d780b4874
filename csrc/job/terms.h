// What a row adds to each output: a formula of its values, times its weight if there is one.
#pragma once

#include <utility>

#include "job/arrays.h"
#include "job/nd_layout.h"
#include "job/ties.h"
#include "job/weights.h"

namespace reduce {

enum class TermKind : uint8_t { kValue, kOuter };

// The part of a job that describes its terms.
struct Terms {
  Operand values;
  int64_t columns = 0;
  TermKind term = TermKind::kValue;
  // Whether the weights are the bytes of Ties::bits, which select terms rather than multiply them.
  bool weights_are_ties = false;
  // The center of each group, [groups, columns], for a formula that subtracts a center. For narrow
  // values with no weights, a finite entry must be a multiple of 2^-264 and under 2^128 in
  // magnitude, as the means of such values are.
  const double* center = nullptr;
  Factor weights;  // one for each row, or one for each head of each row
  // If given, this layout replaces the values' row and group strides. It lies in host memory.
  const NdLayout* nd_layout = nullptr;
  WeightSummary weight_summary;

  // The number of outputs of each group.
  REDUCE_INLINE int64_t outputs() const;

  // Values are "bare" if they are the terms as they stand, with no formula and no weights.
  REDUCE_INLINE bool are_bare_values() const { return term == TermKind::kValue && !weights; }
  REDUCE_INLINE bool are_float_values() const {
    return are_bare_values() && is_float(values.dtype);
  }

  REDUCE_INLINE int64_t heads() const { return weights.has_heads() ? columns / weights.span : 1; }

  REDUCE_INLINE bool weighs_each_element() const {
    return weights.has_heads() && weights.span == 1;
  }

  // Whether every term is exactly a float32, so that float64 sums of the terms cannot overflow.
  REDUCE_INLINE bool has_narrow_terms() const {
    return are_bare_values() && values.dtype < DType::kFloat64;
  }

  // Whether a column's values follow one another in memory.
  REDUCE_INLINE bool has_consecutive_rows() const {
    return values.row_stride == 1 && !values.gather;
  }
};

// A formula computes the terms of one output of one group, and of() builds it for that output.
// `column` names the columns that the formula reads, operator() makes a term from their float64
// values, and place() visits each position of the output in the results.

// The value of one column.
struct ValueTerm {
  static constexpr int kInputs = 1;
  static constexpr bool kNeedsCenter = false;
  static constexpr int64_t kMaxColumns = INT64_MAX;
  int64_t column[kInputs];

  static REDUCE_INLINE constexpr int64_t outputs(int64_t columns) { return columns; }

  static REDUCE_INLINE ValueTerm of(const Terms& /*terms*/, int64_t /*group*/, int64_t output) {
    return {{output}};
  }

  REDUCE_INLINE double operator()(const double (&input)[kInputs]) const { return input[0]; }

  template <class Visit>
  static REDUCE_INLINE void place(int64_t columns, int64_t group, int64_t output, Visit visit) {
    visit(group * columns + output);
  }
};

// An entry of the symmetric matrix (x - center)(x - center)^T. The outputs are the lower triangle,
// row by row: (0,0), (1,0), (1,1), (2,0), ...
struct OuterTerm {
  static constexpr int kInputs = 2;
  static constexpr bool kNeedsCenter = true;
  static constexpr int64_t kMaxColumns = 16;
  int column[kInputs];
  double center[kInputs];

  static REDUCE_INLINE constexpr int64_t outputs(int64_t columns) {
    return columns * (columns + 1) / 2;
  }

  template <class Number>
  static REDUCE_INLINE OuterTerm of(const Terms& terms, int64_t group, Number output) {
    const auto [first, second] = pair_of(output);
    const double* center = terms.center + group * terms.columns;
    return {{first, second}, {center[first], center[second]}};
  }

  // A term is defined by these three rounded float64 operations, so the build forbids fusing them.
  REDUCE_INLINE double operator()(const double (&input)[kInputs]) const {
    return (input[0] - center[0]) * (input[1] - center[1]);
  }

  template <class Visit>
  static REDUCE_INLINE void place(int64_t columns, int64_t group, int64_t output, Visit visit) {
    const auto [first, second] = pair_of(output);
    visit((group * columns + first) * columns + second);
    visit((group * columns + second) * columns + first);
  }

  // The row and the column of the matrix that an output stands for.
  static REDUCE_INLINE constexpr std::pair<int, int> pair_of(int64_t output) {
    // A binary search for the last row that starts at or before the output.
    static_assert(kMaxColumns == 16);
    const auto start_of = [](int row) { return row * (row + 1) / 2; };
    int first = 0;
    for (int step = 8; step > 0; step /= 2)
      first += start_of(first + step) <= static_cast<int>(output) ? step : 0;
    return {first, static_cast<int>(output) - start_of(first)};
  }

  // An overload for a constant output, since GCC does not fold the loop above unless it must.
  template <int kOutput>
  static REDUCE_INLINE std::pair<int, int> pair_of(
      std::integral_constant<int, kOutput> /*output*/) {
    constexpr std::pair<int, int> kPair = pair_of(kOutput);
    return kPair;
  }
};

// Calls `function` with a value-initialised formula of the type that `kind` names.
REDUCE_CALLS_EITHER_SIDE
template <class Function>
REDUCE_INLINE auto with_formula(TermKind kind, const Function& function) {
  if (kind == TermKind::kOuter) return function(OuterTerm{});
  return function(ValueTerm{});
}

REDUCE_INLINE int64_t Terms::outputs() const {
  return with_formula(term, [&](auto formula) { return formula.outputs(columns); });
}

// One row's term, before any weight. `read(column)` gives the row's value in that column.
template <class Formula, class Read>
REDUCE_INLINE double term_of(const Formula& formula, const Read& read) {
  double input[Formula::kInputs];
  for (int k = 0; k < Formula::kInputs; ++k) input[k] = read(formula.column[k]);
  return formula(input);
}

// Applies a weight that needs no WeightScale to a term. The product is exact if both factors have
// at most 26 bits, as float32 values do. Otherwise it rounds, in the same way on every device. Ties
// select the term rather than multiply it, since a NaN times 0 would stay a NaN.
REDUCE_INLINE double weighted(const Terms& terms, double term, double weight, int64_t column) {
  if (!terms.weights_are_ties) return weight * term;
  return has_tie(static_cast<unsigned>(weight), column % kTiesPerByte) ? term : 0;
}

}  // namespace reduce
