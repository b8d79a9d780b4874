// Reads the rows of an N-d job, a fiber at a time. A fiber is the rows along the first row axis, at
// fixed positions on the other axes, so its rows lie one stride apart. A layer is the fibers along
// the second row axis. Long fibers are read in place, and short fibers through a buffer.
#pragma once

#include "cpu/reading.h"

namespace reduce::cpu {

// A fiber of this many rows is read in place: it repays the cost of folding lanes into the totals.
inline constexpr int64_t kMinFiberRows = 2048;

// A layer of this many fibers repays that cost too, since its fibers share one set of lanes.
inline constexpr int64_t kMinLayerFibers = 32;

template <class T>
const T* first_nd_value(const Job& job, const Piece& piece) {
  return static_cast<const T*>(job.values.data) +
         job.nd_layout->outputs.offset_of(piece.group * job.columns + piece.first_output);
}

// Calls `visit(first row within the piece, pointer to the first value, number of rows)` for each
// fiber of the piece. The piece may cut its first and last fibers short.
template <class T, class Visit>
REDUCE_INLINE void for_each_fiber(const Job& job, const Piece& piece, const Visit& visit) {
  const Axes& rows = job.nd_layout->rows;
  const Axis along = rows.axis[0];
  const Axis across = rows.axis[1];
  const T* values = first_nd_value<T>(job, piece);
  for (int64_t row = piece.rows.begin; row < piece.rows.end;) {
    int64_t skipped = row % along.size;
    const T* start = values + rows.offset_of(row - skipped);
    // Stepping along the second axis finds the next fiber without the divisions of offset_of().
    for (int64_t step = row / along.size % across.size; step < across.size && row < piece.rows.end;
         ++step, start += across.stride) {
      const int64_t count = min(along.size - skipped, piece.rows.end - row);
      visit(row - piece.rows.begin, start + std::exchange(skipped, 0) * along.stride, count);
      row += count;
    }
  }
}

// Calls `visit(row within the piece, column, value)` for each value.
template <class T, class Visit>
REDUCE_INLINE void for_each_nd_value(const Job& job, const Piece& piece, const Visit& visit) {
  const int64_t row_stride = job.nd_layout->rows.axis[0].stride;
  const int64_t column_stride = job.values.column_stride;
  const int columns = piece.outputs;
  for_each_fiber<T>(job, piece, [=](int64_t place, const T* first, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int c = 0; c < columns; ++c)
        visit(place + row, c, first[row * row_stride + c * column_stride]);
    }
  });
}

template <class T, class Term>
int64_t write_nd(const Job& job, const Piece& piece, Term* __restrict buffer) {
  const auto term = [](T value) {
    if constexpr (kIsInteger<T>)
      return as_double(value);
    else
      return value;
  };
  const Axis along = job.nd_layout->rows.axis[0];
  if (piece.outputs == 1 && along.stride == 1) {
    for_each_fiber<T>(job, piece, [=](int64_t place, const T* first, int64_t rows) {
      with_fixed_count(rows, [=](auto size) REDUCE_INLINE_LAMBDA {
        for (int64_t row = 0; row < size; ++row) buffer[place + row] = term(first[row]);
      });
    });
  } else {
    for_each_nd_value<T>(job, piece, [=, columns = piece.outputs](int64_t row, int c, T value) {
      buffer[row * columns + c] = term(value);
    });
  }
  return piece.rows.size();
}

// Sums a piece with one output, whose fibers are each contiguous in memory. The fibers of a layer
// become the rows of a block. A fiber that the piece cuts short is added by itself.
template <class T, class Total>
void add_layers(const Loops& loops, const Job& job, const Piece& piece, Total* total) {
  const Axes& rows = job.nd_layout->rows;
  const int64_t width = rows.axis[0].size;
  const Axis across = rows.axis[1];
  const T* values = first_nd_value<T>(job, piece);
  for (int64_t row = piece.rows.begin; row < piece.rows.end;) {
    const T* first = values + rows.offset_of(row);
    const int64_t left = piece.rows.end - row;
    if (row % width != 0 || left < width) {
      const int64_t count = min(width - row % width, left);
      add_matrix(loops, Matrix<T>{first, count, 1, 1, 1}, total);
      row += count;
      continue;
    }
    const int64_t fibers = min(left / width, across.size - row / width % across.size);
    for (int64_t lane = 0; lane < width; lane += kMaxLanes) {
      const auto lanes = static_cast<int>(min<int64_t>(kMaxLanes, width - lane));
      add_blocks(loops, Block<T>{first + lane, fibers, lanes, across.stride}, 1, total);
    }
    row += fibers * width;
  }
}

template <class T, class Total>
void add_nd_values(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  const Axis along = job.nd_layout->rows.axis[0];
  if constexpr (kIsSum<Total> && kIsInteger<T>) {
    add_buffered<double>(loops, job, piece, totals, write_nd<T, double>);
  } else if constexpr (kIsSum<Total>) {
    if (piece.outputs == 1 && along.stride == 1 && along.size >= kVectorLanes &&
        along.size < kMinFiberRows && job.nd_layout->rows.axis[1].size >= kMinLayerFibers)
      return add_layers<T>(loops, job, piece, totals);
    const bool fills_vectors = job.values.column_stride == 1 && piece.outputs >= kVectorLanes;
    if (along.size < (fills_vectors ? kBufferTerms / piece.outputs : kMinFiberRows))
      return void(add_buffered<T>(loops, job, piece, totals, write_nd<T, T>));
    for_each_fiber<T>(job, piece, [&](int64_t /*place*/, const T* first, int64_t rows) {
      add_matrix(loops,
                 Matrix<T>{first, rows, piece.outputs, along.stride, job.values.column_stride},
                 totals);
    });
  } else if constexpr (kIsInteger<T> && std::is_same_v<Total, IntegerSum<uint64_t>>) {
    if (piece.outputs == 1 && along.stride == 1)
      return for_each_fiber<T>(job, piece, [&](int64_t /*place*/, const T* first, int64_t rows) {
        totals->add(loops.add_integers(first, job.values.dtype, rows));
      });
    for_each_nd_value<T>(job, piece, [=](int64_t /*row*/, int c, T value) {
      totals[c].add(static_cast<int64_t>(value));
    });
  } else {
    std::abort();  // No N-d job has these totals for this type.
  }
}

// Adds the terms of a piece of any job, N-d or not, to its totals. Returns the number of rows kept.
template <class Total>
int64_t add_rows(const Loops& loops, const Job& job, const Piece& piece, Total* totals) {
  if (job.nd_layout == nullptr) return add_piece(loops, job, piece, totals);
  with_element_type(job.values.dtype,
                    [&]<class T>(T /*zero*/) { add_nd_values<T>(loops, job, piece, totals); });
  return piece.rows.size();
}

}  // namespace reduce::cpu
