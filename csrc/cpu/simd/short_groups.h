// Reduces a run of short groups. Each result gets one lane, so that one test of the inexact flag
// and one vector loop of rounding serve all results of the run.
#pragma once

#include "cpu/simd/gathered_rows.h"
#include "cpu/simd/run_results.h"

namespace reduce::cpu::REDUCE_SET {

// A run stops once it has read this many elements, so that a second reading finds them in the
// cache.
inline constexpr int64_t kRunElements = 1 << 15;

// Walks the groups of a run until the run must stop, and records their counts in `totals`.
// `reduce_columns(group, first value, rows, first lane)` must fill the lanes of `width` columns.
template <class T, class Word, class Reduce>
__attribute__((noinline)) void for_each_group(const Job& given, GroupRun run, int width,
                                              RunTotals<Word>& totals, Reduce reduce_columns) {
  // No store can change a local copy of the job, so its fields stay in registers.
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
      reduce_columns(group, first + c * job.values.column_stride, rows, used + c);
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
void read_gathered(const Job& job, const GroupRun& run, RunTotals<double>& totals) {
  const RowRange columns{run.first_column, run.first_column + run.columns};
  for_each_group<T>(job, run, run.columns, totals,
                    [&](int64_t group, const T* /*values*/, RowRange rows, int lane) {
                      add_gathered<T>(job, group, rows, columns, totals.lanes, lane);
                    });
}

template <class State>
void read_groups(const Job& job, const GroupRun& run, RunTotals<typename State::Word>& totals) {
  using T = typename State::Element;
  auto* lanes = &totals.lanes;
  const int64_t stride = job.values.row_stride;
  if (job.has_consecutive_rows()) {
    return for_each_group<T>(
        job, run, 1, totals,
        [=](int64_t /*group*/, const T* values, RowRange rows, int lane) REDUCE_INLINE_LAMBDA {
          reduce_consecutive<State>(*lanes, lane, values + rows.begin, rows.size());
        });
  }
  const int width = job.values.column_stride == 1 ? run.columns : 1;
  if (job.values.gather) {
    constexpr bool kHasGatheredLoops = std::is_same_v<State, BareSums<T>> && sizeof(T) < 8;
    if constexpr (kHasGatheredLoops) {
      if (width > State::kLanes) return read_gathered<T>(job, run, totals);
    }
    const Gather order = job.values.gather;
    const int64_t last = job.rows - 1;
    return for_each_group<T>(
        job, run, width, totals,
        [=](int64_t /*group*/, const T* values, RowRange rows, int lane) REDUCE_INLINE_LAMBDA {
          const GatheredRows<T> gathered{values, stride, order, rows.begin, last};
          if constexpr (kHasGatheredLoops) {
            reduce_thin_rows<State>(*lanes, lane, width, gathered, rows.size());
          } else {
            reduce_rows<State>(*lanes, lane, width, gathered, rows.size());
          }
        });
  }
  for_each_group<T>(job, run, width, totals,
                    [=](int64_t /*group*/, const T* values, RowRange rows, int lane)
                        REDUCE_INLINE_LAMBDA {
                          const StridedRows<T> strided{values + rows.begin * stride, stride};
                          reduce_rows<State>(*lanes, lane, width, strided, rows.size());
                        });
}

__attribute__((flatten, noinline)) inline UndecidedGroups try_store_sums(
    const Job& job, const GroupRun& run, const RunTotals<double>& totals) {
  const bool is_split = job.values.dtype == DType::kFloat64;
  return store_one_by_one(run, totals, [&](Target target, int lane) REDUCE_INLINE_LAMBDA {
    return try_store(
        job, target,
        is_split ? bare_sum<double>(totals.lanes, lane) : bare_sum<float>(totals.lanes, lane));
  });
}

// Reduces a run with bare sums. The first reading rounds down, so that if any addition rounds, its
// sums can serve as the lower bounds of intervals. A second reading then gives the upper bounds.
template <class T>
RunOutcome try_sum_groups(const Job& job, const GroupRun& run) {
  RunTotals<double> totals;
  const auto read = [&](Direction direction) {
    return is_exact(direction, &totals, [&] { read_groups<BareSums<T>>(job, run, totals); });
  };
  if (!read(Direction::kDown)) {
    if (!takes_intervals(job)) return {totals.end, ~UndecidedGroups{}};
    totals.keep_lows();
    read(Direction::kUp);
    return {totals.end, store_intervals(job, run, totals)};
  }
  if (sizeof(T) == 8 || job.correction != 0) return {totals.end, try_store_sums(job, run, totals)};
  store_exact_sums(job, run, totals);
  if (job.precise_result != nullptr) {
    Job precise = job;
    precise.result = job.precise_result;
    precise.result_dtype = DType::kFloat64;
    precise.fill = format_of(DType::kFloat64).nan();
    store_exact_sums(precise, run, totals);
    double* stored = job.precise_result + run.first * job.columns + run.first_column;
    for (int lane = 0; job.splits_precise_result && lane < totals.used; ++lane) {
      double mean = 0;
      std::memcpy(&mean, stored + lane, sizeof(mean));
      store_as(DType::kFloat64, stored, lane, job.precise_bits(mean));
    }
  }
  return {totals.end, {}};
}

// Reduces a run of weighted groups. Sums of products nearly always round, so it is quickest to make
// rough sums in a single reading.
template <class T>
RunOutcome try_sum_products(const Job& job, const GroupRun& run) {
  RunTotals<double> totals;
  const bool exact = is_exact(&totals, [&] { read_gathered<T>(job, run, totals); });
  return {totals.end, with_narrow_type(job.result_dtype, [&]<class Result>(Result /*zero*/) {
            if (job.divides_by_weight()) return store_rough_quotients<Result>(job, run, totals);
            if (exact) std::fill_n(totals.lanes.field[kTermsField + 1], totals.used, 0);
            return store_rough_sums<Result>(job, run, totals);
          })};
}

// Stores extremes in a type other than that of the values.
template <class Key>
__attribute__((noinline)) void store_converted_extremes(const Job& job, const GroupRun& run,
                                                        const RunTotals<Key>& totals) {
  store_one_by_one(run, totals, [&](Target target, int lane) REDUCE_INLINE_LAMBDA {
    store_total(job, target, extremes_in(totals.lanes, lane));
    return true;
  });
}

template <class T>
RunOutcome find_extremes_of_groups(const Job& job, const GroupRun& run) {
  RunTotals<BitsOf<T>> totals;
  read_groups<ExtremeKeys<T>>(job, run, totals);
  const auto extremes = [&](int lane) REDUCE_INLINE_LAMBDA {
    return float_extremes(extremes_in(totals.lanes, lane), kDTypeOf<T>);
  };
  if (job.result_dtype == kDTypeOf<T>) {
    store_lanes<T>(job, run, totals, job.minimum,
                   [&](int lane) REDUCE_INLINE_LAMBDA { return extremes(lane).lowest; });
    store_lanes<T>(job, run, totals, job.maximum,
                   [&](int lane) REDUCE_INLINE_LAMBDA { return extremes(lane).highest; });
  } else {
    store_converted_extremes(job, run, totals);
  }
  return {totals.end, {}};
}

}  // namespace reduce::cpu::REDUCE_SET
