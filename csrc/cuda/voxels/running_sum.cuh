#pragma once

#include <cub/device/device_scan.cuh>

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// Replaces each number with the sum of all up to it. CUDA 12's CUB counts items in an int, so a
// long list goes in pieces, each starting on the last sum of the one before.
template <class T>
void running_sum(Context& context, T* numbers, int64_t count) {
  constexpr int64_t kPiece = int64_t{1} << 30;
  for (int64_t first = 0; first < count; first += kPiece - 1) {
    const auto items = static_cast<int>(min(kPiece, count - first));
    run_cub(context, [&](void* scratch, size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(scratch, bytes, numbers + first, items,
                                           context.stream());
    });
  }
}

}  // namespace reduce::cuda
