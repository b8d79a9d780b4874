// The block stage: accumulators in shared memory, which any thread may add to.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/fixed_point/chunks.h"
#include "job/results.h"

namespace reduce::cuda {

// One copy of one accumulator. Word k is dynamic shared word offset + k * stride.
struct SharedAccumulator {
  int offset;
  int stride;

  template <class Word>
  REDUCE_DEVICE Word* word(int k) const {
    return dynamic_shared<Word>() + (offset + k * stride);
  }
};

// How the words of a bin take a term. Zeros are the empty state of each. A bin has kWords, and
// gives kMergedWords to the grid stage.
template <Combine kHow, class Term>
struct AccumulatorOps;

// Only 32-bit shared atomics are native, so each limb is two 16-bit digits, a word for each. An
// addition then needs no branch and no reply, and a word has room for kRoom of them.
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
  static REDUCE_DEVICE void add_scaled(SharedAccumulator bin, Scaled<Integer> term) {
    const auto position = static_cast<unsigned>(term.exponent - layout_for<Real>().lowest_bit);
    const unsigned shift = position % kDigitBits;
    Word* digit = bin.word<Word>(static_cast<int>(position / kDigitBits));
    atomicAdd(digit, static_cast<int>(static_cast<unsigned>(term.integer) << shift & kDigitMask));
    Integer rest = term.integer >> (kDigitBits - shift);
#pragma unroll
    for (int k = 1; k < sizeof(Integer) / 2; ++k, rest >>= kDigitBits) {
      atomicAdd(digit += bin.stride, static_cast<int>(rest & kDigitMask));
    }
    atomicAdd(digit + bin.stride, static_cast<int>(rest));
  }

  static REDUCE_DEVICE void add_special(SharedAccumulator bin, Real term) {
    atomicOr(bin.word<Word>(kLimbs + layout_for<Real>().special_word(term)), 1);
  }

  static REDUCE_DEVICE void add(SharedAccumulator bin, Real term) {
    if (is_finite(term)) return add_scaled(bin, decompose(term));
    add_special(bin, term);
  }

  // Gives every word its room back. Other threads may go on adding meanwhile.
  static __device__ __noinline__ void carry(SharedAccumulator bin) {
#pragma unroll 1
    for (int k = 0; k + 1 < 2 * kLimbs; ++k) {
      const int excess = atomicAnd(bin.word<Word>(k), kDigitMask) >> kDigitBits;
      atomicAdd(bin.word<Word>(k + 1), excess);
    }
  }

  // `word_total(k)` is word k over all replicas.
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

  static REDUCE_DEVICE void carry(SharedAccumulator /*bin*/) {}

  template <class WordTotal>
  static REDUCE_DEVICE int64_t merged_word(int k, const WordTotal& word_total) {
    return word_total(k);
  }
};

template <class Term>
using AtomicBits = std::conditional_t<sizeof(Term) == 4, unsigned, unsigned long long>;

template <class Term>
struct AccumulatorOps<Combine::kExtremes, Term> : WordOps<AtomicBits<Term>, 2> {
  static REDUCE_DEVICE void merge(SharedAccumulator bin, Extremes<BitsOf<Term>> extremes) {
    atomicMax(bin.word<AtomicBits<Term>>(0), AtomicBits<Term>{extremes.inverted_lowest});
    atomicMax(bin.word<AtomicBits<Term>>(1), AtomicBits<Term>{extremes.highest});
  }

  static REDUCE_DEVICE void add(SharedAccumulator bin, Term term) {
    merge(bin, {~key_of(term), key_of(term)});
  }
};

template <>
struct AccumulatorOps<Combine::kIntegerSum, uint64_t> : WordOps<unsigned long long, 1> {
  static REDUCE_DEVICE void merge(SharedAccumulator bin, IntegerSum<uint64_t> total) {
    atomicAdd(bin.word<Word>(0), Word{total.sum});
  }
};

// A thread carries its bins once it has added kAdditionsPerReplica * replicas terms to them.
// The threads that share a replica then stay within its room together.
inline constexpr int kAdditionsPerReplica = 16;

// A block's bins: `sums` for each of `groups`, then a count for each group. Lanes of a warp use
// different replicas, which lie in different banks.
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
    SharedAccumulators bins{groups, sums, kWarp};
    while (bins.bytes() > bytes) bins.replicas /= 2;
    return bins;
  }

  // Room for what publish() writes.
  static Partials partials(Context& context, const Job& job, int64_t records) {
    return {context.scratch<int64_t>(records * job.sums() * kPublishedWords), job.sums(),
            kPublishedWords, sizeof(Term) == 4};
  }

  size_t bytes() const { return vectors() * sizeof(uint4); }

  REDUCE_DEVICE int carry_budget() const { return kAdditionsPerReplica * replicas; }

  REDUCE_DEVICE SharedAccumulator bin(int group, int sum) const {
    return {(group * sums + sum) * replicas + own_replica(), stride()};
  }

  // A block counts fewer than 2^31 rows, so the low half of a 64-bit word is enough.
  REDUCE_DEVICE void count(int group, unsigned rows) const {
    Word* counts = dynamic_shared<Word>() + Ops::kWords * stride();
    atomicAdd(reinterpret_cast<unsigned*>(counts + group * replicas + own_replica()), rows);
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

  // Merges the replicas of the first `used` bins. `store(bin, word, total)` takes each word.
  template <class Store>
  REDUCE_DEVICE void publish(int used, const Store& store) const {
    __syncthreads();
#pragma unroll 1
    for (int k = thread_in_block(); k < used * kPublishedWords; k += static_cast<int>(blockDim.x)) {
      const int word = k % kPublishedWords;
      const int number = k / kPublishedWords;
      const bool is_count = word == Ops::kMergedWords;
      const int place = !is_count ? number : groups == 1 ? 0 : number / sums;
      store(number, word, Ops::merged_word(word, [&](int own) {
              return total_of(own * stride() + place * replicas,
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

  REDUCE_DEVICE int own_replica() const { return thread_in_block() & (replicas - 1); }

  // Threads start at different replicas, and so in different banks.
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
