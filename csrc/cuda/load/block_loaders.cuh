// How the threads of a block load a chunk of a long group. A block takes one block tile, which is a
// range of the group's sums, and each thread keeps to the same kSums of them. The gridDim.y blocks
// of a chunk take its steps in turn, so that together they read one moving stretch of memory.
#pragma once

#include <numeric>

#include "cuda/load/values.cuh"

namespace reduce::cuda {

struct BlockTiling {
  int64_t block_tiles;    // in each group
  FastDivisor<int> sums;  // in a block tile
  int threads;            // that load; the rest of the block idles
  int64_t step_rows;      // that a block loads in one step
  bool is_vec4_aligned;
};

// Gives each thread a `Loader` for one tile, whatever the strides. Threads lie across the tiles of
// the block tile, and then down the rows.
template <class Loader>
class TiledLoader {
 public:
  using Element = typename Loader::Element;
  using Term = typename Loader::Term;
  static constexpr int kRows = Loader::kRows;
  static constexpr int kSums = Loader::kSums;
  static constexpr int kFloatBins = FixedPointPolicy::kSomeBins;

  static BlockTiling tiling(const Job& job) {
    const int64_t tiles = ceil_div(job.sums(), kSums);
    const bool channels_first = job.values.row_stride == 1 && job.outputs() == job.columns;
    const int64_t widest =
        channels_first ? 1
                       : FixedPointPolicy::kBlockTileSums * sizeof(double) / sizeof(Term) / kSums;
    const int64_t block_tiles = ceil_div(tiles, widest);
    const auto across = static_cast<int>(ceil_div(tiles, block_tiles));
    const int down = FixedPointPolicy::kThreads / across;
    return {block_tiles, FastDivisor<int>(across * kSums), across * down, int64_t{down} * kRows,
            has_aligned_vec4(job)};
  }

  static REDUCE_DEVICE void prefetch_first_step(const Job& /*job*/, const BlockTiling& /*tiling*/,
                                                int64_t /*group*/, int64_t /*row*/) {}

  REDUCE_DEVICE TiledLoader(const Job& job, const BlockTiling& tiling, int64_t block_tile,
                            int64_t group, RowRange rows)
      : job_(job),
        first_sum_(tiling.sums.remainder(thread_in_block() * kSums)),
        down_(static_cast<int>(tiling.step_rows / kRows)),
        tile_{group, (block_tile * tiling.sums.value + first_sum_) / kSums, tiling.is_vec4_aligned},
        rows_{rows.begin + blockIdx.y * tiling.step_rows +
                  tiling.sums.quotient(thread_in_block() * kSums),
              rows.end} {}

  REDUCE_DEVICE int first_sum() const { return first_sum_; }

  // Calls `take_step(terms)` for each step. Returns the number of rows kept if this thread has the
  // first tile of the block tile, and otherwise 0, so that each row counts once.
  template <class TakeStep, class TakeTerm>
  REDUCE_DEVICE unsigned for_each_step(const TakeStep& take_step,
                                       const TakeTerm& /*take_term*/) const {
    if (tile_.number * kSums >= job_.sums()) return 0;
    const Loader loader(job_, tile_);
    unsigned kept = 0;
#pragma unroll 1
    for (RowStep<kRows> row_step({rows_, down_}); row_step.has(0);
         row_step.advance(static_cast<int>(gridDim.y))) {
      auto terms = loader.load(row_step);
      kept += __popc(terms.kept_rows);
      take_step(terms);
    }
    return first_sum_ == 0 ? kept : 0;
  }

 private:
  const Job& job_;
  int first_sum_;
  int down_;
  ThreadTile tile_;
  RowRange rows_;
};

// Loads rows that lie back to back as one run of 16-byte vectors, whatever their alignment. A
// block's load covers a whole number of rows, so each element of a thread's vectors always comes
// from the same column. Gaps between rows are summed like columns and then ignored.
template <class T>
class PackedLoader {
 public:
  using Policy = FixedPointPolicy;
  using Element = T;
  using Term = RealOf<T>;
  static constexpr int kSums = 16 / sizeof(T);
  // An accumulator takes at most 16 terms at once, so it gets a step of a half type in two calls.
  static constexpr int kRows = min(Policy::kLoads, 16 / kSums);
  static constexpr int kFloatBins = Policy::kManyBins;

  static BlockTiling tiling(const Job& job) {
    const auto period = static_cast<int>(job.values.row_stride);
    const int threads_per_cycle = period / std::gcd(period, kSums);
    const int threads = Policy::kThreads / threads_per_cycle * threads_per_cycle;
    return {period == 1 ? job.columns : 1, FastDivisor<int>(period), threads,
            threads * kSums * Policy::kLoads / period, false};
  }

  // Prefetches the start of a block's first step, which then arrives during the block's set-up.
  static REDUCE_DEVICE void prefetch_first_step(const Job& job, const BlockTiling& tiling,
                                                int64_t group, int64_t row) {
#if __CUDA_ARCH__ >= 900
    constexpr int kBytes = Policy::kThreads * Policy::kPrefetchedLoads * sizeof(uint4);
    if (tiling.block_tiles > 1 || row + tiling.step_rows > job.rows) return;
    const auto start =
        reinterpret_cast<uintptr_t>(start_in<T>(job.values, group) + row * tiling.sums.value);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((start + 15) / 16 * 16),
                 "n"(kBytes));
#endif
  }

  REDUCE_DEVICE PackedLoader(const Job& job, const BlockTiling& tiling, int64_t block_tile,
                             int64_t group, RowRange rows)
      : tiling_(tiling), rows_(static_cast<int>(rows.size())) {
    const int period = tiling.sums.value;
    const T* start = start_in<T>(job.values, group) + rows.begin * period +
                     block_tile * job.values.column_stride;
    begin_ = static_cast<int>(reinterpret_cast<uintptr_t>(start) % kLineBytes / sizeof(T));
    end_ = begin_ + (rows_ - 1) * period + static_cast<int>(min<int64_t>(job.columns, period));
    line_ = start - begin_;
  }

  REDUCE_DEVICE int first_sum() const {
    const int element = thread_in_block() * kSums - begin_;
    return tiling_.sums.remainder(element + kLineBytes * tiling_.sums.value);
  }

  // As in TiledLoader. `take_term(sum, term)` gets the few elements before the first aligned vector
  // and after the last.
  template <class TakeStep, class TakeTerm>
  REDUCE_DEVICE unsigned for_each_step(const TakeStep& take_step, const TakeTerm& take_term) const {
    const int first = (begin_ + kSums - 1) / kSums;
    const int vector_count = max(end_ / kSums - first, 0);
    const auto* vectors = reinterpret_cast<const uint4*>(line_) + first;
    const int threads = tiling_.threads;
    const int jump = threads * Policy::kLoads * static_cast<int>(gridDim.y);
    int at = static_cast<int>(blockIdx.y) * threads * Policy::kLoads + thread_in_block() - first;
    const uint4* pointer = vectors + at;
#pragma unroll 1
    for (; at < vector_count; at += jump, pointer += jump) {
      pin(pointer);
      const Step step = load_step(pointer, at, vector_count);
      if constexpr (sizeof(T) == 2) {
        // Half types take twice as long to add up, which leaves time to prefetch the next step.
        const int ahead = jump + thread_in_block() * (kLineVectors - 1);
        if (thread_in_block() * kLineVectors < threads * Policy::kLoads &&
            at + ahead < vector_count)
          prefetch(pointer + ahead);
      }
#pragma unroll
      for (int i = 0; i < Policy::kLoads; i += kRows) {
        auto loaded = as_loaded<kRows>(step.raw + i, step.present >> i);
        take_step(loaded);
      }
    }
    if (thread_in_block() >= 2 * kSums || blockIdx.y != 0) return 0;
    const int before = begin_ + thread_in_block();
    const int edge = before < first * kSums ? before : before + vector_count * kSums;
    if (edge < end_) take_term((edge - begin_) % tiling_.sums.value, as_real(line_[edge]));
    return thread_in_block() == 0 ? rows_ : 0;
  }

 private:
  // Threads are counted from the start of a cache line, so that a warp's load touches four lines.
  static constexpr int kLineBytes = 128;
  static constexpr int kLineVectors = kLineBytes / sizeof(uint4);

  struct Step {
    Pack<T, kSums> raw[Policy::kLoads];
    unsigned present;
  };

  // Nothing is read twice, so the L1 cache need not keep it.
  static REDUCE_DEVICE Pack<T, kSums> load(const uint4* vector) {
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(vector));
    return std::bit_cast<Pack<T, kSums>>(words);
  }

  // `pointer` points to vector number `at`. Vectors outside [0, vector_count) give zeros.
  REDUCE_DEVICE Step load_step(const uint4* pointer, int at, int vector_count) const {
    const int apart = tiling_.threads;
    Step step;
    step.present = (1U << Policy::kLoads) - 1;
    // Nearly always, all threads load and all vectors are inside. The offsets are then constants.
    if (apart == Policy::kThreads && at >= 0 &&
        at + (Policy::kLoads - 1) * Policy::kThreads < vector_count) {
#pragma unroll
      for (int i = 0; i < Policy::kLoads; ++i) step.raw[i] = load(pointer + i * Policy::kThreads);
      return step;
    }
#pragma unroll
    for (int i = 0; i < Policy::kLoads; ++i) {
      const bool inside =
          static_cast<unsigned>(at + i * apart) < static_cast<unsigned>(vector_count);
      step.raw[i] = inside ? load(pointer + i * apart) : Pack<T, kSums>{};
      step.present &= inside ? ~0U : ~(1U << i);
    }
    return step;
  }

  const BlockTiling& tiling_;
  const T* line_;  // the start of the cache line in which the run begins
  int rows_;
  int begin_;  // the run is the elements of `line_` from `begin_` up to `end_`
  int end_;
};

}  // namespace reduce::cuda
