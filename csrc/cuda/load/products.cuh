// Readers of narrow values whose terms are products. They keep the factors, which take fewer
// registers than the float64 terms and can be multiplied with no float64.
#pragma once

#include "cuda/load/terms.cuh"

namespace reduce::cuda {

// The Element of such a reader is what it reads.
template <class Element>
inline constexpr bool kIsProduct = requires(Element rows) { rows.at(0, 0); };

// Each column has kSums slots: its product with the weight, and then the weight.
template <int kRows, int kColumns, int kSumsPerOutput>
struct WeightedRows : Loaded<float, kRows, kColumns> {
  float weight[kRows];

  static constexpr __device__ bool is_weight(int slot) { return slot % kSumsPerOutput == 1; }

  // The first slot with the same terms.
  static constexpr __device__ int first_like(int slot) { return is_weight(slot) ? 1 : slot; }

  REDUCE_DEVICE double at(int row, int slot) const {
    const double own = weight[row];
    return is_weight(slot) ? own : own * this->term[row][slot / kSumsPerOutput];
  }
};

// For a job that has_narrow_products(), where a unit's columns share their weights.
template <class T, int kColumns, int kSumsPerOutput, int kRowsPerStep = kColumns == 1 ? 8 : 4>
class WeightedLoader {
 public:
  static constexpr int kSums = kColumns * kSumsPerOutput;
  static constexpr int kRows = kRowsPerStep;
  using Element = WeightedRows<kRows, kColumns, kSumsPerOutput>;
  using Term = double;
  using View = Job;
  using Scalar = WeightedLoader<T, 1, kSumsPerOutput, 4>;
  using Step = RowStep<kRows>;

  REDUCE_DEVICE WeightedLoader(const Job& job, ThreadTile unit)
      : job_(job),
        values_(job, unit),
        weights_(job.weights, unit.group, {job.weights.head_of(unit.number * kColumns)}) {}

  REDUCE_DEVICE auto load(const RowStep<kRows>& step) const {
    Element rows;
    weights_.read_narrow(step, [&](int i, int /*k*/, float weight) { rows.weight[i] = weight; });
    static_cast<Loaded<float, kRows, kColumns>&>(rows) = values_.load(step);
    if (job_.mask) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) rows.weight[i] = rows.keeps(i) ? rows.weight[i] : 0;
    }
    return rows;
  }

 private:
  const Job& job_;
  ValueLoader<T, kColumns, kRows> values_;
  Columns<1> weights_;
};

template <int kRows>
struct CenteredRows : Loaded<float, kRows, kPointColumns> {
  Pack<double, kPointColumns> center;

  static constexpr __device__ int first_like(int slot) { return slot; }

  REDUCE_DEVICE double at(int row, int slot) const {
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
class CovarianceLoader {
 public:
  static constexpr int kSums = OuterTerm::outputs(kPointColumns);
  static constexpr int kRows = 4;
  using Element = CenteredRows<kRows>;
  using Term = double;

  REDUCE_DEVICE CovarianceLoader(const Job& job, ThreadTile unit)
      : values_(job, unit), center_(Pack<double, kPointColumns>::of([&](int column) {
          return column < job.columns ? job.center[unit.group * job.columns + column] : 0;
        })) {}

  REDUCE_DEVICE auto load(const RowStep<kRows>& step) const {
    return Element{values_.load(step), center_};
  }

 private:
  ValueLoader<T, kPointColumns, kRows> values_;
  Pack<double, kPointColumns> center_;
};

}  // namespace reduce::cuda
