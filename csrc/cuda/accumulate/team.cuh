// A team of lanes takes one unit of one short group from the loads to the result.
#pragma once

#include "cuda/accumulate/bins.cuh"
#include "cuda/accumulate/settle.cuh"
#include "cuda/read/products.cuh"

namespace reduce::cuda {

template <class Total, int kSlots>
struct Totals {
  Total slot[kSlots];

  __device__ __forceinline__ void merge(const Totals& other) {
#pragma unroll
    for (int k = 0; k < kSlots; ++k) slot[k].merge(other.slot[k]);
  }
};

// Every lane of a warp calls these three, and if a team is larger, every thread of the block.

__device__ __forceinline__ void sync_team(int lanes) {
  lanes > kWarp ? __syncthreads() : __syncwarp();
}

__device__ __forceinline__ bool any_in_warp_or_team(int lanes, bool holds) {
  return (lanes > kWarp ? __syncthreads_or(holds) : __any_sync(kWholeWarp, holds)) != 0;
}

// Leaves every lane with the team's totals.
template <class... Total>
__device__ __forceinline__ void merge_in_team(int lanes, Total&... totals) {
  merge_in_warp(min(lanes, kWarp), totals...);
  if (lanes <= kWarp) return;
  const auto merge_warps = [&]<class Own>(Own& total) {
    __shared__ __align__(8) char storage[kMaxTeam / kWarp * sizeof(Own)];
    auto* found = reinterpret_cast<Own*>(storage);
    const int warp = thread_in_block() / kWarp;
    if (lane_in_warp() == 0) found[warp] = total;
    __syncthreads();
    total = found[warp ^ (lane_in_warp() & (lanes / kWarp - 1))];
    __syncthreads();
    merge_in_warp(lanes / kWarp, total);
  };
  (merge_warps(totals), ...);
}

// Each exact sum is enclosed in a `Sum`.
template <class Reader, Combine kHow, class Sum = Float64Sum<typename Reader::Term>>
class Team {
 public:
  using Term = typename Reader::Term;
  static constexpr int kSlots = Reader::kSlots;

  // The exact rooms of more warps with float64 terms would not fit in shared memory.
  static constexpr int kMaxThreads = sizeof(Term) == 4 ? kMaxTeam : kMaxTeam / 2;

  // Leaves the team's totals with its first lane. Every lane of a warp must call it.
  __device__ __forceinline__ void reduce(const Reader& reader, RowRange rows, int lanes) {
    const int lane = thread_in_block() & (lanes - 1);
#pragma unroll 1
    for (Bundle<Reader::kRows, typename Reader::Row> bundle({rows.begin + lane, rows.end}, lanes);
         bundle.has(0); bundle.advance()) {
      add(reader.read(bundle));
    }
    merge_lanes(min(lanes, kWarp));
    if (lanes > kWarp) merge_warps(lanes / kWarp);
  }

  __device__ __forceinline__ const auto& totals() const { return totals_.slot; }
  __device__ __forceinline__ int count() const { return count_.sum; }

  // For a unit of one output. False if that is left undecided.
  __device__ __forceinline__ bool try_store(const Job& job, Unit unit) const {
    const Target target{unit.group, unit.number, count_.sum};
    if constexpr (kHow != Combine::kExactSum) {
      store_total(job, target, totals()[0]);
      return true;
    } else if constexpr (kSlots == 2) {
      return cuda::try_store(job, target, totals()[0], totals()[1]);
    } else {
      return cuda::try_store(job, target, totals()[0]);
    }
  }

 private:
  template <class Rows>
  __device__ __forceinline__ void add(const Rows& loaded) {
    constexpr bool kSkips =
        kHow == Combine::kExactSum && Reader::kKeepsAll && !std::is_same_v<Sum, Interval<double>>;
    if constexpr (!Reader::kKeepsAll) count_.add(__popc(loaded.kept_rows));
#pragma unroll
    for (int i = 0; i < Reader::kRows; ++i) {
      if (kSkips && is_worth_skipping(i) && !loaded.keeps(i)) break;
      add_row(loaded, i);
    }
  }

  template <class Rows>
  __device__ __forceinline__ void add_row(const Rows& loaded, int i) {
    if constexpr (kIsProduct<Rows>) {
      totals_.slot[0].add_product(loaded.term[i][0], loaded.weight[i]);
      if constexpr (kSlots == 2) totals_.slot[1].add(loaded.weight[i]);
    } else {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if constexpr (kHow == Combine::kExactSum) {
          totals_.slot[slot].add(loaded.term[i][slot]);
        } else if (loaded.keeps(i)) {
          totals_.slot[slot].add(key_of(loaded.term[i][slot]));
        }
      }
    }
  }

  __device__ __forceinline__ void merge_lanes(int lanes) {
    if constexpr (Reader::kKeepsAll) return merge_in_warp(lanes, totals_);
    merge_in_warp(lanes, totals_, count_);
  }

  __device__ __forceinline__ void merge_warps(int warps) {
    __shared__ __align__(8) char storage[kMaxThreads / kWarp * sizeof(Team)];
    const int warp = thread_in_block() / kWarp;
    Team* found = reinterpret_cast<Team*>(storage) + warp;
    if (lane_in_warp() == 0) *found = *this;
    __syncthreads();
    if ((warp & (warps - 1)) != 0) return;
    *this = found[lane_in_warp() & (warps - 1)];
    merge_lanes(warps);
  }

  Totals<std::conditional_t<kHow == Combine::kExactSum, Sum, IntegerTotal<kHow, Term>>, kSlots>
      totals_;
  IntegerSum<int> count_;
};

// Calls `function` with an empty Sum for the job on this card.
template <class Term, Combine kHow = Combine::kExactSum, class Function>
void with_sum_type(const Context& context, const Job& job, const Function& function) {
  static_assert(sizeof(CompensatedSum<float>) == sizeof(Interval<double>), "they share layouts");
  if constexpr (kHow == Combine::kExactSum && sizeof(Term) == 4) {
    if (!intervals_in_float64(job, context.device())) return function(CompensatedSum<float>{});
  }
  function(Float64Sum<Term>{});
}

template <class T, int kSlots>
__device__ __forceinline__ void store_unit(void* results, int item,
                                           const uint64_t (&bits)[kSlots]) {
  using Bits = StoredBitsOf<T>;
  Pack<Bits, kSlots> unit;
#pragma unroll
  for (int slot = 0; slot < kSlots; ++slot) unit.element[slot] = static_cast<Bits>(bits[slot]);
  if (results != nullptr) static_cast<Pack<Bits, kSlots>*>(results)[item] = unit;
}

// Returns a bit for each output that is left undecided.
template <class T, int kSlots, class Total>
__device__ __forceinline__ unsigned store_totals(const Outputs& outputs, int item, int count,
                                                 const Total (&totals)[kSlots]) {
  uint64_t bits[kSlots];
  unsigned undecided = 0;
  if constexpr (std::is_same_v<Total, Extremes<BitsOf<T>>>) {
    uint64_t highest[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const LowAndHigh ends = float_extremes(totals[slot], kDTypeOf<T>);
      bits[slot] = outputs.or_fill(count, ends.lowest);
      highest[slot] = outputs.or_fill(count, ends.highest);
    }
    store_unit<T>(outputs.minimum, item, bits);
    store_unit<T>(outputs.maximum, item, highest);
  } else {
    const auto round = [&](const auto&... divisor) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const Rounded rounded = try_round(totals[slot], divisor..., kDTypeOf<T>);
        bits[slot] = outputs.or_fill(count, rounded.bits);
        undecided |= rounded.decided ? 0U : 1U << slot;
      }
    };
    // Several sums, or one of float64, are worth a branch around their division.
    if constexpr (kSlots > 1 || sizeof(Total) > sizeof(CompensatedSum<float>)) {
      outputs.divisor_for(count) <= 1 ? round() : round(outputs.small_divisor_for(count));
    } else {
      round(outputs.small_divisor_for(count));
    }
    store_unit<T>(outputs.result, item, bits);
  }
  return undecided;
}

// The shared memory in which a warp sums one output exactly.
template <class Term>
struct ExactRoom {
  using Ops = BinOps<Combine::kExactSum, Term>;

  int bins[2 * Ops::kWords];
  int64_t work[kExactWorkSums * Ops::kMergedWords];

  static __device__ __forceinline__ ExactRoom& of_warp() {
    return dynamic_shared<ExactRoom>()[threadIdx.x / kWarp];
  }

  __device__ __forceinline__ Bin bin(int sum) const {
    return {static_cast<int>(bins - dynamic_shared<int>()) + sum * Ops::kWords, 1};
  }

  // For any number of terms. Each lane counts down its own `budget`, from kBudget, and carries when
  // that is spent. So between two carries of a word, the warp adds at most half its room to it.
  static constexpr int kBudget = Ops::kRoom / (2 * kWarp);
  __device__ __noinline__ int add_carrying(Term term, int budget) {
    Ops::add(bin(0), term);
    if (budget > 1) return budget - 1;
    Ops::carry(bin(0));
    return kBudget;
  }

  // The whole warp calls these two.

  __device__ __forceinline__ void clear(int sums) {
    for (int k = lane_in_warp(); k < sums * Ops::kWords; k += kWarp) bins[k] = 0;
    __syncwarp();
  }

  // From the bins to `work`.
  __device__ __forceinline__ void collect(int sums) {
    __syncwarp();
    for (int k = lane_in_warp(); k < sums * Ops::kMergedWords; k += kWarp) {
      const int* own = bins + k / Ops::kMergedWords * Ops::kWords;
      work[k] = Ops::merged_word(k % Ops::kMergedWords, [&](int word) { return own[word]; });
    }
    __syncwarp();
  }
};

// For an output that its interval left undecided: the whole warp reads the group again.
template <class Reader>
__device__ __noinline__ void redo_exactly(const Job& job, Unit unit, RowRange rows) {
  using Term = typename Reader::Term;
  using Ops = typename ExactRoom<Term>::Ops;
  static_assert(kLoneShortRows <= Ops::kRoom, "a short group needs no carry");
  auto& room = ExactRoom<Term>::of_warp();
  room.clear(Reader::kSlots);
  const Reader reader(job, unit);
  IntegerSum<int> count;
#pragma unroll 1
  for (int64_t row = rows.begin + lane_in_warp(); row < rows.end; row += kWarp) {
    const auto loaded = reader.read({{row, row + 1}, 1});
    count.add(loaded.keeps(0) ? 1 : 0);
    for (int slot = 0; slot < Reader::kSlots; ++slot)
      Ops::add(room.bin(slot), loaded.term[0][slot]);
  }
  merge_in_warp(kWarp, count);
  room.collect(Reader::kSlots);
  if (lane_in_warp() == 0)
    store_exact(job, {unit.group, unit.number, count.sum}, room.work, layout_for<Term>());
  __syncwarp();
}

}  // namespace reduce::cuda
