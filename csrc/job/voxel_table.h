// The steps of a VoxelAccumulator, each for one item at a time. It keeps a row of int64 for each
// voxel: the count, then those words of its columns' exact sums that any value has touched so far.
// A hash table finds a cell's row.
//
// On a GPU any items may run at once. cpu/voxel_table.cpp keeps those apart that write one word.
// The arrays are the accumulator's own. Still, no entry of them can lead a step outside them.
#pragma once

#include <variant>

#include "exact/exact_sum.h"
#include "job/arrays.h"
#include "job/hash.h"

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

// A chunk's points and features, side by side, and each one's voxel, which is negative for none.
struct ChunkRows {
  Operand arrays[2];
  int64_t columns[2];
  const int64_t* voxels;

  REDUCE_INLINE int64_t words() const { return (columns[0] + columns[1]) * kExactWords; }

  // Calls `visit(word, amount)` for what the row adds to its columns' exact sums, whose words are
  // numbered one sum after another. An amount is under 2^32 in size, and may be zero.
  REDUCE_CALLS_EITHER_SIDE
  template <class Visit>
  REDUCE_INLINE void for_each_amount(int64_t row, const Visit& visit) const {
    constexpr ExactLayout kLayout = layout_for<double>();
    int64_t first = 0;
    for (int k = 0; k < 2; ++k) {
      for (int64_t c = 0; c < columns[k]; ++c, first += kLayout.words()) {
        const double value = arrays[k].at(0, row, c);
        if (!is_finite(value)) {
          visit(first + kLayout.special_word(value), 1);
          continue;
        }
        // Of its size, since a negative number has ones in all limbs above it.
        const auto [lowest, digits] = kLayout.digits_of(decompose(fabs(value)));
        const int64_t sign = value < 0 ? -1 : 1;
        for (int i = 0; i < 3; ++i) visit(first + lowest + i, sign * digits[i]);
      }
    }
  }
};

// Marks the words that the chunk touches.
struct MarkWords {
  ChunkRows chunk;
  uint8_t* marks;

  REDUCE_INLINE void operator()(int64_t item) const {
    if (chunk.voxels[item] < 0) return;
    chunk.for_each_amount(item, [&](int64_t word, int64_t amount) REDUCE_INLINE_LAMBDA {
      // With no branch on the amount, which a CPU cannot predict. A new mark is rare.
      if (static_cast<int>(amount != 0) > marks[word]) marks[word] = 1;
    });
  }
};

// Adds the chunk to its voxels' rows, in which each marked word has a place.
struct AddWords {
  ChunkRows chunk;
  const int64_t* places;
  int64_t* sums;
  int64_t rows;
  int64_t width;

  REDUCE_INLINE bool has_row(int64_t item) const {
    return static_cast<uint64_t>(chunk.voxels[item]) < static_cast<uint64_t>(rows);
  }

  REDUCE_INLINE void operator()(int64_t item) const {
    if (!has_row(item)) return;
    int64_t* row = sums + chunk.voxels[item] * width;
    const auto add = [&, size = width](int64_t place, int64_t amount) REDUCE_INLINE_LAMBDA {
      // Only an amount of zero has no place.
      int64_t* word = row + smaller<uint64_t>(place, size - 1);
#ifdef __CUDA_ARCH__
      if (amount != 0) atomicAdd(reinterpret_cast<unsigned long long*>(word), amount);
#else
      *word = wrapping_add(*word, amount);
#endif
    };
    add(0, 1);
    chunk.for_each_amount(item, [&](int64_t word, int64_t amount)
                                    REDUCE_INLINE_LAMBDA { add(places[word], amount); });
  }
};

using TableStep = std::variant<FindCells, EnterCells, MarkWords, AddWords>;

}  // namespace reduce
