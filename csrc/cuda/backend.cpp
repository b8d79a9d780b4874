// Follows the plan.
#include "cuda/backend.h"

namespace reduce::cuda {

void CudaBackend::run(const Job& job) {
  const Plan plan = plan_for(job, context_.device(), forced_route);
  const unsigned routes =
      1U << static_cast<int>(plan.route) | 1U << static_cast<int>(plan.long_route);
  if ((routes & ~routes_taken) != 0) routes_taken |= routes;
  int64_t marked_rows = -1;
  const auto launch_short = [&] {
    if (plan.route != Route::kEndTeams) return follow(plan.route, job);
    marked_rows = reduce_by_end_teams(context_, job);
  };
  if (plan.long_route == Route::kNone) {
    launch_short();
  } else {
    reduce_by_blocks(context_, job, plan.long_route, std::ref(launch_short));
  }
  // A sort has handed these on to its segments.
  if (plan.route == Route::kSort) return;
  if (job.ties) mark_other_ties(context_, job, marked_rows);
  if (job.winners) find_other_winners(context_, job, marked_rows);
}

void CudaBackend::mark_ties(const Job& job) { mark_other_ties(context_, job, -1); }

void CudaBackend::follow(Route route, const Job& job) {
  switch (route) {
    case Route::kCheckLists:
      return check_lists(context_, job);
    case Route::kScatterBins:
      return scatter_to_bins(context_, job);
    case Route::kMarkRows:
      return run(with_rows_marked(context_, job));
    case Route::kScatterDigits: {
      auto* ranges = context_.scratch<float>(2 * job.columns);
      run({{{.groups = 1, .rows = job.rows}},
           job,
           {.combine = Combine::kExtremes, .minimum = ranges, .maximum = ranges + job.columns}});
      context_.only_if = scatter_digits(context_, job, ranges);
      follow(Route::kSort, job);
      context_.only_if = {};
      return;
    }
    case Route::kLoneRows: {
      int* is_crowded = context_.scratch<int>(1);
      const Job segments = sorted_by_group(context_, job, is_crowded);
      context_.only_if = copy_lone_rows(context_, segments, is_crowded);
      run(segments);
      context_.only_if = {};
      return;
    }
    case Route::kSort:
      return run(sorted_by_group(context_, job));
    case Route::kTeams:
      return reduce_by_teams(context_, job);
    case Route::kPlainTeams:
    case Route::kQuadTeams:
      return reduce_by_plain_teams(context_, job, route == Route::kQuadTeams);
    case Route::kListedTeams:
      return reduce_by_listed_teams(context_, job);
    case Route::kStrips:
      return reduce_by_strips(context_, job);
    case Route::kAxes:
      return reduce_by_axes(context_, job);
    default:
      return;
  }
}

}  // namespace reduce::cuda
