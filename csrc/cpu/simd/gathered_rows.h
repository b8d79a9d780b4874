// Sums narrow rows that are gathered or weighted, for a job that has_adjacent_terms(). The loop
// takes a few vectors of columns at a time, and keeps their sums in registers through all the rows.
#pragma once

#include "cpu/simd/row_loops.h"

namespace reduce::cpu::REDUCE_SET {

// How terms are weighted. kShared has a weight for each row or head. kDividing has a weight for
// each row, and sums the weights too. kEach has a weight for each element. kTies keeps only the
// terms whose tie bit is set.
enum class Weighing : uint8_t { kNone, kShared, kDividing, kEach, kTies };

// Sums kVectors vectors of columns, from `column` on, into the lanes from `lane` on. `count` is the
// number of columns in a vector, which is Whole unless kVectors is 1. Weighted terms give rough
// sums, with the same fields as RoughSums.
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
  double weight_magnitudes = 0;
  Doubles sums[kVectors] = {};
  Doubles magnitudes[kVectors] = {};
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* values = gathered.at(row);
    for (size_t at = 0; at < kVectors * kDoubles; at += kCacheLineBytes / sizeof(T))
      gathered.prefetch(row, values, at);
    const int64_t weight_offset =
        kHow == Weighing::kNone ? 0 : first_weight + job.unsorted(row) * weights.row_stride;
    if constexpr (kHow != Weighing::kNone) {
      const int64_t later =
          first_weight + job.unsorted(min(row + kPrefetchRows, gathered.last)) * weights.row_stride;
      __builtin_prefetch(static_cast<const char*>(weights.data) + later * size_of(weights.dtype));
    }
    const double weight = kIsShared ? load_float(weights.data, weights.dtype, weight_offset) : 0;
    total_weight += weight;
    weight_magnitudes += fabs(weight);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      Doubles terms = to_doubles<T>(load_first<kDoubles>(values + v * kDoubles, count));
      if constexpr (kIsShared) {
        terms *= weight;
      } else if constexpr (kHow == Weighing::kEach) {
        terms *= to_doubles<T>(load_first<kDoubles>(
            static_cast<const T*>(weights.data) + weight_offset + v * kDoubles, count));
      } else if constexpr (kHow == Weighing::kTies) {
        static constexpr int64_t kBits[kTiesPerByte] = {1, 2, 4, 8, 16, 32, 64, 128};
        const auto place = static_cast<unsigned>(column % kTiesPerByte + v * kDoubles);
        const int64_t ties = load_as<uint8_t>(weights.data, weight_offset + place / kTiesPerByte) >>
                             place % kTiesPerByte;
        terms = (load<kDoubles>(kBits) & ties) != 0 ? terms : 0;
      }
      sums[v] += terms;
      if constexpr (kHow != Weighing::kNone) magnitudes[v] += magnitudes_of(terms);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    store(lanes.field[0] + lane + v * kDoubles, sums[v]);
    if constexpr (kHow != Weighing::kNone)
      store(lanes.field[1] + lane + v * kDoubles, magnitudes[v]);
    if constexpr (kHow == Weighing::kDividing) {
      store(lanes.field[kWeightsField] + lane + v * kDoubles, Doubles{} + total_weight);
      store(lanes.field[kWeightsField + 1] + lane + v * kDoubles, Doubles{} + weight_magnitudes);
    }
  }
}

template <class T, Weighing kHow>
__attribute__((noinline)) void add_gathered_columns(const Job& job, int64_t group, RowRange rows,
                                                    RowRange columns, Lanes<double>& lanes,
                                                    int first_lane) {
  // The sums, together with any sums of magnitudes, take at most half of the vector registers.
  constexpr int kMostVectors = kVectorBytes == 64 || kHow == Weighing::kNone ? 8 : 4;
  const int64_t span = kHow == Weighing::kShared && job.weights.has_heads() ? job.weights.span : 0;
  for (int64_t column = columns.begin; column < columns.end;) {
    const int64_t left =
        span == 0 ? columns.end - column : min(columns.end - column, span - column % span);
    const auto lane = static_cast<int>(first_lane + column - columns.begin);
    if (left >= kMostVectors * kDoubles) {
      add_gathered_vectors<T, kHow, kMostVectors>(job, group, rows, column, Whole{}, lanes, lane);
      column += kMostVectors * kDoubles;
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

// Sets a lane for each column, from `first_lane` on, and may overwrite up to a vector of lanes past
// those. If the weights are ties, the first column must be the first of a byte of tie bits.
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
