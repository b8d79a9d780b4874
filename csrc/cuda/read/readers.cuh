// What a thread reads from a row. A reader serves one unit of a group, kSlots neighbouring sums,
// and issues all loads of a bundle of rows before it uses any.
#pragma once

#include "cuda/read/bundle.cuh"
#include "job/results.h"

namespace reduce::cuda {

// A bundle's terms. Those of rows that are not kept are zero.
template <class Term, int kRows, int kSlots>
struct Loaded {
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
__device__ __forceinline__ auto as_loaded(const Pack<T, kSlots>* raw, unsigned kept_rows) {
  Loaded<RealOf<T>, kRows, kSlots> loaded;
  loaded.kept_rows = kept_rows;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) loaded.term[i][slot] = as_real(raw[i].element[slot]);
  }
  return loaded;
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

// Float values, of any rows.
template <class T, int kColumns,
          int kBundleRows = kColumns == 1 ? 8 : (kColumns == 3 ? 24 : 16) / sizeof(RealOf<T>)>
class ValueReader {
 public:
  using Element = T;
  using Term = RealOf<T>;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kBundleRows;
  static constexpr bool kKeepsAll = false;
  using Row = int64_t;

  __device__ __forceinline__ ValueReader(const Job& job, Unit unit)
      : job_(job),
        unit_(unit),
        start_(start_in<T>(job.values, unit.group) +
               unit.number * kSlots * job.values.column_stride),
        mask_(start_in<Bool>(job.mask, unit.group)) {}

  // `left_out` is as in Bundle::gather().
  __device__ __forceinline__ auto read(const Bundle<kRows>& bundle, unsigned left_out = 0) const {
    Pack<T, kSlots> raw[kRows] = {};
    // Asked for first, so that it travels beside the values and not after them.
    if (kSlots > 1 && job_.mask)
      bundle.visit(mask_, job_.mask.row_stride, [](int, const Bool* keep) { prefetch(keep); });
    const bool is_triple = kSlots == 3 && job_.columns == 3 && job_.values.column_stride == 1;
    if (kSlots == 1 || is_triple || (kSlots == 4 && unit_.aligned_quads)) {
      const auto load = [&](int i, const T* row) {
        raw[i] = *reinterpret_cast<const Pack<T, kSlots>*>(row);
      };
      bundle.gather(job_.values, start_, load, left_out);
    } else {
      const int64_t width = job_.columns - unit_.number * kSlots;
      const auto load = [&](int i, const T* row) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          if (slot < width) raw[i].element[slot] = row[slot * job_.values.column_stride];
        }
      };
      bundle.gather(job_.values, start_, load, left_out);
    }
    auto loaded = as_loaded<kRows>(raw, 0);
    loaded.kept_rows = bundle.kept(job_, mask_, [&] { return finite_rows(bundle, loaded); });
    if (job_.drops_rows()) loaded.clear_dropped();
    return loaded;
  }

 private:
  // The plan has the rows of a gather marked first.
  __device__ __forceinline__ unsigned finite_rows(const Bundle<kRows>& bundle,
                                                  const Loaded<Term, kRows, kSlots>& loaded) const {
    if (job_.columns <= kSlots) {
      return bundle.where([&](int i) {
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
      bundle.visit(start_in<T>(job_.values, unit_.group) + column * job_.values.column_stride,
                   job_.values.row_stride, [&](int i, const T* pointer) { value[i] = *pointer; });
      bits &= bundle.where([&](int i) { return is_finite(as_real(value[i])); });
    }
    return bits;
  }

  const Job& job_;
  Unit unit_;
  const T* start_;
  const Bool* mask_;
};

// The values of a strided view.
template <class T, int kColumns>
struct StridedReader {
  using Term = RealOf<T>;
  using Row = int;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kColumns == 1 ? 8 : 4;
  static constexpr bool kKeepsAll = true;

  const T* start;
  int row_stride;

  __device__ __forceinline__ StridedReader(const StridedView& view, int group, int column)
      : start(static_cast<const T*>(view.values) +
              (group * view.group_stride + column * view.column_stride)),
        row_stride(view.row_stride) {}

  __device__ __forceinline__ auto read(const Bundle<kRows, Row>& bundle) const {
    Pack<T, kSlots> raw[kRows] = {};
    bundle.visit(start, row_stride, [&](int i, const T* row) {
      raw[i] = *reinterpret_cast<const Pack<T, kSlots>*>(row);
    });
    return as_loaded<kRows>(raw, bundle.present());
  }
};

// Some columns of one group of an operand, of any element type.
template <int kCount>
class Columns {
 public:
  template <class Number>
  __device__ __forceinline__ Columns(const Operand& operand, int64_t group,
                                     const Number (&column)[kCount])
      : operand_(operand),
        start_(static_cast<const char*>(operand.data) +
               (operand.start_of(group) + column[0] * operand.column_stride) *
                   size_of(operand.dtype)) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) apart_[k] = (column[k] - column[0]) * operand.column_stride;
  }

  // Each calls `take(i, k, value)` with column k of each row i, or with 0 for a missing row.
  template <int kRows, class Take>
  __device__ __forceinline__ void read_doubles(const Bundle<kRows>& bundle,
                                               const Take& take) const {
    if (operand_.dtype < DType::kFloat64) return read_narrow(bundle, take);
    if (operand_.dtype == DType::kFloat64) return read<double>(bundle, take);
    read_integers(bundle, [&](int i, int k, int64_t value) {
      take(i, k, integer_to_double(value, operand_.dtype));
    });
  }

  template <int kRows, class Take>
  __device__ __forceinline__ void read_narrow(const Bundle<kRows>& bundle, const Take& take) const {
    if (operand_.dtype == DType::kFloat32) return read<float>(bundle, take);
    read<uint16_t>(bundle, [&](int i, int k, uint16_t bits) {
      take(i, k,
           operand_.dtype == DType::kFloat16 ? as_real(Float16{bits}) : as_real(BFloat16{bits}));
    });
  }

  // Integers load by their size alone, which takes a fraction of the code.
  template <int kRows, class Take>
  __device__ __forceinline__ void read_integers(const Bundle<kRows>& bundle,
                                                const Take& take) const {
    const DType dtype = operand_.dtype;
    const auto read_as = [&]<class Signed>(Signed /*zero*/, bool is_signed) {
      read<std::make_unsigned_t<Signed>>(bundle, [&](int i, int k, auto bits) {
        if (sizeof(Signed) == 1 && dtype == DType::kBool) bits = Bool{static_cast<uint8_t>(bits)};
        take(i, k, is_signed ? int64_t{static_cast<Signed>(bits)} : static_cast<int64_t>(bits));
      });
    };
    if (dtype >= DType::kUInt64) return read_as(int64_t{}, true);
    if (dtype >= DType::kUInt32) return read_as(int32_t{}, dtype == DType::kInt32);
    if (dtype >= DType::kUInt16) return read_as(int16_t{}, dtype == DType::kInt16);
    read_as(int8_t{}, dtype == DType::kInt8);
  }

  template <class T, int kRows, class Take>
  __device__ __forceinline__ void read(const Bundle<kRows>& bundle, const Take& take) const {
    T raw[kRows * kCount] = {};
    bundle.gather(operand_, reinterpret_cast<const T*>(start_), [&](int i, const T* first) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) raw[i * kCount + k] = first[apart_[k]];
    });
#pragma unroll
    for (int i = 0; i < kRows * kCount; ++i) take(i / kCount, i % kCount, raw[i]);
  }

 private:
  const Operand& operand_;
  const char* start_;
  int64_t apart_[kCount];
};

// One output of any job. Terms are float64, and a second slot takes the weight. With a `Term` of
// uint64 they are what integer sums and extremes take. `kBareFloat32` promises float32 values and
// no weights, which saves a tenth of the time.
template <class Formula, int kSums, class TermType = double, bool kBareFloat32 = false>
class TermReader {
 public:
  using Element = TermType;
  using Term = TermType;
  using Row = int64_t;
  static constexpr int kSlots = kSums;
  static constexpr int kRows = 8;
  static constexpr bool kKeepsAll = false;

  __device__ __forceinline__ TermReader(const Job& job, Unit unit)
      : job_(job),
        formula_(Formula::of(job, unit.group, unit.number)),
        values_(job.values, unit.group, formula_.column),
        weights_(job.weights, unit.group, {job.weights.head_of(unit.number)}),
        mask_(start_in<Bool>(job.mask, unit.group)),
        scale_(kMayScale ? job.weight_summary.scale(unit.group, job.weights.head_of(unit.number))
                         : WeightScale(0)) {}

  __device__ __forceinline__ auto read(const Bundle<kRows>& bundle) const {
    Loaded<Term, kRows, kSlots> loaded;
    if constexpr (std::is_integral_v<Term>) {
      values_.read_integers(bundle, [&](int i, int /*k*/, int64_t value) {
        loaded.term[i][0] = integer_term(job_, value);
      });
    } else {
      double input[Formula::kInputs];
      const auto take = [&](int i, int k, double value) {
        input[k] = value;
        if (k + 1 == Formula::kInputs) loaded.term[i][0] = formula_(input);
      };
      if constexpr (kBareFloat32)
        values_.template read<float>(bundle, take);
      else
        values_.read_doubles(bundle, take);
      if (kMayScale && scale_.exponent() != 0) {
        weigh_scaled(bundle, loaded);
      } else if (kSums == 2 || (!kBareFloat32 && job_.weights)) {
        weights_.read_doubles(bundle, [&](int i, int /*k*/, double weight) {
          loaded.term[i][0] = weighted(job_, loaded.term[i][0], weight, formula_.column[0]);
          if constexpr (kSums == 2) loaded.term[i][1] = weight;
        });
      }
    }
    // The plan has marked the rows that are not finite.
    loaded.kept_rows = bundle.kept(job_, mask_, [] { return ~0U; });
    if (__popc(loaded.kept_rows) < kRows) loaded.clear_dropped();
    return loaded;
  }

 private:
  // Only weighted means and covariances have scaled weights.
  static constexpr bool kMayScale =
      kSums == 2 || (!std::is_same_v<Formula, ValueTerm> && !kBareFloat32);

  __device__ __forceinline__ void weigh_scaled(const Bundle<kRows>& bundle,
                                               Loaded<Term, kRows, kSlots>& loaded) const {
    double weight[kRows];
    weights_.read_doubles(bundle, [&](int i, int /*k*/, double own) { weight[i] = own; });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      loaded.term[i][0] = scale_.product(weight[i], loaded.term[i][0]);
      if constexpr (kSums == 2) loaded.term[i][1] = scale_.scaled(weight[i]);
    }
  }

  const Job& job_;
  Formula formula_;
  Columns<Formula::kInputs> values_;
  Columns<1> weights_;
  const Bool* mask_;
  WeightScale scale_;
};

using IntegerReader = TermReader<ValueTerm, 1, uint64_t>;

template <Combine kHow>
inline constexpr std::integral_constant<Combine, kHow> kCombineTag;

// Calls `function(zero of the float type, way to combine)`.
template <class Function>
auto with_float_job(const Job& job, const Function& function) {
  return with_float_type(job.values.dtype, [&](auto zero) {
    return job.combine == Combine::kExtremes ? function(zero, kCombineTag<Combine::kExtremes>)
                                             : function(zero, kCombineTag<Combine::kExactSum>);
  });
}

// Calls `function(type_identity of the reader, way to combine)` for any job.
template <int kValueColumns, class Function>
void with_reader(const Job& job, const Function& function) {
  using std::type_identity;
  if (job.are_float_values()) {
    with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
      function(type_identity<ValueReader<T, kValueColumns>>{}, how);
    });
  } else if (job.combine == Combine::kIntegerSum) {
    function(type_identity<IntegerReader>{}, kCombineTag<Combine::kIntegerSum>);
  } else if (job.combine == Combine::kExtremes) {
    function(type_identity<IntegerReader>{}, kCombineTag<Combine::kExtremes>);
  } else {
    with_formula(job.term, [&]<class Formula>(Formula /*blank*/) {
      constexpr auto kExactSum = kCombineTag<Combine::kExactSum>;
      if (job.divides_by_weight())
        return function(type_identity<TermReader<Formula, 2>>{}, kExactSum);
      if constexpr (!std::is_same_v<Formula, ValueTerm>) {
        if (job.values.dtype == DType::kFloat32 && !job.weights)
          return function(type_identity<TermReader<Formula, 1, double, true>>{}, kExactSum);
      }
      function(type_identity<TermReader<Formula, 1>>{}, kExactSum);
    });
  }
}

}  // namespace reduce::cuda
