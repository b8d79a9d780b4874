// A whole block finds the bits of a float64 sum that adds its terms one after another. One warp
// adds, while the others load the next terms. No term may be negative, so the running sum only
// rises, and seldom enters a new binade. That lets the lanes add at the same time:
//
// 1. Within a binade, all sums are whole numbers of one ulp. Adding a term raises the sum by the
//    term rounded to whole ulps, and a halfway case goes to the even sum. So how far some terms
//    raise a sum depends only on whether that sum is even or odd.
// 2. Each lane finds both rises for its own terms, by adding them to the lowest even number and the
//    lowest odd number of the binade. Such pairs of rises compose, so a scan gives each lane the
//    running sum at its first term.
// 3. That holds up to the first lane whose terms take the sum out of the binade. That lane's terms
//    are added to its running sum, and the later lanes start again from there.
#pragma once

#include <cub/util_ptx.cuh>

#include "cuda/device/launch.cuh"

namespace reduce::cuda {

// Stands for the number of columns of a row that the whole block measures. See DistanceKey.
class ColumnsOfBlock {
 public:
  static constexpr int kThreads = CenterPolicy::kWideRowThreads;

  REDUCE_DEVICE explicit ColumnsOfBlock(int64_t count) : count_(count) {}

  // Every thread gets the sum of `term(c)` over the columns, in rising order.
  template <class Term>
  REDUCE_DEVICE double sum_in_order(const Term& term) const {
    __shared__ double whole_sum;
    const int place = thread_in_block() - kWarp;  // among the threads that load
    double sum = 0;
#pragma unroll 1
    for (int64_t first = 0; first < count_; first += kStaged) {
      const auto staged = static_cast<int>(min<int64_t>(count_ - first, kStaged));
      Pack<double, kLoads> loaded{};
      if (place >= 0)
        loaded = loaded.of(
            [&](int k) { return term(first + min(k * kLoadingThreads + place, staged - 1)); });
      __syncthreads();
#pragma unroll
      for (int k = 0; k < kLoads; ++k) {
        if (place >= 0) terms()[k * kLoadingThreads + place] = loaded[k];
      }
      __syncthreads();
      if (place < 0) sum = add_staged(sum, staged);
    }
    if (threadIdx.x == 0) whole_sum = sum;
    __syncthreads();
    return whole_sum;
  }

 private:
  static constexpr int kLoads = 8;
  static constexpr int kLoadingThreads = kThreads - kWarp;
  static constexpr int kStaged = kLoads * kLoadingThreads;
  static constexpr uint64_t kUlpsInBinade = uint64_t{1} << (DBL_MANT_DIG - 1);

  // By how many ulps some terms raise an even sum, and an odd one.
  struct Rises {
    uint64_t of_even;
    uint64_t of_odd;

    REDUCE_DEVICE uint64_t applied_to(uint64_t bits) const {
      return bits + ((bits & 1) == 0 ? of_even : of_odd);
    }

    REDUCE_DEVICE Rises after(Rises earlier) const {
      return {applied_to(earlier.of_even), applied_to(earlier.of_odd + 1) - 1};
    }
  };

  static REDUCE_DEVICE double* terms() {
    __shared__ double staged[kStaged];
    return staged;
  }

  static REDUCE_DEVICE uint64_t bits_of(double sum) { return std::bit_cast<uint64_t>(sum); }

  static __device__ __noinline__ double add_staged(double sum, int staged) {
    // With an odd number of terms for each lane, the lanes read different banks.
    const int per_lane = (staged + kWarp - 1) / kWarp | 1;
    int begin = lane_in_warp() * per_lane;
    const int end = min(begin + per_lane, staged);
#pragma unroll 1
    while (is_finite(sum)) {
      const uint64_t lowest = bits_of(sum) / kUlpsInBinade * kUlpsInBinade;
      const uint64_t limit = lowest + kUlpsInBinade;
      auto even = std::bit_cast<double>(lowest);
      auto odd = std::bit_cast<double>(lowest + 1);
#pragma unroll 8
      for (int k = begin; k < end; ++k) {
        even += terms()[k];
        odd += terms()[k];
      }
      // Any rise of a whole binade leaves the binade, so this limit only prevents an overflow.
      Rises rises{min(bits_of(even) - lowest, +kUlpsInBinade),
                  min(bits_of(odd) - lowest - 1, +kUlpsInBinade)};
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const Rises earlier = cub::ShuffleUp<kWarp>(rises, distance, 0, kWholeWarp);
        if (lane_in_warp() >= distance) rises = rises.after(earlier);
      }
      const uint64_t after = rises.applied_to(bits_of(sum));
      const int inside = __popc(__ballot_sync(kWholeWarp, after < limit));
      if (inside > 0) sum = std::bit_cast<double>(__shfl_sync(kWholeWarp, after, inside - 1));
      if (inside == kWarp) return sum;
#pragma unroll 8
      for (int k = inside * per_lane; k < min((inside + 1) * per_lane, staged); ++k)
        sum += terms()[k];
      if (lane_in_warp() <= inside) begin = end;
    }
    // An infinite sum can still become a NaN.
    for (int k = begin; k < end; ++k) sum += terms()[k];
    return __any_sync(kWholeWarp, is_nan(sum)) != 0 ? NAN : sum;
  }

  int64_t count_;
};

}  // namespace reduce::cuda
