// Loaders of narrow values whose terms are products. They keep the factors, which take fewer
// registers than the float64 terms and can be multiplied with no float64 operation.
#pragma once

#include "cuda/load/terms.cuh"

namespace reduce::cuda {

// The Element of such a loader is a whole step of factors, whose at(row, sum) gives a term.
template <class Element>
inline constexpr bool kIsProduct = requires(Element rows) { rows.at(0, 0); };

// Each column has a sum of its products with the weights. If kSumsPerOutput is 2, a sum of the
// weights follows it.
template <int kRows, int kColumns, int kSumsPerOutput>
struct WeightedRows : Loaded<float, kRows, kColumns> {
  float weight[kRows];

  static constexpr __device__ bool is_weight(int sum) { return sum % kSumsPerOutput == 1; }

  // The first sum that has the same terms as `sum`, so that an accumulator adds them only once.
  static constexpr __device__ int first_like(int sum) { return is_weight(sum) ? 1 : sum; }

  REDUCE_DEVICE double at(int row, int sum) const {
    const double factor = weight[row];
    return is_weight(sum) ? factor : factor * this->term[row][sum / kSumsPerOutput];
  }
};

// For a job that has_narrow_products(), in which the columns of a tile share their weights.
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

  REDUCE_DEVICE WeightedLoader(const Job& job, ThreadTile tile)
      : job_(job),
        values_(job, tile),
        weights_(job.weights, tile.group, {job.weights.head_of(tile.number * kColumns)}) {}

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

  static constexpr __device__ int first_like(int sum) { return sum; }

  // The formula of OuterTerm. A dropped row has its three offsets cleared, not its six products.
  REDUCE_DEVICE double at(int row, int sum) const {
    const auto offset = [&](int column) {
      const double difference = this->term[row][column] - center[column];
      return this->keeps(row) ? difference : 0;
    };
    const auto [first, second] = OuterTerm::pair_of(sum);
    return offset(first) * offset(second);
  }
};

// Loads all outputs of an unweighted covariance of up to kPointColumns. Missing columns are 0.
template <class T>
class CovarianceLoader {
 public:
  static constexpr int kSums = OuterTerm::outputs(kPointColumns);
  static constexpr int kRows = 4;
  using Element = CenteredRows<kRows>;
  using Term = double;

  REDUCE_DEVICE CovarianceLoader(const Job& job, ThreadTile tile)
      : values_(job, tile), center_(Pack<double, kPointColumns>::of([&](int column) {
          return column < job.columns ? job.center[tile.group * job.columns + column] : 0;
        })) {}

  REDUCE_DEVICE auto load(const RowStep<kRows>& step) const {
    return Element{values_.load(step), center_};
  }

 private:
  ValueLoader<T, kPointColumns, kRows> values_;
  Pack<double, kPointColumns> center_;
};

}  // namespace reduce::cuda
