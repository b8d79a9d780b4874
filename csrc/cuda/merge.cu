// The grid stage: adds up what blocks found for each result, and rounds it.
#include "cuda/launch.cuh"
#include "cuda/plans.h"
#include "job/results.h"

namespace reduce::cuda {
namespace {

// `words` holds the output's merged cells, back to back.
__device__ void store_merged(const Job& job, Target target, int64_t* words, bool narrow) {
  const auto first = static_cast<uint64_t>(words[0]);
  const auto second = static_cast<uint64_t>(words[1]);
  if (job.operation == Operation::kIntegerSum) return store_integer_sum(job, target, {first});
  if (job.operation != Operation::kExtremes) {
    return store_exact(job, target, words, narrow ? layout_for<float>() : layout_for<double>());
  }
  if (!narrow) return store_extremes<uint64_t>(job, target, {first, second});
  store_extremes<uint32_t>(job, target,
                           {static_cast<uint32_t>(first), static_cast<uint32_t>(second)});
}

// The whole block merges `slots` for one output. Threads lie across its words, then down the slots.
__device__ void merge_output(const Job& job, const Partials& partials, Target target,
                             RowRange slots) {
  __shared__ int64_t found[kWideMergeThreads];
  __shared__ int64_t work[kExactWorkWords];
  __shared__ int64_t count;
  const int across = job.sums_per_output() * partials.width;
  const auto down = static_cast<int>(smaller<int64_t>(blockDim.x / across, slots.size()));
  const int word = thread_in_block() % across;
  const bool is_count = word % partials.width == partials.width - 1;
  const bool by_maximum = job.operation == Operation::kExtremes && !is_count;
  int64_t total = 0;
  if (thread_in_block() < across * down) {
    constexpr int kLoads = 8;
    const int64_t* source = partials.at(0, target.output * job.sums_per_output()) + word;
    for (int64_t slot = slots.begin + thread_in_block() / across; slot < slots.end;
         slot += kLoads * down) {
      int64_t loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int64_t own = slot + i * down;
        loaded[i] = own < slots.end ? source[own * partials.sums * partials.width] : 0;
      }
#pragma unroll
      for (const int64_t value : loaded) total = merge_words(total, value, by_maximum);
    }
    found[thread_in_block()] = total;
  }
  __syncthreads();
  if (thread_in_block() < across) {
#pragma unroll 8
    for (int i = 1; i < down; ++i) total = merge_words(total, found[i * across + word], by_maximum);
    if (!is_count) work[word - word / partials.width] = total;
    if (word == partials.width - 1) count = total;
  }
  __syncthreads();
  if (thread_in_block() == 0) {
    store_merged(job, {target.group, target.output, count}, work, partials.narrow);
  }
}

__global__ void __launch_bounds__(kWideMergeThreads)
    merge_padded(const __grid_constant__ Job job, int64_t parts, Partials partials) {
  const auto outputs = static_cast<unsigned>(job.outputs());
  const int64_t group = blockIdx.x / outputs;
  wait_for_predecessor();
  merge_output(job, partials, {group, blockIdx.x % outputs, 0},
               {group * parts, (group + 1) * parts});
}

// Most probes have no long group, so each warp checks 32 of its block's at once.
__global__ void __launch_bounds__(kMergeThreads)
    merge_ragged(const __grid_constant__ Job job, Split split, Partials partials) {
  wait_for_predecessor();
  const int64_t* owner = split.probes.owner;
  const int64_t items = split.probes.count * job.outputs();
  for (int64_t first = blockIdx.x; first < items; first += int64_t{gridDim.x} * kWarp) {
    const int64_t own = (first + int64_t{gridDim.x} * lane_in_warp()) / job.outputs();
    const int64_t here = own < split.probes.count ? owner[own] : -1;
    const int64_t before = own > 0 && own < split.probes.count ? owner[own - 1] : -1;
    for (unsigned starts = __ballot_sync(kWholeWarp, here >= 0 && here != before); starts != 0;) {
      const int64_t item = first + int64_t{gridDim.x} * pop_lane(starts);
      const int64_t probe = item / job.outputs();
      const RowRange rows = job.rows_of(owner[probe]);
      merge_output(
          job, partials, {owner[probe], item % job.outputs(), 0},
          {probe + rows.begin / split.part_rows, probe + ceil_div(rows.end, split.part_rows)});
    }
  }
}

__global__ void finish_states(const __grid_constant__ Job job) {
  __shared__ int64_t work[kWarp / 2][kExactWorkWords];
  if (thread_in_grid() < job.columns) store_from_state(job, thread_in_grid(), work[threadIdx.x]);
}

}  // namespace

void merge_partials(const Context& context, const Job& job, const Split& split,
                    const Partials& partials) {
  if (job.offsets) {
    const int64_t blocks =
        smaller(split.probes.count * job.outputs(), 4 * context.multiprocessors());
    return launch(context, merge_ragged, {blocks, kMergeThreads, 0, true}, job, split, partials);
  }
  const int64_t across = job.sums_per_output() * partials.width;
  const int64_t most = split.parts > kManyPartials ? kWideMergeThreads : kMergeThreads;
  const auto threads =
      static_cast<int>(smaller(ceil_div(across * split.parts, kWarp) * kWarp, most));
  launch(context, merge_padded, {job.groups * job.outputs(), threads, 0, true}, job, split.parts,
         partials);
}

void CudaBackend::finish(const Job& job) {
  launch(context_, finish_states, {ceil_div(job.columns, kWarp / 2), kWarp / 2}, job);
}

}  // namespace reduce::cuda
