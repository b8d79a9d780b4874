// The loader that takes every job, whatever its formula, weights and types.
#pragma once

#include "cuda/load/values.cuh"

namespace reduce::cuda {

// Loads `kCount` columns of one group of an operand, of any element type. kReadsOnce is for a
// scatter: loads through no gather are streaming ones, and a row with a bit in `left_out` is not
// read.
template <int kCount, bool kReadsOnce = false>
class Columns {
 public:
  template <class Number>
  REDUCE_DEVICE Columns(const Operand& operand, int64_t group, const Number (&column)[kCount],
                        unsigned left_out = 0)
      : operand_(operand),
        left_out_(left_out),
        start_(static_cast<const char*>(operand.data) +
               (operand.start_of(group) + column[0] * operand.column_stride) *
                   size_of(operand.dtype)) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) apart_[k] = (column[k] - column[0]) * operand.column_stride;
  }

  // Each read function calls `take(i, k, value)` for column k of each row i. A missing row gives 0.
  template <int kRows, class Take>
  REDUCE_DEVICE void read_doubles(const RowStep<kRows>& step, const Take& take) const {
    if (operand_.dtype < DType::kFloat64) return read_narrow(step, take);
    if (operand_.dtype == DType::kFloat64) return read<double>(step, take);
    read_integers(step, [&](int i, int k, int64_t value) {
      take(i, k, integer_to_double(value, operand_.dtype));
    });
  }

  template <int kRows, class Take>
  REDUCE_DEVICE void read_narrow(const RowStep<kRows>& step, const Take& take) const {
    if (operand_.dtype == DType::kFloat32) return read<float>(step, take);
    read<uint16_t>(step, [&](int i, int k, uint16_t bits) {
      take(i, k,
           operand_.dtype == DType::kFloat16 ? as_real(Float16{bits}) : as_real(BFloat16{bits}));
    });
  }

  // Signed and unsigned integers of one size share their loads, which takes a fraction of the code.
  template <int kRows, class Take>
  REDUCE_DEVICE void read_integers(const RowStep<kRows>& step, const Take& take) const {
    const DType dtype = operand_.dtype;
    const auto read_as = [&]<class Signed>(Signed /*zero*/, bool is_signed) {
      read<std::make_unsigned_t<Signed>>(step, [&](int i, int k, auto bits) {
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
  REDUCE_DEVICE void read(const RowStep<kRows>& step, const Take& take) const {
    T raw[kRows * kCount] = {};
    const auto load = [&](int i, const T* first) {
      if (kReadsOnce && (left_out_ >> i & 1) != 0) return;
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        const T* value = first + apart_[k];
        raw[i * kCount + k] = kReadsOnce && !operand_.gather ? ReadOnce{}(value) : *value;
      }
    };
    step.gather(operand_, reinterpret_cast<const T*>(start_), load, left_out_);
#pragma unroll
    for (int i = 0; i < kRows * kCount; ++i) take(i / kCount, i % kCount, raw[i]);
  }

 private:
  const Operand& operand_;
  unsigned left_out_;
  const char* start_;
  int64_t apart_[kCount];
};

// What a TermLoader may assume of its job. Knowing that float32 values have no weights saves a
// tenth of the time.
enum class TermSource : uint8_t { kAny, kUnweightedFloat32 };

// Loads the float64 terms of one output of any job. If kSumsPerOutput is 2, the second sum takes
// the weights. For integer sums and extremes, `TermType` is uint64; see integer_term().
template <class FormulaType, int kSumsPerOutput, class TermType = double,
          TermSource kSource = TermSource::kAny, int kRowsPerStep = 8>
class TermLoader {
 public:
  static constexpr int kSums = kSumsPerOutput;
  static constexpr int kRows = kRowsPerStep;
  using Formula = FormulaType;
  using View = Job;
  // The loader for a retry, which is rare. Fewer rows make less code.
  using Scalar = TermLoader<Formula, kSumsPerOutput, TermType, kSource, 2>;
  using Element = TermType;
  using Term = TermType;
  using Step = RowStep<kRows>;

  REDUCE_DEVICE TermLoader(const Job& job, ThreadTile tile)
      : job_(job),
        formula_(Formula::of(job, tile.group, tile.number)),
        values_(job.values, tile.group, formula_.column),
        weights_(job.weights, tile.group, {job.weights.head_of(tile.number)}),
        mask_(start_in<Bool>(job.mask, tile.group)),
        scale_(kMayScale ? job.weight_summary.scale(tile.group, job.weights.head_of(tile.number))
                         : WeightScale(0)) {}

  REDUCE_DEVICE auto load(const RowStep<kRows>& step) const {
    Loaded<Term, kRows, kSums> loaded{};
    if constexpr (std::is_integral_v<Term>) {
      values_.read_integers(step, [&](int i, int /*k*/, int64_t value) {
        loaded.term[i][0] = integer_term(job_, value);
      });
    } else {
      double input[Formula::kInputs];
      const auto take = [&](int i, int k, double value) {
        input[k] = value;
        if (k + 1 == Formula::kInputs) loaded.term[i][0] = formula_(input);
      };
      if constexpr (kBareFloat32)
        values_.template read<float>(step, take);
      else
        values_.read_doubles(step, take);
      if (!kBareFloat32 && job_.weights) weigh(step, loaded);
    }
    // For this loader, the plan turns skip_nonfinite into a mask, so all rows count as finite here.
    loaded.kept_rows = step.kept(job_, mask_, [] { return ~0U; });
    if (__popc(loaded.kept_rows) < kRows) loaded.clear_dropped();
    return loaded;
  }

 private:
  static constexpr bool kBareFloat32 = kSource == TermSource::kUnweightedFloat32;
  // Only weighted means and covariances have scaled weights.
  static constexpr bool kMayScale =
      kSumsPerOutput == 2 || (!std::is_same_v<Formula, ValueTerm> && !kBareFloat32);

  REDUCE_DEVICE void weigh(const Step& step, Loaded<Term, kRows, kSums>& loaded) const {
    double weight[kRows];
    weights_.read_doubles(step, [&](int i, int /*k*/, double value) { weight[i] = value; });
    if (kMayScale && scale_.exponent() != 0 && job_.weights.dtype == DType::kFloat64) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        loaded.term[i][0] = scale_.product(weight[i], loaded.term[i][0]);
        weight[i] = scale_.scaled(weight[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        // Weights of the other types span so few binades that scaling them is exact.
        if (kMayScale) weight[i] *= power_of_two(scale_.exponent());
        loaded.term[i][0] = weighted(job_, loaded.term[i][0], weight[i], formula_.column[0]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows * (kSums - 1); ++i) loaded.term[i][kSums - 1] = weight[i];
  }

  const Job& job_;
  Formula formula_;
  Columns<Formula::kInputs> values_;
  Columns<1> weights_;
  const Bool* mask_;
  WeightScale scale_;
};

using IntegerLoader = TermLoader<ValueTerm, 1, uint64_t>;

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

// Calls `function(type_identity of the loader, way to combine)` for any job.
template <int kValueColumns, class Function>
void with_general_loader(const Job& job, const Function& function) {
  using std::type_identity;
  if (job.are_float_values()) {
    with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
      function(type_identity<ValueLoader<T, kValueColumns>>{}, how);
    });
  } else if (job.combine == Combine::kIntegerSum) {
    function(type_identity<IntegerLoader>{}, kCombineTag<Combine::kIntegerSum>);
  } else if (job.combine == Combine::kExtremes) {
    function(type_identity<IntegerLoader>{}, kCombineTag<Combine::kExtremes>);
  } else {
    with_formula(job.term, [&]<class Formula>(Formula /*blank*/) {
      constexpr auto kExactSum = kCombineTag<Combine::kExactSum>;
      if (job.divides_by_weight())
        return function(type_identity<TermLoader<Formula, 2>>{}, kExactSum);
      if constexpr (!std::is_same_v<Formula, ValueTerm>) {
        if (job.values.dtype == DType::kFloat32 && !job.weights)
          return function(
              type_identity<TermLoader<Formula, 1, double, TermSource::kUnweightedFloat32>>{},
              kExactSum);
      }
      function(type_identity<TermLoader<Formula, 1>>{}, kExactSum);
    });
  }
}

}  // namespace reduce::cuda
