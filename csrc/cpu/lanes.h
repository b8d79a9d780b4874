// A lane reduces one column of a block of rows. Many side by side make the vector loop.
#pragma once

#include <limits>

#include "exact/estimate.h"
#include "exact/extremes.h"

namespace reduce::cpu {

enum class InstructionSet : uint8_t { kPortable, kAvx2, kAvx512 };

// A lane's row of state stays in the L1 cache at this width.
inline constexpr int kMaxLanes = 256;
// More rows fold less often, but leave fewer bits for the range of the data.
inline constexpr int kLaneRows = 512;

// Adds up to kLaneRows terms in float64, and keeps what proves that no addition rounded.
template <class T>
struct SumLane {
  using Real = Widened<T>;
  static constexpr bool kNarrow = sizeof(T) < 8;
  // float16 spans 40 bits, so its sums are always exact.
  static constexpr bool kTracksRange = !std::is_same_v<T, Float16>;

  double head = 0;
  double tail = 0;     // float64 terms only: the sum of head's rounding errors
  Real magnitude = 0;  // the sum of |term|
  Real smallest = std::numeric_limits<Real>::infinity();  // just under the least |term| but 0

  REDUCE_INLINE void add(T element) {
    const Real term = widen(element);
    if constexpr (kNarrow) {
      head += term;
    } else {
      const Pair sum = two_sum(head, term);
      head = sum.high;
      tail += sum.low;
    }
    if constexpr (kTracksRange) {
      const Real size = std::fabs(term);
      magnitude += size;
      // Zero wraps around to a NaN, which the comparison passes over.
      const auto under = bit_cast<Real>(bit_cast<BitsOf<Real>>(size) - 1);
      smallest = under < smallest ? under : smallest;
    }
  }

  // Every term is a multiple of the smallest one's last bit. Sums of such multiples are exact
  // while they stay under 2^53 of them; `tail` stays under kLaneRows * 2^-53 * magnitude.
  REDUCE_INLINE bool is_exact() const {
    constexpr auto kExponentMask = static_cast<BitsOf<Real>>(format_of(kKindOf<Real>).infinity());
    const double leading_bit =
        larger(bit_cast<Real>(bit_cast<BitsOf<Real>>(smallest) & kExponentMask),
               std::numeric_limits<Real>::min());
    constexpr double kRoundingOfMagnitude = 1.001;
    constexpr double kFractionUnits = uint64_t{1} << format_of(kKindOf<T>).fraction_bits;
    constexpr double kRoom = (kNarrow ? 0x1p53 : 0x1p106) / kFractionUnits;
    return magnitude * (kRoundingOfMagnitude * (kNarrow ? 1 : kLaneRows)) < leading_bit * kRoom;
  }

  // False if the lane proves nothing; its terms must then be added one by one.
  template <class Sum>
  REDUCE_INLINE bool fold_into(Sum& sum) const {
    if (!is_exact() && !(kNarrow && !is_finite(head))) return false;
    sum.add(head);
    if constexpr (!kNarrow) sum.add(tail);
    return true;
  }

  struct Row {
    alignas(64) double head[kMaxLanes];
    alignas(64) double tail[kMaxLanes];
    alignas(64) Real magnitude[kMaxLanes];
    alignas(64) Real smallest[kMaxLanes];

    REDUCE_INLINE SumLane get(int lane) const {
      return {head[lane], kNarrow ? 0 : tail[lane], magnitude[lane], smallest[lane]};
    }

    REDUCE_INLINE void set(int lane, SumLane state) {
      head[lane] = state.head;
      if constexpr (!kNarrow) tail[lane] = state.tail;
      magnitude[lane] = state.magnitude;
      smallest[lane] = state.smallest;
    }
  };
};

template <class T>
struct ExtremesLane {
  using Key = BitsOf<Widened<T>>;

  Key inverted_lowest = 0;
  Key highest = 0;

  REDUCE_INLINE void add(T element) {
    const Key key = key_of(widen(element));
    inverted_lowest = larger<Key>(inverted_lowest, ~key);
    highest = larger(highest, key);
  }

  REDUCE_INLINE bool fold_into(Extremes<Key>& extremes) const {
    extremes.merge({inverted_lowest, highest});
    return true;
  }

  struct Row {
    alignas(64) Key inverted_lowest[kMaxLanes];
    alignas(64) Key highest[kMaxLanes];

    REDUCE_INLINE ExtremesLane get(int lane) const {
      return {inverted_lowest[lane], highest[lane]};
    }

    REDUCE_INLINE void set(int lane, ExtremesLane state) {
      inverted_lowest[lane] = state.inverted_lowest;
      highest[lane] = state.highest;
    }
  };
};

// Lane i takes data[row * stride + i] of each row.
template <class T>
struct LaneBlock {
  const T* data;
  int64_t rows;
  int width;
  int64_t stride;
  bool far;  // likely not in the cache
};

template <class Lane, class T>
void add_rows(InstructionSet set, typename Lane::Row& lanes, const LaneBlock<T>& block);

}  // namespace reduce::cpu
