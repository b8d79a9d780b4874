// Scatter to few groups: every block keeps all of them in shared memory.
#include "cuda/cells.cuh"
#include "cuda/readers.cuh"

namespace reduce::cuda {
namespace {

template <class T, Combine kHow>
__global__ void __launch_bounds__(kScatterThreads, kScatterBlocksPerSm)
    scatter_to_cells(const __grid_constant__ Job job, IndexArray index, bool aligned_quads,
                     int64_t part_rows, Cells<kHow, Widened<T>> cells, Partials partials) {
  using Reader = ValueReader<T, 4>;
  using Ops = CellOps<kHow, Widened<T>>;
  let_successor_start();
  cells.clear();
  const auto across = static_cast<int>(ceil_div(cells.sums, Reader::kSlots));
  const int down = kScatterThreads / across;
  const int unit = thread_in_block() % across;
  const int first_sum = unit * Reader::kSlots;
  const int64_t begin = blockIdx.x * part_rows;
  const int64_t end =
      thread_in_block() < across * down ? smaller(job.rows, begin + part_rows) : begin;
  const Reader reader(job, {0, unit, aligned_quads});
  // The block carries together, before the threads that share a replica could fill its words.
  const int sharers = smaller(down, kScatterThreads / cells.replicas);
  const int steps_per_carry = CellOps<Combine::kExactSum, float>::kRoom / (sharers * Reader::kRows);
  Batch<Reader::kRows> batch({begin + thread_in_block() / across, end}, down);
  for (int step = 1, row = 0; row < part_rows;
       ++step, row += down * Reader::kRows, batch.advance()) {
    int64_t entry[Reader::kRows];
    batch.fetch(index, entry);
    const auto tile = reader.read(batch);
#pragma unroll
    for (int i = 0; i < Reader::kRows; ++i) {
      if (checked_group(entry[i], job.groups) < 0) continue;
      const auto group = static_cast<int>(entry[i]);
      if (unit == 0) cells.count(group, 1);
#pragma unroll
      for (int slot = 0; slot < Reader::kSlots; ++slot) {
        if (first_sum + slot < cells.sums)
          Ops::add(cells.cell(group, first_sum + slot), tile.term[i][slot]);
      }
    }
    if (step % steps_per_carry == 0) cells.carry_all();
  }
  cells.publish(cells.groups * cells.sums, [&](int cell) {
    return partials.at(cell / cells.sums * gridDim.x + blockIdx.x, cell % cells.sums);
  });
}

template <class T, Combine kHow>
bool try_with_cells(Context& context, const Job& job, IndexArray index) {
  using BlockCells = Cells<kHow, Widened<T>>;
  const size_t room = context.device().sharedMemPerMultiprocessor / kScatterBlocksPerSm -
                      context.device().reservedSharedMemPerBlock;
  const int64_t blocks = std::clamp<int64_t>(job.rows * job.columns / kMinScatterElements, 1,
                                             context.multiprocessors() * kScatterBlocksPerSm);
  const int64_t part_rows = ceil_div(job.rows, blocks);
  // A row's units fit a block, and a part's rows an int.
  if (job.groups * job.columns > 4 * kScatterThreads || part_rows > INT32_MAX / 2) return false;
  const auto cells =
      BlockCells::fitting(static_cast<int>(job.groups), static_cast<int>(job.columns), room);
  if (cells.replicas < kMinScatterReplicas) return false;

  const auto kernel = scatter_to_cells<T, kHow>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(room)));
  const Partials partials = BlockCells::partials(context, job, job.groups * blocks);
  launch(context, kernel, {blocks, kScatterThreads, cells.bytes()}, job, index,
         has_aligned_quads(job), part_rows, cells, partials);
  merge_partials(context, job, {part_rows, blocks, 1, {}}, partials);
  return true;
}

}  // namespace

bool try_scatter_to_few(Context& context, const Job& job, IndexArray index) {
  return is_float(job.values.kind) && with_float_job(job, [&](auto zero, auto how) {
           return try_with_cells<decltype(zero), decltype(how)::value>(context, job, index);
         });
}

}  // namespace reduce::cuda
