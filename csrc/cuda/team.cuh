// A team of lanes takes one unit of one short group from the loads to the result.
#pragma once

#include "cuda/bracket.cuh"
#include "cuda/cells.cuh"
#include "cuda/readers.cuh"

namespace reduce::cuda {

template <class Reader, Combine kHow>
class Team {
 public:
  using Term = typename Reader::Term;
  static constexpr int kSlots = Reader::kSlots;

  // The exact rooms of more warps with float64 terms would not fit in shared memory.
  static constexpr int kMaxThreads = sizeof(Term) == 4 ? kMaxTeam : kMaxTeam / 2;

  // Leaves the team's totals with its first lane. Every lane of a warp must call it.
  // `Lanes` is int, or an integral_constant for which the merge unrolls.
  template <class Lanes>
  __device__ __forceinline__ void reduce(const Reader& reader, RowRange rows, Lanes lanes) {
    const int lane = thread_in_block() & (lanes - 1);
#pragma unroll 1
    for (Batch<Reader::kRows, typename Reader::Row> batch({rows.begin + lane, rows.end}, lanes);
         batch.has(0); batch.advance()) {
      add(reader.read(batch));
    }
    merge_in_warp<Lanes>(smaller<int>(lanes, kWarp));
    if (lanes > kWarp) merge_warps<Lanes>(lanes / kWarp);
  }

  __device__ __forceinline__ const auto& totals() const { return totals_; }

  // For a unit of one output. False if that is left open.
  __device__ __forceinline__ bool try_store(const Job& job, Unit unit) const {
    const Target target{unit.group, unit.number, count_};
    if constexpr (kHow == Combine::kExtremes) {
      store_extremes(job, target, totals_[0]);
      return true;
    } else if constexpr (kHow == Combine::kIntegerSum) {
      store_integer_sum(job, target, totals_[0]);
      return true;
    } else if constexpr (kSlots == 2) {
      return try_store_weighted(job, target, totals_[0].estimate(), totals_[1].estimate());
    } else {
      return totals_[0].try_store(job, target);
    }
  }

 private:
  using Bracket = std::conditional_t<sizeof(Term) == 4, NarrowBracket, WideBracket>;

  __device__ __forceinline__ void add(const Tile<Term, Reader::kRows, kSlots>& tile) {
    if constexpr (!Reader::kKeepsAll) count_ += __popc(tile.kept_rows);
#pragma unroll
    for (int i = 0; i < Reader::kRows; ++i) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if constexpr (kHow == Combine::kExactSum) {
          totals_[slot].add(tile.term[i][slot]);
        } else if (tile.keeps(i)) {
          totals_[slot].add(key_of(tile.term[i][slot]));
        }
      }
    }
  }

  template <class Lanes>
  __device__ __forceinline__ void merge_in_warp(int lanes) {
    constexpr int kUnrolled = std::is_same_v<Lanes, int> ? 1 : 5;
#pragma unroll kUnrolled
    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (auto& total : totals_) total.merge(shuffle_xor(total, distance));
      if constexpr (!Reader::kKeepsAll) count_ += shuffle_xor(count_, distance);
    }
  }

  template <class Lanes>
  __device__ __forceinline__ void merge_warps(int warps) {
    __shared__ __align__(8) char storage[kMaxThreads / kWarp * sizeof(Team)];
    const int warp = thread_in_block() / kWarp;
    Team* found = reinterpret_cast<Team*>(storage) + warp;
    if (lane_in_warp() == 0) *found = *this;
    __syncthreads();
    if ((warp & (warps - 1)) != 0) return;
    *this = found[lane_in_warp() & (warps - 1)];
    merge_in_warp<Lanes>(warps);
  }

  std::conditional_t<kHow == Combine::kExactSum, Bracket, PlainTotal<kHow, Term>> totals_[kSlots];
  int count_ = 0;
};

// The shared memory in which a warp sums one output exactly.
template <class Term>
struct ExactRoom {
  using Ops = CellOps<Combine::kExactSum, Term>;

  int cells[2 * Ops::kWords];
  int64_t work[kExactWorkSums * Ops::kMergedWords];
};

// For an output that its bracket left open: the whole warp reads the group again.
template <class Term>
__device__ __noinline__ void redo_exactly(const Job& job, int64_t group, int64_t output) {
  using Ops = typename ExactRoom<Term>::Ops;
  static_assert(kLoneShortRows <= Ops::kRoom, "a short group needs no carry");
  auto& room = dynamic_shared<ExactRoom<Term>>()[threadIdx.x / kWarp];
  const auto first_word = static_cast<int>(room.cells - dynamic_shared<int>());
  const int sums = job.sums_per_output();
  for (int k = lane_in_warp(); k < sums * Ops::kWords; k += kWarp) room.cells[k] = 0;
  __syncwarp();
  const RowRange rows = checked_rows(job, group);
  int count = 0;
#pragma unroll 1
  for (int64_t place = rows.begin + lane_in_warp(); place < rows.end; place += kWarp) {
    const int64_t row = job.order ? job.order[place] : place;
    if ((job.order && !is_source_row(job, row)) || !keeps_row(job, group, row)) continue;
    ++count;
#pragma unroll 1
    for (int sum = 0; sum < sums; ++sum) {
      const double term = term_at(job, group, row, output * sums + sum);
      Ops::add({first_word + sum * Ops::kWords, 1}, static_cast<Term>(term));
    }
  }
  for (int distance = 1; distance < kWarp; distance *= 2) count += shuffle_xor(count, distance);
  __syncwarp();
  for (int k = lane_in_warp(); k < sums * Ops::kMergedWords; k += kWarp) {
    const int* cell = room.cells + k / Ops::kMergedWords * Ops::kWords;
    room.work[k] = Ops::merged_word(k % Ops::kMergedWords, [&](int word) { return cell[word]; });
  }
  __syncwarp();
  if (lane_in_warp() == 0) store_exact(job, {group, output, count}, room.work, layout_for<Term>());
  __syncwarp();
}

}  // namespace reduce::cuda
