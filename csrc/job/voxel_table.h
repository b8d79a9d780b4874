// The hash table in which a VoxelAccumulator finds a cell's row, and the list of all the
// accumulator's steps. voxel_sums.h has the steps that work on the sums in that row.
//
// On a GPU, any items of a step may run at once. On the CPU, cpu/voxel_table.cpp keeps apart the
// items that write the same word. The arrays are private to the accumulator, but even a corrupt
// entry cannot make a step read or write outside them.
#pragma once

#include <variant>

#include "job/hash.h"
#include "job/voxel_sums.h"

namespace reduce {

// A hash table with linear probing, whose number of slots is a power of two. An empty entry is 0.
// Any other entry holds a row number plus one in its low 40 bits, and the top bits of that row's
// hash above them. Those top bits let a lookup skip most other cells without reading them.
struct CellTable {
  static constexpr uint64_t kRowMask = (uint64_t{1} << 40) - 1;

  uint64_t* entries;
  uint64_t slots;
  const int64_t* cells;  // [rows, dimensions]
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

  // The row that the entry `found` holds, if the entry has the top bits of `hash`. Otherwise -1.
  REDUCE_INLINE int64_t candidate(uint64_t found, uint64_t hash) const {
    const uint64_t row = (found ^ (hash & ~kRowMask)) - 1;
    return row < static_cast<uint64_t>(rows) ? static_cast<int64_t>(row) : -1;
  }
};

// Looks up each of `cells`, and writes its row to `rows`, or -1 if the table does not hold it.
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

// Enters the table's rows from `first` on into the hash table. Their cells must differ from each
// other, and from the cells of all earlier rows.
struct EnterCells {
  CellTable table;
  int64_t first;

  REDUCE_INLINE uint64_t hash_of(int64_t item) const {
    return table.hash_of(table.cells + (first + item) * table.dimensions);
  }

  REDUCE_INLINE void operator()(int64_t item) const {
    const uint64_t hash = hash_of(item);
    const uint64_t new_entry = (hash & ~CellTable::kRowMask) + first + item + 1;
    for (uint64_t step = 0; step < table.slots; ++step) {
      uint64_t* entry = table.entry(hash, step);
#ifdef __CUDA_ARCH__
      if (atomicCAS(reinterpret_cast<unsigned long long*>(entry), 0, new_entry) == 0) return;
#else
      if (*entry != 0) continue;
      *entry = new_entry;
      return;
#endif
    }
  }
};

using TableStep =
    std::variant<FindCells, EnterCells, MarkWords, AddChunk, AddSums, CarryWords, RoundMeans>;

}  // namespace reduce
