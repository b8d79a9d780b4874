// Centers a channels-first cloud. The result has its rows back to back, so each tile is moved along
// its columns into a buffer, and then transposed. Both steps fill vectors.
#pragma once

#include "cpu/simd/vectors.h"

namespace reduce::cpu::REDUCE_SET {

// A tile fits the L1 cache, and both reads and writes whole cache lines of float32.
inline constexpr int kMovedRows = 128;
inline constexpr int kMovedColumns = 16;
// The side of a square that is transposed in registers.
inline constexpr int kSquare = 4;

template <class Word>
using MovedColumn = Word[kMovedRows];

// Interleaving the first two lines with the last two, and then doing so again, transposes a square.
template <class Word>
REDUCE_INLINE void transpose_square(const MovedColumn<Word>* tile, int row, Word* points,
                                    int64_t stride) {
  using Line = Vector<Word, kSquare>;
  Line lines[kSquare];
  for (int c = 0; c < kSquare; ++c) memcpy(&lines[c], tile[c] + row, sizeof(Line));
  for (int round = 0; round < 2; ++round) {
    const auto [a, b, c, d] = lines;
    lines[0] = Line{a[0], c[0], a[1], c[1]};
    lines[1] = Line{a[2], c[2], a[3], c[3]};
    lines[2] = Line{b[0], d[0], b[1], d[1]};
    lines[3] = Line{b[2], d[2], b[3], d[3]};
  }
  for (int r = 0; r < kSquare; ++r) memcpy(points + r * stride, &lines[r], sizeof(Line));
}

// With a constant width and stride, the compiler vectorises this loop.
template <class Word>
REDUCE_INLINE void transpose_words(const MovedColumn<Word>* tile, int first, int end, int width,
                                   Word* __restrict points, int64_t stride) {
#pragma GCC unroll 1
  for (int64_t row = first; row < end; ++row) {
    for (int c = 0; c < width; ++c) points[row * stride + c] = tile[c][row];
  }
}

// A tile that is narrower than a square must have all the columns.
template <class Word>
__attribute__((noinline)) void transpose_tile(const MovedColumn<Word>* tile, int rows, int width,
                                              Word* points, int64_t stride) {
  if (width == 1) return void(std::copy_n(tile[0], rows, points));
  if (width == 2) return transpose_words(tile, 0, rows, 2, points, 2);
  if (width == 3) return transpose_words(tile, 0, rows, 3, points, 3);
  int row = 0;
  for (; row + kSquare <= rows; row += kSquare) {
    for (int next = 0; next < width; next += kSquare) {
      const int c = min(next, width - kSquare);  // The last square may overlap the one before it.
      transpose_square(tile + c, row, points + row * stride + c, stride);
    }
  }
  transpose_words(tile, row, rows, width, points, stride);
}

template <class T>
void move_columns(const T* values, int64_t rows, int64_t columns, int64_t column_stride,
                  const MeanOf<T>* means, RealOf<T> radius, T* points) {
  using Word = StoredBitsOf<T>;
  alignas(64) MovedColumn<Word> tile[kMovedColumns];
  for (int64_t first_row = 0; first_row < rows; first_row += kMovedRows) {
    const auto count = static_cast<int>(min<int64_t>(kMovedRows, rows - first_row));
    for (int64_t next = 0; next < columns; next += kMovedColumns) {
      const int64_t first = min(next, max<int64_t>(columns - kSquare, 0));
      const auto width = static_cast<int>(min<int64_t>(kMovedColumns, columns - first));
      for (int c = 0; c < width; ++c) {
        const T* column = values + (first + c) * column_stride + first_row;
        const auto move = [&, mean = means[first + c]](RealOf<T> divisor) REDUCE_INLINE_LAMBDA {
#pragma GCC unroll 1
          for (int row = 0; row < count; ++row)
            tile[c][row] = std::bit_cast<Word>(moved(column[row], mean, divisor));
        };
        // A radius of 0 scales nothing. As a constant, it removes the division from the loop.
        radius == 0 ? move(0) : move(radius);
      }
      transpose_tile(tile, count, width,
                     reinterpret_cast<Word*>(points + first_row * columns + first), columns);
    }
  }
}

}  // namespace reduce::cpu::REDUCE_SET
