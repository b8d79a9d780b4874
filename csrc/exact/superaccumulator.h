// The superaccumulator: a fixed-point integer that spans the whole range of a float format, and so
// adds floats with no error and in any order.
#pragma once

#include "exact/formats.h"

namespace reduce {

inline constexpr int kLimbBits = 32;

// What one term adds to three consecutive limbs, starting at limb `lowest`. Each digit is under
// 2^32 in magnitude.
struct Digits {
  int lowest;
  int64_t digit[3];
};

// How a superaccumulator lies in int64 words.
//
// First come `limbs` signed words, of which word k counts multiples of 2^(lowest_bit + 32k). A limb
// stands for 32 bits, and the spare bits of its word let many terms be added between carries. Then
// come three flag words, which are nonzero once a NaN, a +inf or a -inf has been added. Two
// superaccumulators merge by adding word to word.
struct LimbLayout {
  int lowest_bit;
  int limbs;

  REDUCE_INLINE constexpr int words() const { return limbs + 3; }
  // The exponent of the limb's lowest bit.
  REDUCE_INLINE constexpr int weight(int limb) const { return lowest_bit + kLimbBits * limb; }
  // The index of the flag word for a NaN or an infinity.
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

// The layout for terms of type `Real`, with room for a sign and for 2^63 of the largest values. The
// float and double layouts both start their limbs at multiples of 32 bits, so the limbs of the
// float layout are a contiguous range of those of the double layout.
template <class Real>
REDUCE_INLINE constexpr LimbLayout layout_for() {
  constexpr Format kFormat = format_of(kDTypeOf<Real>);
  constexpr int kBelow = static_cast<int>(ceil_div(-kFormat.lowest_bit(), kLimbBits));
  return {-kBelow * kLimbBits, kBelow + (kFormat.bias() + 1 + 64) / kLimbBits};
}

inline constexpr int kSuperaccumulatorWords = layout_for<double>().words();

// A superaccumulator in memory that the caller owns.
struct SuperaccumulatorView {
  int64_t* word;
  LimbLayout layout;

  REDUCE_INLINE void clear() const {
    for (int k = 0; k < layout.words(); ++k) word[k] = 0;
  }

  // This does not carry, so the caller must do that before a word can overflow.
  REDUCE_INLINE void add(Scaled<int64_t> term) const {
    const auto [lowest, digit] = layout.digits_of(term);
    for (int i = 0; i < 3; ++i) word[lowest + i] += digit[i];
  }

  // Propagates carries, so that every limb but the top one lies in [floor, floor + 2^32). The value
  // does not change.
  REDUCE_INLINE void carry(int64_t floor) const {
    for (int k = 0; k + 1 < layout.limbs; ++k) {
      const int64_t above_floor = wrapping_add(word[k], -floor);
      word[k] = static_cast<uint32_t>(above_floor) + floor;
      word[k + 1] = wrapping_add(word[k + 1], above_floor >> kLimbBits);
    }
  }

  // Carries into balanced limbs, which lie in [-2^31, 2^31). Each value has only one such form, and
  // a small negative value leaves the high limbs zero.
  REDUCE_INLINE void balance() const { carry(-(int64_t{1} << (kLimbBits - 1))); }

  // Whether the limbs add up to zero. This balances them, and ignores the flag words.
  REDUCE_INLINE bool is_zero() const {
    balance();
    int64_t any = 0;
    for (int k = 0; k < layout.limbs; ++k) any |= word[k];
    return any == 0;
  }

  // The sum if it is a NaN or an infinity, and 0 if it is finite. Infinities of both signs give
  // NaN.
  REDUCE_INLINE double special() const {
    const int64_t* seen = word + layout.limbs;
    if (seen[0] != 0) return NAN;
    return (seen[1] != 0 ? HUGE_VAL : 0.0) - (seen[2] != 0 ? HUGE_VAL : 0.0);
  }
};

// A superaccumulator that owns its words and carries by itself, so it takes any number of float64
// terms.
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

  // The most terms that are added between carries. This keeps every limb under 2^53, so that
  // estimate_of() can convert it to float64 and the long division is seldom needed.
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
