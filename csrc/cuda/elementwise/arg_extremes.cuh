// From the arg-extremes' keys to the results.
#pragma once

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// For the columns of byte `unit` of a group's ties, which no other thread writes. `Key` is
// unsigned, with all ones for none.
template <class Key>
REDUCE_DEVICE void mark_arg_extremes(const ArgExtremes& arg_extremes, int64_t units, int64_t unit,
                                     const Key (&keys)[kTiesPerByte]) {
  if (arg_extremes.bits == nullptr) return;
#pragma unroll
  for (int k = 0; k < kTiesPerByte; ++k) {
    unsigned byte = 0;
#pragma unroll
    for (int other = 0; other < kTiesPerByte; ++other)
      byte |= keys[other] == keys[k] ? 1U << other : 0U;
    // The first column that a row wins writes its byte.
    if (keys[k] != ~Key{0} && (byte & ((1U << k) - 1)) == 0)
      arg_extremes.bits[arg_extremes.number_of(keys[k]) * units + unit] =
          static_cast<uint8_t>(byte);
  }
}

}  // namespace reduce::cuda
