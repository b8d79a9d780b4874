// Moves clouds to their centroids, and scales them by their radii. A team takes a short cloud
// through all steps in one launch, and reads it again from the cache. Other clouds get their means
// as any job does, and are then cut into stretches of rows: one launch measures those, and one
// writes them.
#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {
namespace {

// What a team's lane does to some rows of one cloud.
template <class T>
class Stretch {
 public:
  // `rows` are far fewer than 2^31.
  __device__ __forceinline__ Stretch(const Job& job, const Centering& centering, int64_t group,
                                     RowRange rows, int lanes)
      : job_(job),
        centering_(centering),
        group_(group),
        first_(rows.begin),
        rows_(static_cast<int>(rows.size())),
        // The kernel that finds the mean reports a bad length.
        length_(static_cast<int>(
            max<int64_t>(min(checked_rows<false>(job, group).end, rows.end) - rows.begin, 0))),
        lane_(thread_in_block() & (lanes - 1)),
        lanes_(lanes),
        values_(start_in<T>(job.values, group) + rows.begin * job.values.row_stride),
        means_(means_of<T>(job, group)) {}

  __device__ __forceinline__ DistanceKey measure() const {
#pragma unroll 1
    for (bool may_overflow = false;; may_overflow = true) {
      DistanceKey farthest;
      for_each_distance(may_overflow,
                        [&](int /*row*/, DistanceKey distance) { farthest.merge(distance); });
      if (may_overflow || !farthest.is_nan()) return farthest;
    }
  }

  __device__ __forceinline__ void write(DistanceKey farthest) const {
    const T radius = farthest.radius<T>();
    if (first_ == 0 && lane_ == 0) centering_.store_radius(group_, radius, farthest);
    T* points = static_cast<T*>(centering_.points) + (group_ * job_.rows + first_) * job_.columns;
    if (std::isinf(as_real(radius))) {
      move_far(points, farthest);
    } else if (has_whole_packs(points)) {
      move_packs(points, as_real(radius));
    } else if (job_.columns == 3) {
      move(points, std::integral_constant<int, 3>{}, as_real(radius));
    } else {
      move(points, job_.columns, as_real(radius));
    }
    if (centering_.farthest == nullptr) return;
    uint8_t* marks = centering_.farthest + group_ * job_.rows + first_;
    for (int row = lane_; row < rows_; row += lanes_) marks[row] = 0;
    for_each_distance(farthest.may_have_overflowed<T>(), [&](int row, DistanceKey distance) {
      if (distance.bits == farthest.bits) marks[row] = 1;
    });
  }

 private:
  __device__ __forceinline__ bool keeps(int row) const {
    return row < length_ && (!job_.mask || job_.mask_at(group_, first_ + row));
  }

  __device__ __forceinline__ T at(int row, int64_t column) const {
    return values_[row * job_.values.row_stride + column * job_.values.column_stride];
  }

  // For the lane's kept rows. Without `may_overflow`, a point whose squares overflow may get the
  // distance key of a NaN, which spares the usual case registers.
  template <class Visit>
  __device__ __forceinline__ void for_each_distance(bool may_overflow, const Visit& visit) const {
    if (job_.columns != 3 || length_ == 0 || may_overflow) {
      for (int row = lane_; row < length_; row += lanes_) {
        const auto offset = [&](int64_t c) { return centered(at(row, c), means_[c]); };
        const auto far = [&](int64_t c) { return far_offset(at(row, c), means_[c]); };
        if (keeps(row)) visit(row, DistanceKey::of_row<T>(job_.columns, offset, far));
      }
      return;
    }
    const auto means = Pack<MeanOf<T>, 3>::load(means_, 1);
#pragma unroll 1
    for (int first = lane_; first < length_; first += kCenteredRows * lanes_) {
      Pack<T, 3> point[kCenteredRows] = {};
      bool is_kept[kCenteredRows];
#pragma unroll
      for (int i = 0; i < kCenteredRows; ++i) {
        const int row = first + i * lanes_;
        if (row < length_) point[i] = Pack<T, 3>::of([&](int c) { return at(row, c); });
        is_kept[i] = keeps(row);
      }
#pragma unroll
      for (int i = 0; i < kCenteredRows; ++i) {
        const int row = first + i * lanes_;
        const auto offset = [&](int64_t c) { return centered(point[i][c], means[c]); };
        if (is_kept[i])
          visit(row, DistanceKey::of_near_row<T>(std::integral_constant<int, 3>{}, offset));
      }
    }
  }

  static constexpr int kPack = 16 / sizeof(T);

  // Of points that lie back to back, with no mask.
  __device__ __forceinline__ bool has_whole_packs(const T* points) const {
    const auto addresses =
        reinterpret_cast<uintptr_t>(points) | reinterpret_cast<uintptr_t>(values_);
    return job_.columns == 3 && job_.values.row_stride == 3 && job_.values.column_stride == 1 &&
           !job_.mask && addresses % 16 == 0 && rows_ % kPack == 0;
  }

  __device__ __forceinline__ void move_packs(T* points, RealOf<T> radius) const {
    using Values = Pack<T, kPack>;
    const int packs = rows_ * 3 / kPack;
    const auto means = Pack<MeanOf<T>, 3>::load(means_, 1);
#pragma unroll 1
    for (int first = lane_; first < packs; first += kCenteredPacks * lanes_) {
      Values values[kCenteredPacks] = {};
#pragma unroll
      for (int i = 0; i < kCenteredPacks; ++i) {
        if (first + i * lanes_ < packs)
          values[i] = reinterpret_cast<const Values*>(values_)[first + i * lanes_];
      }
#pragma unroll
      for (int i = 0; i < kCenteredPacks; ++i) {
        const int element = (first + i * lanes_) * kPack;
        if (element >= rows_ * 3) break;
        const int column = element % 3;
        const auto turned = Pack<MeanOf<T>, 3>::of([&](int k) {
          return column == 0 ? means[k] : column == 1 ? means[(k + 1) % 3] : means[(k + 2) % 3];
        });
        Values::of([&](int k) {
          return element + k < 3 * length_ ? moved(values[i][k], turned[k % 3], radius)
                                           : values[i][k];
        }).store(points + element);
      }
    }
  }

  // Lanes lie along the result's elements, so that its stores coalesce.
  template <class Count>
  __device__ __forceinline__ void move(T* points, Count columns, RealOf<T> radius) const {
    using Number = decltype(+columns);
    struct Place {
      int row;
      Number column;
    };
    const int width = static_cast<int>(min<Number>(Number{columns}, lanes_ + 1));
    const Place step{lanes_ / width, lanes_ % width};
    Place next{lane_ / width, lane_ % width};
#pragma unroll 1
    for (points += lane_; next.row < rows_; points += kCenteredElements * lanes_) {
      Place place[kCenteredElements];
      T value[kCenteredElements] = {};
#pragma unroll
      for (int i = 0; i < kCenteredElements; ++i) {
        place[i] = next;
        if (next.row < rows_) value[i] = at(next.row, next.column);
        next = {next.row + step.row, next.column + step.column};
        if (next.column >= columns) next = {next.row + 1, next.column - columns};
      }
#pragma unroll
      for (int i = 0; i < kCenteredElements; ++i) {
        if (place[i].row >= rows_) break;
        points[i * lanes_] =
            keeps(place[i].row) ? moved(value[i], means_[place[i].column], radius) : value[i];
      }
    }
  }

  __device__ __forceinline__ void move_far(T* points, DistanceKey farthest) const {
#pragma unroll 1
    for (int64_t element = lane_; element < rows_ * job_.columns; element += lanes_) {
      const auto row = static_cast<int>(element / job_.columns);
      const int64_t column = element % job_.columns;
      const T value = at(row, column);
      points[element] = keeps(row) ? moved_far(value, means_[column], farthest) : value;
    }
  }

  const Job& job_;
  const Centering& centering_;
  int64_t group_;
  int64_t first_;
  int rows_;
  int length_;
  int lane_;
  int lanes_;
  const T* values_;
  const MeanOf<T>* means_;
};

// Stores one column's mean in each form that the job wants, and says whether it is decided.
template <class T>
__device__ __forceinline__ bool try_store_mean(const Job& job, int64_t place, int count,
                                               SmallCount divisor,
                                               const Float64Sum<RealOf<T>>& sum) {
  if constexpr (sizeof(T) == 8) {
    const Rounded mean = try_round(sum, divisor, DType::kFloat64);
    store_as(DType::kFloat64, job.result, place, job.or_fill(count, mean.bits));
    return mean.decided;
  } else {
    // Only an exact sum decides a float64 mean. A tie t has 54 bits and the sum 53, so the sum is a
    // last place of t or more from t * count. With a count under 2^28, the quotient then lies 2^-82
    // of itself or more from t. So the close quotient, good to 100 bits, rounds as the true one
    // does, and by SmallCount's proof it may be rounded again. No point reads an empty cloud's
    // mean.
    const double mean = divisor.divide_closely(sum.high + 0.0);
    store_as(kDTypeOf<T>, job.result, place, job.or_fill(count, round_to(mean, kDTypeOf<T>)));
    store_as(DType::kFloat64, job.precise_result, place,
             std::bit_cast<uint64_t>(SplitMean<float>::of(mean)));
    return !(sum.low < sum.high);  // A NaN is decided too.
  }
}

template <class T>
__global__ void __maxnreg__(kTeamRegisters)
    center_short_clouds(const __grid_constant__ TeamLayout layout, const __grid_constant__ Job job,
                        const __grid_constant__ Centering centering) {
  const int lanes = 1 << layout.lanes_log2;
  const GroupWork work(layout, job, {thread_in_grid() >> layout.lanes_log2});
  unsigned undecided = 0;
  for (int first = 0; first < job.columns; first += kPointColumns) {
    Team<ValueReader<T, kPointColumns>, Combine::kExactSum> team;
    team.reduce({job, {work.unit.group, first / kPointColumns, false}}, work.rows, lanes);
    const SmallCount divisor = job.small_divisor_for(team.count());
#pragma unroll
    for (int slot = 0; slot < kPointColumns; ++slot) {
      if (!work.stores || first + slot >= job.columns) break;
      const int64_t place = work.unit.group * job.columns + first + slot;
      if (!try_store_mean<T>(job, place, team.count(), divisor, team.totals()[slot]))
        undecided |= 1U << (first + slot);
    }
    sync_team(lanes);
  }
  if constexpr (sizeof(T) < 8) {
    const bool retries = any_in_warp_or_team(lanes, undecided != 0);
    for (int column = 0; retries && column < job.columns; ++column) {
      const bool is_undecided = (undecided >> column & 1) != 0;
      if (decided_with_errors<T>(job, {work.unit.group, column, false}, work.rows, lanes,
                                 is_undecided))
        undecided ^= 1U << column;
    }
  }
  if (__any_sync(kWholeWarp, undecided != 0))
    help_teams<ValueReader<T, 1>, Combine::kExactSum>(job, layout, thread_in_grid(),
                                                      kMaxCenteredColumns, undecided);
  sync_team(lanes);

  const Stretch<T> cloud(job, centering, work.unit.group, {0, work.fits ? job.rows : 0}, lanes);
  DistanceKey farthest;
  if (centering.radii != nullptr) {
    farthest = cloud.measure();
    merge_in_team(lanes, farthest);
  }
  if (work.fits) cloud.write(farthest);
}

struct Stretches {
  FastDivisor<int64_t> in_cloud;
  int64_t rows;  // of each
  int lanes_log2;
  unsigned long long* distances;  // of each cloud, if it has a radius
};

// Measuring goes backwards, since the cache still holds what the launch before read last.
template <class T, bool kWrites>
__global__ void __launch_bounds__(kSimpleThreads,
                                  kWrites ? kMovingBlocksPerSm : kMeasuringBlocksPerSm)
    center_stretches(const __grid_constant__ Stretches stretches, const __grid_constant__ Job job,
                     const __grid_constant__ Centering centering) {
  const int lanes = 1 << stretches.lanes_log2;
  const int64_t block = kWrites ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int64_t number = (block * blockDim.x + threadIdx.x) >> stretches.lanes_log2;
  const bool is_present = stretches.in_cloud.quotient(number) < job.groups;
  const int64_t group = is_present ? stretches.in_cloud.quotient(number) : 0;
  const int64_t first = stretches.in_cloud.remainder(number) * stretches.rows;
  const Stretch<T> stretch(job, centering, group,
                           {first, is_present ? min(job.rows, first + stretches.rows) : first},
                           lanes);
  if constexpr (kWrites) {
    if (is_present)
      stretch.write({stretches.distances != nullptr ? stretches.distances[group] : 0});
  } else {
    DistanceKey farthest = stretch.measure();
    merge_in_team(lanes, farthest);
    if ((thread_in_block() & (lanes - 1)) == 0 &&
        farthest.bits > __ldcg(stretches.distances + group))
      atomicMax(stretches.distances + group, farthest.bits);
  }
}

}  // namespace

void center_by_teams(Context& context, const Job& means, const Centering& centering) {
  static_assert(kMaxCenteredColumns <= kWarp, "a lane keeps a bit for each open column");
  Job unit = means;
  unit.columns = 1;  // One team takes them all.
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    const auto [layout, shape] =
        lay_out_teams<ValueReader<T, kPointColumns>, Combine::kExactSum>(context, unit);
    launch(context, center_short_clouds<T>, shape, layout, means, centering);
  });
}

void center_by_stretches(Context& context, const Job& means, const Centering& centering) {
  unsigned long long* distances = centering.radii != nullptr
                                      ? cleared_scratch<unsigned long long>(context, means.groups)
                                      : nullptr;
  const auto run = [&](auto kernel, int64_t rows, int64_t bundles) {
    const int lanes_log2 = bit_width(std::clamp<int64_t>(bundles, 1, kSimpleThreads)) - 1;
    const int64_t count = max<int64_t>(ceil_div(means.rows, rows), 1);
    const int64_t all_threads = means.groups * count << lanes_log2;
    // Few threads take small blocks, to reach more multiprocessors.
    const bool are_few = all_threads < context.multiprocessors() * kSimpleThreads;
    const int threads = are_few ? max(1 << lanes_log2, kWarp) : kSimpleThreads;
    launch(context, kernel, {ceil_div(all_threads, threads), threads},
           Stretches{FastDivisor<int64_t>(count), rows, lanes_log2, distances}, means, centering);
  };
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    const int64_t rows = max<int64_t>(kStretchElements / max<int64_t>(means.columns, 1), 1);
    // A row's squares are added in order, so one lane takes it however wide it is.
    const int64_t measured = max<int64_t>(rows, kWarp);
    if (distances != nullptr) {
      run(center_stretches<T, false>, measured,
          min(measured, means.rows) / (means.columns == 3 ? kCenteredRows : 1));
    }
    run(center_stretches<T, true>, rows,
        min(rows, means.rows) * means.columns / (2 * kCenteredElements));
  });
}

}  // namespace reduce::cuda
