// Sums the products of a covariance, for all entries of the matrix's lower triangle at once. In
// this file, a deviation is a value minus its group's center.
#pragma once

#include "cpu/simd/staged_rows.h"

namespace reduce::cpu::REDUCE_SET {

// One object can serve many groups in turn. Both ways of summing set a lane for each output of the
// job, from `first_lane` on, and may overwrite up to a vector of lanes past those.
class OuterSums {
 public:
  OuterSums(const Job& job, StagedRows& staged)
      : job_(job), staged_(staged), columns_(static_cast<int>(job.columns)) {}

  // The total weight of the last group, if the job divides by it.
  Estimate weight() const {
    return {weight_.field[0][0], weight_.field[1][0], weight_.field[2][0]};
  }

  // Makes compensated sums of terms that have the same bits as OuterTerm gives.
  __attribute__((noinline)) void estimate(int64_t group, RowRange rows, Lanes<double>& lanes,
                                          int first_lane) {
    for_each_step(group, rows, [&](bool is_first) REDUCE_INLINE_LAMBDA {
      for (int i = 0; i < columns_; ++i) {
        for (int j = 0; j <= i; j += kDoubles) {
          Estimates<double>& sums = estimates_[i][j / kDoubles];
          sums = staged_.added_to(is_first ? Estimates<double>{} : sums,
                                  [&](const double* deviations) REDUCE_INLINE_LAMBDA {
                                    return deviations[i] * load<kDoubles>(deviations + j);
                                  });
        }
      }
    });
    for_each_vector(first_lane, [&](int i, int j, int lane) REDUCE_INLINE_LAMBDA {
      write_state(lanes, lane, estimates_[i][j / kDoubles]);
    });
  }

  // Makes plain float64 sums, for a job that has_rough_matrix(). write_rough() then sets the lanes.
  __attribute__((noinline)) void add_roughly(int64_t group, RowRange rows) {
    additions_ = StagedRows::additions_for(rows.size(), StagedRows::kMaxRows);
    for_each_step(group, rows, [&](bool is_first) REDUCE_INLINE_LAMBDA {
      if (job_.weights) weigh(is_first);
      add_products(job_.weights ? weighted_[0] : staged_.row(0), is_first);
    });
    for (int c = 0; c < columns_; c += kDoubles) {
      const Doubles squares = job_.weights ? load<kDoubles>(squares_ + c) : diagonal_from(c);
      store(roots_ + c, square_roots(squares));
    }
  }

  // Field 0 gets each sum over `divisor`, and field 1 a bound on the error of field 0. The divisor
  // may err by 2^-53 of itself, and a little more.
  //
  // Why the bound holds, with u = 2^-53, Q[i] the sum of |weight| * deviation[i]^2 over the rows,
  // and R = sqrt(Q[i] * Q[j]):
  // 1. By the Cauchy-Schwarz inequality, the magnitudes of the terms of entry (i, j) add up to at
  //    most about R.
  // 2. A term passes through at most `additions` roundings, so the sum errs by at most about
  //    additions * u * R.
  // 3. With a weight, the true term and the term here multiply three factors in different orders.
  //    Each rounds twice, so together the terms differ by at most about 4 * u * R.
  // 4. Four more roundings each err by at most about u * R / divisor. Two of them compute the
  //    reciprocal, one multiplies by it, and one adds or subtracts the bound in the caller.
  // 5. Each "about" hides a factor within 2^-40 of one. One more u * R / divisor covers them all,
  //    and the rest of the divisor's error.
  // The bound is therefore (additions + 9) * u * R / divisor.
  //
  // With the ranges of is_in_range(), nothing here underflows or overflows. A deviation that is not
  // finite spoils every sum that involves its column, just as it spoils the true sum. So a bound is
  // NaN only if its sum is truly NaN.
  REDUCE_INLINE void write_rough(int64_t group, double divisor, Lanes<double>& lanes,
                                 int first_lane) const {
    if (!is_in_range(group, divisor)) {
      std::fill_n(lanes.field[0] + first_lane, job_.outputs(), 0);
      std::fill_n(lanes.field[1] + first_lane, job_.outputs(), HUGE_VAL);
      return;
    }
    const double scale = 1 / divisor;
    const double error_factor = (additions_ + 9) * 0x1p-53 * fabs(scale);
    for_each_vector(first_lane, [&](int i, int j, int lane) REDUCE_INLINE_LAMBDA {
      // Adding zero keeps a negative divisor from turning an exact zero into -0.
      store(lanes.field[0] + lane, load<kDoubles>(sums_[i] + j) * scale + 0.0);
      store(lanes.field[1] + lane, load<kDoubles>(roots_ + j) * (roots_[i] * error_factor));
    });
  }

 private:
  static constexpr int kMaxColumns = StagedRows::kMaxColumns;
  // This many sums side by side hide the latency of an addition.
  static constexpr int kTileHeight = 4;

  template <class Visit>
  REDUCE_INLINE void for_each_step(int64_t group, RowRange rows, const Visit& visit) {
    staged_.for_each_step(
        group, rows, StagedRows::kMaxRows, [&](bool is_first) REDUCE_INLINE_LAMBDA {
          staged_.load_values(0, columns_, job_.center + group * columns_);
          if (job_.divides_by_weight())
            weight_ = staged_.added_to(is_first ? Estimates<double>{} : weight_,
                                       [&](const double* /*deviations*/)
                                           REDUCE_INLINE_LAMBDA { return Doubles{} + 1; });
          visit(is_first);
        });
  }

  // Calls `visit(i, j, lane)` for the vectors that cover the triangle, in the order of the outputs.
  template <class Visit>
  REDUCE_INLINE void for_each_vector(int first_lane, const Visit& visit) const {
    for (int i = 0, lane = first_lane, columns = columns_; i < columns; lane += ++i) {
      for (int j = 0; j <= i; j += kDoubles) visit(i, j, lane + j);
    }
  }

  // A finite deviation from a mean of narrow values is a multiple of 2^-264 and under 2^129. A
  // weighted mean may be far smaller or larger than any value, so it is tested here. If it passes,
  // a finite deviation is a multiple of 2^-252 and under 2^201. A scaled weight that is finite and
  // not zero lies within 2^±277, so a term that is finite and not zero lies within 2^±781.
  REDUCE_INLINE bool is_in_range(int64_t group, double divisor) const {
    bool in_range = fabs(divisor) >= 0x1p-150 && fabs(divisor) <= 0x1p150;
    if (!job_.weights) return in_range;
    for (const double center : std::span(job_.center + group * columns_, columns_))
      in_range &= center == 0 || !(fabs(center) < 0x1p-200 || fabs(center) > 0x1p200);
    return in_range;
  }

  REDUCE_INLINE Doubles diagonal_from(int first) const {
    Doubles diagonal{};
#pragma GCC unroll 8
    for (int lane = 0; lane < kDoubles; ++lane) {
      const int c = min(first + lane, columns_ - 1);
      diagonal[lane] = sums_[c][c];
    }
    return diagonal;
  }

  // Multiplies the deviations by their weights. A weight may be negative, so the matrix's diagonal
  // cannot stand in for the sums of the squares.
  REDUCE_INLINE void weigh(bool is_first) {
    const int count = staged_.count();
    for (int c = 0; c < ceil_div(columns_, kTileHeight) * kTileHeight; c += kDoubles) {
      Doubles squares = is_first ? Doubles{} : load<kDoubles>(squares_ + c);
      for (int row = 0; row < count; ++row) {
        const Doubles deviations = load<kDoubles>(staged_.row(row) + c);
        const Doubles products = deviations * staged_.weight(row);
        store(weighted_[row] + c, products);
        squares += magnitudes_of(products * deviations);
      }
      store(squares_ + c, squares);
    }
  }

  // `lefts` has the layout of the staged rows.
  REDUCE_INLINE void add_products(const double* lefts, bool is_first) {
    const int count = staged_.count();
    for (int i = 0; i < columns_; i += kTileHeight) {
      for (int j = 0; j < min(columns_, i + kTileHeight); j += kDoubles) {
        Doubles tile[kTileHeight] = {};
        const double* left = lefts + i;
        for (int row = 0; row < count; ++row, left += kMaxColumns) {
          const Doubles right = load<kDoubles>(staged_.row(row) + j);
#pragma GCC unroll 4
          for (int r = 0; r < kTileHeight; ++r) tile[r] += left[r] * right;
        }
#pragma GCC unroll 4
        for (int r = 0; r < kTileHeight; ++r) {
          double* sums = sums_[i + r] + j;
          store(sums, is_first ? tile[r] : tile[r] + load<kDoubles>(sums));
        }
      }
    }
  }

  Estimates<double> estimates_[kMaxColumns][kMaxColumns / kDoubles];
  Estimates<double> weight_{};
  // A tile may extend past the last column. What it computes there is never used.
  alignas(64) double weighted_[StagedRows::kMaxRows][kMaxColumns];
  alignas(64) double roots_[kMaxColumns];
  alignas(64) double sums_[kMaxColumns][kMaxColumns];
  alignas(64) double squares_[kMaxColumns];
  const Job& job_;
  StagedRows& staged_;
  int columns_;
  int additions_ = 0;
};

}  // namespace reduce::cpu::REDUCE_SET
