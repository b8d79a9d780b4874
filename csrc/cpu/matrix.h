// Adds the columns of a strided matrix to one total each, through the widest loop that fits.
// A total is an Estimate, a WideSum or an Extremes.
#pragma once

#include <numeric>

#include "cpu/lanes.h"

namespace reduce::cpu {

template <class T>
struct Matrix {
  const T* data;
  int64_t rows;
  int columns;  // at most kMaxLanes
  int64_t row_stride;
  int64_t column_stride;
};

template <class Total>
inline constexpr bool kIsSum = std::is_same_v<Total, Estimate> || std::is_same_v<Total, WideSum>;

template <class Total, class T>
using LaneFor = std::conditional_t<kIsSum<Total>, SumLane<T>, ExtremesLane<T>>;

template <class Sum, class T>
__attribute__((noinline)) void add_one_by_one(const T* data, int64_t count, int64_t stride,
                                              Sum& sum) {
  for (int64_t i = 0; i < count; ++i) sum.add(widen(data[i * stride]));
}

// `lane` holds the `count` elements that lie `stride` apart from `data` on.
template <class Total, class T>
REDUCE_INLINE void fold(const LaneFor<Total, T>& lane, const T* data, int64_t count, int64_t stride,
                        Total& total) {
  if (lane.fold_into(total)) return;
  if constexpr (kIsSum<Total>) add_one_by_one(data, count, stride, total);
}

// Columns share the loop over rows, whose end is the branch that short groups mispredict.
template <int kColumns, class Total, class T>
REDUCE_INLINE void add_few_columns(const T* data, int64_t rows, const Matrix<T>& matrix,
                                   Total* totals) {
  LaneFor<Total, T> lanes[kColumns];
  for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 3
    for (int c = 0; c < kColumns; ++c)
      lanes[c].add(data[row * matrix.row_stride + c * matrix.column_stride]);
  }
#pragma GCC unroll 3
  for (int c = 0; c < kColumns; ++c) {
    fold(lanes[c], data + c * matrix.column_stride, rows, matrix.row_stride, totals[c]);
  }
}

template <class Total, class T>
REDUCE_INLINE void add_by_scalar_lanes(const Matrix<T>& matrix, Total* totals) {
  for (int64_t first = 0; first < matrix.rows; first += kLaneRows) {
    const int64_t rows = smaller<int64_t>(kLaneRows, matrix.rows - first);
    const T* data = matrix.data + first * matrix.row_stride;
    int c = 0;
    for (; c + 3 <= matrix.columns; c += 3)
      add_few_columns<3>(data + c * matrix.column_stride, rows, matrix, totals + c);
    for (; c < matrix.columns; ++c)
      add_few_columns<1>(data + c * matrix.column_stride, rows, matrix, totals + c);
  }
}

// About what a core's own cache holds. Under it, prefetching only costs instructions.
inline constexpr int64_t kCachedBytes = int64_t{2} << 20;

// Columns are adjacent. Each row of lanes covers `span` rows of the matrix and the gaps between
// them; lanes over a gap are never folded.
template <class Total, class T>
void add_by_vector_lanes(InstructionSet set, const Matrix<T>& matrix, int span, Total* totals) {
  using Lane = LaneFor<Total, T>;
  const auto width_of = [&](int64_t rows) {
    return static_cast<int>((rows - 1) * matrix.row_stride + matrix.columns);
  };
  const int64_t stride = span * matrix.row_stride;
  const int width = span == 1 ? matrix.columns : static_cast<int>(stride);
  const bool far = matrix.rows * matrix.row_stride * int64_t{sizeof(T)} > kCachedBytes;
  typename Lane::Row lanes;
  for (int64_t first = 0; first < matrix.rows; first += int64_t{kLaneRows} * span) {
    const T* data = matrix.data + first * matrix.row_stride;
    const int64_t rows = smaller(int64_t{kLaneRows} * span, matrix.rows - first);
    // The gap after the last row may lie outside the tensor.
    const int64_t whole = (width == width_of(span) ? rows : rows - 1) / span;
    const int64_t left = rows - whole * span;
    for (int lane = 0; lane < width; ++lane) lanes.set(lane, Lane{});
    add_rows<Lane, T>(set, lanes, {data, whole, width, stride, far});
    if (left > 0)
      add_rows<Lane, T>(set, lanes, {data + whole * stride, 1, width_of(left), stride, false});
    for (int row = 0; row < span; ++row) {
      for (int column = 0; column < matrix.columns; ++column) {
        const auto lane = static_cast<int>(row * matrix.row_stride) + column;
        fold(lanes.get(lane), data + lane, whole + (row < left ? 1 : 0), stride, totals[column]);
      }
    }
  }
}

// The elements of the widest vector, for the narrowest type.
inline constexpr int kVectorLanes = 32;
// Under this many elements, setting vector lanes up costs more than they save.
inline constexpr int kMinVectorElements = 96;

// How many rows to lay side by side, so that lanes fill whole vectors and each gets several terms.
inline int span_for(int64_t rows, int64_t row_stride) {
  const int64_t filling = kVectorLanes / std::gcd<int64_t>(row_stride, kVectorLanes);
  int64_t span = filling * ceil_div(2 * int64_t{kVectorLanes}, filling * row_stride);
  while (span > 1 && (span * row_stride > kMaxLanes || span * 8 > rows)) span /= 2;
  return static_cast<int>(span);
}

template <class Total, class T>
__attribute__((noinline)) void add_large_matrix(InstructionSet set, const Matrix<T>& matrix,
                                                Total* totals) {
  const bool adjacent = matrix.column_stride == 1 || matrix.columns == 1;
  const bool small_gaps =
      matrix.row_stride >= matrix.columns && matrix.row_stride <= 2 * matrix.columns + 2;
  if (adjacent && small_gaps) {
    add_by_vector_lanes(set, matrix, span_for(matrix.rows, matrix.row_stride), totals);
  } else if (adjacent && matrix.columns >= 8) {
    add_by_vector_lanes(set, matrix, 1, totals);
  } else if (matrix.row_stride == 1 && matrix.rows >= kMinVectorElements) {
    for (int column = 0; column < matrix.columns; ++column) {
      const Matrix<T> run{matrix.data + column * matrix.column_stride, matrix.rows, 1, 1, 1};
      add_by_vector_lanes(set, run, span_for(run.rows, 1), totals + column);
    }
  } else {
    add_by_scalar_lanes(matrix, totals);
  }
}

template <class Total, class T>
REDUCE_INLINE void add_matrix(InstructionSet set, const Matrix<T>& matrix, Total* totals) {
  if (matrix.rows * matrix.columns < kMinVectorElements) {
    add_by_scalar_lanes(matrix, totals);
  } else {
    add_large_matrix(set, matrix, totals);
  }
}

}  // namespace reduce::cpu
