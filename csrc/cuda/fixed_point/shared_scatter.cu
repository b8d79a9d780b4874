// Scatter to few groups: every block keeps all of them in shared memory.
#include "cuda/accumulate/shared_accumulators.cuh"
#include "cuda/load/terms.cuh"

namespace reduce::cuda {
namespace {

template <class T, Combine kHow>
__global__ void __launch_bounds__(SharedScatterPolicy::kThreads, SharedScatterPolicy::kBlocksPerSm)
    add_to_bins(const __grid_constant__ Job job, bool is_vec4_aligned, int64_t part_rows,
                SharedAccumulators<kHow, RealOf<T>> bins, Partials partials) {
  using Loader = ValueLoader<T, 4>;
  using Ops = AccumulatorOps<kHow, RealOf<T>>;
  let_successor_start();
  bins.clear();
  const auto across = static_cast<int>(ceil_div(bins.sums, Loader::kSums));
  const int down = SharedScatterPolicy::kThreads / across;
  const int unit = thread_in_block() % across;
  const int first_sum = unit * Loader::kSums;
  const int64_t begin = blockIdx.x * part_rows;
  const int64_t end = thread_in_block() < across * down ? min(job.rows, begin + part_rows) : begin;
  const Loader loader(job, {0, unit, is_vec4_aligned});
  // The block carries together, before the threads that share a replica could fill its words.
  const int sharers = min(down, SharedScatterPolicy::kThreads / bins.replicas);
  const int steps_per_carry =
      AccumulatorOps<Combine::kExactSum, float>::kRoom / (sharers * Loader::kRows);
  RowStep<Loader::kRows> row_step({{begin + thread_in_block() / across, end}, down});
  for (int step = 1, row = 0; row < part_rows;
       ++step, row += down * Loader::kRows, row_step.advance()) {
    int64_t entry[Loader::kRows];
    row_step.fetch(job.list, entry);
    const auto loaded = loader.load(row_step, row_step.where([&](int i) { return entry[i] < 0; }));
#pragma unroll
    for (int i = 0; i < Loader::kRows; ++i) {
      if (checked_group(job, entry[i], row_step.has(i)) < 0) continue;
      const auto group = static_cast<int>(entry[i]);
      if (unit == 0) bins.count(group, 1);
#pragma unroll
      for (int slot = 0; slot < Loader::kSums; ++slot) {
        if (first_sum + slot < bins.sums)
          Ops::add(bins.bin(group, first_sum + slot), loaded.term[i][slot]);
      }
    }
    if (step % steps_per_carry == 0) bins.carry_all();
  }
  bins.publish(bins.groups * bins.sums, [&](int bin, int word, int64_t total) {
    partials.at(bin / bins.sums * gridDim.x + blockIdx.x, bin % bins.sums)[word] = total;
  });
}

}  // namespace

void scatter_in_shared_memory(Context& context, const Job& job) {
  const size_t room = context.device().bytes_for_scatter_block();
  const int64_t blocks =
      std::clamp<int64_t>(job.rows * job.columns / SharedScatterPolicy::kMinElementsPerBlock, 1,
                          context.multiprocessors() * SharedScatterPolicy::kBlocksPerSm);
  const int64_t part_rows = ceil_div(job.rows, blocks);
  with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
    using BlockBins = SharedAccumulators<decltype(how)::value, RealOf<T>>;
    const auto bins =
        BlockBins::fitting(static_cast<int>(job.groups), static_cast<int>(job.columns), room);
    const auto kernel = add_to_bins<T, decltype(how)::value>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(room)));
    const Partials partials = BlockBins::partials(context, job, job.groups * blocks);
    launch(context, kernel, {blocks, SharedScatterPolicy::kThreads, bins.bytes()}, job,
           has_aligned_vec4(job), part_rows, bins, partials);
    merge_partials(context, job, {part_rows, blocks}, partials);
  });
}

}  // namespace reduce::cuda
