// Turns the most common column counts into compile-time constants.
#pragma once

#include <type_traits>

#include "exact/portability.h"

namespace reduce::cpu {

// Calls `function(count)`. The widths of scalars and points (1, 3 and 4) are passed as constants,
// so that loops over the columns unroll.
template <class Count, class Function>
REDUCE_INLINE auto with_fixed_count(Count count, const Function& function) {
  if (count == 1) return function(std::integral_constant<int, 1>{});
  if (count == 3) return function(std::integral_constant<int, 3>{});
  if (count == 4) return function(std::integral_constant<int, 4>{});
  return function(count);
}

}  // namespace reduce::cpu
