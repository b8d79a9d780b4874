// Maps that give each member a row of floats. Each is one fixed sequence of IEEE operations, so its
// bits are the same on every device.
#pragma once

#include "exact/exp.h"
#include "job/ties.h"
#include "maps/packs.h"

namespace reduce {

template <class Work>
REDUCE_INLINE Work share_of(Work whole, Work divisor) {
  return divisor == 0 ? 0 : whole / divisor;
}

// A group's row, over its divisor, times the member's weight: the adjoint of a grouped sum.
struct Spread {
  OfGroups shares;
  // The divisor is the first of these three that is there. One of zero gives zero.
  OfGroups divisors;
  IndexArray offsets;
  int64_t divisor = 1;
  OfRows weights;
  const uint8_t* ties = nullptr;  // if given, only they get a share
  int64_t bytes_of_ties = 0;

  template <class Tile>
  REDUCE_INLINE typename Tile::Values operator()(const Tile& tile) const {
    using Values = typename Tile::Values;
    const unsigned chosen = chosen_in(tile);
    if (chosen == 0) return {};
    Values values = tile.load(shares);
    if (divisors || offsets || divisor != 1) {
      const Values below = divisors_of(tile);
      values =
          Values::of([&](int i) REDUCE_INLINE_LAMBDA { return share_of(values[i], below[i]); });
    }
    if (weights) {
      const Values factors = tile.load(weights);
      values = Values::of([&](int i) REDUCE_INLINE_LAMBDA { return values[i] * factors[i]; });
    }
    if (ties == nullptr) return values;
    return Values::of([&](int i)
                          REDUCE_INLINE_LAMBDA { return (chosen & 1U << i) != 0 ? values[i] : 0; });
  }

  template <class Tile>
  REDUCE_INLINE typename Tile::Values divisors_of(const Tile& tile) const {
    if (divisors) return tile.load_divisors(divisors);
    const int64_t group = tile.member.group;
    return Tile::Values::all(static_cast<typename Tile::Number>(
        offsets ? offsets[group + 1] - offsets[group] : divisor));
  }

 private:
  // Ties never come with heads, so a tile starts a byte or lies within one.
  template <class Tile>
  REDUCE_INLINE unsigned chosen_in(const Tile& tile) const {
    constexpr unsigned kAll = (1U << Tile::kCount) - 1;
    if (ties == nullptr) return kAll;
    const auto first = static_cast<uint64_t>(tile.first);
    const uint8_t* bytes = ties + tile.member.number * bytes_of_ties + first / kTiesPerByte;
    if constexpr (Tile::kCount > kTiesPerByte) return bytes[0] | bytes[1] << kTiesPerByte;
    return bytes[0] >> first % kTiesPerByte & kAll;
  }
};

// The gradients of a minimum and a maximum at once.
struct SpreadBoth {
  Spread lowest;
  Spread highest;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    const auto low = lowest(tile);
    const auto high = highest(tile);
    return Tile::Values::of([&](int i) REDUCE_INLINE_LAMBDA { return low[i] + high[i]; });
  }
};

// share * (value - centre), the terms of a weight's gradient. With a centre, a share of zero gives
// zero: that is how a group with no total weight drops out, whatever it holds.
struct Products {
  OfGroups shares;
  OfRows values;
  OfGroups centres;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    using Values = typename Tile::Values;
    const Values share = tile.load(shares);
    const Values value = tile.load(values);
    if (!centres)
      return Values::of([&](int i) REDUCE_INLINE_LAMBDA { return share[i] * value[i]; });
    const Values centre = tile.template load_as<typename Tile::Number>(centres);
    return Values::of([&](int i) REDUCE_INLINE_LAMBDA {
      return share[i] == 0 ? 0 : share[i] * (value[i] - centre[i]);
    });
  }
};

// (row - centre) times its group's matrix and that one's transpose, plus a shift: the gradient of a
// covariance. All but the values are contiguous.
struct Transform {
  OfRows values;
  int64_t columns = 0;
  const double* centres = nullptr;
  const double* matrices = nullptr;
  const double* shifts = nullptr;

  template <class Tile>
  REDUCE_INLINE auto operator()(const Tile& tile) const {
    using Values = Pack<double, Tile::kCount>;
    const int64_t start = tile.member.group * columns;
    Values total = shifts != nullptr ? Values::load(shifts + start + tile.first, 1) : Values{};
    const double* matrix = matrices + start * columns;
    const auto add = [&](int64_t k, double value) REDUCE_INLINE_LAMBDA {
      const double offset = value - centres[start + k];
      total = Values::of([&](int i) REDUCE_INLINE_LAMBDA {
        const int64_t column = tile.first + i;
        return total[i] + offset * (matrix[k * columns + column] + matrix[column * columns + k]);
      });
    };
    if (Tile::kCount == 3 && columns == 3) {
      const auto point = reduce::Tile<double, 3>{tile.member, 0}.load(values);
      for (int k = 0; k < 3; ++k) add(k, point[k]);
    } else {
      for (int64_t k = 0; k < columns; ++k)
        add(k, reduce::Tile<double, 1>{tile.member, k}.load(values)[0]);
    }
    return total;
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
    using Values = typename Tile::Values;
    const Values own = tile.load(values);
    const Values whole = tile.load(reduced);
    if (step == Step::kExponential)
      return Values::of([&](int i)
                            REDUCE_INLINE_LAMBDA { return exp_of_nonpositive(own[i] - whole[i]); });
    if (step == Step::kShare)
      return Values::of([&](int i) REDUCE_INLINE_LAMBDA { return own[i] / whole[i]; });
    const Values share = tile.load(shares);
    return Values::of([&](int i) REDUCE_INLINE_LAMBDA { return share[i] * (own[i] - whole[i]); });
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
