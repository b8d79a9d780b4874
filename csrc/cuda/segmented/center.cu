// The center route. A thread group finds the means of a short cloud, and then moves and scales its
// points in the same launch, while they are still in the cache.
#include "cuda/accumulate/totals.cuh"
#include "cuda/elementwise/center_rows.cuh"
#include "cuda/segmented/exact_pass.cuh"

namespace reduce::cuda {
namespace {

// Stores one column's mean in each form that the job wants, and says whether the mean is decided.
template <class T>
REDUCE_DEVICE bool try_store_mean(const Job& job, int64_t place, int count, SmallCount divisor,
                                  const Float64Sum<RealOf<T>>& sum) {
  if constexpr (sizeof(T) == 8) {
    const Rounded mean = try_round(sum, divisor, DType::kFloat64);
    store_as(DType::kFloat64, job.result, place, job.or_fill(count, mean.bits));
    return mean.decided;
  } else {
    // No point reads the precise mean of an empty cloud, so that needs no fill.
    const double mean = mean_of_exact(sum, divisor);
    store_as(kDTypeOf<T>, job.result, place, job.or_fill(count, round_to(mean, kDTypeOf<T>)));
    store_as(DType::kFloat64, job.precise_result, place,
             std::bit_cast<uint64_t>(SplitMean<float>::of(mean)));
    return is_exact(sum);
  }
}

template <class T>
__global__ void __maxnreg__(kRegistersFor1024)
    center_short_clouds(const __grid_constant__ ThreadLayout layout,
                        const __grid_constant__ Job job,
                        const __grid_constant__ Centering centering) {
  const ThreadGroup threads{layout.lanes_log2};
  const Assignment<int64_t> work(layout, job, threads, tile_number<int64_t>(threads, blockIdx.x));
  const auto columns = static_cast<int>(job.columns);
  using Sum = Float64Sum<RealOf<T>>;
  unsigned undecided = 0;
  for (int first = 0; first < columns; first += kPointColumns) {
    Counted<Totals<Sum, kPointColumns>> totals;
    add_rows(ValueLoader<T, kPointColumns>(job, {work.group, first / kPointColumns}), work.rows(),
             totals);
    threads.merge(totals);
    const SmallCount divisor = job.small_divisor_for(totals.kept);
#pragma unroll
    for (int k = 0; k < kPointColumns; ++k) {
      if (!work.stores() || first + k >= columns) break;
      if (!try_store_mean<T>(job, work.group * columns + first + k, totals.kept, divisor,
                             totals.total[k]))
        undecided |= 1U << (first + k);
    }
  }
  if (__builtin_expect(threads.any(undecided != 0), 0)) {
    // One tiny value among many makes an Interval inexact, and one more word most often mends that.
    undecided = 0;
    for (int column = 0; column < columns; ++column) {
      Counted<Totals<OneMoreWord<Sum>, 1>> totals;
      add_rows(ValueLoader<T, 1>(job, {work.group, column}), work.rows(), totals);
      threads.merge(totals);
      if (work.stores() && !try_store_retried(job, {work.group, column, totals.kept}, totals))
        undecided |= 1U << column;
    }
    decide_exactly(job, work, columns, undecided);
  }
  threads.sync();

  const CloudRows<T> cloud(job, centering, work.group, {0, work.exists ? job.rows : 0},
                           threads.lanes());
  DistanceKey farthest;
  if (centering.radii != nullptr) {
    farthest = cloud.measure();
    threads.merge_to_all(farthest);
  }
  if (work.exists) cloud.write(farthest);
}

}  // namespace

void reduce_and_center(Context& context, const Plan& plan, const Job& means,
                       const Centering& centering) {
  static_assert(CenterPolicy::kMaxColumns <= 16,
                "the exact pass takes a cloud's means as one tile");
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    launch(
        context, center_short_clouds<T>,
        shape_for(plan.layout, means, sizeof(Counted<Totals<Float64Sum<RealOf<T>>, kPointColumns>>),
                  static_cast<int>(means.columns)),
        plan.layout, means, centering);
  });
}

}  // namespace reduce::cuda
