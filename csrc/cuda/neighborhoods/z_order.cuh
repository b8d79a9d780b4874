// The order of points along a Z-order (Morton) curve, found by comparing their coordinates.
//
// A Morton key of fixed width would allow the radix sort that voxels use. But such a key has only
// 21 bits for an axis, so one far point, or clouds in different places, would put whole clouds into
// one cell. Comparing coordinates is exact at every scale, and needs no bounding box.
//
// The sort relies on this being a consistent order. It is, since it is the lexicographic order of
// one long string of bits for each point: the three signs, then the fixed-point bits of x, y and z
// in turn from the highest weight down to the normal range's lowest, then the remaining bits of x,
// of y and of z. The bits of a negative coordinate count inverted.
#pragma once

#include "exact/extremes.h"
#include "neighborhoods/search.h"

namespace reduce::cuda {

// A rank for the highest bit in which two coordinates differ, if both are written in fixed point
// with a sign. The rank is 0 for equal coordinates, and rises with the weight of that bit. All the
// bits below the normal range share one rank.
template <class Real>
REDUCE_DEVICE BitsOf<Real> rank_of_difference(Real a, Real b) {
  using Bits = BitsOf<Real>;
  constexpr Format kFormat = format_of(kDTypeOf<Real>);
  constexpr auto kExponent = static_cast<Bits>(kFormat.infinity());
  constexpr auto kSign = static_cast<Bits>(kFormat.sign(true));
  const Bits differing = std::bit_cast<Bits>(a) ^ std::bit_cast<Bits>(b);
  const Bits exponent = max(std::bit_cast<Bits>(a) & kExponent, std::bit_cast<Bits>(b) & kExponent);
  // With unequal exponents the bit is the leading one of the larger number. With equal exponents it
  // is the leading one of `fraction`, the number that the differing bits make at that exponent.
  const Real fraction = std::bit_cast<Real>(exponent | differing) - std::bit_cast<Real>(exponent);
  const Bits weight =
      (differing & kExponent) != 0 ? exponent : std::bit_cast<Bits>(fraction) & kExponent;
  return differing == 0 ? 0 : (differing & kSign) != 0 ? kSign : weight | 1;
}

inline constexpr unsigned kCoarserThanAnyPlane = 1 << 14;

// The coarsest of the planes between the curve's cells that separates two points. It is normal to
// the first axis with the highest differing bit.
template <class Real>
struct Separation {
  BitsOf<Real> rank = 0;
  int axis = 0;
  bool is_in_order = false;  // whether the curve passes `a` before `b`

  // A row that takes no part comes after all others, since key_of() puts its NaN last.
  REDUCE_DEVICE Separation(const Entry<Real>& a, const Entry<Real>& b) {
    Real first = 0;
    Real second = 0;
#pragma unroll
    for (int next = 0; next < kAxes; ++next) {
      const BitsOf<Real> next_rank = rank_of_difference(a.at[next], b.at[next]);
      first = next_rank > rank ? a.at[next] : first;
      second = next_rank > rank ? b.at[next] : second;
      axis = next_rank > rank ? next : axis;
      rank = max(rank, next_rank);
    }
    is_in_order = key_of(first) < key_of(second);
  }

  // A number under kCoarserThanAnyPlane that is the higher, the coarser the plane is.
  REDUCE_DEVICE unsigned coarseness() const {
    if (rank == 0) return 0;
    return static_cast<unsigned>(rank >> format_of(kDTypeOf<Real>).fraction_bits) * 4 + kAxes -
           axis;
  }
};

struct ByCloudAndCurve {
  CloudNumbers clouds;

  template <class Real>
  REDUCE_DEVICE bool operator()(const Entry<Real>& a, const Entry<Real>& b) const {
    if (!clouds.is_one_cloud()) {
      const int64_t first = clouds.of(a.row);
      const int64_t second = clouds.of(b.row);
      if (first != second) return first < second;
    }
    return Separation<Real>(a, b).is_in_order;
  }
};

}  // namespace reduce::cuda
