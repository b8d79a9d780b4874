// The thread stage of short groups: sums rounded down and up, which enclose the exact one.
#pragma once

#include "cuda/cells.cuh"

namespace reduce::cuda {

// float32 terms. Their float64 sums seldom round at all.
struct NarrowBracket {
  double low = 0;
  double high = 0;

  __device__ __forceinline__ void add(double term) { merge({term, term}); }

  __device__ __forceinline__ void merge(const NarrowBracket& other) {
    low = __dadd_rd(low, other.low);
    high = __dadd_ru(high, other.high);
  }

  __device__ __forceinline__ Estimate estimate() const { return {high, 0, high - low}; }
};

// float64 terms: a rounded sum, and a bracket around the sum of its errors.
struct WideBracket {
  double head = 0;
  NarrowBracket errors;
  double special = 0;  // the sum of the terms that are not finite

  __device__ __forceinline__ void add(double term) {
    if (!is_finite(term)) special += term;
    add_to_head(term);
  }

  __device__ __forceinline__ void merge(const WideBracket& other) {
    special += other.special;
    errors.merge(other.errors);
    add_to_head(other.head);
  }

  __device__ __forceinline__ Estimate estimate() const {
    if (special != 0) return {special, 0, 0};
    return {head, errors.high, errors.high - errors.low};
  }

 private:
  __device__ __forceinline__ void add_to_head(double term) {
    const Pair sum = two_sum(head, term);
    head = sum.high;
    errors.add(sum.low);
  }
};

// The shared memory in which a warp sums one output exactly.
template <class Term>
struct ExactRoom {
  static constexpr int kWords = layout_for<Term>().words();

  int cells[2 * kWords];
  int64_t work[kExactWorkSums * kWords];
};

// For an output that its bracket left open: the whole warp reads the group again.
template <class Term>
__device__ __noinline__ void redo_exactly(const Job& job, Target target) {
  using Room = ExactRoom<Term>;
  Room& room = dynamic_shared<Room>()[threadIdx.x / kWarp];
  const auto first_word = static_cast<int>(room.cells - dynamic_shared<int>());
  const int sums = job.sums_per_output();
  for (int k = lane_in_warp(); k < sums * Room::kWords; k += kWarp) room.cells[k] = 0;
  __syncwarp();
  const RowRange rows = checked_rows(job, target.group);
  for (int64_t place = rows.begin + lane_in_warp(); place < rows.end; place += kWarp) {
    const int64_t row = job.order ? job.order[place] : place;
    if ((job.order && !is_source_row(job, row)) || !keeps_row(job, target.group, row)) continue;
    for (int sum = 0; sum < sums; ++sum) {
      const double term = term_at(job, target.group, row, target.output * sums + sum);
      CellOps<Combine::kExactSum, Term>::add({first_word + sum * Room::kWords, 1},
                                             static_cast<Term>(term));
    }
  }
  __syncwarp();
  for (int k = lane_in_warp(); k < sums * Room::kWords; k += kWarp) room.work[k] = room.cells[k];
  __syncwarp();
  if (lane_in_warp() == 0) store_exact(job, target, room.work, layout_for<Term>());
  __syncwarp();
}

}  // namespace reduce::cuda
