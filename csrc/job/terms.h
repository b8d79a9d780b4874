// What a job reads from one row, for any element type. The tuned loops give the same terms.
#pragma once

#include "job/job.h"

namespace reduce {

// Three float64 operations. The build forbids fusing them.
REDUCE_INLINE double centred_product(double a, double a_centre, double b, double b_centre) {
  return (a - a_centre) * (b - b_centre);
}

REDUCE_INLINE double value_at(const Job& job, int64_t group, int64_t row, int64_t column) {
  return load_double(job.values.data, job.values.kind,
                     job.values.offset_of(group, row) + column * job.column_stride);
}

REDUCE_INLINE double weight_at(const Job& job, int64_t group, int64_t row) {
  return load_float(job.weights.data, job.weights.kind, job.weights.offset_of(group, row));
}

REDUCE_INLINE bool mask_keeps(const Job& job, int64_t group, int64_t row) {
  return !job.mask || load_as<uint8_t>(job.mask.data, job.mask.offset_of(group, row)) != 0;
}

REDUCE_INLINE bool keeps_row(const Job& job, int64_t group, int64_t row) {
  if (!mask_keeps(job, group, row)) return false;
  for (int64_t column = 0; job.skip_nonfinite && column < job.columns; ++column) {
    if (!is_finite(value_at(job, group, row, column))) return false;
  }
  return true;
}

// The row's term of sum number `sum`, which is below job.sums().
REDUCE_INLINE double term_at(const Job& job, int64_t group, int64_t row, int64_t sum) {
  if (job.weights) {
    const double weight = weight_at(job, group, row);
    return sum % 2 == 1 ? weight : weight * value_at(job, group, row, sum / 2);
  }
  if (job.centre == nullptr) return value_at(job, group, row, sum);
  const ColumnPair pair = column_pair(sum);
  const double* centre = job.centre + group * job.columns;
  return centred_product(value_at(job, group, row, pair.first), centre[pair.first],
                         value_at(job, group, row, pair.second), centre[pair.second]);
}

}  // namespace reduce
