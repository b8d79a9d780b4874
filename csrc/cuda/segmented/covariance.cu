// The covariance route: the means and the covariances of short groups of points, in one kernel. A
// thread group takes all outputs of a group, and most often loads its rows once.
#include "cuda/accumulate/totals.cuh"
#include "cuda/load/points.cuh"
#include "cuda/segmented/exact_pass.cuh"

namespace reduce::cuda {
namespace {

constexpr int kProducts = OuterTerm::outputs(kPointColumns);
using Center = Pack<double, kPointColumns>;

// An Interval serves for narrow values with results of the same type. The products of such values
// about their center lie within 2^±600, so the sums neither overflow nor underflow. Any other Total
// is larger, and leaves registers for only half as many rows.
template <class Total>
constexpr bool kIsInterval = std::is_same_v<Total, Interval<double>>;
template <class T, class Total>
using PointsFor = PointLoader<T, covariance_shape().loads / (kIsInterval<Total> ? 1 : 2)>;

// Stores a group's covariance, and returns a bit for each product that is undecided.
template <class T, class Total>
REDUCE_DEVICE unsigned store_products(const Job& job, const Assignment<int>& work, int kept,
                                      PointsFor<T, Total>& points, const Center& center) {
  Totals<Total, kProducts> totals;
  points.for_each(/*is_again=*/true, [&](const auto& point) {
    const Center offset = Center::of([&](int c) { return as_double(point[c]) - center[c]; });
#pragma unroll
    for (int first = 0, k = 0; first < kPointColumns; ++first) {
#pragma unroll
      for (int second = 0; second <= first; ++second)
        totals.total[k++].add(offset[first] * offset[second]);
    }
  });
  work.threads.merge_before_vote(totals);
  if (!work.stores()) return 0;
  const auto columns = static_cast<int>(job.columns);
  const DType dtype = kIsInterval<Total> ? kDTypeOf<T> : job.result_dtype;
  void* matrix =
      static_cast<char*>(job.result) + int64_t{work.group} * (columns * columns * size_of(dtype));
  const SmallCount divisor = job.small_divisor_for(kept);
  const bool fills = job.divisor_for(kept) <= 0;
  unsigned undecided = 0;
#pragma unroll
  for (int first = 0, k = 0; first < kPointColumns; ++first) {
#pragma unroll
    for (int second = 0; second <= first; ++second, ++k) {
      if (first >= columns) continue;
      const Rounded rounded =
          fills ? Rounded{job.fill, true} : try_round(totals.total[k], divisor, dtype);
      undecided |= rounded.decided ? 0U : 1U << k;
      store_as(dtype, matrix, first * columns + second, rounded.bits);
      if (first != second) store_as(dtype, matrix, second * columns + first, rounded.bits);
    }
  }
  return undecided;
}

// Stores a group's means, and gives every lane the same means in float64 as `center`. Returns
// whether this lane found the means decided in both types.
template <class T, class Total, class Sum>
REDUCE_DEVICE bool store_means(const Job& job, const Assignment<int>& work,
                               const Counted<Totals<Sum, kPointColumns>>& sums, Center& center) {
  const auto columns = static_cast<int>(job.columns);
  const DType dtype = kIsInterval<Total> ? kDTypeOf<T> : job.result_dtype;
  const SmallCount divisor = job.small_divisor_for(sums.kept);
  bool is_decided = true;
#pragma unroll
  for (int c = 0; c < kPointColumns; ++c) {
    const Sum& sum = sums.total[c];
    uint64_t bits = 0;
    if constexpr (kIsInterval<Sum>) {
      is_decided &= is_exact(sum);
      center.element[c] = mean_of_exact(sum, divisor);
      bits = round_to(center[c], dtype);
    } else {
      const Rounded precise = try_round(sum, divisor, DType::kFloat64);
      const Rounded mean = dtype == DType::kFloat64 ? precise : try_round(sum, divisor, dtype);
      is_decided &= precise.decided && mean.decided;
      center.element[c] = std::bit_cast<double>(precise.bits);
      bits = mean.bits;
    }
    if (work.stores() && c < columns)
      store_as(dtype, job.result, int64_t{work.group} * columns + c, job.or_fill(sums.kept, bits));
  }
  return is_decided;
}

// Returns a bit for each product that this lane found undecided, or all bits if a mean was.
template <class T, class Total>
REDUCE_DEVICE unsigned store_covariance(const Job& means, const Job& products,
                                        const Assignment<int>& work) {
  PointsFor<T, Total> points(means, work.group, work.rows());
  Counted<Totals<Float64Sum<RealOf<T>>, kPointColumns>> sums;
  points.for_each(/*is_again=*/false, [&](const auto& point) {
    ++sums.kept;
#pragma unroll
    for (int c = 0; c < kPointColumns; ++c) sums.total[c].add(as_double(point[c]));
  });
  work.threads.merge_to_all(sums);
  Center center;
  const bool has_center = store_means<T, Total>(means, work, sums, center);
  const unsigned undecided = store_products<T, Total>(products, work, sums.kept, points, center);
  return has_center ? undecided : ~0U;
}

template <class T, class Total>
__global__ void __maxnreg__(kIsInterval<Total> ? CovariancePolicy::kRegisters
                                               : 2 * kRegistersFor1024)
    reduce_to_covariances(const __grid_constant__ ThreadLayout layout,
                          const __grid_constant__ Job means, const __grid_constant__ Job products) {
  let_successor_start();
  const auto reduce = [&](const Assignment<int>& work) REDUCE_INLINE_LAMBDA {
    return store_covariance<T, Total>(means, products, work);
  };
  // For points on a lattice, most sums of products cancel to zero. A compensated sum decides such a
  // zero, and an Interval whose additions have rounded does not.
  const auto retry = [&](const Assignment<int>& work, unsigned /*outputs*/) REDUCE_INLINE_LAMBDA {
    const unsigned undecided = store_covariance<T, CompensatedSum<double>>(means, products, work);
    // The exact pass over the products reads the center from memory, so the means go first.
    const auto columns = static_cast<int>(means.columns);
    decide_exactly(means, work, columns, undecided != 0 ? ~0U : 0);
    decide_exactly(products, work, OuterTerm::outputs(columns), undecided);
  };
  reduce_and_retry<int>(layout, means, {layout.lanes_log2}, blockIdx.x, reduce, retry);
  if (means.values.gather.checks_unread) check_unread_gather(means);
}

}  // namespace

void reduce_covariances(Context& context, const Plan& plan, const Job& means, const Job& products) {
  const LaunchShape shape = shape_for(plan.layout, products,
                                      sizeof(Totals<CompensatedSum<double>, kProducts>), kProducts);
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    auto kernel = reduce_to_covariances<T, CompensatedSum<double>>;
    if constexpr (sizeof(T) < 8) {
      if (means.result_dtype == kDTypeOf<T>) kernel = reduce_to_covariances<T, Interval<double>>;
    }
    launch(context, kernel, shape, plan.layout, means, products);
  });
}

}  // namespace reduce::cuda
