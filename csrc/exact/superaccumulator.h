// The exact accumulator: a fixed-point integer that spans a whole float format.
#pragma once

#include "exact/formats.h"

namespace reduce {

inline constexpr int kLimbBits = 32;

// What a term adds to three limbs, from `lowest` on. Each is under 2^32 in size.
struct Digits {
  int lowest;
  int64_t digit[3];
};

// An accumulator is `limbs` signed words, limb k weighing 2^(lowest_bit + 32k), then three words
// that are not zero once a NaN, a +inf or a -inf was added. Two of them merge word by word.
struct LimbLayout {
  int lowest_bit;
  int limbs;

  REDUCE_INLINE constexpr int words() const { return limbs + 3; }
  REDUCE_INLINE constexpr int weight(int limb) const { return lowest_bit + kLimbBits * limb; }
  REDUCE_INLINE int special_word(double value) const {
    if (is_nan(value)) return limbs;
    return value > 0 ? limbs + 1 : limbs + 2;
  }

  REDUCE_INLINE Digits digits_of(Scaled<int64_t> term) const {
    const int position = term.exponent - lowest_bit;
    const int shift = position % kLimbBits;
    const int64_t upper = term.integer >> (kLimbBits - shift);
    return {position / kLimbBits,
            {static_cast<uint32_t>(static_cast<uint64_t>(term.integer) << shift),
             static_cast<uint32_t>(upper), upper >> kLimbBits}};
  }
};

// Room for 2^63 of the largest values and a sign. Both layouts put their limbs on one grid, so
// the narrow one is a stretch of the other.
template <class Real>
REDUCE_INLINE constexpr LimbLayout layout_for() {
  constexpr Format kFormat = format_of(kDTypeOf<Real>);
  constexpr int kBelow = static_cast<int>(ceil_div(-kFormat.lowest_bit(), kLimbBits));
  return {-kBelow * kLimbBits, kBelow + (kFormat.bias() + 1 + 64) / kLimbBits};
}

inline constexpr int kSuperaccumulatorWords = layout_for<double>().words();

// An accumulator in memory that someone else owns.
struct SuperaccumulatorView {
  int64_t* word;
  LimbLayout layout;

  REDUCE_INLINE void clear() const {
    for (int k = 0; k < layout.words(); ++k) word[k] = 0;
  }

  REDUCE_INLINE void add(Scaled<int64_t> term) const {
    const auto [lowest, digit] = layout.digits_of(term);
    for (int i = 0; i < 3; ++i) word[lowest + i] += digit[i];
  }

  // Brings every limb but the top one into [floor, floor + 2^32) and keeps the value.
  REDUCE_INLINE void carry(int64_t floor) const {
    for (int k = 0; k + 1 < layout.limbs; ++k) {
      const int64_t above_floor = wrapping_add(word[k], -floor);
      word[k] = static_cast<uint32_t>(above_floor) + floor;
      word[k + 1] = wrapping_add(word[k + 1], above_floor >> kLimbBits);
    }
  }

  // Signed digits: unique for each value, and zero above a small negative one.
  REDUCE_INLINE void balance() const { carry(-(int64_t{1} << (kLimbBits - 1))); }

  // Of the limbs, which it balances.
  REDUCE_INLINE bool is_zero() const {
    balance();
    int64_t any = 0;
    for (int k = 0; k < layout.limbs; ++k) any |= word[k];
    return any == 0;
  }

  // The NaN or infinity that the sum is, or else 0.
  REDUCE_INLINE double special() const {
    const int64_t* seen = word + layout.limbs;
    if (seen[0] != 0) return NAN;
    return (seen[1] != 0 ? HUGE_VAL : 0.0) - (seen[2] != 0 ? HUGE_VAL : 0.0);
  }
};

// An accumulator for any number of float64 terms.
class Superaccumulator {
 public:
  SuperaccumulatorView view() { return {word_, layout_for<double>()}; }

  void add(double term) {
    if (!is_finite(term)) {
      word_[layout_for<double>().special_word(term)] = 1;
      return;
    }
    view().add(decompose(term));
    if (++unbalanced_terms_ == kCarryBudget) balance();
  }

  void merge(const Superaccumulator& other) {
    for (int k = 0; k < kSuperaccumulatorWords; ++k) word_[k] += other.word_[k];
    balance();
  }

  // Keeps limbs under 2^53, where float64 holds them and the quick rounding applies.
  static constexpr int kCarryBudget = 1 << 20;

 private:
  void balance() {
    view().balance();
    unbalanced_terms_ = 0;
  }

  int64_t word_[kSuperaccumulatorWords] = {};
  int unbalanced_terms_ = 0;
};

}  // namespace reduce
