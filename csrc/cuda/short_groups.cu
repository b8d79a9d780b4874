// Short groups of any job: one team for each output of each group.
#include "cuda/team_plan.cuh"

namespace reduce::cuda {
namespace {

// Teams check the entries of `order` that they read, and this checks the others.
__device__ __noinline__ void check_unread_order(const Job& job) {
  const RowRange used{job.offsets[0], job.offsets[job.groups]};
  if (!job.holds(used)) return fail_on_rows(job);
  check_order_outside(job, used);
}

template <class Reader, Combine kHow>
__global__ void __maxnreg__(kTeamRegisters)
    reduce_by_teams(const __grid_constant__ Job job, const __grid_constant__ TeamPlan plan) {
  let_successor_start();
  if (job.is_already_done()) return;
  if (job.checks_order) check_unread_order(job);
  const int lanes = 1 << plan.lanes_log2;
  Unit unit = plan.unit_of_thread(thread_in_grid());
  const bool has_group = unit.group < job.groups;
  unit.group = has_group ? unit.group : 0;
  RowRange rows = checked_rows(job, unit.group);
  const bool fits = rows.size() <= plan.team_rows;
  const bool stores =
      has_group && rows.size() < plan.long_rows && (thread_in_block() & (lanes - 1)) == 0;
  if (!has_group || !fits) rows.end = rows.begin;

  Team<Reader, kHow> team;
  team.reduce(Reader(job, unit), rows, lanes);
  const bool undone = stores && !(fits && team.try_store(job, unit));
  if (__any_sync(kWholeWarp, undone)) help_teams<Reader, kHow>(job, plan, 1, undone ? 1 : 0);
}

}  // namespace

void reduce_short_groups(Context& context, const Job& job) {
  with_reader<1>(job, [&](auto reader, auto how) {
    using Reader = typename decltype(reader)::type;
    const auto [plan, shape] = plan_teams<Reader, decltype(how)::value>(context, job);
    launch(context, reduce_by_teams<Reader, decltype(how)::value>, shape, job, plan);
  });
}

}  // namespace reduce::cuda
