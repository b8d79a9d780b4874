// Reduces a run of short groups. Each result gets one lane, so that one test of the inexact flag
// and one vector loop of rounding serve all results of the run.
#pragma once

#include "cpu/simd/gathered_rows.h"
#include "cpu/simd/staged_sums.h"

namespace reduce::cpu::REDUCE_SET {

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

// Reduces a run with bare sums. The first reading rounds down, so that if any addition rounds, its
// sums can serve as the lower bounds of intervals. A second reading then gives the upper bounds.
// Where intervals are too loose, the second reading makes compensated sums instead.
template <class T>
RunOutcome try_sum_groups(const Job& job, const GroupRun& run) {
  RunTotals<double> totals;
  const auto read = [&](Direction direction) {
    return is_exact(direction, &totals, [&] { read_groups<BareSums<T>>(job, run, totals); });
  };
  if (!read(Direction::kDown)) {
    if (!takes_intervals(job)) return try_sum_staged(job, run);
    totals.keep_lows();
    read(Direction::kUp);
    return {totals.end, store_intervals(job, run, totals)};
  }
  if (sizeof(T) == 8) return {totals.end, store_split_sums(job, run, totals)};
  store_exact_sums(job, run, totals);
  store_precise_results(job, run, totals,
                        [&](const Job& precise) { store_exact_sums(precise, run, totals); });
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
