// Short groups of a strided view. A thread here has so little to read that the general kernel's
// choices would cost the most.
#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {
namespace {

template <class T, int kSlots, Combine kHow, class Sum>
__global__ void __maxnreg__(sizeof(T) == 8 ? kTeamRegisters
                            : kSlots == 4  ? kQuadRegisters
                                           : kLeanRegisters)
    reduce_strided_units(const __grid_constant__ TeamLayout layout,
                         const __grid_constant__ StridedView view,
                         const __grid_constant__ Job job) {
  let_successor_start();
  const int lanes = 1 << layout.lanes_log2;
  const TeamWork work(layout, view);
  Team<StridedReader<T, kSlots>, kHow, Sum> team;
  team.reduce({view, work.fits ? work.group : 0, work.unit * kSlots},
              {work.begin, work.begin + work.count}, lanes);
  unsigned undone = 0;
  if (work.stores && (thread_in_block() & (lanes - 1)) == 0)
    undone = work.fits ? store_totals<T>(view.outputs, work.item, work.count, team.totals())
                       : (1U << kSlots) - 1;
  if (__any_sync(kWholeWarp, undone != 0))
    help_teams<ValueReader<T, 1>, kHow>(job, layout, thread_in_grid(), kSlots, undone);
}

template <class T, int kSlots, Combine kHow>
void run(Context& context, const Job& job) {
  const auto [layout, shape] = lay_out_teams<StridedReader<T, kSlots>, kHow>(context, job);
  with_sum_type<RealOf<T>, kHow>(context, job, [&, layout = layout, shape = shape](auto sum) {
    launch(context, reduce_strided_units<T, kSlots, kHow, decltype(sum)>, shape, layout,
           *strided_view(job), job);
  });
}

}  // namespace

void reduce_by_strided_teams(Context& context, const Job& job, bool by_quads) {
  with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
    if constexpr (sizeof(T) < 8) {
      if (by_quads) return run<T, 4, decltype(how)::value>(context, job);
    }
    run<T, 1, decltype(how)::value>(context, job);
  });
}

}  // namespace reduce::cuda
