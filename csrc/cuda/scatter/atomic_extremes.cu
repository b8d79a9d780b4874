// Finds the minima or the maxima of a few narrow columns in many groups, with atomics on a table of
// ranks. A maximum does not depend on the order of its atomics, so the rows need no sort.
#include "cuda/load/row_step.cuh"
#include "job/results.h"

namespace reduce::cuda {
namespace {

// The wanted extreme has the highest rank of all numbers, and a NaN ranks above it. Only a NaN's
// key could give rank 0, so no value has that rank, and it marks an empty group.
REDUCE_DEVICE unsigned rank_of(const Job& job, float value) {
  if (value != value) return UINT32_MAX;
  return job.maximum != nullptr ? key_of(value) : ~key_of(value);
}

// Threads lie across the columns, then down the rows.
template <class T>
__global__ void raise_ranks(const __grid_constant__ Job job, FastDivisor<int> columns, int down,
                            unsigned* ranks) {
  constexpr int kRows = kScatteredPerThread;
  const int column = columns.remainder(thread_in_block());
  const int row = columns.quotient(thread_in_block());
  if (row >= down) return;
  const int64_t first = int64_t{blockIdx.x} * down * kRows;
  const RowStep<kRows> step({{first + row, min(job.rows, first + down * kRows)}, down});
  int64_t group[kRows];
  step.fetch(job.list, group, ReadOnce{});
  T raw[kRows] = {};
  step.visit(static_cast<const T*>(job.values.data) + column * job.values.column_stride,
             job.values.row_stride, [&](int i, const T* value) { raw[i] = ReadOnce{}(value); });
  // Reading a rank first spares most atomics of a large group, which would queue on one word.
  unsigned seen[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool is_kept = checked_group(job, group[i], step.has(i)) >= 0;
    seen[i] = is_kept ? __ldcg(ranks + group[i] * columns.value + column) : UINT32_MAX;
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const unsigned rank = rank_of(job, as_real(raw[i]));
    if (rank > seen[i]) atomicMax(ranks + group[i] * columns.value + column, rank);
  }
}

__global__ void store_ranked(const __grid_constant__ Job job, const unsigned* ranks) {
  if (thread_in_grid() >= job.groups * job.columns) return;
  const unsigned rank = ranks[thread_in_grid()];
  Extremes<unsigned> extreme;
  extreme.add(job.maximum != nullptr ? rank : ~rank);
  store_total(job, {0, thread_in_grid(), rank != 0 ? 1 : 0}, extreme);
}

}  // namespace

void scatter_extremes_atomically(Context& context, const Job& job) {
  auto* ranks = cleared_scratch<unsigned>(context, job.groups * job.columns);
  const auto columns = static_cast<int>(job.columns);
  const int down = kSimpleThreads / columns;
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    launch(context, raise_ranks<T>,
           {ceil_div(job.rows, down * kScatteredPerThread), kSimpleThreads}, job,
           FastDivisor<int>(columns), down, ranks);
  });
  launch(context, store_ranked, one_thread_each(job.groups * job.columns), job, ranks);
}

}  // namespace reduce::cuda
