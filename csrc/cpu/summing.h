// Adds the columns of a strided matrix to one total each, through the fastest loop that fits.
// A total is an Estimate, an Superaccumulator or an Extremes.
#pragma once

#include <numeric>

#include "cpu/simd/table.h"

namespace reduce::cpu {

// More rows fold less often, but one addition among them is likelier to round.
inline constexpr int64_t kBlockRows = 512;
// The same holds for more columns.
inline constexpr int kTileColumns = 256;
// After this many blocks in a row that rounded, the data spans many binades, as squares do. Rough
// sums still settle its float32 results, unless its terms cancel. Without them, a sum of squares
// takes three times as long.
inline constexpr int kBlocksBeforeRough = 2;
// Under this many elements, a vector loop costs more than it saves.
inline constexpr int kMinVectorElements = 48;

template <class T>
struct Matrix {
  const T* data;
  int64_t rows;
  int columns;  // at most kMaxLanes
  int64_t row_stride;
  int64_t column_stride;

  Matrix rows_from(int64_t first, int64_t most) const {
    return {data + first * row_stride, min(most, rows - first), columns, row_stride, column_stride};
  }

  Matrix column(int c) const { return {data + c * column_stride, rows, 1, row_stride, 1}; }
};

template <class Total>
inline constexpr bool kIsSum =
    std::is_same_v<Total, Estimate> || std::is_same_v<Total, Superaccumulator>;

template <class Total, class T>
__attribute__((noinline)) void add_one_by_one(const Matrix<T>& matrix, Total* totals) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int c = 0; c < matrix.columns; ++c) {
      const auto value = as_real(matrix.data[row * matrix.row_stride + c * matrix.column_stride]);
      if constexpr (kIsSum<Total>) {
        totals[c].add(value);
      } else {
        totals[c].add(key_of(value));
      }
    }
  }
}

// Adds a block in the cheapest way that its totals can use. True if its bare sums proved exact.
template <class Total, class T>
bool add_block(const TypedLoops<T>& loops, const Block<T>& block, int columns, Total* totals,
               bool roughly) {
  Lanes<std::conditional_t<kIsSum<Total>, double, BitsOf<T>>> lanes;
  // Lane i belongs to column i % columns.
  const auto fold = [&](const auto& fold_lane) REDUCE_INLINE_LAMBDA {
    for (int first = 0; first < block.width; first += columns) {
      for (int c = 0; c < columns; ++c) fold_lane(first + c, totals[c]);
    }
  };
  if constexpr (!kIsSum<Total>) {
    loops.find_extremes(block, lanes);
    fold([&](int lane, Total& total) { total.merge(extremes_in(lanes, lane)); });
    return true;
  } else {
    if constexpr (std::is_same_v<Total, Estimate> && sizeof(T) < 8) {
      if (roughly) {
        loops.add_roughly(block, lanes);
        fold([&](int lane, Estimate& total) { total.merge(rough_sum(lanes, lane, block.rows)); });
        return false;
      }
    }
    const bool exact = loops.try_add(block, lanes);
    if (exact && sizeof(T) < 8) {
      fold([&](int lane, Total& total) { total.add(lanes.part[0][lane]); });
      return true;
    }
    if (!exact) loops.estimate(block, lanes);
    fold([&](int lane, Total& total) {
      const Estimate sum = exact ? bare_sum<T>(lanes, lane) : estimate_in(lanes, lane);
      if constexpr (std::is_same_v<Total, Estimate>) {
        total.merge(sum);
      } else if (sum.error == 0) {
        total.add(sum.leading);
        total.add(sum.trailing);
      } else {
        add_one_by_one(Matrix<T>{block.data + lane, block.rows, 1, block.stride, 1}, &total);
      }
    });
    return exact;
  }
}

// The same for any number of rows.
template <class Total, class T>
void add_blocks(const Loops& loops, const Block<T>& all, int columns, Total* totals) {
  int64_t rounded_in_a_row = 0;
  for (int64_t first = 0; first < all.rows; first += kBlockRows) {
    const Block<T> block{all.data + first * all.stride, min(kBlockRows, all.rows - first),
                         all.width, all.stride};
    const bool roughly = rounded_in_a_row >= kBlocksBeforeRough;
    const bool exact = add_block(loops.of<T>(), block, columns, totals, roughly);
    rounded_in_a_row = exact ? 0 : rounded_in_a_row + 1;
  }
}

// How many rows to lay side by side, so that lanes fill whole vectors and each gets many terms.
template <class T>
int span_for(const Matrix<T>& matrix) {
  if (matrix.row_stride != matrix.columns) return 1;
  const int filling = kVectorLanes / std::gcd(matrix.columns, kVectorLanes);
  const auto span =
      static_cast<int>(filling * ceil_div(2 * kVectorLanes, filling * matrix.columns));
  return span * matrix.columns <= kTileColumns && matrix.rows >= 16 * span ? span : 1;
}

template <class Total, class T>
__attribute__((noinline)) void add_adjacent_columns(const Loops& loops, const Matrix<T>& matrix,
                                                    Total* totals) {
  if (matrix.rows * matrix.columns < kMinVectorElements) return add_one_by_one(matrix, totals);
  const int span = span_for(matrix);
  const int64_t spans = matrix.rows / span;
  const Block<T> all{matrix.data, spans, span * matrix.columns, span * matrix.row_stride};
  add_blocks(loops, all, matrix.columns, totals);
  if (spans * span < matrix.rows)
    add_adjacent_columns(loops, matrix.rows_from(spans * span, span), totals);
}

template <class Total, class T>
void add_matrix(const Loops& loops, const Matrix<T>& matrix, Total* totals) {
  if (matrix.rows * matrix.columns < kMinVectorElements) return add_one_by_one(matrix, totals);
  if (matrix.column_stride == 1) return add_adjacent_columns(loops, matrix, totals);
  // Where columns share cache lines, each reads a block while it is still cached.
  const int64_t step = matrix.row_stride == 1 ? matrix.rows : kBlockRows;
  for (int64_t first = 0; first < matrix.rows; first += step) {
    for (int c = 0; c < matrix.columns; ++c)
      add_adjacent_columns(loops, matrix.rows_from(first, step).column(c), totals + c);
  }
}

}  // namespace reduce::cpu
