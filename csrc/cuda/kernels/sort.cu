// Rows grouped by index. Where no one-pass kernel serves, rows are sorted by counting, in whatever
// order the atomics land, and then reduced as segments.
#include "cuda/backend.h"
#include "cuda/kernels/running_sum.cuh"
#include "cuda/read/lists.cuh"

namespace reduce::cuda {
namespace {

// Counts each group, and gives each row its rank in its group. A run of neighbouring lanes with
// one group shares an atomic, so a sorted index does not queue up on its counters.
template <class Row>
__global__ void rank_rows(const __grid_constant__ Job job, OnlyIf only_if, Row* counts,
                          Row* ranks) {
  using Counter = std::conditional_t<sizeof(Row) == 4, unsigned, unsigned long long>;
  if (only_if.is_already_done()) return;
  const int lane = lane_in_warp();
  for (int64_t row = thread_in_grid(); row - lane < job.rows; row += threads_in_grid()) {
    const int64_t group = row < job.rows ? checked_group(job.list[row], job.groups) : -1;
    const int64_t previous = __shfl_up_sync(kWholeWarp, group, 1);
    const unsigned starts = __ballot_sync(kWholeWarp, lane == 0 || group != previous);
    const int leader = bit_width(starts & (kWholeWarp >> (kWarp - 1 - lane))) - 1;
    Counter first = 0;
    if (lane == leader && group >= 0) {
      const unsigned later = starts >> lane >> 1;
      const Counter run = later != 0 ? __ffs(static_cast<int>(later)) : kWarp - lane;
      first = atomicAdd(reinterpret_cast<Counter*>(counts + group), run);
    }
    first = __shfl_sync(kWholeWarp, first, leader);
    if (row < job.rows) ranks[row] = static_cast<Row>(first) + (lane - leader);
  }
}

template <class Row>
__global__ void place_rows(const __grid_constant__ Job job, OnlyIf only_if, const Row* offsets,
                           const Row* ranks, Row* order, Row* sources) {
  if (only_if.is_already_done()) return;
  for (int64_t row = thread_in_grid(); row < job.rows; row += threads_in_grid()) {
    const int64_t group = job.list[row];
    if (!job.values.has_source(row)) fail_on_order();
    if (group < 0 || group >= job.groups) continue;
    const int64_t place = offsets[group] + ranks[row];
    order[place] = static_cast<Row>(row);
    if (job.values.gather) sources[place] = static_cast<Row>(job.values.gather[row]);
  }
}

}  // namespace

Job sorted_by_group(Context& context, const Job& job) {
  return with_row_number_type(larger(job.rows, job.source_rows()), [&]<class Row>(Row /*zero*/) {
    Row* offsets = cleared_scratch<Row>(context, job.groups + 1);
    Row* ranks = context.scratch<Row>(job.rows);
    Row* order = context.scratch<Row>(job.rows);
    Row* sources = job.values.gather ? context.scratch<Row>(job.rows) : order;
    const LaunchShape shape = one_wave(context, job.rows);
    launch(context, rank_rows<Row>, shape, job, context.only_if, offsets + 1, ranks);
    running_sum(context, offsets, job.groups + 1);
    launch(context, place_rows<Row>, shape, job, context.only_if, offsets, ranks, order, sources);
    return job.sorted(offsets, job.rows, order, sources);
  });
}

}  // namespace reduce::cuda
