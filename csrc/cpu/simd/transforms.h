// Runs the Transform of elementwise/whole_rows.h with a vector lane for each column. The operations
// and their order are those of the formula, but matrix + matrixᵀ is found once for each group.
#pragma once

#include "cpu/simd/member_blocks.h"

namespace reduce::cpu::REDUCE_SET {

// What the members of one group share. Column c here is the result's column c.
class GroupTransform {
 public:
  GroupTransform(const Transform& formula, int width)
      : formula_(formula), columns_(static_cast<int>(formula.columns)), width_(width) {}

  // Writes a member's `width` results, and may overwrite up to a vector past them.
  REDUCE_INLINE void apply(int64_t group, const double* values, double weight, double* results) {
    if (group != group_) enter(group);
    const double* center = formula_.centers + group * columns_;
    if (width_ <= kDoubles) return apply<1>(values, center, weight, 0, results);
    for (int c = 0; c < width_; c += 2 * kDoubles) apply<2>(values, center, weight, c, results);
  }

 private:
  static constexpr int kMaxColumns = OuterTerm::kMaxColumns;

  template <int kVectors>
  REDUCE_INLINE void apply(const double* values, const double* center, double weight, int first,
                           double* results) const {
    Doubles totals[kVectors];
    for (int v = 0; v < kVectors; ++v) totals[v] = load<kDoubles>(shift_ + first + v * kDoubles);
    for (int k = 0; k < columns_; ++k) {
      const double offset = values[k] - center[k];
      for (int v = 0; v < kVectors; ++v)
        totals[v] += offset * load<kDoubles>(symmetric_[k] + first + v * kDoubles);
    }
    for (int v = 0; v < kVectors; ++v) store(results + first + v * kDoubles, weight * totals[v]);
  }

  __attribute__((noinline)) void enter(int64_t group) {
    group_ = group;
    const int64_t first = formula_.first_column;
    const double* matrix = formula_.matrices + group * columns_ * columns_;
    for (int c = 0; c < width_; ++c) {
      if (formula_.shifts != nullptr) shift_[c] = formula_.shifts[group * columns_ + first + c];
#pragma GCC unroll 1
      for (int k = 0; k < columns_; ++k)
        symmetric_[k][c] = matrix[k * columns_ + first + c] + matrix[(first + c) * columns_ + k];
    }
  }

  alignas(64) double symmetric_[kMaxColumns][kMaxColumns] = {};
  alignas(64) double shift_[kMaxColumns] = {};
  const Transform formula_;
  const int columns_;
  const int width_;
  int64_t group_ = -1;
};

inline void store_transform(const Members& members, const Store<Transform, double>& op,
                            RowRange numbers) {
  const Transform& formula = op.formula;
  const auto width = static_cast<int>(members.columns);
  GroupTransform transform(formula, width);
  Members whole_rows = members;
  whole_rows.columns = formula.columns;
  for_each_member_block<double>(whole_rows, numbers, 1, [&](const MemberBlock<double>& block) {
    const auto values = block.load(formula.values);
    MemberBlock<double> column = block;
    column.width = 1;
    const auto weights = formula.weights ? column.load(formula.weights)
                                         : column.of_groups([](int64_t /*group*/) { return 1; });
    double results[kMemberBlockElements + 2 * kDoubles];
    for (int r = 0; r < block.rows; ++r) {
      if (const Member& member = block.members[r]; member.is_kept()) {
        transform.apply(member.group, &values[r * block.width], weights[r], results + r * width);
      } else {
        std::fill_n(results + r * width, width, 0);
      }
    }
    store_rounded(op.result, block.members[0].number * width, results, block.rows * width);
  });
}

}  // namespace reduce::cpu::REDUCE_SET
