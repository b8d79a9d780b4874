// A stable merge sort of a search's entries. A block sorts a tile in shared memory, and each
// further launch merges pairs of sorted runs. Threads and blocks find their shares of a merge by a
// search along its diagonals, which is known as merge path.
//
// CUB's DeviceMergeSort would do, but in CUDA 13.0 it always asks for dependent launches, and waits
// for them only in code built for sm_90 or later. Older PTX on a newer card would therefore race.
#pragma once

#include "cuda/device/launch.cuh"
#include "cuda/neighborhoods/z_order.cuh"

namespace reduce::cuda {

inline constexpr int kSortedEach = NeighborPolicy::kSortedPerThread;
inline constexpr int kSortTile = kSortedEach * NeighborPolicy::kThreads;

// Two sorted runs of one array. Of equal entries, those of the first run come first.
//
// The order is an argument of the methods, and must not become a field. If `entries` is in shared
// memory, nvcc 13.0 takes a second pointer in this struct for a shared one too, and so misreads
// `batch`.
template <class Real>
struct Merge {
  const Entry<Real>* entries;
  Range first;
  Range second;

  // The merge of the two adjacent runs of `width` that hold `place`, in an array of `size`.
  static REDUCE_DEVICE Merge around(const Entry<Real>* entries, int size, int width, int place) {
    const int begin = place & -width & ~width;
    const int middle = begin + min(width, size - begin);
    return {entries, {begin, middle}, {middle, middle + min(width, size - middle)}};
  }

  // Of the merge's first `count` results, some number come from the first run. This is its range.
  REDUCE_DEVICE Range possible_shares(int count) const {
    return {max(count - second.size(), 0), min(count, first.size())};
  }

  // Whether that number is above `share`.
  REDUCE_DEVICE bool share_exceeds(int count, int share, const ByCloudAndCurve& is_before) const {
    return !is_before(entries[second.begin + (count - 1 - share)], entries[first.begin + share]);
  }

  // Finds that number with all lanes of a warp, which takes a fifth of the trips to memory.
  REDUCE_DEVICE int share_by_warp(int count, const ByCloudAndCurve& is_before) const {
    Range range = possible_shares(count);
    while (!range.is_empty()) {
      const auto step = static_cast<int>(ceil_div(range.size(), kWarp));
      const int probe = range.begin + lane_in_warp() * step;
      const int exceeded = __popc(
          __ballot_sync(kWholeWarp, probe < range.end && share_exceeds(count, probe, is_before)));
      range = {range.begin + (exceeded == 0 ? 0 : (exceeded - 1) * step + 1),
               min(range.begin + exceeded * step, range.end)};
    }
    return range.begin;
  }

  // Gives a thread the results from number `count` on, as far as there are any.
  REDUCE_DEVICE void take(int count, const ByCloudAndCurve& is_before,
                          Entry<Real> (&results)[kSortedEach]) const {
    const int share = possible_shares(count).partition_point(
        [&](int guess) { return share_exceeds(count, guess, is_before); });
    int a = first.begin + share;
    int b = second.begin + (count - share);
#pragma unroll
    for (Entry<Real>& result : results) {
      if (a == first.end && b == second.end) return;
      const bool takes_second =
          a == first.end || (b < second.end && is_before(entries[b], entries[a]));
      result = entries[takes_second ? b++ : a++];
    }
  }
};

// Puts each thread's entries in its place in the tile. All threads of the block call this together.
template <class Real>
REDUCE_DEVICE void put_in_tile(Entry<Real>* tile, const Entry<Real> (&mine)[kSortedEach]) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSortedEach; ++i) tile[threadIdx.x * kSortedEach + i] = mine[i];
  __syncthreads();
}

template <class Real>
REDUCE_DEVICE void store_tile(const Entry<Real>* tile, int size, Entry<Real>* results) {
  for (int i = thread_in_block(); i < size; i += NeighborPolicy::kThreads) results[i] = tile[i];
}

template <class Real>
__global__ void __launch_bounds__(NeighborPolicy::kThreads)
    sort_tiles(const __grid_constant__ PointSet points, Entry<Real>* sorted) {
  __shared__ Entry<Real> tile[kSortTile];
  const int begin = static_cast<int>(blockIdx.x) * kSortTile;
  const int size = min(kSortTile, points.size() - begin);
#pragma unroll 1
  for (int i = thread_in_block(); i < size; i += NeighborPolicy::kThreads)
    tile[i] = points.entry<Real>(begin + i);
  __syncthreads();

  // Each thread first sorts its own entries by insertion.
  const ByCloudAndCurve is_before{points.clouds};
  const int place = thread_in_block() * kSortedEach;
  for (int next = place + 1; next < min(place + kSortedEach, size); ++next) {
    const Entry<Real> entry = tile[next];
    int gap = next;
    for (; gap > place && is_before(entry, tile[gap - 1]); --gap) tile[gap] = tile[gap - 1];
    tile[gap] = entry;
  }
  __syncthreads();
#pragma unroll 1
  for (int width = kSortedEach; width < size; width *= 2) {
    Entry<Real> mine[kSortedEach] = {};
    if (place < size) {
      const auto merge = Merge<Real>::around(tile, size, width, place);
      merge.take(place - merge.first.begin, is_before, mine);
    }
    put_in_tile(tile, mine);
  }
  store_tile(tile, size, sorted + begin);
}

// A block makes one tile of the results of merging runs of `width`.
template <class Real>
__global__ void __launch_bounds__(NeighborPolicy::kThreads)
    merge_runs(const Entry<Real>* runs, int width, CloudNumbers clouds, Entry<Real>* merged) {
  __shared__ Entry<Real> tile[kSortTile];
  __shared__ int shares[2];  // of the first run, before the tile and up to its end
  const int begin = static_cast<int>(blockIdx.x) * kSortTile;
  const int size = min(kSortTile, clouds.rows - begin);
  const auto whole = Merge<Real>::around(runs, clouds.rows, width, begin);
  const int earlier = begin - whole.first.begin;
  if (const int warp = thread_in_block() / kWarp; warp < 2) {
    const int share = whole.share_by_warp(earlier + warp * size, {clouds});
    if (lane_in_warp() == 0) shares[warp] = share;
  }
  __syncthreads();

  const int from_first = shares[1] - shares[0];
  const Entry<Real>* first = runs + whole.first.begin + shares[0];
  const Entry<Real>* second = runs + whole.second.begin + (earlier - shares[0]);
#pragma unroll
  for (int step = 0; step < kSortedEach; ++step) {
    const int i = step * NeighborPolicy::kThreads + thread_in_block();
    if (i < size) tile[i] = *(i < from_first ? first + i : second + (i - from_first));
  }
  __syncthreads();
  Entry<Real> mine[kSortedEach] = {};
  if (const int place = thread_in_block() * kSortedEach; place < size)
    Merge<Real>{tile, {0, from_first}, {from_first, size}}.take(place, {clouds}, mine);
  put_in_tile(tile, mine);
  store_tile(tile, size, merged + begin);
}

// The entries of the points by cloud, then along the curve, and then by row.
template <class Real>
Entry<Real>* sorted_entries(Context& context, const PointSet& points) {
  auto* entries = context.scratch<Entry<Real>>(points.size());
  auto* spare = context.scratch<Entry<Real>>(points.size());
  const LaunchShape shape{ceil_div(points.size(), kSortTile), NeighborPolicy::kThreads};
  launch(context, sort_tiles<Real>, shape, points, entries);
  for (int64_t width = kSortTile; width < points.size(); width *= 2) {
    launch(context, merge_runs<Real>, shape, entries, static_cast<int>(width), points.clouds,
           spare);
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace reduce::cuda
