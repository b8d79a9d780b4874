// What the kernels that sort rows, by voxel or by group, have in common.
#pragma once

#include <cub/util_type.cuh>

#include "cuda/device/thread_group.cuh"

namespace reduce::cuda {

// CUB's calls first report the scratch they need, and run when given it.
template <class Call>
void run_cub(Context& context, const Call& call) {
  size_t bytes = 0;
  check(call(nullptr, bytes));
  check(call(context.scratch<char>(static_cast<int64_t>(bytes)), bytes));
}

// Sorts by the lowest `bits` of the keys. CUB's sort is slow to compile, so only group.cu defines
// this, for the types that with_sort_types() gives.
template <class Key, class Row>
void sort_stably(Context& context, cub::DoubleBuffer<Key>& keys, cub::DoubleBuffer<Row>& rows,
                 int64_t count, int bits);

template <class T>
T read_back(const Context& context, const T* on_device) {
  T value;
  check(cudaMemcpyAsync(&value, on_device, sizeof(T), cudaMemcpyDeviceToHost, context.stream()));
  check(cudaStreamSynchronize(context.stream()));
  return value;
}

// Adds each row `row_of(i)` that is not past the last. All the loads are in flight together.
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

// Gives thread 0 the block's bounding box. The launch needs box_merging_bytes() of shared memory.
REDUCE_DEVICE void merge_in_block(BoundingBox& box) {
  ThreadGroup{bit_width(blockDim.x) - 1}.merge(box);
}

constexpr size_t box_merging_bytes(int threads) { return threads / kWarp * sizeof(BoundingBox); }

}  // namespace reduce::cuda
