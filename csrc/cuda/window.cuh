// The thread stage of long groups: what a thread keeps in registers between visits to its cells.
#pragma once

#include "cuda/cells.cuh"

namespace reduce::cuda {

// An exact sum in the terms' own precision. Adding the splitter 1.5 * 2^e to a term under
// 2^(e-1) rounds it to a multiple of the splitter's last bit. That multiple is the difference of
// two bit patterns, so it is added as an integer, and the rest of the term is exact and goes on
// to the next slice. What no slice takes goes straight to the cell.
template <class Real, int kSlices, int kRows, int kSlots>
class Window {
 public:
  // `own.cell(slot)` is the thread's cell for a slot.
  template <class Terms, class OwnCells>
  __device__ __forceinline__ void add(Terms& tile, const OwnCells& own) {
    Real size = size_of_tile(tile);
    if (!(size < kTooLarge)) {
      for_each_term(tile, [&](Real& term, int slot) {
        if (is_finite(term)) return;
        Ops::add_special(own.cell(slot), term);
        term = 0;
      });
      size = size_of_tile(tile);
    }
    const bool direct = direct_tiles_ > 0 || !(size < kTooLarge);
    const int needed = static_cast<int>(bit_cast<Bits>(size) >> kSliceBits) + 2;
    if (++tiles_ % kTileBudget == 0 || (needed > top_ && !direct)) {
      if (top_ != 0) {
        flush(own);
        count_additions(kSlices * kSlots, own);
      }
      top_ = direct ? 0 : smaller(larger(needed + kWindowHeadroom, kLowestTop), kHighestTop);
    }
    if (direct) {
      direct_tiles_ = larger(direct_tiles_ - 1, 0);
    } else {
      const bool leaked_before = leaked_;
      leaked_ = slice(tile);
      if (!leaked_) return;
      if (leaked_before) direct_tiles_ = kDirectTiles;
    }
    for_each_term(tile,
                  [&](Real& term, int slot) { Ops::add_scaled(own.cell(slot), decompose(term)); });
    count_additions(kRows * kSlots, own);
  }

  template <class OwnCells>
  __device__ __forceinline__ void flush(const OwnCells& own) {
    const int top = larger(top_, kLowestTop);
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      // On most data the last slice stays empty.
      Bits any = 0;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) any |= slices_[slot][s];
      if (any == 0) continue;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const int exponent = top - s * kSliceBits - kFormat.bias() - kSliceBits;
        Ops::add_scaled(own.cell(slot),
                        Scaled<Integer>{static_cast<Integer>(slices_[slot][s]), exponent});
        slices_[slot][s] = 0;
      }
    }
  }

 private:
  using Ops = CellOps<Combine::kExactSum, Real>;
  using Bits = BitsOf<Real>;
  using Integer = std::make_signed_t<Bits>;
  static constexpr Format kFormat = format_of(kKindOf<Real>);
  static constexpr int kSliceBits = kFormat.fraction_bits;
  // A term adds at most 2^(kSliceBits - 1) to a slice, which so stays under half its range.
  static constexpr unsigned kTileBudget = (1U << (8 * sizeof(Bits) - 1 - kSliceBits)) / kRows;
  // Exponent fields of the first splitter: the last one is normal, and no sum overflows.
  static constexpr int kLowestTop = 1 + (kSlices - 1) * kSliceBits;
  static constexpr int kHighestTop = kFormat.special_exponent() - 2;
  static constexpr Real kTooLarge = static_cast<Real>(sizeof(Real) == 4 ? 0x1p125 : 0x1p1021);
  // The 1 is for a term at the edge of a packed run.
  static_assert(kFitsCarryBudget<kLongThreads, larger(kRows, kSlices) * kSlots + 1>);

  template <class Terms, class Visit>
  static __device__ __forceinline__ void for_each_term(Terms& tile, const Visit& visit) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) visit(tile.term[row][slot], slot);
    }
  }

  // At least every |term|, and unlike a maximum it keeps a NaN.
  template <class Terms>
  static __device__ __forceinline__ Real size_of_tile(Terms& tile) {
    Real size[2] = {};
    for_each_term(tile, [&](Real& term, int slot) { size[slot % 2] += fabs(term); });
    return size[0] + size[1];
  }

  // Leaves the rest of each term in the tile, and says whether any is not zero.
  template <class Terms>
  __device__ __forceinline__ bool slice(Terms& tile) {
    Bits rests = 0;
    for_each_term(tile, [&](Real& term, int slot) {
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        const Bits splitter =
            static_cast<Bits>(top_ - s * kSliceBits) << kSliceBits | Bits{1} << (kSliceBits - 1);
        const Real shifted = term + bit_cast<Real>(splitter);
        slices_[slot][s] += bit_cast<Bits>(shifted) - splitter;
        term -= shifted - bit_cast<Real>(splitter);
      }
      rests |= bit_cast<Bits>(term);
    });
    return rests << 1 != 0;
  }

  template <class OwnCells>
  __device__ __forceinline__ void count_additions(int additions, const OwnCells& own) {
    additions_ += additions;
    if (additions_ < own.carry_budget()) return;
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) Ops::carry(own.cell(slot));
    additions_ = 0;
  }

  Bits slices_[kSlots][kSlices] = {};
  int top_ = 0;  // 0 until a tile places the window
  unsigned tiles_ = 0;
  int additions_ = 0;
  int direct_tiles_ = 0;
  bool leaked_ = false;
};

// For totals that never overflow their registers.
template <Combine kHow, class Term, int kRows, int kSlots>
class RegisterTotals {
 public:
  template <class Terms, class OwnCells>
  __device__ __forceinline__ void add(const Terms& tile, const OwnCells& /*own*/) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (!tile.keeps(row)) continue;
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) totals_[slot].add(key_of(tile.term[row][slot]));
    }
  }

  template <class OwnCells>
  __device__ __forceinline__ void flush(const OwnCells& own) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot)
      CellOps<kHow, Term>::merge(own.cell(slot), totals_[slot]);
  }

 private:
  PlainTotal<kHow, Term> totals_[kSlots];
};

// float32 needs a third slice to hold a height beside a UTM northing. Two cover the half types,
// and 104 bits of float64.
template <Combine kHow, class Element, class Term, int kRows, int kSlots>
using ThreadStage =
    std::conditional_t<kHow == Combine::kExactSum,
                       Window<Term, std::is_same_v<Element, float> ? 3 : 2, kRows, kSlots>,
                       RegisterTotals<kHow, Term, kRows, kSlots>>;

}  // namespace reduce::cuda
