// Adds each column of a strided matrix to a total, through the fastest loop that fits. A total is
// an Estimate, a Superaccumulator or an Extremes. The matrix is cut into blocks, a vector loop
// reduces each block into lanes, and the lanes are then folded into the totals.
#pragma once

#include <numeric>

#include "cpu/simd/table.h"

namespace reduce::cpu {

// The most rows in a block. Taller blocks are folded less often, but are likelier to contain an
// addition that rounds, which spoils the bare sums of the whole block.
inline constexpr int64_t kBlockRows = 512;
// The most outputs in a tile. As with rows, a wider block is likelier to contain an addition that
// rounds.
inline constexpr int kTileColumns = 256;
// Once this many consecutive blocks have rounded, the data is taken to span many binades, as
// squares do, and the remaining blocks get rough sums. Rough sums still decide float32 results,
// unless the terms cancel. Without them, a sum of squares takes three times as long.
inline constexpr int kBlocksBeforeRough = 2;
// Where only a few terms are tiny, most quarters of a block that rounds are still exact alone.
inline constexpr int64_t kQuarterRows = kBlockRows / 4;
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

// What add_block() does. It tries bare sums, and if those round it either gives up or makes
// compensated sums. Or it makes rough sums at once, which only estimates of narrow terms can take.
enum class Summing : uint8_t { kOnlyBare, kBareOrCompensated, kRough };

// Adds a block to its totals, unless it gives up. Returns true if the block's bare sums proved
// exact, and always for extremes.
template <class Total, class T>
__attribute__((noinline)) bool add_block(const TypedLoops<T>& loops, const Block<T>& block,
                                         int columns, Total* totals, Summing how) {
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
      if (how == Summing::kRough) {
        loops.add_roughly(block, lanes);
        fold([&](int lane, Estimate& total) { total.merge(rough_sum(lanes, lane, block.rows)); });
        return false;
      }
    }
    const bool exact = loops.try_add(block, lanes);
    if (exact && sizeof(T) < 8) {
      fold([&](int lane, Total& total) { total.add(lanes.field[0][lane]); });
      return true;
    }
    if (!exact && how == Summing::kOnlyBare) return false;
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

// Cuts `all`, which may have any number of rows, into blocks, and adds each with add_block(). If a
// block rounds and the one before it did not, its quarters are added one by one. It then counts as
// rounded only if several of its quarters round.
template <class Total, class T>
void add_blocks(const Loops& loops, const Block<T>& all, int columns, Total* totals) {
  const auto add = [&](const Block<T>& block, Summing how) {
    return add_block(loops.of<T>(), block, columns, totals, how);
  };
  int64_t rounded_in_a_row = 0;
  for (int64_t first = 0; first < all.rows; first += kBlockRows) {
    const Block<T> block = all.rows_from(first, kBlockRows);
    const Summing how = rounded_in_a_row >= kBlocksBeforeRough ? Summing::kRough
                        : rounded_in_a_row == 0 && block.rows > 2 * kQuarterRows
                            ? Summing::kOnlyBare
                            : Summing::kBareOrCompensated;
    bool exact = add(block, how);
    if (!exact && how == Summing::kOnlyBare) {
      int rounded_quarters = 0;
      for (int64_t row = 0; row < block.rows; row += kQuarterRows)
        rounded_quarters += !add(block.rows_from(row, kQuarterRows), Summing::kBareOrCompensated);
      exact = rounded_quarters <= 1;
    }
    rounded_in_a_row = exact ? 0 : rounded_in_a_row + 1;
  }
}

// How many consecutive rows of a packed matrix to treat as one wider row, so that the lanes fill
// whole vectors and each lane still gets many terms. The result is 1 if rows cannot be joined.
template <class T>
int rows_to_join(const Matrix<T>& matrix) {
  if (matrix.row_stride != matrix.columns) return 1;
  const int filling = kVectorLanes / std::gcd(matrix.columns, kVectorLanes);
  const auto joined =
      static_cast<int>(filling * ceil_div(2 * kVectorLanes, filling * matrix.columns));
  return joined * matrix.columns <= kTileColumns && matrix.rows >= 16 * joined ? joined : 1;
}

template <class Total, class T>
__attribute__((noinline)) void add_adjacent_columns(const Loops& loops, const Matrix<T>& matrix,
                                                    Total* totals) {
  if (matrix.rows * matrix.columns < kMinVectorElements) return add_one_by_one(matrix, totals);
  const int joined = rows_to_join(matrix);
  const int64_t wide_rows = matrix.rows / joined;
  const Block<T> all{matrix.data, wide_rows, joined * matrix.columns, joined * matrix.row_stride};
  add_blocks(loops, all, matrix.columns, totals);
  if (wide_rows * joined < matrix.rows)
    add_adjacent_columns(loops, matrix.rows_from(wide_rows * joined, joined), totals);
}

template <class Total, class T>
void add_matrix(const Loops& loops, const Matrix<T>& matrix, Total* totals) {
  if (matrix.rows * matrix.columns < kMinVectorElements) return add_one_by_one(matrix, totals);
  if (matrix.column_stride == 1) return add_adjacent_columns(loops, matrix, totals);
  // Where columns share cache lines, all columns read one block of rows before any moves on, so
  // that the block is still cached.
  const int64_t step = matrix.row_stride == 1 ? matrix.rows : kBlockRows;
  for (int64_t first = 0; first < matrix.rows; first += step) {
    for (int c = 0; c < matrix.columns; ++c)
      add_adjacent_columns(loops, matrix.rows_from(first, step).column(c), totals + c);
  }
}

}  // namespace reduce::cpu
