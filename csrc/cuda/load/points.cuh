// A lane's share of a short group of points, for a kernel that needs whole rows twice and has no
// registers to spare for the general readers.
#pragma once

#include "cuda/load/row_step.cuh"

namespace reduce::cuda {

// For a job that has_point_rows(). Columns past the job's repeat its last. The lane keeps its last
// bundle, so that a lone one is read once.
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

  // Calls `visit(point)` for each kept row.
  template <class Visit>
  REDUCE_DEVICE void for_each(bool is_again, const Visit& visit) {
    const bool is_held = is_again && count_ <= kRows * lanes_;
#pragma unroll 1
    for (int done = 0; done < count_; done += kRows * lanes_) {
      if (!is_held) read(first_ + done, count_ - done);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if ((kept_ >> i & 1) != 0) visit(point_[i]);
      }
    }
  }

 private:
  // A missing row reads the bundle's first again, which costs less than to skip it.
  REDUCE_DEVICE void read(int first, int left) {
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
        for (int& own : row) {
          const auto entry = entries[own];
          is_valid &= values.gather.holds(entry);
          own = static_cast<int>(entry);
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
        const T* own = start + int64_t{row[i]} * stride;
        point_[i] = Point::of([&](int c) { return own[column(c)]; });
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
