// Short groups of the usual job: plain values, 32-bit offsets, and results of the input's type.
// A thread here has so little to read that the general kernel's choices would cost the most.
#include "cuda/team_plan.cuh"

namespace reduce::cuda {
namespace {

struct PlainLayout {
  int groups;
  int rows;
  int group_stride;
  int row_stride;
  int unit_stride;
};

template <class T, int kSlots>
__device__ __forceinline__ void store_unit(void* results, int item,
                                           const uint64_t (&bits)[kSlots]) {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, BitsOf<T>>;
  Vector<Bits, kSlots> unit;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) unit.element[slot] = static_cast<Bits>(bits[slot]);
  if (results != nullptr) static_cast<Vector<Bits, kSlots>*>(results)[item] = unit;
}

// Returns a bit for each output that is left open.
template <class T, int kSlots, class Total>
__device__ __forceinline__ unsigned store_totals(const Job& job, int item, int count,
                                                 const Total (&totals)[kSlots]) {
  uint64_t bits[kSlots];
  unsigned open = 0;
  if constexpr (std::is_same_v<Total, Extremes<BitsOf<T>>>) {
    uint64_t highest[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Ends ends = float_ends(totals[slot], kKindOf<T>);
      bits[slot] = count == 0 ? job.fill : ends.lowest;
      highest[slot] = count == 0 ? job.fill : ends.highest;
    }
    store_unit<T>(job.maximum.data, item, highest);
  } else {
    const SmallCount divisor(job.operation == Operation::kMean ? larger(count, 1) : 1);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Rounded rounded = totals[slot].try_round(divisor, kKindOf<T>);
      bits[slot] = count == 0 ? job.fill : rounded.bits;
      open |= rounded.decided ? 0U : 1U << slot;
    }
  }
  store_unit<T>(job.result.data, item, bits);
  return open;
}

template <class T, int kSlots, Combine kHow>
__global__ void __maxnreg__(sizeof(T) == 8 ? kTeamRegisters
                            : kSlots == 4  ? kQuadRegisters
                                           : kLeanRegisters)
    reduce_plain_by_teams(const __grid_constant__ Job job, const __grid_constant__ TeamPlan plan,
                          PlainLayout layout) {
  let_successor_start();
  const int lanes = 1 << plan.lanes_log2;
  const auto item = static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) >> plan.lanes_log2);
  const auto group = static_cast<int>(plan.units.quotient(static_cast<unsigned>(item)));
  const int unit = item - group * static_cast<int>(plan.units.value);
  bool stores = group < layout.groups;
  bool fits = stores;
  int begin = 0;
  int count = layout.rows;
  if (stores && (job.offsets || job.lengths)) {
    const RowRange rows = job.rows_of(group);
    begin = static_cast<int>(rows.begin);
    count = static_cast<int>(rows.size());
    // help_teams() reports a bad range.
    fits = job.holds(rows) && count <= plan.team_rows;
    stores = !job.holds(rows) || count < plan.long_rows;
  }
  if (!fits) begin = count = 0;

  const T* start = static_cast<const T*>(job.values.data) +
                   (fits ? group * layout.group_stride + unit * layout.unit_stride : 0);
  Team<PlainReader<T, kSlots>, kHow> team;
  team.reduce({start, layout.row_stride}, {begin, begin + count}, lanes);
  unsigned undone = 0;
  if (stores && (thread_in_block() & (lanes - 1)) == 0) {
    undone = fits ? store_totals<T>(job, item, count, team.totals()) : (1U << kSlots) - 1;
  }
  if (__any_sync(kWholeWarp, undone != 0))
    help_teams<ValueReader<T, 1>, kHow>(job, plan, kSlots, undone);
}

template <class T, int kSlots, Combine kHow>
bool try_with(Context& context, const Job& job) {
  const auto [plan, shape] = plan_teams<PlainReader<T, kSlots>, kHow>(context, job);
  const int64_t group_stride = job.offsets ? 0 : job.values.group_stride;
  // A lane steps past the last row before it stops.
  const int64_t rows = job.rows + (int64_t{16} << plan.lanes_log2);
  const int64_t reach =
      job.groups * group_stride + rows * job.values.row_stride + job.columns * job.column_stride;
  if (larger(larger(reach, rows), shape.blocks * shape.threads) > INT32_MAX) return false;
  const PlainLayout layout{static_cast<int>(job.groups), static_cast<int>(job.rows),
                           static_cast<int>(group_stride), static_cast<int>(job.values.row_stride),
                           static_cast<int>(kSlots * job.column_stride)};
  launch(context, reduce_plain_by_teams<T, kSlots, kHow>, shape, job, plan, layout);
  return true;
}

}  // namespace

bool try_reduce_short_plain(Context& context, const Job& job) {
  if (!job.is_usual()) return false;
  // Four columns to a thread need fewer instructions, but take longer when the device is idle.
  const int64_t elements = job.row_lists() * job.rows * job.columns;
  const bool by_quads = has_aligned_quads(job) && elements >= kMinQuadElements;
  return with_float_job(job, [&](auto zero, auto how) {
    using T = decltype(zero);
    if constexpr (sizeof(T) < 8) {
      if (by_quads) return try_with<T, 4, decltype(how)::value>(context, job);
    }
    return try_with<T, 1, decltype(how)::value>(context, job);
  });
}

}  // namespace reduce::cuda
