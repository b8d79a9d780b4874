// The exact pass. Each thread adds its rows into fixed-point bins, which spill into a private
// superaccumulator. The lanes merge those limb by limb, and the first lane rounds.
#include "cuda/accumulate/fixed_point.cuh"
#include "cuda/accumulate/private_superaccumulator.cuh"
#include "cuda/accumulate/rounding_test.cuh"
#include "cuda/load/terms.cuh"
#include "cuda/segmented/exact_pass.cuh"

namespace reduce::cuda {
namespace {

static_assert(PrivateSuperaccumulator::kMergedLimbs == 4, "shape_for() leaves room for four");

// Where a FixedPointSum of one output puts what its bins do not hold.
struct PrivateSink {
  struct Ops {
    template <class Integer>
    static REDUCE_DEVICE void add_scaled(PrivateSuperaccumulator* sum, Scaled<Integer> term) {
      sum->add({term.integer, term.exponent});
    }
    static REDUCE_DEVICE void add_special(PrivateSuperaccumulator* sum, double term) {
      sum->add_special(term);
    }
  };

  PrivateSuperaccumulator* sum;

  REDUCE_DEVICE Pack<PrivateSuperaccumulator*, 1> accumulators() const { return {sum}; }
  template <int kAdditions>
  REDUCE_DEVICE void count_additions() const {}
};

// Float values that lie one stride apart. Most undecided outputs have such terms, and only this
// loader is lean enough to keep eight loads in flight within the exact pass's registers.
template <class T>
struct ColumnLoader {
  struct View {
    const T* start;
    int64_t stride;
  };
  using Term = RealOf<T>;
  static constexpr int kSums = 1;
  static constexpr int kRows = sizeof(T) == 8 ? 4 : 8;
  using Step = RowStep<kRows>;

  View column;

  REDUCE_DEVICE ColumnLoader(const View& view, ThreadTile /*output*/) : column(view) {}

  REDUCE_DEVICE auto load(const Step& step) const {
    Pack<T, 1> raw[kRows] = {};
    step.visit(column.start, column.stride, [&](int i, const T* value) { raw[i] = {*value}; });
    return as_loaded<kRows>(raw, 0);
  }
};

// Adds a lane's terms, or with `adds_weights` their weights. Returns how many rows the lane kept,
// but only if the loader can drop rows.
template <class Loader>
__device__ __noinline__ unsigned add_exactly(const typename Loader::View& view, ThreadTile output,
                                             LaneRows rows, bool adds_weights, PrivateSink sink) {
  using Term = typename Loader::Term;
  constexpr int kBins =
      sizeof(Term) == 4 ? FixedPointPolicy::kManyBins : FixedPointPolicy::kSomeBins;
  __builtin_assume(__isLocal(sink.sum));
  const Loader loader(view, output);
  FixedPointSum<Term, kBins, Loader::kRows, 1> sum;
  unsigned kept = 0;
#pragma unroll 1
  for (typename Loader::Step step(rows); step.has(0); step.advance()) {
    auto loaded = loader.load(step);
    kept += __popc(loaded.kept_rows);
#pragma unroll
    for (auto& row : loaded.term) row[0] = adds_weights ? row[Loader::kSums - 1] : row[0];
    sum.add(loaded, sink);
  }
  sum.flush(sink);
  return kept;
}

REDUCE_DEVICE unsigned add_any_terms(const Job& job, const NdView* nd_view, ThreadTile output,
                                     LaneRows rows, bool adds_weights, PrivateSink sink) {
  const Operand& values = job.values;
  const int64_t stride =
      nd_view != nullptr ? nd_view->row_offsets.only_stride() : values.row_stride;
  const bool is_column = job.are_float_values() && !job.drops_rows() && !values.gather &&
                         stride >= 0 && rows.size() <= kIntLimit / 2;
  if (is_column) {
    const int64_t start =
        nd_view != nullptr ? nd_view->output_offsets.of<uint64_t>(output.number)
                           : values.start_of(output.group) + output.number * values.column_stride;
    return with_float_type(values.dtype, [&]<class T>(T /*zero*/) {
      return add_exactly<ColumnLoader<T>>({static_cast<const T*>(values.data) + start, stride},
                                          output, rows, false, sink);
    });
  }
  if (nd_view != nullptr) {
    return job.has_narrow_terms()
               ? add_exactly<GeneralNdLoader<float>>(*nd_view, output, rows, false, sink)
               : add_exactly<GeneralNdLoader<double>>(*nd_view, output, rows, false, sink);
  }
  if (job.are_float_values()) {
    return with_float_type(values.dtype, [&]<class T>(T /*zero*/) {
      return add_exactly<ValueLoader<T, 1, sizeof(T) == 8 ? 2 : 4>>(job, output, rows, false, sink);
    });
  }
  return with_formula(job.term, [&]<class Formula>(Formula /*blank*/) {
    return add_exactly<TermLoader<Formula, 2, double, TermSource::kAny, 2>>(job, output, rows,
                                                                            adds_weights, sink);
  });
}

// For an output whose rounding test has failed already.
__device__ __noinline__ void divide_and_store(const Job& job, Target target, int64_t* work) {
  store_by_division(job, target, work, limb_layout_of(job));
}

__device__ __noinline__ void test_or_divide(const Job& job, Target target, int64_t* work) {
  store_exact(job, target, work, limb_layout_of(job));
}

// Stores the output of each thread that `needs_division`: states, and quotients that lie within
// 2^-98 of a midpoint or near the limits of float64. A long division needs more words than a
// thread's stack has room for, so the threads take turns in their warp's share of the dynamic
// shared memory. `copy_sum(view)` writes a thread's sum there. If the job divides by weights,
// their sum is in the thread that lies `weights_apart` further on in the warp.
template <auto kStore, class CopySum>
REDUCE_DEVICE void divide_in_turns(const Job& job, Target target, bool needs_division,
                                   int weights_apart, const CopySum& copy_sum) {
  for (unsigned waiting = __ballot_sync(kWholeWarp, needs_division); waiting != 0; __syncwarp()) {
    unsigned shared_bytes = 0;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
    const unsigned warp_words = shared_bytes / sizeof(int64_t) / (blockDim.x / kWarp);
    int64_t* work = dynamic_shared<int64_t>() + threadIdx.x / kWarp * warp_words;
    const LimbLayout layout = limb_layout_of(job);
    const int apart = lane_in_warp() - pop_lane(waiting);
    if (apart == 0 || (apart == weights_apart && job.divides_by_weight()))
      copy_sum(SuperaccumulatorView{work + (apart == 0 ? 0 : layout.words()), layout});
    __syncwarp();
    if (apart == 0) kStore(job, target, work);
  }
}

// Stores the output of each thread that `stores`, from its `sum`. `weights_apart` is as in
// divide_in_turns().
REDUCE_DEVICE void store_sums(const Job& job, Target target, bool stores, int weights_apart,
                              const PrivateSuperaccumulator& sum) {
  const Estimate estimate = sum.estimate();
  bool needs_division = stores;
  if (job.divides_by_weight()) {
    const Estimate weight =
        cub::ShuffleIndex<kWarp>(estimate, lane_in_warp() | weights_apart, kWholeWarp);
    needs_division = stores && !try_store_rare_ratio(job, target, estimate, weight);
  } else if (stores) {
    needs_division = !try_store_rare_sum(job, target, estimate);
  }
  divide_in_turns<divide_and_store>(
      job, target, needs_division, weights_apart, [&](const SuperaccumulatorView& copy) {
        copy.clear();
        sum.for_each_word([&](int word, int64_t amount) { copy.word[word] = amount; });
      });
}

// Takes one sum for each thread group: that of an output's terms, or else that of their weights.
REDUCE_DEVICE void reduce_sum(const Job& job, const NdView* nd_view, ThreadTile output,
                              bool is_taken, bool adds_weights, int weights_apart,
                              ThreadGroup threads, unsigned long long* meeting) {
  const RowRange rows = is_taken ? checked_rows(job, output.group, /*reports=*/false) : RowRange{};
  const unsigned block = meeting != nullptr ? blockIdx.y : 0;
  const unsigned blocks = meeting != nullptr ? gridDim.y : 1;
  const LaneRows lane_rows{{rows.begin + (block << threads.lanes_log2) + threads.lane(), rows.end},
                           static_cast<int>(blocks << threads.lanes_log2)};
  PrivateSuperaccumulator sum(limb_layout_of(job));
  unsigned kept = add_any_terms(job, nd_view, output, lane_rows, adds_weights, {&sum});
  if (threads.lanes_log2 > 0) kept = sum.merge(threads, kept);
  const bool stores = is_taken && !adds_weights && threads.lane() == 0;
  const Target target{output.group, output.number, job.drops_rows() ? kept : rows.size()};
  if (meeting == nullptr) return store_sums(job, target, stores, weights_apart, sum);
  if (stores)
    sum.for_each_word([&](int word, int64_t amount) { atomicAdd(meeting + word, amount); });
}

}  // namespace

__device__ __noinline__ void store_meeting(const Job& job, Target target,
                                           const unsigned long long* meeting, bool stores) {
  const auto copy_meeting = [&](const SuperaccumulatorView& copy) {
#pragma unroll 8
    for (int k = 0; k < copy.layout.words(); ++k) copy.word[k] = __ldcg(meeting + k);
  };
  divide_in_turns<test_or_divide>(job, target, stores, /*weights_apart=*/0, copy_meeting);
}

__device__ __noinline__ void exact_pass(const Job& job, const NdView* nd_view, UndecidedTile tile,
                                        unsigned long long* meeting) {
  // The exact results must be stored after the guesses of earlier passes, which they overwrite.
  tile.threads.sync();
  // A thread keeps one sum at a time. So that the loads coalesce as those of the first pass did,
  // neighbouring lanes take neighbouring sums of the tile, as far as there are lanes for that.
  const int by_weight = job.divides_by_weight() ? 1 : 0;
  const int sums_log2 = bit_width(2 * tile.outputs - 1) - 1 + by_weight;
  const int moved_log2 =
      min(sums_log2, min(tile.threads.lanes_log2, kWarpLog2 - tile.threads.across_log2));
  // Two neighbouring lanes of one warp take the terms and the weights of a weighted output. If its
  // thread group has only one lane, two adjacent thread groups join, and take their two outputs one
  // after the other. LayoutChooser::interleaved() never interleaves such thread groups.
  const bool joins = by_weight > moved_log2;
  const int place =
      thread_in_block() >> tile.threads.across_log2 & (joins ? 1 : (1 << moved_log2) - 1);
  const ThreadGroup threads{tile.threads.lanes_log2 - moved_log2,
                            tile.threads.across_log2 + moved_log2};
  const int outputs_per_round = joins ? 1 : 1 << moved_log2 >> by_weight;
#pragma unroll 1
  for (int first = 0; first < (joins ? 2 : tile.outputs); first += outputs_per_round) {
    ThreadTile output{tile.group, tile.first_output};
    bool is_taken = tile.is_taken;
    if (joins) {
      const int owner = lane_in_warp() - place + first;
      output = cub::ShuffleIndex<kWarp>(output, owner, kWholeWarp);
      is_taken = __shfl_sync(kWholeWarp, is_taken, owner) != 0;
    } else {
      if (!threads.any((tile.undecided >> first & ((1U << outputs_per_round) - 1)) != 0)) continue;
      const int number = first + (place >> by_weight);
      is_taken = is_taken && number < tile.outputs;
      output.number += is_taken ? number : 0;
    }
    reduce_sum(job, nd_view, output, is_taken, (place & by_weight) != 0,
               1 << tile.threads.across_log2, threads, meeting);
    // The next round reuses the shared memory, and the caller may read the results.
    threads.sync();
  }
}

}  // namespace reduce::cuda
