// Each route has two conditions: it `can` give the right result, and it `pays`.
#include "cuda/plan.h"

namespace reduce::cuda {
namespace {

struct Planner {
  const Job& job;
  const DeviceInfo& device;
  Route forced;

  bool takes(Route route, bool can, bool pays = true) const {
    return can && (forced == Route::kNone ? pays : forced == route);
  }

  bool has_one_extreme() const { return (job.minimum != nullptr) != (job.maximum != nullptr); }

  bool fits_bins() const {
    // A row's units fit a block, and a block's rows an int.
    if (job.groups * job.columns > 4 * kScatterThreads ||
        job.rows / (device.multiprocessors * kScatterBlocksPerSm) >= INT32_MAX / 2)
      return false;
    const size_t group_bytes = job.columns * bin_bytes(job.combine, job.has_narrow_terms()) + 8;
    return kMinScatterReplicas * job.groups * group_bytes <= device.bytes_for_scatter_block();
  }

  bool fits_lone_rows() const {
    Job segments = job;
    segments.layout = GroupLayout::kSegments;
    return job.combine == Combine::kExactSum && (!job.weights || job.weights_are_ties) &&
           Planner{segments, device, forced}.fits_gathered(4);
  }

  Route for_index() const {
    if (!job.has_results()) return Route::kSort;
    if (takes(Route::kScatterBins, job.are_float_values() && fits_bins()))
      return Route::kScatterBins;
    const bool is_few_narrow =
        is_strided(job) && job.has_narrow_terms() && job.columns < kMaxDigitFields;
    if (takes(Route::kScatterExtremes, is_few_narrow && has_one_extreme()))
      return Route::kScatterExtremes;
    const bool may_be_lone = job.rows <= job.groups && job.rows >= kMinLoneElements / job.columns;
    if (takes(Route::kLoneRows, true, may_be_lone) && fits_lone_rows()) return Route::kLoneRows;
    const bool has_digits = is_few_narrow && job.result != nullptr && job.rows > 0;
    const bool pays = job.rows >= max(kMinDigitRows, kMinDigitGroupRows * job.groups);
    return takes(Route::kScatterDigits, has_digits, pays) ? Route::kScatterDigits : Route::kSort;
  }

  // Only the reader of float values in place can see for itself which rows are finite.
  bool marks_rows() const {
    return job.skip_nonfinite &&
           (!job.are_float_values() || job.values.gather ||
            takes(Route::kMarkRows, true, job.columns > kMaxColumnsCheckedInPlace));
  }

  bool is_lone() const { return job.groups * job.outputs() <= device.multiprocessors / 4; }

  // For padded groups. Teams would read a state's rows twice.
  bool is_short() const {
    const bool many_small =
        job.groups >= 2 * device.multiprocessors && job.rows <= kLoneShortRows / job.columns;
    const bool can = job.rows <= kLoneShortRows;
    const bool pays = job.states == nullptr && (is_lone() || many_small || job.rows <= kShortRows);
    return takes(Route::kTeams, can, pays) || takes(Route::kStridedTeams, can, pays) ||
           takes(Route::kQuadTeams, can, pays);
  }

  bool has_aligned_results() const {
    const auto results =
        reinterpret_cast<uintptr_t>(job.result) | reinterpret_cast<uintptr_t>(job.minimum) |
        reinterpret_cast<uintptr_t>(job.maximum) | reinterpret_cast<uintptr_t>(job.ties.counts) |
        reinterpret_cast<uintptr_t>(job.arg_extremes.sources);
    return results % 16 == 0;
  }

  // Gathered rows in aligned packs, whose rows, strides and threads fit 32 bits.
  bool fits_gathered(int pack) const {
    return has_gathered_rows(job) && job.result_dtype < DType::kFloat64 &&
           has_aligned_packs(job.values, job.columns, pack) && has_aligned_results() &&
           job.source_rows() > 0 && job.source_rows() <= kIntLimit &&
           max(job.values.row_stride, job.weights.row_stride) <= kIntLimit / 4 &&
           job.rows <= kIntLimit && job.groups + job.rows / kRowsPerLane <= kIntLimit / job.columns;
  }

  // None, ties, one for each quad, or quads like the values'.
  bool has_gathered_weights() const {
    const Factor& weights = job.weights;
    if (!weights || job.weights_are_ties) return true;
    if (!weights.has_heads() || weights.span % 4 == 0)
      return weights.dtype == DType::kFloat32 || weights.dtype == job.values.dtype;
    return job.weighs_each_element() && has_aligned_packs(weights, job.columns, 4);
  }

  Route for_teams() const {
    const bool is_strided_view = strided_view(job).has_value();
    const bool has_usual_extreme = has_one_extreme() && job.result_dtype == job.values.dtype &&
                                   job.ties.count_dtype == DType::kInt32 &&
                                   job.arg_extremes.shift == 0;
    if (takes(Route::kExtremeTeams, has_usual_extreme && fits_gathered(kTiesPerByte),
              !is_strided_view || job.ties || job.arg_extremes))
      return Route::kExtremeTeams;
    const bool has_gathered_sums = job.combine == Combine::kExactSum && has_gathered_weights();
    if (takes(Route::kGatheredTeams, has_gathered_sums && fits_gathered(4), !is_strided_view))
      return Route::kGatheredTeams;
    if (!is_strided_view) return Route::kTeams;
    const bool has_quads =
        job.has_narrow_terms() && has_aligned_quads(job) && has_aligned_results();
    // Four columns to a thread need fewer instructions, but take longer when the device is idle.
    const bool pays = job.row_lists() * job.rows * job.columns >= kMinQuadElements;
    if (takes(Route::kQuadTeams, has_quads, pays)) return Route::kQuadTeams;
    return takes(Route::kStridedTeams, true) ? Route::kStridedTeams : Route::kTeams;
  }

  // Float points whose rows, strides and threads fit 32 bits.
  bool has_point_rows() const {
    return job.are_float_values() && job.columns <= kPointColumns &&
           max(max(job.rows, job.source_rows()), job.values.row_stride) <= kIntLimit &&
           job.groups + job.row_lists() * job.rows <= kIntLimit;
  }

  bool takes_covariance_teams() const {
    const bool is_short = job.is_ragged() || job.rows <= kLoneShortRows;
    return takes(Route::kCovarianceTeams, is_short && has_point_rows(),
                 job.is_ragged() || job.rows <= kShortRows || job.groups >= device.multiprocessors);
  }

  bool takes_centering_teams() const {
    const bool can = job.rows <= kLoneShortRows && job.columns <= kMaxCenteredColumns;
    // Otherwise the general teams would find precise means, and they are slower at any size: 290 µs
    // against 191 to center 500k×32×3 (H200). Centering teams read wider rows several times.
    const bool has_precise_points = job.precise_result != nullptr && job.columns <= kPointColumns;
    const int64_t most = has_precise_points ? INT64_MAX : kMaxCenteredElements / job.groups;
    return can && takes(Route::kCenteringTeams, true,
                        job.rows * job.columns <= min(kMaxCenteredCloud, most));
  }

  bool fits_strips() const {
    const int64_t items = job.groups * job.columns;
    const int64_t stride = job.values.row_stride;
    const int64_t most =
        items == 1 && stride == 1 ? kMaxStripElements : kMaxStripTraffic / max<int64_t>(stride, 2);
    return job.combine == Combine::kExactSum && job.has_narrow_terms() && view_for_strips(job) &&
           job.rows > 0 && items <= kStripItemsPerSm * device.multiprocessors &&
           items * job.rows <= most;
  }

  bool takes_clusters() const {
    const bool can = device.runs_hopper_code &&
                     device.multiprocessors_for_clusters >= kMinClusterMultiprocessors &&
                     job.rows <= kLoneShortRows && job.are_simple() && fits_strips();
    return takes(Route::kClusters, can, is_lone() && job.rows >= kMinClusterRows);
  }

  bool axes_pay() const {
    const int64_t outputs = job.groups * job.columns;
    const bool is_strided_view = strided_view(job).has_value();
    // A small job is bound by latency, which is least with strided teams and strips.
    const bool is_small = job.rows < ceil_div(kMinAxesElements, outputs);
    const bool has_teams = is_strided_view && (is_short() || fits_strips());
    if (is_small ? has_teams : outputs < kMinAxesOutputs) return false;
    if (!job.are_float_values()) return true;
    const NdLayout nd_layout = nd_layout_of(job);
    const AxesLoad load = axes_load_for(job, nd_layout);
    if (load == AxesLoad::kAny) return false;
    if (is_small) return true;
    const bool is_along = runs_along_rows(nd_layout);
    if (job.rows > (is_along ? kMaxAxesRowsAlong : kMaxAxesRowsAcross)) return false;
    if (!is_strided_view) return true;
    // What strided teams do badly: long rows, and halves or pairs, which they load one by one.
    if (is_along)
      return !has_teams || job.rows > kLoneShortRows ||
             (load == AxesLoad::kRows && size_of(job.values.dtype) == 2);
    return job.rows < kMinAxesRows ? load == AxesLoad::kPairs : job.columns >= kMinAxesColumns;
  }

  bool takes_axes() const {
    const bool can = job.sums_whole_groups() && job.rows > 0 && job.values.group_offsets == nullptr;
    return takes(Route::kAxes, can, can && axes_pay());
  }

  Route for_blocks() const {
    const int64_t period = job.values.row_stride;
    const bool adjacent = job.values.column_stride == 1 || job.columns == 1;
    const bool small_gaps = period >= job.columns && period <= 2 * job.columns + 2;
    const bool packed =
        is_strided(job) && (period == 1 || (adjacent && small_gaps && period <= kTileSums));
    return takes(Route::kPackedBlocks, packed) ? Route::kPackedBlocks : Route::kBlocks;
  }
};

}  // namespace

Plan plan_for(const Job& job, const DeviceInfo& device, Route forced, Epilogue epilogue) {
  const Planner planner{job, device, forced};
  if (job.combine == Combine::kMode && job.has_results()) return {Route::kModes};
  const bool is_covariance = epilogue == Epilogue::kCovariance;
  if (job.layout == GroupLayout::kIndex)
    return {is_covariance ? Route::kSort : planner.for_index()};
  if (!job.has_results()) return {job.list ? Route::kCheckLists : Route::kNone};
  if (planner.marks_rows() || (is_covariance && job.skip_nonfinite)) return {Route::kMarkRows};
  const bool may_have_long = job.is_ragged() && job.rows >> long_rows_log2(job) != 0;
  const Route long_route = may_have_long ? planner.for_blocks() : Route::kNone;
  if (is_covariance && planner.takes_covariance_teams())
    return {Route::kCovarianceTeams, long_route};
  if (epilogue == Epilogue::kCentering && planner.takes_centering_teams())
    return {Route::kCenteringTeams};
  if (job.is_ragged()) return {planner.for_teams(), long_route};
  if (job.nd_layout != nullptr || planner.takes_axes()) return {Route::kAxes};
  if (planner.takes_clusters()) return {Route::kClusters};
  if (planner.is_short()) return {planner.for_teams()};
  const bool strips_pay = job.precise_result == nullptr || job.rows <= kMaxPreciseStripRows;
  if (planner.takes(Route::kStrips, planner.fits_strips(), strips_pay)) return {Route::kStrips};
  return {Route::kNone, planner.for_blocks()};
}

}  // namespace reduce::cuda
