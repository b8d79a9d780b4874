// Plain narrow groups that are too long for one team, yet so short that latency is most of their
// time. Teams bracket a slice each, which spares the set-up and the merge of wide sums.
#include "cuda/plans.h"
#include "cuda/team.cuh"

namespace reduce::cuda {
namespace {

using ExactCells = Cells<Combine::kExactSum, float>;

// An item is one column of one group. This is all that the usual case reads: each further line of
// a kernel's arguments is a cache miss.
struct Slices {
  const void* values;
  IndexArray lengths;
  NarrowBracket* brackets;
  int* arrived;  // for each item, the helpers that have read it again
  void* results;
  Divisor columns;
  int group_stride;
  int row_stride;
  int column_stride;
  int group_rows;
  int rows;   // in a slice
  int count;  // for each item
  bool divides;

  // 0 for a bad length, which merge_slices() reports.
  __device__ __forceinline__ int rows_of(int item) const {
    if (!lengths) return group_rows;
    const int64_t length = lengths[columns.quotient(item)];
    return length < 0 || length > group_rows ? 0 : static_cast<int>(length);
  }

  template <class T>
  __device__ __forceinline__ PlainReader<T, 1> reader_of(int item) const {
    const int first =
        columns.quotient(item) * group_stride + columns.remainder(item) * column_stride;
    return {static_cast<const T*>(values) + first, row_stride};
  }
};

// blockIdx.x is the item and blockIdx.y the slice, so that blocks that share lines start together.
template <class T, int kThreads>
__global__ void __launch_bounds__(kThreads) bracket_slices(const __grid_constant__ Slices slices) {
  let_successor_start();
  const auto item = static_cast<int>(blockIdx.x);
  const int begin = static_cast<int>(blockIdx.y) * slices.rows;
  Team<PlainReader<T, 1>, Combine::kExactSum> team;
  team.reduce(slices.reader_of<T>(item),
              {begin, smaller(slices.rows_of(item), begin + slices.rows)},
              std::integral_constant<int, kThreads>{});
  if (thread_in_block() != 0) return;
  slices.brackets[item * slices.count + blockIdx.y] = team.totals()[0];
  if (blockIdx.y == 0) slices.arrived[item] = 0;
}

// The gridDim.y helpers of an item read it again into wide sums, and the last to finish rounds.
template <class T>
__device__ __noinline__ void redo_with_helpers(const Job& job, const Slices& slices,
                                               ExactCells cells, int64_t* wide_sums) {
  constexpr int kWords = ExactCells::kPublishedWords;
  static_assert(kMaxMediumTraffic / kMaxHelpers / kWarp <= ExactCells::Ops::kRoom,
                "a helper needs no carry");
  const auto item = static_cast<int>(blockIdx.x);
  const int rows = slices.rows_of(item);
  cells.clear();
  const RowRange own{blockIdx.y * blockDim.x + threadIdx.x, rows};
  for (Batch<PlainReader<T, 1>::kRows, int> batch(own, static_cast<int>(gridDim.y * blockDim.x));
       batch.has(0); batch.advance()) {
    const auto tile = slices.reader_of<T>(item).read(batch);
#pragma unroll
    for (const auto& row : tile.term) ExactCells::Ops::add(cells.cell(0, 0), row[0]);
  }
  int64_t* helped = wide_sums + int64_t{item} * gridDim.y * kWords;
  cells.publish(1, [&](int /*cell*/) { return helped + blockIdx.y * kWords; });
  __threadfence();
  __syncthreads();
  const bool last = thread_in_block() == 0 && atomicAdd(slices.arrived + item, 1) + 1 == gridDim.y;
  if (__syncthreads_or(last) == 0) return;

  __threadfence();
  __shared__ int64_t work[kExactWorkSums * kWords];
  if (thread_in_block() < kWords) {
    int64_t total = 0;
    for (unsigned helper = 0; helper < gridDim.y; ++helper)
      total += __ldcg(helped + helper * kWords + threadIdx.x);
    work[threadIdx.x] = total;
  }
  __syncthreads();
  const Target target{slices.columns.quotient(item), slices.columns.remainder(item), rows};
  if (thread_in_block() == 0) store_exact(job, target, work, layout_for<float>());
}

// Every helper of an item merges its brackets, so all agree on whether it is open.
template <class T>
__global__ void __launch_bounds__(kMediumThreads)
    merge_slices(const __grid_constant__ Slices slices, const __grid_constant__ Job job,
                 ExactCells cells, int64_t* wide_sums) {
  const auto item = static_cast<int>(blockIdx.x);
  bool open = false;
  if (thread_in_block() < kWarp) {
    const int rows = slices.rows_of(item);
    if (rows == 0) checked_rows(job, slices.columns.quotient(item));
    const SmallCount count(slices.divides ? larger(rows, 1) : 1);
    const auto* brackets = reinterpret_cast<const double2*>(slices.brackets) + item * slices.count;
    wait_for_predecessor();
    double2 loaded[kMaxSlices / kWarp];
#pragma unroll
    for (int i = 0; i < kMaxSlices / kWarp; ++i) {
      const int slice = lane_in_warp() + i * kWarp;
      loaded[i] = slice < slices.count ? __ldcg(brackets + slice) : double2{};
    }
    NarrowBracket sum;
#pragma unroll
    for (const double2 ends : loaded) sum.merge({ends.x, ends.y});
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) sum.merge(shuffle_xor(sum, distance));
    const Rounded rounded = sum.try_round(count, kKindOf<T>);
    open = !rounded.decided;
    if (!open && thread_in_block() == 0 && blockIdx.y == 0)
      ResultArray{slices.results, kKindOf<T>}.store(item, rows == 0 ? job.fill : rounded.bits);
  }
  if (__syncthreads_or(open) != 0) redo_with_helpers<T>(job, slices, cells, wide_sums);
}

bool is_medium(const Context& context, const Job& job) {
  const bool rounds = job.operation == Operation::kSum || job.operation == Operation::kMean;
  if (!rounds || !job.is_usual() || !job.has_narrow_terms()) return false;
  const int64_t items = job.groups * job.columns;
  const int64_t reach = job.groups * job.values.group_stride + job.columns * job.column_stride;
  return items <= kMediumItemsPerSm * context.multiprocessors() && reach <= INT32_MAX &&
         items * job.rows <= kMaxMediumTraffic / larger<int64_t>(job.values.row_stride, 2);
}

template <class T>
void run(Context& context, const Job& job) {
  const int64_t items = job.groups * job.columns;
  const auto slices_for = [&](int threads) {
    const int64_t blocks = context.multiprocessors() * kMediumThreadsPerSm / threads;
    return std::clamp<int64_t>(blocks / items, 1, kMaxSlices);
  };
  // Smaller blocks end sooner, while a thread has just one batch to read.
  constexpr int kRows = PlainReader<T, 1>::kRows;
  constexpr int kFewer = kMediumThreads / 2;
  const int threads = job.rows <= slices_for(kFewer) * kFewer * kRows ? kFewer : kMediumThreads;
  const int64_t rows =
      larger<int64_t>(threads * kRows, ceil_div(job.rows, slices_for(threads) * kWarp) * kWarp);
  const int64_t count = ceil_div(job.rows, rows);
  const int64_t helpers = smaller(ceil_div(job.rows, kRowsPerHelper), ceil_div(kMaxHelpers, items));

  // One allocation, as each costs the host time.
  const int64_t bracket_words = items * count * sizeof(NarrowBracket) / sizeof(int64_t);
  const int64_t helped_words = items * helpers * ExactCells::kPublishedWords;
  auto* words = context.scratch<int64_t>(bracket_words + helped_words + items);
  const Slices slices{.values = job.values.data,
                      .lengths = job.lengths,
                      .brackets = reinterpret_cast<NarrowBracket*>(words),
                      .arrived = reinterpret_cast<int*>(words + bracket_words + helped_words),
                      .results = job.result.data,
                      .columns = Divisor(static_cast<int>(job.columns)),
                      .group_stride = static_cast<int>(job.values.group_stride),
                      .row_stride = static_cast<int>(job.values.row_stride),
                      .column_stride = static_cast<int>(job.column_stride),
                      .group_rows = static_cast<int>(job.rows),
                      .rows = static_cast<int>(rows),
                      .count = static_cast<int>(count),
                      .divides = job.operation == Operation::kMean};
  launch(context, threads == kFewer ? bracket_slices<T, kFewer> : bracket_slices<T, kMediumThreads>,
         {items, threads, 0, false, count}, slices);
  const ExactCells cells{1, 1, kWarp};
  launch(context, merge_slices<T>, {items, kMediumThreads, cells.bytes(), true, helpers}, slices,
         job, cells, words + bracket_words);
}

}  // namespace

bool try_reduce_medium_groups(Context& context, const Job& job) {
  if (!is_medium(context, job)) return false;
  with_float_type(job.values.kind, [&]<class T>(T /*zero*/) {
    if constexpr (sizeof(T) < 8) run<T>(context, job);
  });
  return true;
}

}  // namespace reduce::cuda
