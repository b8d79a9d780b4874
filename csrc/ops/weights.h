// The passes over the weights that must run before a job divides by the weights. See job/weights.h.
#pragma once

#include "ops/call.h"

namespace reduce::ops {

// Whether the products of the job's weights and terms can leave float64's range.
inline bool needs_scaled_weights(const Job& job) {
  return job.weights && job.weights.dtype != DType::kBool &&
         (job.values.dtype == DType::kFloat64 || job.weights.dtype == DType::kFloat64);
}

// Stores the lowest and highest weight of each group's kept rows in job.weight_summary. The job
// must already have its values.
inline void find_weight_ranges(Call& call) {
  Job& job = call.job;
  if (!job.has_results()) return;
  call.mark_nonfinite_rows();
  const Factor& weights = job.weights;
  const int64_t heads = job.heads();
  auto* lowest = call.scratch<double>(2 * job.groups * heads);
  double* highest = lowest + job.groups * heads;
  call.reduce_other({job,
                     {{weights, heads > 1 ? weights.column_stride : 1}, heads},
                     {.combine = Combine::kExtremes,
                      .result_dtype = DType::kFloat64,
                      .minimum = lowest,
                      .maximum = highest}});
  job.weight_summary = {lowest, highest, heads};
}

// Adds each group's WeightSums to job.weight_summary. The weights must be floats with no heads, and
// find_weight_ranges() must have run. Unless `ratios` is null, it receives each weight divided by
// the largest weight of its group.
inline void find_weight_sums(Call& call, double* ratios) {
  constexpr int64_t kTerms = sizeof(WeightSums) / sizeof(double);
  Job& job = call.job;
  auto* sums = call.scratch<WeightSums>(job.groups);
  // A separate Call owns the terms, so that they are freed before the covariance allocates scratch.
  Call pass(call.device());
  auto* terms = pass.scratch<WeightSums>(job.row_lists() * job.rows);
  pass.elementwise({job, {}, 1, 1}, WeightTerms{{job.weights}, job.weight_summary, terms, ratios});
  const int64_t group_stride = job.layout == GroupLayout::kPadded ? job.rows * kTerms : 0;
  // Rows that the mask drops have terms of zero, so this sum needs no mask.
  pass.reduce_other({{static_cast<const Groups&>(job)},
                     {{{terms, DType::kFloat64, kTerms, group_stride}, 1}, kTerms},
                     {.result_dtype = DType::kFloat64, .result = sums}});
  job.weight_summary.sums = sums;
}

// If the job has weights, makes `outputs` divide by their total.
inline void divide_by_weights(Call& call, Outputs& outputs) {
  if (!call.job.weights) return;
  outputs.divide_by = DivideBy::kWeight;
  if (needs_scaled_weights(call.job) && !call.job.weight_summary) find_weight_ranges(call);
}

}  // namespace reduce::ops
