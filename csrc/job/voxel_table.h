// The steps of a VoxelAccumulator. A hash table finds a cell's row, and voxel_sums.h has the steps
// on the exact sums in that row.
//
// On a GPU any items may run at once. cpu/voxel_table.cpp keeps those apart that write one word.
// The arrays are the accumulator's own. Still, no entry of them can lead a step outside them.
#pragma once

#include <variant>

#include "job/hash.h"
#include "job/voxel_sums.h"

namespace reduce {

// Open addressing, with a power of two of slots. An entry is 0, or holds a row number plus one
// under the top bits of that cell's hash, which spare most looks at other cells.
struct CellTable {
  static constexpr uint64_t kRowMask = (uint64_t{1} << 40) - 1;

  uint64_t* entries;
  uint64_t slots;
  const int64_t* cells;  // for each row
  int64_t rows;
  int64_t dimensions;

  REDUCE_INLINE uint64_t hash_of(const int64_t* cell) const {
    uint64_t hash = 0;
    for (int64_t d = 0; d < dimensions; ++d) hash = mixed(hash + static_cast<uint64_t>(cell[d]));
    return hash;
  }

  REDUCE_INLINE uint64_t* entry(uint64_t hash, uint64_t step) const {
    return entries + ((hash + step) & (slots - 1));
  }

  // -1 unless the entry is of a cell with much the same hash.
  REDUCE_INLINE int64_t candidate(uint64_t found, uint64_t hash) const {
    const uint64_t row = (found ^ (hash & ~kRowMask)) - 1;
    return row < static_cast<uint64_t>(rows) ? static_cast<int64_t>(row) : -1;
  }
};

// The row of each of some cells, or -1.
struct FindCells {
  CellTable table;
  const int64_t* cells;
  int64_t* rows;

  REDUCE_INLINE uint64_t hash_of(int64_t item) const {
    return table.hash_of(cells + item * table.dimensions);
  }

  REDUCE_INLINE void operator()(int64_t item) const { find(item, hash_of(item)); }

  REDUCE_INLINE void find(int64_t item, uint64_t hash) const {
    const int64_t* cell = cells + item * table.dimensions;
    rows[item] = -1;
    for (uint64_t step = 0; step < table.slots && *table.entry(hash, step) != 0; ++step) {
      const int64_t row = table.candidate(*table.entry(hash, step), hash);
      if (row < 0) continue;
      bool is_same = true;
      for (int64_t d = 0; d < table.dimensions; ++d)
        is_same &= table.cells[row * table.dimensions + d] == cell[d];
      if (!is_same) continue;
      rows[item] = row;
      return;
    }
  }
};

// Enters the table's rows from `first` on, whose cells differ from each other and from all before.
struct EnterCells {
  CellTable table;
  int64_t first;

  REDUCE_INLINE uint64_t hash_of(int64_t item) const {
    return table.hash_of(table.cells + (first + item) * table.dimensions);
  }

  REDUCE_INLINE void operator()(int64_t item) const {
    const uint64_t hash = hash_of(item);
    const uint64_t own = (hash & ~CellTable::kRowMask) + first + item + 1;
    for (uint64_t step = 0; step < table.slots; ++step) {
      uint64_t* entry = table.entry(hash, step);
#ifdef __CUDA_ARCH__
      if (atomicCAS(reinterpret_cast<unsigned long long*>(entry), 0, own) == 0) return;
#else
      if (*entry != 0) continue;
      *entry = own;
      return;
#endif
    }
  }
};

using TableStep =
    std::variant<FindCells, EnterCells, MarkWords, AddChunk, AddSums, CarryWords, RoundMeans>;

}  // namespace reduce
