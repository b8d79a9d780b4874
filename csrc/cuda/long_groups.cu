// Long groups: each block reduces a part exactly and writes it out, and a second kernel merges.
#include "cuda/walkers.cuh"
#include "cuda/window.cuh"

namespace reduce::cuda {
namespace {

// Keeps a block's row counts, and the top limb of its cells, inside 32 bits.
constexpr int64_t kMaxPartRows = int64_t{1} << 29;

struct Part {
  int64_t group;
  RowRange rows;
  int64_t slot;
};

// The parts of groups that fall to one block.
class PartsOfBlock {
 public:
  __device__ PartsOfBlock(const Job& job, const Split& split, int64_t number)
      : job_(job), split_(split), number_(number) {
    if (job.offsets) probe_ = number * (split.part_rows / split.probes.spacing);
  }

  __device__ bool next(Part& part) {
    if (!job_.offsets) {
      if (probe_++ > 0) return false;
      const int64_t group = number_ / split_.parts;
      part = {group, clipped(checked_rows(job_, group), number_ % split_.parts), number_};
      return true;
    }
    // A long group that starts in this block's rows covers a probe up to their end.
    const Probes& probes = split_.probes;
    while (probe_ < probes.count && probe_ * probes.spacing <= (number_ + 1) * split_.part_rows) {
      const int64_t group = probes.owner[probe_++];
      if (group < 0) continue;
      const RowRange rows = checked_rows(job_, group);
      probe_ = larger(probe_, ceil_div(rows.end, probes.spacing));
      part = {group, clipped(rows, number_), number_ + probes.first_in(rows)};
      if (part.rows.size() > 0) return true;
    }
    return false;
  }

 private:
  __device__ RowRange clipped(RowRange rows, int64_t part) const {
    const int64_t begin = larger(rows.begin, part * split_.part_rows);
    return {begin, larger(begin, smaller(rows.end, (part + 1) * split_.part_rows))};
  }

  const Job& job_;
  const Split& split_;
  int64_t number_;
  int64_t probe_ = 0;
};

template <class Walker, Combine kHow>
__global__ void __launch_bounds__(kLongThreads, kLongBlocksPerSm)
    reduce_parts(const __grid_constant__ Job job, const __grid_constant__ Split split,
                 const __grid_constant__ Tiling tiling,
                 const __grid_constant__ Cells<kHow, typename Walker::Term> cells,
                 const __grid_constant__ Partials partials) {
  wait_for_predecessor();
  let_successor_start();
  const auto tiles = static_cast<unsigned>(tiling.tiles);
  const int64_t tile = blockIdx.x % tiles;
  PartsOfBlock parts(job, split, blockIdx.x / tiles);
  for (Part part{}; parts.next(part);) {
    cells.clear();
    if (thread_in_block() < tiling.threads && part.rows.size() > 0) {
      const int first_sum = Walker::first_sum(job, tiling, tile, part.group, part.rows);
      Cell own[Walker::kSlots];
      int sum = first_sum;
#pragma unroll
      for (Cell& cell : own) {
        cell = cells.cell(0, sum);
        sum = sum + 1 == tiling.sums ? 0 : sum + 1;
      }
      const auto cell_of = [&](int slot) { return own[slot]; };
      ThreadStage<kHow, typename Walker::Element, typename Walker::Term, Walker::kRows,
                  Walker::kSlots>
          stage;
      const unsigned kept = Walker::walk(job, tiling, tile, part.group, part.rows,
                                         [&](auto& terms) { stage.add(terms, cell_of); });
      stage.flush(cell_of);
      if (kept != 0) cells.count(0, kept);
    }
    const int64_t first = tile * tiling.sums;
    cells.publish(static_cast<int>(smaller<int64_t>(tiling.sums, job.sums() - first)),
                  [&](int /*group*/, int sum) { return partials.at(part.slot, first + sum); });
    __syncthreads();
  }
}

Split split_of(const Context& context, const Job& job, const Tiling& tiling, const Probes& probes) {
  const int64_t lists = job.offsets ? 1 : job.groups;
  const int64_t resident = context.multiprocessors() * kLongBlocksPerSm;
  const int64_t bytes = lists * job.rows * job.columns * size_of(job.values.kind);
  // Uneven groups, or groups too many to fill a wave evenly, need the later waves.
  const bool uneven = (job.lengths && job.groups > 1) || lists * tiling.tiles > resident / 4;
  const int64_t block_bytes = uneven ? kBytesPerWaveBlock / kMaxWaves : kBytesPerWaveBlock;
  const int64_t waves =
      larger<int64_t>(1, smaller<int64_t>(bytes / (resident * block_bytes), kMaxWaves));
  const int64_t wanted = larger<int64_t>(1, resident * waves / (lists * tiling.tiles));
  const int64_t grain = job.offsets ? probes.spacing : ceil_div(tiling.step_rows, kLongLoads);
  const int64_t rows = smaller(larger(ceil_div(job.rows, wanted), tiling.step_rows), kMaxPartRows);
  const int64_t part_rows = ceil_div(rows, grain) * grain;
  return {part_rows, larger<int64_t>(1, ceil_div(job.rows, part_rows)), probes};
}

template <class Walker, Combine kHow>
void run(Context& context, const Job& job, const Probes& probes) {
  using BlockCells = Cells<kHow, typename Walker::Term>;
  const Tiling tiling = Walker::tiling(job);
  const Split split = split_of(context, job, tiling, probes);
  const int64_t parts = job.offsets ? split.parts : split.parts * job.groups;
  const Partials partials = BlockCells::partials(context, job, parts + probes.count);
  const auto cells = BlockCells::fitting(1, tiling.sums, kCellBytes);
  const Shape shape{parts * tiling.tiles, kLongThreads, cells.bytes(), probes.count > 0};
  launch(context, reduce_parts<Walker, kHow>, shape, job, split, tiling, cells, partials);
  merge_partials(context, job, split, partials);
}

}  // namespace

void reduce_long_groups(Context& context, const Job& job, const Probes& probes) {
  if (!is_packed(job)) {
    return with_reader<4>(job, [&](auto reader, auto how) {
      run<RowWalker<decltype(reader)>, decltype(how)::value>(context, job, probes);
    });
  }
  with_float_type(job.values.kind, [&](auto zero) {
    using Walker = PackedWalker<decltype(zero)>;
    if (job.operation == Operation::kExtremes) {
      return run<Walker, Combine::kExtremes>(context, job, probes);
    }
    run<Walker, Combine::kExactSum>(context, job, probes);
  });
}

}  // namespace reduce::cuda
