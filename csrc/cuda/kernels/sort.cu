// Rows grouped by index. Where no one-pass kernel serves, rows are sorted by counting, in whatever
// order the atomics land, and then reduced as segments.
#include "cuda/backend.h"
#include "cuda/kernels/running_sum.cuh"
#include "cuda/read/lists.cuh"

namespace reduce::cuda {
namespace {

// Counts the warp's rows, and returns each one's rank in its group. Lanes with one group share an
// atomic, so that neither a sorted index nor a crowded group queues up on its counter.
template <class Row>
__device__ __forceinline__ Row count_row(Row* counts, int64_t group) {
  const unsigned peers = __match_any_sync(kWholeWarp, static_cast<Row>(larger<int64_t>(group, -1)));
  const int earlier = __popc(peers & ((1U << lane_in_warp()) - 1));
  Row first = 0;
  if (earlier == 0 && group >= 0)
    first = atomic_add(counts + group, static_cast<Row>(__popc(peers)));
  return __shfl_sync(kWholeWarp, first, __ffs(static_cast<int>(peers)) - 1) + earlier;
}

// Calls `visit(row, group)` with whole warps. The group is negative past the last row.
template <class Visit>
__device__ __forceinline__ void for_each_entry(const Groups& index, const Visit& visit) {
  for (int64_t row = thread_in_grid(); row - lane_in_warp() < index.rows; row += threads_in_grid())
    visit(row, row < index.rows ? checked_group(index.list[row], index.groups) : -1);
}

template <class Row>
__global__ void rank_rows(Groups index, OnlyIf only_if, Row* counts, Row* ranks) {
  if (only_if.is_already_done()) return;
  for_each_entry(index, [&](int64_t row, int64_t group) {
    const Row rank = count_row(counts, group);
    if (group >= 0) ranks[row] = rank;
  });
}

__global__ void count_many_groups(Groups index, int64_t* sizes) {
  for_each_entry(index, [&](int64_t /*row*/, int64_t group) { count_row(sizes, group); });
}

// A block reads fewer than 2^32 rows, as the grid fills the device.
__global__ void count_few_groups(Groups index, int64_t* sizes) {
  auto* own = dynamic_shared<unsigned>();
  for (int group = thread_in_block(); group < index.groups; group += kSimpleThreads) own[group] = 0;
  __syncthreads();
  for_each_entry(index, [&](int64_t /*row*/, int64_t group) {
    if (group >= 0) atomicAdd(own + group, 1U);
  });
  __syncthreads();
  for (int group = thread_in_block(); group < index.groups; group += kSimpleThreads) {
    if (own[group] != 0) atomic_add(sizes + group, int64_t{own[group]});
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

void CudaBackend::count(const Groups& index, int64_t* sizes) {
  clear(context_, sizes, index.groups * sizeof(int64_t));
  LaunchShape shape = one_wave(context_, index.rows);
  if (index.groups > kSharedCounts) return launch(context_, count_many_groups, shape, index, sizes);
  shape.shared_bytes = index.groups * sizeof(unsigned);
  launch(context_, count_few_groups, shape, index, sizes);
}

Job sorted_by_group(Context& context, const Job& job) {
  return with_row_number_type(
      larger(larger(job.rows, job.groups), job.source_rows()), [&]<class Row>(Row /*zero*/) {
        Row* offsets = cleared_scratch<Row>(context, job.groups + 1);
        Row* ranks = context.scratch<Row>(job.rows);
        Row* order = context.scratch<Row>(job.rows);
        Row* sources = job.values.gather ? context.scratch<Row>(job.rows) : order;
        const LaunchShape shape = one_wave(context, job.rows);
        launch(context, rank_rows<Row>, shape, static_cast<const Groups&>(job), context.only_if,
               offsets + 1, ranks);
        running_sum(context, offsets, job.groups + 1);
        launch(context, place_rows<Row>, shape, job, context.only_if, offsets, ranks, order,
               sources);
        return job.sorted(offsets, job.rows, order, sources);
      });
}

}  // namespace reduce::cuda
