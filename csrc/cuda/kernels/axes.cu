// Sums of whole groups that lie along any axes. Threads lie along whichever axis is adjacent in
// memory, and interval their sums. Where that leaves the card idle, several blocks share each unit,
// and a second kernel merges their intervals. Warps read again the outputs that are left undecided.
#include "cuda/accumulate/team.cuh"
#include "cuda/read/axes.cuh"

namespace reduce::cuda {
namespace {

// In a block, 2^across_log2 neighbouring units lie side by side, then their lanes, then more units.
// The gridDim.y blocks that share units take steps in turn.
template <class Reader>
struct Spacing {
  typename Reader::Index units;
  int across_log2 = 0;
  int lanes_log2 = 0;
  // If blocks share units: what each found, as [outputs, sharers].
  int sharers = 1;
  typename Reader::Total* found = nullptr;
  // If warps share an undecided output: its superaccumulator, and last the helpers that have added
  // to it.
  unsigned long long* redo_words = nullptr;
  int redo_word_count = 0;
  Outputs outputs;
  AxesView<typename Reader::Index> view;
};

template <class Reader>
inline constexpr bool kIsExact = std::is_integral_v<typename Reader::Term>;

// Adds a warp's superaccumulator to those of the other helpers. True for the last, which gets the
// total.
//
// Every helper has merged the same intervals in the same order, so all find the same outputs
// undecided, and all arrive here. Each may have stored a guess for this output. But the lane that
// stored it is the one that counts here, after a fence, so the last helper's result comes after
// every guess.
//
// A merged word is two int32 digits, the upper one times 2^16, and so is under 2^48.
__device__ __forceinline__ bool is_last_helper(unsigned long long* words, int count, int64_t* own) {
  static_assert(kMaxAxesHelpers <= 1 << 14, "their words must add up in an int64");
  for (int k = 0; k < count; ++k) atomicAdd(words + k, static_cast<unsigned long long>(own[k]));
  __threadfence();
  if (atomicAdd(words + count, 1) + 1 != gridDim.y) return false;
  __threadfence();
  for (int k = 0; k < count; ++k) own[k] = static_cast<int64_t>(__ldcg(words + k));
  return true;
}

// The warp sums exactly the outputs that its lanes left `undecided`: a bit for each from `first`
// on. It is one of gridDim.y helpers. Not inlined, as it is rare.
template <class Reader>
__device__ __noinline__ void redo_undecided(const Job& job, const Spacing<Reader>& spacing,
                                            typename Reader::Index first, unsigned undecided) {
  using Term = typename Reader::Term;
  using Room = ExactRoom<Term>;
  constexpr unsigned kStep = kWarp * Reader::kLoads;
  Room& room = Room::of_warp();
  for (unsigned waiting = __ballot_sync(kWholeWarp, undecided != 0); waiting != 0;) {
    const int lane = pop_lane(waiting);
    const auto lanes_first = __shfl_sync(kWholeWarp, first, lane);
    for (unsigned outputs = __shfl_sync(kWholeWarp, undecided, lane); outputs != 0;) {
      const auto output = lanes_first + pop_lane(outputs);
      room.clear(1);
      int budget = Room::kBudget;
      Reader::read(spacing.view, output / Reader::kSlots,
                   {blockIdx.y * kStep + lane_in_warp(), kWarp, gridDim.y * kStep},
                   [&](int slot, Term term) {
                     if (slot == output % Reader::kSlots) budget = room.add_carrying(term, budget);
                   });
      room.collect(1);
      constexpr int kWords = Room::Ops::kMergedWords;
      if (lane_in_warp() == 0 &&
          (gridDim.y == 1 ||
           is_last_helper(spacing.redo_words + output * (kWords + 1), kWords, room.work)))
        store_exact(job, {0, static_cast<int64_t>(output), job.rows}, room.work,
                    layout_for<Term>());
      __syncwarp();
    }
  }
}

// Takes the totals of kSlots outputs to their results. Every lane of a warp must call it.
template <class Reader, class Sum, int kSlots>
__device__ __forceinline__ void finish(const Job& job, const Spacing<Reader>& spacing, bool stores,
                                       typename Reader::Index item, const Sum (&totals)[kSlots]) {
  const auto target = [&] { return Target{0, static_cast<int64_t>(item), job.rows}; };
  if constexpr (kIsExact<Reader>) {
    if (stores) store_total(job, target(), totals[0]);
  } else {
    unsigned undecided = 0;
    if constexpr (std::is_same_v<Reader, AnyReader<double>>) {
      if (stores && !try_store(job, target(), totals[0])) undecided = 1;
    } else if (stores) {
      const auto store = [&]<class Result>(Result /*zero*/) {
        return store_totals<Result>(spacing.outputs, static_cast<int>(item),
                                    static_cast<int>(spacing.view.row_count), totals);
      };
      using T = typename Reader::Element;
      undecided = spacing.outputs.result_dtype == kDTypeOf<T> ? store(T{}) : store(float{});
    }
    if (__any_sync(kWholeWarp, undecided != 0))
      redo_undecided(job, spacing, item * kSlots, undecided);
  }
}

// Leaves the totals of each unit with its first lane. They are `across` apart in a span of threads.
template <class Sums>
__device__ __forceinline__ void merge_lanes(Sums& sums, int across, int span) {
  const auto in_warp = [&](int end) {
    for (int distance = across; distance < end; distance *= 2)
      sums.merge(cub::ShuffleIndex<kWarp>(sums, lane_in_warp() ^ distance, kWholeWarp));
  };
  in_warp(min(span, kWarp));
  if (span <= kWarp) return;
  Sums* own = dynamic_shared<Sums>() + thread_in_block() / kWarp * across;
  if (lane_in_warp() < across) own[lane_in_warp()] = sums;
  __syncthreads();
  if ((thread_in_block() & (span - 1)) < kWarp) {
    sums = {};
    for (int k = lane_in_warp(); k < span / kWarp * across; k += kWarp) sums.merge(own[k]);
    in_warp(kWarp);
  }
  // The exact rooms take the same memory.
  __syncthreads();
}

template <class Reader, class Sum>
__global__ void __maxnreg__(Reader::kRegisters)
    sum_along_axes(const __grid_constant__ Spacing<Reader> spacing,
                   const __grid_constant__ Job job) {
  using Index = typename Reader::Index;
  let_successor_start();
  const int across = 1 << spacing.across_log2;
  const Index lanes = Index{1} << spacing.lanes_log2;
  // From the lowest, a thread's bits are: a unit among its neighbours, a lane, further units.
  const Index lane = threadIdx.x >> spacing.across_log2 & (lanes - 1);
  const Index unit = Index{blockIdx.x} * (blockDim.x >> spacing.lanes_log2) +
                     (threadIdx.x >> spacing.lanes_log2 & -across) + (threadIdx.x & (across - 1));
  const bool exists = unit < spacing.units;
  Totals<Sum, Reader::kSlots> sums;
  if (exists) {
    const Index step = lanes * Reader::kLoads;
    Reader::read(spacing.view, unit, {blockIdx.y * step + lane, lanes, gridDim.y * step},
                 [&](int slot, typename Reader::Term term) { sums.slot[slot].add(term); });
  }
  merge_lanes(sums, across, across << spacing.lanes_log2);
  if (gridDim.y == 1) return finish(job, spacing, exists && lane == 0, unit, sums.slot);

  if (exists && lane == 0) {
#pragma unroll
    for (int slot = 0; slot < Reader::kSlots; ++slot)
      spacing.found[(unit * Reader::kSlots + slot) * gridDim.y + blockIdx.y] =
          in_float64(sums.slot[slot]);
  }
  if (blockIdx.x != 0) return;
  for (unsigned k = blockIdx.y * blockDim.x + threadIdx.x; k < spacing.redo_word_count;
       k += gridDim.y * blockDim.x)
    spacing.redo_words[k] = 0;
}

// Each output gets 2^lanes_log2 lanes of a warp, in each of gridDim.y helpers.
template <class Reader>
__global__ void __maxnreg__(kTeamRegisters)
    merge_sharers(const __grid_constant__ Spacing<Reader> spacing, int lanes_log2,
                  const __grid_constant__ Job job) {
  using Total = typename Reader::Total;
  constexpr int kLoads =
      sizeof(Total) > sizeof(Interval<double>) ? kPartialsPerThread / 2 : kPartialsPerThread;
  const int lanes = 1 << lanes_log2;
  const int lane = thread_in_block() & (lanes - 1);
  const auto output = static_cast<typename Reader::Index>(thread_in_grid() >> lanes_log2);
  const int sharers = output < spacing.units * Reader::kSlots ? spacing.sharers : 0;
  const Total* found = spacing.found + output * sharers;
  wait_for_predecessor();
  Total total[1];
#pragma unroll 1
  for (int first = lane; first < sharers; first += kLoads * lanes) {
    Total loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * lanes < sharers) loaded[i] = found[first + i * lanes];
    }
#pragma unroll
    for (const Total& own : loaded) total[0].merge(own);
  }
  merge_in_warp(lanes, total[0]);
  finish(job, spacing, sharers > 0 && lane == 0, output, total);
}

int ceil_log2(int64_t value) { return value <= 1 ? 0 : bit_width(value - 1); }

template <class Reader>
size_t room_bytes(int threads) {
  if constexpr (kIsExact<Reader>)
    return 0;
  else
    return threads / kWarp * sizeof(ExactRoom<typename Reader::Term>);
}

// Sets the lanes and sharers, and returns the threads of a block.
template <class Reader>
int spread_threads(const Context& context, const NdLayout& nd_layout, Spacing<Reader>& spacing) {
  const auto units = static_cast<int64_t>(spacing.units);
  const int64_t loads = ceil_div(nd_layout.rows.size(), Reader::kLoadRows);
  const int64_t load_bytes = size_of(spacing.view.dtype) * Reader::kLoadRows * Reader::kSlots;
  if (!runs_along_rows(nd_layout)) {
    const int64_t line = std::clamp<int64_t>(kAxesLineBytes / load_bytes, 1, kWarp);
    spacing.across_log2 = ceil_log2(min(line, nd_layout.outputs.axis[0].size / Reader::kSlots));
  }
  const int64_t resident = context.multiprocessors() * kAxesThreadsPerSm;
  constexpr int kWaveThreadsPerSm =
      kAxesThreadsPerSm * kTeamRegisters / Reader::kRegisters / kShortThreads * kShortThreads;
  const int64_t wave = context.multiprocessors() * kWaveThreadsPerSm;
  const auto steps = [&] { return ceil_div(loads, int64_t{Reader::kLoads} << spacing.lanes_log2); };
  const auto span = [&] { return 1 << (spacing.across_log2 + spacing.lanes_log2); };
  for (; steps() > 1 && span() < kMaxAxesThreads; ++spacing.lanes_log2) {
    const bool coalesces = span() * load_bytes < kAxesLineBytes && span() < kWarp;
    const int64_t threads = units << spacing.lanes_log2;
    const bool fills = threads <= resident / 2;
    // A last wave that is nearly empty takes almost as long as a full one.
    const bool evens = threads > wave && threads < kMaxWaves * wave && steps() > kMaxLoneSteps;
    const bool shortens = steps() > kMaxAxesSteps && span() < kShortThreads;
    if (!coalesces && !fills && !evens && !shortens) break;
  }
  const int64_t all_threads = ceil_div(units, 1 << spacing.across_log2) * span();
  if (steps() > kMaxLoneSteps) {
    const int64_t waves =
        std::clamp<int64_t>(all_threads * steps() / (resident * kMaxAxesSteps), 1, kMaxWaves);
    const int64_t most = std::clamp<int64_t>(resident * waves / all_threads, 1, steps());
    spacing.sharers = static_cast<int>(ceil_div(steps(), ceil_div(steps(), most)));
  }
  // Small launches take small blocks, to reach more multiprocessors.
  const bool small = all_threads < context.multiprocessors() * kShortThreads;
  return max(span(), small ? kWarp : kShortThreads);
}

template <class Reader>
void run(Context& context, const Job& job, const NdLayout& nd_layout) {
  using Index = typename Reader::Index;
  using Total = typename Reader::Total;
  const int64_t outputs = job.groups * job.columns;
  Spacing<Reader> spacing{.units = static_cast<Index>(outputs / Reader::kSlots),
                          .outputs = job,
                          .view = {job.values.data,
                                   job.values.dtype,
                                   static_cast<Index>(job.rows),
                                   {nd_layout.outputs, Reader::kSlots},
                                   {nd_layout.rows, Reader::kLoadRows}}};
  const int threads = spread_threads(context, nd_layout, spacing);
  const bool merges_warps = spacing.across_log2 + spacing.lanes_log2 > ceil_log2(kWarp);
  const size_t merge_bytes =
      merges_warps ? (threads / kWarp << spacing.across_log2) * Reader::kSlots * sizeof(Total) : 0;
  const LaunchShape shape{ceil_div(outputs / Reader::kSlots, threads >> spacing.lanes_log2),
                          threads, max(merge_bytes, room_bytes<Reader>(threads)), false,
                          spacing.sharers};
  auto kernel = sum_along_axes<Reader, Total>;
  if constexpr (sizeof(typename Reader::Term) == 4)
    with_sum_type<float>(context, job,
                         [&](auto sum) { kernel = sum_along_axes<Reader, decltype(sum)>; });
  if (spacing.sharers == 1) return launch(context, kernel, shape, spacing, job);

  int64_t helpers = 1;
  if constexpr (!kIsExact<Reader>) {
    const int64_t warps = std::clamp<int64_t>(job.rows / kAxesElementsPerHelper * outputs,
                                              kMinAxesHelpers, kMaxAxesHelpers);
    helpers = std::clamp<int64_t>(warps / outputs, 1, ceil_div(job.rows, kRowsPerHelper));
    constexpr int kWords = ExactRoom<typename Reader::Term>::Ops::kMergedWords + 1;
    if (helpers > 1) spacing.redo_word_count = static_cast<int>(outputs * kWords);
  }
  // One allocation, as each costs the host time.
  const int64_t found_words = outputs * spacing.sharers * sizeof(Total) / sizeof(int64_t);
  auto* words = context.scratch<unsigned long long>(found_words + spacing.redo_word_count);
  spacing.found = reinterpret_cast<Total*>(words);
  spacing.redo_words = words + found_words;
  launch(context, kernel, shape, spacing, job);
  // Helpers take a warp for each output, as is_last_helper() needs.
  const int lanes_log2 = ceil_log2(
      helpers > 1 ? kWarp : min<int64_t>(kWarp, ceil_div(spacing.sharers, kPartialsPerThread / 2)));
  launch(context, merge_sharers<Reader>,
         {ceil_div(outputs << lanes_log2, kShortThreads), kShortThreads,
          room_bytes<Reader>(kShortThreads), true, helpers},
         spacing, lanes_log2, job);
}

}  // namespace

void reduce_by_axes(Context& context, const Job& job) {
  const NdLayout nd_layout = nd_layout_of(job);
  const AxesLoad load = axes_load_for(job, nd_layout);
  if (job.combine == Combine::kIntegerSum) return run<AnyReader<uint64_t>>(context, job, nd_layout);
  if (load == AxesLoad::kAny) return run<AnyReader<double>>(context, job, nd_layout);
  with_float_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    if constexpr (sizeof(T) < 8) {
      if (load == AxesLoad::kQuads) return run<PackReader<T, 1, 4>>(context, job, nd_layout);
    }
    if (load == AxesLoad::kPairs) return run<PackReader<T, 1, 2>>(context, job, nd_layout);
    if (load == AxesLoad::kRows)
      return run<PackReader<T, 16 / sizeof(T), 1>>(context, job, nd_layout);
    run<PackReader<T, 1, 1>>(context, job, nd_layout);
  });
}

}  // namespace reduce::cuda
