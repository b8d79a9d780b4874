// Short groups of any job: one team for each output of each group.
#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {
namespace {

// Teams check the entries of the gather that they read, and this checks the others.
__device__ __noinline__ void check_unread_gather(const Job& job) {
  const RowRange used{job.list[0], job.list[job.groups]};
  if (!job.holds(used)) return fail_on_rows(job);
  check_gather_outside(job, used);
}

template <class Reader, Combine kHow>
__global__ void __maxnreg__(kTeamRegisters)
    reduce_units(const __grid_constant__ Job job, const __grid_constant__ TeamLayout layout) {
  let_successor_start();
  if (layout.only_if.is_already_done()) return;
  if (job.values.gather.is_given) check_unread_gather(job);
  const int lanes = 1 << layout.lanes_log2;
  Unit unit = layout.unit_of_thread(thread_in_grid());
  const bool has_group = unit.group < job.groups;
  unit.group = has_group ? unit.group : 0;
  RowRange rows = checked_rows(job, unit.group);
  const bool fits = rows.size() <= layout.team_rows;
  const bool stores =
      has_group && rows.size() < layout.long_rows && (thread_in_block() & (lanes - 1)) == 0;
  if (!has_group || !fits) rows.end = rows.begin;

  Team<Reader, kHow> team;
  team.reduce(Reader(job, unit), rows, lanes);
  const bool undone = stores && !(fits && team.try_store(job, unit));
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
