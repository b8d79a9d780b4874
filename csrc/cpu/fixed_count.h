#pragma once

#include <type_traits>

#include "exact/portability.h"

namespace reduce::cpu {

// Calls `function(count)`, with a constant for the widths of scalars and points, whose loops then
// unroll.
template <class Count, class Function>
REDUCE_INLINE auto with_fixed_count(Count count, const Function& function) {
  if (count == 1) return function(std::integral_constant<int, 1>{});
  if (count == 3) return function(std::integral_constant<int, 3>{});
  if (count == 4) return function(std::integral_constant<int, 4>{});
  return function(count);
}

}  // namespace reduce::cpu
