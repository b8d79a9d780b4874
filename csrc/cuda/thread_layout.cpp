// choose_lanes() sizes every thread group. Each LayoutChooser method states its Demand for that.
#include "cuda/thread_layout.h"

#include "cuda/nd_plan.h"

namespace reduce::cuda {
namespace {

using Policy = SegmentedPolicy;

struct Demand {
  int64_t tiles;
  int64_t steps;      // the steps that a single lane would take over all rows of a tile
  int64_t min_lanes;  // the lanes that the loads need to coalesce
  int max_span;       // the most threads in 2^across_log2 neighbouring thread groups
  int across_log2 = 0;
  // The threads in one wave of blocks, or 0. If it is given, lanes are also added to balance waves.
  int64_t wave_threads = 0;
};

// A thread group gets the lanes that its loads need to coalesce. It gets more while the card has
// idle threads, but only until each lane is left with one step.
GridLayout choose_lanes(const Demand& demand, const DeviceInfo& device, Scope forced,
                        int usual_threads = Policy::kThreads) {
  GridLayout layout{{.across_log2 = demand.across_log2}};
  const int max_span = forced == Scope::kWarp ? kWarp : demand.max_span;
  int span = 1 << demand.across_log2;
  for (; span < max_span; span *= 2, ++layout.lanes_log2) {
    const int64_t lanes = int64_t{1} << layout.lanes_log2;
    const int64_t steps = ceil_div(demand.steps, lanes);
    const int64_t threads = demand.tiles * lanes;
    const bool fills = 2 * threads <= device.multiprocessors * kMaxThreads;
    // A last wave that is nearly empty takes almost as long as a full one.
    const bool evens = threads > demand.wave_threads && threads < kMaxWaves * demand.wave_threads &&
                       steps > Policy::Nd::kStepsPerLaunch;
    const bool shortens =
        demand.wave_threads > 0 && steps > Policy::Nd::kMaxSteps && span < Policy::kThreads;
    const bool pays = lanes < demand.min_lanes || (steps > 1 && (fills || evens || shortens));
    if (!pays && (forced != Scope::kBlock || span > kWarp)) break;
  }
  const int64_t all_threads = ceil_div(demand.tiles, 1 << demand.across_log2) * span;
  // Small launches take small blocks, to reach more multiprocessors.
  const bool is_small = all_threads < device.multiprocessors * Policy::kThreads;
  layout.threads = max(span, is_small ? kWarp : usual_threads);
  layout.blocks = ceil_div(all_threads, layout.threads);
  return layout;
}

// Shares each tile among as many blocks as bring the launch to `threads`, while each lane still
// gets one of the `steps`.
void spread_over_grid(GridLayout& layout, int64_t steps, int64_t threads) {
  const int64_t most = max<int64_t>(ceil_div(steps, 1 << layout.lanes_log2), 1);
  layout.blocks_per_tile = std::clamp<int64_t>(threads / (layout.blocks * layout.threads), 1, most);
}

// For a layout that gives each tile whole blocks. A block then reads its column and its group from
// blockIdx, with no division.
GridLayout by_column_and_group(GridLayout layout, const Job& job) {
  layout.blocks = job.columns;
  layout.blocks_z = job.groups;
  return layout;
}

int ceil_log2(int64_t value) { return value <= 1 ? 0 : bit_width(value - 1); }

// How many tiles of `columns` outputs lie side by side, so that neighbouring threads load
// neighbouring addresses.
int across_log2_for(const NdLayout& nd_layout, int columns, int64_t most) {
  if (runs_along_rows(nd_layout)) return 0;
  return ceil_log2(min(most, nd_layout.outputs.axis[0].size / columns));
}

bool has_wide_rows(const Job& job, int64_t tiles) {
  return tiles >= Policy::kWideTiles && !job.has_consecutive_rows();
}

int64_t typical_rows(const Job& job) {
  return job.is_ragged() ? ceil_div(job.rows, job.groups) : job.rows;
}

}  // namespace

// The limit is at least three times the average length, so that groups of equal length are not
// long. But it stops at 2 * kMaxRows, from which every group is long.
int long_rows_log2(const Job& job) {
  const bool has_wide_extremes = job.combine == Combine::kExtremes && job.sums() >= kWarp;
  const int64_t least = has_wide_extremes
                            ? std::clamp(job.rows / Policy::kMaxLongGroups,
                                         Policy::kMinLongExtremeRows, Policy::kMinLongRows)
                            : Policy::kMinLongRows;
  const int64_t typical = min(typical_rows(job), Policy::kMaxRows);
  return ceil_log2(std::clamp(3 * typical, least, 2 * Policy::kMaxRows));
}

GridLayout LayoutChooser::in_block(LoaderShape shape, int64_t outputs, int max_lanes) const {
  const int64_t tiles = ceil_div(outputs, shape.columns);
  const int64_t rows = typical_rows(job);
  const bool channels_first = job.has_consecutive_rows();
  const int64_t most_lanes =
      has_wide_rows(job, tiles) ? Policy::kWideLanesPerColumn * shape.columns : kWarp;
  const int64_t rows_per_lane = job.term == TermKind::kOuter ? Policy::kProductRowsPerLane
                                : channels_first             ? shape.loads
                                                             : Policy::kRowsPerLane;
  const int64_t busy_lanes = rows / rows_per_lane;
  const auto coalescing_lanes =
      static_cast<int64_t>(std::bit_floor<uint64_t>(min(most_lanes, busy_lanes)));
  if (job.is_ragged()) max_lanes = min(max_lanes, 2 * Policy::kThreads);
  // A launch that will most likely find its work done takes large blocks, which leave sooner.
  const int threads = is_conditional ? kMaxThreads / 2 : Policy::kThreads;
  GridLayout layout =
      choose_lanes({job.groups * tiles, ceil_div(rows, shape.loads), coalescing_lanes, max_lanes},
                   device, forced, threads);
  layout.tiles = FastDivisor<int64_t>(tiles);
  if (!job.is_ragged()) return layout;

  layout.long_rows = 1 << long_rows_log2(job);
  // The whole warp takes a group's tiles one after another, which pays only if the tiles are few.
  const int lanes = 1 << layout.lanes_log2;
  if (lanes < kWarp && job.sums() < kWarp && job.sums() * lanes * shape.loads < kWarp * 8)
    layout.max_rows = static_cast<int>(
        min<int64_t>(max(Policy::kMaxRowsPerLane * lanes, 4 * rows), layout.long_rows));
  return layout;
}

// If many lanes of one output fill a warp, each load takes a single value from each of many cache
// lines. Interleaving makes neighbouring threads load neighbouring columns instead. The numbers of
// lanes and of blocks stay the same.
GridLayout LayoutChooser::interleaved(LoaderShape shape) const {
  // For an output that is divided by its weights, the exact pass needs two lanes in one warp.
  static_assert(Policy::kWideLanesPerColumn >= 1 && 2 * Policy::kMaxInterleaved <= kWarp);
  GridLayout layout = in_block(shape, job.outputs(), kMaxThreads);
  const bool has_many_lanes = 1 << layout.lanes_log2 > Policy::kWideLanesPerColumn;
  // A warp can take over a ragged group only from thread groups that lie within that warp.
  const bool stays_in_warp = forced == Scope::kWarp || layout.max_rows != INT32_MAX;
  if (has_wide_rows(job, job.outputs()) && has_many_lanes && !stays_in_warp)
    layout.across_log2 =
        ceil_log2(min(layout.threads >> layout.lanes_log2, Policy::kMaxInterleaved));
  return layout;
}

GridLayout LayoutChooser::gathered(LoaderShape shape, bool takes_turns) const {
  GridLayout layout = in_block(shape, job.columns, kWarp);
  if (takes_turns) {
    const int64_t wanted = Policy::kRowsInTurns / max<int64_t>(job.rows / job.groups, 1);
    const int64_t most = layout.blocks / (Policy::kMinTurnBlocksPerSm * device.multiprocessors);
    layout.turns = static_cast<int>(max<int64_t>(min(wanted, most), 1));
    layout.blocks = ceil_div(layout.blocks, layout.turns);
  }
  // A few large groups need few threads, so further blocks are added to check the whole gather.
  if (job.values.gather.checks_unread) {
    const int64_t resident = device.threads_per_sm * device.multiprocessors;
    layout.blocks = max(layout.blocks, min(job.rows / kChecksPerThread, resident) / layout.threads);
  }
  return layout;
}

GridLayout LayoutChooser::strided_in_cluster() const {
  constexpr int kThreads = 1 << Policy::Cluster::kThreadsLog2;
  GridLayout layout =
      choose_lanes({job.groups * job.columns, 1, kThreads, kThreads}, device, Scope::kCluster);
  layout.blocks_per_tile = Policy::Cluster::kBlocks;
  return by_column_and_group(layout, job);
}

GridLayout LayoutChooser::strided_in_grid() const {
  using Grid = Policy::Grid;
  const int64_t tiles = job.groups * job.columns;
  const int64_t steps = ceil_div(job.rows, shape_of(LoaderKind::kStrided, 4).loads);
  const auto with_lanes = [&](int lanes, int64_t threads_per_sm) {
    GridLayout layout = choose_lanes({tiles, steps, lanes, lanes}, device, Scope::kGrid);
    spread_over_grid(layout, steps, threads_per_sm * device.multiprocessors);
    layout.blocks_per_tile = min<int64_t>(layout.blocks_per_tile, Grid::kMaxBlocks);
    return by_column_and_group(layout, job);
  };
  if (job.rows >= Grid::kMinMemoryBoundRows) return with_lanes(kMaxThreads, device.threads_per_sm);
  // Smaller blocks end sooner, as long as each lane has just one step to take.
  const GridLayout small = with_lanes(Grid::kThreads / 2, Grid::kThreadsPerSm);
  return steps <= small.blocks_per_tile << small.lanes_log2
             ? small
             : with_lanes(Grid::kThreads, Grid::kThreadsPerSm);
}

GridLayout LayoutChooser::nd(LoaderShape shape) const {
  using Nd = Policy::Nd;
  const int64_t tiles = job.groups * job.columns / shape.columns;
  const int64_t steps = ceil_div(job.rows, int64_t{shape.loads} * shape.rows_per_load);
  const int load_bytes = size_of(job.values.dtype) * shape.rows_per_load * shape.columns;
  const int threads_per_line = std::clamp(Nd::kLineBytes / load_bytes, 1, kWarp);
  const int across_log2 = across_log2_for(nd_layout_of(job), shape.columns, threads_per_line);
  const int64_t wave_threads =
      device.multiprocessors * Policy::kThreads *
      (kMaxThreads * kRegistersFor1024 / shape.registers / Policy::kThreads);
  GridLayout layout =
      choose_lanes({tiles, steps, min<int64_t>(threads_per_line >> across_log2, steps),
                    Nd::kMaxSpan, across_log2, wave_threads},
                   device, forced);
  layout.tiles = FastDivisor<int64_t>(tiles);
  const int64_t steps_per_lane = ceil_div(steps, 1 << layout.lanes_log2);
  if (forced == Scope::kNone && steps_per_lane > Nd::kStepsPerLaunch) {
    const int64_t resident = device.multiprocessors * kMaxThreads;
    const int64_t all_steps = layout.blocks * layout.threads * steps_per_lane;
    const int64_t waves = std::clamp<int64_t>(all_steps / (resident * Nd::kMaxSteps), 1, kMaxWaves);
    spread_over_grid(layout, steps, waves * resident);
  }
  if (forced == Scope::kGrid) layout.blocks_per_tile = 3;
  return layout;
}

GridLayout LayoutChooser::merging(const GridLayout& first, bool is_nd) const {
  using Merge = Policy::Merge;
  const int64_t outputs = job.groups * job.columns;
  const int64_t steps = ceil_div(job.rows, Merge::kRowsPerLane);
  const int across_log2 = is_nd ? across_log2_for(nd_layout_of(job), 1, Merge::kMaxAcross) : 0;
  const int64_t merging_lanes =
      is_nd ? ceil_div(first.blocks_per_tile, Merge::kPartialsPerLane) : Policy::kThreads;
  GridLayout layout = choose_lanes({outputs, steps, merging_lanes, Merge::kMaxSpan, across_log2},
                                   device, Scope::kGrid);
  layout.tiles = FastDivisor<int64_t>(outputs);
  // An integer sum is never undecided, so it needs no further blocks for a retry.
  if (job.combine != Combine::kExactSum) return layout;
  spread_over_grid(layout, steps, device.multiprocessors * kMaxThreads);
  if (forced == Scope::kGrid) layout.blocks_per_tile = max<int64_t>(layout.blocks_per_tile, 2);
  return is_nd ? layout : by_column_and_group(layout, job);
}

}  // namespace reduce::cuda
