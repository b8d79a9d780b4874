// The door to the hand-tuned loops and kernels. They take what is named here and nothing else, so a
// new kind of job goes to the general ones until someone opens it.
#pragma once

#include <optional>

#include "job/job.h"

namespace reduce {

// The terms are the float values of every row of a matrix ...
inline bool takes_every_value(const Job& job) {
  return job.are_float_values() && !job.drops_rows() && job.nd_layout == nullptr;
}

// ... and the rows lie one stride apart.
inline bool is_strided(const Job& job) { return takes_every_value(job) && !job.values.gather; }

// Narrow values in adjacent columns. Any weights are ties, or narrow. A product of two narrow
// values has at most 48 bits and lies within 2^±300, so each term is a float64 and no sum of them
// overflows.
inline bool has_adjacent_terms(const Job& job) {
  const Factor& weights = job.weights;
  const bool fits_weights =
      !weights || job.weights_are_ties ||
      (job.weighs_each_element() ? weights.dtype == job.values.dtype && weights.column_stride == 1
                                 : weights.dtype < DType::kFloat64);
  return job.term == TermKind::kValue && job.values.dtype < DType::kFloat64 &&
         job.values.column_stride == 1 && fits_weights;
}

// Narrow values of any layout, times narrow weights.
inline bool has_narrow_products(const Job& job) {
  return job.term == TermKind::kValue && job.values.dtype < DType::kFloat64 && job.weights &&
         !job.weights_are_ties && job.weights.dtype < DType::kFloat64;
}

// Adjacent terms in every row of segments, with simple outputs.
inline bool has_gathered_rows(const Job& job) {
  return has_adjacent_terms(job) && job.is_ragged() && !job.drops_rows() && job.are_simple();
}

// Leaves room in an int to number the threads of a last block, and the rows of a last step.
inline constexpr int64_t kIntLimit = INT32_MAX - (1 << 20);

// A plain job with simple outputs of the values' type, whose offsets fit an int. Kernels that are
// bound by latency read only this: each further line of their arguments is a cache miss.
struct StridedView : Groups {
  const void* values;
  int group_stride;
  int row_stride;
  int column_stride;
  Outputs outputs;
};

inline std::optional<StridedView> strided_view(const Job& job) {
  const Operand& values = job.values;
  if (!is_strided(job) || !job.are_simple() || job.result_dtype != values.dtype ||
      values.group_offsets != nullptr)
    return std::nullopt;
  if (max(max(job.groups, job.rows), job.columns) > kIntLimit) return std::nullopt;
  const int64_t extent = job.groups * values.group_stride + job.rows * values.row_stride +
                         job.columns * values.column_stride;
  if (extent > kIntLimit || job.row_lists() * job.rows + job.groups > kIntLimit / job.columns)
    return std::nullopt;
  return StridedView{job,
                     values.data,
                     static_cast<int>(values.group_stride),
                     static_cast<int>(values.row_stride),
                     static_cast<int>(values.column_stride),
                     job};
}

}  // namespace reduce
