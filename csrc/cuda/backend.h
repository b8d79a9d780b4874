// The CUDA backend, and the launches behind each of its routes.
#pragma once

#include "cuda/context.h"
#include "cuda/plan.h"
#include "cuda/test_hooks.h"
#include "job/backend.h"

namespace reduce::cuda {

// The result of sort_small_cloud(). The arrays are valid only if outcome.voxels is positive.
struct SmallSort {
  struct Outcome {
    BoundingBox box;
    int64_t voxels;
  };

  Outcome outcome;
  const uint64_t* keys;
  const int* rows;
  const int* started;  // for each kept row in sorted order, how many voxels start by that row
};

// The kernels check lengths, offsets, order and index, so the host waits only when it voxelizes.
class CudaBackend final : public Backend {
 public:
  CudaBackend(cudaStream_t stream, DeviceInfo device, Allocator allocate);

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
  void find_neighbors(const NeighborSearch& search, Callback<int> after_chunk) override;
  void eigh(const Eigh& eigh) override;
  void normals(const Normals& normals) override;

 private:
  void run(const Job& job) override { follow(planned(job), job); }
  void run_covariance(const Job& means, const Outputs& matrices) override;
  void mark_ties(const Job& job) override;
  Plan planned(const Job& job, Epilogue epilogue = Epilogue::kNone, OnlyIf only_if = {});
  void follow(const Plan& plan, const Job& job);
  void launch_path(const Plan& plan, const Job& job);

  Context context_;
  Path forced_ = test_hooks.forced_path;
  std::optional<SmallSort> small_sort_;  // kept from bounding_box() to voxelize()
};

// Each of these launches trusts that the plan chose it.

void check_lists(Context& context, const Job& job);
// Returns the same job with a mask in place of skip_nonfinite.
Job with_rows_marked(Context& context, Job job);
// Returns the same job on segments. If `is_crowded` is given, the sort stores there whether any
// segment has several rows.
Job sorted_by_group(Context& context, const Job& job, int* is_crowded = nullptr);
// Stores all the results, unless `is_crowded` says that some segment has several rows.
void copy_lone_rows(Context& context, const Job& segments, const int* is_crowded);

// The segmented routes leave out the long groups of a ragged job.
void reduce_segmented(Context& context, const Plan& plan, const Job& job);
// This route also finds the ties or arg-extremes of short groups, and clears those of long groups.
void reduce_segmented_extremes(Context& context, const Plan& plan, const Job& job);
void reduce_covariances(Context& context, const Plan& plan, const Job& means, const Job& products);
void reduce_and_center(Context& context, const Plan& plan, const Job& means,
                       const Centering& centering);

// Takes all padded groups, or the long groups of a ragged job. The long groups run beside the short
// ones, so `launch_short` is called between taking the scratch memory and the first launch.
void reduce_in_fixed_point(
    Context& context, const Job& job, Path path, OnlyIf only_if = {},
    const std::function<void()>& launch_short = [] {});
void scatter_in_shared_memory(Context& context, const Job& job);
void scatter_sums_atomically(Context& context, const Job& job);
// For integer sums, and for the extremes of any type.
void scatter_integers_atomically(Context& context, const Job& job);
void find_modes(Context& context, const Job& job);

// These two take the groups with over `marked_rows` rows, as the route has done the others. If
// `marked_rows` is -1, they take every group, and first clear its tie counts or arg-extremes.
void mark_other_ties(Context& context, const Job& job, int64_t marked_rows);
void find_other_arg_extremes(Context& context, const Job& job, int64_t marked_rows);
// The means must be stored already.
void center_in_chunks(Context& context, const Job& means, const Centering& centering);

// Two elementwise operations have kernels for rows of whole 16-byte vectors. For other rows, each
// does nothing and returns false.
bool try_copy_vectors(Context& context, const Members& members, OfGroups rows, void* result,
                      uint64_t fill);
bool try_spread_vectors(Context& context, const Members& members, const Spread& spread,
                        const Destination& result);

SmallSort sort_small_cloud(Context& context, const VoxelGrid& grid);

// On how many multiprocessors the context's stream can run the clusters of the segmented route.
int64_t multiprocessors_for_clusters(const Context& context);

}  // namespace reduce::cuda
