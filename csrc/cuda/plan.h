// The choice of kernels for a job. It needs no GPU, and nothing else in this folder chooses.
#pragma once

#include <algorithm>

#include "cuda/axes_plan.h"
#include "job/strided_view.h"
#include "job/voxel_grid.h"

namespace reduce::cuda {

struct DeviceInfo {
  bool runs_hopper_code;  // or newer, which has overlapping launches and clusters
  bool has_fast_float64;  // half the rate of float32, where most cards have 1/32 or 1/64
  int64_t multiprocessors;
  int64_t threads_per_sm;
  size_t shared_bytes_per_sm;
  size_t reserved_bytes_per_block;
  int64_t l2_bytes;
  // A stream may own only a part of the card. It is asked only if a plan wants clusters.
  int64_t multiprocessors_for_clusters = INT64_MAX;

  size_t bytes_for_scatter_block() const {
    return shared_bytes_per_sm / kScatterBlocksPerSm - reserved_bytes_per_block;
  }
};

// docs/architecture.md has a table of these.
enum class Route : uint8_t {
  kNone,
  kCheckLists,
  kScatterBins,
  kScatterExtremes,
  kModes,
  // These four make another job of this one, which gets a plan of its own.
  kMarkRows,
  kSort,
  kScatterDigits,
  kLoneRows,
  kTeams,
  kStridedTeams,
  kQuadTeams,
  kGatheredTeams,
  kExtremeTeams,
  kCovarianceTeams,
  kCenteringTeams,
  kClusters,
  kStrips,
  kAxes,
  kBlocks,
  kPackedBlocks,
};

struct Plan {
  Route route = Route::kNone;
  Route long_route = Route::kNone;  // by blocks: for all padded groups, or the long ragged ones
};

// What follows a job for means. Some routes do both.
enum class Epilogue : uint8_t { kNone, kCovariance, kCentering };

// A `forced` route is taken wherever it gives the right result, however slowly. Elsewhere the job
// then takes the general ones: kSort, kTeams and kBlocks, or kAxes if it is N-d.
Plan plan_for(const Job& job, const DeviceInfo& device, Route forced = Route::kNone,
              Epilogue epilogue = Epilogue::kNone);

// For narrow terms. In float64 a term takes three instructions, and in float32
// nine. Only an exact sum decides a float64 result, and a float64 interval stays exact for longer.
inline bool intervals_in_float64(const Job& job, const DeviceInfo& device) {
  return device.has_fast_float64 || job.wants_float64();
}

// Under any forced route, small clouds take the ways of large ones.

inline bool sorts_at_once(const VoxelGrid& grid, const DeviceInfo& device, Route forced) {
  return forced == Route::kNone && grid.rows > 0 &&
         grid.rows <= kVoxelSortRows * device.multiprocessors;
}

// In how many passes scattered writes to `inverse` would stay in the cache.
inline int64_t inverse_passes(const VoxelGrid& grid, const DeviceInfo& device) {
  return ceil_div(grid.rows * int64_t{sizeof(int64_t)} * kInverseCacheDivisor, device.l2_bytes);
}

inline bool looks_up_voxels(const VoxelGrid& grid, int64_t voxels, const DeviceInfo& device,
                            Route forced) {
  return voxels <= device.l2_bytes / kCacheBytesPerVoxel &&
         (forced != Route::kNone || inverse_passes(grid, device) > 1);
}

// What the plan and the launches must agree on.

// A strided view has no precise results. Strips store those through the job, and so view the rest.
inline std::optional<StridedView> view_for_strips(Job job) {
  job.precise_result = nullptr;
  return strided_view(job);
}

// A warp that helps a team reads one column at a time, which is too slow for wide rows.
inline bool may_help_teams(const Job& job) { return job.sums() < kWarp; }

// Ragged groups of 2^this rows are long. That is well over the average, so that groups of even
// length stay with the teams.
inline int long_rows_log2(const Job& job) {
  const int64_t typical = min(ceil_div(job.rows, job.groups), kShortRows);
  const bool starts_early = job.combine == Combine::kExtremes && !may_help_teams(job);
  const int64_t least =
      starts_early ? std::clamp(job.rows / kMaxLongGroups, kMinLongExtremeRows, kMinLongRows)
                   : kMinLongRows;
  return bit_width(std::clamp(3 * typical, least, 2 * kShortRows) - 1);
}

// Whether every row is whole, aligned packs of `count`, a power of two.
inline bool has_aligned_packs(const Operand& array, int64_t columns, int count) {
  const size_t alignment = min(count * size_of(array.dtype), 16);
  return array.column_stride == 1 && array.group_offsets == nullptr &&
         (columns | array.row_stride | array.group_stride) % count == 0 &&
         reinterpret_cast<uintptr_t>(array.data) % alignment == 0;
}

inline bool has_aligned_quads(const Terms& terms) {
  return has_aligned_packs(terms.values, terms.columns, 4);
}

// The shared memory of one copy of one bin.
constexpr size_t bin_bytes(Combine combine, bool narrow) {
  if (combine != Combine::kExactSum) return narrow ? 8 : 16;
  const LimbLayout layout = narrow ? layout_for<float>() : layout_for<double>();
  return sizeof(int) * (layout.words() + layout.limbs);
}

}  // namespace reduce::cuda
