// Sums of narrow rows that are gathered or weighted, for jobs that has_adjacent_terms(). The sums
// of some columns stay in registers through all of the rows.
#pragma once

#include "cpu/simd/row_loops.h"

namespace reduce::cpu::REDUCE_SET {

// Dividing weights are shared ones whose own sum is wanted too.
enum class Weighing : uint8_t { kNone, kShared, kDividing, kEach, kTies };

// Sets the lanes of kVectors vectors of columns, the last with `count` of them. Weighted terms also
// give the sums of their sizes, as in RoughSums.
template <class T, Weighing kHow, int kVectors, class Count>
REDUCE_INLINE void add_gathered_vectors(const Job& job, int64_t group, RowRange rows,
                                        int64_t column, Count count, Lanes<double>& lanes,
                                        int lane) {
  constexpr bool kIsShared = kHow == Weighing::kShared || kHow == Weighing::kDividing;
  const Factor& weights = job.weights;
  const GatheredRows<T> gathered{
      static_cast<const T*>(job.values.data) + job.values.start_of(group) + column,
      job.values.row_stride, job.values.gather, 0, job.rows - 1};
  const int64_t first_weight =
      weights.start_of(group) + weights.head_of(column) * weights.column_stride;
  double total_weight = 0;
  double weight_sizes = 0;
  Doubles sums[kVectors] = {};
  Doubles sizes[kVectors] = {};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* values = gathered.at(row);
    for (size_t at = 0; at < kVectors * kDoubles; at += kLineBytes / sizeof(T))
      gathered.prefetch(row, values, at);
    const int64_t own =
        kHow == Weighing::kNone ? 0 : first_weight + job.unsorted(row) * weights.row_stride;
    if constexpr (kHow != Weighing::kNone) {
      const int64_t later =
          first_weight + job.unsorted(min(row + kPrefetchRows, gathered.last)) * weights.row_stride;
      __builtin_prefetch(static_cast<const char*>(weights.data) + later * size_of(weights.dtype));
    }
    const double weight = kIsShared ? load_float(weights.data, weights.dtype, own) : 0;
    total_weight += weight;
    weight_sizes += fabs(weight);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      Doubles terms = to_doubles<T>(load_first<kDoubles>(values + v * kDoubles, count));
      if constexpr (kIsShared) {
        terms *= weight;
      } else if constexpr (kHow == Weighing::kEach) {
        terms *= to_doubles<T>(
            load_first<kDoubles>(static_cast<const T*>(weights.data) + own + v * kDoubles, count));
      } else if constexpr (kHow == Weighing::kTies) {
        static constexpr int64_t kBits[kTiesPerByte] = {1, 2, 4, 8, 16, 32, 64, 128};
        const auto place = static_cast<unsigned>(column % kTiesPerByte + v * kDoubles);
        const int64_t ties =
            load_as<uint8_t>(weights.data, own + place / kTiesPerByte) >> place % kTiesPerByte;
        terms = (load<kDoubles>(kBits) & ties) != 0 ? terms : 0;
      }
      sums[v] += terms;
      if constexpr (kHow != Weighing::kNone) sizes[v] += sizes_of(terms);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    store(lanes.part[0] + lane + v * kDoubles, sums[v]);
    if constexpr (kHow != Weighing::kNone) store(lanes.part[1] + lane + v * kDoubles, sizes[v]);
    if constexpr (kHow == Weighing::kDividing) {
      store(lanes.part[kWeightsPart] + lane + v * kDoubles, Doubles{} + total_weight);
      store(lanes.part[kWeightsPart + 1] + lane + v * kDoubles, Doubles{} + weight_sizes);
    }
  }
}

template <class T, Weighing kHow>
__attribute__((noinline)) void add_gathered_columns(const Job& job, int64_t group, RowRange rows,
                                                    RowRange columns, Lanes<double>& lanes,
                                                    int first_lane) {
  // Half of the registers, with the sizes.
  constexpr int kMost = kVectorBytes == 64 || kHow == Weighing::kNone ? 8 : 4;
  const int64_t span = kHow == Weighing::kShared && job.weights.has_heads() ? job.weights.span : 0;
  for (int64_t column = columns.begin; column < columns.end;) {
    const int64_t left =
        span == 0 ? columns.end - column : min(columns.end - column, span - column % span);
    const auto lane = static_cast<int>(first_lane + column - columns.begin);
    if (left >= kMost * kDoubles) {
      add_gathered_vectors<T, kHow, kMost>(job, group, rows, column, Whole{}, lanes, lane);
      column += kMost * kDoubles;
    } else if (left >= 2 * kDoubles) {
      add_gathered_vectors<T, kHow, 2>(job, group, rows, column, Whole{}, lanes, lane);
      column += 2 * kDoubles;
    } else {
      const auto count = static_cast<int>(min<int64_t>(left, kDoubles));
      add_gathered_vectors<T, kHow, 1>(job, group, rows, column, count, lanes, lane);
      column += count;
    }
  }
}

// Sets a lane for each column from `first_lane` on, and overwrites up to a vector past them. With
// ties, the columns start a byte.
template <class T>
void add_gathered(const Job& job, int64_t group, RowRange rows, RowRange columns,
                  Lanes<double>& lanes, int first_lane) {
  const auto add = !job.weights                ? add_gathered_columns<T, Weighing::kNone>
                   : job.weights_are_ties      ? add_gathered_columns<T, Weighing::kTies>
                   : job.divides_by_weight()   ? add_gathered_columns<T, Weighing::kDividing>
                   : job.weighs_each_element() ? add_gathered_columns<T, Weighing::kEach>
                                               : add_gathered_columns<T, Weighing::kShared>;
  add(job, group, rows, columns, lanes, first_lane);
}

}  // namespace reduce::cpu::REDUCE_SET
