// The fixed-point route, for long groups. Each block reduces a chunk exactly: its threads add in
// registers, and spill into shared accumulators. merge_chunks.cu then merges the blocks' partials.
#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/accumulate/fixed_point_products.cuh"
#include "cuda/accumulate/totals.cuh"
#include "cuda/fixed_point/meeting.cuh"
#include "cuda/load/block_loaders.cuh"

namespace reduce::cuda {
namespace {

// Keeps the element numbers of a chunk, even rounded up to whole steps, inside 31 bits.
constexpr int64_t kMaxChunkElements = int64_t{1} << 30;

// The rows of one group that lie in a block's chunk, and the number of the partial for them.
struct Piece {
  int64_t group;
  RowRange rows;
  int64_t partial;
};

// The last group that starts at or before `row`. The search is eight-way, so that loads overlap.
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

REDUCE_DEVICE Probe probe_at(const Job& job, const Chunking& chunking, int64_t probe) {
  const int64_t row = probe * chunking.probes.spacing();
  const int64_t group = group_at(job, row);
  const RowRange rows = job.rows_of(group);
  const bool is_long = job.holds(rows) && rows.size() >= chunking.probes.spacing();
  if (!is_long || row < rows.begin || row >= rows.end) return {};
  if (probe != chunking.probes.first_from(rows.begin)) return {group, 0, 0};
  return {group, static_cast<int>(rows.begin / chunking.chunk_rows),
          static_cast<int>(ceil_div(rows.end, chunking.chunk_rows))};
}

// The probes in a block's chunk, and the next one. Every long group with a row in the chunk covers
// one of them. A chunk starts on a probe, so a group that began earlier covers that probe. A group
// that begins in the chunk is at least spacing() long, so it covers the first probe from its start.
REDUCE_DEVICE RowRange probes_of_block(const Chunking& chunking) {
  const int64_t end = chunking.probes.first_from((blockIdx.z + 1) * chunking.chunk_rows) + 1;
  return {chunking.probes.first_from(blockIdx.z * chunking.chunk_rows),
          min(end, chunking.probes.count)};
}

__device__ __noinline__ void find_long_groups(const Job& job, const Chunking& chunking) {
  const RowRange probes = probes_of_block(chunking);
  const bool is_done = chunking.only_if.is_already_done();
  for (int64_t probe = probes.begin + thread_in_block(); probe < probes.end; probe += blockDim.x) {
    chunking.probes.found[probe] = is_done ? Probe{} : probe_at(job, chunking, probe);
  }
  __syncthreads();
}

// Iterates over the pieces of a block. blockIdx.z is the block's chunk, and blockIdx.y is its
// number among the blocks of that chunk. A padded job gives it one piece. For a ragged job, each
// warp finds the next probe that lies in a long group, and then skips that group's other probes.
// All warps read the same probes, so they get the same pieces and reach the same barriers.
class PiecesOfBlock {
 public:
  REDUCE_DEVICE PiecesOfBlock(const Job& job, const Chunking& chunking, int64_t padded_group)
      : job_(job), chunking_(chunking), padded_group_(padded_group) {}

  REDUCE_DEVICE bool next(Piece& piece) {
    if (!job_.is_ragged()) {
      if (probes_passed_++ > 0) return false;
      piece = {padded_group_, clipped(checked_rows(job_, padded_group_)),
               (padded_group_ * gridDim.z + blockIdx.z) * gridDim.y + blockIdx.y};
      return true;
    }
    const Probes& probes = chunking_.probes;
    const auto [first, end] = probes_of_block(chunking_);
    while (first + probes_passed_ < end) {
      const int64_t lane_probe = first + probes_passed_ + lane_in_warp();
      const int64_t lane_group = lane_probe < end ? probes.found[lane_probe].group : -1;
      unsigned found = __ballot_sync(kWholeWarp, lane_group >= 0);
      if (found == 0) {
        probes_passed_ += kWarp;
        continue;
      }
      const int64_t group = __shfl_sync(kWholeWarp, lane_group, pop_lane(found));
      const RowRange rows = job_.rows_of(group);
      probes_passed_ = static_cast<int>(min(probes.first_from(rows.end), end) - first);
      piece = {group, clipped(rows), blockIdx.z + probes.first_from(rows.begin)};
      if (piece.rows.size() > 0) return true;
    }
    return false;
  }

 private:
  REDUCE_DEVICE RowRange clipped(RowRange rows) const {
    const int64_t begin = blockIdx.z * chunking_.chunk_rows;
    return {max(rows.begin, begin), min(rows.end, begin + chunking_.chunk_rows)};
  }

  const Job& job_;
  const Chunking& chunking_;
  int64_t padded_group_;
  int probes_passed_ = 0;
};

// Takes the place of a FixedPointSum for extremes and integer sums, which never need to spill.
template <Combine kHow, class Term, int kRows, int kSums>
class RegisterTotals {
 public:
  template <class Loaded, class Sink>
  REDUCE_DEVICE void add(const Loaded& loaded, Sink& /*sink*/) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (!loaded.keeps(row)) continue;
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) totals_[sum].add(key_of(loaded.term[row][sum]));
    }
  }

  template <class Sink>
  REDUCE_DEVICE void flush(Sink& sink) {
    const auto accumulators = sink.accumulators();
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) Sink::Ops::merge(accumulators[sum], totals_[sum]);
  }

 private:
  IntegerTotal<kHow, Term> totals_[kSums];
};

template <Combine kHow, class BlockLoader, class Term = typename BlockLoader::Term,
          class Element = typename BlockLoader::Element, int kRows = BlockLoader::kRows,
          int kSums = BlockLoader::kSums>
using ThreadAccumulator = std::conditional_t<
    kHow != Combine::kExactSum, RegisterTotals<kHow, Term, kRows, kSums>,
    std::conditional_t<kIsProduct<Element>, FixedPointProductSum<Element, kRows, kSums>,
                       FixedPointSum<Term,
                                     std::is_same_v<Element, float> ? BlockLoader::kFloatBins
                                                                    : FixedPointPolicy::kFewBins,
                                     kRows, kSums>>>;

// The shared accumulators to which one thread adds what its registers do not hold.
template <Combine kHow, class BlockLoader>
struct SharedSink {
  using Accumulators = SharedAccumulators<kHow, typename BlockLoader::Term>;
  using Ops = typename Accumulators::Ops;
  // A thread carries after this many additions for each replica. The more replicas there are, the
  // fewer threads share one, so together those threads stay within Ops::kRoom.
  static constexpr int kAdditionsPerReplica = 16;

  const Accumulators& shared;
  const BlockLoader& block_loader;
  int additions = 0;  // since the thread last carried its accumulators

  // One for each sum of the thread. They are seldom needed, so working them out each time leaves
  // their registers to the loop.
  REDUCE_DEVICE auto accumulators() const {
    int sum = block_loader.first_sum();
    return Pack<SharedAccumulator, BlockLoader::kSums>::of([&](int /*k*/) {
      return shared.at(0, std::exchange(sum, sum + 1 == shared.sums ? 0 : sum + 1));
    });
  }

  template <int kAdditions>
  REDUCE_DEVICE void count_additions() {
    // The 1 is for the single term that PackedLoader may add outside its steps.
    static_assert(FixedPointPolicy::kThreads * (kAdditionsPerReplica + kAdditions + 1) <=
                  Ops::kRoom);
    additions += kAdditions;
    if (additions < kAdditionsPerReplica * shared.replicas) return;
#pragma unroll
    for (const SharedAccumulator accumulator : accumulators().element) Ops::carry(accumulator);
    additions = 0;
  }
};

template <class BlockLoader, Combine kHow>
constexpr bool kMayMeet = kHow == Combine::kExactSum &&
                          std::is_same_v<BlockLoader, PackedLoader<typename BlockLoader::Element>>;

template <class BlockLoader, Combine kHow>
__global__ void __launch_bounds__(FixedPointPolicy::kThreads, FixedPointPolicy::kBlocksPerSm)
    reduce_chunks(
        const __grid_constant__ Job job, const __grid_constant__ Chunking chunking,
        const __grid_constant__ BlockTiling tiling,
        const __grid_constant__ SharedAccumulators<kHow, typename BlockLoader::Term> shared,
        const __grid_constant__ Partials partials) {
  using Term = typename BlockLoader::Term;
  let_successor_start();

  const auto block_tiles = static_cast<unsigned>(tiling.block_tiles);
  const unsigned padded_group = block_tiles == 1 ? blockIdx.x : blockIdx.x / block_tiles;
  const int64_t block_tile = blockIdx.x - padded_group * block_tiles;
  if (job.is_ragged()) {
    find_long_groups(job, chunking);
  } else if (threadIdx.x == 0) {
    const int64_t row = blockIdx.z * chunking.chunk_rows + blockIdx.y * tiling.step_rows;
    BlockLoader::prefetch_first_step(job, tiling, padded_group, row);
  }
  PiecesOfBlock pieces(job, chunking, padded_group);
  for (Piece piece{}; pieces.next(piece); __syncthreads()) {
    shared.clear();
    if (thread_in_block() < tiling.threads && piece.rows.size() > 0) {
      const BlockLoader block_loader(job, tiling, block_tile, piece.group, piece.rows);
      SharedSink<kHow, BlockLoader> sink{shared, block_loader};
      ThreadAccumulator<kHow, BlockLoader> in_registers;
      const unsigned kept = block_loader.for_each_step(
          [&](auto& terms) { in_registers.add(terms, sink); },
          [&](int sum, auto term) {
            AccumulatorOps<kHow, decltype(term)>::add(shared.at(0, sum), term);
          });
      in_registers.flush(sink);
      if (kept != 0) shared.count(0, kept);
    }
    const int64_t first = block_tile * shared.sums;
    shared.publish(static_cast<int>(min<int64_t>(shared.sums, partials.sums - first)),
                   [&](int sum, int word, int64_t total) {
                     if constexpr (kMayMeet<BlockLoader, kHow>) {
                       if (partials.meeting >= 0)
                         return Meeting<Term>(partials.meeting)
                             .add(piece.group * job.columns + first + sum, word, total);
                     }
                     partials.at(piece.partial, first + sum)[word] = total;
                   });
  }
  if constexpr (kMayMeet<BlockLoader, kHow>) {
    if (partials.meeting >= 0) Meeting<Term>(partials.meeting).leave(job);
  }
  // Nothing here needs the short groups' kernel. This is rule 3 of device/dependent_launch.cuh.
  wait_for_predecessor();
}

Chunking chunking_of(const Context& context, const Job& job, const BlockTiling& tiling,
                     OnlyIf only_if) {
  const int64_t resident = context.multiprocessors() * FixedPointPolicy::kBlocksPerSm;
  const int64_t lists = job.row_lists() * tiling.block_tiles;
  // Uneven groups, or groups too many to fill a wave evenly, need later waves to even them out.
  const bool uneven = (!job.is_ragged() && job.list && job.groups > 1) || lists > resident / 4;
  const int64_t steps = ceil_div(job.rows, tiling.step_rows);
  const int64_t waves =
      uneven ? std::clamp<int64_t>(lists * steps / (resident * FixedPointPolicy::kMinStepsPerBlock),
                                   1, kMaxWaves)
             : 1;
  const int64_t blocks = max<int64_t>(1, min(resident * waves / lists, steps));
  Chunking chunking{.only_if = only_if};
  if (job.is_ragged()) {
    chunking.probes.spacing_log2 = long_rows_log2(job);
    chunking.probes.count = chunking.probes.first_from(job.rows);
  }
  const int64_t grain = job.is_ragged() ? chunking.probes.spacing() : tiling.step_rows;
  const int64_t chunks =
      max(job.is_ragged() ? blocks : 1, ceil_div(job.rows, kMaxChunkElements / tiling.sums.value));
  chunking.chunk_rows = max<int64_t>(1, ceil_div(job.rows, chunks * grain)) * grain;
  chunking.chunks = max<int64_t>(1, ceil_div(job.rows, chunking.chunk_rows));
  chunking.blocks_per_chunk = job.is_ragged() ? 1 : max<int64_t>(1, blocks / chunking.chunks);
  if (chunking.partials_per_group() > kMaxPartials)
    throw std::length_error("torch_reduce: too many rows for CUDA");
  return chunking;
}

template <class BlockLoader, Combine kHow>
void launch_chunks(Context& context, const Job& job, Path path, OnlyIf only_if,
                   const std::function<void()>& launch_short) {
  using Accumulators = SharedAccumulators<kHow, typename BlockLoader::Term>;
  const BlockTiling tiling = BlockLoader::tiling(job);
  Chunking chunking = chunking_of(context, job, tiling, only_if);
  if (job.is_ragged()) chunking.probes.found = context.scratch<Probe>(chunking.probes.count);
  const int64_t lists = job.row_lists();
  const bool meets = path.scope == Scope::kMeeting;
  const Partials partials =
      meets ? Partials{.sums = job.sums(), .meeting = *context.meeting()}
            : Accumulators::partials(context, job,
                                     lists * chunking.partials_per_group() + chunking.probes.count);
  const auto shared = Accumulators::fitting(1, tiling.sums.value, FixedPointPolicy::kSharedBytes);
  const LaunchShape shape{
      .blocks = lists * tiling.block_tiles,
      .threads = FixedPointPolicy::kThreads,
      .shared_bytes = max<size_t>(shared.bytes(), meets ? words_to_meet(job) * sizeof(int64_t) : 0),
      .is_dependent = job.is_ragged(),
      .blocks_y = chunking.blocks_per_chunk,
      .blocks_z = chunking.chunks};
  launch_short();
  launch(context, reduce_chunks<BlockLoader, kHow>, shape, job, chunking, tiling, shared, partials);
  if (!meets) merge_partials(context, job, chunking, partials);
}

}  // namespace

void reduce_in_fixed_point(Context& context, const Job& job, Path path, OnlyIf only_if,
                           const std::function<void()>& launch_short) {
  const LoaderKind kind = path.loader;
  const auto run_tiled = [&]<class Loader>(std::type_identity<Loader> /*loader*/, auto how) {
    launch_chunks<TiledLoader<Loader>, decltype(how)::value>(context, job, path, only_if,
                                                             launch_short);
  };
  if (kind == LoaderKind::kGeneral) return with_general_loader<4>(job, run_tiled);
  if (kind == LoaderKind::kPacked || kind == LoaderKind::kPoints) {
    return with_float_job(job, [&]<class T>(T /*zero*/, auto how) {
      if (kind == LoaderKind::kPoints)
        return run_tiled(std::type_identity<ValueLoader<T, kPointColumns>>{}, how);
      launch_chunks<PackedLoader<T>, decltype(how)::value>(context, job, path, only_if,
                                                           launch_short);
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
