// Which values equal their group's minimum or maximum. It is all that the derivatives need of them.
#pragma once

#include "job/arrays.h"

namespace reduce {

inline constexpr int kTiesPerByte = 8;

REDUCE_INLINE int64_t tie_bytes(int64_t columns) { return ceil_div(columns, kTiesPerByte); }
REDUCE_INLINE bool has_tie(unsigned bits, int64_t place) { return (bits >> place & 1) != 0; }

// The zeros tie. So does every NaN, since it made the end a NaN too.
template <class Real>
REDUCE_INLINE bool is_tie(Real value, Real end) {
  return (value == end) | (value != value);
}

struct Ties {
  // tie_bytes() for each row of the job, lowest bit first. Rows that are not kept get none.
  uint8_t* bits = nullptr;
  void* counts = nullptr;  // [groups, columns]
  DType count_dtype = DType::kInt32;

  REDUCE_INLINE explicit operator bool() const { return counts != nullptr; }
};

}  // namespace reduce
