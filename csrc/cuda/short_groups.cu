// Short groups: a team of lanes takes one unit of one group from the loads to the result.
#include "cuda/bracket.cuh"

namespace reduce::cuda {
namespace {

struct TeamPlan {
  int64_t units;  // in a group
  int lanes_log2;
  int64_t team_rows;  // a longer group is taken by the team's whole warp
  bool aligned_quads;
  Probes probes;
};

template <Combine kHow, class Term>
using TeamTotal = std::conditional_t<
    kHow == Combine::kExactSum, std::conditional_t<sizeof(Term) == 4, NarrowBracket, WideBracket>,
    std::conditional_t<kHow == Combine::kExtremes, Extremes<BitsOf<Term>>, IntegerSum>>;

template <class Reader, Combine kHow>
struct Team {
  using Term = typename Reader::Term;
  static constexpr int kSlots = Reader::kSlots;
  // Blocks with float64 terms are half as large, for registers and for their exact rooms.
  static constexpr int kMaxThreads = sizeof(Term) == 4 ? kMaxTeam : kMaxTeam / 2;

  TeamTotal<kHow, Term> totals[kSlots];
  int count = 0;

  __device__ __forceinline__ void read(const Job& job, Unit unit, RowRange rows, int lanes) {
    const int lane = thread_in_block() & (lanes - 1);
#pragma unroll 1
    for (int64_t row = rows.begin + lane; row < rows.end; row += lanes * Reader::kRows) {
      const auto tile = Reader::read(job, unit, {row, lanes, rows.end});
      count += __popc(tile.kept_rows);
#pragma unroll
      for (int i = 0; i < Reader::kRows; ++i) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          if constexpr (kHow == Combine::kExactSum) {
            totals[slot].add(tile.term[i][slot]);
          } else if (tile.keeps(i, slot)) {
            totals[slot].add(key_of(tile.term[i][slot]));
          }
        }
      }
    }
  }

  __device__ __forceinline__ void merge_in_warp(int lanes) {
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (auto& total : totals) total.merge(shuffle_xor(total, distance));
      count += shuffle_xor(count, distance);
    }
  }

  // Leaves the team's totals with its first lane.
  __device__ __forceinline__ void merge(int lanes) {
    merge_in_warp(smaller(lanes, kWarp));
    if (lanes <= kWarp) return;
    __shared__ __align__(8) char storage[kMaxThreads / kWarp * sizeof(Team)];
    Team* warps = reinterpret_cast<Team*>(storage) + threadIdx.x / kWarp;
    if (lane_in_warp() == 0) *warps = *this;
    __syncthreads();
    if ((thread_in_block() & (lanes - 1)) >= kWarp) return;
    *this = warps[lane_in_warp() & (lanes / kWarp - 1)];
    merge_in_warp(lanes / kWarp);
  }

  // Returns a bit for each of the unit's outputs that is left open.
  __device__ __forceinline__ unsigned store(const Job& job, Unit unit) const {
    if constexpr (kSlots == 2) {
      const Target target{unit.group, unit.number, count};
      return try_store_weighted(job, target, totals[0].estimate(), totals[1].estimate()) ? 0 : 1;
    } else {
      unsigned open = 0;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const Target target{unit.group, unit.number * kSlots + slot, count};
        if constexpr (kHow == Combine::kExactSum) {
          open |= try_store(job, target, totals[slot].estimate()) ? 0U : 1U << slot;
        } else if constexpr (kHow == Combine::kExtremes) {
          store_extremes(job, target, totals[slot]);
        } else {
          store_integer_sum(job, target, totals[slot]);
        }
      }
      return open;
    }
  }
};

// The group that holds `row`, if it is a long one.
__device__ int64_t long_group_at(const Job& job, int64_t row, int64_t long_rows) {
  int64_t group = 0;
  for (int64_t end = job.groups; end - group > 1;) {
    const int64_t middle = (group + end) / 2;
    (job.offsets[middle] <= row ? group : end) = middle;
  }
  const RowRange rows = checked_rows(job, group);
  return rows.begin <= row && row < rows.end && rows.size() >= long_rows ? group : -1;
}

// Fills in the probes, and checks the entries of `order` that no group reads.
__device__ __noinline__ void survey_ragged(const Job& job, const Probes& probes) {
  for (int64_t probe = thread_in_grid(); probe < probes.count; probe += threads_in_grid()) {
    probes.owner[probe] = long_group_at(job, probe * probes.spacing, probes.spacing);
  }
  if (!job.checks_order) return;
  const RowRange used{job.offsets[0], job.offsets[job.groups]};
  if (!job.holds(used)) return fail_on_rows(job);
  for (int64_t k = thread_in_grid(); k < job.rows - used.size(); k += threads_in_grid()) {
    if (!is_source_row(job, job.order[k < used.begin ? k : k + used.size()])) fail_on_order();
  }
}

template <class Reader, Combine kHow>
__global__ void __launch_bounds__(Team<Reader, kHow>::kMaxThreads)
    reduce_by_teams(const __grid_constant__ Job job, const __grid_constant__ TeamPlan plan) {
  constexpr int kOutputs = Reader::kSlots == 4 ? 4 : 1;
  if (job.offsets) {
    let_successor_start();
    if (job.checks_order || thread_in_grid() < plan.probes.count) survey_ragged(job, plan.probes);
  }
  int64_t item = thread_in_grid() >> plan.lanes_log2;
  int lanes = 1 << plan.lanes_log2;
  // The first round is the teams' own. In each later one, the warp takes a group that one left.
  unsigned left_to_warp = 0;
  for (bool first_round = true;; first_round = false) {
    const int64_t group = item / plan.units;
    const Unit unit{group, item - group * plan.units, plan.aligned_quads};
    RowRange rows = group < job.groups ? checked_rows(job, group) : RowRange{0, 0};
    bool stores = group < job.groups && (thread_in_block() & (lanes - 1)) == 0;
    if (first_round && job.offsets) {
      const bool too_long = rows.size() > plan.team_rows;
      left_to_warp =
          __ballot_sync(kWholeWarp, stores && too_long && rows.size() < plan.probes.spacing);
      stores &= !too_long;
      if (too_long) rows = {0, 0};
    }
    Team<Reader, kHow> team;
    team.read(job, unit, rows, lanes);
    team.merge(lanes);
    const unsigned open = stores ? team.store(job, unit) : 0;
    if constexpr (kHow == Combine::kExactSum) {
      for (unsigned waiting = __ballot_sync(kWholeWarp, open != 0); waiting != 0;) {
        const int lane = pop_lane(waiting);
        const Target first{__shfl_sync(kWholeWarp, group, lane),
                           __shfl_sync(kWholeWarp, unit.number, lane) * kOutputs,
                           __shfl_sync(kWholeWarp, team.count, lane)};
        for (unsigned slots = __shfl_sync(kWholeWarp, open, lane); slots != 0;) {
          redo_exactly<typename Reader::Term>(
              job, {first.group, first.output + pop_lane(slots), first.count});
        }
      }
    }
    if (left_to_warp == 0) return;
    item = (thread_in_grid() - lane_in_warp() + pop_lane(left_to_warp)) >> plan.lanes_log2;
    lanes = kWarp;
  }
}

// Enough lanes to coalesce the loads, and more while the device has idle threads.
int lanes_log2_for(const Context& context, const Job& job, int64_t units, int64_t rows, int batch,
                   int most) {
  const bool channels_first = job.values.row_stride == 1 && !job.order;
  const int64_t busy_limit = units >= kWideUnits && !channels_first ? kWarp / 4 : kWarp;
  const int64_t rows_per_lane = channels_first ? batch : kRowsPerLane;
  const int64_t device_threads = context.multiprocessors() * kMaxTeam;
  int log2 = 0;
  for (int64_t lanes = 1; lanes < most; lanes *= 2, ++log2) {
    const bool coalesces = lanes < busy_limit && rows >= 2 * lanes * rows_per_lane;
    const bool fills = job.groups * units * lanes * 2 <= device_threads && rows > lanes * batch;
    if (!coalesces && !fills) break;
  }
  return log2;
}

template <class Reader, Combine kHow>
Probes run(Context& context, const Job& job) {
  using Term = typename Reader::Term;
  TeamPlan plan{ceil_div(job.sums(), Reader::kSlots), 0, job.rows, has_aligned_quads(job), {}};
  const int64_t typical = job.offsets ? ceil_div(job.rows, job.groups) : job.rows;
  const int most = job.offsets ? kShortThreads / 2 : Team<Reader, kHow>::kMaxThreads;
  plan.lanes_log2 = lanes_log2_for(context, job, plan.units, typical, Reader::kRows, most);
  const int lanes = 1 << plan.lanes_log2;
  if (job.offsets) {
    plan.probes.spacing = larger(kMinLongRows, smaller(4 * typical, 2 * kShortRows));
    plan.team_rows = plan.probes.spacing - 1;
    if (lanes < kWarp) {
      plan.team_rows = smaller(plan.team_rows, larger(kMaxRowsPerLane * lanes, 4 * typical));
    }
    if (job.rows >= plan.probes.spacing) {
      plan.probes.count = ceil_div(job.rows, plan.probes.spacing);
      plan.probes.owner = context.scratch<int64_t>(plan.probes.count);
    }
  }
  // Small launches take small blocks, to reach more multiprocessors.
  const int64_t all_threads = job.groups * plan.units * lanes;
  const bool small = all_threads < context.multiprocessors() * kShortThreads;
  const int threads = larger(lanes, small ? 2 * kWarp : kShortThreads);
  Shape shape{ceil_div(all_threads, threads), threads};
  if constexpr (kHow == Combine::kExactSum) {
    shape.shared_bytes = threads / kWarp * sizeof(ExactRoom<Term>);
  }
  launch(context, reduce_by_teams<Reader, kHow>, shape, job, plan);
  return plan.probes;
}

}  // namespace

Probes reduce_short_groups(Context& context, const Job& job) {
  Probes probes;
  const auto run_with = [&](auto reader, auto how) {
    probes = run<decltype(reader), decltype(how)::value>(context, job);
  };
  if (has_aligned_quads(job)) {
    with_reader<4>(job, run_with);
  } else {
    with_reader<1>(job, run_with);
  }
  return probes;
}

}  // namespace reduce::cuda
