// Turns an index into segments with a counting sort in the phases of one launch, for the jobs that
// no scatter route takes. The rows of a group end up in whatever order their atomics land.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/device/index_checks.cuh"
#include "cuda/device/phases.cuh"

namespace reduce::cuda {
namespace {

// Calls `visit(rows)` for each step of one of gridDim.x interleaved chunks. Whole warps make each
// call, so some of its rows may be past the last.
template <class Visit>
REDUCE_DEVICE void for_each_step(int64_t chunk, int64_t rows, const Visit& visit) {
  for (int64_t first = chunk * blockDim.x + threadIdx.x; first - lane_in_warp() < rows;
       first += kScatteredPerThread * threads_in_grid())
    visit(Pack<int64_t, kScatteredPerThread>::of(
        [&](int i) { return first + i * threads_in_grid(); }));
}

// The group is -1 for a row that is past the last, or that the index leaves out.
template <class Row, class Rows>
REDUCE_DEVICE auto groups_of(const Groups& index, const Rows& rows) {
  const Rows entries = index.list.visit([&](const auto* list) {
    return Rows::of([&](int i) { return rows[i] < index.rows ? list[rows[i]] : -1; });
  });
  return Pack<Row, kScatteredPerThread>::of([&](int i) {
    return static_cast<Row>(checked_group(index, entries[i], rows[i] < index.rows));
  });
}

// Counts the warp's rows, and returns each one's rank in its group. Lanes with one group share an
// atomic, so that neither a sorted index nor a crowded group queues up on its counter.
template <class Row>
REDUCE_DEVICE auto count_rows(Row* counts, const Pack<Row, kScatteredPerThread>& groups) {
  using Rows = Pack<Row, kScatteredPerThread>;
  const auto peers = Pack<unsigned, kScatteredPerThread>::of(
      [&](int i) { return __match_any_sync(kWholeWarp, groups[i]); });
  const auto earlier = [&](int i) { return __popc(peers[i] & ((1U << lane_in_warp()) - 1)); };
  const Rows firsts = Rows::of([&](int i) {
    return earlier(i) == 0 && groups[i] >= 0
               ? atomic_add(counts + groups[i], static_cast<Row>(__popc(peers[i])))
               : 0;
  });
  return Rows::of([&](int i) {
    return __shfl_sync(kWholeWarp, firsts[i], __ffs(static_cast<int>(peers[i])) - 1) + earlier(i);
  });
}

// The sort's arrays, and what each phase does to one chunk.
template <class Row>
struct Sorting {
  using Rows = Pack<Row, kScatteredPerThread>;

  TicketCounter* tickets;
  Row* offsets;  // zeros at first, and each group's count until the scan
  Row* totals;   // the sum of each chunk's counts
  Row* ranks;
  Row* order;
  Row* sources;  // the same array as `order`, unless both a gather and row numbers are needed
  int* is_crowded;

  REDUCE_DEVICE void count(const Job& job, int chunk) const {
    if (is_crowded != nullptr && chunk == 0 && threadIdx.x == 0) *is_crowded = 0;
    for_each_step(chunk, job.rows, [&](const auto& rows) {
      const Rows row_ranks = count_rows(offsets, groups_of<Row>(job, rows));
#pragma unroll
      for (int i = 0; i < kScatteredPerThread; ++i) {
        if (rows[i] < job.rows) ranks[rows[i]] = row_ranks[i];
      }
    });
  }

  static REDUCE_DEVICE RowRange offsets_in(const Job& job, int chunk) {
    const int64_t chunk_size = ceil_div(job.groups + 1, threads_in_grid()) * SortPolicy::kThreads;
    return {chunk * chunk_size, min(job.groups + 1, (chunk + 1) * chunk_size)};
  }

  REDUCE_DEVICE void add_counts(const Job& job, int chunk) const {
    using Reduce = cub::BlockReduce<Row, SortPolicy::kThreads>;
    __shared__ typename Reduce::TempStorage reducing;
    const auto [begin, end] = offsets_in(job, chunk);
    Row sum = 0;
    bool has_several = false;
    for (int64_t k = begin + threadIdx.x; k < end; k += SortPolicy::kThreads) {
      sum += offsets[k];
      has_several |= offsets[k] > 1;
    }
    if (is_crowded != nullptr && __syncthreads_or(has_several) != 0 && threadIdx.x == 0)
      atomicOr(is_crowded, 1);
    sum = Reduce(reducing).Sum(sum);
    if (threadIdx.x == 0) totals[chunk] = sum;
  }

  // Replaces each count with the sum of those before it.
  REDUCE_DEVICE void scan_counts(const Job& job, int chunk) const {
    using Scan = cub::BlockScan<Row, SortPolicy::kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ typename Scan::TempStorage scanning;
    const auto [begin, end] = offsets_in(job, chunk);
    Row sum = 0;
    for (int earlier = thread_in_block(); earlier < chunk; earlier += SortPolicy::kThreads)
      sum += totals[earlier];
    Row before = 0;
    Scan(scanning).ExclusiveSum(sum, sum, before);
    for (int64_t first = begin; first < end; first += SortPolicy::kThreads) {
      __syncthreads();
      const int64_t k = first + threadIdx.x;
      Row added = 0;
      Scan(scanning).ExclusiveSum(k < end ? offsets[k] : 0, sum, added);
      if (k < end) offsets[k] = before + sum;
      before += added;
    }
  }

  REDUCE_DEVICE bool keeps_both() const { return sources != order; }

  REDUCE_DEVICE void place_rows(const Job& job, int chunk) const {
    const Gather& gather = job.values.gather;
    for_each_step(chunk, job.rows, [&](const auto& rows) {
      const Rows groups = groups_of<Row>(job, rows);
      const Rows places =
          Rows::of([&](int i) { return groups[i] < 0 ? -1 : offsets[groups[i]] + ranks[rows[i]]; });
      const Rows entries = Rows::of([&](int i) {
        return static_cast<Row>(keeps_both() || groups[i] < 0 ? rows[i] : gather[rows[i]]);
      });
#pragma unroll
      for (int i = 0; i < kScatteredPerThread; ++i) {
        if (places[i] >= 0) order[places[i]] = entries[i];
      }
    });
  }

  // This is a phase of its own, as scattered reads take a third of the time of scattered writes.
  REDUCE_DEVICE void fetch_sources(const Job& job, int chunk) const {
    const int64_t kept = offsets[job.groups];
    for_each_step(chunk, kept, [&](const auto& places) {
      const Rows rows = Rows::of([&](int i) { return places[i] < kept ? order[places[i]] : 0; });
      const Rows entries = job.values.gather.list.visit([&](const auto* list) {
        return Rows::of([&](int i) { return static_cast<Row>(list[rows[i]]); });
      });
#pragma unroll
      for (int i = 0; i < kScatteredPerThread; ++i) {
        if (places[i] < kept) sources[places[i]] = entries[i];
      }
    });
  }
};

template <class Row>
__global__ void __launch_bounds__(SortPolicy::kThreads, SortPolicy::kBlocksPerSm)
    sort_rows(const __grid_constant__ Job job, const __grid_constant__ Sorting<Row> sorting) {
  // The sort narrows the gather's entries to Row, which could turn a bad entry into a valid one.
  if (job.values.gather) check_gather(job);
  Ticket ticket(sorting.tickets);
  ticket.run_phase(0, [&](int chunk) { sorting.count(job, chunk); });
  ticket.run_phase(1, [&](int chunk) { sorting.add_counts(job, chunk); });
  ticket.run_phase(2, [&](int chunk) { sorting.scan_counts(job, chunk); });
  ticket.run_phase(3, [&](int chunk) { sorting.place_rows(job, chunk); });
  if (sorting.keeps_both())
    ticket.run_phase(4, [&](int chunk) { sorting.fetch_sources(job, chunk); });
}

__global__ void count_many_groups(Groups index, int64_t* sizes) {
  for_each_step(blockIdx.x, index.rows,
                [&](const auto& rows) { count_rows(sizes, groups_of<int64_t>(index, rows)); });
}

// 32-bit counts suffice: the grid fills the card, so a block reads fewer than 2^32 rows.
__global__ void count_few_groups(Groups index, int64_t* sizes) {
  auto* block_sizes = dynamic_shared<unsigned>();
  for (int group = thread_in_block(); group < index.groups; group += kSimpleThreads)
    block_sizes[group] = 0;
  __syncthreads();
  for_each_step(blockIdx.x, index.rows, [&](const auto& rows) {
    for (const int group : groups_of<int>(index, rows).element) {
      if (group >= 0) atomicAdd(block_sizes + group, 1U);
    }
  });
  __syncthreads();
  for (int group = thread_in_block(); group < index.groups; group += kSimpleThreads) {
    if (block_sizes[group] != 0) atomic_add(sizes + group, int64_t{block_sizes[group]});
  }
}

}  // namespace

void CudaBackend::count(const Groups& index, int64_t* sizes) {
  clear(context_, sizes, index.groups * sizeof(int64_t));
  LaunchShape shape = one_wave(context_, ceil_div(index.rows, kScatteredPerThread));
  if (index.groups > SortPolicy::kMaxSharedCounts)
    return launch(context_, count_many_groups, shape, index, sizes);
  shape.shared_bytes = index.groups * sizeof(unsigned);
  launch(context_, count_few_groups, shape, index, sizes);
}

Job sorted_by_group(Context& context, const Job& job, int* is_crowded) {
  const int64_t longest = max(job.rows, job.groups + 1);
  return with_row_number_type(max(longest, job.source_rows()), [&]<class Row>(Row /*zero*/) {
    const int64_t blocks = min(ceil_div(longest, SortPolicy::kThreads * kScatteredPerThread),
                               SortPolicy::kBlocksPerSm * context.multiprocessors());
    const bool needs_numbers = job.weights || job.ties || job.arg_extremes;
    const bool keeps_both = job.values.gather && needs_numbers;
    // The arrays share one allocation and one memset, as each such call costs the host time.
    constexpr int64_t kCounterRows = sizeof(TicketCounter) / sizeof(Row);
    const int64_t cleared = kCounterRows + job.groups + 1;
    Row* memory = context.scratch<Row>(cleared + blocks + 2 * job.rows);
    clear(context, memory, cleared * sizeof(Row));
    Sorting<Row> sorting{reinterpret_cast<TicketCounter*>(memory), memory + kCounterRows};
    sorting.is_crowded = is_crowded;
    sorting.totals = sorting.offsets + job.groups + 1;
    sorting.ranks = sorting.totals + blocks;
    sorting.order = sorting.ranks + job.rows;
    // The last phase no longer needs the ranks, so the sources can overwrite them.
    sorting.sources = keeps_both ? sorting.ranks : sorting.order;
    launch(context, sort_rows<Row>, {blocks, SortPolicy::kThreads}, job, sorting);
    Job segments = job.sorted(sorting.offsets, job.rows, sorting.order, sorting.sources);
    if (!needs_numbers) segments.weights = {};
    return segments;
  });
}

}  // namespace reduce::cuda
