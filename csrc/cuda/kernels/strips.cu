// Strided narrow groups that are too long for one team, yet so short that latency is most of their
// time. Each team encloses the sum of one strip of rows, which spares the set-up and the merge of
// superaccumulators.
#include "cuda/accumulate/team.cuh"

namespace reduce::cuda {
namespace {

using ExactBins = Bins<Combine::kExactSum, float>;
// For an item that is read again: its superaccumulator, and last the helpers that have added to it.
constexpr int kRedoWords = ExactBins::kPublishedWords + 1;

// An item is one column of one group.
struct Strips {
  Interval<double>* intervals;
  unsigned long long* redo_words;
  FastDivisor<int> columns;
  int rows;   // in a strip
  int count;  // for each item
  StridedView view;

  template <bool kReports>
  __device__ __forceinline__ int rows_of(int item) const {
    return static_cast<int>(checked_rows<kReports>(view, columns.quotient(item)).end);
  }

  template <class T>
  __device__ __forceinline__ StridedReader<T, 1> reader_of(int item) const {
    return {view, columns.quotient(item), columns.remainder(item)};
  }
};

// blockIdx.x is the item and blockIdx.y the strip, so that blocks that share lines start together.
template <class T, class Sum, int kThreads>
__global__ void __maxnreg__(kStripRegisters) enclose_strips(const __grid_constant__ Strips strips) {
  let_successor_start();
  const auto item = static_cast<int>(blockIdx.x);
  const int begin = static_cast<int>(blockIdx.y) * strips.rows;
  Team<StridedReader<T, 1>, Combine::kExactSum, Sum> team;
  team.reduce(strips.reader_of<T>(item),
              {begin, min(strips.rows_of<false>(item), begin + strips.rows)}, kThreads);
  if (thread_in_block() == 0)
    strips.intervals[item * strips.count + blockIdx.y] = in_float64(team.totals()[0]);
  if (blockIdx.y == 0 && thread_in_block() < kRedoWords)
    strips.redo_words[item * kRedoWords + threadIdx.x] = 0;
}

// The gridDim.y helpers of an item read it again into a superaccumulator, and the last to finish
// rounds.
template <class T>
__device__ __noinline__ void redo_with_helpers(const Job& job, const Strips& strips,
                                               ExactBins bins) {
  static_assert(kMaxStripElements / kMaxHelpers / kWarp <= ExactBins::Ops::kRoom,
                "a helper needs no carry");
  const auto item = static_cast<int>(blockIdx.x);
  const int rows = strips.rows_of<false>(item);
  bins.clear();
  const RowRange own{blockIdx.y * blockDim.x + threadIdx.x, rows};
  for (Bundle<StridedReader<T, 1>::kRows, int> bundle(own,
                                                      static_cast<int>(gridDim.y * blockDim.x));
       bundle.has(0); bundle.advance()) {
    const auto loaded = strips.reader_of<T>(item).read(bundle);
#pragma unroll
    for (const auto& row : loaded.term) ExactBins::Ops::add(bins.bin(0, 0), row[0]);
  }
  unsigned long long* words = strips.redo_words + item * kRedoWords;
  bins.publish(1, [&](int /*bin*/, int word, int64_t total) { atomicAdd(words + word, total); });
  __threadfence();
  __syncthreads();
  if (thread_in_block() != 0 || atomicAdd(words + kRedoWords - 1, 1) + 1 != gridDim.y) return;

  __threadfence();
  __shared__ int64_t work[kExactWorkSums * kRedoWords];
#pragma unroll
  for (int k = 0; k < kRedoWords; ++k) work[k] = static_cast<int64_t>(__ldcg(words + k));
  store_exact(job, {strips.columns.quotient(item), strips.columns.remainder(item), rows}, work,
              layout_for<float>());
}

// The low and high bounds of the strips that one lane merges.
using OwnIntervals = Pack<double2, kMaxStrips / kWarp>;

// A precise result needs the total to more bits than one float64 has. The whole warp calls this,
// and its first lane says whether the item is left undecided.
__device__ __forceinline__ bool leaves_precise_undecided(const Job& job, const Strips& strips,
                                                         int item, int rows,
                                                         const OwnIntervals& own) {
  CompensatedSum<double> sum;
#pragma unroll
  for (const double2 ends : own.element) {
    // A strip's sum is its high bound, plus an error between low - high and 0.
    sum.add(ends.y);
    sum.errors.merge({add_down(ends.x, -ends.y), 0});
  }
  merge_in_warp(kWarp, sum);
  // Every helper stores the same. A guess is stored before its helper counts as finished, and so
  // before the last one stores the exact result.
  const Target target{strips.columns.quotient(item), strips.columns.remainder(item), rows};
  return lane_in_warp() == 0 && !try_store(job, target, sum);
}

// Every helper of an item merges its intervals, so all agree on whether it is undecided.
template <class T>
__global__ void __launch_bounds__(kStripThreads)
    merge_strips(const __grid_constant__ Strips strips, ExactBins bins,
                 const __grid_constant__ Job job) {
  const auto item = static_cast<int>(blockIdx.x);
  bool undecided = false;
  if (thread_in_block() < kWarp) {
    const Outputs& outputs = strips.view.outputs;
    const int rows = strips.rows_of<true>(item);
    const SmallCount divisor = outputs.small_divisor_for(rows);
    const auto* intervals =
        reinterpret_cast<const double2*>(strips.intervals) + item * strips.count;
    const bool is_precise = job.precise_result != nullptr;
    wait_for_predecessor();
    const auto loaded = OwnIntervals::of([&](int i) {
      const int strip = lane_in_warp() + i * kWarp;
      return strip < strips.count ? __ldcg(intervals + strip) : double2{};
    });
    if (is_precise) {
      undecided = leaves_precise_undecided(job, strips, item, rows, loaded);
    } else {
      Interval<double> sum;
#pragma unroll
      for (const double2 ends : loaded.element) sum.merge({ends.x, ends.y});
      merge_in_warp(kWarp, sum);
      const Rounded rounded = try_round(sum, divisor, kDTypeOf<T>);
      undecided = !rounded.decided;
      if (!undecided && thread_in_block() == 0 && blockIdx.y == 0)
        store_as(kDTypeOf<T>, outputs.result, item, outputs.or_fill(rows, rounded.bits));
    }
  }
  if (__syncthreads_or(undecided) != 0) redo_with_helpers<T>(job, strips, bins);
}

}  // namespace

void reduce_by_strips(Context& context, const Job& job) {
  const int64_t items = job.groups * job.columns;
  const auto strips_for = [&](int threads) {
    const int64_t per_sm =
        threads == kMaxTeam ? context.device().threads_per_sm : kStripThreadsPerSm;
    const int64_t blocks = context.multiprocessors() * (per_sm / threads);
    return std::clamp<int64_t>(blocks / items, 1, kMaxStrips);
  };
  // Smaller blocks end sooner, while a thread has just one bundle to read.
  constexpr int kRows = StridedReader<float, 1>::kRows;
  constexpr int kFewer = kStripThreads / 2;
  const int threads = job.rows <= strips_for(kFewer) * kFewer * kRows ? kFewer
                      : job.rows < kMinLongStripRows                  ? kStripThreads
                                                                      : kMaxTeam;
  const int64_t rows =
      max<int64_t>(threads * kRows, ceil_div(job.rows, strips_for(threads) * kWarp) * kWarp);
  const int64_t count = ceil_div(job.rows, rows);
  const int64_t most_helpers = threads == kMaxTeam ? kMaxLongHelpers : ceil_div(kMaxHelpers, items);
  const int64_t helpers = min(ceil_div(job.rows, kRowsPerHelper), most_helpers);

  // One allocation, as each costs the host time.
  const int64_t interval_words = items * count * sizeof(Interval<double>) / sizeof(int64_t);
  auto* words = context.scratch<unsigned long long>(interval_words + items * kRedoWords);
  const Strips strips{.intervals = reinterpret_cast<Interval<double>*>(words),
                      .redo_words = words + interval_words,
                      .columns = FastDivisor<int>(static_cast<int>(job.columns)),
                      .rows = static_cast<int>(rows),
                      .count = static_cast<int>(count),
                      .view = *view_for_strips(job)};
  const ExactBins bins{1, 1, kWarp};
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    with_sum_type<float>(context, job, [&]<class Sum>(Sum /*empty*/) {
      const auto kernel = threads == kFewer          ? enclose_strips<T, Sum, kFewer>
                          : threads == kStripThreads ? enclose_strips<T, Sum, kStripThreads>
                                                     : enclose_strips<T, Sum, kMaxTeam>;
      launch(context, kernel, {items, threads, 0, false, count}, strips);
    });
    launch(context, merge_strips<T>, {items, kStripThreads, bins.bytes(), true, helpers}, strips,
           bins, job);
  });
}

}  // namespace reduce::cuda
