// The loaders of float values. A loader gives a thread the terms of one tile, which is kSums
// adjacent sums of a group. It issues all the loads of a step, kRows rows, before it uses any.
#pragma once

#include "cuda/load/row_step.cuh"
#include "job/results.h"

namespace reduce::cuda {

// The terms of one step. Bit i of `kept_rows` is set if row i is kept, and other rows have zeros.
template <class Term, int kRows, int kSums>
struct Loaded {
  Term term[kRows][kSums];
  unsigned kept_rows;

  REDUCE_DEVICE bool keeps(int row) const { return (kept_rows >> row & 1) != 0; }

  REDUCE_DEVICE void clear_dropped() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (Term& value : term[i]) value = keeps(i) ? value : Term{0};
    }
  }
};

template <int kRows, class T, int kSums>
REDUCE_DEVICE auto as_loaded(const Pack<T, kSums>* raw, unsigned kept_rows) {
  Loaded<RealOf<T>, kRows, kSums> loaded;
  loaded.kept_rows = kept_rows;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) loaded.term[i][sum] = as_real(raw[i].element[sum]);
  }
  return loaded;
}

// The tile that a thread loads.
struct ThreadTile {
  int64_t group;
  int64_t number;  // among the tiles of the group
  bool is_vec4_aligned = false;
};

template <class T>
REDUCE_DEVICE const T* start_in(const RowArray& array, int64_t group) {
  return static_cast<const T*>(array.data) + array.start_of(group);
}

// Float values with any strides, through any gather, mask or test for finite rows.
template <class T, int kColumns,
          int kRowsPerStep = kColumns == 1 ? 8 : (kColumns == 3 ? 24 : 16) / sizeof(RealOf<T>)>
class ValueLoader {
 public:
  using Element = T;
  using Term = RealOf<T>;
  static constexpr int kSums = kColumns;
  static constexpr int kRows = kRowsPerStep;
  using View = Job;
  using Scalar = ValueLoader<T, 1>;
  using Step = RowStep<kRows>;

  REDUCE_DEVICE ValueLoader(const Job& job, ThreadTile tile)
      : job_(job),
        tile_(tile),
        start_(start_in<T>(job.values, tile.group) +
               tile.number * kSums * job.values.column_stride),
        mask_(start_in<Bool>(job.mask, tile.group)) {}

  // `left_out` is as in RowStep::gather().
  REDUCE_DEVICE auto load(const RowStep<kRows>& step, unsigned left_out = 0) const {
    Pack<T, kSums> raw[kRows] = {};
    // The mask is prefetched, so that its latency overlaps that of the values.
    if (kSums > 1 && job_.mask)
      step.visit(mask_, job_.mask.row_stride, [](int, const Bool* keep) { prefetch(keep); });
    const bool is_triple = kSums == 3 && job_.columns == 3 && job_.values.column_stride == 1;
    if (kSums == 1 || is_triple || (kSums == 4 && tile_.is_vec4_aligned)) {
      const auto load = [&](int i, const T* row) {
        raw[i] = *reinterpret_cast<const Pack<T, kSums>*>(row);
      };
      step.gather(job_.values, start_, load, left_out);
    } else {
      const int64_t width = job_.columns - tile_.number * kSums;
      const auto load = [&](int i, const T* row) {
#pragma unroll
        for (int sum = 0; sum < kSums; ++sum) {
          if (sum < width) raw[i].element[sum] = row[sum * job_.values.column_stride];
        }
      };
      step.gather(job_.values, start_, load, left_out);
    }
    auto loaded = as_loaded<kRows>(raw, 0);
    loaded.kept_rows = step.kept(job_, mask_, [&] { return finite_rows(step, loaded); });
    if (job_.drops_rows()) loaded.clear_dropped();
    return loaded;
  }

 private:
  // Bit i is set if all columns of row i are finite. This can ignore the gather, because the plan
  // turns skip_nonfinite into a mask for a job that has one.
  REDUCE_DEVICE unsigned finite_rows(const RowStep<kRows>& step,
                                     const Loaded<Term, kRows, kSums>& loaded) const {
    if (job_.columns <= kSums) {
      return step.where([&](int i) {
        bool finite = true;
#pragma unroll
        for (const Term value : loaded.term[i]) finite &= is_finite(value);
        return finite;
      });
    }
    unsigned bits = ~0U;
#pragma unroll 1
    for (int64_t column = 0; column < job_.columns; ++column) {
      T value[kRows] = {};
      step.visit(start_in<T>(job_.values, tile_.group) + column * job_.values.column_stride,
                 job_.values.row_stride, [&](int i, const T* pointer) { value[i] = *pointer; });
      bits &= step.where([&](int i) { return is_finite(as_real(value[i])); });
    }
    return bits;
  }

  const Job& job_;
  ThreadTile tile_;
  const T* start_;
  const Bool* mask_;
};

// The values of a strided view.
template <class T, LoaderKind kKind>
struct StridedLoader {
  static constexpr LoaderShape kShape = shape_of(kKind, sizeof(T));
  static constexpr int kSums = kShape.columns;
  static constexpr int kRows = kShape.loads;
  using View = StridedView;
  using Scalar = StridedLoader<T, LoaderKind::kStrided>;
  using Element = T;
  using Term = RealOf<T>;
  using Step = RowStep<kRows, int>;

  const T* start;
  int row_stride;

  REDUCE_DEVICE StridedLoader(const StridedView& view, ThreadTile tile)
      : start(static_cast<const T*>(view.values) +
              (static_cast<int>(tile.group) * view.group_stride +
               static_cast<int>(tile.number) * kSums * view.column_stride)),
        row_stride(view.row_stride) {}

  REDUCE_DEVICE auto load(const Step& step) const {
    Pack<T, kSums> raw[kRows] = {};
    step.visit(start, row_stride, [&](int i, const T* row) {
      raw[i] = *reinterpret_cast<const Pack<T, kSums>*>(row);
    });
    return as_loaded<kRows>(raw, step.present());
  }
};

}  // namespace reduce::cuda
