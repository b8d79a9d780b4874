// Short groups of any job: one team for each output of each group.
#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {
namespace {

template <class Reader, Combine kHow>
__global__ void __maxnreg__(kTeamRegisters)
    reduce_units(const __grid_constant__ Job job, const __grid_constant__ TeamLayout layout) {
  let_successor_start();
  if (layout.only_if.is_already_done()) return;
  if (job.values.gather.is_given) check_unread_gather(job);
  const int lanes = 1 << layout.lanes_log2;
  const GroupWork work(layout, job, layout.unit_of_thread(thread_in_grid()));
  Team<Reader, kHow> team;
  team.reduce(Reader(job, work.unit), work.rows, lanes);
  const bool undone = work.stores && !(work.fits && team.try_store(job, work.unit));
  if (__any_sync(kWholeWarp, undone))
    help_teams<Reader, kHow>(job, layout, thread_in_grid(), 1, undone ? 1 : 0);
}

}  // namespace

void reduce_by_teams(Context& context, const Job& job) {
  with_reader<1>(job, [&](auto reader, auto how) {
    using Reader = typename decltype(reader)::type;
    const auto [layout, shape] = lay_out_teams<Reader, decltype(how)::value>(context, job);
    launch(context, reduce_units<Reader, decltype(how)::value>, shape, job, layout);
  });
}

}  // namespace reduce::cuda
