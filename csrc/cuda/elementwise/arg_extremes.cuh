// Marks the arg-extremes in a job's bits of ties.
#pragma once

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// `keys` are those of one tile of one group, so no other thread writes the same bytes. `Key` is
// unsigned, and is all ones in a column with no arg-extreme.
template <class Key>
REDUCE_DEVICE void mark_arg_extremes(const ArgExtremes& arg_extremes, int64_t tiles_per_row,
                                     int64_t tile, const Key (&keys)[kTiesPerByte]) {
  if (arg_extremes.bits == nullptr) return;
#pragma unroll
  for (int k = 0; k < kTiesPerByte; ++k) {
    unsigned byte = 0;
#pragma unroll
    for (int other = 0; other < kTiesPerByte; ++other)
      byte |= keys[other] == keys[k] ? 1U << other : 0U;
    // If a row is the arg-extreme of several columns, the first of them writes the row's byte.
    if (keys[k] != ~Key{0} && (byte & ((1U << k) - 1)) == 0)
      arg_extremes.bits[arg_extremes.number_of(keys[k]) * tiles_per_row + tile] =
          static_cast<uint8_t>(byte);
  }
}

}  // namespace reduce::cuda
