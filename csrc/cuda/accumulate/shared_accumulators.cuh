// Accumulators in shared memory, to which any thread of a block may add.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/fixed_point/chunks.h"
#include "job/results.h"

namespace reduce::cuda {

// One replica of one accumulator. Its words lie `stride` apart in dynamic shared memory.
struct SharedAccumulator {
  int offset;
  int stride;

  template <class Word>
  REDUCE_DEVICE Word* word(int k) const {
    return dynamic_shared<Word>() + (offset + k * stride);
  }
};

// The operations on a shared accumulator, for each way to combine. An empty accumulator is all
// zeros. It has kWords in shared memory, which become kMergedWords of int64 in a partial.
template <Combine kHow, class Term>
struct AccumulatorOps;

// A superaccumulator. Only 32-bit shared atomics are native, so each limb is two 16-bit digits,
// with a 32-bit word for each. The spare bits let a word take kRoom additions between carries, so
// an addition needs no branch, and does not wait for the result of its atomics.
template <class Real>
struct AccumulatorOps<Combine::kExactSum, Real> {
  using Word = int;
  static constexpr int kDigitBits = kLimbBits / 2;
  static constexpr int kDigitMask = (1 << kDigitBits) - 1;
  static constexpr int kRoom = (1 << (31 - kDigitBits)) - 2;
  static constexpr int kLimbs = layout_for<Real>().limbs;
  static constexpr int kMergedWords = layout_for<Real>().words();
  static constexpr int kWords = kMergedWords + kLimbs;

  // Changes each word at most once, by less than 2^16.
  template <class Integer>
  static REDUCE_DEVICE void add_scaled(SharedAccumulator accumulator, Scaled<Integer> term) {
    const auto position = static_cast<unsigned>(term.exponent - layout_for<Real>().lowest_bit);
    const unsigned shift = position % kDigitBits;
    Word* digit = accumulator.word<Word>(static_cast<int>(position / kDigitBits));
    atomicAdd(digit, static_cast<int>(static_cast<unsigned>(term.integer) << shift & kDigitMask));
    Integer rest = term.integer >> (kDigitBits - shift);
#pragma unroll
    for (int k = 1; k < sizeof(Integer) / 2; ++k, rest >>= kDigitBits) {
      atomicAdd(digit += accumulator.stride, static_cast<int>(rest & kDigitMask));
    }
    atomicAdd(digit + accumulator.stride, static_cast<int>(rest));
  }

  static REDUCE_DEVICE void add_special(SharedAccumulator accumulator, Real term) {
    atomicOr(accumulator.word<Word>(kLimbs + layout_for<Real>().special_word(term)), 1);
  }

  static REDUCE_DEVICE void add(SharedAccumulator accumulator, Real term) {
    if (is_finite(term)) return add_scaled(accumulator, decompose(term));
    add_special(accumulator, term);
  }

  // Moves each word's excess into the next word, so that it can take kRoom additions again. Other
  // threads may go on adding meanwhile.
  static __device__ __noinline__ void carry(SharedAccumulator accumulator) {
#pragma unroll 1
    for (int k = 0; k + 1 < 2 * kLimbs; ++k) {
      const int excess = atomicAnd(accumulator.word<Word>(k), kDigitMask) >> kDigitBits;
      atomicAdd(accumulator.word<Word>(k + 1), excess);
    }
  }

  // Word k of a partial. `word_total(j)` must give shared word j, merged over all replicas.
  template <class WordTotal>
  static REDUCE_DEVICE int64_t merged_word(int k, const WordTotal& word_total) {
    const bool is_limb = k < kLimbs;
    const int64_t low = word_total(is_limb ? 2 * k : kLimbs + k);
    const int64_t high = word_total(is_limb ? 2 * k + 1 : 0);
    return is_limb ? low + high * (1 << kDigitBits) : low;
  }
};

template <class WordType, int kCount>
struct WordOps {
  using Word = WordType;
  static constexpr int kWords = kCount;
  static constexpr int kMergedWords = kCount;

  static REDUCE_DEVICE void carry(SharedAccumulator /*accumulator*/) {}

  template <class WordTotal>
  static REDUCE_DEVICE int64_t merged_word(int k, const WordTotal& word_total) {
    return word_total(k);
  }
};

template <class Term>
using AtomicBits = std::conditional_t<sizeof(Term) == 4, unsigned, unsigned long long>;

template <class Term>
struct AccumulatorOps<Combine::kExtremes, Term> : WordOps<AtomicBits<Term>, 2> {
  static REDUCE_DEVICE void merge(SharedAccumulator accumulator, Extremes<BitsOf<Term>> extremes) {
    atomicMax(accumulator.word<AtomicBits<Term>>(0), AtomicBits<Term>{extremes.inverted_lowest});
    atomicMax(accumulator.word<AtomicBits<Term>>(1), AtomicBits<Term>{extremes.highest});
  }

  static REDUCE_DEVICE void add(SharedAccumulator accumulator, Term term) {
    merge(accumulator, {~key_of(term), key_of(term)});
  }
};

template <>
struct AccumulatorOps<Combine::kIntegerSum, uint64_t> : WordOps<unsigned long long, 1> {
  static REDUCE_DEVICE void merge(SharedAccumulator accumulator, IntegerSum<uint64_t> total) {
    atomicAdd(accumulator.word<Word>(0), Word{total.sum});
  }
};

// A block's accumulators: `sums` for each of `groups`, and then a row count for each group. Each
// has several replicas in different banks, so that the lanes of a warp seldom collide.
template <Combine kHow, class Term>
struct SharedAccumulators {
  using Ops = AccumulatorOps<kHow, Term>;
  using Word = typename Ops::Word;
  static constexpr int kPublishedWords = Ops::kMergedWords + 1;
  static_assert(Ops::kWords * sizeof(Word) <= accumulator_bytes(kHow, sizeof(Term) == 4));

  int groups;
  int sums;
  int replicas;  // a power of two, at most kWarp

  // With as many replicas as fit `bytes`, which may be none.
  static SharedAccumulators fitting(int groups, int sums, size_t bytes) {
    SharedAccumulators shared{groups, sums, kWarp};
    while (shared.bytes() > bytes) shared.replicas /= 2;
    return shared;
  }

  // Allocates `count` partials for what publish() writes.
  static Partials partials(Context& context, const Job& job, int64_t count) {
    return {context.scratch<int64_t>(count * job.sums() * kPublishedWords), job.sums(),
            kPublishedWords, sizeof(Term) == 4};
  }

  size_t bytes() const { return vectors() * sizeof(uint4); }

  REDUCE_DEVICE SharedAccumulator at(int group, int sum) const {
    return {(group * sums + sum) * replicas + replica_of_thread(), stride()};
  }

  // A block counts fewer than 2^31 rows, so the low half of a 64-bit word is enough.
  REDUCE_DEVICE void count(int group, unsigned rows) const {
    Word* counts = dynamic_shared<Word>() + Ops::kWords * stride();
    atomicAdd(reinterpret_cast<unsigned*>(counts + group * replicas + replica_of_thread()), rows);
  }

  REDUCE_DEVICE void clear() const {
#pragma unroll 1
    for (int k = thread_in_block(); k < vectors(); k += static_cast<int>(blockDim.x)) {
      dynamic_shared<uint4>()[k] = {};
    }
    __syncthreads();
  }

  REDUCE_DEVICE void carry_all() const {
    __syncthreads();
    for (int k = thread_in_block(); k < stride(); k += static_cast<int>(blockDim.x))
      Ops::carry({k, stride()});
    __syncthreads();
  }

  // Merges the replicas of the first `used` accumulators. Calls `store(number, word, total)` for
  // each of their merged words, and for the group's row count as one further word.
  template <class Store>
  REDUCE_DEVICE void publish(int used, const Store& store) const {
    __syncthreads();
#pragma unroll 1
    for (int k = thread_in_block(); k < used * kPublishedWords; k += static_cast<int>(blockDim.x)) {
      const int word = k % kPublishedWords;
      const int number = k / kPublishedWords;
      const bool is_count = word == Ops::kMergedWords;
      const int place = !is_count ? number : groups == 1 ? 0 : number / sums;
      store(number, word, Ops::merged_word(word, [&](int shared_word) {
              return total_of(shared_word * stride() + place * replicas,
                              kHow == Combine::kExtremes && !is_count);
            }));
    }
  }

 private:
  REDUCE_INLINE int stride() const { return groups * sums * replicas; }

  REDUCE_INLINE int vectors() const {
    const unsigned words = Ops::kWords * stride() + groups * replicas;
    return static_cast<int>((words * sizeof(Word) + sizeof(uint4) - 1) / sizeof(uint4));
  }

  REDUCE_DEVICE int replica_of_thread() const { return thread_in_block() & (replicas - 1); }

  // Merges the replicas of one word. Threads start at different replicas, to avoid bank conflicts.
  REDUCE_DEVICE int64_t total_of(int first_word, bool by_maximum) const {
    int64_t total = 0;
    const auto add = [&](Word copy) {
      total = merge_words(total, static_cast<int64_t>(copy), by_maximum);
    };
    const Word* copies = dynamic_shared<Word>() + first_word;
    if (replicas == kWarp) {
      constexpr int kVectors = kWarp / 4;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const auto four =
            reinterpret_cast<const Pack<Word, 4>*>(copies)[(i + threadIdx.x) % kVectors];
#pragma unroll
        for (const Word copy : four.element) add(copy);
      }
    } else {
#pragma unroll 2
      for (int i = 0; i < replicas; ++i) add(copies[(i + thread_in_block()) & (replicas - 1)]);
    }
    return total;
  }
};

}  // namespace reduce::cuda
