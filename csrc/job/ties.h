// Ties: the values that equal their group's minimum or maximum. The derivatives of an extreme need
// to know nothing else about the values.
#pragma once

#include "job/arrays.h"

namespace reduce {

inline constexpr int kTiesPerByte = 8;

REDUCE_INLINE int64_t tie_bytes(int64_t columns) { return ceil_div(columns, kTiesPerByte); }
REDUCE_INLINE bool has_tie(unsigned bits, int64_t bit) { return (bits >> bit & 1) != 0; }

// +0 and -0 tie with each other. Every NaN is a tie too, since it made its group's extreme a NaN.
template <class Real>
REDUCE_INLINE bool is_tie(Real value, Real extreme) {
  return (value == extreme) | (value != value);
}

// Where a job's ties go: a bit for each value, and the number of ties of each extreme.
struct Ties {
  // tie_bytes() bytes for each row of the job, with the first column in the lowest bit. A row that
  // is not kept has no ties.
  uint8_t* bits = nullptr;
  void* counts = nullptr;  // [groups, columns]
  DType count_dtype = DType::kInt32;

  REDUCE_INLINE explicit operator bool() const { return counts != nullptr; }
};

}  // namespace reduce
