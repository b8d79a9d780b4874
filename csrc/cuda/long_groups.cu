// Long groups: each block reduces a part exactly and writes it out, and a second kernel merges.
#include <cuda/std/array>

#include "cuda/walkers.cuh"
#include "cuda/window.cuh"

namespace reduce::cuda {
namespace {

// Keeps the element numbers of a part, even rounded up to whole steps, inside 31 bits.
constexpr int64_t kMaxPartElements = int64_t{1} << 30;

struct Part {
  int64_t group;
  RowRange rows;
  int64_t slot;
};

// The last group that starts at or before `row`. The loads of each round go out together.
__device__ __forceinline__ int64_t group_at(const Job& job, int64_t row) {
  constexpr int kWaysLog2 = 3;
  int64_t group = 0;
  for (int shift = (bit_width(job.groups) - 1) / kWaysLog2 * kWaysLog2; shift >= 0;
       shift -= kWaysLog2) {
    const auto passed = [&](const auto* offsets) {
      int64_t ways = 0;
#pragma unroll
      for (int64_t way = 1; way < 1 << kWaysLog2; ++way) {
        const int64_t candidate = group + (way << shift);
        ways += (offsets[smaller(candidate, job.groups)] <= row) & (candidate < job.groups);
      }
      return ways;
    };
    group += job.offsets.visit(passed) << shift;
  }
  return group;
}

__device__ __forceinline__ Probe look_at(const Job& job, const Split& split, int64_t probe) {
  const int64_t row = probe * split.probes.spacing();
  const int64_t group = group_at(job, row);
  const RowRange rows = job.rows_of(group);
  if (!split.is_long(job, rows) || row < rows.begin || row >= rows.end) return {};
  if (probe != split.probes.first_from(rows.begin)) return {group, 0, 0};
  const RowRange slots = split.slots_of(rows);
  return {group, static_cast<int>(slots.begin - probe), static_cast<int>(slots.end - probe)};
}

// A long group that starts in a block's rows covers one of its probes, up to the next one's first.
__device__ __forceinline__ RowRange probes_of_block(const Split& split) {
  const int64_t end = split.probes.first_from((blockIdx.z + 1) * split.part_rows) + 1;
  return {split.probes.first_from(blockIdx.z * split.part_rows), smaller(end, split.probes.count)};
}

__device__ __noinline__ void find_long_groups(const Job& job, const Split& split) {
  const RowRange own = probes_of_block(split);

  const bool idle = job.is_already_done();
  for (int64_t probe = own.begin + thread_in_block(); probe < own.end; probe += blockDim.x) {
    split.probes.found[probe] = idle ? Probe{} : look_at(job, split, probe);
  }
  __syncthreads();
}

// The parts of groups that fall to one block. blockIdx.z is its part, and blockIdx.y its turn.
class PartsOfBlock {
 public:
  __device__ __forceinline__ PartsOfBlock(const Job& job, const Split& split, int64_t padded_group)
      : job_(job), split_(split), padded_group_(padded_group) {}

  __device__ __forceinline__ bool next(Part& part) {
    if (!job_.offsets) {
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
      probes_passed_ = static_cast<int>(smaller(probes.first_from(rows.end), end) - first);
      part = {group, clipped(rows), blockIdx.z + probes.first_from(rows.begin)};
      if (part.rows.size() > 0) return true;
    }
    return false;
  }

 private:
  __device__ __forceinline__ RowRange clipped(RowRange rows) const {
    const int64_t begin = blockIdx.z * split_.part_rows;
    return {larger(rows.begin, begin), smaller(rows.end, begin + split_.part_rows)};
  }

  const Job& job_;
  const Split& split_;
  int64_t padded_group_;
  int probes_passed_ = 0;
};

template <class BlockCells, class Walker>
struct OwnCells {
  const BlockCells& block;
  const Walker& walker;

  // Worked out when needed, which is seldom, so that the loop keeps its registers.
  __device__ __forceinline__ auto cells() const {
    ::cuda::std::array<Cell, Walker::kSlots> own;
    int sum = walker.first_sum();
#pragma unroll
    for (Cell& cell : own) {
      cell = block.cell(0, sum);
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
                 const __grid_constant__ Cells<kHow, typename Walker::Term> cells,
                 const __grid_constant__ Partials partials) {
  using Term = typename Walker::Term;
  let_successor_start();

  const auto tiles = static_cast<unsigned>(tiling.tiles);
  const unsigned padded_group = tiles == 1 ? blockIdx.x : blockIdx.x / tiles;
  const int64_t tile = blockIdx.x - padded_group * tiles;
  if (job.offsets) {
    find_long_groups(job, split);
  } else if (threadIdx.x == 0) {
    Walker::warm(job, tiling, padded_group,
                 blockIdx.z * split.part_rows + blockIdx.y * tiling.step_rows);
  }
  PartsOfBlock parts(job, split, padded_group);
  for (Part part{}; parts.next(part); __syncthreads()) {
    cells.clear();
    if (thread_in_block() < tiling.threads && part.rows.size() > 0) {
      const Walker walker(job, tiling, tile, part.group, part.rows);
      const OwnCells<Cells<kHow, Term>, Walker> own{cells, walker};
      ThreadStage<kHow, typename Walker::Element, Term, Walker::kRows, Walker::kSlots> stage;
      const unsigned kept =
          walker.walk([&](auto& terms) { stage.add(terms, own); },
                      [&](int sum, auto term) {
                        CellOps<kHow, decltype(term)>::add(cells.cell(0, sum), term);
                      });
      stage.flush(own);
      if (kept != 0) cells.count(0, kept);
    }
    const int64_t first = tile * cells.sums;
    cells.publish(static_cast<int>(smaller<int64_t>(cells.sums, partials.sums - first)),
                  [&](int sum) { return partials.at(part.slot, first + sum); });
  }
  // Nothing here needs the short groups; this is rule 3 of overlap.cuh.
  wait_for_predecessor();
}

Split split_of(const Context& context, const Job& job, const Tiling& tiling) {
  const int64_t resident = context.multiprocessors() * kLongBlocksPerSm;
  const int64_t lists = job.row_lists() * tiling.tiles;
  // Uneven groups, or groups too many to fill a wave evenly, need later waves to even them out.
  const bool uneven = (job.lengths && job.groups > 1) || lists > resident / 4;
  const int64_t steps = ceil_div(job.rows, tiling.step_rows);
  const int64_t waves =
      uneven ? std::clamp<int64_t>(lists * steps / (resident * kStepsPerWaveBlock), 1, kMaxWaves)
             : 1;
  const int64_t blocks = larger<int64_t>(1, smaller(resident * waves / lists, steps));
  Split split;
  if (job.offsets) split.probes = probes_for(job);
  const int64_t grain = job.offsets ? split.probes.spacing() : tiling.step_rows;
  const int64_t parts =
      larger(job.offsets ? blocks : 1, ceil_div(job.rows, kMaxPartElements / tiling.sums.value));
  split.part_rows = larger<int64_t>(1, ceil_div(job.rows, parts * grain)) * grain;
  split.parts = larger<int64_t>(1, ceil_div(job.rows, split.part_rows));
  split.sharers = job.offsets ? 1 : larger<int64_t>(1, blocks / split.parts);
  if (split.parts > kMaxParts) throw std::length_error("torch_reduce: too many rows for CUDA");
  return split;
}

template <class Walker, Combine kHow>
void run(Context& context, const Job& job, const std::function<void()>& launch_short) {
  using BlockCells = Cells<kHow, typename Walker::Term>;
  const Tiling tiling = Walker::tiling(job);
  Split split = split_of(context, job, tiling);
  if (job.offsets) split.probes.found = context.scratch<Probe>(split.probes.count);
  const int64_t lists = job.row_lists();
  const Partials partials =
      BlockCells::partials(context, job, lists * split.slots_per_group() + split.probes.count);
  const auto cells = BlockCells::fitting(1, tiling.sums.value, kCellBytes);
  const Shape shape{lists * tiling.tiles,           kLongThreads,  cells.bytes(),
                    static_cast<bool>(job.offsets), split.sharers, split.parts};
  launch_short();
  launch(context, reduce_parts<Walker, kHow>, shape, job, split, tiling, cells, partials);
  merge_partials(context, job, split, partials);
}

}  // namespace

void reduce_long_groups(Context& context, const Job& job,
                        const std::function<void()>& launch_short) {
  const auto run_rows = [&](auto reader, auto how) {
    run<RowWalker<typename decltype(reader)::type>, decltype(how)::value>(context, job,
                                                                          launch_short);
  };
  if (!is_packed(job)) {
    return job.columns <= 3 ? with_reader<3>(job, run_rows) : with_reader<4>(job, run_rows);
  }
  with_float_job(job, [&](auto zero, auto how) {
    using T = decltype(zero);
    constexpr Combine kHow = decltype(how)::value;
    if constexpr (std::is_same_v<T, float> && kHow == Combine::kExactSum) {
      if (!job.offsets && job.rows * job.columns >= kDeepElements)
        return run<PackedWalker<T, kDeepLoads>, kHow>(context, job, launch_short);
    }
    run<PackedWalker<T, kLongLoads>, kHow>(context, job, launch_short);
  });
}

}  // namespace reduce::cuda
