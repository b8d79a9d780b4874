// Readers of narrow values whose terms are products. They keep the factors, which take fewer
// registers than the float64 terms and can be multiplied with no float64.
#pragma once

#include "cuda/read/readers.cuh"

namespace reduce::cuda {

// The Element of such a reader is what it reads.
template <class Element>
inline constexpr bool kIsProduct = requires(Element rows) { rows.at(0, 0); };

// Each column has kSums slots: its product with the weight, and then the weight.
template <int kRows, int kColumns, int kSums>
struct WeightedRows : Loaded<float, kRows, kColumns> {
  float weight[kRows];

  static constexpr __device__ bool is_weight(int slot) { return slot % kSums == 1; }

  // The first slot with the same terms.
  static constexpr __device__ int first_like(int slot) { return is_weight(slot) ? 1 : slot; }

  __device__ __forceinline__ double at(int row, int slot) const {
    const double own = weight[row];
    return is_weight(slot) ? own : own * this->term[row][slot / kSums];
  }
};

// For a job that has_narrow_products(), where a unit's columns share their weights.
template <class T, int kColumns, int kSums>
class WeightedReader {
 public:
  static constexpr int kSlots = kColumns * kSums;
  static constexpr int kRows = kColumns == 1 ? 8 : 4;
  static constexpr bool kKeepsAll = false;
  using Element = WeightedRows<kRows, kColumns, kSums>;
  using Term = double;
  using Row = int64_t;

  __device__ __forceinline__ WeightedReader(const Job& job, Unit unit)
      : job_(job),
        values_(job, unit),
        weights_(job.weights, unit.group, {job.weights.head_of(unit.number * kColumns)}) {}

  __device__ __forceinline__ auto read(const Bundle<kRows>& bundle) const {
    Element rows;
    weights_.read_narrow(bundle, [&](int i, int /*k*/, float weight) { rows.weight[i] = weight; });
    static_cast<Loaded<float, kRows, kColumns>&>(rows) = values_.read(bundle);
    if (job_.mask) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) rows.weight[i] = rows.keeps(i) ? rows.weight[i] : 0;
    }
    return rows;
  }

 private:
  const Job& job_;
  ValueReader<T, kColumns, kRows> values_;
  Columns<1> weights_;
};

template <int kRows>
struct CenteredRows : Loaded<float, kRows, kPointColumns> {
  Pack<double, kPointColumns> center;

  static constexpr __device__ int first_like(int slot) { return slot; }

  __device__ __forceinline__ double at(int row, int slot) const {
    const auto offset = [&](int column) {
      const double own = this->term[row][column] - center[column];
      return this->keeps(row) ? own : 0;
    };
    const auto [first, second] = OuterTerm::pair_of(slot);
    return offset(first) * offset(second);
  }
};

// All outputs of a covariance of up to kPointColumns, with no weights. Missing columns are 0.
template <class T>
class CovarianceReader {
 public:
  static constexpr int kSlots = OuterTerm::outputs(kPointColumns);
  static constexpr int kRows = 4;
  using Element = CenteredRows<kRows>;
  using Term = double;

  __device__ __forceinline__ CovarianceReader(const Job& job, Unit unit)
      : values_(job, unit), center_(Pack<double, kPointColumns>::of([&](int column) {
          return column < job.columns ? job.center[unit.group * job.columns + column] : 0;
        })) {}

  __device__ __forceinline__ auto read(const Bundle<kRows>& bundle) const {
    return Element{values_.read(bundle), center_};
  }

 private:
  ValueReader<T, kPointColumns, kRows> values_;
  Pack<double, kPointColumns> center_;
};

// Calls `function(type_identity of the reader)` if one of these takes several columns of the job at
// once, and says whether it did. With fast float64, the general reader is quicker at covariances.
template <class Function>
bool with_product_reader(const Job& job, const DeviceInfo& device, const Function& function) {
  using std::type_identity;
  const bool is_covariance = job.term == TermKind::kOuter && job.values.dtype < DType::kFloat64 &&
                             !job.weights && job.columns <= kPointColumns &&
                             !device.has_fast_float64;
  const bool shares_weights =
      !job.weights.has_heads() || (job.weights.span % 4 == 0 && !job.divides_by_weight());
  if (!is_covariance && !(has_narrow_products(job) && shares_weights)) return false;
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    if (is_covariance) return function(type_identity<CovarianceReader<T>>{});
    if (job.divides_by_weight()) return function(type_identity<WeightedReader<T, 3, 2>>{});
    function(type_identity<WeightedReader<T, 4, 1>>{});
  });
  return true;
}

}  // namespace reduce::cuda
