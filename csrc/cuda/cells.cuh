// The block stage: accumulators in shared memory, which any thread may add to.
#pragma once

#include "cuda/plans.h"
#include "cuda/readers.cuh"

namespace reduce::cuda {

// One copy of one accumulator. Word k is dynamic shared word offset + k * stride.
struct Cell {
  int offset;
  int stride;

  template <class Word>
  __device__ __forceinline__ Word* word(int k) const {
    return dynamic_shared<Word>() + (offset + k * stride);
  }
};

// Adds value * 2^position to signed 32-bit limbs. Each atomic returns enough to see its own
// overflow and pass it up, so a cell has no carry budget.
__device__ __forceinline__ void add_to_limbs(Cell cell, int value, int position) {
  const unsigned shift = static_cast<unsigned>(position) % kLimbBits;
  unsigned* limb =
      cell.word<unsigned>(static_cast<int>(static_cast<unsigned>(position) / kLimbBits));
  const unsigned low = static_cast<unsigned>(value) << shift;
  unsigned high = __funnelshift_l(value, value >> 31, shift);
  const unsigned biased = atomicAdd(limb, low) ^ 0x80000000U;
  high += biased + low < low ? 1 : 0;
  while (true) {
    limb += cell.stride;
    const unsigned before = atomicAdd(limb, high);
    const unsigned after = before + high;
    if (static_cast<int>((before ^ after) & (high ^ after)) >= 0) return;
    high = static_cast<int>(high) >> 31 | 1;
  }
}

// How the words of a cell take a term. Zeros are the empty state of each.
template <Combine kHow, class Term>
struct CellOps;

template <class Real>
struct CellOps<Combine::kExactSum, Real> {
  using Word = int;
  static constexpr int kWords = layout_for<Real>().words();

  // An int64 is at most 2^61 in size.
  template <class Integer>
  static __device__ __forceinline__ void add_scaled(Cell cell, Scaled<Integer> term) {
    const int position = term.exponent - layout_for<Real>().lowest_bit;
    if constexpr (sizeof(Integer) == 4) {
      add_to_limbs(cell, term.integer, position);
    } else {
      add_to_limbs(cell, static_cast<int>(term.integer & INT32_MAX), position);
      add_to_limbs(cell, static_cast<int>(term.integer >> 31), position + 31);
    }
  }

  static __device__ __forceinline__ void add_finite(Cell cell, Real term) {
    if (term != 0) add_scaled(cell, decompose(term));
  }

  static __device__ __forceinline__ void add_special(Cell cell, Real term) {
    atomicOr(cell.word<Word>(layout_for<Real>().special_word(term)), 1);
  }

  static __device__ __forceinline__ void add(Cell cell, Real term) {
    if (is_finite(term)) return add_finite(cell, term);
    add_special(cell, term);
  }
};

template <class Term>
struct CellOps<Combine::kExtremes, Term> {
  using Word = std::conditional_t<sizeof(Term) == 4, unsigned, unsigned long long>;
  static constexpr int kWords = 2;

  static __device__ __forceinline__ void merge(Cell cell, Extremes<BitsOf<Term>> extremes) {
    atomicMax(cell.word<Word>(0), Word{extremes.inverted_lowest});
    atomicMax(cell.word<Word>(1), Word{extremes.highest});
  }

  static __device__ __forceinline__ void add(Cell cell, Term term) {
    merge(cell, {~key_of(term), key_of(term)});
  }
};

template <>
struct CellOps<Combine::kIntegerSum, uint64_t> {
  using Word = unsigned long long;
  static constexpr int kWords = 1;

  static __device__ __forceinline__ void merge(Cell cell, IntegerSum total) {
    atomicAdd(cell.word<Word>(0), Word{total.sum});
  }
};

// A block's cells: `sums` for each of `groups`, and a count for each group. Lanes of a warp use
// different replicas, which lie in different banks.
template <Combine kHow, class Term>
struct Cells {
  using Ops = CellOps<kHow, Term>;
  using Word = typename Ops::Word;

  int groups;
  int sums;
  int replicas;  // a power of two, at most kWarp

  // With as many replicas as fit `bytes`, which may be none.
  static Cells fitting(int groups, int sums, size_t bytes) {
    Cells cells{groups, sums, kWarp};
    while (cells.bytes() > bytes) cells.replicas /= 2;
    return cells;
  }

  size_t bytes() const { return words() * sizeof(Word); }

  REDUCE_INLINE int stride() const { return groups * sums * replicas; }
  REDUCE_INLINE int words() const { return Ops::kWords * stride() + groups * replicas; }

  __device__ __forceinline__ int own_replica() const { return thread_in_block() & (replicas - 1); }

  __device__ __forceinline__ Cell cell(int group, int sum) const {
    return {(group * sums + sum) * replicas + own_replica(), stride()};
  }

  // A block counts fewer than 2^31 rows, so the low half of a wide word is enough.
  __device__ __forceinline__ void count(int group, unsigned rows) const {
    Word* counts = dynamic_shared<Word>() + Ops::kWords * stride();
    atomicAdd(reinterpret_cast<unsigned*>(counts + group * replicas + own_replica()), rows);
  }

  __device__ __forceinline__ void clear() const {
    for (int k = thread_in_block(); k < words(); k += static_cast<int>(blockDim.x)) {
      dynamic_shared<Word>()[k] = 0;
    }
    __syncthreads();
  }

  // Merges the replicas of the first `used` sums of each group into `destination(group, sum)`.
  template <class Destination>
  __device__ __forceinline__ void publish(int used, const Destination& destination) const {
    constexpr int kWidth = Ops::kWords + 1;
    __syncthreads();
    for (int k = thread_in_block(); k < groups * used * kWidth; k += static_cast<int>(blockDim.x)) {
      const int word = k % kWidth;
      const int group = k / kWidth / used;
      const int sum = k / kWidth % used;
      const bool is_count = word == Ops::kWords;
      const Word* copies = dynamic_shared<Word>() + word * stride() +
                           (is_count ? group : group * sums + sum) * replicas;
      int64_t total = 0;
#pragma unroll 8
      for (int i = 0; i < replicas; ++i) {
        // Threads start at different replicas, and so in different banks.
        const auto copy = static_cast<int64_t>(copies[(i + k) & (replicas - 1)]);
        total = merge_words(total, copy, kHow == Combine::kExtremes && !is_count);
      }
      destination(group, sum)[word] = total;
    }
  }

  // Describes what publish() writes.
  static Partials partials(Context& context, const Job& job, int64_t slots) {
    constexpr int kWidth = Ops::kWords + 1;
    return {context.scratch<int64_t>(slots * job.sums() * kWidth), job.sums(), kWidth,
            sizeof(Term) == 4};
  }
};

}  // namespace reduce::cuda
