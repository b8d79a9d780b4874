// The thread stage of long groups: what a thread keeps in registers between visits to its bins.
#pragma once

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// An exact sum in the terms' own precision. Adding the splitter 1.5 * 2^e to a term under
// 2^(e-1) rounds it to a multiple of the splitter's last bit. That multiple is the difference of
// two bit patterns, so it is added as an integer, and the rest of the term is exact and goes on
// to the next slice. What no slice takes goes straight to the bin.
template <class Real, int kBins, int kRows, int kSums>
class FixedPointSum {
 public:
  // `sink.accumulators()` gives the thread's bin for each slot.
  template <class Loaded, class Sink>
  REDUCE_DEVICE void add(Loaded& loaded, Sink& sink) {
    const Real size = size_of_terms(loaded);
    // While the window is not placed, or is being passed over, no size is under its ceiling.
    const bool ready = size < ceiling_ && steps_left_ != 0;
    if (__builtin_expect(ready, 1) || make_room(loaded, size, sink)) {
      --steps_left_;
      if (__builtin_expect(!add_to_bins(loaded), 1)) return;
      // With many bins, a remainder is most often one tiny term, and the other terms can be
      // skipped.
      if constexpr (kBins == FixedPointPolicy::kManyBins) {
        if (spill</*kSkipsZeros=*/true>(loaded, sink) >= FixedPointPolicy::kMinMisfits)
          note_misfit();
        return;
      }
      note_misfit();
    }
    spill</*kSkipsZeros=*/false>(loaded, sink);
  }

  template <class Sink>
  REDUCE_DEVICE void flush(Sink& sink) {
    if (top_ == 0) return;
    const auto accumulators = sink.accumulators();
#pragma unroll
    for (int s = 0; s < kBins; ++s) {
      // Most data fills only two slices.
      if (s > 1 && __builtin_expect(are_empty_from(s), 1)) break;
      const int exponent = field_of_splitter(s) - kFormat.bias() - kBinBits;
#pragma unroll
      for (int slot = 0; slot < kSums; ++slot) {
        Sink::Ops::add_scaled(accumulators[slot],
                              Scaled<Integer>{static_cast<Integer>(bins_[slot][s]), exponent});
        bins_[slot][s] = 0;
      }
    }
  }

 private:
  using Bits = BitsOf<Real>;
  using Integer = std::make_signed_t<Bits>;
  static constexpr Format kFormat = format_of(kDTypeOf<Real>);
  static constexpr int kBinBits = kFormat.fraction_bits;
  // A term adds at most 2^(kSliceBits - 1) to a slice, which so stays under half its range.
  static constexpr int kStepBudget = (1 << (8 * sizeof(Bits) - 1 - kBinBits)) / kRows;
  // The exponent field of the first splitter, so that no sum overflows.
  static constexpr int kHighestTop = kFormat.special_exponent() - 2;
  static constexpr Real kTooLarge = static_cast<Real>(sizeof(Real) == 4 ? 0x1p125 : 0x1p1021);

  template <class Loaded, class Visit>
  static REDUCE_DEVICE void for_each_term(Loaded& loaded, const Visit& visit) {
#pragma unroll
    for (int slot = 0; slot < kSums; ++slot) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(loaded.term[row][slot], slot);
    }
  }

  REDUCE_DEVICE bool are_empty_from(int first) const {
    Bits any = 0;
#pragma unroll
    for (int slot = 0; slot < kSums; ++slot) {
#pragma unroll
      for (int s = first; s < kBins; ++s) any |= bins_[slot][s];
    }
    return any == 0;
  }

  // The lowest normal splitter has the last bit of a subnormal, and so takes all that is left.
  REDUCE_DEVICE int field_of_splitter(int bin) const { return max(top_ - bin * kBinBits, 1); }

  // Any higher top is right too. A warp waits for each of its threads that moves, which they often
  // would on values whose sizes lie far apart. So there they all start well above their largest.
  static REDUCE_DEVICE int top_for(Real size) {
    int needed = static_cast<int>(std::bit_cast<Bits>(size) >> kBinBits) + 2;
#if __CUDA_ARCH__ >= 800
    if constexpr (kBins == FixedPointPolicy::kManyBins) {
      const unsigned lanes = __activemask();
      const int highest = __reduce_max_sync(lanes, needed);
      const int spread = highest - __reduce_min_sync(lanes, size > 0 ? needed : highest);
      if (spread >= FixedPointPolicy::kWideSpread) needed = highest + FixedPointPolicy::kWideSpread;
    }
#endif
    return min(needed + FixedPointPolicy::kHeadroom, kHighestTop);
  }

  // At least every |term|, and unlike a maximum it keeps a NaN.
  template <class Loaded>
  static REDUCE_DEVICE Real size_of_terms(Loaded& loaded) {
    Real size[2] = {};
    for_each_term(loaded, [&](Real& term, int slot) { size[slot % 2] += fabs(term); });
    return size[0] + size[1];
  }

  // Takes out terms that are not finite, and moves the window if need be. False if the bundle must
  // go straight to the bins.
  template <class Loaded, class Sink>
  REDUCE_DEVICE bool make_room(Loaded& loaded, Real size, Sink& sink) {
    if (!is_finite(size)) {
      take_specials(loaded, sink);
      size = size_of_terms(loaded);
      if (size < ceiling_ && steps_left_ != 0) return true;
    }
    if (direct_steps_ > 0 || !(size < kTooLarge)) {
      direct_steps_ = max(direct_steps_ - 1, 0);
      ceiling_ = 0;
      return false;
    }
    flush(sink);
    sink.template count_additions<kBins * kSums>();
    top_ = top_for(size);
    ceiling_ = std::bit_cast<Real>(static_cast<Bits>(top_ - 1) << kBinBits);
    // The threads of a warp then come due together, whenever each last moved its window.
    if (steps_left_ == 0) steps_left_ = kStepBudget;
    return true;
  }

  template <class Loaded, class Sink>
  static REDUCE_DEVICE void take_specials(Loaded& loaded, Sink& sink) {
    const auto accumulators = sink.accumulators();
#pragma unroll
    for (int slot = 0; slot < kSums; ++slot) {
      Real special = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Real& term = loaded.term[row][slot];
        special += is_finite(term) ? 0 : term;
        term = is_finite(term) ? term : 0;
      }
      if (special != 0) Sink::Ops::add_special(accumulators[slot], special);
    }
  }

  // Two steps in a row that the bins could not hold stand for data that spans too many binades.
  REDUCE_DEVICE void note_misfit() {
    if (last_misfit_ == steps_left_ + 1) {
      direct_steps_ = FixedPointPolicy::kDirectSteps;
      ceiling_ = 0;
    }
    last_misfit_ = steps_left_;
  }

  // Adds the terms straight to the sink, and returns how many it added.
  template <bool kSkipsZeros, class Loaded, class Sink>
  REDUCE_DEVICE int spill(Loaded& loaded, Sink& sink) {
    const auto accumulators = sink.accumulators();
    int added = 0;
    for_each_term(loaded, [&](Real& term, int slot) {
      if (kSkipsZeros && term == 0) return;
      Sink::Ops::add_scaled(accumulators[slot], decompose(term));
      ++added;
    });
    sink.template count_additions<kRows * kSums>();
    return added;
  }

  // Leaves the rest of each term in the bundle, and says whether any is not zero.
  template <class Loaded>
  REDUCE_DEVICE bool add_to_bins(Loaded& loaded) {
#pragma unroll
    for (int s = 0; s < kBins; ++s) {
      const Bits splitter =
          static_cast<Bits>(field_of_splitter(s)) << kBinBits | Bits{1} << (kBinBits - 1);
      Bits rests = 0;
      for_each_term(loaded, [&](Real& term, int slot) {
        const Real shifted = term + std::bit_cast<Real>(splitter);
        bins_[slot][s] += std::bit_cast<Bits>(shifted);
        term -= shifted - std::bit_cast<Real>(splitter);
        rests |= std::bit_cast<Bits>(term);
      });
#pragma unroll
      for (int slot = 0; slot < kSums; ++slot) bins_[slot][s] -= kRows * splitter;
      if (s > 0 && __builtin_expect(rests << 1 == 0, 1)) return false;
    }
    return true;
  }

  Bits bins_[kSums][kBins] = {};
  int top_ = 0;         // 0 until a bundle places the window
  Real ceiling_ = 0;    // a bundle must be under it
  int steps_left_ = 0;  // before the slices could overflow
  int last_misfit_ = -1;
  int direct_steps_ = 0;
};

}  // namespace reduce::cuda
