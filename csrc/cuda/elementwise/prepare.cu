// Kernels that reduce nothing: they check a job's lists, or mark its rows.
#include "cuda/device/index_checks.cuh"

namespace reduce::cuda {
namespace {

// 2^lanes_log2 lanes of a warp share each row.
__global__ void mark_kept_rows(const __grid_constant__ Job job, int lanes_log2, uint8_t* marks) {
  const int lanes = 1 << lanes_log2;
  const int lane = lane_in_warp() & (lanes - 1);
  const int64_t number = thread_in_grid() >> lanes_log2;
  const bool present = number < job.row_lists() * job.rows;
  const int64_t group = number < job.rows ? 0 : number / job.rows;
  const int64_t row = number - group * job.rows;
  // The kernel that reads the rows reports a bad length, or a bad entry of the gather.
  const bool in_group =
      present && (job.is_ragged() || row < checked_rows(job, group, /*reports=*/false).end);
  const auto finite = [&] {
    bool good = true;
    for (int64_t column = lane; column < job.columns; column += lanes)
      good &= is_finite(job.values.at(group, row, column));
    return good;
  };
  const bool kept = in_group && job.values.has_source(row) &&
                    job.kept(true, [&] { return job.mask_at(group, row); }, finite);
  const unsigned dropped = __ballot_sync(kWholeWarp, !kept) >> lane_in_warp();
  if (present && lane == 0) marks[number] = dropped << (kWarp - lanes) == 0 ? 1 : 0;
}

// For a job with no result, whose lists no other kernel reads.
__global__ void check_all_lists(const __grid_constant__ Job job) {
  if (job.is_ragged() && !job.holds({job.list[0], job.list[0]})) fail_on_rows(true);
  for (int64_t group = thread_in_grid(); group < job.groups; group += threads_in_grid())
    checked_rows(job, group);
  if (job.values.gather.checks_unread) check_gather(job);
}

}  // namespace

Job with_rows_marked(Context& context, Job job) {
  const int64_t rows = job.row_lists() * job.rows;
  const int lanes_log2 =
      bit_width(std::clamp<int64_t>(job.columns / MarkRowsPolicy::kColumnsPerLane, 1, kWarp)) - 1;
  auto* marks = context.scratch<uint8_t>(rows);
  launch(context, mark_kept_rows, one_thread_each(rows << lanes_log2), job, lanes_log2, marks);
  job.mask = {marks, DType::kBool, 1, job.is_ragged() ? 0 : job.rows};
  job.skip_nonfinite = false;
  return job;
}

void check_lists(Context& context, const Job& job) {
  launch(context, check_all_lists, one_wave(context, 1 + job.groups + job.rows), job);
}

DeviceInfo describe_device(int device) {
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device));
    return value;
  };
  // The card may be running the PTX of an older architecture, so ask about a kernel, not the card.
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, mark_kept_rows));
  return {
      .runs_hopper_code = code.ptxVersion >= 90,
      .has_fast_float64 = ask(cudaDevAttrSingleToDoublePrecisionPerfRatio) <= 2,
      .multiprocessors = ask(cudaDevAttrMultiProcessorCount),
      .threads_per_sm = ask(cudaDevAttrMaxThreadsPerMultiProcessor),
      .shared_bytes_per_sm = static_cast<size_t>(ask(cudaDevAttrMaxSharedMemoryPerMultiprocessor)),
      .reserved_bytes_per_block = static_cast<size_t>(ask(cudaDevAttrReservedSharedMemoryPerBlock)),
      .l2_bytes = ask(cudaDevAttrL2CacheSize)};
}

}  // namespace reduce::cuda
