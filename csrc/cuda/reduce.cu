// Sends a job's groups to the kernels for their lengths: short, medium or long.
#include <array>
#include <atomic>

#include "cuda/batch.cuh"
#include "cuda/plans.h"
#include "job/terms.h"

namespace reduce::cuda {
namespace {

// Each thread of a row checks all of it, which is quadratic in its width.
constexpr int64_t kMaxColumnsCheckedInPlace = 16;

// One warp for each row.
__global__ void mark_kept_rows(const __grid_constant__ Job job, uint8_t* kept) {
  const int64_t number = thread_in_grid() / kWarp;
  if (number >= job.groups * job.rows) return;
  const int64_t group = number / job.rows;
  const int64_t row = number % job.rows;
  bool keep = mask_keeps(job, group, row);
  for (int64_t column = lane_in_warp(); column < job.columns; column += kWarp) {
    keep &= is_finite(value_at(job, group, row, column));
  }
  keep = __all_sync(kWholeWarp, keep) != 0;
  if (lane_in_warp() == 0) kept[number] = keep ? 1 : 0;
}

Job with_finite_rows_as_mask(Context& context, Job job) {
  auto* kept = context.scratch<uint8_t>(job.groups * job.rows);
  launch(context, mark_kept_rows, one_thread_each(job.groups * job.rows * kWarp), job, kept);
  job.mask = {kept, Kind::kBool, 1, job.rows};
  job.skip_nonfinite = false;
  return job;
}

// For a job with no result, whose lists no other kernel reads.
__global__ void check_lists(const __grid_constant__ Job job) {
  if (job.offsets && !job.holds({job.offsets[0], job.offsets[0]})) fail_on_rows(job);
  for (int64_t group = thread_in_grid(); group < job.groups; group += threads_in_grid())
    checked_rows(job, group);
  if (job.checks_order) check_order_outside(job, {0, 0});
}

bool has_short_groups(const Context& context, const Job& job) {
  if (job.operation == Operation::kState) return false;
  const bool lone = job.groups * job.outputs() <= context.multiprocessors() / 4;
  const bool many_small =
      job.groups >= 2 * context.multiprocessors() && job.rows * job.columns <= kLoneShortRows;
  return job.offsets || job.rows <= (lone || many_small ? kLoneShortRows : kShortRows);
}

}  // namespace

bool has_overlap_instructions(const Context& context) {
  constexpr int kHopper = 9;
  if (context.device().major < kHopper) return false;
  // Code for an older architecture may be running here, compiled from its PTX.
  static std::array<std::atomic<int>, 256> compiled_for{};
  std::atomic<int>& known = compiled_for.at(context.device().major * 10 + context.device().minor);
  if (known == 0) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, mark_kept_rows));
    known = attributes.ptxVersion;
  }
  return known >= kHopper * 10;
}

void CudaBackend::reduce(const Job& job) {
  if (!job.has_results()) {
    if (job.offsets || job.lengths)
      launch(context_, check_lists, one_wave(context_, 1 + job.groups + job.rows), job);
    return;
  }
  if (job.skip_nonfinite && job.columns > kMaxColumnsCheckedInPlace) {
    return reduce(with_finite_rows_as_mask(context_, job));
  }
  if (!has_short_groups(context_, job)) {
    if (!try_reduce_medium_groups(context_, job)) reduce_long_groups(context_, job);
    return;
  }
  const auto launch_short = [&] {
    if (!try_reduce_short_plain(context_, job)) reduce_short_groups(context_, job);
  };
  if (!job.offsets || probes_for(job).count == 0) return launch_short();
  reduce_long_groups(context_, job, launch_short);
}

}  // namespace reduce::cuda
