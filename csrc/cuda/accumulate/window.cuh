// The thread stage of long groups: what a thread keeps in registers between visits to its bins.
#pragma once

#include "cuda/accumulate/integer_window.cuh"
#include "cuda/read/products.cuh"

namespace reduce::cuda {

// An exact sum in the terms' own precision. Adding the splitter 1.5 * 2^e to a term under
// 2^(e-1) rounds it to a multiple of the splitter's last bit. That multiple is the difference of
// two bit patterns, so it is added as an integer, and the rest of the term is exact and goes on
// to the next slice. What no slice takes goes straight to the bin.
template <class Real, int kSlices, int kRows, int kSlots>
class Window {
 public:
  // `own.bins()` gives the thread's bin for each slot.
  template <class Loaded, class OwnBins>
  __device__ __forceinline__ void add(Loaded& loaded, const OwnBins& own) {
    const Real size = size_of_terms(loaded);
    // While the window is not placed, or is being passed over, no size is under its ceiling.
    const bool ready = size < ceiling_ && bundles_left_ != 0;
    if (__builtin_expect(ready, 1) || make_room(loaded, size, own)) {
      --bundles_left_;
      if (__builtin_expect(!slice(loaded), 1)) return;
      // Two bundles in a row that leak stand for data that no window holds.
      if (last_leak_ == bundles_left_ + 1) {
        direct_bundles_ = kDirectBundles;
        ceiling_ = 0;
      }
      last_leak_ = bundles_left_;
    }
    spill(loaded, own);
  }

  template <class OwnBins>
  __device__ __forceinline__ void flush(const OwnBins& own) {
    if (top_ == 0) return;
    const auto bins = own.bins();
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      // Most data fills only two slices.
      if (s > 1 && __builtin_expect(are_empty_from(s), 1)) break;
      const int exponent = field_of_splitter(s) - kFormat.bias() - kSliceBits;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        Ops::add_scaled(bins[slot],
                        Scaled<Integer>{static_cast<Integer>(slices_[slot][s]), exponent});
        slices_[slot][s] = 0;
      }
    }
  }

 private:
  using Ops = BinOps<Combine::kExactSum, Real>;
  using Bits = BitsOf<Real>;
  using Integer = std::make_signed_t<Bits>;
  static constexpr Format kFormat = format_of(kDTypeOf<Real>);
  static constexpr int kSliceBits = kFormat.fraction_bits;
  // A term adds at most 2^(kSliceBits - 1) to a slice, which so stays under half its range.
  static constexpr int kBundleBudget = (1 << (8 * sizeof(Bits) - 1 - kSliceBits)) / kRows;
  // The exponent field of the first splitter, so that no sum overflows.
  static constexpr int kHighestTop = kFormat.special_exponent() - 2;
  static constexpr Real kTooLarge = static_cast<Real>(sizeof(Real) == 4 ? 0x1p125 : 0x1p1021);
  // The 1 is for a term at the edge of a packed run.
  static_assert(kFitsCarryBudget<kLongThreads, max(kRows, kSlices) * kSlots + 1>);

  template <class Loaded, class Visit>
  static __device__ __forceinline__ void for_each_term(Loaded& loaded, const Visit& visit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(loaded.term[row][slot], slot);
    }
  }

  __device__ __forceinline__ bool are_empty_from(int first) const {
    Bits any = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int s = first; s < kSlices; ++s) any |= slices_[slot][s];
    }
    return any == 0;
  }

  // The lowest normal splitter has the last bit of a subnormal, and so takes all that is left.
  __device__ __forceinline__ int field_of_splitter(int slice) const {
    return max(top_ - slice * kSliceBits, 1);
  }

  // Any higher top is right too. A warp waits for each of its threads that moves, which they often
  // would on values whose sizes lie far apart. So there they all start well above their largest.
  static __device__ __forceinline__ int top_for(Real size) {
    int needed = static_cast<int>(std::bit_cast<Bits>(size) >> kSliceBits) + 2;
#if __CUDA_ARCH__ >= 800
    if constexpr (kSlices == kManySlices) {
      const unsigned lanes = __activemask();
      const int highest = __reduce_max_sync(lanes, needed);
      const int spread = highest - __reduce_min_sync(lanes, size > 0 ? needed : highest);
      if (spread >= kWideSpread) needed = highest + kWideSpread;
    }
#endif
    return min(needed + kWindowHeadroom, kHighestTop);
  }

  // At least every |term|, and unlike a maximum it keeps a NaN.
  template <class Loaded>
  static __device__ __forceinline__ Real size_of_terms(Loaded& loaded) {
    Real size[2] = {};
    for_each_term(loaded, [&](Real& term, int slot) { size[slot % 2] += fabs(term); });
    return size[0] + size[1];
  }

  // Takes out terms that are not finite, and moves the window if need be. False if the bundle must
  // go straight to the bins.
  template <class Loaded, class OwnBins>
  __device__ __forceinline__ bool make_room(Loaded& loaded, Real size, const OwnBins& own) {
    if (!is_finite(size)) {
      take_specials(loaded, own);
      size = size_of_terms(loaded);
      if (size < ceiling_ && bundles_left_ != 0) return true;
    }
    if (direct_bundles_ > 0 || !(size < kTooLarge)) {
      direct_bundles_ = max(direct_bundles_ - 1, 0);
      ceiling_ = 0;
      return false;
    }
    flush(own);
    additions_.count<Ops>(kSlices * kSlots, own);
    top_ = top_for(size);
    ceiling_ = std::bit_cast<Real>(static_cast<Bits>(top_ - 1) << kSliceBits);
    // The threads of a warp then come due together, whenever each last moved its window.
    if (bundles_left_ == 0) bundles_left_ = kBundleBudget;
    return true;
  }

  template <class Loaded, class OwnBins>
  static __device__ __forceinline__ void take_specials(Loaded& loaded, const OwnBins& own) {
    const auto bins = own.bins();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      Real special = 0;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        Real& term = loaded.term[row][slot];
        special += is_finite(term) ? 0 : term;
        term = is_finite(term) ? term : 0;
      }
      if (special != 0) Ops::add_special(bins[slot], special);
    }
  }

  template <class Loaded, class OwnBins>
  __device__ __forceinline__ void spill(Loaded& loaded, const OwnBins& own) {
    const auto bins = own.bins();
    for_each_term(loaded,
                  [&](Real& term, int slot) { Ops::add_scaled(bins[slot], decompose(term)); });
    additions_.count<Ops>(kRows * kSlots, own);
  }

  // Leaves the rest of each term in the bundle, and says whether any is not zero.
  template <class Loaded>
  __device__ __forceinline__ bool slice(Loaded& loaded) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      const Bits splitter =
          static_cast<Bits>(field_of_splitter(s)) << kSliceBits | Bits{1} << (kSliceBits - 1);
      Bits rests = 0;
      for_each_term(loaded, [&](Real& term, int slot) {
        const Real shifted = term + std::bit_cast<Real>(splitter);
        slices_[slot][s] += std::bit_cast<Bits>(shifted);
        term -= shifted - std::bit_cast<Real>(splitter);
        rests |= std::bit_cast<Bits>(term);
      });
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) slices_[slot][s] -= kRows * splitter;
      if (s > 0 && __builtin_expect(rests << 1 == 0, 1)) return false;
    }
    return true;
  }

  Bits slices_[kSlots][kSlices] = {};
  int top_ = 0;           // 0 until a bundle places the window
  Real ceiling_ = 0;      // a bundle must be under it
  int bundles_left_ = 0;  // before the slices could overflow
  int last_leak_ = -1;
  Additions additions_;
  int direct_bundles_ = 0;
};

// For totals that never overflow their registers.
template <Combine kHow, class Term, int kRows, int kSlots>
class RegisterTotals {
 public:
  template <class Loaded, class OwnBins>
  __device__ __forceinline__ void add(const Loaded& loaded, const OwnBins& /*own*/) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (!loaded.keeps(row)) continue;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) totals_[slot].add(key_of(loaded.term[row][slot]));
    }
  }

  template <class OwnBins>
  __device__ __forceinline__ void flush(const OwnBins& own) {
    const auto bins = own.bins();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) BinOps<kHow, Term>::merge(bins[slot], totals_[slot]);
  }

 private:
  IntegerTotal<kHow, Term> totals_[kSlots];
};

template <Combine kHow, class Walker, class Term = typename Walker::Term,
          class Element = typename Walker::Element, int kRows = Walker::kRows,
          int kSlots = Walker::kSlots>
using ThreadStage = std::conditional_t<
    kHow != Combine::kExactSum, RegisterTotals<kHow, Term, kRows, kSlots>,
    std::conditional_t<
        kIsProduct<Element>, IntegerWindow<Element, kRows, kSlots>,
        Window<Term, std::is_same_v<Element, float> ? Walker::kFloatSlices : kLeastSlices, kRows,
               kSlots>>>;

}  // namespace reduce::cuda
