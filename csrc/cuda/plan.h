// The choice of kernels for a job. It needs no GPU, and nothing else in this folder chooses.
#pragma once

#include <algorithm>

#include "cuda/tuning.h"
#include "job/plain_view.h"

namespace reduce::cuda {

struct DeviceInfo {
  int capability;  // 90 for 9.0
  int64_t multiprocessors;
  int64_t threads_per_sm;
  size_t shared_bytes_per_sm;
  size_t reserved_bytes_per_block;
  int64_t l2_bytes;

  size_t bytes_for_scatter_block() const {
    return shared_bytes_per_sm / kScatterBlocksPerSm - reserved_bytes_per_block;
  }
};

// docs/architecture.md has a table of these.
enum class Route : uint8_t {
  kNone,
  kCheckLists,
  kScatterBins,
  // These three make another job of this one, which gets a plan of its own.
  kMarkRows,
  kSort,
  kScatterDigits,
  kTeams,
  kPlainTeams,
  kQuadTeams,
  kStrips,
  kBlocks,
  kPackedBlocks,
  kDeepBlocks,
};

struct Plan {
  Route route = Route::kNone;
  Route long_route = Route::kNone;  // by blocks: for all padded groups, or the long ragged ones
};

// A `forced` route is taken wherever it gives the right result, however slowly. Elsewhere the job
// then takes the general ones: kSort, kTeams and kBlocks.
Plan plan_for(const Job& job, const DeviceInfo& device, Route forced = Route::kNone);

// What the plan and the launches must agree on.

// Ragged groups of 2^this rows are long. That is well over the average, so that groups of even
// length stay with the teams.
inline int long_rows_log2(const Groups& groups) {
  const int64_t typical = smaller(ceil_div(groups.rows, groups.groups), kShortRows);
  return bit_width(std::clamp(3 * typical, kMinLongRows, 2 * kShortRows) - 1);
}

// Whether every row starts on a whole vector of four.
inline bool has_aligned_quads(const Terms& terms) {
  const Operand& values = terms.values;
  const size_t alignment = smaller(4 * size_of(values.kind), 16);
  return values.column_stride == 1 && values.group_offsets == nullptr &&
         (terms.columns | values.row_stride | values.group_stride) % 4 == 0 &&
         reinterpret_cast<uintptr_t>(values.data) % alignment == 0;
}

// The shared memory of one copy of one bin.
constexpr size_t bin_bytes(Combine combine, bool narrow) {
  if (combine != Combine::kExactSum) return narrow ? 8 : 16;
  const ExactLayout layout = narrow ? layout_for<float>() : layout_for<double>();
  return sizeof(int) * (layout.words() + layout.limbs);
}

}  // namespace reduce::cuda
