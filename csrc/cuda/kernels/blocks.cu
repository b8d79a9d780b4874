// Long groups: each block reduces a part exactly and writes it out, and a second kernel merges.
#include <cuda/std/array>

#include "cuda/accumulate/window.cuh"
#include "cuda/read/walkers.cuh"

namespace reduce::cuda {
namespace {

// Keeps the element numbers of a part, even rounded up to whole steps, inside 31 bits.
constexpr int64_t kMaxPartElements = int64_t{1} << 30;

struct Part {
  int64_t group;
  RowRange rows;
  int64_t record;
};

// The last group that starts at or before `row`. The loads of each round go out together.
__device__ __forceinline__ int64_t group_at(const Groups& segments, int64_t row) {
  constexpr int kWaysLog2 = 3;
  int64_t group = 0;
  for (int shift = (bit_width(segments.groups) - 1) / kWaysLog2 * kWaysLog2; shift >= 0;
       shift -= kWaysLog2) {
    const auto passed = [&](const auto* offsets) {
      int64_t ways = 0;
#pragma unroll
      for (int64_t way = 1; way < 1 << kWaysLog2; ++way) {
        const int64_t candidate = group + (way << shift);
        ways += (offsets[min(candidate, segments.groups)] <= row) & (candidate < segments.groups);
      }
      return ways;
    };
    group += segments.list.visit(passed) << shift;
  }
  return group;
}

__device__ __forceinline__ Probe look_at(const Job& job, const Split& split, int64_t probe) {
  const int64_t row = probe * split.probes.spacing();
  const int64_t group = group_at(job, row);
  const RowRange rows = job.rows_of(group);
  if (!split.is_long(job, rows) || row < rows.begin || row >= rows.end) return {};
  if (probe != split.probes.first_from(rows.begin)) return {group, 0, 0};
  const RowRange records = split.records_of(rows);
  return {group, static_cast<int>(records.begin - probe), static_cast<int>(records.end - probe)};
}

// The probes in a block's rows, and the next one. They meet every long group with a row here. A
// part starts on a probe, so a group that began earlier covers the first. One that begins here is
// at least as long as the probes' spacing, so it covers the first probe at or after its start.
__device__ __forceinline__ RowRange probes_of_block(const Split& split) {
  const int64_t end = split.probes.first_from((blockIdx.z + 1) * split.part_rows) + 1;
  return {split.probes.first_from(blockIdx.z * split.part_rows), min(end, split.probes.count)};
}

__device__ __noinline__ void find_long_groups(const Job& job, const Split& split) {
  const RowRange own = probes_of_block(split);
  const bool idle = split.only_if.is_already_done();
  for (int64_t probe = own.begin + thread_in_block(); probe < own.end; probe += blockDim.x) {
    split.probes.found[probe] = idle ? Probe{} : look_at(job, split, probe);
  }
  __syncthreads();
}

// The parts of groups that fall to one block. blockIdx.z is its part, and blockIdx.y its turn. A
// padded group gives just one. For ragged ones, each warp finds the next probe that lies in a long
// group, and then skips that group's other probes; all warps read the same, and so stay in step.
class PartsOfBlock {
 public:
  __device__ __forceinline__ PartsOfBlock(const Job& job, const Split& split, int64_t padded_group)
      : job_(job), split_(split), padded_group_(padded_group) {}

  __device__ __forceinline__ bool next(Part& part) {
    if (!job_.is_ragged()) {
      if (probes_passed_++ > 0) return false;
      part = {padded_group_, clipped(checked_rows(job_, padded_group_)),
              (padded_group_ * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y};
      return true;
    }
    const Probes& probes = split_.probes;
    const auto [first, end] = probes_of_block(split_);
    while (first + probes_passed_ < end) {
      const int64_t own = first + probes_passed_ + lane_in_warp();
      const int64_t owner = own < end ? probes.found[own].group : -1;
      unsigned found = __ballot_sync(kWholeWarp, owner >= 0);
      if (found == 0) {
        probes_passed_ += kWarp;
        continue;
      }
      const int64_t group = __shfl_sync(kWholeWarp, owner, pop_lane(found));
      const RowRange rows = job_.rows_of(group);
      probes_passed_ = static_cast<int>(min(probes.first_from(rows.end), end) - first);
      part = {group, clipped(rows), blockIdx.z + probes.first_from(rows.begin)};
      if (part.rows.size() > 0) return true;
    }
    return false;
  }

 private:
  __device__ __forceinline__ RowRange clipped(RowRange rows) const {
    const int64_t begin = blockIdx.z * split_.part_rows;
    return {max(rows.begin, begin), min(rows.end, begin + split_.part_rows)};
  }

  const Job& job_;
  const Split& split_;
  int64_t padded_group_;
  int probes_passed_ = 0;
};

template <class BlockBins, class Walker>
struct OwnBins {
  const BlockBins& block;
  const Walker& walker;

  // Worked out when needed, which is seldom, so that the loop keeps its registers.
  __device__ __forceinline__ auto bins() const {
    ::cuda::std::array<Bin, Walker::kSlots> own;
    int sum = walker.first_sum();
#pragma unroll
    for (Bin& bin : own) {
      bin = block.bin(0, sum);
      sum = sum + 1 == block.sums ? 0 : sum + 1;
    }
    return own;
  }

  __device__ __forceinline__ int carry_budget() const { return block.carry_budget(); }
};

template <class Walker, Combine kHow>
__global__ void __launch_bounds__(kLongThreads, kLongBlocksPerSm)
    reduce_parts(const __grid_constant__ Job job, const __grid_constant__ Split split,
                 const __grid_constant__ Tiling tiling,
                 const __grid_constant__ Bins<kHow, typename Walker::Term> bins,
                 const __grid_constant__ Partials partials) {
  using Term = typename Walker::Term;
  let_successor_start();

  const auto tiles = static_cast<unsigned>(tiling.tiles);
  const unsigned padded_group = tiles == 1 ? blockIdx.x : blockIdx.x / tiles;
  const int64_t tile = blockIdx.x - padded_group * tiles;
  if (job.is_ragged()) {
    find_long_groups(job, split);
  } else if (threadIdx.x == 0) {
    Walker::warm(job, tiling, padded_group,
                 blockIdx.z * split.part_rows + blockIdx.y * tiling.step_rows);
  }
  PartsOfBlock parts(job, split, padded_group);
  for (Part part{}; parts.next(part); __syncthreads()) {
    bins.clear();
    if (thread_in_block() < tiling.threads && part.rows.size() > 0) {
      const Walker walker(job, tiling, tile, part.group, part.rows);
      const OwnBins<Bins<kHow, Term>, Walker> own{bins, walker};
      ThreadStage<kHow, Walker> stage;
      const unsigned kept = walker.walk(
          [&](auto& terms) { stage.add(terms, own); },
          [&](int sum, auto term) { BinOps<kHow, decltype(term)>::add(bins.bin(0, sum), term); });
      stage.flush(own);
      if (kept != 0) bins.count(0, kept);
    }
    const int64_t first = tile * bins.sums;
    bins.publish(static_cast<int>(min<int64_t>(bins.sums, partials.sums - first)),
                 [&](int sum, int word, int64_t total) {
                   partials.at(part.record, first + sum)[word] = total;
                 });
  }
  // Nothing here needs the short groups; this is rule 3 of overlap.cuh.
  wait_for_predecessor();
}

Split split_of(const Context& context, const Job& job, const Tiling& tiling) {
  const int64_t resident = context.multiprocessors() * kLongBlocksPerSm;
  const int64_t lists = job.row_lists() * tiling.tiles;
  // Uneven groups, or groups too many to fill a wave evenly, need later waves to even them out.
  const bool uneven = (!job.is_ragged() && job.list && job.groups > 1) || lists > resident / 4;
  const int64_t steps = ceil_div(job.rows, tiling.step_rows);
  const int64_t waves =
      uneven ? std::clamp<int64_t>(lists * steps / (resident * kStepsPerWaveBlock), 1, kMaxWaves)
             : 1;
  const int64_t blocks = max<int64_t>(1, min(resident * waves / lists, steps));
  Split split{.only_if = context.only_if};
  if (job.is_ragged()) {
    split.probes.spacing_log2 = long_rows_log2(job);
    split.probes.count = split.probes.first_from(job.rows);
  }
  const int64_t grain = job.is_ragged() ? split.probes.spacing() : tiling.step_rows;
  const int64_t parts =
      max(job.is_ragged() ? blocks : 1, ceil_div(job.rows, kMaxPartElements / tiling.sums.value));
  split.part_rows = max<int64_t>(1, ceil_div(job.rows, parts * grain)) * grain;
  split.parts = max<int64_t>(1, ceil_div(job.rows, split.part_rows));
  split.sharers = job.is_ragged() ? 1 : max<int64_t>(1, blocks / split.parts);
  if (split.records_per_group() > kMaxParts)
    throw std::length_error("torch_reduce: too many rows for CUDA");
  return split;
}

template <class Walker, Combine kHow>
void run(Context& context, const Job& job, const std::function<void()>& launch_short) {
  using BlockBins = Bins<kHow, typename Walker::Term>;
  const Tiling tiling = Walker::tiling(job);
  Split split = split_of(context, job, tiling);
  if (job.is_ragged()) split.probes.found = context.scratch<Probe>(split.probes.count);
  const int64_t lists = job.row_lists();
  const Partials partials =
      BlockBins::partials(context, job, lists * split.records_per_group() + split.probes.count);
  const auto bins = BlockBins::fitting(1, tiling.sums.value, kBinBytes);
  const LaunchShape shape{lists * tiling.tiles, kLongThreads,  bins.bytes(),
                          job.is_ragged(),      split.sharers, split.parts};
  launch_short();
  launch(context, reduce_parts<Walker, kHow>, shape, job, split, tiling, bins, partials);
  merge_partials(context, job, split, partials);
}

}  // namespace

void reduce_by_blocks(Context& context, const Job& job, Route route,
                      const std::function<void()>& launch_short) {
  const auto run_rows = [&](auto reader, auto how) {
    run<RowWalker<typename decltype(reader)::type>, decltype(how)::value>(context, job,
                                                                          launch_short);
  };
  if (route == Route::kPackedBlocks) {
    return with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
      run<PackedWalker<T>, decltype(how)::value>(context, job, launch_short);
    });
  }
  const auto run_products = [&](auto reader) { run_rows(reader, kCombineTag<Combine::kExactSum>); };
  if (with_product_reader(job, context.device(), run_products)) return;
  job.columns <= 3 ? with_reader<3>(job, run_rows) : with_reader<4>(job, run_rows);
}

}  // namespace reduce::cuda
