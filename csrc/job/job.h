// One reduction, described the same way for both devices: which rows form a group, what is read
// from a row, and how the terms combine.
#pragma once

#include "job/arrays.h"

namespace reduce {

enum class Operation : uint8_t {
  kSum,
  kMean,
  kState,       // the exact sum and the count, not rounded
  kExtremes,    // `result` takes the minimum and `maximum` the maximum
  kIntegerSum,  // wraps around, as torch's does
};

struct RowRange {
  int64_t begin;
  int64_t end;

  REDUCE_INLINE int64_t size() const { return end - begin; }
};

struct ColumnPair {
  int first;
  int second;
};

inline constexpr int kMaxCovarianceColumns = 16;

// Pairs are numbered (0,0), (1,0), (1,1), (2,0), ...
REDUCE_INLINE constexpr ColumnPair column_pair(int64_t number) {
  ColumnPair pair{0, static_cast<int>(number)};
  while (pair.second > pair.first) pair.second -= ++pair.first;
  return pair;
}

struct Job {
  // Groups. With `offsets` they share one list of `rows` rows; else each has `rows` of its own.
  int64_t groups = 0;
  int64_t rows = 0;
  IndexArray lengths;
  IndexArray offsets;
  IndexArray order;  // maps each of `rows` to one of `source_rows`
  int64_t source_rows = 0;
  bool checks_order = false;  // the caller gave it, so entries that no group reads count too

  // Terms: the values, or weight * value, or products of the values less `centre`.
  RowArray values;
  int64_t columns = 0;
  int64_t column_stride = 0;
  RowArray mask;
  RowArray weights;
  const double* centre = nullptr;  // [groups, columns]
  bool skip_nonfinite = false;

  // Results.
  Operation operation = Operation::kSum;
  ResultArray result;
  ResultArray maximum;
  double* precise_mean = nullptr;  // takes the same means, rounded to float64
  uint64_t fill = 0;               // the bits for a group with no row
  int64_t correction = 0;          // taken off a mean's count

  // On CUDA, for a ragged job: a flag that earlier kernels leave 0 if they did the work.
  const int* only_if = nullptr;

  REDUCE_INLINE bool is_already_done() const { return only_if != nullptr && *only_if == 0; }

  REDUCE_INLINE bool has_results() const { return groups > 0 && columns > 0; }

  // Results for each group.
  REDUCE_INLINE int64_t outputs() const {
    return centre != nullptr ? columns * (columns + 1) / 2 : columns;
  }

  // A weighted output has two sums, side by side: the products, then the weights.
  REDUCE_INLINE int sums_per_output() const { return weights ? 2 : 1; }
  REDUCE_INLINE int64_t sums() const { return outputs() * sums_per_output(); }

  // Whether every term is a float32, so that float64 sums of them cannot overflow.
  REDUCE_INLINE bool has_narrow_terms() const {
    return values.kind < Kind::kFloat64 && !weights && centre == nullptr;
  }

  REDUCE_INLINE bool drops_rows() const { return mask || skip_nonfinite; }

  // Whether the terms are the float values of every row.
  REDUCE_INLINE bool reads_float_values() const {
    return is_float(values.kind) && !drops_rows() && !weights && centre == nullptr;
  }

  // ... and of consecutive rows, just as they lie in memory.
  REDUCE_INLINE bool is_plain() const { return reads_float_values() && !order; }

  // ... with groups one stride apart, and only results of the values' type.
  REDUCE_INLINE bool is_usual() const {
    return is_plain() && result.kind == values.kind && values.group_offsets == nullptr &&
           precise_mean == nullptr;
  }

  // Whether a column's values follow one another in memory.
  REDUCE_INLINE bool has_consecutive_rows() const { return values.row_stride == 1 && !order; }

  // How many lists of `rows` rows there are.
  REDUCE_INLINE int64_t row_lists() const { return offsets ? 1 : groups; }

  // As given, so a caller checks it before reading rows.
  REDUCE_INLINE RowRange rows_of(int64_t group) const {
    if (offsets) return {offsets[group], offsets[group + 1]};
    return {0, lengths ? lengths[group] : rows};
  }

  REDUCE_INLINE bool holds(RowRange range) const {
    return 0 <= range.begin && range.begin <= range.end && range.end <= rows;
  }

  // The segments that a scatter's rows form once `places` of them are sorted by group.
  template <class Row>
  Job grouped_by(const Row* group_offsets, const Row* row_order, int64_t places) const {
    Job grouped = *this;
    grouped.offsets = {group_offsets, sizeof(Row) == 8};
    grouped.order = {row_order, sizeof(Row) == 8};
    grouped.source_rows = rows;
    grouped.rows = places;
    return grouped;
  }
};

}  // namespace reduce
