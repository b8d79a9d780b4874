#pragma once

#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cub/device/device_scan.cuh>

#include "cuda/launch.cuh"

namespace reduce::cuda {

template <class T, class Numbers>
struct PieceOf {
  Numbers numbers;
  const T* sums;
  int64_t first;

  REDUCE_INLINE T operator()(int64_t i) const {
    return i == 0 && first > 0 ? sums[first] : numbers[first + i];
  }
};

// Sets sums[i] to the sum of numbers[0] to numbers[i]; the two may be one array. CUDA 12's CUB
// counts items in an int, so a long list goes in pieces, each starting on the last sum of the one
// before.
template <class T, class Numbers>
void running_sum(Context& context, const Numbers& numbers, T* sums, int64_t count) {
  constexpr int64_t kPiece = int64_t{1} << 30;
  for (int64_t first = 0; first < count; first += kPiece - 1) {
    const auto items = static_cast<int>(smaller(kPiece, count - first));
    const auto piece = thrust::make_transform_iterator(thrust::counting_iterator<int>(0),
                                                       PieceOf<T, Numbers>{numbers, sums, first});
    run_cub(context, [&](void* scratch, size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(scratch, bytes, piece, sums + first, items,
                                           context.stream());
    });
  }
}

}  // namespace reduce::cuda
