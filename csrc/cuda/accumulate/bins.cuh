// The block stage: accumulators in shared memory, which any thread may add to.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/parts.h"
#include "job/results.h"

namespace reduce::cuda {

// One copy of one accumulator. Word k is dynamic shared word offset + k * stride.
struct Bin {
  int offset;
  int stride;

  template <class Word>
  __device__ __forceinline__ Word* word(int k) const {
    return dynamic_shared<Word>() + (offset + k * stride);
  }
};

// What a thread keeps for the ways to combine that are exact as they stand.
template <Combine kHow, class Term>
using IntegerTotal =
    std::conditional_t<kHow == Combine::kExtremes, Extremes<BitsOf<Term>>, IntegerSum<uint64_t>>;

// How the words of a bin take a term. Zeros are the empty state of each. A bin has kWords, and
// gives kMergedWords to the grid stage.
template <Combine kHow, class Term>
struct BinOps;

// Only 32-bit shared atomics are native, so each limb is two 16-bit digits, a word for each. An
// addition then needs no branch and no reply, and a word has room for kRoom of them.
template <class Real>
struct BinOps<Combine::kExactSum, Real> {
  using Word = int;
  static constexpr int kDigitBits = kLimbBits / 2;
  static constexpr int kDigitMask = (1 << kDigitBits) - 1;
  static constexpr int kRoom = (1 << (31 - kDigitBits)) - 2;
  static constexpr int kLimbs = layout_for<Real>().limbs;
  static constexpr int kMergedWords = layout_for<Real>().words();
  static constexpr int kWords = kMergedWords + kLimbs;

  // Changes each word at most once, by less than 2^16.
  template <class Integer>
  static __device__ __forceinline__ void add_scaled(Bin bin, Scaled<Integer> term) {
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

  static __device__ __forceinline__ void add_special(Bin bin, Real term) {
    atomicOr(bin.word<Word>(kLimbs + layout_for<Real>().special_word(term)), 1);
  }

  static __device__ __forceinline__ void add(Bin bin, Real term) {
    if (is_finite(term)) return add_scaled(bin, decompose(term));
    add_special(bin, term);
  }

  // Gives every word its room back. Other threads may go on adding meanwhile.
  static __device__ __noinline__ void carry(Bin bin) {
#pragma unroll 1
    for (int k = 0; k + 1 < 2 * kLimbs; ++k) {
      const int excess = atomicAnd(bin.word<Word>(k), kDigitMask) >> kDigitBits;
      atomicAdd(bin.word<Word>(k + 1), excess);
    }
  }

  // `word_total(k)` is word k over all replicas.
  template <class WordTotal>
  static __device__ __forceinline__ int64_t merged_word(int k, const WordTotal& word_total) {
    const bool is_limb = k < kLimbs;
    const int64_t low = word_total(is_limb ? 2 * k : kLimbs + k);
    const int64_t high = word_total(is_limb ? 2 * k + 1 : 0);
    return is_limb ? low + high * (1 << kDigitBits) : low;
  }
};

template <class WordType, int kCount>
struct WordBinOps {
  using Word = WordType;
  static constexpr int kWords = kCount;
  static constexpr int kMergedWords = kCount;

  static __device__ __forceinline__ void carry(Bin /*bin*/) {}

  template <class WordTotal>
  static __device__ __forceinline__ int64_t merged_word(int k, const WordTotal& word_total) {
    return word_total(k);
  }
};

template <class Term>
using AtomicBits = std::conditional_t<sizeof(Term) == 4, unsigned, unsigned long long>;

template <class Term>
struct BinOps<Combine::kExtremes, Term> : WordBinOps<AtomicBits<Term>, 2> {
  static __device__ __forceinline__ void merge(Bin bin, Extremes<BitsOf<Term>> extremes) {
    atomicMax(bin.word<AtomicBits<Term>>(0), AtomicBits<Term>{extremes.inverted_lowest});
    atomicMax(bin.word<AtomicBits<Term>>(1), AtomicBits<Term>{extremes.highest});
  }

  static __device__ __forceinline__ void add(Bin bin, Term term) {
    merge(bin, {~key_of(term), key_of(term)});
  }
};

template <>
struct BinOps<Combine::kIntegerSum, uint64_t> : WordBinOps<unsigned long long, 1> {
  static __device__ __forceinline__ void merge(Bin bin, IntegerSum<uint64_t> total) {
    atomicAdd(bin.word<Word>(0), Word{total.sum});
  }
};

// A thread carries its bins once it has added kAdditionsPerReplica * replicas terms to them.
// The threads that share a replica then stay within its room together.
inline constexpr int kAdditionsPerReplica = 16;

template <int kThreads, int kAdditionsBetweenChecks>
inline constexpr bool kFitsCarryBudget =
    kThreads * (kAdditionsPerReplica + kAdditionsBetweenChecks) <=
    BinOps<Combine::kExactSum, float>::kRoom;

// A thread's additions to its bins since it last carried them.
class Additions {
 public:
  template <class Ops, class OwnBins>
  __device__ __forceinline__ void count(int more, const OwnBins& own) {
    count_ += more;
    if (count_ < own.carry_budget()) return;
#pragma unroll
    for (const Bin bin : own.bins()) Ops::carry(bin);
    count_ = 0;
  }

 private:
  int count_ = 0;
};

// A block's bins: `sums` for each of `groups`, then a count for each group. Lanes of a warp use
// different replicas, which lie in different banks.
template <Combine kHow, class Term>
struct Bins {
  using Ops = BinOps<kHow, Term>;
  using Word = typename Ops::Word;
  static constexpr int kPublishedWords = Ops::kMergedWords + 1;
  static_assert(Ops::kWords * sizeof(Word) <= bin_bytes(kHow, sizeof(Term) == 4));

  int groups;
  int sums;
  int replicas;  // a power of two, at most kWarp

  // With as many replicas as fit `bytes`, which may be none.
  static Bins fitting(int groups, int sums, size_t bytes) {
    Bins bins{groups, sums, kWarp};
    while (bins.bytes() > bytes) bins.replicas /= 2;
    return bins;
  }

  // Room for what publish() writes.
  static Partials partials(Context& context, const Job& job, int64_t records) {
    return {context.scratch<int64_t>(records * job.sums() * kPublishedWords), job.sums(),
            kPublishedWords, sizeof(Term) == 4};
  }

  size_t bytes() const { return vectors() * sizeof(uint4); }

  __device__ __forceinline__ int carry_budget() const { return kAdditionsPerReplica * replicas; }

  __device__ __forceinline__ Bin bin(int group, int sum) const {
    return {(group * sums + sum) * replicas + own_replica(), stride()};
  }

  // A block counts fewer than 2^31 rows, so the low half of a 64-bit word is enough.
  __device__ __forceinline__ void count(int group, unsigned rows) const {
    Word* counts = dynamic_shared<Word>() + Ops::kWords * stride();
    atomicAdd(reinterpret_cast<unsigned*>(counts + group * replicas + own_replica()), rows);
  }

  __device__ __forceinline__ void clear() const {
#pragma unroll 1
    for (int k = thread_in_block(); k < vectors(); k += static_cast<int>(blockDim.x)) {
      dynamic_shared<uint4>()[k] = {};
    }
    __syncthreads();
  }

  __device__ __forceinline__ void carry_all() const {
    __syncthreads();
    for (int k = thread_in_block(); k < stride(); k += static_cast<int>(blockDim.x))
      Ops::carry({k, stride()});
    __syncthreads();
  }

  // Merges the replicas of the first `used` bins. `store(bin, word, total)` takes each word.
  template <class Store>
  __device__ __forceinline__ void publish(int used, const Store& store) const {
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

  __device__ __forceinline__ int own_replica() const { return thread_in_block() & (replicas - 1); }

  // Threads start at different replicas, and so in different banks.
  __device__ __forceinline__ int64_t total_of(int first_word, bool by_maximum) const {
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
