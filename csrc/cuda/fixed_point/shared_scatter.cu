// A scatter to few groups. Each block adds a chunk of rows into shared accumulators for all groups.
#include "cuda/accumulate/shared_accumulators.cuh"
#include "cuda/load/terms.cuh"

namespace reduce::cuda {
namespace {

template <class T, Combine kHow>
__global__ void __launch_bounds__(SharedScatterPolicy::kThreads, SharedScatterPolicy::kBlocksPerSm)
    scatter_chunks(const __grid_constant__ Job job, bool is_vec4_aligned, int64_t chunk_rows,
                   SharedAccumulators<kHow, RealOf<T>> shared, Partials partials) {
  using Loader = ValueLoader<T, 4>;
  using Ops = AccumulatorOps<kHow, RealOf<T>>;
  let_successor_start();
  shared.clear();
  const auto across = static_cast<int>(ceil_div(shared.sums, Loader::kSums));
  const int down = SharedScatterPolicy::kThreads / across;
  const int tile = thread_in_block() % across;
  const int first_sum = tile * Loader::kSums;
  const int64_t begin = blockIdx.x * chunk_rows;
  const int64_t end = thread_in_block() < across * down ? min(job.rows, begin + chunk_rows) : begin;
  const Loader loader(job, {0, tile, is_vec4_aligned});
  // The whole block carries at once, before the threads that share a replica could overflow it.
  const int threads_per_replica = min(down, SharedScatterPolicy::kThreads / shared.replicas);
  const int steps_per_carry =
      AccumulatorOps<Combine::kExactSum, float>::kRoom / (threads_per_replica * Loader::kRows);
  RowStep<Loader::kRows> row_step({{begin + thread_in_block() / across, end}, down});
  for (int step = 1, row = 0; row < chunk_rows;
       ++step, row += down * Loader::kRows, row_step.advance()) {
    int64_t entry[Loader::kRows];
    row_step.fetch(job.list, entry);
    const auto loaded = loader.load(row_step, row_step.where([&](int i) { return entry[i] < 0; }));
#pragma unroll
    for (int i = 0; i < Loader::kRows; ++i) {
      if (checked_group(job, entry[i], row_step.has(i)) < 0) continue;
      const auto group = static_cast<int>(entry[i]);
      if (tile == 0) shared.count(group, 1);
#pragma unroll
      for (int sum = 0; sum < Loader::kSums; ++sum) {
        if (first_sum + sum < shared.sums)
          Ops::add(shared.at(group, first_sum + sum), loaded.term[i][sum]);
      }
    }
    if (step % steps_per_carry == 0) shared.carry_all();
  }
  shared.publish(shared.groups * shared.sums, [&](int number, int word, int64_t total) {
    partials.at(number / shared.sums * gridDim.x + blockIdx.x, number % shared.sums)[word] = total;
  });
}

}  // namespace

void scatter_in_shared_memory(Context& context, const Job& job) {
  const size_t room = context.device().bytes_for_scatter_block();
  const int64_t blocks =
      std::clamp<int64_t>(job.rows * job.columns / SharedScatterPolicy::kMinElementsPerBlock, 1,
                          context.multiprocessors() * SharedScatterPolicy::kBlocksPerSm);
  const int64_t chunk_rows = ceil_div(job.rows, blocks);
  with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
    using Accumulators = SharedAccumulators<decltype(how)::value, RealOf<T>>;
    const auto shared =
        Accumulators::fitting(static_cast<int>(job.groups), static_cast<int>(job.columns), room);
    const auto kernel = scatter_chunks<T, decltype(how)::value>;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(room)));
    const Partials partials = Accumulators::partials(context, job, job.groups * blocks);
    launch(context, kernel, {blocks, SharedScatterPolicy::kThreads, shared.bytes()}, job,
           has_aligned_vec4(job), chunk_rows, shared, partials);
    merge_partials(context, job, {chunk_rows, blocks}, partials);
  });
}

}  // namespace reduce::cuda
