// Rows grouped by index. Few groups are added up in shared memory in one pass. Many are sorted
// by counting, in whatever order the atomics land, and then reduced as segments.
#include <cub/device/device_scan.cuh>

#include "cuda/cells.cuh"

namespace reduce::cuda {
namespace {

__device__ __noinline__ void fail_on_index() {
  assert(false && "torch_reduce: index must be below num_groups");
}

// Negative for a row left out.
__device__ __forceinline__ int64_t checked_group(int64_t entry, int64_t groups) {
  if (entry < groups) return entry;
  fail_on_index();
  return -1;
}

template <class T, Combine kHow>
__global__ void __launch_bounds__(kScatterThreads, kScatterBlocksPerSm)
    scatter_to_cells(const __grid_constant__ Job job, IndexArray index, bool aligned_quads,
                     Cells<kHow, Widened<T>> cells, Partials partials) {
  using Reader = ValueReader<T, 4>;
  let_successor_start();
  cells.clear();
  const auto across = static_cast<int>(ceil_div(cells.sums, Reader::kSlots));
  const int down = kScatterThreads / across;
  const int unit = thread_in_block() % across;
  const int64_t step = int64_t{down} * Reader::kRows;
  const int64_t end = thread_in_block() < across * down ? job.rows : 0;
  for (int64_t row = blockIdx.x * step + thread_in_block() / across; row < end;
       row += gridDim.x * step) {
    const Batch<Reader::kRows> batch(row, down, end);
    int64_t entry[Reader::kRows];
    batch.fetch(index, entry);
    const auto tile = Reader::read(job, {0, unit, aligned_quads}, batch);
#pragma unroll
    for (int i = 0; i < Reader::kRows; ++i) {
      if (checked_group(entry[i], job.groups) < 0) continue;
      const auto group = static_cast<int>(entry[i]);
      if (unit == 0) cells.count(group, 1);
#pragma unroll
      for (int slot = 0; slot < Reader::kSlots; ++slot) {
        const int sum = unit * Reader::kSlots + slot;
        if (sum < cells.sums)
          CellOps<kHow, Widened<T>>::add(cells.cell(group, sum), tile.term[i][slot]);
      }
    }
  }
  cells.publish(cells.sums, [&](int group, int sum) {
    return partials.at(group * gridDim.x + blockIdx.x, sum);
  });
}

// False if the groups do not fit in shared memory.
template <class T, Combine kHow>
bool try_scatter_to_cells(Context& context, const Job& job, IndexArray index) {
  using BlockCells = Cells<kHow, Widened<T>>;
  const size_t room = context.device().sharedMemPerMultiprocessor / kScatterBlocksPerSm -
                      context.device().reservedSharedMemPerBlock;
  const int64_t blocks =
      larger<int64_t>(1, smaller(job.rows * job.columns / (kScatterThreads * 16),
                                 context.multiprocessors() * kScatterBlocksPerSm));
  if (job.groups == 0 || job.columns == 0 || job.groups * job.columns > kScatterThreads * 4 ||
      job.rows / blocks > INT32_MAX / 2) {
    return false;
  }
  const auto cells =
      BlockCells::fitting(static_cast<int>(job.groups), static_cast<int>(job.columns), room);
  if (cells.replicas < kMinScatterReplicas) return false;

  const auto kernel = scatter_to_cells<T, kHow>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(room)));
  const Partials partials = BlockCells::partials(context, job, job.groups * blocks);
  launch(context, kernel, {blocks, kScatterThreads, cells.bytes()}, job, index,
         has_aligned_quads(job), cells, partials);
  merge_partials(context, job, {0, blocks, {}}, partials);
  return true;
}

// Counts each group, and gives each row its rank in its group. A run of neighbouring lanes with
// one group shares an atomic, so a sorted index does not queue up on its counters.
template <class Row>
__global__ void rank_rows(IndexArray index, int64_t rows, int64_t groups, Row* counts, Row* ranks) {
  using Counter = std::conditional_t<sizeof(Row) == 4, unsigned, unsigned long long>;
  const int64_t row = thread_in_grid();
  const int64_t group = row < rows ? checked_group(index[row], groups) : -1;
  const int lane = lane_in_warp();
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
  if (row < rows) ranks[row] = static_cast<Row>(first) + (lane - leader);
}

template <class Row>
__global__ void place_rows(IndexArray index, int64_t rows, int64_t groups, const Row* offsets,
                           const Row* ranks, Row* order) {
  const int64_t row = thread_in_grid();
  if (row >= rows) return;
  const int64_t group = index[row];
  if (group >= 0 && group < groups) order[offsets[group] + ranks[row]] = static_cast<Row>(row);
}

template <class Row>
Job sorted_by_group(Context& context, const Job& job, IndexArray index) {
  Row* offsets = cleared_scratch<Row>(context, job.groups + 1);
  Row* ranks = context.scratch<Row>(job.rows);
  Row* order = context.scratch<Row>(job.rows);
  const Shape shape = one_thread_each(job.rows);
  launch(context, rank_rows<Row>, shape, index, job.rows, job.groups, offsets, ranks);
  run_cub(context, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, offsets, job.groups + 1, context.stream());
  });
  launch(context, place_rows<Row>, shape, index, job.rows, job.groups, offsets, ranks, order);
  return job.grouped_by(offsets, order, job.rows);
}

}  // namespace

void CudaBackend::scatter(const Job& job, IndexArray index) {
  const bool done =
      is_float(job.values.kind) && with_float_type(job.values.kind, [&](auto zero) {
        using T = decltype(zero);
        return job.operation == Operation::kExtremes
                   ? try_scatter_to_cells<T, Combine::kExtremes>(context_, job, index)
                   : try_scatter_to_cells<T, Combine::kExactSum>(context_, job, index);
      });
  if (done) return;
  with_row_number_type(job.rows, [&](auto zero) {
    const Job segments = sorted_by_group<decltype(zero)>(context_, job, index);
    if (job.groups * job.columns > 0) reduce(segments);
  });
}

}  // namespace reduce::cuda
