// The mean and the covariance of short groups of points, in one kernel. A team takes all outputs of
// a group, and most often reads its rows once.
#include "cuda/kernels/team_layout.cuh"
#include "cuda/read/points.cuh"

namespace reduce::cuda {
namespace {

constexpr int kColumns = kPointColumns;
constexpr int kProducts = OuterTerm::outputs(kColumns);
using Center = Pack<double, kColumns>;

// A Interval serves for narrow values with results of their type. The products then lie within
// 2^±600, so it neither overflows nor underflows. Larger totals leave room for fewer rows.
template <class Total>
constexpr bool kIsInterval = std::is_same_v<Total, Interval<double>>;
template <class T, class Total>
using PointsFor = OwnPoints<T, kIsInterval<Total> ? kRowsPerLane : kRowsPerLane / 2>;

// What lay_out_teams() asks of a reader.
struct StandInReader {
  using Term = double;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kRowsPerLane;
};

// What the lanes of a team all know.
struct Group {
  int number;
  int begin;
  int rows;
  int lanes;
  int kept;
  bool stores;  // this lane
};

// Returns a bit for each product that is left undecided.
template <class T, class Total>
__device__ __forceinline__ unsigned store_products(const Job& job, const Group& group,
                                                   PointsFor<T, Total>& points, bool is_again,
                                                   const Center& center) {
  Totals<Total, kProducts> totals;
  points.for_each(is_again, [&](const auto& point) {
    const Center offset = Center::of([&](int c) { return as_double(point[c]) - center[c]; });
#pragma unroll
    for (int first = 0, k = 0; first < kColumns; ++first) {
#pragma unroll
      for (int second = 0; second <= first; ++second)
        totals.slot[k++].add(offset[first] * offset[second]);
    }
  });
  merge_in_team(group.lanes, totals);
  if (!group.stores) return 0;
  const auto columns = static_cast<int>(job.columns);
  const DType dtype = kIsInterval<Total> ? kDTypeOf<T> : job.result_dtype;
  void* matrix =
      static_cast<char*>(job.result) + int64_t{group.number} * (columns * columns * size_of(dtype));
  const SmallCount divisor = job.small_divisor_for(group.kept);
  const bool fills = job.divisor_for(group.kept) <= 0;
  unsigned undecided = 0;
#pragma unroll
  for (int first = 0, k = 0; first < kColumns; ++first) {
#pragma unroll
    for (int second = 0; second <= first; ++second, ++k) {
      if (first >= columns) continue;
      const Rounded rounded =
          fills ? Rounded{job.fill, true} : try_round(totals.slot[k], divisor, dtype);
      undecided |= rounded.decided ? 0U : 1U << k;
      store_as(dtype, matrix, first * columns + second, rounded.bits);
      if (first != second) store_as(dtype, matrix, second * columns + first, rounded.bits);
    }
  }
  return undecided;
}

// On a lattice, most products cancel to zero, which no interval of rounded sums decides.
template <class T>
__device__ __noinline__ unsigned store_products_with_errors(const Job& job, Group group,
                                                            Center center) {
  PointsFor<T, CompensatedSum<double>> points(job, group.number, group.begin, group.rows,
                                              group.lanes);
  return store_products<T, CompensatedSum<double>>(job, group, points, /*is_again=*/false, center);
}

// Stores the means, and says whether they and the center are decided.
template <class T, class Total, class Sum>
__device__ __forceinline__ bool store_means(const Job& job, const Group& group,
                                            const Totals<Sum, kColumns>& sums, Center& center) {
  const auto columns = static_cast<int>(job.columns);
  const DType dtype = kIsInterval<Total> ? kDTypeOf<T> : job.result_dtype;
  const SmallCount divisor = job.small_divisor_for(group.kept);
  bool is_decided = true;
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    const Sum& sum = sums.slot[c];
    uint64_t bits = 0;
    if constexpr (std::is_same_v<Sum, Interval<double>>) {
      // Only an exact sum decides a float64. By SmallCount's proof, that may be rounded again.
      is_decided &= !(sum.low < sum.high);
      center.element[c] = (sum.high + 0.0) / divisor.value();
      bits = round_to(center[c], dtype);
    } else {
      const Rounded precise = try_round(sum, divisor, DType::kFloat64);
      const Rounded mean = dtype == DType::kFloat64 ? precise : try_round(sum, divisor, dtype);
      is_decided &= precise.decided && mean.decided;
      center.element[c] = std::bit_cast<double>(precise.bits);
      bits = mean.bits;
    }
    if (group.stores && c < columns)
      store_as(dtype, job.result, int64_t{group.number} * columns + c,
               job.or_fill(group.kept, bits));
  }
  if constexpr (std::is_same_v<Sum, Interval<double>>) return is_decided;
  // Each lane has rounded the center for itself. Near overflow, a two_sum() may fail in only some.
  IntegerSum<int> undecided{is_decided ? 0 : 1};
  merge_in_team(group.lanes, undecided);
  return undecided.sum == 0;
}

// The warp does what is `undecided` as any other job, for which the center must be in memory.
__device__ __noinline__ void help_covariances(const TeamLayout& layout, const Job& means,
                                              const Job& products, unsigned undecided) {
  const auto columns = static_cast<int>(means.columns);
  help_teams<TermReader<ValueTerm, 1>, Combine::kExactSum>(
      means, layout, thread_in_grid(), columns, undecided != 0 ? (1U << columns) - 1 : 0);
  __syncwarp();
  help_teams<TermReader<OuterTerm, 1>, Combine::kExactSum>(products, layout, thread_in_grid(),
                                                           kProducts, undecided);
}

template <class T, class Total>
__global__ void __maxnreg__(kIsInterval<Total> ? kPointTeamRegisters : 2 * kTeamRegisters)
    find_covariances(const __grid_constant__ TeamLayout layout, const __grid_constant__ Job means,
                     const __grid_constant__ Job products) {
  let_successor_start();
  if (means.values.gather.checks_unread) check_unread_gather(means);
  const TeamWork work(layout, means);
  const int lanes = 1 << layout.lanes_log2;
  const bool is_first = work.stores && (thread_in_block() & (lanes - 1)) == 0;
  PointsFor<T, Total> points(means, work.group, work.begin, work.count, lanes);
  Totals<Float64Sum<RealOf<T>>, kColumns> sums;
  IntegerSum<int> kept;
  points.for_each(/*is_again=*/false, [&](const auto& point) {
    kept.add(1);
#pragma unroll
    for (int c = 0; c < kColumns; ++c) sums.slot[c].add(as_double(point[c]));
  });
  merge_in_team(lanes, sums, kept);

  const Group group{work.group, work.begin, work.count, lanes, kept.sum, is_first && work.fits};
  Center center;
  const bool is_decided = store_means<T, Total>(means, group, sums, center) && work.fits;
  unsigned undecided = store_products<T, Total>(products, group, points, /*is_again=*/true, center);
  if constexpr (kIsInterval<Total>) {
    if (any_in_warp_or_team(lanes, undecided != 0))
      undecided = store_products_with_errors<T>(products, group, center);
  }
  if (is_first && !is_decided) undecided = (1U << OuterTerm::outputs(means.columns)) - 1;
  if (__any_sync(kWholeWarp, undecided != 0)) help_covariances(layout, means, products, undecided);
}

}  // namespace

void reduce_by_covariance_teams(Context& context, const Job& means, const Job& products) {
  auto [layout, shape] = lay_out_teams<StandInReader, Combine::kExactSum>(
      context, means, kPointTeamLanes, kPointTeamLanes);
  shape.shared_bytes = shape.threads / kWarp * sizeof(ExactRoom<double>);
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    if constexpr (sizeof(T) < 8) {
      if (means.result_dtype == kDTypeOf<T>)
        return launch(context, find_covariances<T, Interval<double>>, shape, layout, means,
                      products);
    }
    launch(context, find_covariances<T, CompensatedSum<double>>, shape, layout, means, products);
  });
}

}  // namespace reduce::cuda
