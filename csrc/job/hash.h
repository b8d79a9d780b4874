// The hash function of the library's hash tables.
#pragma once

#include "exact/portability.h"

namespace reduce {

// Every bit of the hash depends on every bit of `word`. The multiplier is 2^64 over the golden
// ratio. No operator's result and no stored format depends on a hash.
REDUCE_INLINE uint64_t mixed(uint64_t word) {
  for (int round = 0; round < 2; ++round) word = (word ^ word >> 32) * 0x9e3779b97f4a7c15U;
  return word ^ word >> 32;
}

}  // namespace reduce
