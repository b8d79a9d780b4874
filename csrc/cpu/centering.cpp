// Centers each cloud by subtracting its mean, and if asked divides it by its radius.
#include <memory>
#include <mutex>

#include "cpu/backend.h"

namespace reduce::cpu {
namespace {

// The columns of a channels-first cloud need this many rows to repay a loop of their own.
constexpr int64_t kMinColumnRows = 8;

// Centers one cloud whose mean is known. For packed points `Count` is an integral_constant, so that
// the loops vectorise.
template <class T, class Count>
class Cloud {
 public:
  static constexpr bool kIsPacked = !std::is_integral_v<Count>;

  Cloud(const Loops& loops, const Job& job, const Centering& centering, int64_t group,
        Count columns)
      : loops_(loops),
        job_(job),
        centering_(centering),
        group_(group),
        columns_(columns),
        values_(static_cast<const T*>(job.values.data) + job.values.start_of(group)),
        means_(means_of<T>(job, group)),
        length_(job.rows_of(group).end) {}

  void run() const {
    const RowRange all{0, job_.rows};
    write(all, centering_.radii != nullptr ? measure(all) : DistanceKey{});
  }

  // Does the work of run(), with the cloud's rows split among threads.
  void run(const Threads& threads, int64_t parts) const {
    DistanceKey farthest;
    if (centering_.radii != nullptr) {
      std::mutex merging;
      threads.split(job_.rows, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
        const DistanceKey part_farthest = measure({begin, end});
        const std::lock_guard<std::mutex> lock(merging);
        farthest.merge(part_farthest);
      });
    }
    threads.split(job_.rows, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
      write({begin, end}, farthest);
    });
  }

 private:
  bool keeps(int64_t row) const {
    return row < length_ && (!job_.mask || job_.mask_at(group_, row));
  }

  T at(int64_t row, int64_t column) const {
    if constexpr (kIsPacked) return values_[row * columns_ + column];
    return values_[row * job_.values.row_stride + column * job_.values.column_stride];
  }

  REDUCE_INLINE DistanceKey distance_of(int64_t row) const {
    return DistanceKey::of_row<T>(
        columns_, [&](int64_t c) REDUCE_INLINE_LAMBDA { return centered(at(row, c), means_[c]); },
        [&](int64_t c) REDUCE_INLINE_LAMBDA { return far_offset(at(row, c), means_[c]); });
  }

  __attribute__((noinline)) DistanceKey measure(RowRange rows) const {
    DistanceKey farthest;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (keeps(row)) farthest.merge(distance_of(row));
    }
    return farthest;
  }

  T* points() const { return static_cast<T*>(centering_.points) + group_ * job_.rows * columns_; }

  template <class Formula, class Scaling>
  REDUCE_INLINE void move(RowRange rows, const Formula& formula, Scaling scaling) const {
    T* __restrict moved_points = points();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t c = 0; c < columns_; ++c)
        moved_points[row * columns_ + c] = formula(at(row, c), means_[c], scaling);
    }
  }

  // Only a cloud whose radius overflows comes here, so this loop is compiled for size.
  __attribute__((cold, noinline)) void move_far(RowRange rows, DistanceKey farthest) const {
    move(rows, moved_far<T>, farthest);
  }

  void write(RowRange rows, DistanceKey farthest) const {
    const T radius = farthest.radius<T>();
    if (rows.begin == 0) centering_.store_radius(group_, radius, farthest);
    const RealOf<T> divisor = as_real(radius);
    const int64_t end = min(rows.end, length_);
    if (std::isinf(divisor)) {
      move_far({rows.begin, end}, farthest);
    } else if (!kIsPacked && job_.has_consecutive_rows() && end - rows.begin >= kMinColumnRows) {
      loops_.of<T>().move_columns(values_ + rows.begin, end - rows.begin, columns_,
                                  job_.values.column_stride, means_, divisor,
                                  points() + rows.begin * columns_);
    } else if (divisor == 0) {
      // A radius of 0 scales nothing. Passing it as a constant removes the division from the loop.
      move({rows.begin, end}, moved<T>, RealOf<T>{0});
    } else {
      move({rows.begin, end}, moved<T>, divisor);
    }
    for (int64_t row = job_.mask ? rows.begin : max(rows.begin, end); row < rows.end; ++row) {
      for (int64_t c = 0; !keeps(row) && c < columns_; ++c)
        points()[row * columns_ + c] = at(row, c);
    }
    for (int64_t row = rows.begin; centering_.farthest != nullptr && row < rows.end; ++row)
      centering_.farthest[group_ * job_.rows + row] =
          keeps(row) && distance_of(row).bits == farthest.bits ? 1 : 0;
  }

  const Loops& loops_;
  const Job& job_;
  const Centering& centering_;
  int64_t group_;
  Count columns_;
  const T* values_;
  const MeanOf<T>* means_;
  int64_t length_;
};

// Each thread takes whole clouds if the clouds are small or many. Otherwise the threads share the
// rows of one cloud at a time.
template <class T, class Count>
void center_clouds(const Threads& threads, const Loops& loops, const Job& job,
                   const Centering& centering, Count columns) {
  const int64_t parts = threads.useful_for(job.rows, job.columns);
  if (parts == 1 || job.groups >= 4 * threads.count) {
    threads.split(job.groups, threads.useful_for(job.groups * job.rows, job.columns),
                  [&](int64_t /*part*/, int64_t begin, int64_t end) {
                    for (int64_t group = begin; group < end; ++group)
                      Cloud<T, Count>(loops, job, centering, group, columns).run();
                  });
    return;
  }
  for (int64_t group = 0; group < job.groups; ++group)
    Cloud<T, Count>(loops, job, centering, group, columns).run(threads, parts);
}

}  // namespace

void CpuBackend::center(const Job& job, const Centering& centering) {
  std::unique_ptr<double[]> memory;
  const Job means = with_split_means(job, [&](int64_t count) {
    memory = std::make_unique_for_overwrite<double[]>(count);
    return memory.get();
  });
  reduce(means);
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    if (means.columns == 3 && means.values.row_stride == 3 && means.values.column_stride == 1)
      return center_clouds<T>(threads_, loops_, means, centering,
                              std::integral_constant<int64_t, 3>{});
    center_clouds<T>(threads_, loops_, means, centering, means.columns);
  });
}

}  // namespace reduce::cpu
