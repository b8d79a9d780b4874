// Maps that give each member a row of floats. Each is one fixed sequence of IEEE operations, so its
// bits are the same on every device.
#pragma once

#include "elementwise/packs.h"
#include "exact/exp.h"
#include "job/ties.h"

namespace reduce {

template <class Work>
REDUCE_INLINE Work share_of(Work whole, Work divisor) {
  const Work share = whole / divisor;
  return divisor == 0 ? 0 : share;
}

// A formula gives the values of a Tile. Those that go element by element take the CPU's blocks too.

// A group's row, over its divisor, times the member's weight: the adjoint of a grouped sum.
struct Spread {
  OfGroups shares;
  // The divisor is the first of these three that is there. One of zero gives zero.
  OfGroups divisors;
  IndexArray offsets;
  int64_t divisor = 1;
  OfRows weights;
  TieBits ties;  // if given, only they get a share

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    auto values = tile.load(shares);
    if (divisors || offsets || divisor != 1) {
      const auto below = divisors_of(tile);
      tile.set(values, [&](int i) REDUCE_INLINE_LAMBDA { return share_of(values[i], below[i]); });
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

// The gradients of a minimum and a maximum at once.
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

// share * (value - center), the terms of a weight's gradient. With a center, a share of zero gives
// zero: that is how a group with no total weight drops out, whatever it holds.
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

// (value - center) / radius + pull * scaled + shift: the derivative of normalize in both
// directions. A radius of 0 scales nothing.
struct Rescale {
  OfRows values;
  OfGroups centers;
  OfGroups radii;
  OfRows pulls;
  OfRows scaled;
  OfGroups shifts;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    auto own = tile.load(values);
    const auto center = tile.load(centers);
    const auto radius = tile.load(radii);
    const auto pull = tile.load(pulls);
    const auto along = tile.load(scaled);
    tile.set(own, [&](int i) REDUCE_INLINE_LAMBDA {
      return (own[i] - center[i]) / (radius[i] == 0 ? 1 : radius[i]) + pull[i] * along[i];
    });
    if (shifts) {
      const auto shift = tile.load(shifts);
      tile.set(own, [&](int i) REDUCE_INLINE_LAMBDA { return own[i] + shift[i]; });
    }
    return own;
  }
};

// The three steps of a softmax and its derivative that come after a reduction.
struct SoftmaxStep {
  enum class Step : uint8_t { kExponential, kShare, kSlope };

  Step step = Step::kExponential;
  OfRows values;
  OfGroups reduced;  // the maximum, the sum, or the sum of values * shares
  OfRows shares;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    auto own = tile.load(values);
    const auto whole = tile.load(reduced);
    if (step == Step::kExponential) {
      tile.set(own,
               [&](int i) REDUCE_INLINE_LAMBDA { return exp_of_nonpositive(own[i] - whole[i]); });
    } else if (step == Step::kShare) {
      tile.set(own, [&](int i) REDUCE_INLINE_LAMBDA { return own[i] / whole[i]; });
    } else {
      const auto share = tile.load(shares);
      tile.set(own, [&](int i) REDUCE_INLINE_LAMBDA { return share[i] * (own[i] - whole[i]); });
    }
    return own;
  }
};

// Stores a formula for the members that are kept, and zeros for the others.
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
