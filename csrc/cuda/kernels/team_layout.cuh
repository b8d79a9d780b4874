// How short groups are dealt out to teams, and how a warp helps the teams that need it.
#pragma once

#include "cuda/accumulate/team.cuh"

namespace reduce::cuda {

struct TeamLayout {
  FastDivisor<int64_t> units;  // in a group
  int lanes_log2;
  int team_rows;  // a longer group is taken by the team's whole warp, unless it is a long one
  int64_t long_rows;
  OnlyIf only_if;

  __device__ __forceinline__ Unit unit_of_thread(int64_t thread) const {
    const int64_t item = thread >> lanes_log2;
    const int64_t group = units.quotient(item);
    return {group, item - group * units.value, false};
  }
};

// One output, whatever its values. The whole warp calls it.
template <class Reader, Combine kHow>
__device__ __forceinline__ void reduce_by_warp(const Job& job, Unit unit, RowRange rows) {
  Team<Reader, kHow> team;
  team.reduce(Reader(job, unit), rows, kWarp);
  const bool undecided = __any_sync(kWholeWarp, lane_in_warp() == 0 && !team.try_store(job, unit));
  if constexpr (kHow == Combine::kExactSum) {
    if (undecided) redo_exactly<Reader>(job, unit, rows);
  }
}

// An interval of narrow terms decides a float64 result only if it is exact, and one small value
// among a few thousand ordinary ones spoils that. So the teams read their rows again, and keep the
// errors of their additions. All threads that sync_team() joins call this. It is true in a lane
// whose undecided output is now decided; otherwise it may have stored a guess.
template <class T>
__device__ __noinline__ bool decided_with_errors(const Job& job, Unit unit, RowRange rows,
                                                 int lanes, bool is_undecided) {
  if (!any_in_warp_or_team(lanes, is_undecided)) return false;
  Team<ValueReader<T, 1>, Combine::kExactSum, CompensatedSum<double>> team;
  team.reduce({job, unit}, rows, lanes);
  return is_undecided && team.try_store(job, unit);
}

// The warp redoes what its teams left: `undone` has a bit for each output of the lane's unit,
// which has `width` of them. Not inlined, as it is rare.
template <class Reader, Combine kHow>
__device__ __noinline__ void help_teams(const Job& job, const TeamLayout& layout, int64_t thread,
                                        int width, unsigned undone) {
  __syncwarp();  // Its stores come after any that a team's lane made of the same output.
  for (unsigned waiting = __ballot_sync(kWholeWarp, undone != 0); waiting != 0;) {
    const int lane = pop_lane(waiting);
    const Unit own = layout.unit_of_thread(thread - lane_in_warp() + lane);
    const RowRange rows = checked_rows(job, own.group);
    for (unsigned outputs = __shfl_sync(kWholeWarp, undone, lane); outputs != 0;) {
      const Unit unit{own.group, own.number * width + pop_lane(outputs), false};
      reduce_by_warp<Reader, kHow>(job, unit, rows);
    }
  }
}

// Teams check the entries of the gather that they read, and this checks the others.
inline __device__ __noinline__ void check_unread_gather(const Job& job) {
  const RowRange used{job.list[0], job.list[job.groups]};
  if (!job.holds(used)) return fail_on_rows(job);
  check_gather_outside(job, used);
}

// What a team takes.
struct GroupWork {
  Unit unit;
  RowRange rows;  // none unless it fits
  bool fits;      // or else the warp helps, or blocks do it
  bool stores;    // this lane does, or has the warp do so

  __device__ __forceinline__ GroupWork(const TeamLayout& layout, const Groups& groups, Unit own)
      : unit(own) {
    const bool has_group = unit.group < groups.groups;
    unit.group = has_group ? unit.group : 0;
    rows = checked_rows(groups, unit.group);
    fits = has_group && rows.size() <= layout.team_rows;
    stores = has_group && rows.size() < layout.long_rows &&
             (thread_in_block() & ((1 << layout.lanes_log2) - 1)) == 0;
    if (!fits) rows.end = rows.begin;
  }
};

// The same for a kernel with 32-bit row numbers.
struct TeamWork {
  int item;  // the unit's number among those of all groups
  int group;
  int unit;
  int begin;
  int count;    // no rows unless it fits
  bool fits;    // or else the warp helps, or blocks do it
  bool stores;  // or has the warp do so

  __device__ __forceinline__ TeamWork(const TeamLayout& layout, const Groups& groups,
                                      unsigned thread = blockIdx.x * blockDim.x + threadIdx.x)
      : item(static_cast<int>(thread >> layout.lanes_log2)),
        group(static_cast<int>(layout.units.quotient(static_cast<unsigned>(item)))),
        unit(item - group * static_cast<int>(layout.units.value)),
        begin(0),
        count(static_cast<int>(groups.rows)),
        fits(group < static_cast<int>(groups.groups)),
        stores(fits) {
    if (stores && groups.list) {
      const RowRange rows = groups.rows_of(group);
      begin = static_cast<int>(rows.begin);
      count = static_cast<int>(rows.size());
      // help_teams() reports a bad range.
      fits = groups.holds(rows) && count <= layout.team_rows;
      stores = !groups.holds(rows) || count < layout.long_rows;
    }
    if (!fits) begin = count = 0;
  }
};

// Enough lanes to coalesce the loads, and more while the device has idle threads.
template <class Reader>
int lanes_log2_for(const Context& context, const Job& job, int64_t units, int64_t rows, int most) {
  const bool channels_first = job.has_consecutive_rows();
  const bool is_wide = units >= kWideUnits && !channels_first;
  const int64_t busy_limit = is_wide ? kWideLanesPerSlot * Reader::kSlots : kWarp;
  const int64_t rows_per_lane = channels_first ? Reader::kRows : kRowsPerLane;
  const int64_t device_threads = context.multiprocessors() * kMaxTeam;
  int log2 = 0;
  for (int64_t lanes = 1; lanes < most; lanes *= 2, ++log2) {
    const bool coalesces = lanes < busy_limit && rows >= 2 * lanes * rows_per_lane;
    const bool fills =
        job.groups * units * lanes * 2 <= device_threads && rows > lanes * Reader::kRows;
    if (!coalesces && !fills) break;
  }
  return log2;
}

template <class Reader, Combine kHow>
std::pair<TeamLayout, LaunchShape> lay_out_teams(const Context& context, const Job& job,
                                                 int most_ragged_lanes = 2 * kShortThreads,
                                                 int most_lanes = Team<Reader, kHow>::kMaxThreads) {
  const int64_t units = ceil_div(job.sums(), Reader::kSlots);
  const int64_t typical = job.is_ragged() ? ceil_div(job.rows, job.groups) : job.rows;
  const int most = job.is_ragged() ? most_ragged_lanes : most_lanes;
  TeamLayout layout{FastDivisor<int64_t>(units),
                    lanes_log2_for<Reader>(context, job, units, typical, most), kLoneShortRows,
                    INT64_MAX, context.only_if};
  const int lanes = 1 << layout.lanes_log2;
  if (job.is_ragged()) {
    layout.long_rows = int64_t{1} << long_rows_log2(job);
    // A helping warp reads a bundle of one column at a time, which must beat the team's own pace.
    const bool helps = may_help_teams(job) && lanes < kWarp &&
                       job.sums() * lanes * Reader::kRows < kWarp * StridedReader<float, 1>::kRows;
    const int64_t most_rows = helps ? max(kMaxRowsPerLane * lanes, 4 * typical) : INT64_MAX;
    layout.team_rows = static_cast<int>(min(layout.long_rows - 1, most_rows));
  }
  // Small launches take small blocks, to reach more multiprocessors.
  const int64_t all_threads = job.groups * units * lanes;
  const bool small = all_threads < context.multiprocessors() * kShortThreads;
  // A launch that will most likely find its work done takes large ones, which leave sooner.
  const int usual = context.only_if.flag != nullptr ? kMaxTeam / 2 : kShortThreads;
  const int threads = max(lanes, small ? kWarp : usual);
  LaunchShape shape{ceil_div(all_threads, threads), threads};
  if constexpr (kHow == Combine::kExactSum) {
    shape.shared_bytes = threads / kWarp * sizeof(ExactRoom<typename Reader::Term>);
  }
  return {layout, shape};
}

}  // namespace reduce::cuda
