// How the threads of a block cover some rows of a long group. A block takes one tile of sums,
// and each slot of a thread stays with one of them. The gridDim.y blocks that share the rows take
// steps in turn, so that together they read one moving stretch of memory.
#pragma once

#include <numeric>

#include "cuda/load/values.cuh"

namespace reduce::cuda {

struct Tiling {
  int64_t tiles;
  FastDivisor<int> sums;  // in a tile
  int threads;            // that read; the rest of the block idles
  int64_t step_rows;      // that a block reads in one step
  bool is_vec4_aligned;
};

// Threads lie across the units of a tile, then down the rows. Serves any reader and strides.
template <class Loader>
class TiledLoader {
 public:
  using Element = typename Loader::Element;
  using Term = typename Loader::Term;
  static constexpr int kRows = Loader::kRows;
  static constexpr int kSums = Loader::kSums;
  static constexpr int kFloatBins = FixedPointPolicy::kSomeBins;

  static Tiling tiling(const Job& job) {
    const int64_t units = ceil_div(job.sums(), kSums);
    const bool channels_first = job.values.row_stride == 1 && job.outputs() == job.columns;
    const int64_t widest =
        channels_first ? 1 : FixedPointPolicy::kTileSums * sizeof(double) / sizeof(Term) / kSums;
    const int64_t tiles = ceil_div(units, widest);
    const auto across = static_cast<int>(ceil_div(units, tiles));
    const int down = FixedPointPolicy::kThreads / across;
    return {tiles, FastDivisor<int>(across * kSums), across * down, int64_t{down} * kRows,
            has_aligned_vec4(job)};
  }

  static REDUCE_DEVICE void warm(const Job& /*job*/, const Tiling& /*tiling*/, int64_t /*group*/,
                                 int64_t /*row*/) {}

  REDUCE_DEVICE TiledLoader(const Job& job, const Tiling& tiling, int64_t tile, int64_t group,
                            RowRange rows)
      : job_(job),
        first_sum_(tiling.sums.remainder(thread_in_block() * kSums)),
        down_(static_cast<int>(tiling.step_rows / kRows)),
        unit_{group, (tile * tiling.sums.value + first_sum_) / kSums, tiling.is_vec4_aligned},
        rows_{rows.begin + blockIdx.y * tiling.step_rows +
                  tiling.sums.quotient(thread_in_block() * kSums),
              rows.end} {}

  REDUCE_DEVICE int first_sum() const { return first_sum_; }

  // Returns the rows that this thread kept, if it is the one in its row that counts them.
  template <class TakeStep, class TakeTerm>
  REDUCE_DEVICE unsigned walk(const TakeStep& take_step, const TakeTerm& /*take_term*/) const {
    if (unit_.number * kSums >= job_.sums()) return 0;
    const Loader loader(job_, unit_);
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
  ThreadTile unit_;
  RowRange rows_;
};

// Strided rows that lie back to back are one run of memory, read with 16-byte loads whatever the
// alignment. A step covers a whole number of rows, so a slot always meets the same column. Gaps
// between rows are summed like columns and then ignored.
template <class T>
class PackedLoader {
 public:
  using Element = T;
  using Term = RealOf<T>;
  static constexpr int kSums = 16 / sizeof(T);
  // A bundle has at most 16 terms, so the loads of a step may make two.
  static constexpr int kRows = min(4, 16 / kSums);
  static constexpr int kFloatBins = FixedPointPolicy::kManyBins;

  static Tiling tiling(const Job& job) {
    const auto period = static_cast<int>(job.values.row_stride);
    const int threads_per_cycle = period / std::gcd(period, kSums);
    const int threads = FixedPointPolicy::kThreads / threads_per_cycle * threads_per_cycle;
    return {period == 1 ? job.columns : 1, FastDivisor<int>(period), threads,
            threads * kSums * kLoads / period, false};
  }

  // Asks for the start of a block's first step, which then arrives while the block sets itself up.
  static REDUCE_DEVICE void warm(const Job& job, const Tiling& tiling, int64_t group, int64_t row) {
#if __CUDA_ARCH__ >= 900
    constexpr int kBytes =
        FixedPointPolicy::kThreads * FixedPointPolicy::kPrefetchedLoads * sizeof(uint4);
    if (tiling.tiles > 1 || row + tiling.step_rows > job.rows) return;
    const auto start =
        reinterpret_cast<uintptr_t>(start_in<T>(job.values, group) + row * tiling.sums.value);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((start + 15) / 16 * 16),
                 "n"(kBytes));
#endif
  }

  REDUCE_DEVICE PackedLoader(const Job& job, const Tiling& tiling, int64_t tile, int64_t group,
                             RowRange rows)
      : tiling_(tiling), rows_(static_cast<int>(rows.size())) {
    const int period = tiling.sums.value;
    const T* start =
        start_in<T>(job.values, group) + rows.begin * period + tile * job.values.column_stride;
    begin_ = static_cast<int>(reinterpret_cast<uintptr_t>(start) % kLineBytes / sizeof(T));
    end_ = begin_ + (rows_ - 1) * period + static_cast<int>(min<int64_t>(job.columns, period));
    line_ = start - begin_;
  }

  REDUCE_DEVICE int first_sum() const {
    const int element = thread_in_block() * kSums - begin_;
    return tiling_.sums.remainder(element + kLineBytes * tiling_.sums.value);
  }

  // `take_term(sum, term)` gets the few elements at either end that fill no aligned vector.
  template <class TakeStep, class TakeTerm>
  REDUCE_DEVICE unsigned walk(const TakeStep& take_step, const TakeTerm& take_term) const {
    const int first = (begin_ + kSums - 1) / kSums;
    const int whole = max(end_ / kSums - first, 0);
    const auto* vectors = reinterpret_cast<const uint4*>(line_) + first;
    const int step = tiling_.threads;
    const int round = step * kLoads * static_cast<int>(gridDim.y);
    int at = static_cast<int>(blockIdx.y) * step * kLoads + thread_in_block() - first;
    const uint4* pointer = vectors + at;
#pragma unroll 1
    for (; at < whole; at += round, pointer += round) {
      pin(pointer);
      const Step own = load_step(pointer, at, whole);
      if constexpr (sizeof(T) == 2) {
        // Half types take twice as long to add up, and their next lines can travel meanwhile.
        const int ahead = round + thread_in_block() * (kLineVectors - 1);
        if (thread_in_block() * kLineVectors < step * kLoads && at + ahead < whole)
          prefetch(pointer + ahead);
      }
#pragma unroll
      for (int i = 0; i < kLoads; i += kRows) {
        auto loaded = as_loaded<kRows>(own.raw + i, own.read >> i);
        take_step(loaded);
      }
    }
    if (thread_in_block() >= 2 * kSums || blockIdx.y != 0) return 0;
    const int before = begin_ + thread_in_block();
    const int edge = before < first * kSums ? before : before + whole * kSums;
    if (edge < end_) take_term((edge - begin_) % tiling_.sums.value, as_real(line_[edge]));
    return thread_in_block() == 0 ? rows_ : 0;
  }

 private:
  static constexpr int kLoads = FixedPointPolicy::kLoads;
  // Threads are counted from the start of a cache line, so that a warp's load touches four.
  static constexpr int kLineBytes = 128;
  static constexpr int kLineVectors = kLineBytes / sizeof(uint4);

  struct Step {
    Pack<T, kSums> raw[kLoads];
    unsigned read;
  };

  // Nothing is read twice, so the L1 cache need not keep it.
  static REDUCE_DEVICE Pack<T, kSums> load(const uint4* vector) {
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(vector));
    return std::bit_cast<Pack<T, kSums>>(words);
  }

  // `pointer` is at vector `at` of `whole`, and may lie outside them.
  REDUCE_DEVICE Step load_step(const uint4* pointer, int at, int whole) const {
    const int apart = tiling_.threads;
    Step step;
    step.read = (1U << kLoads) - 1;
    // Nearly always all threads read, and then the offsets are constants.
    if (apart == FixedPointPolicy::kThreads && at >= 0 &&
        at + (kLoads - 1) * FixedPointPolicy::kThreads < whole) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) step.raw[i] = load(pointer + i * FixedPointPolicy::kThreads);
      return step;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool inside = static_cast<unsigned>(at + i * apart) < static_cast<unsigned>(whole);
      step.raw[i] = inside ? load(pointer + i * apart) : Pack<T, kSums>{};
      step.read &= inside ? ~0U : ~(1U << i);
    }
    return step;
  }

  const Tiling& tiling_;
  const T* line_;
  int rows_;
  int begin_;
  int end_;
};

}  // namespace reduce::cuda
