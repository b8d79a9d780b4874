// Runs of short groups. Each result gets one lane, so that one look at the inexact flag and one
// vector loop of rounding serve them all.
#pragma once

#include "cpu/simd/listed_rows.h"

namespace reduce::cpu::REDUCE_SET {

// A run ends after this many elements, since one rounded addition spoils all of it.
inline constexpr int64_t kRunElements = 1 << 15;

template <class Word>
struct RunTotals {
  Lanes<Word> lanes;
  alignas(64) LaneRow<int> counts;
  int64_t end;  // of the groups
  int used;     // of the lanes
};

// `reduce_columns(first value, rows, first lane)` fills the lanes of `width` columns of a group.
template <class T, class Word, class Reduce>
__attribute__((noinline)) void for_each_group(const Job& given, GroupRun run, int width,
                                              RunTotals<Word>& totals, Reduce reduce_columns) {
  // A copy stays in registers across the stores.
  const Job job = given;
  const T* values =
      static_cast<const T*>(job.values.data) + run.first_column * job.values.column_stride;
  int64_t group = run.first;
  int used = 0;
  for (int64_t read = 0; group < run.end && used + run.columns <= kMaxLanes && read < kRunElements;
       ++group, used += run.columns) {
    const RowRange rows = job.rows_of(group);
    if (rows.size() > run.most_rows) break;
    const T* first = values + job.values.start_of(group);
    for (int c = 0; c < run.columns; c += width)
      reduce_columns(first + c * job.values.column_stride, rows, used + c);
    constexpr int kInts = kVectorBytes / 4;
    int lane = 0;
    do {
      store(totals.counts + used + lane, Vector<int, kInts>{} + static_cast<int>(rows.size()));
    } while ((lane += kInts) < run.columns);
    read += rows.size() * run.columns;
  }
  totals.end = group;
  totals.used = used;
}

template <class T>
void read_listed(const Job& job, const GroupRun& run, RunTotals<double>& totals) {
  const RowRange columns{run.first_column, run.first_column + run.columns};
  for_each_group<T>(job, run, run.columns, totals,
                    [&](const T* /*values*/, RowRange rows, int lane) {
                      add_listed<T>(job, rows, columns, totals.lanes, lane);
                    });
}

template <class State>
void read_groups(const Job& job, const GroupRun& run, RunTotals<typename State::Word>& totals) {
  using T = typename State::Element;
  auto* lanes = &totals.lanes;
  const int64_t stride = job.values.row_stride;
  if (job.has_consecutive_rows()) {
    return for_each_group<T>(
        job, run, 1, totals, [=](const T* values, RowRange rows, int lane) REDUCE_INLINE_LAMBDA {
          reduce_consecutive<State>(*lanes, lane, values + rows.begin, rows.size());
        });
  }
  const int width = job.values.column_stride == 1 ? run.columns : 1;
  if (job.values.gather) {
    if constexpr (std::is_same_v<State, BareSums<T>> && sizeof(T) < 8) {
      if (run.columns > State::kLanes && has_listed_rows(job))
        return read_listed<T>(job, run, totals);
    }
    const Gather order = job.values.gather;
    const int64_t last = job.rows - 1;
    return for_each_group<T>(job, run, width, totals,
                             [=](const T* values, RowRange rows, int lane) REDUCE_INLINE_LAMBDA {
                               const ListedRows<T> listed{values, stride, order, rows.begin, last};
                               reduce_rows<State>(*lanes, lane, width, listed, rows.size());
                             });
  }
  for_each_group<T>(job, run, width, totals,
                    [=](const T* values, RowRange rows, int lane) REDUCE_INLINE_LAMBDA {
                      const StridedRows<T> strided{values + rows.begin * stride, stride};
                      reduce_rows<State>(*lanes, lane, width, strided, rows.size());
                    });
}

// Stores `bits_of(lane)` as elements of type T, in a loop that the compiler vectorises.
template <class T, class Word, class BitsOfLane>
REDUCE_INLINE void store_lanes(const Job& job, const GroupRun& run, const RunTotals<Word>& totals,
                               void* results, const BitsOfLane& bits_of) {
  if (results == nullptr) return;
  using Bits = StoredBitsOf<T>;
  Bits* __restrict stored =
      static_cast<Bits*>(results) + run.first * job.columns + run.first_column;
  const Outputs simple{.fill = job.fill};
  const int used = totals.used;
  for (int lane = 0; lane < used; ++lane)
    stored[lane] = simple.or_fill(totals.counts[lane], static_cast<Bits>(bits_of(lane)));
}

// For what has no vector loop. Stops if `try_store_lane(target, lane)` fails.
template <class Word, class TryStore>
REDUCE_INLINE bool store_one_by_one(const GroupRun& run, const RunTotals<Word>& totals,
                                    const TryStore& try_store_lane) {
  int lane = 0;
  for (int64_t group = run.first; group < totals.end; ++group) {
    for (int c = 0; c < run.columns; ++c, ++lane) {
      if (!try_store_lane({group, run.first_column + c, totals.counts[lane]}, lane)) return false;
    }
  }
  return true;
}

// Each lane holds its whole sum.
template <class Result>
void store_whole_sums(const Job& job, const GroupRun& run, const RunTotals<double>& totals) {
  const double* sums = totals.lanes.part[0];
  // One loop for each divisor, so that a sum's has no division.
  const auto store_as_for = [&](const Outputs& simple) REDUCE_INLINE_LAMBDA {
    store_lanes<Result>(job, run, totals, job.result, [&](int lane) REDUCE_INLINE_LAMBDA {
      return simple.small_divisor_for(totals.counts[lane]).round_mean(sums[lane], kKindOf<Result>);
    });
  };
  if (job.divide_by == DivideBy::kOne) return store_as_for({.divide_by = DivideBy::kOne});
  store_as_for({.divide_by = DivideBy::kCount});
}

template <class T>
__attribute__((flatten)) bool try_store_sums(const Job& job, const GroupRun& run,
                                             const RunTotals<double>& totals) {
  return store_one_by_one(run, totals, [&](Target target, int lane) {
    return try_store(job, target, bare_sum<T>(totals.lanes, lane));
  });
}

template <class T>
RunOutcome try_sum_groups(const Job& job, const GroupRun& run) {
  RunTotals<double> totals;
  if (!is_exact(&totals, [&] { read_groups<BareSums<T>>(job, run, totals); }))
    return {totals.end, false};
  if (sizeof(T) == 8 || !job.are_simple()) return {totals.end, try_store_sums<T>(job, run, totals)};
  with_float_type(job.result_kind, [&]<class Result>(Result /*zero*/) {
    store_whole_sums<Result>(job, run, totals);
  });
  return {totals.end, true};
}

// Each of n additions errs by at most 2^-53 of the sum of sizes. The margin is four times that,
// which also covers its own rounding and that of the two ends. An infinite sum makes one end NaN.
template <class T>
RunOutcome try_sum_products(const Job& job, const GroupRun& run) {
  RunTotals<double> totals;
  const bool exact = is_exact(&totals, [&] { read_listed<T>(job, run, totals); });
  const bool stored = with_float_type(job.result_kind, [&]<class Result>(Result /*zero*/) {
    using Bits = StoredBitsOf<Result>;
    Bits open = 0;
    if (exact) std::fill_n(totals.lanes.part[1], totals.used, 0);
    store_lanes<Result>(job, run, totals, job.result, [&](int lane) REDUCE_INLINE_LAMBDA {
      const double sum = totals.lanes.part[0][lane];
      const double margin = totals.lanes.part[1][lane] * totals.counts[lane] * 0x1p-51;
      const auto bits = static_cast<Bits>(round_to(sum + margin, kKindOf<Result>));
      open |= bits ^ static_cast<Bits>(round_to(sum - margin, kKindOf<Result>));
      return bits;
    });
    return open == 0;
  });
  return {totals.end, stored};
}

template <class T>
RunOutcome find_extremes_of_groups(const Job& job, const GroupRun& run) {
  RunTotals<BitsOf<T>> totals;
  read_groups<ExtremeKeys<T>>(job, run, totals);
  const auto ends = [&](int lane) REDUCE_INLINE_LAMBDA {
    return float_ends(extremes_in(totals.lanes, lane), kKindOf<T>);
  };
  if (job.result_kind == kKindOf<T>) {
    store_lanes<T>(job, run, totals, job.minimum,
                   [&](int lane) REDUCE_INLINE_LAMBDA { return ends(lane).lowest; });
    store_lanes<T>(job, run, totals, job.maximum,
                   [&](int lane) REDUCE_INLINE_LAMBDA { return ends(lane).highest; });
  } else {
    store_one_by_one(run, totals, [&](Target target, int lane) {
      store_total(job, target, extremes_in(totals.lanes, lane));
      return true;
    });
  }
  return {totals.end, true};
}

}  // namespace reduce::cpu::REDUCE_SET
