#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <memory>

#include "cuda/plan.h"
#include "job/backend.h"

namespace reduce::cuda {

// For tests: the route to force on every call, and a bit for each route that a call has taken.
inline std::atomic<Route> forced_route{Route::kNone};
inline std::atomic<unsigned> routes_taken{0};
// For tests and benchmarks: whether to take float64 as fast, whatever the card.
inline std::atomic<std::optional<bool>> forced_fast_float64;

// A flag on the device, if there is one, that earlier kernels leave 0 if they did all the work.
struct OnlyIf {
  const int* flag = nullptr;

  REDUCE_INLINE bool is_already_done() const { return flag != nullptr && *flag == 0; }
};

// One call's stream and scratch memory, on the current device.
class Context {
 public:
  // Memory is handed back while kernels still use it, so it must be reused in stream order only.
  struct Allocator {
    void* (*allocate)(size_t bytes, cudaStream_t stream);
    void (*release)(void* memory);
  };

  Context(cudaStream_t stream, const DeviceInfo& device, Allocator allocator)
      : stream_(stream), device_(device), allocator_(allocator) {
    device_.has_fast_float64 = forced_fast_float64.load().value_or(device.has_fast_float64);
  }

  cudaStream_t stream() const { return stream_; }
  const DeviceInfo& device() const { return device_; }
  int64_t multiprocessors() const { return device_.multiprocessors; }

  // Not cleared.
  template <class T>
  T* scratch(int64_t count) {
    const size_t bytes = max<int64_t>(count, 1) * sizeof(T);
    owns_its_memory_ = false;
    Owner memory(allocator_.allocate(bytes, stream_), allocator_.release);
    return static_cast<T*>(scratch_.emplace_back(std::move(memory)).get());
  }

  // Whether every kernel that used the call's memory before it was allocated has ended by the time
  // the next launch could start. See overlap.cuh.
  bool owns_its_memory() const { return owns_its_memory_; }
  void note_launch() { owns_its_memory_ = true; }

  // The sort, the teams and the blocks heed it.
  OnlyIf only_if;

 private:
  using Owner = std::unique_ptr<void, void (*)(void*)>;

  cudaStream_t stream_;
  DeviceInfo device_;
  Allocator allocator_;
  std::vector<Owner> scratch_;
  bool owns_its_memory_ = false;
};

// What one launch leaves of a small cloud. The arrays hold only if it found any voxels.
struct SmallSort {
  struct Outcome {
    BoundingBox box;
    int64_t voxels;
  };

  Outcome outcome;
  const uint64_t* keys;
  const int* rows;
  const int* started;  // the voxels that start at or before each kept place
};

// Checks lengths, offsets, order and index on the device. Only the voxel steps wait for it.
class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Context context) : context_(std::move(context)) {}

  void center(const Job& job, const Centering& centering) override;
  void finish(const Job& job) override;
  void elementwise(const Members& members, const ElementwiseOp& op) override;
  void dots(const Members& members, const Dots& dots) override;
  void group(const Groups& index, int64_t* order, int64_t* offsets) override;
  void count(const Groups& index, int64_t* sizes) override;
  BoundingBox bounding_box(const VoxelGrid& grid) override;
  void voxelize(const VoxelGrid& grid, const std::vector<KeyWord>& words, int64_t kept,
                const VoxelAllocator& allocate) override;
  void for_each(int64_t items, const TableStep& step) override;

 private:
  void run(const Job& job) override;
  void run_covariance(const Job& means, const Outputs& matrices) override;
  void mark_ties(const Job& job) override;
  Plan planned(const Job& job, Epilogue epilogue = Epilogue::kNone) const;
  void run(const Job& job, Plan plan);
  void follow(Route route, const Job& job);

  Context context_;
  std::optional<SmallSort> small_sort_;  // from bounding_box() to voxelize()
};

// `device` is the current one. Asking is slow.
DeviceInfo describe_device(int device);

// The launches in `kernels` behind each route. Each trusts that the plan chose it.
void check_lists(Context& context, const Job& job);
// The same job with a mask in place of skip_nonfinite.
Job with_rows_marked(Context& context, Job job);
// The same job as segments. It sets `is_crowded`, if given, to whether any has several rows.
Job sorted_by_group(Context& context, const Job& job, int* is_crowded = nullptr);
// Does all the work unless they are crowded.
OnlyIf copy_lone_rows(Context& context, const Job& segments, const int* is_crowded);
void scatter_to_bins(Context& context, const Job& job);
void scatter_extremes(Context& context, const Job& job);
void find_modes(Context& context, const Job& job);
// `ranges` has each column's minimum, then each one's maximum.
OnlyIf scatter_digits(Context& context, const Job& job, const float* ranges);

// Of a ragged job, these leave out the long groups.
void reduce_by_teams(Context& context, const Job& job);
void reduce_by_strided_teams(Context& context, const Job& job, bool by_quads);
void reduce_by_gathered_teams(Context& context, const Job& job);
void reduce_by_covariance_teams(Context& context, const Job& means, const Job& products);
// Also finds the ties or arg-extremes of groups with up to the rows that it returns, and clears the
// others' counts or arg-extremes.
int64_t reduce_by_extreme_teams(Context& context, const Job& job);
// These take the groups with over `marked_rows` rows. If that is -1, they clear them first.
void mark_other_ties(Context& context, const Job& job, int64_t marked_rows);
void find_other_arg_extremes(Context& context, const Job& job, int64_t marked_rows);

// Two elementwise operations have kernels of their own. Each is false, and does nothing, unless
// rows are whole packs.
bool try_copy_lines(Context& context, const Members& members, OfGroups rows, void* result,
                    uint64_t fill);
bool try_spread_lines(Context& context, const Members& members, const Spread& spread,
                      const Destination& result);

// The first also finds the means, which the second needs.
void center_by_teams(Context& context, const Job& means, const Centering& centering);
void center_by_stretches(Context& context, const Job& means, const Centering& centering);

SmallSort sort_small_cloud(Context& context, const VoxelGrid& grid);

// On how many multiprocessors the context's stream can run clusters of kClusterBlocks.
int64_t multiprocessors_for_clusters(const Context& context);
void reduce_by_clusters(Context& context, const Job& job);
void reduce_by_strips(Context& context, const Job& job);
void reduce_by_axes(Context& context, const Job& job);
// A ragged job's long groups overlap its short ones, so `launch_short` is called between taking the
// scratch and the first launch.
void reduce_by_blocks(Context& context, const Job& job, Route route,
                      const std::function<void()>& launch_short);

}  // namespace reduce::cuda
