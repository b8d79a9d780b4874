// Follows the plan.
#include "cuda/backend.h"

namespace reduce::cuda {

Plan CudaBackend::planned(const Job& job, Epilogue epilogue) const {
  Plan plan = plan_for(job, context_.device(), forced_route, epilogue);
  // Only the calls that would launch a cluster pay for asking what their stream can run.
  if (plan.route == Route::kClusters) {
    DeviceInfo share = context_.device();
    share.multiprocessors_for_clusters = multiprocessors_for_clusters(context_);
    plan = plan_for(job, share, forced_route, epilogue);
  }
  const unsigned routes =
      1U << static_cast<int>(plan.route) | 1U << static_cast<int>(plan.long_route);
  if ((routes & ~routes_taken) != 0) routes_taken |= routes;
  return plan;
}

void CudaBackend::run(const Job& job) { run(job, planned(job)); }

void CudaBackend::run(const Job& job, Plan plan) {
  int64_t marked_rows = -1;
  const auto launch_short = [&] {
    if (plan.route != Route::kExtremeTeams) return follow(plan.route, job);
    marked_rows = reduce_by_extreme_teams(context_, job);
  };
  if (plan.long_route == Route::kNone) {
    launch_short();
  } else {
    reduce_by_blocks(context_, job, plan.long_route, std::ref(launch_short));
  }
  // A sort has handed these on to its segments.
  if (plan.route == Route::kSort) return;
  if (job.ties) mark_other_ties(context_, job, marked_rows);
  if (job.arg_extremes) find_other_arg_extremes(context_, job, marked_rows);
}

void CudaBackend::run_covariance(const Job& means, const Outputs& matrices) {
  // Covariance teams divide by a SmallCount.
  const bool is_usual = magnitude_of(matrices.correction) < SmallCount::kLimit / 2;
  const Plan plan = planned(means, is_usual ? Epilogue::kCovariance : Epilogue::kNone);
  if (plan.route == Route::kSort) return run_covariance(sorted_by_group(context_, means), matrices);
  if (plan.route == Route::kMarkRows)
    return run_covariance(with_rows_marked(context_, means), matrices);
  const Job products = means.about_means(matrices);
  if (plan.route != Route::kCovarianceTeams) {
    run(means, plan);
    return run(products);
  }
  const auto launch_short = [&] { reduce_by_covariance_teams(context_, means, products); };
  if (plan.long_route == Route::kNone) return launch_short();
  reduce_by_blocks(context_, means, plan.long_route, std::ref(launch_short));
  // Its scratch makes the first launch serial, which it must be to read the centers.
  reduce_by_blocks(context_, products, Route::kBlocks, [] {});
}

void CudaBackend::center(const Job& job, const Centering& centering) {
  const Job means =
      with_split_means(job, [&](int64_t count) { return context_.scratch<double>(count); });
  const Plan plan = planned(means, Epilogue::kCentering);
  if (plan.route == Route::kCenteringTeams) return center_by_teams(context_, means, centering);
  run(means, plan);
  center_by_stretches(context_, means, centering);
}

void CudaBackend::mark_ties(const Job& job) { mark_other_ties(context_, job, -1); }

void CudaBackend::follow(Route route, const Job& job) {
  switch (route) {
    case Route::kCheckLists:
      return check_lists(context_, job);
    case Route::kScatterBins:
      return scatter_to_bins(context_, job);
    case Route::kScatterExtremes:
      return scatter_extremes(context_, job);
    case Route::kModes:
      return find_modes(context_, job);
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
    case Route::kStridedTeams:
    case Route::kQuadTeams:
      return reduce_by_strided_teams(context_, job, route == Route::kQuadTeams);
    case Route::kGatheredTeams:
      return reduce_by_gathered_teams(context_, job);
    case Route::kClusters:
      return reduce_by_clusters(context_, job);
    case Route::kStrips:
      return reduce_by_strips(context_, job);
    case Route::kAxes:
      return reduce_by_axes(context_, job);
    default:
      return;
  }
}

}  // namespace reduce::cuda
