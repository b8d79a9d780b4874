// Voxel cells, and their packing into sort keys.
#pragma once

#include "exact/extremes.h"
#include "job/arrays.h"

namespace reduce {

inline constexpr int kMaxDimensions = 4;
inline constexpr int kMaxCellColumns = kMaxDimensions + 1;
// Cell numbers stay below 2^62 in size, so that the difference of two fits in 63 bits.
inline constexpr double kCellLimit = 0x1p62;

struct VoxelGrid {
  RowArray points;
  int64_t rows = 0;
  int64_t column_stride = 0;
  int dimensions = 0;
  bool has_batch = false;
  IndexArray batch;
  RowArray origin;
  double size[kMaxDimensions] = {};

  // The batch number, if there is one, is column 0.
  REDUCE_INLINE int first_axis_column() const { return has_batch ? 1 : 0; }
  REDUCE_INLINE int columns() const { return first_axis_column() + dimensions; }

  REDUCE_INLINE double coordinate(int64_t row, int axis) const {
    return load_float(points.data, points.kind, row * points.row_stride + axis * column_stride);
  }

  REDUCE_INLINE double origin_at(int axis) const {
    return origin ? load_float(origin.data, origin.kind, axis * origin.row_stride) : 0.0;
  }

  REDUCE_INLINE bool keeps(int64_t row) const {
    bool kept = !has_batch || batch[row] >= 0;
    for (int axis = 0; axis < dimensions; ++axis) kept &= is_finite(coordinate(row, axis));
    return kept;
  }

  // Rises with `position`, so the extreme positions have the extreme cells.
  REDUCE_INLINE double cell_of(double position, double axis_origin, int axis) const {
    // Chosen, not indexed: an index would move a kernel's copy of the grid to local memory.
    const double step =
        axis < 2 ? (axis == 0 ? size[0] : size[1]) : (axis == 2 ? size[2] : size[3]);
    return floor((position - axis_origin) / step);
  }

  // For a kept row, once the cells are known to be in range.
  REDUCE_INLINE int64_t cell(int64_t row, int column) const {
    const int axis = column - first_axis_column();
    if (axis < 0) return batch[row];
    return static_cast<int64_t>(cell_of(coordinate(row, axis), origin_at(axis), axis));
  }
};

// What the first pass over the points finds. Zeros are the empty state.
struct Survey {
  Extremes<uint64_t> axis[kMaxDimensions];
  Extremes<uint64_t> batch;
  uint64_t kept = 0;
  double origin[kMaxDimensions] = {};

  REDUCE_INLINE void add(const VoxelGrid& grid, int64_t row) {
    if (!grid.keeps(row)) return;
    ++kept;
    if (grid.has_batch) batch.add(static_cast<uint64_t>(grid.batch[row]));
    for (int d = 0; d < kMaxDimensions; ++d) {
      if (d < grid.dimensions) axis[d].add(key_of(grid.coordinate(row, d)));
    }
  }

  REDUCE_INLINE void read_origin(const VoxelGrid& grid) {
    for (int d = 0; d < grid.dimensions; ++d) origin[d] = grid.origin_at(d);
  }

  REDUCE_INLINE void merge(const Survey& other) {
    kept += other.kept;
    batch.merge(other.batch);
    for (int d = 0; d < kMaxDimensions; ++d) axis[d].merge(other.axis[d]);
  }
};

// Neighbouring cell columns that fit in one sort key, the first one highest. Rows left out get
// the key above all others. A grid too large for one word is sorted word by word, last first.
struct KeyWord {
  int first_column = 0;
  int end_column = 0;
  int cell_bits = 0;  // at most 63
  bool drops_rows = false;
  int bits[kMaxCellColumns] = {};
  int64_t lowest[kMaxCellColumns] = {};

  REDUCE_INLINE int key_bits() const { return larger(1, cell_bits + (drops_rows ? 1 : 0)); }

  REDUCE_INLINE uint64_t key(const VoxelGrid& grid, int64_t row) const {
    if (drops_rows && !grid.keeps(row)) return uint64_t{1} << cell_bits;
    uint64_t packed = 0;
    for (int column = first_column; column < end_column; ++column) {
      packed =
          packed << bits[column] | static_cast<uint64_t>(grid.cell(row, column) - lowest[column]);
    }
    return packed;
  }

  REDUCE_INLINE void unpack(uint64_t packed, int64_t* cell) const {
    for (int column = end_column - 1; column >= first_column; --column) {
      const uint64_t field = packed & ((uint64_t{1} << bits[column]) - 1);
      cell[column] = lowest[column] + static_cast<int64_t>(field);
      packed >>= bits[column];
    }
  }
};

struct Voxels {
  int64_t* cells;
  int64_t* inverse;
  int64_t* order;
  int64_t* offsets;
};

// The rows after sorting: their numbers, and their keys in `word`, the highest word.
template <class Key, class Row>
struct SortedRows {
  const Key* keys;
  const Row* rows;
  KeyWord word;

  REDUCE_INLINE bool starts_voxel(const VoxelGrid& grid, int64_t place) const {
    if (place == 0 || keys[place] != keys[place - 1]) return true;
    for (int column = word.end_column; column < grid.columns(); ++column) {
      if (grid.cell(rows[place], column) != grid.cell(rows[place - 1], column)) return true;
    }
    return false;
  }

  // For one of the first `kept` places, which lies in `voxel`. Leaves `inverse` to the caller.
  REDUCE_INLINE void write(const VoxelGrid& grid, int64_t kept, int64_t place, int64_t voxel,
                           bool starts, const Voxels& voxels) const {
    const int64_t row = rows[place];
    voxels.order[place] = row;
    if (place == kept - 1) voxels.offsets[voxel + 1] = kept;
    if (!starts) return;
    voxels.offsets[voxel] = place;
    int64_t* cell = voxels.cells + voxel * grid.columns();
    word.unpack(keys[place], cell);
    for (int column = word.end_column; column < grid.columns(); ++column) {
      cell[column] = grid.cell(row, column);
    }
  }
};

}  // namespace reduce
