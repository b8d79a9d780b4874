// Sums the products of a covariance in float64, as a whole square matrix. The matrix's diagonal
// bounds the error of every entry, so the magnitudes of the terms need not be summed.
#pragma once

#include "cpu/simd/short_groups.h"

namespace reduce::cpu::REDUCE_SET {

// Sums the matrix for a job that sums_outer_products(). One object can serve many groups in turn.
class OuterSums {
 public:
  explicit OuterSums(int columns) : columns_(columns) {}

  // Sets a lane for each entry of the matrix, and may overwrite up to a vector of lanes past those.
  // Field 0 gets the entry's sum times `scale`, and field 1 a bound on the error of field 0.
  //
  // Why the bound holds, with u = 2^-53, S the matrix of sums and R = sqrt(S[i][i] * S[j][j]):
  // 1. A term passes through at most `additions` roundings, so S[i][j] errs by at most about
  //    additions * u times the sum of the magnitudes of its terms.
  // 2. By the Cauchy-Schwarz inequality, that sum of magnitudes is at most about R.
  // 3. Four more roundings each err by at most about u * R * scale. Two of them compute `scale`,
  //    one multiplies by it, and one adds or subtracts the bound in the caller.
  // 4. Each "about" hides a factor within 2^-40 of one, and a fifth u * R * scale covers them all.
  // The bound is therefore (additions + 5) * u * R * scale.
  //
  // A deviation is a value minus the center. The center is a mean of narrow values, so a finite
  // deviation is a multiple of 2^-264 and under 2^129, and nothing here underflows or overflows. A
  // deviation that is not finite spoils every sum that involves its column. So a bound is NaN only
  // if its sum is truly NaN, or if an entry of the diagonal is infinite.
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
    const double error_factor = (additions + 5) * 0x1p-53 * scale;
    for (int c = 0; c < columns_; ++c) roots_[c] = sqrt(sums_[c][c]);
    for (int i = 0; i < columns_; ++i) {
      for (int j = 0, lane = first_lane + i * columns_; j < columns_; j += kDoubles) {
        store(lanes.field[0] + lane + j, load<kDoubles>(sums_[i] + j) * scale);
        store(lanes.field[1] + lane + j, load<kDoubles>(roots_ + j) * (roots_[i] * error_factor));
      }
    }
  }

 private:
  static constexpr int kMaxColumns = OuterTerm::kMaxColumns;
  // Each step's sums start from zero, which keeps `additions` small.
  static constexpr int kStepRows = 32;
  // This many sums side by side hide the latency of an addition.
  static constexpr int kTileHeight = 4;

  template <class T, class Rows>
  REDUCE_INLINE void subtract(const Rows& rows, int first, int count, const double* center) {
    for (int c = 0; c < columns_; c += kDoubles) {
      const int width = min(kDoubles, columns_ - c);
      const Doubles center_values = load_first<kDoubles>(center + c, width);
      for (int row = 0; row < count; ++row) {
        const T* values = rows.at(first + row);
        rows.prefetch(first + row, values, c);
        store(deviations_[row] + c,
              to_doubles<T>(load_first<kDoubles>(values + c, width)) - center_values);
      }
    }
  }

  // Each product has the same bits as OuterTerm gives, and entries (i, j) and (j, i) get equal
  // sums.
  REDUCE_INLINE void add_products(int count, bool is_first) {
    for (int i = 0; i < columns_; i += kTileHeight) {
      for (int j = 0; j < columns_; j += kDoubles) {
        Doubles tile[kTileHeight] = {};
        for (int row = 0; row < count; ++row) {
          const Doubles right = load<kDoubles>(deviations_[row] + j);
#pragma GCC unroll 4
          for (int r = 0; r < kTileHeight; ++r) tile[r] += deviations_[row][i + r] * right;
        }
#pragma GCC unroll 4
        for (int r = 0; r < kTileHeight; ++r) {
          double* sums = sums_[i + r] + j;
          store(sums, is_first ? tile[r] : tile[r] + load<kDoubles>(sums));
        }
      }
    }
  }

  // A tile may extend past the last column, where these arrays of inputs hold zeros.
  alignas(64) double deviations_[kStepRows][kMaxColumns] = {};
  alignas(64) double sums_[kMaxColumns][kMaxColumns];
  alignas(64) double roots_[kMaxColumns] = {};
  int columns_;
};

template <class T>
void add_outer(const Block<T>& block, const double* center, Lanes<double>& lanes) {
  OuterSums(block.width)
      .find<T>(StridedRows<T>{block.data, block.stride}, static_cast<int>(block.rows), center, 1,
               lanes, 0);
}

// Reduces a run of covariances. Each group takes a lane for every entry of its square matrix.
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

  // A group whose divisor is not positive gets a count of zero, which makes the store write the
  // fill.
  for (int lane = 0; job.correction > 0 && lane < totals.used; ++lane)
    totals.counts[lane] = job.divisor_for(int64_t{totals.counts[lane]}) > 0 ? 1 : 0;
  Job entries = job;
  entries.columns = run.columns;
  return {totals.end, store_with_margins(entries, run, totals)};
}

}  // namespace reduce::cpu::REDUCE_SET
