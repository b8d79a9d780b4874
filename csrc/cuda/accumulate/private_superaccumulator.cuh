// A superaccumulator that belongs to one thread, and lies in its local memory.
#pragma once

#include "cuda/device/thread_group.cuh"

namespace reduce::cuda {

// Every addition carries at once, and leaves each limb in [-2^31, 2^31). So no number of terms can
// overflow a limb, and a small sum of either sign leaves the high limbs zero.
//
// A FixedPointSum adds here whatever its bins cannot hold, which on most data is only a few terms.
class PrivateSuperaccumulator {
 public:
  REDUCE_DEVICE explicit PrivateSuperaccumulator(LimbLayout layout) : layout_(layout) {
#pragma unroll 1
    for (int k = 0; k * kMergedLimbs < layout_.limbs; ++k) reinterpret_cast<int4*>(limb_)[k] = {};
  }

  REDUCE_DEVICE void add(Scaled<int64_t> term) {
    if (term.integer == 0) return;
    const auto position = static_cast<unsigned>(term.exponent - layout_.lowest_bit);
    const auto first = static_cast<int>(position / kLimbBits);
    int k = first;
#pragma unroll 1
    for (__int128 rest = __int128{term.integer} << position % kLimbBits; rest != 0; ++k) {
      rest += limb_[k];
      limb_[k] = static_cast<int>(rest);
      rest = (rest - static_cast<int>(rest)) >> kLimbBits;
    }
    used_.merge({first, k});
  }

  // `term` is a NaN or an infinity. Infinities of both signs add up to NaN, as they should.
  REDUCE_DEVICE void add_special(double term) { special_ += static_cast<float>(term); }

  // Leaves the first lane of each thread group with the sum of all its lanes, and returns the sum
  // of their `kept` there. All threads that threads.sync() joins must call it.
  __device__ __noinline__ unsigned merge(ThreadGroup threads, unsigned kept) {
    __builtin_assume(__isLocal(this));
    Tally tally{special_, kept};
    threads.merge(tally);
    special_ = tally.special;
    // The threads that synchronise must all make the same number of merges.
    LimbRange range = used_;
    threads.synchronised().merge_to_all(range);
#pragma unroll 1
    for (int first = range.begin; first < range.end; first += kMergedLimbs) {
      MergedLimbs limbs;
#pragma unroll
      for (int k = 0; k < kMergedLimbs; ++k)
        limbs.limb[k] = first + k < range.end ? std::exchange(limb_[first + k], 0) : 0;
      threads.merge(limbs);
      // A carry out of these limbs lands in higher ones, and takes part in their merge.
      if (threads.lane() != 0) continue;
#pragma unroll
      for (int k = 0; k < kMergedLimbs; ++k) add({limbs.limb[k], layout_.weight(first + k)});
    }
    return tally.kept;
  }

  // Calls `visit(word, amount)` for each word of the layout that may be nonzero.
  template <class Visit>
  REDUCE_DEVICE void for_each_word(const Visit& visit) const {
#pragma unroll 1
    for (int k = used_.begin; k < used_.end; ++k) visit(k, int64_t{limb_[k]});
    if (special_ != 0) visit(layout_.special_word(special_), int64_t{1});
  }

  // A sum that is not finite gets an error of 0, by which the rounding test rules out an overflow.
  REDUCE_DEVICE Estimate estimate() const {
    if (special_ != 0) return {special_, 0, 0};
    if (used_.end == 0) return {};
    return reduce::estimate_of(limb_ + used_.begin,
                               {layout_.weight(used_.begin), used_.end - used_.begin});
  }

  // The limbs are merged four at a time, so that their shuffles overlap.
  static constexpr int kMergedLimbs = 4;

 private:
  static constexpr int kMaxLimbs = layout_for<double>().limbs;
  static_assert(kMaxLimbs % kMergedLimbs == 0, "the constructor clears four limbs at a time");

  struct LimbRange {
    int begin = kMaxLimbs;
    int end = 0;

    REDUCE_DEVICE void merge(LimbRange other) {
      begin = min(begin, other.begin);
      end = max(end, other.end);
    }
  };

  struct Tally {
    float special;
    unsigned kept;

    REDUCE_DEVICE void merge(Tally other) {
      special += other.special;
      kept += other.kept;
    }
  };

  struct MergedLimbs {
    int64_t limb[kMergedLimbs];

    REDUCE_DEVICE void merge(const MergedLimbs& other) {
#pragma unroll
      for (int k = 0; k < kMergedLimbs; ++k) limb[k] += other.limb[k];
    }
  };

  alignas(16) int limb_[kMaxLimbs];
  LimbLayout layout_;
  LimbRange used_;  // all other limbs are zero
  float special_ = 0;
};

}  // namespace reduce::cuda
