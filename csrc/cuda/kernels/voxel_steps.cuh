// What the voxel kernels for small and large clouds share.
#pragma once

#include "cuda/launch.cuh"

namespace reduce::cuda {

template <class T>
T read_back(const Context& context, const T* on_device) {
  T value;
  check(cudaMemcpyAsync(&value, on_device, sizeof(T), cudaMemcpyDeviceToHost, context.stream()));
  check(cudaStreamSynchronize(context.stream()));
  return value;
}

// Adds the rows `row_of(i)` that the grid has. Their loads go out together.
template <int kRows, class RowOf>
__device__ __forceinline__ void add_rows(const VoxelGrid& grid, BoundingBox& box,
                                         const RowOf& row_of) {
  VoxelPoint point[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) point[i] = grid.point(min<int64_t>(row_of(i), grid.rows - 1));
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (row_of(i) < grid.rows) box.add(grid, point[i]);
  }
}

// As merge_in_warp(), but left a loop: code that runs once takes as long as it takes to fetch.
__device__ __forceinline__ void merge_boxes(int lanes, BoundingBox& own) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2)
    own.merge(cub::ShuffleIndex<kWarp>(own, lane_in_warp() ^ distance, kWholeWarp));
}

// Leaves the block's bounding box with its first warp.
template <int kThreads>
__device__ __forceinline__ void merge_in_block(BoundingBox& own) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ __align__(8) char storage[kWarps * sizeof(BoundingBox)];
  auto* warps = reinterpret_cast<BoundingBox*>(storage);
  merge_boxes(kWarp, own);
  if (lane_in_warp() == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (thread_in_block() >= kWarp) return;
  own = warps[lane_in_warp() % kWarps];
  merge_boxes(kWarps, own);
}

}  // namespace reduce::cuda
