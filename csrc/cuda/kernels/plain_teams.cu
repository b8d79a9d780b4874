// Short groups of a plain view. A thread here has so little to read that the general kernel's
// choices would cost the most.
#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {
namespace {

template <class T, int kSlots>
__device__ __forceinline__ void store_unit(void* results, int item,
                                           const uint64_t (&bits)[kSlots]) {
  using Bits = StoredBitsOf<T>;
  Vector<Bits, kSlots> unit;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) unit.element[slot] = static_cast<Bits>(bits[slot]);
  if (results != nullptr) static_cast<Vector<Bits, kSlots>*>(results)[item] = unit;
}

// Returns a bit for each output that is left open.
template <class T, int kSlots, class Total>
__device__ __forceinline__ unsigned store_totals(const Outputs& outputs, int item, int count,
                                                 const Total (&totals)[kSlots]) {
  uint64_t bits[kSlots];
  unsigned open = 0;
  if constexpr (std::is_same_v<Total, Extremes<BitsOf<T>>>) {
    uint64_t highest[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Ends ends = float_ends(totals[slot], kKindOf<T>);
      bits[slot] = outputs.or_fill(count, ends.lowest);
      highest[slot] = outputs.or_fill(count, ends.highest);
    }
    store_unit<T>(outputs.minimum, item, bits);
    store_unit<T>(outputs.maximum, item, highest);
  } else {
    const SmallCount divisor = outputs.small_divisor_for(count);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Rounded rounded = totals[slot].try_round(divisor, kKindOf<T>);
      bits[slot] = outputs.or_fill(count, rounded.bits);
      open |= rounded.decided ? 0U : 1U << slot;
    }
    store_unit<T>(outputs.result, item, bits);
  }
  return open;
}

template <class T, int kSlots, Combine kHow>
__global__ void __maxnreg__(sizeof(T) == 8 ? kTeamRegisters
                            : kSlots == 4  ? kQuadRegisters
                                           : kLeanRegisters)
    reduce_plain_units(const __grid_constant__ TeamLayout layout,
                       const __grid_constant__ PlainView view, const __grid_constant__ Job job) {
  let_successor_start();
  const int lanes = 1 << layout.lanes_log2;
  const auto item = static_cast<int>((blockIdx.x * blockDim.x + threadIdx.x) >> layout.lanes_log2);
  const auto group = static_cast<int>(layout.units.quotient(static_cast<unsigned>(item)));
  const int unit = item - group * static_cast<int>(layout.units.value);
  bool stores = group < static_cast<int>(view.groups);
  bool fits = stores;
  int begin = 0;
  auto count = static_cast<int>(view.rows);
  if (stores && view.list) {
    const RowRange rows = view.rows_of(group);
    begin = static_cast<int>(rows.begin);
    count = static_cast<int>(rows.size());
    // help_teams() reports a bad range.
    fits = view.holds(rows) && count <= layout.team_rows;
    stores = !view.holds(rows) || count < layout.long_rows;
  }
  if (!fits) begin = count = 0;

  Team<PlainReader<T, kSlots>, kHow> team;
  team.reduce({view, fits ? group : 0, unit * kSlots}, {begin, begin + count}, lanes);
  unsigned undone = 0;
  if (stores && (thread_in_block() & (lanes - 1)) == 0)
    undone = fits ? store_totals<T>(view.outputs, item, count, team.totals()) : (1U << kSlots) - 1;
  if (__any_sync(kWholeWarp, undone != 0))
    help_teams<ValueReader<T, 1>, kHow>(job, layout, kSlots, undone);
}

template <class T, int kSlots, Combine kHow>
void run(Context& context, const Job& job) {
  const auto [layout, shape] = lay_out_teams<PlainReader<T, kSlots>, kHow>(context, job);
  launch(context, reduce_plain_units<T, kSlots, kHow>, shape, layout, *plain_view(job), job);
}

}  // namespace

void reduce_by_plain_teams(Context& context, const Job& job, bool by_quads) {
  with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
    if constexpr (sizeof(T) < 8) {
      if (by_quads) return run<T, 4, decltype(how)::value>(context, job);
    }
    run<T, 1, decltype(how)::value>(context, job);
  });
}

}  // namespace reduce::cuda
