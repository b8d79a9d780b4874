// The choice of kernels and threads for a job. It needs no GPU, and no launch chooses for itself.
#pragma once

#include "cuda/thread_layout.h"
#include "job/strided_view.h"
#include "job/voxel_grid.h"

namespace reduce::cuda {

// A flag in device memory, if there is one. An earlier kernel leaves it 0 if it has done all the
// work, and the kernels that were launched in case it could not then return at once.
struct OnlyIf {
  const int* flag = nullptr;

  REDUCE_INLINE bool is_already_done() const { return flag != nullptr && *flag == 0; }
};

struct Plan {
  Path path;
  // The fixed-point path for the long groups of a ragged job, if it may have any.
  Path long_groups;
  GridLayout layout;   // of the segmented routes
  GridLayout merging;  // of their second kernel, in the scope of the grid
  // Whether narrow terms are enclosed in float64. Otherwise they are enclosed in float32 words.
  bool encloses_in_float64 = true;
  OnlyIf only_if;
};

// What follows a job for means. Some routes do both in one kernel.
enum class Epilogue : uint8_t { kNone, kCovariance, kCentering };

struct PlanOptions {
  // Each part of this path is taken wherever it gives the right result, however slowly. Elsewhere
  // the job then takes the sort and the general loaders.
  Path forced;
  Epilogue epilogue = Epilogue::kNone;
  // Only the sort, and sums of the segments that it makes, can be conditional.
  OnlyIf only_if;
};

Plan plan_for(const Job& job, const DeviceInfo& device, const PlanOptions& options = {});

// The path on which the fixed-point route would take the job's long groups.
Path fixed_point_path(const Job& job, const DeviceInfo& device, Path forced);

// Voxels have no job, and only these choices. While any path is forced, small clouds take the
// kernels of large ones.

inline bool sorts_at_once(const VoxelGrid& grid, const DeviceInfo& device, Path forced) {
  return !forced && grid.rows > 0 && grid.rows <= VoxelPolicy::kSortRows * device.multiprocessors;
}

// In how many passes scattered writes to `inverse` would stay in the cache.
inline int64_t inverse_passes(const VoxelGrid& grid, const DeviceInfo& device) {
  const int64_t bytes = grid.rows * int64_t{sizeof(int64_t)};
  return ceil_div(bytes * VoxelPolicy::kInverseCacheDivisor, device.l2_bytes);
}

inline bool looks_up_voxels(const VoxelGrid& grid, int64_t voxels, const DeviceInfo& device,
                            Path forced) {
  return voxels <= device.l2_bytes / VoxelPolicy::kCacheBytesPerVoxel &&
         (forced || inverse_passes(grid, device) > 1);
}

// The plan and the launches must agree on the rest of this file.

// A strided view has no precise result. In the scope of the grid, the second kernel stores that
// through the job, so the first kernel can view the job without it.
inline std::optional<StridedView> view_for_grid(Job job) {
  job.precise_result = nullptr;
  return strided_view(job);
}

// Whether every row is whole, aligned vectors of `count` values, a power of two.
inline bool has_aligned_vectors(const Operand& array, int64_t columns, int count) {
  const size_t alignment = min(count * size_of(array.dtype), 16);
  return array.column_stride == 1 && array.group_offsets == nullptr &&
         (columns | array.row_stride | array.group_stride) % count == 0 &&
         reinterpret_cast<uintptr_t>(array.data) % alignment == 0;
}

inline bool has_aligned_vec4(const Terms& terms) {
  return has_aligned_vectors(terms.values, terms.columns, 4);
}

// The shared memory that one replica of one shared accumulator takes.
constexpr size_t accumulator_bytes(Combine combine, bool narrow) {
  if (combine != Combine::kExactSum) return narrow ? 8 : 16;
  const LimbLayout layout = narrow ? layout_for<float>() : layout_for<double>();
  return sizeof(int) * (layout.words() + layout.limbs);
}

}  // namespace reduce::cuda
