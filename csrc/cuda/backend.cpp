// CUDA's part of core.h, and the launches of the kernels that the plan names.
#include "cuda/backend.h"

#include <array>

#include "cuda/check.h"

namespace reduce::cuda {

TestHooks test_hooks;

namespace {

// Asking the driver is slow, so each card is described once. Threads that make their first calls
// together may each ask, and they get equal answers.
const DeviceInfo& card_of(int device) {
  static std::array<std::atomic<const DeviceInfo*>, INT8_MAX + 1> cards;
  auto& card = cards.at(device);
  if (card == nullptr) card = new DeviceInfo(describe_device(device));
  return *card;
}

DeviceInfo as_forced(DeviceInfo device) {
  device.has_fast_float64 = test_hooks.forced_fast_float64.load().value_or(device.has_fast_float64);
  return device;
}

Path noted(Path path) {
  auto& scopes =
      test_hooks.scopes_taken[static_cast<int>(path.route)][static_cast<int>(path.loader)];
  const auto bit = static_cast<uint8_t>(1 << static_cast<int>(path.scope));
  // Reading first keeps the host's threads from all writing to one cache line in every call.
  if ((scopes & bit) == 0) scopes |= bit;
  return path;
}

}  // namespace

void run_task(BackendTask task, int device, cudaStream_t stream, Allocator allocate) {
  CudaBackend backend(stream, card_of(device), allocate);
  task(backend);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

// The first streams that ask get a number each, and keep it. The driver never reuses the identifier
// of a stream. Each card has its own memory for every number.
std::optional<int> Context::meeting() {
  static std::array<std::atomic<unsigned long long>, MeetingPolicy::kStreams> owners;
  if (meeting_ || is_capturing(stream_)) return meeting_;
  unsigned long long id = 0;
  check(cudaStreamGetId(stream_, &id));
  for (int number = 0; number < MeetingPolicy::kStreams && !meeting_; ++number) {
    // An owner is its stream's identifier plus one, so that 0 marks a free number.
    unsigned long long owner = owners[number];
    if (owner == 0) owners[number].compare_exchange_strong(owner, id + 1);
    if (owner == 0 || owner == id + 1) meeting_ = number;
  }
  return meeting_;
}

CudaBackend::CudaBackend(cudaStream_t stream, DeviceInfo device, Allocator allocate)
    : context_(stream, as_forced(device), allocate) {}

Plan CudaBackend::planned(const Job& job, Epilogue epilogue, OnlyIf only_if) {
  DeviceInfo device = context_.device();
  Plan plan = plan_for(job, device, {forced_, epilogue, only_if});
  // Only the calls that want a cluster or a meeting pay for asking what their stream allows.
  if (plan.path.scope == Scope::kCluster) {
    device.multiprocessors_for_clusters = multiprocessors_for_clusters(context_);
    plan = plan_for(job, device, {forced_, epilogue, only_if});
  }
  if (plan.path.scope == Scope::kMeeting && !context_.meeting()) {
    device.has_meeting = false;
    plan = plan_for(job, device, {forced_, epilogue, only_if});
  }
  noted(plan.path);
  noted(plan.long_groups);
  return plan;
}

void CudaBackend::follow(const Plan& plan, const Job& job) {
  const auto launch_short = [&] { launch_path(plan, job); };
  if (plan.long_groups) {
    reduce_in_fixed_point(context_, job, plan.long_groups, plan.only_if, std::ref(launch_short));
  } else {
    launch_short();
  }
  // After a sort, the job on the segments has found the ties and arg-extremes.
  if (plan.path.route == Route::kSort) return;
  const bool has_marked = plan.path.route == Route::kSegmentedExtremes;
  const int64_t marked_rows = has_marked ? plan.layout.long_rows - 1 : -1;
  if (job.ties) mark_other_ties(context_, job, marked_rows);
  if (job.arg_extremes) find_other_arg_extremes(context_, job, marked_rows);
}

void CudaBackend::launch_path(const Plan& plan, const Job& job) {
  switch (plan.path.route) {
    case Route::kCheckLists:
      return check_lists(context_, job);
    case Route::kMarkRows:
      return run(with_rows_marked(context_, job));
    case Route::kSort:
      return run(sorted_by_group(context_, job));
    case Route::kLoneRows: {
      int* is_crowded = context_.scratch<int>(1);
      const Job segments = sorted_by_group(context_, job, is_crowded);
      copy_lone_rows(context_, segments, is_crowded);
      return follow(planned(segments, Epilogue::kNone, {is_crowded}), segments);
    }
    case Route::kSegmented:
      return reduce_segmented(context_, plan, job);
    case Route::kSegmentedExtremes:
      return reduce_segmented_extremes(context_, plan, job);
    case Route::kFixedPoint:
      return reduce_in_fixed_point(context_, job, plan.path);
    case Route::kSharedScatter:
      return scatter_in_shared_memory(context_, job);
    case Route::kAtomicScatter:
      return job.combine == Combine::kExactSum ? scatter_sums_atomically(context_, job)
                                               : scatter_integers_atomically(context_, job);
    case Route::kMode:
      return find_modes(context_, job);
    default:
      return;
  }
}

void CudaBackend::run_covariance(const Job& means, const Outputs& matrices) {
  // The covariance route divides by a SmallCount, which the corrected count must therefore fit.
  const bool is_usual = magnitude_of(matrices.correction) < SmallCount::kLimit / 2;
  const Plan plan = planned(means, is_usual ? Epilogue::kCovariance : Epilogue::kNone);
  const Route route = plan.path.route;
  if (route == Route::kSort) return run_covariance(sorted_by_group(context_, means), matrices);
  if (route == Route::kMarkRows) return run_covariance(with_rows_marked(context_, means), matrices);
  const Job products = means.about_means(matrices);
  if (route != Route::kCovariance) {
    follow(plan, means);
    return run(products);
  }
  const auto launch_short = [&] { reduce_covariances(context_, plan, means, products); };
  if (!plan.long_groups) return launch_short();
  reduce_in_fixed_point(context_, means, plan.long_groups, {}, std::ref(launch_short));
  // This call takes scratch memory, so its first launch is not dependent, and waits for the means.
  reduce_in_fixed_point(context_, products,
                        noted(fixed_point_path(products, context_.device(), forced_)));
}

void CudaBackend::center(const Job& job, const Centering& centering) {
  const Job means =
      with_split_means(job, [&](int64_t count) { return context_.scratch<double>(count); });
  const Plan plan = planned(means, Epilogue::kCentering);
  if (plan.path.route == Route::kCenter) return reduce_and_center(context_, plan, means, centering);
  follow(plan, means);
  center_in_chunks(context_, means, centering);
}

void CudaBackend::mark_ties(const Job& job) { mark_other_ties(context_, job, -1); }

}  // namespace reduce::cuda
