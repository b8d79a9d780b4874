// The tests that admit a job to the hand-tuned loops and kernels. Those take only the jobs that are
// named here, so a new kind of job goes to the general code until a test here admits it.
#pragma once

#include <optional>

#include "job/job.h"

namespace reduce {

// Whether the terms are the bare float values of a matrix, with no row dropped.
inline bool takes_every_value(const Job& job) {
  return job.are_float_values() && !job.drops_rows() && job.nd_layout == nullptr;
}

// Whether the job takes every value, and its rows also lie one stride apart.
inline bool is_strided(const Job& job) { return takes_every_value(job) && !job.values.gather; }

// Whether the terms are narrow values in adjacent columns, and any weights are ties or are narrow.
// A product of two narrow values has at most 48 bits and lies within 2^±300, so each term is
// exactly a float64 and no sum of terms overflows.
inline bool has_adjacent_terms(const Job& job) {
  const Factor& weights = job.weights;
  const bool fits_weights =
      !weights || job.weights_are_ties ||
      (job.weighs_each_element() ? weights.dtype == job.values.dtype && weights.column_stride == 1
                                 : weights.dtype < DType::kFloat64);
  return job.term == TermKind::kValue && job.values.dtype < DType::kFloat64 &&
         job.values.column_stride == 1 && fits_weights;
}

// Whether the terms are narrow values, in any layout, times narrow weights.
inline bool has_narrow_products(const Job& job) {
  return job.term == TermKind::kValue && job.values.dtype < DType::kFloat64 && job.weights &&
         !job.weights_are_ties && job.weights.dtype < DType::kFloat64;
}

// Whether the job has adjacent terms, keeps every row of its segments, and has simple outputs.
inline bool has_gathered_rows(const Job& job) {
  return has_adjacent_terms(job) && job.is_ragged() && !job.drops_rows() && job.are_simple();
}

// The largest size or offset of a StridedView. It is below INT32_MAX so that an int can also number
// the spare threads of the last block, and the spare rows of a loop's last step.
inline constexpr int64_t kIntLimit = INT32_MAX - (1 << 20);

// A compact form of a strided job whose outputs are simple and of the values' type, and whose
// offsets fit an int. Kernels that are bound by latency take this in place of a Job, since each
// further cache line of their arguments costs a cache miss.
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
