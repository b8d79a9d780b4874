// What a row adds to each output: a formula of its values, times its weight if there is one.
#pragma once

#include <utility>

#include "job/arrays.h"
#include "job/nd_layout.h"
#include "job/ties.h"
#include "job/weights.h"

namespace reduce {

enum class TermKind : uint8_t { kValue, kOuter };

struct Terms {
  Operand values;
  int64_t columns = 0;
  TermKind term = TermKind::kValue;
  // The weights are the bytes of Ties::bits, and choose among the terms.
  bool weights_are_ties = false;
  // [groups, columns], for a formula that subtracts one. For narrow values with no weights, a
  // finite entry is a multiple of 2^-264 under 2^128, as their means are.
  const double* center = nullptr;
  Factor weights;  // for each row, or each of its heads
  // In place of the values' row and group strides. It lies in the host's memory.
  const NdLayout* nd_layout = nullptr;
  WeightSummary weight_summary;

  // For each group.
  REDUCE_INLINE int64_t outputs() const;

  REDUCE_INLINE bool are_bare_values() const { return term == TermKind::kValue && !weights; }
  REDUCE_INLINE bool are_float_values() const {
    return are_bare_values() && is_float(values.dtype);
  }

  REDUCE_INLINE bool weighs_each_element() const {
    return weights.has_heads() && weights.span == 1;
  }

  // Whether every term is a float32, so that float64 sums of them cannot overflow.
  REDUCE_INLINE bool has_narrow_terms() const {
    return are_bare_values() && values.dtype < DType::kFloat64;
  }

  // Whether a column's values follow one another in memory.
  REDUCE_INLINE bool has_consecutive_rows() const {
    return values.row_stride == 1 && !values.gather;
  }
};

// A formula serves one output of one group. It names the columns that it reads, makes a term of
// their values as float64, and says where in the results its output goes.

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

// An entry of the symmetric (x - center)(x - center)^T. Outputs are (0,0), (1,0), (1,1), (2,0), ...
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

  // Three float64 operations. The build forbids fusing them.
  REDUCE_INLINE double operator()(const double (&input)[kInputs]) const {
    return (input[0] - center[0]) * (input[1] - center[1]);
  }

  template <class Visit>
  static REDUCE_INLINE void place(int64_t columns, int64_t group, int64_t output, Visit visit) {
    const auto [first, second] = pair_of(output);
    visit((group * columns + first) * columns + second);
    visit((group * columns + second) * columns + first);
  }

  static REDUCE_INLINE constexpr std::pair<int, int> pair_of(int64_t output) {
    int first = 0;
    while (outputs(first + 1) <= output) ++first;
    return {first, static_cast<int>(output - outputs(first))};
  }

  // GCC does not fold that loop unless it must.
  template <int kOutput>
  static REDUCE_INLINE std::pair<int, int> pair_of(
      std::integral_constant<int, kOutput> /*output*/) {
    constexpr std::pair<int, int> kPair = pair_of(kOutput);
    return kPair;
  }
};

// Calls `function` with a blank formula of that kind.
REDUCE_CALLS_EITHER_SIDE
template <class Function>
REDUCE_INLINE auto with_formula(TermKind dtype, const Function& function) {
  if (dtype == TermKind::kOuter) return function(OuterTerm{});
  return function(ValueTerm{});
}

REDUCE_INLINE int64_t Terms::outputs() const {
  return with_formula(term, [&](auto formula) { return formula.outputs(columns); });
}

// `read(column)` gives one of the row's values.
template <class Formula, class Read>
REDUCE_INLINE double term_of(const Formula& formula, const Read& read) {
  double input[Formula::kInputs];
  for (int k = 0; k < Formula::kInputs; ++k) input[k] = read(formula.column[k]);
  return formula(input);
}

// For weights that are not scaled. A product is exact if both have at most 26 bits, as float32
// values do. Else it rounds, the same everywhere. Ties select, since a product with 0 would keep a
// NaN.
REDUCE_INLINE double weighted(const Terms& terms, double term, double weight, int64_t column) {
  if (!terms.weights_are_ties) return weight * term;
  return has_tie(static_cast<unsigned>(weight), column % kTiesPerByte) ? term : 0;
}

}  // namespace reduce
