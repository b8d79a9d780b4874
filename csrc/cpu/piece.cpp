// The passes over up to 64 rows of a piece. They are compiled once, for the vector loops too.
#include "cpu/piece.h"

namespace reduce::cpu {
namespace {

// Bit i of the result is `holds(first + i)`. `count` is from 1 to 64.
template <class Holds>
REDUCE_INLINE uint64_t rows_where(int64_t first, int count, const Holds& holds) {
  uint64_t bits = 0;
  for (int i = count - 1; i >= 0; --i) bits = 2 * bits + static_cast<uint64_t>(holds(first + i));
  return bits;
}

template <class T>
__attribute__((noinline)) uint64_t finite_rows_of(const Job& job, int64_t group, int64_t first,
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

}  // namespace

__attribute__((noinline)) uint64_t unmasked_rows(const Job& job, int64_t group, int64_t first,
                                                 int count) {
  return rows_where(first, count, [&](int64_t row) { return job.mask_at(group, row); });
}

uint64_t finite_rows(const Job& job, int64_t group, int64_t first, int count) {
  return with_float_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    return finite_rows_of<T>(job, group, first, count);
  });
}

__attribute__((noinline)) int64_t read_weights(const Job& job, int64_t group, int64_t head,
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

}  // namespace reduce::cpu
