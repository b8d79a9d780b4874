// Subtracts a cloud's stored means from its rows, and scales the rows by the cloud's radius.
#pragma once

#include "cuda/load/values.cuh"

namespace reduce::cuda {

// One lane's work on a chunk of one cloud's rows, which `lanes` threads share.
template <class T>
class CloudRows {
 public:
  // The chunk must have far fewer than 2^31 rows.
  REDUCE_DEVICE CloudRows(const Job& job, const Centering& centering, int64_t group, RowRange rows,
                          int lanes)
      : job_(job),
        centering_(centering),
        group_(group),
        first_(rows.begin),
        rows_(static_cast<int>(rows.size())),
        // The kernel that finds the mean reports a bad length.
        length_(static_cast<int>(max<int64_t>(
            min(checked_rows(job, group, /*reports=*/false).end, rows.end) - rows.begin, 0))),
        lane_(static_cast<int>(thread_in_grid()) & (lanes - 1)),
        lanes_(lanes),
        values_(start_in<T>(job.values, group) + rows.begin * job.values.row_stride),
        means_(means_of<T>(job, group)) {}

  REDUCE_DEVICE DistanceKey measure() const {
#pragma unroll 1
    for (bool may_overflow = false;; may_overflow = true) {
      DistanceKey farthest;
      for_each_distance(may_overflow,
                        [&](int /*row*/, DistanceKey distance) { farthest.merge(distance); });
      if (may_overflow || !farthest.is_nan()) return farthest;
    }
  }

  // `columns` is as in DistanceKey::of_row().
  template <class Count>
  REDUCE_DEVICE DistanceKey distance_of(int row, Count columns) const {
    return DistanceKey::of_row<T>(
        columns, [&](int64_t c) { return centered(at(row, c), means_[c]); },
        [&](int64_t c) { return far_offset(at(row, c), means_[c]); });
  }

  REDUCE_DEVICE bool keeps(int row) const {
    return row < length_ && (!job_.mask || job_.mask_at(group_, first_ + row));
  }

  // If given, `distances` holds the key of every kept row of the job.
  REDUCE_DEVICE void write(DistanceKey farthest, const DistanceKey* distances = nullptr) const {
    const T radius = farthest.radius<T>();
    if (first_ == 0 && lane_ == 0) centering_.store_radius(group_, radius, farthest);
    T* points = static_cast<T*>(centering_.points) + (group_ * job_.rows + first_) * job_.columns;
    if (std::isinf(as_real(radius))) {
      move_far(points, farthest);
    } else if (has_whole_vectors(points)) {
      move_vectors(points, as_real(radius));
    } else if (job_.columns == 3) {
      move(points, std::integral_constant<int, 3>{}, as_real(radius));
    } else {
      move(points, job_.columns, as_real(radius));
    }
    if (centering_.farthest == nullptr) return;
    uint8_t* marks = centering_.farthest + group_ * job_.rows + first_;
    for (int row = lane_; row < rows_; row += lanes_) {
      marks[row] = distances != nullptr && keeps(row) &&
                   distances[group_ * job_.rows + first_ + row].bits == farthest.bits;
    }
    if (distances != nullptr) return;
    for_each_distance(farthest.may_have_overflowed<T>(), [&](int row, DistanceKey distance) {
      if (distance.bits == farthest.bits) marks[row] = 1;
    });
  }

 private:
  REDUCE_DEVICE T at(int row, int64_t column) const {
    return values_[row * job_.values.row_stride + column * job_.values.column_stride];
  }

  // Calls `visit(row, distance)` for the lane's kept rows. Without `may_overflow`, a point whose
  // squares overflow may get the key of a NaN, which saves registers in the usual case.
  template <class Visit>
  REDUCE_DEVICE void for_each_distance(bool may_overflow, const Visit& visit) const {
    if (job_.columns != 3 || length_ == 0 || may_overflow) {
      for (int row = lane_; row < length_; row += lanes_) {
        if (keeps(row)) visit(row, distance_of(row, job_.columns));
      }
      return;
    }
    const auto means = Pack<MeanOf<T>, 3>::load(means_, 1);
#pragma unroll 1
    for (int first = lane_; first < length_; first += CenterPolicy::kRowsPerStep * lanes_) {
      Pack<T, 3> point[CenterPolicy::kRowsPerStep] = {};
      bool is_kept[CenterPolicy::kRowsPerStep];
#pragma unroll
      for (int i = 0; i < CenterPolicy::kRowsPerStep; ++i) {
        const int row = first + i * lanes_;
        if (row < length_) point[i] = Pack<T, 3>::of([&](int c) { return at(row, c); });
        is_kept[i] = keeps(row);
      }
#pragma unroll
      for (int i = 0; i < CenterPolicy::kRowsPerStep; ++i) {
        const int row = first + i * lanes_;
        const auto offset = [&](int64_t c) { return centered(point[i][c], means[c]); };
        if (is_kept[i])
          visit(row, DistanceKey::of_near_row<T>(std::integral_constant<int, 3>{}, offset));
      }
    }
  }

  static constexpr int kPerVector = 16 / sizeof(T);

  // Whether the chunk is 3-D points that lie back to back in aligned vectors, with no mask.
  REDUCE_DEVICE bool has_whole_vectors(const T* points) const {
    const auto addresses =
        reinterpret_cast<uintptr_t>(points) | reinterpret_cast<uintptr_t>(values_);
    return job_.columns == 3 && job_.values.row_stride == 3 && job_.values.column_stride == 1 &&
           !job_.mask && addresses % 16 == 0 && rows_ % kPerVector == 0;
  }

  REDUCE_DEVICE void move_vectors(T* points, RealOf<T> radius) const {
    using Values = Pack<T, kPerVector>;
    const int vectors = rows_ * 3 / kPerVector;
    const auto means = Pack<MeanOf<T>, 3>::load(means_, 1);
#pragma unroll 1
    for (int first = lane_; first < vectors; first += CenterPolicy::kVectorsPerStep * lanes_) {
      Values values[CenterPolicy::kVectorsPerStep] = {};
#pragma unroll
      for (int i = 0; i < CenterPolicy::kVectorsPerStep; ++i) {
        if (first + i * lanes_ < vectors)
          values[i] = reinterpret_cast<const Values*>(values_)[first + i * lanes_];
      }
#pragma unroll
      for (int i = 0; i < CenterPolicy::kVectorsPerStep; ++i) {
        const int element = (first + i * lanes_) * kPerVector;
        if (element >= rows_ * 3) break;
        const int column = element % 3;
        const auto rotated_means = Pack<MeanOf<T>, 3>::of([&](int k) {
          return column == 0 ? means[k] : column == 1 ? means[(k + 1) % 3] : means[(k + 2) % 3];
        });
        Values::of([&](int k) {
          return element + k < 3 * length_ ? moved(values[i][k], rotated_means[k % 3], radius)
                                           : values[i][k];
        }).store(points + element);
      }
    }
  }

  // Lanes lie along the result's elements, so that its stores coalesce.
  template <class Count>
  REDUCE_DEVICE void move(T* points, Count columns, RealOf<T> radius) const {
    using Number = decltype(+columns);
    struct Place {
      int row;
      Number column;
    };
    const int width = static_cast<int>(min<Number>(Number{columns}, lanes_ + 1));
    const Place step{lanes_ / width, lanes_ % width};
    Place next{lane_ / width, lane_ % width};
#pragma unroll 1
    for (points += lane_; next.row < rows_; points += CenterPolicy::kValuesPerStep * lanes_) {
      Place place[CenterPolicy::kValuesPerStep];
      T value[CenterPolicy::kValuesPerStep] = {};
#pragma unroll
      for (int i = 0; i < CenterPolicy::kValuesPerStep; ++i) {
        place[i] = next;
        if (next.row < rows_) value[i] = at(next.row, next.column);
        next = {next.row + step.row, next.column + step.column};
        if (next.column >= columns) next = {next.row + 1, next.column - columns};
      }
#pragma unroll
      for (int i = 0; i < CenterPolicy::kValuesPerStep; ++i) {
        if (place[i].row >= rows_) break;
        points[i * lanes_] =
            keeps(place[i].row) ? moved(value[i], means_[place[i].column], radius) : value[i];
      }
    }
  }

  REDUCE_DEVICE void move_far(T* points, DistanceKey farthest) const {
#pragma unroll 1
    for (int64_t element = lane_; element < rows_ * job_.columns; element += lanes_) {
      const auto row = static_cast<int>(element / job_.columns);
      const int64_t column = element % job_.columns;
      const T value = at(row, column);
      points[element] = keeps(row) ? moved_far(value, means_[column], farthest) : value;
    }
  }

  const Job& job_;
  const Centering& centering_;
  int64_t group_;
  int64_t first_;
  int rows_;
  int length_;
  int lane_;
  int lanes_;
  const T* values_;
  const MeanOf<T>* means_;
};

}  // namespace reduce::cuda
