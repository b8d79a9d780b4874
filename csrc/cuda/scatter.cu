// Rows grouped by index. Where no one-pass kernel serves, rows are sorted by counting, in whatever
// order the atomics land, and then reduced as segments.
#include "cuda/batch.cuh"
#include "cuda/plans.h"
#include "cuda/running_sum.cuh"

namespace reduce::cuda {
namespace {

// Counts each group, and gives each row its rank in its group. A run of neighbouring lanes with
// one group shares an atomic, so a sorted index does not queue up on its counters.
template <class Row>
__global__ void rank_rows(const __grid_constant__ Job job, IndexArray index, Row* counts,
                          Row* ranks) {
  using Counter = std::conditional_t<sizeof(Row) == 4, unsigned, unsigned long long>;
  if (job.is_already_done()) return;
  const int lane = lane_in_warp();
  for (int64_t row = thread_in_grid(); row - lane < job.rows; row += threads_in_grid()) {
    const int64_t group = row < job.rows ? checked_group(index[row], job.groups) : -1;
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
__global__ void place_rows(const __grid_constant__ Job job, IndexArray index, const Row* offsets,
                           const Row* ranks, Row* order) {
  if (job.is_already_done()) return;
  for (int64_t row = thread_in_grid(); row < job.rows; row += threads_in_grid()) {
    const int64_t group = index[row];
    if (group >= 0 && group < job.groups)
      order[offsets[group] + ranks[row]] = static_cast<Row>(row);
  }
}

template <class Row>
Job sorted_by_group(Context& context, const Job& job, IndexArray index) {
  Row* offsets = cleared_scratch<Row>(context, job.groups + 1);
  Row* ranks = context.scratch<Row>(job.rows);
  Row* order = context.scratch<Row>(job.rows);
  const Shape shape = one_wave(context, job.rows);
  launch(context, rank_rows<Row>, shape, job, index, offsets + 1, ranks);
  running_sum(context, offsets, job.groups + 1);
  launch(context, place_rows<Row>, shape, job, index, offsets, ranks, order);
  return job.grouped_by(offsets, order, job.rows);
}

}  // namespace

void CudaBackend::scatter(const Job& job, IndexArray index) {
  if (job.has_results() && try_scatter_to_few(context_, job, index)) return;
  Job rest = job;
  if (job.has_results()) rest.only_if = scatter_in_fixed_point(context_, job, index);
  with_row_number_type(job.rows, [&](auto zero) {
    const Job segments = sorted_by_group<decltype(zero)>(context_, rest, index);
    if (job.has_results()) reduce(segments);
  });
}

}  // namespace reduce::cuda
