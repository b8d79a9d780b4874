// The loader of the covariance route, which needs whole points twice and has no registers to spare
// for the general loaders.
#pragma once

#include "cuda/load/row_step.cuh"

namespace reduce::cuda {

// Loads one lane's rows of a short group. The job must have float values in at most kPointColumns,
// and row numbers and a row stride that fit an int. Missing columns repeat the last column.
template <class T, int kRows>
class PointLoader {
 public:
  using Point = Pack<T, kPointColumns>;

  REDUCE_DEVICE PointLoader(const Job& job, int group, LaneRows rows)
      : job_(job),
        group_(group),
        lanes_(rows.spacing),
        first_(static_cast<int>(rows.begin)),
        count_(static_cast<int>(rows.end) - first_) {}

  // Calls `visit(point)` for each kept row. If `is_again` and the rows make only one step, they are
  // still in registers from the first call, and are not loaded again.
  template <class Visit>
  REDUCE_DEVICE void for_each(bool is_again, const Visit& visit) {
    const bool is_held = is_again && count_ <= kRows * lanes_;
#pragma unroll 1
    for (int done = 0; done < count_; done += kRows * lanes_) {
      if (!is_held) load_step(first_ + done, count_ - done);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if ((kept_ >> i & 1) != 0) visit(point_[i]);
      }
    }
  }

 private:
  // For a missing row, this loads the step's first row again, which costs less than a branch.
  REDUCE_DEVICE void load_step(int first, int left) {
    int row[kRows];
    kept_ = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const bool is_present = i * lanes_ < left;
      row[i] = first + (is_present ? i * lanes_ : 0);
      kept_ |= is_present ? 1U << i : 0U;
    }
    if (job_.mask) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) kept_ &= job_.mask_at(group_, row[i]) ? ~0U : ~(1U << i);
    }
    const Operand& values = job_.values;
    if (values.gather) {
      bool is_valid = true;
      values.gather.list.visit([&](const auto* entries) {
#pragma unroll
        for (int& number : row) {
          const auto entry = entries[number];
          is_valid &= values.gather.holds(entry);
          number = static_cast<int>(entry);
        }
      });
      if (!is_valid) {
        kept_ = 0;
        return fail_on_order();
      }
    }
    const T* start = static_cast<const T*>(values.data) + values.start_of(group_);
    const auto stride = static_cast<int>(values.row_stride);
    const auto load = [&](const auto& column) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const T* point = start + int64_t{row[i]} * stride;
        point_[i] = Point::of([&](int c) { return point[column(c)]; });
      }
    };
    if (job_.columns == kPointColumns && values.column_stride == 1)
      return load([](int c) { return c; });
    load([&](int c) { return min<int64_t>(c, job_.columns - 1) * values.column_stride; });
  }

  const Job& job_;
  int group_;
  int lanes_;
  int first_;
  int count_;  // the rows from `first_` to the group's end
  unsigned kept_ = 0;
  Point point_[kRows];
};

}  // namespace reduce::cuda
