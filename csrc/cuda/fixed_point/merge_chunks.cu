// Adds up and rounds the partials of the fixed-point route and of the shared scatter.
#include "cuda/device/launch.cuh"
#include "cuda/fixed_point/chunks.h"
#include "cuda/fixed_point/store_merged.cuh"

namespace reduce::cuda {
namespace {

// The whole block merges one output of the partials in `range`. Threads lie across the output's
// words, and then down the partials. They work out their addresses before the partials are ready.
template <bool kExtremes>
REDUCE_DEVICE void merge_output(const Job& job, const Partials& partials, int64_t group,
                                int64_t output, RowRange range) {
  constexpr int kLoads = FixedPointPolicy::kPartialsPerThread;
  __shared__ int64_t totals[FixedPointPolicy::kMergeThreads];
  __shared__ int64_t work[kExactWorkWords];
  __shared__ int64_t count;
  __shared__ int first_used;
  __shared__ int last_used;
  const int across = job.sums_per_output() * partials.words_per_sum;
  const auto size = static_cast<int>(range.size());
  const int down = min(static_cast<int>(blockDim.x) / across, size);
  const int word = thread_in_block() % across;
  const int sum = word / partials.words_per_sum;
  const bool is_count = word + 1 == (sum + 1) * partials.words_per_sum;
  const bool by_maximum = kExtremes && !is_count;
  const int first = thread_in_block() < across * down ? thread_in_block() / across : size;
  const int64_t* source = partials.at(range.begin + first, output * job.sums_per_output()) + word;
  const int64_t jump = down * partials.sums * partials.words_per_sum;
  if (thread_in_block() == 0) first_used = last_used = UsedWords::kOnes;
  wait_for_predecessor();

  int64_t total = 0;
#pragma unroll 1
  for (int partial = first; partial < size; partial += kLoads * down) {
    int64_t loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i, source += jump)
      loaded[i] = partial + i * down < size ? __ldcg(source) : 0;
#pragma unroll
    for (const int64_t value : loaded) total = merge_words(total, value, by_maximum);
  }
  totals[thread_in_block()] = total;
  __syncthreads();
  if (thread_in_block() < across) {
#pragma unroll 8
    for (int i = 1; i < down; ++i)
      total = merge_words(total, totals[i * across + word], by_maximum);
    if (!is_count) work[word - sum] = total;
    if (is_count && sum == 0) count = total;
    if (!kExtremes && !partials.is_narrow && !is_count && total != 0) {
      atomicMin(&first_used, word - sum * partials.words_per_sum);
      atomicMax(&last_used, word - sum * partials.words_per_sum);
    }
  }
  __syncthreads();
  if (thread_in_block() == 0)
    store_merged<kExtremes>(job, {group, output, count}, work, partials.is_narrow,
                            {first_used, last_used});
}

// For padded groups and an index: a block for each output of each group.
template <bool kExtremes>
__global__ void __launch_bounds__(FixedPointPolicy::kMergeThreads)
    merge_by_group(const __grid_constant__ Job job, const __grid_constant__ Chunking chunking,
                   Partials partials) {
  const auto outputs = static_cast<unsigned>(job.outputs());
  const int64_t group = blockIdx.x / outputs;
  const RowRange range{group * chunking.partials_per_group(),
                       (group + 1) * chunking.partials_per_group()};
  merge_output<kExtremes>(job, partials, group, blockIdx.x % outputs, range);
}

// For ragged groups: a block for each output of each probe that is the first of a long group. Few
// probes are, so each lane checks a different one. All warps of a block check the same 32.
template <bool kExtremes>
__global__ void __launch_bounds__(FixedPointPolicy::kMergeThreads)
    merge_by_probe(const __grid_constant__ Job job, Chunking chunking, FastDivisor<int64_t> outputs,
                   Partials partials) {
  const int64_t items = chunking.probes.count * job.outputs();
  wait_for_predecessor();
  for (int64_t first = blockIdx.x; first < items; first += int64_t{gridDim.x} * kWarp) {
    const int64_t lane_probe = outputs.quotient(first + int64_t{gridDim.x} * lane_in_warp());
    const Probe found =
        lane_probe < chunking.probes.count ? chunking.probes.found[lane_probe] : Probe{};
    for (unsigned starts = __ballot_sync(kWholeWarp, found.end_chunk != 0); starts != 0;) {
      const int lane = pop_lane(starts);
      const int64_t probe = __shfl_sync(kWholeWarp, lane_probe, lane);
      const RowRange range{probe + __shfl_sync(kWholeWarp, found.first_chunk, lane),
                           probe + __shfl_sync(kWholeWarp, found.end_chunk, lane)};
      merge_output<kExtremes>(job, partials, __shfl_sync(kWholeWarp, found.group, lane),
                              first + int64_t{gridDim.x} * lane - probe * outputs.value, range);
    }
  }
}

__global__ void finish_states(const __grid_constant__ Job job) {
  __shared__ int64_t work[kDividingThreads][kExactWorkWords];
  if (thread_in_grid() < job.columns) store_from_state(job, thread_in_grid(), work[threadIdx.x]);
}

}  // namespace

void merge_partials(Context& context, const Job& job, const Chunking& chunking,
                    const Partials& partials) {
  const bool extremes = job.combine == Combine::kExtremes;
  const int64_t across = job.sums_per_output() * partials.words_per_sum;
  const int64_t wanted =
      across * ceil_div(chunking.partials_per_group(), FixedPointPolicy::kPartialsPerThread);
  const int64_t most =
      job.is_ragged() ? FixedPointPolicy::kRaggedMergeThreads : FixedPointPolicy::kMergeThreads;
  const auto threads =
      static_cast<int>(ceil_div(std::clamp(wanted, across, max(across, most)), kWarp) * kWarp);
  const int64_t ragged_blocks =
      FixedPointPolicy::kRaggedMergeBlocksPerSm * context.multiprocessors();
  if (job.is_ragged()) {
    const int64_t blocks = min(chunking.probes.count * job.outputs(), ragged_blocks);
    return launch(context, extremes ? merge_by_probe<true> : merge_by_probe<false>,
                  {blocks, threads, 0, true}, job, chunking, FastDivisor<int64_t>(job.outputs()),
                  partials);
  }
  launch(context, extremes ? merge_by_group<true> : merge_by_group<false>,
         {job.groups * job.outputs(), threads, 0, true}, job, chunking, partials);
}

void CudaBackend::finish(const Job& job) {
  launch(context_, finish_states, {ceil_div(job.columns, kDividingThreads), kDividingThreads}, job);
}

}  // namespace reduce::cuda
