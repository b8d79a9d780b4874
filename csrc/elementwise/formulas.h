// The elementwise operations that compute a row of floats for each member. Each is one fixed
// sequence of IEEE operations, so its bits are the same on every device.
#pragma once

#include "elementwise/packs.h"
#include "exact/exp.h"
#include "job/ties.h"

namespace reduce {

// whole / divisor, or 0 if the divisor is 0.
template <class Work>
REDUCE_INLINE Work share_of(Work of_group, Work divisor) {
  const Work share = of_group / divisor;
  return divisor == 0 ? 0 : share;
}

// A formula takes a Tile and returns the tile's values. The formulas in this file work element by
// element, so they can also take the blocks of cpu/simd/member_blocks.h in place of a Tile.

// The adjoint of a grouped sum: each member gets its group's row of `shares`, divided by the
// group's divisor and multiplied by the member's weight.
struct Spread {
  OfGroups shares;
  // The divisor comes from `divisors` if given, else from the group sizes in `offsets` if given,
  // and else from `divisor`. A divisor of zero gives zero.
  OfGroups divisors;
  IndexArray offsets;
  int64_t divisor = 1;
  OfRows weights;
  TieBits ties;  // if given, only the ties get a share

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    auto values = tile.load(shares);
    if (divisors || offsets || divisor != 1) {
      const auto tile_divisors = divisors_of(tile);
      tile.set(values,
               [&](int i) REDUCE_INLINE_LAMBDA { return share_of(values[i], tile_divisors[i]); });
    }
    if (weights) {
      const auto factors = tile.load(weights);
      tile.set(values, [&](int i) REDUCE_INLINE_LAMBDA { return values[i] * factors[i]; });
    }
    if (ties) tile.keep_ties(values, ties);
    return values;
  }

  template <class Tile>
  REDUCE_INLINE auto divisors_of(const Tile& tile) const {
    if (divisors) return tile.load_exact(divisors);
    return tile.of_groups([&](int64_t group) REDUCE_INLINE_LAMBDA {
      return offsets ? offsets[group + 1] - offsets[group] : divisor;
    });
  }
};

// The sum of the gradients of a minimum and a maximum, each of which goes only to its ties.
struct SpreadBoth {
  OfGroups shares[2];
  TieBits ties[2];

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    auto low = tile.load(shares[0]);
    auto high = tile.load(shares[1]);
    tile.keep_ties(low, ties[0]);
    tile.keep_ties(high, ties[1]);
    tile.set(low, [&](int i) REDUCE_INLINE_LAMBDA { return low[i] + high[i]; });
    return low;
  }
};

// share * (value - center): the terms of a weight's gradient, which Dots adds up. With a center, a
// share of zero gives zero even if the value is not finite. That is how a group with no total
// weight drops out.
struct Products {
  OfGroups shares;
  OfRows values;
  OfGroups centers;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    const auto share = tile.load(shares);
    auto terms = tile.load(values);
    if (centers) {
      const auto center = tile.load_exact(centers);
      tile.set(terms, [&](int i) REDUCE_INLINE_LAMBDA {
        const auto term = share[i] * (terms[i] - center[i]);
        return share[i] == 0 ? 0 : term;
      });
    } else {
      tile.set(terms, [&](int i) REDUCE_INLINE_LAMBDA { return share[i] * terms[i]; });
    }
    return terms;
  }
};

// (value - center) / radius + pull * scaled + shift, which is the form of both the forward-mode and
// the reverse-mode derivative of normalize. A radius of 0 counts as 1.
struct Rescale {
  OfRows values;
  OfGroups centers;
  OfGroups radii;
  OfRows pulls;
  OfRows scaled;
  OfGroups shifts;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    auto elements = tile.load(values);
    const auto center = tile.load(centers);
    const auto radius = tile.load(radii);
    const auto pull = tile.load(pulls);
    const auto along = tile.load(scaled);
    tile.set(elements, [&](int i) REDUCE_INLINE_LAMBDA {
      return (elements[i] - center[i]) / (radius[i] == 0 ? 1 : radius[i]) + pull[i] * along[i];
    });
    if (shifts) {
      const auto shift = tile.load(shifts);
      tile.set(elements, [&](int i) REDUCE_INLINE_LAMBDA { return elements[i] + shift[i]; });
    }
    return elements;
  }
};

// The elementwise steps of a softmax and of its derivative. Each step follows a reduction, whose
// result is `reduced`:
//
//   kExponential  exp(value - reduced)       `reduced` is the group's maximum
//   kShare        value / reduced            `reduced` is the group's sum
//   kSlope        share * (value - reduced)  `reduced` is the group's sum of values * shares
struct SoftmaxStep {
  enum class Step : uint8_t { kExponential, kShare, kSlope };

  Step step = Step::kExponential;
  OfRows values;
  OfGroups reduced;
  OfRows shares;  // the softmax itself, for kSlope

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    auto elements = tile.load(values);
    const auto of_group = tile.load(reduced);
    if (step == Step::kExponential) {
      tile.set(elements, [&](int i) REDUCE_INLINE_LAMBDA {
        return exp_of_nonpositive(elements[i] - of_group[i]);
      });
    } else if (step == Step::kShare) {
      tile.set(elements, [&](int i) REDUCE_INLINE_LAMBDA { return elements[i] / of_group[i]; });
    } else {
      const auto share = tile.load(shares);
      tile.set(elements,
               [&](int i) REDUCE_INLINE_LAMBDA { return share[i] * (elements[i] - of_group[i]); });
    }
    return elements;
  }
};

// Makes an elementwise operation of a formula. It stores the formula's values for the members that
// are kept, and zeros for the other members. `Work` is the type of the arithmetic.
template <class Formula, class Work>
struct Store {
  Formula formula;
  Destination result;

  template <int kCount>
  REDUCE_INLINE void apply(const Member& member, int64_t first) const {
    const Tile<Work, kCount> tile{member, first};
    result.store(member.number, first, member.is_kept() ? formula(tile) : Pack<Work, kCount>{});
  }
};

}  // namespace reduce
