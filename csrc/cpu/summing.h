// Adds the columns of a strided matrix to one total each, through the fastest loop that fits.
// A total is an Estimate, an ExactSum or an Extremes.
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
    return {data + first * row_stride, smaller(most, rows - first), columns, row_stride,
            column_stride};
  }

  Matrix column(int c) const { return {data + c * column_stride, rows, 1, row_stride, 1}; }
};

template <class Total>
inline constexpr bool kIsSum = std::is_same_v<Total, Estimate> || std::is_same_v<Total, ExactSum>;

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

// Adds the blocks of one matrix, each in the cheapest way that its total can use.
template <class Total, class T>
class BlockAdder {
 public:
  BlockAdder(const Loops& loops, int columns, Total* totals)
      : loops_(loops.of<T>()), columns_(columns), totals_(totals) {}

  void add(const Block<T>& block) {
    if constexpr (kIsSum<Total>) {
      add_sums(block);
    } else {
      Lanes<BitsOf<T>> lanes;
      loops_.find_extremes(block, lanes);
      fold(block, [&](int lane, Total& total) { total.merge(extremes_in(lanes, lane)); });
    }
  }

 private:
  // Lane i belongs to column i % columns_.
  template <class Fold>
  REDUCE_INLINE void fold(const Block<T>& block, const Fold& fold_lane) const {
    for (int first = 0; first < block.width; first += columns_) {
      for (int c = 0; c < columns_; ++c) fold_lane(first + c, totals_[c]);
    }
  }

  void add_sums(const Block<T>& block) {
    Lanes<double> lanes;
    if constexpr (std::is_same_v<Total, Estimate> && sizeof(T) < 8) {
      if (rounded_in_a_row_ == kBlocksBeforeRough) {
        loops_.add_roughly(block, lanes);
        return fold(block, [&](int lane, Estimate& total) {
          total.merge(rough_sum(lanes, lane, block.rows));
        });
      }
    }
    const bool exact = loops_.try_add(block, lanes);
    rounded_in_a_row_ = exact ? 0 : rounded_in_a_row_ + 1;
    if (exact && sizeof(T) < 8)
      return fold(block, [&](int lane, Total& total) { total.add(lanes.part[0][lane]); });
    if (!exact) loops_.estimate(block, lanes);
    fold(block, [&](int lane, Total& total) {
      const Estimate sum = exact ? bare_sum<T>(lanes, lane) : estimate_in(lanes, lane);
      if constexpr (std::is_same_v<Total, Estimate>) {
        total.merge(sum);
      } else if (sum.error == 0) {
        total.add(sum.head);
        total.add(sum.tail);
      } else {
        add_one_by_one(Matrix<T>{block.data + lane, block.rows, 1, block.stride, 1}, &total);
      }
    });
  }

  const TypedLoops<T>& loops_;
  int columns_;
  Total* totals_;
  int64_t rounded_in_a_row_ = 0;
};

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
  const int64_t stride = span * matrix.row_stride;
  BlockAdder<Total, T> adder(loops, matrix.columns, totals);
  for (int64_t first = 0; first < spans; first += kBlockRows) {
    adder.add({matrix.data + first * stride, smaller(kBlockRows, spans - first),
               span * matrix.columns, stride});
  }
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
