// What the voxel kernels for small and large clouds share.
#pragma once

#include "cuda/device/thread_group.cuh"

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
REDUCE_DEVICE void add_to_box(const VoxelGrid& grid, BoundingBox& box, const RowOf& row_of) {
  VoxelPoint point[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) point[i] = grid.point(min<int64_t>(row_of(i), grid.rows - 1));
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (row_of(i) < grid.rows) box.add(grid, point[i]);
  }
}

// Leaves the first thread with the bounding box of the block, which needs box_merging_bytes().
REDUCE_DEVICE void merge_in_block(BoundingBox& box) {
  ThreadGroup{bit_width(blockDim.x) - 1}.merge(box);
}

constexpr size_t box_merging_bytes(int threads) { return threads / kWarp * sizeof(BoundingBox); }

}  // namespace reduce::cuda
