// The grid stage: adds up what blocks found for each result, and rounds it.
#include "cuda/accumulate/rounding_test.cuh"
#include "cuda/device/launch.cuh"
#include "cuda/fixed_point/chunks.h"

namespace reduce::cuda {
namespace {

// For the words of a superaccumulator of narrow terms. A whole kernel waits for the one thread that
// calls this, so the usual cases take the fewest steps.
REDUCE_DEVICE bool try_store_narrow(const Job& job, Target target, int64_t* words) {
  constexpr LimbLayout kLayout = layout_for<float>();
  if ((words[kLayout.limbs] | words[kLayout.limbs + 1] | words[kLayout.limbs + 2]) != 0)
    return false;
  // One float64 seldom holds a long sum, and then no Interval decides a float64 result.
  if (job.wants_float64())
    return try_store_estimate(job, target, reduce::estimate_of(words, kLayout));
  return try_store(job, target, interval_of({words, kLayout}));
}

// The words from `first` to `last` are all that are not zero, in any of an output's sums.
struct UsedWords {
  int first;
  int last;
};

// Sums of float64 terms use a few of their many limbs.
REDUCE_DEVICE bool try_store_used(const Job& job, Target target, int64_t* words, UsedWords used) {
  constexpr LimbLayout kLayout = layout_for<double>();
  const LimbLayout own{kLayout.weight(used.first), used.last + 1 - used.first};
  if (own.lowest_bit < -900 || kLayout.weight(used.last) > 900) return false;
  const SuperaccumulatorView sum{words + used.first, own};
  if (job.divides_by_weight())
    return try_store(job, target, estimate_of(sum),
                     estimate_of(SuperaccumulatorView{sum.word + kSuperaccumulatorWords, own}));
  if (job.term == TermKind::kValue && !job.wants_float64())
    return try_store(job, target, interval_of(sum));
  return try_store_estimate(job, target, estimate_of(sum));
}

// `words` holds the output's merged bins, back to back.
template <bool kExtremes>
REDUCE_DEVICE void store_merged(const Job& job, Target target, int64_t* words, bool narrow,
                                UsedWords used) {
  const auto first = static_cast<uint64_t>(words[0]);
  const auto second = static_cast<uint64_t>(words[1]);
  if (job.combine == Combine::kIntegerSum)
    return store_total(job, target, IntegerSum<uint64_t>{first});
  if (!kExtremes) {
    if (narrow ? try_store_narrow(job, target, words) : try_store_used(job, target, words, used))
      return;
    return store_exact(job, target, words, narrow ? layout_for<float>() : layout_for<double>());
  }
  if (!narrow) return store_total<uint64_t>(job, target, {first, second});
  store_total<uint32_t>(job, target, {static_cast<uint32_t>(first), static_cast<uint32_t>(second)});
}

// The whole block merges `records` for one output. Threads lie across its words, then down the
// records. All that can be worked out before the partial results exist is.
template <bool kExtremes>
REDUCE_DEVICE void merge_output(const Job& job, const Partials& partials, int64_t group,
                                int64_t output, RowRange records) {
  constexpr int kLoads = 8;
  __shared__ int64_t found[FixedPointPolicy::kMergeThreads];
  __shared__ int64_t work[kExactWorkWords];
  __shared__ int64_t count;
  __shared__ UsedWords used;
  const int across = job.sums_per_output() * partials.width;
  const auto size = static_cast<int>(records.size());
  const int down = min(static_cast<int>(blockDim.x) / across, size);
  const int word = thread_in_block() % across;
  const int bin = word / partials.width;
  const bool is_count = word + 1 == (bin + 1) * partials.width;
  const bool by_maximum = kExtremes && !is_count;
  const int first = thread_in_block() < across * down ? thread_in_block() / across : size;
  const int64_t* source = partials.at(records.begin + first, output * job.sums_per_output()) + word;
  const int64_t jump = down * partials.sums * partials.width;
  // The limb of 2^0 counts as used, so that there is one.
  constexpr int kOnes = -layout_for<double>().lowest_bit / kLimbBits;
  if (thread_in_block() == 0) used = {kOnes, kOnes};
  wait_for_predecessor();

  int64_t total = 0;
#pragma unroll 1
  for (int record = first; record < size; record += kLoads * down) {
    int64_t loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i, source += jump)
      loaded[i] = record + i * down < size ? __ldcg(source) : 0;
#pragma unroll
    for (const int64_t value : loaded) total = merge_words(total, value, by_maximum);
  }
  found[thread_in_block()] = total;
  __syncthreads();
  if (thread_in_block() < across) {
#pragma unroll 8
    for (int i = 1; i < down; ++i) total = merge_words(total, found[i * across + word], by_maximum);
    if (!is_count) work[word - bin] = total;
    if (is_count && bin == 0) count = total;
    if (!kExtremes && !partials.narrow && !is_count && total != 0) {
      atomicMin(&used.first, word - bin * partials.width);
      atomicMax(&used.last, word - bin * partials.width);
    }
  }
  __syncthreads();
  if (thread_in_block() == 0)
    store_merged<kExtremes>(job, {group, output, count}, work, partials.narrow, used);
}

// For padded groups and an index: a block for each output of each group.
template <bool kExtremes>
__global__ void __launch_bounds__(FixedPointPolicy::kMergeThreads)
    merge_by_group(const __grid_constant__ Job job, const __grid_constant__ Chunking split,
                   Partials partials) {
  const auto outputs = static_cast<unsigned>(job.outputs());
  const int64_t group = blockIdx.x / outputs;
  const RowRange records{group * split.records_per_group(),
                         (group + 1) * split.records_per_group()};
  merge_output<kExtremes>(job, partials, group, blockIdx.x % outputs, records);
}

// For ragged groups. Most probes have no long one, so a block checks 32 at once.
template <bool kExtremes>
__global__ void __launch_bounds__(FixedPointPolicy::kMergeThreads)
    merge_by_probe(const __grid_constant__ Job job, Chunking split, FastDivisor<int64_t> outputs,
                   Partials partials) {
  const int64_t items = split.probes.count * job.outputs();
  wait_for_predecessor();
  for (int64_t first = blockIdx.x; first < items; first += int64_t{gridDim.x} * kWarp) {
    const int64_t own = outputs.quotient(first + int64_t{gridDim.x} * lane_in_warp());
    const Probe here = own < split.probes.count ? split.probes.found[own] : Probe{};
    for (unsigned starts = __ballot_sync(kWholeWarp, here.end_part != 0); starts != 0;) {
      const int lane = pop_lane(starts);
      const int64_t probe = __shfl_sync(kWholeWarp, own, lane);
      const RowRange records{probe + __shfl_sync(kWholeWarp, here.first_part, lane),
                             probe + __shfl_sync(kWholeWarp, here.end_part, lane)};
      merge_output<kExtremes>(job, partials, __shfl_sync(kWholeWarp, here.group, lane),
                              first + int64_t{gridDim.x} * lane - probe * outputs.value, records);
    }
  }
}

__global__ void finish_states(const __grid_constant__ Job job) {
  __shared__ int64_t work[kDividingThreads][kExactWorkWords];
  if (thread_in_grid() < job.columns) store_from_state(job, thread_in_grid(), work[threadIdx.x]);
}

}  // namespace

void merge_partials(Context& context, const Job& job, const Chunking& split,
                    const Partials& partials) {
  const bool extremes = job.combine == Combine::kExtremes;
  const int64_t across = job.sums_per_output() * partials.width;
  const int64_t wanted =
      across * ceil_div(split.records_per_group(), FixedPointPolicy::kPartialsPerThread);
  const int64_t most =
      job.is_ragged() ? FixedPointPolicy::kRaggedMergeThreads : FixedPointPolicy::kMergeThreads;
  const auto threads =
      static_cast<int>(ceil_div(std::clamp(wanted, across, max(across, most)), kWarp) * kWarp);
  const int64_t ragged_blocks =
      FixedPointPolicy::kRaggedMergeBlocksPerSm * context.multiprocessors();
  if (job.is_ragged()) {
    const int64_t blocks = min(split.probes.count * job.outputs(), ragged_blocks);
    return launch(context, extremes ? merge_by_probe<true> : merge_by_probe<false>,
                  {blocks, threads, 0, true}, job, split, FastDivisor<int64_t>(job.outputs()),
                  partials);
  }
  launch(context, extremes ? merge_by_group<true> : merge_by_group<false>,
         {job.groups * job.outputs(), threads, 0, true}, job, split, partials);
}

void CudaBackend::finish(const Job& job) {
  launch(context_, finish_states, {ceil_div(job.columns, kDividingThreads), kDividingThreads}, job);
}

}  // namespace reduce::cuda
