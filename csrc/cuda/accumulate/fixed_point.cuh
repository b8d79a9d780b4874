// The fixed-point accumulator in which a thread adds terms exactly, in its registers.
#pragma once

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// Keeps `kSums` exact sums, each in `kBins` integers called bins, with only `Real` arithmetic.
//
// Each bin has a splitter 1.5 * 2^e, and e falls by kBinBits from one bin to the next. If |term| is
// at most 2^(e-1), adding the splitter rounds it to a multiple of the splitter's ulp. The number of
// those ulps is the difference of two bit patterns, so the bin adds it as an integer. The remainder
// of the term is exact and at most half an ulp, which is small enough for the next bin.
//
// What the last bin leaves is spilled into the sink, which has a superaccumulator for each sum.
// `sink.accumulators()` gives those, Sink::Ops adds to them, and count_additions() lets the sink
// carry in time. The bins are flushed into the sink too, when they are full or their range moves.
template <class Real, int kBins, int kRows, int kSums>
class FixedPointSum {
 public:
  // Adds the terms of one step, and overwrites them.
  template <class Loaded, class Sink>
  REDUCE_DEVICE void add(Loaded& loaded, Sink& sink) {
    const Real size = size_of_terms(loaded);
    // The ceiling is 0 until the bins have a range, and while they are being skipped.
    const bool ready = size < ceiling_ && steps_left_ != 0;
    if (__builtin_expect(ready, 1) || make_room(loaded, size, sink)) {
      --steps_left_;
      if (__builtin_expect(!add_to_bins(loaded), 1)) return;
      // With many bins, most often only one tiny term has a remainder, so the zeros are skipped.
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
    for (int bin = 0; bin < kBins; ++bin) {
      // Most data fills only two bins.
      if (bin > 1 && __builtin_expect(are_empty_from(bin), 1)) break;
      const int exponent = field_of_splitter(bin) - kFormat.bias() - kBinBits;
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        Sink::Ops::add_scaled(accumulators[sum],
                              Scaled<Integer>{static_cast<Integer>(bins_[sum][bin]), exponent});
        bins_[sum][bin] = 0;
      }
    }
  }

 private:
  using Bits = BitsOf<Real>;
  using Integer = std::make_signed_t<Bits>;
  static constexpr Format kFormat = format_of(kDTypeOf<Real>);
  static constexpr int kBinBits = kFormat.fraction_bits;
  // A term adds at most 2^(kBinBits - 1) to a bin, so this many steps fill half its signed range.
  static constexpr int kStepBudget = (1 << (8 * sizeof(Bits) - 1 - kBinBits)) / kRows;
  // The limit on `top_` that keeps term + splitter finite, and the ceiling that goes with it.
  static constexpr int kHighestTop = kFormat.special_exponent() - 2;
  static constexpr Real kTooLarge = static_cast<Real>(sizeof(Real) == 4 ? 0x1p125 : 0x1p1021);

  template <class Loaded, class Visit>
  static REDUCE_DEVICE void for_each_term(Loaded& loaded, const Visit& visit) {
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(loaded.term[row][sum], sum);
    }
  }

  REDUCE_DEVICE bool are_empty_from(int first) const {
    Bits any = 0;
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
#pragma unroll
      for (int bin = first; bin < kBins; ++bin) any |= bins_[sum][bin];
    }
    return any == 0;
  }

  // The exponent field. At 1, the splitter's ulp is the least subnormal, so no remainder is left.
  REDUCE_DEVICE int field_of_splitter(int bin) const { return max(top_ - bin * kBinBits, 1); }

  // A `top_` whose ceiling is above `size`. Any higher one is correct too. A warp waits whenever
  // one of its threads moves its range, which is often if the magnitudes of the terms lie far
  // apart. In that case, all threads start well above the largest term of the warp.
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

  // An upper bound on every |term|. It is a sum, because a maximum would lose a NaN.
  template <class Loaded>
  static REDUCE_DEVICE Real size_of_terms(Loaded& loaded) {
    Real size[2] = {};
    for_each_term(loaded, [&](Real& term, int sum) { size[sum % 2] += fabs(term); });
    return size[0] + size[1];
  }

  // Hands terms that are not finite to the sink, and flushes the bins and moves their range if need
  // be. Returns false if the step must skip the bins.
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
    // Only a spent budget is renewed, so that all threads of a warp spend theirs in the same step.
    if (steps_left_ == 0) steps_left_ = kStepBudget;
    return true;
  }

  template <class Loaded, class Sink>
  static REDUCE_DEVICE void take_specials(Loaded& loaded, Sink& sink) {
    const auto accumulators = sink.accumulators();
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
      Real special = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Real& term = loaded.term[row][sum];
        special += is_finite(term) ? 0 : term;
        term = is_finite(term) ? term : 0;
      }
      if (special != 0) Sink::Ops::add_special(accumulators[sum], special);
    }
  }

  // A misfit is a step that left remainders. Two in a row suggest that the data spans more binades
  // than the bins do, so the next steps go directly to the sink.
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
    for_each_term(loaded, [&](Real& term, int sum) {
      if (kSkipsZeros && term == 0) return;
      Sink::Ops::add_scaled(accumulators[sum], decompose(term));
      ++added;
    });
    sink.template count_additions<kRows * kSums>();
    return added;
  }

  // Replaces each term with its remainder, and returns whether any remainder is not zero.
  template <class Loaded>
  REDUCE_DEVICE bool add_to_bins(Loaded& loaded) {
#pragma unroll
    for (int bin = 0; bin < kBins; ++bin) {
      const Bits splitter =
          static_cast<Bits>(field_of_splitter(bin)) << kBinBits | Bits{1} << (kBinBits - 1);
      Bits remainders = 0;
      for_each_term(loaded, [&](Real& term, int sum) {
        const Real shifted = term + std::bit_cast<Real>(splitter);
        bins_[sum][bin] += std::bit_cast<Bits>(shifted);
        term -= shifted - std::bit_cast<Real>(splitter);
        remainders |= std::bit_cast<Bits>(term);
      });
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) bins_[sum][bin] -= kRows * splitter;
      if (bin > 0 && __builtin_expect(remainders << 1 == 0, 1)) return false;
    }
    return true;
  }

  Bits bins_[kSums][kBins] = {};
  int top_ = 0;           // the exponent field of the first splitter, or 0 before the first step
  Real ceiling_ = 0;      // the bins take a step only if size_of_terms() is under this
  int steps_left_ = 0;    // before the bins could overflow
  int last_misfit_ = -1;  // `steps_left_` at the last misfit
  int direct_steps_ = 0;  // that are still to skip the bins
};

}  // namespace reduce::cuda
