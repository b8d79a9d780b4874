// What the segmented route does with one tile, whatever its loader and its scope.
#pragma once

#include "cuda/accumulate/totals.cuh"
#include "cuda/load/gathered.cuh"
#include "cuda/segmented/exact_pass.cuh"

namespace reduce::cuda {

// The arguments of a segmented kernel. The usual case reads only the compact view, which comes
// before the job, since each further 64 bytes of arguments that a kernel reads cost 45 ns (H200).
template <class View>
struct Arguments {
  ThreadLayout layout;
  View view;
  Job whole_job;

  static constexpr bool kIsNd = std::is_same_v<View, NdView>;

  REDUCE_DEVICE const Job& job() const { return whole_job; }
  REDUCE_DEVICE const Outputs& outputs() const { return view.outputs; }
  REDUCE_DEVICE const NdView* nd_view() const {
    if constexpr (kIsNd) return &view;
    return nullptr;
  }
};

// Only a loader whose View is the Job can follow a sort, so only these arguments have an OnlyIf.
template <>
struct Arguments<Job> {
  ThreadLayout layout;
  OnlyIf only_if;
  unsigned turns;
  Job view;

  static constexpr bool kIsNd = false;

  REDUCE_DEVICE const Job& job() const { return view; }
  REDUCE_DEVICE const Outputs& outputs() const { return view; }
  REDUCE_DEVICE const NdView* nd_view() const { return nullptr; }
};

template <class Loader>
using ArgumentsFor = Arguments<typename Loader::View>;

// A tuned loader has a LoaderShape. It takes only simple outputs, whose tiles and rows fit an int.
template <class Loader>
inline constexpr bool kIsTuned = requires { Loader::kShape; };

template <class Loader>
inline constexpr bool kIsGathered = requires { Loader::kIsGathered; };

// A constant across_log2 saves instructions in the loaders that are never interleaved.
template <class Loader>
REDUCE_DEVICE ThreadGroup threads_of(const ThreadLayout& layout) {
  const bool may_interleave = ArgumentsFor<Loader>::kIsNd || !kIsTuned<Loader>;
  return {layout.lanes_log2, may_interleave ? layout.across_log2 : 0};
}

template <class Loader>
using IndexFor = std::conditional_t<kIsTuned<Loader>, int, int64_t>;

template <class Loader>
using AssignmentFor = Assignment<IndexFor<Loader>>;

// Only the untuned loaders whose View is the Job can drop rows, and so must count the kept ones.
template <class Loader, class Total>
using TotalsFor =
    std::conditional_t<std::is_same_v<typename Loader::View, Job> && !kIsTuned<Loader>,
                       Counted<Totals<Total, Loader::kSums>>, Totals<Total, Loader::kSums>>;

// The outputs in a tile. An untuned loader has one output, whose weights may make a second sum.
template <class Loader>
inline constexpr int kOutputsOf = kIsTuned<Loader> ? Loader::kSums : 1;

// The total for a retry. A loader with a Formula gets no further word, since terms that are rounded
// products would gain little from one.
template <class Loader, class Total>
using RetryTotal = std::conditional_t<requires {
  typename Loader::Formula;
} || !kIsEnclosure<Total>, Total, OneMoreWord<Total>>;

// The totals of one lane, whose block is number `block` of the `blocks` that share the tile.
template <class Loader, class Total>
REDUCE_DEVICE auto totals_of_lane(const typename Loader::View& view,
                                  const AssignmentFor<Loader>& work, unsigned block = 0,
                                  unsigned blocks = 1) {
  TotalsFor<Loader, Total> totals;
  const Loader loader(view, work.thread_tile());
  const LaneRows rows = work.rows(block, blocks);
  if constexpr (kIsGathered<Loader>) {
    add_gathered_rows(loader, rows, totals.total);
  } else if constexpr (requires { typename Loader::Step; }) {
    add_rows(loader, rows, totals);
  } else if (work.is_taken) {
    loader.for_each(rows.begin, rows.spacing,
                    [&](int k, typename Loader::Term term) { totals.total[k].add(term); });
  }
  return totals;
}

// Stores a tile's results from its first lane, and returns a bit for each undecided output. A
// caller may have worked out the `divisor` already.
template <class Loader, bool kIsRetry = false, class AnyTotals>
REDUCE_DEVICE unsigned store_tile(const ArgumentsFor<Loader>& arguments,
                                  const AssignmentFor<Loader>& work, const AnyTotals& totals,
                                  const SmallCount* divisor = nullptr) {
  if (!work.stores()) return 0;
  if constexpr (!kIsTuned<Loader>) {
    Target target{work.group, work.tile, work.count};
    if constexpr (requires { totals.kept; }) target.count = totals.kept;
    if constexpr (kIsRetry) return try_store_retried(arguments.job(), target, totals) ? 0 : 1;
    return try_store_any(arguments.job(), target, totals.total) ? 0 : 1;
  } else if constexpr (sizeof(typename Loader::Term) == 4 &&
                       std::is_same_v<typename AnyTotals::Total, CompensatedSum<double>>) {
    // The results are narrow, so the quick rounding test of an Interval is precise enough.
    Totals<Interval<double>, Loader::kSums> intervals;
#pragma unroll
    for (int k = 0; k < Loader::kSums; ++k) intervals.total[k] = in_one_word(totals.total[k]);
    return store_tile<Loader>(arguments, work, intervals);
  } else {
    using T = typename Loader::Element;
    const Outputs& outputs = arguments.outputs();
    const auto store = [&]<class Result>(Result /*zero*/) {
      return store_simple<Result>(outputs, work.number, work.count, totals.total, divisor);
    };
    // The plan gives each loader only these types of result.
    if constexpr (kIsGathered<Loader>) {
      return with_narrow_type(outputs.result_dtype, store);
    } else if constexpr (ArgumentsFor<Loader>::kIsNd && !std::is_same_v<T, float>) {
      return outputs.result_dtype == kDTypeOf<T> ? store(T{}) : store(float{});
    } else {
      return store(T{});
    }
  }
}

// One pass over a tile whose thread group lies in one block. Returns the bits of store_tile(). The
// threads must vote or synchronise before their next merge.
template <class Loader, class Total, bool kIsRetry = false>
REDUCE_DEVICE unsigned reduce_tile(const ArgumentsFor<Loader>& arguments,
                                   const AssignmentFor<Loader>& work) {
  auto totals = totals_of_lane<Loader, Total>(arguments.view, work);
  work.threads.merge_before_vote(totals);
  return store_tile<Loader, kIsRetry>(arguments, work, totals);
}

// Takes the `undecided` outputs of such a tile again in a RetryTotal, and runs the exact pass on
// any that remain. It takes one output at a time, which leaves registers for the larger total.
template <class Loader, class Total>
REDUCE_DEVICE void retry_tile(const ArgumentsFor<Loader>& arguments,
                              const AssignmentFor<Loader>& work, unsigned undecided) {
  constexpr int kOutputs = kOutputsOf<Loader>;
  undecided &= (1U << kOutputs) - 1;
#pragma unroll 1
  for (int k = 0; k < kOutputs; ++k) {
    if (kOutputs > 1 && !work.threads.any((undecided >> k & 1) != 0)) continue;
    AssignmentFor<Loader> output = work;
    output.number = work.number * kOutputs + k;
    output.tile = work.tile * kOutputs + k;
    undecided &= ~(1U << k);
    undecided |= reduce_tile<typename Loader::Scalar, RetryTotal<Loader, Total>, /*kIsRetry=*/true>(
                     arguments, output)
                 << k;
  }
  if constexpr (kIsEnclosure<Total>)
    decide_exactly(arguments.job(), work, kOutputs, undecided, arguments.nd_view());
}

}  // namespace reduce::cuda
