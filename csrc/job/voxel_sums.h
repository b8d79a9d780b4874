// The exact sums of a VoxelAccumulator. Each voxel has a row of int64: its count, then those words
// of its columns' exact sums that any value has touched so far. Word k of column c has the number
// c * kSuperaccumulatorWords + k.
//
// Each step is called with an item and a range of its `columns()`, so that threads can share one
// wide item. The range that starts at column 0 takes the count.
#pragma once

#include "job/results.h"

namespace reduce {

// One column of a block: the same word of every voxel.
struct StridedWords {
  int64_t* data;
  int64_t stride;
};

// The rows lie in blocks side by side, since new words get a new block to spare a copy of the old.
// A word's place is its position in such a row. The count has place 0, so 0 also means no place.
struct SumTable {
  int64_t* first_block;
  int64_t first_width;
  const StridedWords* later_places;  // for each place past the first block
  int64_t width;
  int64_t rows;
  const int64_t* places;  // for each word's number
  int64_t words;

  REDUCE_INLINE bool has_row(int64_t row) const {
    return static_cast<uint64_t>(row) < static_cast<uint64_t>(rows);
  }

  REDUCE_INLINE int64_t* count(int64_t row) const { return first_block + row * first_width; }

  // Gives `absent` for a word with no place.
  REDUCE_INLINE int64_t* word(int64_t row, int64_t number, int64_t* absent) const {
    const auto place = static_cast<uint64_t>(places[number]);
    if (place < static_cast<uint64_t>(first_width)) {
#ifdef __CUDA_ARCH__
      return place == 0 ? absent : count(row) + place;
#else
      // Zeros have no place, so features after a ReLU would make a branch here unpredictable.
      int64_t* const choices[2] = {absent, count(row) + place};
      return choices[place != 0];
#endif
    }
    if (place >= static_cast<uint64_t>(width)) return absent;
    const StridedWords later = later_places[place - first_width];
    return later.data + row * later.stride;
  }

  REDUCE_INLINE int64_t read(int64_t row, int64_t number) const {
    int64_t zero = 0;
    return *word(row, number, &zero);
  }
};

// A chunk's points and features, side by side, and each row's voxel, which is negative for none.
struct ChunkRows {
  Operand arrays[2];
  int64_t widths[2];
  const int64_t* voxels;

  REDUCE_INLINE int64_t columns() const { return widths[0] + widths[1]; }

  // Calls `visit(number, amount)` for what these columns of the row add to the words of their exact
  // sums. An amount is under 2^32 in size, and may be zero.
  REDUCE_CALLS_EITHER_SIDE
  template <class Visit>
  REDUCE_INLINE void for_each_amount(int64_t row, int64_t begin, int64_t end,
                                     const Visit& visit) const {
    for (int k = 0; k < 2; ++k) {
      const Operand& array = arrays[k];
      const int64_t first = k == 0 ? 0 : widths[0];
      const auto visit_columns = [&](const auto& load) REDUCE_INLINE_LAMBDA {
        for (int64_t c = max(begin, first); c < min(end, first + widths[k]); ++c) {
          const int64_t offset = row * array.row_stride + (c - first) * array.column_stride;
          split(load(offset), c * kSuperaccumulatorWords, visit);
        }
      };
      // The two common types are chosen once for the row, and not for each value.
      if (array.dtype == DType::kFloat32) {
        visit_columns([&](int64_t offset) { return load_as<float>(array.data, offset); });
      } else if (array.dtype == DType::kFloat64) {
        visit_columns([&](int64_t offset) { return load_as<double>(array.data, offset); });
      } else {
        visit_columns([&](int64_t offset) { return load_double(array.data, array.dtype, offset); });
      }
    }
  }

  REDUCE_CALLS_EITHER_SIDE
  template <class Real, class Visit>
  static REDUCE_INLINE void split(Real value, int64_t first_word, const Visit& visit) {
    constexpr LimbLayout kLayout = layout_for<double>();
    // The 24 bits of a float32 reach into no third limb.
    constexpr int kLimbs = sizeof(Real) == 4 ? 2 : 3;
    if (!is_finite(value)) return visit(first_word + kLayout.special_word(value), 1);
    // These are the magnitude's digits, since a negative number has ones in all limbs above it.
    const auto [size, exponent] = decompose(std::abs(value));
    const auto [lowest, digits] = kLayout.digits_of({size, exponent});
    // The sign is applied with a mask, as a compiler turns a choice into an unpredictable branch.
    const int64_t sign = int64_t{std::bit_cast<std::make_signed_t<BitsOf<Real>>>(value)} >> 63;
    for (int i = 0; i < kLimbs; ++i) visit(first_word + lowest + i, (digits[i] ^ sign) - sign);
  }
};

// Marks the words that the chunk touches.
struct MarkWords {
  ChunkRows chunk;
  uint8_t* marks;

  REDUCE_INLINE int64_t columns() const { return chunk.columns(); }

  REDUCE_INLINE void operator()(int64_t item, int64_t begin, int64_t end) const {
    if (chunk.voxels[item] < 0) return;
    const auto mark = [&](int64_t number, int64_t amount) REDUCE_INLINE_LAMBDA {
      // With no branch on the amount, which a CPU cannot predict. A new mark is rare.
      if (static_cast<int>(amount != 0) > marks[number]) marks[number] = 1;
    };
    chunk.for_each_amount(item, begin, end, mark);
  }
};

REDUCE_INLINE void add_to_word(int64_t* word, int64_t amount) {
#ifdef __CUDA_ARCH__
  if (amount != 0 && word != nullptr)
    atomicAdd(reinterpret_cast<unsigned long long*>(word), amount);
#else
  *word = wrapping_add(*word, amount);
#endif
}

REDUCE_INLINE void add_to_word(const SumTable& table, int64_t row, int64_t number, int64_t amount) {
#ifdef __CUDA_ARCH__
  add_to_word(table.word(row, number, nullptr), amount);
#else
  int64_t ignored = 0;
  add_to_word(table.word(row, number, &ignored), amount);
#endif
}

// Adds the chunk to its voxels' rows, in which each marked word has a place.
struct AddChunk {
  ChunkRows chunk;
  SumTable table;

  REDUCE_INLINE int64_t columns() const { return chunk.columns(); }

  REDUCE_INLINE void operator()(int64_t item, int64_t begin, int64_t end) const {
    const int64_t row = chunk.voxels[item];
    if (!table.has_row(row)) return;
    if (begin == 0) add_to_word(table.count(row), 1);
    const auto add = [&](int64_t number, int64_t amount)
                         REDUCE_INLINE_LAMBDA { add_to_word(table, row, number, amount); };
    chunk.for_each_amount(item, begin, end, add);
  }
};

// Distinct rows of the table, one for each item.
struct ListedVoxels {
  SumTable table;
  const int64_t* rows;
};

// Adds the counts and carried words of other voxels. Its columns are the listed words.
struct AddSums : ListedVoxels {
  const int64_t* counts;
  const int32_t* sums;  // [items, listed]
  const int64_t* numbers;
  int64_t listed;

  REDUCE_INLINE int64_t columns() const { return listed; }

  REDUCE_INLINE void operator()(int64_t item, int64_t begin, int64_t end) const {
    const int64_t row = rows[item];
    if (!table.has_row(row)) return;
    if (begin == 0) add_to_word(table.count(row), counts[item]);
    for (int64_t i = begin; i < end; ++i) {
      if (static_cast<uint64_t>(numbers[i]) >= static_cast<uint64_t>(table.words)) continue;
      add_to_word(table, row, numbers[i], sums[item * listed + i]);
    }
  }
};

// Rising numbers of words, of which column c has those from starts[c] to starts[c + 1].
struct WordList {
  const int64_t* numbers;
  const int64_t* starts;
  int64_t columns;
};

// Writes the listed words as the stored format has them: balanced limbs, and flags of 0 or 1.
// The list holds the limb above each limb that has a place, and that limb takes the whole carry.
struct CarryWords : ListedVoxels {
  WordList list;
  int32_t* sums;  // [items, the length of the list]

  REDUCE_INLINE int64_t columns() const { return list.columns; }

  REDUCE_INLINE void operator()(int64_t item, int64_t begin, int64_t end) const {
    constexpr int kLimbs = layout_for<double>().limbs;
    if (!table.has_row(rows[item])) return;
    int32_t* carried = sums + item * list.starts[list.columns];
    for (int64_t c = begin; c < end; ++c) {
      int64_t carry = 0;
      for (int64_t i = list.starts[c]; i < list.starts[c + 1]; ++i) {
        const int64_t k = list.numbers[i] - c * kSuperaccumulatorWords;
        int64_t pair[2] = {wrapping_add(table.read(rows[item], list.numbers[i]), carry), 0};
        if (k < kLimbs - 1) SuperaccumulatorView{pair, {0, 2}}.balance();
        carried[i] = static_cast<int32_t>(k < kLimbs ? pair[0] : min<int64_t>(pair[0], 1));
        carry = pair[1];
      }
    }
  }
};

// Rounds the means of `job.columns` columns, from `first_column` on. Each item is a group of `job`.
struct RoundMeans : ListedVoxels {
  WordList list;
  int64_t first_column;
  Job job;

  REDUCE_INLINE int64_t columns() const { return job.columns; }

  // `work` has room for kExactWorkWords.
  REDUCE_INLINE void operator()(int64_t item, int64_t begin, int64_t end, int64_t* work) const {
    constexpr LimbLayout kLayout = layout_for<double>();
    const int64_t row = rows[item];
    if (!table.has_row(row)) return;
    for (int64_t output = begin; output < end; ++output) {
      const int64_t c = first_column + output;
      const Target target{item, output, *table.count(row)};
      // The few words in use nearly always decide the mean, so the whole sum is seldom built.
      Estimate sum;
      for (int64_t i = list.starts[c]; i < list.starts[c + 1]; ++i) {
        const auto k = static_cast<int>(list.numbers[i] - c * kSuperaccumulatorWords);
        int64_t word = table.read(row, list.numbers[i]);
        if (word == 0) continue;
        const bool is_limb = k < kLayout.limbs;
        sum.merge(is_limb ? estimate_of({&word, {kLayout.weight(k), 1}})
                          : Estimate{0, 0, HUGE_VAL});
      }
      if (try_store(job, target, sum)) continue;
      SuperaccumulatorView{work, kLayout}.clear();
      for (int64_t i = list.starts[c]; i < list.starts[c + 1]; ++i)
        work[list.numbers[i] - c * kSuperaccumulatorWords] = table.read(row, list.numbers[i]);
      store_exact(job, target, work, kLayout);
    }
  }
};

}  // namespace reduce
