// Loaders of whole groups whose outputs and rows each lie along any axes.
#pragma once

#include "cuda/load/values.cuh"

namespace reduce::cuda {

// Axes::offset_of() with no remainders. Each axis after the first has a gap: its stride, less the
// distance that the axis before it covers. The offset of element n is n times the first stride,
// plus each gap times the moves along its axis up to element n. That sum may wrap on the way.
class Offsets {
 public:
  explicit Offsets(const Axes& axes) : count_(axes.count - 1), stride_(axes.axis[0].stride) {
    int64_t inner = 1;
    for (int k = 0; k < count_; ++k) {
      const Axis& axis = axes.axis[k];
      inner *= axis.size;
      outer_[k] = {FastDivisor<int64_t>(inner), axes.axis[k + 1].stride - axis.size * axis.stride};
    }
  }

  // Finds the offsets of the numbers first, first + spacing, ... `Index` is unsigned.
  template <class Index, int kCount>
  REDUCE_DEVICE void find(Index first, Index spacing, Index (&offset)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      offset[i] = (first + i * spacing) * static_cast<Index>(stride_);
#pragma unroll 1
    for (int k = 0; k < count_; ++k) {
      const Outer outer = outer_[k];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        offset[i] += outer.moves(first + i * spacing) * static_cast<Index>(outer.gap);
    }
  }

  template <class Index>
  REDUCE_DEVICE Index of(Index number) const {
    Index offset[1];
    find(number, Index{0}, offset);
    return offset[0];
  }

  // The stride if there is one axis, and else -1.
  REDUCE_DEVICE int64_t only_stride() const { return count_ == 0 ? stride_ : -1; }

 private:
  struct Outer {
    FastDivisor<int64_t> inner{1};  // the elements in all faster axes
    int64_t gap = 0;

    template <class Index>
    REDUCE_DEVICE Index moves(Index number) const {
      const auto divisor = static_cast<Index>(inner.value);
      if (sizeof(Index) == 8 && (number | divisor) >> 31 != 0) return number / divisor;
      return static_cast<Index>(inner.quotient(static_cast<unsigned>(number)));
    }
  };

  int count_;
  int64_t stride_;
  Outer outer_[Axes::kMost - 1];
};

// An N-d job as its loaders take it. All its outputs count as those of one group.
struct NdView {
  const void* values;
  DType dtype;
  int64_t rows;
  Outputs outputs;
  Offsets output_offsets;
  Offsets row_offsets;

  static NdView of(const Job& job, const NdLayout& layout) {
    return {job.values.data,         job.values.dtype,    job.rows, job,
            Offsets(layout.outputs), Offsets(layout.rows)};
  }
};

// Float values whose offsets fit 32 bits. One load has adjacent rows or adjacent outputs, as
// shape_of() says. Every vector is aligned. Only rows along a single axis may start or end off that
// alignment, and the few rows at either end that fill no vector are then loaded one by one.
template <class T, LoaderKind kKind>
class NdLoader {
 public:
  static constexpr LoaderShape kShape = shape_of(kKind, sizeof(T));
  using View = NdView;
  using Scalar = NdLoader<T, LoaderKind::kNdScalar>;
  using Element = T;
  using Term = RealOf<T>;
  static constexpr int kSums = kShape.columns;

  REDUCE_DEVICE NdLoader(const NdView& view, ThreadTile tile)
      : view_(view),
        start_(static_cast<const T*>(view.values) +
               view.output_offsets.of(static_cast<unsigned>(tile.number) * kSums)) {}

  // Calls `take(k, term)` for each of the lane's values, where k is the value's output in the tile.
  // Absent rows may give zeros too. The lane takes the loads `lane`, `lane + lanes`, ...
  template <class Take>
  REDUCE_DEVICE void for_each(unsigned lane, unsigned lanes, const Take& take) const {
    constexpr unsigned kRows = kShape.rows_per_load;
    using Vector = Pack<T, kRows * kSums>;
    const auto rows = static_cast<unsigned>(view_.rows);
    const auto address = static_cast<unsigned>(reinterpret_cast<uintptr_t>(start_));
    const unsigned unaligned = min<unsigned>((0 - address) / sizeof(T) % kRows, rows);
    const unsigned loads = (rows - unaligned) / kRows;
    const auto edge = [&](unsigned number) {
      const unsigned row = number < unaligned ? number : number + loads * kRows;
      return row < rows ? start_[row] : T{};
    };
    // This load is issued first, so that its latency overlaps that of the vectors.
    const T first_edge = kRows > 1 && lane < 2 * kRows ? edge(lane) : T{};
    const T* vectors = start_ + unaligned;
    pin(vectors);
#pragma unroll 1
    for (unsigned first = lane; first < loads; first += kShape.loads * lanes) {
      unsigned offset[kShape.loads];
      view_.row_offsets.find(first * kRows, lanes * kRows, offset);
      Vector raw[kShape.loads] = {};
#pragma unroll
      for (int i = 0; i < kShape.loads; ++i) {
        if (first + i * lanes < loads)
          raw[i] = *reinterpret_cast<const Vector*>(vectors + offset[i]);
      }
#pragma unroll
      for (int i = 0; i < kShape.loads; ++i) {
        if (is_worth_skipping(i) && first + i * lanes >= loads) break;
#pragma unroll
        for (int k = 0; k < kRows * kSums; ++k) take(k % kSums, as_real(raw[i].element[k]));
      }
    }
    if (kRows == 1) return;
    take(0, as_real(first_edge));
#pragma unroll 1
    for (unsigned number = lane + lanes; number < rows - loads * kRows; number += lanes)
      take(0, as_real(edge(number)));
  }

 private:
  const NdView& view_;
  const T* start_;
};

// Values of any type, at any offsets. Terms are float64, or uint64 for an integer sum, or float32
// if the values are known to be narrow.
template <class TermType>
class GeneralNdLoader {
 public:
  using View = NdView;
  using Scalar = GeneralNdLoader;
  using Term = TermType;
  static constexpr int kSums = 1;
  static constexpr int kRows = shape_of(LoaderKind::kNdGeneral, 8).loads;
  using Step = RowStep<kRows, int64_t, int64_t>;

  REDUCE_DEVICE GeneralNdLoader(const NdView& view, ThreadTile tile)
      : view_(view), start_(view.output_offsets.of<uint64_t>(tile.number)) {}

  REDUCE_DEVICE auto load(const Step& step) const {
    uint64_t offset[kRows];
    view_.row_offsets.find<uint64_t>(step.first(), step.spacing(), offset);
    Loaded<Term, kRows, 1> loaded;
    loaded.kept_rows = step.present();
    const auto load_as = [&]<class T>(T /*zero*/) {
      T raw[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (step.has(i)) raw[i] = static_cast<const T*>(view_.values)[start_ + offset[i]];
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if constexpr (std::is_integral_v<Term>) {
          loaded.term[i][0] = static_cast<int64_t>(raw[i]);
        } else if constexpr (kIsInteger<T>) {
          loaded.term[i][0] = as_double(raw[i]);
        } else {
          loaded.term[i][0] = as_real(raw[i]);
        }
      }
    };
    if constexpr (std::is_integral_v<Term>) {
      with_integer_type(view_.dtype, load_as);
    } else if constexpr (sizeof(Term) == 4) {
      with_narrow_type(view_.dtype, load_as);
    } else {
      is_float(view_.dtype) ? with_float_type(view_.dtype, load_as)
                            : with_integer_type(view_.dtype, load_as);
    }
    return loaded;
  }

 private:
  const NdView& view_;
  uint64_t start_;
};

}  // namespace reduce::cuda
