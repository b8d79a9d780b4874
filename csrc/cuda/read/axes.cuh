// Readers of whole groups that lie along any axes. Each serves one unit, and is read by lanes that
// take steps of kLoads loads each in turn.
#pragma once

#include "cuda/accumulate/interval.cuh"
#include "cuda/launch.cuh"

namespace reduce::cuda {

// Axes::offset_of() with no remainders. Each axis adds the gap by which its stride exceeds the
// reach of the one before, times the number of steps made along it. The sum may wrap on the way.
template <class Index>
class Offsets {
 public:
  // Numbers count packs of this many along the first axis.
  Offsets(const Axes& axes, int pack)
      : count_(axes.count - 1), stride_(static_cast<Index>(axes.axis[0].stride * pack)) {
    int64_t inner = 1;
    for (int k = 0; k < count_; ++k) {
      const Axis& own = axes.axis[k];
      inner *= own.size;
      outer_[k] = {FastDivisor<int64_t>(inner / pack),
                   static_cast<Index>(axes.axis[k + 1].stride - own.size * own.stride)};
    }
  }

  // Of numbers first, first + step, ...
  template <int kCount>
  __device__ __forceinline__ void find(Index first, Index step, Index (&offset)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) offset[i] = (first + i * step) * stride_;
#pragma unroll 1
    for (int k = 0; k < count_; ++k) {
      const Outer outer = outer_[k];
#pragma unroll
      for (int i = 0; i < kCount; ++i) offset[i] += outer.steps(first + i * step) * outer.gap;
    }
  }

  __device__ __forceinline__ Index of(Index number) const {
    Index offset[1];
    find(number, 0, offset);
    return offset[0];
  }

 private:
  struct Outer {
    FastDivisor<int64_t> inner{1};
    Index gap = 0;

    __device__ __forceinline__ Index steps(Index number) const {
      const auto divisor = static_cast<Index>(inner.value);
      if (sizeof(Index) == 8 && (number | divisor) >> 31 != 0) return number / divisor;
      return static_cast<Index>(inner.quotient(static_cast<unsigned>(number)));
    }
  };

  int count_;
  Index stride_;
  Outer outer_[Axes::kMost - 1];
};

// An N-d job as its reader takes it.
template <class Index>
struct AxesView {
  const void* values;
  DType dtype;
  Index row_count;
  Offsets<Index> units;
  Offsets<Index> rows;
};

// A lane's share of the loads of a unit: kLoads of them `step` apart from `first`, and the same
// every `round` further on.
template <class Index>
struct Turns {
  Index first;
  Index step;
  Index round;
};

// Float values whose offsets fit 32 bits. A load has kRows adjacent rows, or kColumns adjacent
// outputs. Packs of outputs are aligned. So are those of rows, unless they have one axis: then the
// few at either end that fill no aligned pack are read one by one.
template <class T, int kRows, int kColumns>
struct PackReader {
  using Element = T;
  using Index = unsigned;
  using Term = RealOf<T>;
  using Total = Float64Sum<Term>;
  static constexpr int kSlots = kColumns;
  static constexpr int kLoadRows = kRows;
  static constexpr int kLoads = kRows * kColumns * sizeof(T) == 16 ? 4 : 8;
  static constexpr int kRegisters = kColumns * sizeof(Term) >= 16 || sizeof(T) == 8 ? kTeamRegisters
                                    : kRows > 1                                     ? kLeanRegisters
                                                : kQuadRegisters;

  // Calls `take(slot, term)` for each value of the lane's share, and for some zeros.
  template <class Take>
  static __device__ __forceinline__ void read(const AxesView<Index>& view, Index unit,
                                              Turns<Index> turns, const Take& take) {
    using Load = Pack<T, kRows * kColumns>;
    const T* start = static_cast<const T*>(view.values) + view.units.of(unit);
    const auto address = static_cast<Index>(reinterpret_cast<uintptr_t>(start));
    const Index unaligned = min<Index>((0 - address) / sizeof(T) % kRows, view.row_count);
    const Index loads = (view.row_count - unaligned) / kRows;
    const auto edge = [&](Index number) {
      const Index row = number < unaligned ? number : number + loads * kRows;
      return row < view.row_count ? start[row] : T{};
    };
    // Asked for first, so that it travels beside the packs.
    const T first_edge = kRows > 1 && turns.first < 2 * kRows ? edge(turns.first) : T{};
    const T* packs = start + unaligned;
    pin(packs);
#pragma unroll 1
    for (Index first = turns.first; first < loads; first += turns.round) {
      Index offset[kLoads];
      view.rows.find(first, turns.step, offset);
      Load raw[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * turns.step < loads)
          raw[i] = *reinterpret_cast<const Load*>(packs + offset[i]);
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (is_worth_skipping(i) && first + i * turns.step >= loads) break;
#pragma unroll
        for (int k = 0; k < kRows * kColumns; ++k) take(k % kColumns, as_real(raw[i].element[k]));
      }
    }
    // The edges fall to the lanes whose turn is the first.
    if (kRows == 1 || turns.first >= turns.step) return;
    take(0, as_real(first_edge));
#pragma unroll 1
    for (Index number = turns.first + turns.step; number < view.row_count - loads * kRows;
         number += turns.step)
      take(0, as_real(edge(number)));
  }
};

// Values of any type, at any offsets. Terms are float64, or uint64 for an integer sum.
template <class TermType>
struct AnyReader {
  using Index = uint64_t;
  using Term = TermType;
  using Total =
      std::conditional_t<std::is_integral_v<Term>, IntegerSum<Term>, CompensatedSum<Term>>;
  static constexpr int kSlots = 1;
  static constexpr int kLoadRows = 1;
  static constexpr int kLoads = 4;
  static constexpr int kRegisters = std::is_integral_v<Term> ? kQuadRegisters : kTeamRegisters;

  template <class Take>
  static __device__ __forceinline__ void read(const AxesView<Index>& view, Index unit,
                                              Turns<Index> turns, const Take& take) {
    const Index start = view.units.of(unit);
#pragma unroll 1
    for (Index first = turns.first; first < view.row_count; first += turns.round) {
      Index offset[kLoads];
      view.rows.find(first, turns.step, offset);
      Term term[kLoads];
      const auto load = [&]<class T>(T /*zero*/) {
        T raw[kLoads] = {};
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if (first + i * turns.step < view.row_count)
            raw[i] = static_cast<const T*>(view.values)[start + offset[i]];
        }
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          if constexpr (std::is_integral_v<Term>)
            term[i] = static_cast<int64_t>(raw[i]);
          else
            term[i] = as_double(raw[i]);
        }
      };
      if constexpr (std::is_integral_v<Term>)
        with_integer_type(view.dtype, load);
      else
        is_float(view.dtype) ? with_float_type(view.dtype, load)
                             : with_integer_type(view.dtype, load);
#pragma unroll
      for (const Term own : term) take(0, own);
    }
  }
};

}  // namespace reduce::cuda
