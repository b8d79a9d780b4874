// The products of a covariance, summed in float64 as a whole square matrix. Its diagonal bounds the
// error of every entry, so no term's size is added up.
#pragma once

#include "cpu/simd/short_groups.h"

namespace reduce::cpu::REDUCE_SET {

// For a job that sums_outer_products(). One object serves many groups.
class OuterSums {
 public:
  explicit OuterSums(int columns) : columns_(columns) {}

  // Sets a lane for each entry, and overwrites up to a vector past them. Part 0 is its sum times
  // `scale`, and part 1 a bound on the error of that.
  //
  // Let u = 2^-53. A term passes through at most `additions` roundings, so the sum S[i][j] errs by
  // about additions * u times the sum of its terms' sizes. By Cauchy-Schwarz that sum is at most
  // about R = sqrt(S[i][i] * S[j][j]). Four more roundings err by about u * R * scale each: two
  // make `scale`, one applies it, and one adds the bound in the caller. A fifth such unit covers
  // every "about", as those are factors within 2^-40 of one.
  //
  // The center is a mean of narrow values, so a finite offset is a multiple of 2^-264 and under
  // 2^129, and nothing here underflows or overflows. An offset that is not finite spoils every sum
  // of its column, so a bound is NaN only beside a sum that is truly NaN, or an infinite diagonal.
  template <class T, class Rows>
  REDUCE_INLINE void find(const Rows& rows, int count, const double* center, double scale,
                          Lanes<double>& lanes, int first_lane) {
    int done = 0;
    do {
      const int step = min(kStepRows, count - done);
      subtract<T>(rows, done, step, center);
      add_products(step, /*is_first=*/done == 0);
    } while ((done += kStepRows) < count);

    const int additions = min(count, kStepRows) + count / kStepRows;
    const double doubt = (additions + 5) * 0x1p-53 * scale;
    for (int c = 0; c < columns_; ++c) roots_[c] = sqrt(sums_[c][c]);
    for (int i = 0; i < columns_; ++i) {
      for (int j = 0, lane = first_lane + i * columns_; j < columns_; j += kDoubles) {
        store(lanes.part[0] + lane + j, load<kDoubles>(sums_[i] + j) * scale);
        store(lanes.part[1] + lane + j, load<kDoubles>(roots_ + j) * (roots_[i] * doubt));
      }
    }
  }

 private:
  static constexpr int kMost = OuterTerm::kMaxColumns;
  // Each step's sums start from zero, which keeps `additions` small.
  static constexpr int kStepRows = 32;
  // This many sums side by side hide the latency of an addition.
  static constexpr int kTileHeight = 4;

  template <class T, class Rows>
  REDUCE_INLINE void subtract(const Rows& rows, int first, int count, const double* center) {
    for (int c = 0; c < columns_; c += kDoubles) {
      const int width = min(kDoubles, columns_ - c);
      const Doubles middle = load_first<kDoubles>(center + c, width);
      for (int row = 0; row < count; ++row) {
        const T* values = rows.at(first + row);
        rows.prefetch(first + row, values, c);
        store(offsets_[row] + c, to_doubles<T>(load_first<kDoubles>(values + c, width)) - middle);
      }
    }
  }

  // The terms have the bits of OuterTerm's, and entries (i, j) and (j, i) the same sums.
  REDUCE_INLINE void add_products(int count, bool is_first) {
    for (int i = 0; i < columns_; i += kTileHeight) {
      for (int j = 0; j < columns_; j += kDoubles) {
        Doubles tile[kTileHeight] = {};
        for (int row = 0; row < count; ++row) {
          const Doubles right = load<kDoubles>(offsets_[row] + j);
#pragma GCC unroll 4
          for (int r = 0; r < kTileHeight; ++r) tile[r] += offsets_[row][i + r] * right;
        }
#pragma GCC unroll 4
        for (int r = 0; r < kTileHeight; ++r) {
          double* sums = sums_[i + r] + j;
          store(sums, is_first ? tile[r] : tile[r] + load<kDoubles>(sums));
        }
      }
    }
  }

  // Tiles reach past the last column, and find zeros there.
  alignas(64) double offsets_[kStepRows][kMost] = {};
  alignas(64) double sums_[kMost][kMost];
  alignas(64) double roots_[kMost] = {};
  int columns_;
};

template <class T>
void add_outer(const Block<T>& block, const double* center, Lanes<double>& lanes) {
  OuterSums(block.width)
      .find<T>(StridedRows<T>{block.data, block.stride}, static_cast<int>(block.rows), center, 1,
               lanes, 0);
}

// A run whose results are the entries of whole matrices.
template <class T>
RunOutcome try_sum_outer_products(const Job& job, GroupRun run) {
  const auto columns = static_cast<int>(job.columns);
  const int64_t stride = job.values.row_stride;
  run.columns = columns * columns;
  RunTotals<double> totals;
  OuterSums sums(columns);
  for_each_group<T>(
      job, run, run.columns, totals,
      [&](int64_t group, const T* values, RowRange rows, int lane) REDUCE_INLINE_LAMBDA {
        const double scale = 1 / static_cast<double>(job.divisor_for(rows.size()));
        const auto find = [&](const auto& found) REDUCE_INLINE_LAMBDA {
          sums.find<T>(found, static_cast<int>(rows.size()), job.center + group * columns, scale,
                       totals.lanes, lane);
        };
        if (!job.values.gather) return find(StridedRows<T>{values + rows.begin * stride, stride});
        find(GatheredRows<T>{values, stride, job.values.gather, rows.begin, job.rows - 1});
      });

  // Where the divisor is not positive, a count of zero asks for the fill.
  for (int lane = 0; job.correction > 0 && lane < totals.used; ++lane)
    totals.counts[lane] = job.divisor_for(int64_t{totals.counts[lane]}) > 0 ? 1 : 0;
  Job entries = job;
  entries.columns = run.columns;
  return {totals.end, store_bounded(entries, run, totals)};
}

}  // namespace reduce::cpu::REDUCE_SET
