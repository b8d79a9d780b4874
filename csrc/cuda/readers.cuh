// What a thread reads from a row. A reader serves one unit of a group, kSlots neighbouring sums,
// and issues all loads of a batch of rows before it uses any.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/plans.h"
#include "job/terms.h"

namespace reduce::cuda {

// A batch's terms. Those of rows that are not kept are zero.
template <class Term, int kRows, int kSlots>
struct Tile {
  Term term[kRows][kSlots];
  unsigned kept_rows;

  __device__ __forceinline__ bool keeps(int row) const { return (kept_rows >> row & 1) != 0; }

  __device__ __forceinline__ void clear_dropped() {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (Term& value : term[i]) value = keeps(i) ? value : Term{0};
    }
  }
};

template <int kRows, class T, int kSlots>
__device__ __forceinline__ auto widened(const Vector<T, kSlots>* raw, unsigned kept_rows) {
  Tile<Widened<T>, kRows, kSlots> tile;
  tile.kept_rows = kept_rows;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) tile.term[i][slot] = widen(raw[i].element[slot]);
  }
  return tile;
}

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
__device__ __forceinline__ const T* start_in(const RowArray& array, int64_t group) {
  return static_cast<const T*>(array.data) + array.start_of(group);
}

template <class T>
__device__ __forceinline__ const T* values_of(const Job& job, int64_t group) {
  return start_in<T>(job.values, group);
}

template <class T, int kColumns>
class ValueReader {
 public:
  using Element = T;
  using Term = Widened<T>;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kColumns == 1 ? 8 : (kColumns == 3 ? 24 : 16) / sizeof(Term);
  static constexpr bool kKeepsAll = false;
  using Row = int64_t;

  __device__ __forceinline__ ValueReader(const Job& job, Unit unit)
      : job_(job),
        unit_(unit),
        start_(values_of<T>(job, unit.group) + unit.number * kSlots * job.column_stride),
        mask_(start_in<uint8_t>(job.mask, unit.group)) {}

  __device__ __forceinline__ auto read(const Batch<kRows>& batch) const {
    Vector<T, kSlots> raw[kRows] = {};
    // Asked for first, so that it travels beside the values and not after them.
    if (kSlots > 1 && job_.mask)
      batch.visit(mask_, job_.mask.row_stride, [](int, const uint8_t* keep) { prefetch(keep); });
    const bool is_triple = kSlots == 3 && job_.columns == 3 && job_.column_stride == 1;
    if (kSlots == 1 || is_triple || unit_.aligned_quads) {
      batch.gather(job_, start_, [&](int i, const T* row) {
        raw[i] = *reinterpret_cast<const Vector<T, kSlots>*>(row);
      });
    } else {
      const int64_t width = job_.columns - unit_.number * kSlots;
      batch.gather(job_, start_, [&](int i, const T* row) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          if (slot < width) raw[i].element[slot] = row[slot * job_.column_stride];
        }
      });
    }
    auto tile = widened<kRows>(raw, batch.unmasked(job_, mask_));
    if (job_.drops_rows()) drop_rows(batch, tile);
    return tile;
  }

 private:
  __device__ __forceinline__ void drop_rows(const Batch<kRows>& batch,
                                            Tile<Term, kRows, kSlots>& tile) const {
    if (job_.skip_nonfinite && job_.columns > kSlots) {
      tile.kept_rows &= ~batch.skipped(job_, values_of<T>(job_, unit_.group));
    } else if (job_.skip_nonfinite) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        bool finite = true;
#pragma unroll
        for (const Term value : tile.term[i]) finite &= is_finite(value);
        if (!finite) tile.kept_rows &= ~(1U << i);
      }
    }
    tile.clear_dropped();
  }

  const Job& job_;
  Unit unit_;
  const T* start_;
  const uint8_t* mask_;
};

// The values of every row, at offsets that fit 32 bits.
template <class T, int kColumns>
struct PlainReader {
  using Term = Widened<T>;
  using Row = int;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kColumns == 1 ? 8 : 4;
  static constexpr bool kKeepsAll = true;

  const T* start;
  int row_stride;

  __device__ __forceinline__ auto read(const Batch<kRows, Row>& batch) const {
    Vector<T, kSlots> raw[kRows] = {};
    batch.visit(start, row_stride, [&](int i, const T* row) {
      raw[i] = *reinterpret_cast<const Vector<T, kSlots>*>(row);
    });
    return widened<kRows>(raw, batch.present());
  }
};

// What the readers of one derived term for each row share.
template <class TermType>
struct SingleTermReader {
  using Element = TermType;
  using Term = TermType;
  using Row = int64_t;
  static constexpr int kSlots = 1;
  static constexpr int kRows = 8;
  static constexpr bool kKeepsAll = false;
  using Terms = Tile<Term, kRows, kSlots>;
};

template <class T>
class ProductReader : public SingleTermReader<double> {
 public:
  __device__ __forceinline__ ProductReader(const Job& job, Unit unit)
      : job_(job), group_(unit.group), mask_(start_in<uint8_t>(job.mask, unit.group)) {
    const ColumnPair pair = column_pair(unit.number);
    start_ = values_of<T>(job, group_) + pair.first * job.column_stride;
    apart_ = (pair.second - pair.first) * job.column_stride;
    first_centre_ = job.centre[group_ * job.columns + pair.first];
    second_centre_ = job.centre[group_ * job.columns + pair.second];
  }

  __device__ __forceinline__ Terms read(const Batch<kRows>& batch) const {
    T first[kRows] = {};
    T second[kRows] = {};
    batch.visit(start_, job_.values.row_stride, [&](int i, const T* value) {
      first[i] = value[0];
      second[i] = value[apart_];
    });
    Terms tile;
    tile.kept_rows = batch.unmasked(job_, mask_);
    if (job_.skip_nonfinite) tile.kept_rows &= ~batch.skipped(job_, values_of<T>(job_, group_));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      tile.term[i][0] =
          centred_product(widen(first[i]), first_centre_, widen(second[i]), second_centre_);
    }
    if (__popc(tile.kept_rows) < kRows) tile.clear_dropped();
    return tile;
  }

 private:
  const Job& job_;
  int64_t group_;
  const uint8_t* mask_;
  const T* start_;
  int64_t apart_;
  double first_centre_;
  double second_centre_;
};

// Any integer type, as float64 or, for integer results, as the uint64 that the operation takes.
template <class Result>
class IntegerReader : public SingleTermReader<Result> {
 public:
  using SingleTermReader<Result>::kRows;

  __device__ __forceinline__ IntegerReader(const Job& job, Unit unit) : job_(job), unit_(unit) {}

  __device__ __forceinline__ auto read(const Batch<kRows>& batch) const {
    const Kind kind = job_.values.kind;
    uint64_t raw[kRows] = {};
    const auto load = [&](auto zero) {
      const auto* start = values_of<decltype(zero)>(job_, unit_.group);
      batch.gather(job_, start + unit_.number * job_.column_stride,
                   [&](int i, const auto* value) { raw[i] = *value; });
    };
    if (size_of(kind) == 8) load(uint64_t{});
    if (size_of(kind) == 4) load(uint32_t{});
    if (size_of(kind) == 2) load(uint16_t{});
    if (size_of(kind) == 1) load(uint8_t{});
    if (kind == Kind::kBool) {
#pragma unroll
      for (uint64_t& byte : raw) byte = Bool{static_cast<uint8_t>(byte)};
    }
    const bool is_signed = kind == Kind::kInt8 || kind == Kind::kInt16 || kind == Kind::kInt32;
    const int unused_bits = is_signed ? 64 - 8 * size_of(kind) : 0;
    Tile<Result, kRows, 1> tile;
    tile.kept_rows = batch.unmasked(job_, start_in<uint8_t>(job_.mask, unit_.group));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t value = static_cast<int64_t>(raw[i] << unused_bits) >> unused_bits;
      if constexpr (std::is_same_v<Result, double>) {
        tile.term[i][0] = integer_to_double(value, kind);
      } else {
        tile.term[i][0] =
            job_.operation == Operation::kExtremes ? key_of_integer(value, kind) : value;
      }
    }
    tile.clear_dropped();
    return tile;
  }

 private:
  const Job& job_;
  Unit unit_;
};

// Slot 0 is weight * value and slot 1 the weight, for any reader of single values.
template <class Values>
class WeightedReader : public SingleTermReader<double> {
 public:
  static constexpr int kSlots = 2;
  using Terms = Tile<double, kRows, kSlots>;

  __device__ __forceinline__ WeightedReader(const Job& job, Unit unit)
      : job_(job), group_(unit.group), values_(job, unit) {}

  __device__ __forceinline__ Terms read(const Batch<kRows>& batch) const {
    const auto values = values_.read(batch);
    Terms tile{};
    read_weights<float>(batch, tile);
    read_weights<double>(batch, tile);
    read_weights<Float16>(batch, tile);
    read_weights<BFloat16>(batch, tile);
    tile.kept_rows = values.kept_rows;
#pragma unroll
    for (int i = 0; i < kRows; ++i) tile.term[i][0] = tile.term[i][1] * values.term[i][0];
    tile.clear_dropped();
    return tile;
  }

 private:
  template <class W>
  __device__ __forceinline__ void read_weights(const Batch<kRows>& batch, Terms& tile) const {
    if (job_.weights.kind != kKindOf<W>) return;
    W raw[kRows] = {};
    batch.visit(start_in<W>(job_.weights, group_), job_.weights.row_stride,
                [&](int i, const W* weight) { raw[i] = *weight; });
#pragma unroll
    for (int i = 0; i < kRows; ++i) tile.term[i][1] = widen(raw[i]);
  }

  const Job& job_;
  int64_t group_;
  Values values_;
};

template <Combine kHow>
inline constexpr std::integral_constant<Combine, kHow> kCombineTag;

// Calls `function(zero of the float type, way to combine)`.
template <class Function>
auto with_float_job(const Job& job, const Function& function) {
  return with_float_type(job.values.kind, [&](auto zero) {
    return job.operation == Operation::kExtremes ? function(zero, kCombineTag<Combine::kExtremes>)
                                                 : function(zero, kCombineTag<Combine::kExactSum>);
  });
}

// Calls `function(type_identity of the reader, way to combine)` for any job.
template <int kValueColumns, class Function>
void with_reader(const Job& job, const Function& function) {
  using std::type_identity;
  constexpr auto kExactSum = kCombineTag<Combine::kExactSum>;
  if (is_float(job.values.kind)) {
    with_float_job(job, [&](auto zero, auto how) {
      using T = decltype(zero);
      if (job.centre != nullptr) return function(type_identity<ProductReader<T>>{}, kExactSum);
      if (job.weights)
        return function(type_identity<WeightedReader<ValueReader<T, 1>>>{}, kExactSum);
      function(type_identity<ValueReader<T, kValueColumns>>{}, how);
    });
  } else if (job.operation == Operation::kIntegerSum) {
    function(type_identity<IntegerReader<uint64_t>>{}, kCombineTag<Combine::kIntegerSum>);
  } else if (job.operation == Operation::kExtremes) {
    function(type_identity<IntegerReader<uint64_t>>{}, kCombineTag<Combine::kExtremes>);
  } else if (job.weights) {
    function(type_identity<WeightedReader<IntegerReader<double>>>{}, kExactSum);
  } else {
    function(type_identity<IntegerReader<double>>{}, kExactSum);
  }
}

}  // namespace reduce::cuda
