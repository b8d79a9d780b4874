// Long groups: each block reduces a part exactly and writes it out, and a second kernel merges.
#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/accumulate/fixed_point_products.cuh"
#include "cuda/accumulate/totals.cuh"
#include "cuda/load/block_loaders.cuh"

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
REDUCE_DEVICE int64_t group_at(const Groups& segments, int64_t row) {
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

REDUCE_DEVICE Probe look_at(const Job& job, const Chunking& split, int64_t probe) {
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
REDUCE_DEVICE RowRange probes_of_block(const Chunking& split) {
  const int64_t end = split.probes.first_from((blockIdx.z + 1) * split.part_rows) + 1;
  return {split.probes.first_from(blockIdx.z * split.part_rows), min(end, split.probes.count)};
}

__device__ __noinline__ void find_long_groups(const Job& job, const Chunking& split) {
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
  REDUCE_DEVICE PartsOfBlock(const Job& job, const Chunking& split, int64_t padded_group)
      : job_(job), split_(split), padded_group_(padded_group) {}

  REDUCE_DEVICE bool next(Part& part) {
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
  REDUCE_DEVICE RowRange clipped(RowRange rows) const {
    const int64_t begin = blockIdx.z * split_.part_rows;
    return {max(rows.begin, begin), min(rows.end, begin + split_.part_rows)};
  }

  const Job& job_;
  const Chunking& split_;
  int64_t padded_group_;
  int probes_passed_ = 0;
};

// For totals that never overflow their registers.
template <Combine kHow, class Term, int kRows, int kSums>
class RegisterTotals {
 public:
  template <class Loaded, class Sink>
  REDUCE_DEVICE void add(const Loaded& loaded, Sink& /*sink*/) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (!loaded.keeps(row)) continue;
#pragma unroll
      for (int slot = 0; slot < kSums; ++slot) totals_[slot].add(key_of(loaded.term[row][slot]));
    }
  }

  template <class Sink>
  REDUCE_DEVICE void flush(Sink& sink) {
    const auto bins = sink.accumulators();
#pragma unroll
    for (int slot = 0; slot < kSums; ++slot)
      AccumulatorOps<kHow, Term>::merge(bins[slot], totals_[slot]);
  }

 private:
  IntegerTotal<kHow, Term> totals_[kSums];
};

template <Combine kHow, class BlockLoader, class Term = typename BlockLoader::Term,
          class Element = typename BlockLoader::Element, int kRows = BlockLoader::kRows,
          int kSums = BlockLoader::kSums>
using ThreadStage = std::conditional_t<
    kHow != Combine::kExactSum, RegisterTotals<kHow, Term, kRows, kSums>,
    std::conditional_t<kIsProduct<Element>, FixedPointProductSum<Element, kRows, kSums>,
                       FixedPointSum<Term,
                                     std::is_same_v<Element, float> ? BlockLoader::kFloatBins
                                                                    : FixedPointPolicy::kFewBins,
                                     kRows, kSums>>>;

// The shared accumulators to which one thread adds what its registers do not hold.
template <class Accumulators, class BlockLoader>
struct SharedSink {
  using Ops = typename Accumulators::Ops;

  const Accumulators& block;
  const BlockLoader& block_loader;
  int additions = 0;  // since the thread last carried its accumulators

  // These are worked out when they are needed, which is seldom, so that the loop keeps its
  // registers.
  REDUCE_DEVICE auto accumulators() const {
    int sum = block_loader.first_sum();
    return Pack<SharedAccumulator, BlockLoader::kSums>::of([&](int /*k*/) {
      return block.bin(0, std::exchange(sum, sum + 1 == block.sums ? 0 : sum + 1));
    });
  }

  template <int kAdditions>
  REDUCE_DEVICE void count_additions() {
    // The 1 is for a term at the edge of a packed run.
    static_assert(FixedPointPolicy::kThreads * (kAdditionsPerReplica + kAdditions + 1) <=
                  Ops::kRoom);
    additions += kAdditions;
    if (additions < block.carry_budget()) return;
#pragma unroll
    for (const SharedAccumulator accumulator : accumulators().element) Ops::carry(accumulator);
    additions = 0;
  }
};

template <class BlockLoader, Combine kHow>
__global__ void __launch_bounds__(FixedPointPolicy::kThreads, FixedPointPolicy::kBlocksPerSm)
    reduce_parts(const __grid_constant__ Job job, const __grid_constant__ Chunking split,
                 const __grid_constant__ Tiling tiling,
                 const __grid_constant__ SharedAccumulators<kHow, typename BlockLoader::Term> bins,
                 const __grid_constant__ Partials partials) {
  using Term = typename BlockLoader::Term;
  let_successor_start();

  const auto tiles = static_cast<unsigned>(tiling.tiles);
  const unsigned padded_group = tiles == 1 ? blockIdx.x : blockIdx.x / tiles;
  const int64_t tile = blockIdx.x - padded_group * tiles;
  if (job.is_ragged()) {
    find_long_groups(job, split);
  } else if (threadIdx.x == 0) {
    BlockLoader::warm(job, tiling, padded_group,
                      blockIdx.z * split.part_rows + blockIdx.y * tiling.step_rows);
  }
  PartsOfBlock parts(job, split, padded_group);
  for (Part part{}; parts.next(part); __syncthreads()) {
    bins.clear();
    if (thread_in_block() < tiling.threads && part.rows.size() > 0) {
      const BlockLoader block_loader(job, tiling, tile, part.group, part.rows);
      SharedSink<SharedAccumulators<kHow, Term>, BlockLoader> sink{bins, block_loader};
      ThreadStage<kHow, BlockLoader> stage;
      const unsigned kept =
          block_loader.walk([&](auto& terms) { stage.add(terms, sink); },
                            [&](int sum, auto term) {
                              AccumulatorOps<kHow, decltype(term)>::add(bins.bin(0, sum), term);
                            });
      stage.flush(sink);
      if (kept != 0) bins.count(0, kept);
    }
    const int64_t first = tile * bins.sums;
    bins.publish(static_cast<int>(min<int64_t>(bins.sums, partials.sums - first)),
                 [&](int sum, int word, int64_t total) {
                   partials.at(part.record, first + sum)[word] = total;
                 });
  }
  // Nothing here needs the short groups; this is rule 3 of dependent_launch.cuh.
  wait_for_predecessor();
}

Chunking split_of(const Context& context, const Job& job, const Tiling& tiling, OnlyIf only_if) {
  const int64_t resident = context.multiprocessors() * FixedPointPolicy::kBlocksPerSm;
  const int64_t lists = job.row_lists() * tiling.tiles;
  // Uneven groups, or groups too many to fill a wave evenly, need later waves to even them out.
  const bool uneven = (!job.is_ragged() && job.list && job.groups > 1) || lists > resident / 4;
  const int64_t steps = ceil_div(job.rows, tiling.step_rows);
  const int64_t waves =
      uneven ? std::clamp<int64_t>(lists * steps / (resident * FixedPointPolicy::kMinStepsPerBlock),
                                   1, kMaxWaves)
             : 1;
  const int64_t blocks = max<int64_t>(1, min(resident * waves / lists, steps));
  Chunking split{.only_if = only_if};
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

template <class BlockLoader, Combine kHow>
void launch_chunks(Context& context, const Job& job, OnlyIf only_if,
                   const std::function<void()>& launch_short) {
  using BlockBins = SharedAccumulators<kHow, typename BlockLoader::Term>;
  const Tiling tiling = BlockLoader::tiling(job);
  Chunking split = split_of(context, job, tiling, only_if);
  if (job.is_ragged()) split.probes.found = context.scratch<Probe>(split.probes.count);
  const int64_t lists = job.row_lists();
  const Partials partials =
      BlockBins::partials(context, job, lists * split.records_per_group() + split.probes.count);
  const auto bins = BlockBins::fitting(1, tiling.sums.value, FixedPointPolicy::kSharedBytes);
  const LaunchShape shape{lists * tiling.tiles, FixedPointPolicy::kThreads,
                          bins.bytes(),         job.is_ragged(),
                          split.sharers,        split.parts};
  launch_short();
  launch(context, reduce_parts<BlockLoader, kHow>, shape, job, split, tiling, bins, partials);
  merge_partials(context, job, split, partials);
}

}  // namespace

void reduce_in_fixed_point(Context& context, const Job& job, LoaderKind kind, OnlyIf only_if,
                           const std::function<void()>& launch_short) {
  const auto run = [&]<class BlockLoader>(std::type_identity<BlockLoader> /*loader*/, auto how) {
    launch_chunks<BlockLoader, decltype(how)::value>(context, job, only_if, launch_short);
  };
  const auto run_tiled = [&]<class Loader>(std::type_identity<Loader> /*loader*/, auto how) {
    run(std::type_identity<TiledLoader<Loader>>{}, how);
  };
  if (kind == LoaderKind::kGeneral) return with_general_loader<4>(job, run_tiled);
  if (kind == LoaderKind::kPacked || kind == LoaderKind::kPoints) {
    return with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
      if (kind == LoaderKind::kPacked) return run(std::type_identity<PackedLoader<T>>{}, how);
      run_tiled(std::type_identity<ValueLoader<T, kPointColumns>>{}, how);
    });
  }
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    constexpr auto kSum = kCombineTag<Combine::kExactSum>;
    if (kind == LoaderKind::kCenteredPoints)
      return run_tiled(std::type_identity<CovarianceLoader<T>>{}, kSum);
    if (job.divides_by_weight())
      return run_tiled(std::type_identity<WeightedLoader<T, 3, 2>>{}, kSum);
    run_tiled(std::type_identity<WeightedLoader<T, 4, 1>>{}, kSum);
  });
}

}  // namespace reduce::cuda
