// What a thread reads from a row. A reader serves one unit of a group, kSlots neighbouring sums,
// and issues all loads of a batch of rows before it uses any.
#pragma once

#include "cuda/launch.cuh"
#include "job/results.h"
#include "job/terms.h"

namespace reduce::cuda {

// Not inlined: an assertion's arguments would crowd the loops around it.
inline __device__ __noinline__ void fail_on_rows(const Job& job) {
  assert(!job.lengths && "torch_reduce: lengths must lie in 0..N");
  assert(!job.offsets && "torch_reduce: ptr must not decrease, and must lie in 0..rows");
}

inline __device__ __noinline__ void fail_on_order() {
  assert(false && "torch_reduce: order must hold row numbers of x");
}

__device__ __forceinline__ RowRange checked_rows(const Job& job, int64_t group) {
  const RowRange rows = job.rows_of(group);
  if (job.holds(rows)) return rows;
  fail_on_rows(job);
  return {0, 0};
}

__device__ __forceinline__ bool is_source_row(const Job& job, int64_t row) {
  return static_cast<uint64_t>(row) < static_cast<uint64_t>(job.source_rows);
}

// Rows first, first + step, ... that lie before `end`.
template <int kRows>
struct Batch {
  int64_t first;
  int step;
  int left;

  __device__ __forceinline__ Batch(int64_t first_row, int row_step, int64_t end)
      : first(first_row),
        step(row_step),
        left(static_cast<int>(smaller<int64_t>(end - first_row, INT32_MAX))) {}

  __device__ __forceinline__ bool has(int i) const { return i * step < left; }

  __device__ __forceinline__ unsigned present() const {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) bits |= has(i) ? 1U << i : 0U;
    return bits;
  }

  // Calls `load(i, start + row * stride)` for each row.
  template <class T, class Load>
  __device__ __forceinline__ void visit(const T* start, int64_t stride, const Load& load) const {
    const T* pointer = start + first * stride;
    const int64_t jump = step * stride;
#pragma unroll
    for (int i = 0; i < kRows; ++i, pointer += jump) {
      if (has(i)) load(i, pointer);
    }
  }

  // The same through job.order, if there is one.
  template <class T, class Load>
  __device__ __forceinline__ void gather(const Job& job, const T* start, const Load& load) const {
    if (!job.order) return visit(start, job.values.row_stride, load);
    int64_t row[kRows];
    fetch(job.order, row);
    bool valid = true;
#pragma unroll
    for (int i = 0; i < kRows; ++i) valid &= !has(i) || is_source_row(job, row[i]);
    if (!valid) return fail_on_order();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (has(i)) load(i, start + row[i] * job.values.row_stride);
    }
  }

  // Entries of rows that are not present are -1.
  __device__ __forceinline__ void fetch(IndexArray list, int64_t (&entry)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) entry[i] = -1;
    const auto load = [&](int i, const auto* pointer) { entry[i] = *pointer; };
    if (list.is_int64) return visit(static_cast<const int64_t*>(list.data), 1, load);
    visit(static_cast<const int32_t*>(list.data), 1, load);
  }

  // Bit i is set if row i is present and the mask keeps it.
  __device__ __forceinline__ unsigned unmasked(const Job& job, int64_t group) const {
    if (!job.mask) return present();
    uint8_t keep[kRows] = {};
    visit(static_cast<const uint8_t*>(job.mask.data) + job.mask.start_of(group),
          job.mask.row_stride, [&](int i, const uint8_t* pointer) { keep[i] = *pointer; });
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) bits |= keep[i] != 0 ? 1U << i : 0U;
    return bits;
  }

  // Bit i is set if row i holds a value that is not finite and the job skips such rows.
  template <class T>
  __device__ __forceinline__ unsigned skipped(const Job& job, const T* first_column) const {
    unsigned bits = 0;
    if (!job.skip_nonfinite) return bits;
#pragma unroll 1
    for (int64_t column = 0; column < job.columns; ++column) {
      T value[kRows] = {};
      visit(first_column + column * job.column_stride, job.values.row_stride,
            [&](int i, const T* pointer) { value[i] = *pointer; });
#pragma unroll
      for (int i = 0; i < kRows; ++i) bits |= is_finite(widen(value[i])) ? 0U : 1U << i;
    }
    return bits;
  }
};

// A batch's terms. Those of rows that are not kept are zero.
template <class Term, int kRows, int kSlots>
struct Tile {
  Term term[kRows][kSlots];
  unsigned kept_rows;

  __device__ __forceinline__ bool keeps(int row, int /*slot*/) const {
    return (kept_rows >> row & 1) != 0;
  }

  __device__ __forceinline__ void clear_dropped() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (Term& value : term[i]) value = keeps(i, 0) ? value : Term{0};
    }
  }
};

template <class T, int kCount>
struct alignas(smaller<size_t>(sizeof(T) * kCount, 16)) Vector {
  T element[kCount];
};

// Whether every row starts on a whole Vector of four.
inline bool has_aligned_quads(const Job& job) {
  const size_t alignment = smaller(4 * size_of(job.values.kind), 16);
  return job.column_stride == 1 && job.values.group_offsets == nullptr &&
         (job.columns | job.values.row_stride | job.values.group_stride) % 4 == 0 &&
         reinterpret_cast<uintptr_t>(job.values.data) % alignment == 0;
}

// A reader's place in the job.
struct Unit {
  int64_t group;
  int64_t number;
  bool aligned_quads;
};

template <class T>
__device__ __forceinline__ const T* values_of(const Job& job, int64_t group) {
  return static_cast<const T*>(job.values.data) + job.values.start_of(group);
}

template <class T, int kColumns>
struct ValueReader {
  using Element = T;
  using Term = Widened<T>;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kColumns == 1 ? 8 : sizeof(T) == 8 ? 2 : 4;
  using Terms = Tile<Term, kRows, kSlots>;

  static __device__ __forceinline__ Terms read(const Job& job, Unit unit, Batch<kRows> batch) {
    const T* group_start = values_of<T>(job, unit.group);
    const T* start = group_start + unit.number * kSlots * job.column_stride;
    const auto width = static_cast<int>(smaller<int64_t>(job.columns - unit.number * kSlots, 4));
    Vector<T, kSlots> raw[kRows] = {};
    if (kSlots == 1 || unit.aligned_quads) {
      batch.gather(job, start, [&](int i, const T* row) {
        raw[i] = *reinterpret_cast<const Vector<T, kSlots>*>(row);
      });
    } else {
      batch.gather(job, start, [&](int i, const T* row) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          if (slot < width) raw[i].element[slot] = row[slot * job.column_stride];
        }
      });
    }
    Terms tile;
    tile.kept_rows = batch.unmasked(job, unit.group);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) tile.term[i][slot] = widen(raw[i].element[slot]);
    }
    if (!job.drops_rows()) return tile;
    if (job.columns > kSlots) {
      tile.kept_rows &= ~batch.skipped(job, group_start);
    } else if (job.skip_nonfinite) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        bool finite = true;
#pragma unroll
        for (const Term value : tile.term[i]) finite &= is_finite(value);
        if (!finite) tile.kept_rows &= ~(1U << i);
      }
    }
    tile.clear_dropped();
    return tile;
  }
};

template <class T>
struct ProductReader {
  using Element = double;
  using Term = double;
  static constexpr int kSlots = 1;
  static constexpr int kRows = 8;
  using Terms = Tile<Term, kRows, kSlots>;

  static __device__ __forceinline__ Terms read(const Job& job, Unit unit, Batch<kRows> batch) {
    const ColumnPair pair = column_pair(unit.number);
    const T* start = values_of<T>(job, unit.group);
    const int64_t apart = (pair.second - pair.first) * job.column_stride;
    T first[kRows] = {};
    T second[kRows] = {};
    batch.visit(start + pair.first * job.column_stride, job.values.row_stride,
                [&](int i, const T* value) {
                  first[i] = value[0];
                  second[i] = value[apart];
                });
    const double* centre = job.centre + unit.group * job.columns;
    Terms tile;
    tile.kept_rows = batch.unmasked(job, unit.group) & ~batch.skipped(job, start);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      tile.term[i][0] = centred_product(widen(first[i]), centre[pair.first], widen(second[i]),
                                        centre[pair.second]);
    }
    tile.clear_dropped();
    return tile;
  }
};

// Any integer type, as float64 or, for integer results, as the uint64 that the operation takes.
template <class Result>
struct IntegerReader {
  using Element = Result;
  using Term = Result;
  static constexpr int kSlots = 1;
  static constexpr int kRows = 8;
  using Terms = Tile<Term, kRows, kSlots>;

  static __device__ __forceinline__ Terms read(const Job& job, Unit unit, Batch<kRows> batch) {
    const Kind kind = job.values.kind;
    uint64_t raw[kRows] = {};
    const auto load = [&](auto zero) {
      const auto* start = values_of<decltype(zero)>(job, unit.group);
      batch.gather(job, start + unit.number * job.column_stride,
                   [&](int i, const auto* value) { raw[i] = *value; });
    };
    if (size_of(kind) == 8) load(uint64_t{});
    if (size_of(kind) == 4) load(uint32_t{});
    if (size_of(kind) == 2) load(uint16_t{});
    if (size_of(kind) == 1) load(uint8_t{});
    const bool is_signed = kind == Kind::kInt8 || kind == Kind::kInt16 || kind == Kind::kInt32;
    const int unused_bits = is_signed ? 64 - 8 * size_of(kind) : 0;
    Terms tile;
    tile.kept_rows = batch.unmasked(job, unit.group);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t value = static_cast<int64_t>(raw[i] << unused_bits) >> unused_bits;
      if constexpr (std::is_same_v<Term, double>) {
        tile.term[i][0] = integer_to_double(value, kind);
      } else {
        tile.term[i][0] =
            job.operation == Operation::kExtremes ? key_of_integer(value, kind) : value;
      }
    }
    tile.clear_dropped();
    return tile;
  }
};

// Slot 0 is weight * value and slot 1 the weight, for any reader of single values.
template <class Values>
struct WeightedReader {
  using Element = double;
  using Term = double;
  static constexpr int kSlots = 2;
  static constexpr int kRows = Values::kRows;
  using Terms = Tile<Term, kRows, kSlots>;

  template <class W>
  static __device__ __forceinline__ void read_weights(const Job& job, Unit unit, Batch<kRows> batch,
                                                      Terms& tile) {
    if (job.weights.kind != kKindOf<W>) return;
    W raw[kRows] = {};
    batch.visit(static_cast<const W*>(job.weights.data) + job.weights.start_of(unit.group),
                job.weights.row_stride, [&](int i, const W* weight) { raw[i] = *weight; });
#pragma unroll
    for (int i = 0; i < kRows; ++i) tile.term[i][1] = widen(raw[i]);
  }

  static __device__ __forceinline__ Terms read(const Job& job, Unit unit, Batch<kRows> batch) {
    const auto values = Values::read(job, unit, batch);
    Terms tile{};
    read_weights<float>(job, unit, batch, tile);
    read_weights<double>(job, unit, batch, tile);
    read_weights<Float16>(job, unit, batch, tile);
    read_weights<BFloat16>(job, unit, batch, tile);
    tile.kept_rows = values.kept_rows;
#pragma unroll
    for (int i = 0; i < kRows; ++i) tile.term[i][0] = tile.term[i][1] * values.term[i][0];
    tile.clear_dropped();
    return tile;
  }
};

// The ways to combine terms, by name. Each kernel family has its own accumulator for each.
enum class Combine : uint8_t { kExactSum, kExtremes, kIntegerSum };

template <Combine kHow>
using CombineTag = std::integral_constant<Combine, kHow>;

// Calls `function(reader, way to combine)` with empty objects of the types that the job needs.
template <int kValueColumns, class Function>
void with_reader(const Job& job, const Function& function) {
  constexpr CombineTag<Combine::kExactSum> kExactSum;
  constexpr CombineTag<Combine::kExtremes> kExtremes;
  const bool wants_extremes = job.operation == Operation::kExtremes;
  if (is_float(job.values.kind)) {
    with_float_type(job.values.kind, [&](auto zero) {
      using T = decltype(zero);
      if (job.centre != nullptr) return function(ProductReader<T>{}, kExactSum);
      if (job.weights) return function(WeightedReader<ValueReader<T, 1>>{}, kExactSum);
      if (wants_extremes) return function(ValueReader<T, kValueColumns>{}, kExtremes);
      function(ValueReader<T, kValueColumns>{}, kExactSum);
    });
  } else if (job.operation == Operation::kIntegerSum) {
    function(IntegerReader<uint64_t>{}, CombineTag<Combine::kIntegerSum>{});
  } else if (wants_extremes) {
    function(IntegerReader<uint64_t>{}, kExtremes);
  } else if (job.weights) {
    function(WeightedReader<IntegerReader<double>>{}, kExactSum);
  } else {
    function(IntegerReader<double>{}, kExactSum);
  }
}

}  // namespace reduce::cuda
