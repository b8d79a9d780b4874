// Sorts rows by voxel with CUB, and marks where each voxel starts.
#include "cuda/kernels/radix_sort.cuh"
#include "cuda/kernels/running_sum.cuh"

namespace reduce::cuda {
namespace {

template <class T>
T read_back(const Context& context, const T* on_device) {
  T value;
  check(cudaMemcpyAsync(&value, on_device, sizeof(T), cudaMemcpyDeviceToHost, context.stream()));
  check(cudaStreamSynchronize(context.stream()));
  return value;
}

__device__ void merge_atomically(Survey* into, const Survey& survey) {
  const auto word = [](uint64_t& value) { return reinterpret_cast<unsigned long long*>(&value); };
  const auto merge = [&](Extremes<uint64_t>& total, Extremes<uint64_t> own) {
    atomicMax(word(total.inverted_lowest), own.inverted_lowest);
    atomicMax(word(total.highest), own.highest);
  };
  atomicAdd(word(into->kept), survey.kept);
  merge(into->batch, survey.batch);
  for (int axis = 0; axis < kMaxDimensions; ++axis) merge(into->axis[axis], survey.axis[axis]);
}

// CUB's reduction in its place adds about 30 µs to a call on an H100.
__global__ void survey_points(const __grid_constant__ VoxelGrid grid, Survey* total) {
  __shared__ __align__(8) char storage[kSimpleThreads / kWarp * sizeof(Survey)];
  auto* warps = reinterpret_cast<Survey*>(storage);
  Survey own;
  for (int64_t row = thread_in_grid(); row < grid.rows; row += threads_in_grid())
    own.add(grid, row);
  merge_in_warp(kWarp, own);
  if (lane_in_warp() == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kSimpleThreads / kWarp; ++warp) own.merge(warps[warp]);
  merge_atomically(total, own);
  if (blockIdx.x == 0) total->read_origin(grid);
}

template <class Key, class Row>
__global__ void make_keys(const __grid_constant__ VoxelGrid grid,
                          const __grid_constant__ KeyWord word, bool first_sort, Key* keys,
                          Row* rows) {
  const int64_t place = thread_in_grid();
  if (place >= grid.rows) return;
  if (first_sort) rows[place] = static_cast<Row>(place);
  keys[place] = static_cast<Key>(word.key(grid, first_sort ? place : rows[place]));
}

// Marking inside the scan, through an iterator, adds about 6 µs to 120k points on an H100.
template <class Key, class Row>
__global__ void mark_starts(const __grid_constant__ VoxelGrid grid,
                            const __grid_constant__ SortedRows<Key, Row> sorted, int64_t kept,
                            Row* starts) {
  const int64_t place = thread_in_grid();
  if (place < kept) starts[place] = sorted.starts_voxel(grid, place) ? 1 : 0;
}

// `started` counts the voxels that start at or before each kept place.
template <class Key, class Row>
__global__ void write_voxels(const __grid_constant__ VoxelGrid grid,
                             const __grid_constant__ SortedRows<Key, Row> sorted, int64_t kept,
                             const Row* started, Voxels voxels) {
  const int64_t place = thread_in_grid();
  if (place >= kept) return;
  const bool starts = place == 0 || started[place - 1] != started[place];
  sorted.write(grid, kept, place, started[place] - 1, starts, voxels);
}

// Pass blockIdx.y writes one stretch of `inverse`.
template <class Row>
__global__ void write_inverse(const Row* rows, const Row* started, int64_t places, int64_t kept,
                              int64_t stretch, int64_t* inverse) {
  const int64_t first = int64_t{blockIdx.x} * kSimpleThreads * kScatteredPerThread + threadIdx.x;
  Row row[kScatteredPerThread];
  Row through[kScatteredPerThread];
#pragma unroll
  for (int i = 0; i < kScatteredPerThread; ++i) {
    const int64_t place = first + i * kSimpleThreads;
    row[i] = place < places ? __ldcs(rows + place) : -1;
    through[i] = place < kept ? __ldcs(started + place) : 0;
  }
#pragma unroll
  for (int i = 0; i < kScatteredPerThread; ++i) {
    if (row[i] >= blockIdx.y * stretch && row[i] < (blockIdx.y + 1) * stretch)
      inverse[row[i]] = through[i] - 1;
  }
}

template <class Key, class Row>
void sort_and_write(Context& context, const VoxelGrid& grid, const std::vector<KeyWord>& words,
                    int64_t kept, const VoxelAllocator& allocate) {
  const LaunchShape shape = one_thread_each(grid.rows);
  cub::DoubleBuffer<Key> keys(context.scratch<Key>(grid.rows), context.scratch<Key>(grid.rows));
  cub::DoubleBuffer<Row> rows(context.scratch<Row>(grid.rows), context.scratch<Row>(grid.rows));
  for (auto word = words.rbegin(); word != words.rend(); ++word) {
    launch(context, make_keys<Key, Row>, shape, grid, *word, word == words.rbegin(), keys.Current(),
           rows.Current());
    sort_stably(context, keys, rows, grid.rows, word->key_bits());
  }
  const SortedRows<Key, Row> sorted{keys.Current(), rows.Current(), words.front()};
  Row* started = rows.Alternate();
  launch(context, mark_starts<Key, Row>, shape, grid, sorted, kept, started);
  running_sum(context, started, kept);
  const Voxels voxels = allocate(read_back(context, started + kept - 1));
  launch(context, write_voxels<Key, Row>, shape, grid, sorted, kept, started, voxels);

  LaunchShape passes = one_thread_each(ceil_div(grid.rows, kScatteredPerThread));
  passes.blocks_y = ceil_div(grid.rows * int64_t{sizeof(int64_t)} * kInverseCacheDivisor,
                             context.device().l2_bytes);
  if (passes.blocks_y > kMaxInversePasses) passes.blocks_y = 1;
  launch(context, write_inverse<Row>, passes, sorted.rows, started, grid.rows, kept,
         ceil_div(grid.rows, passes.blocks_y), voxels.inverse);
}

}  // namespace

Survey CudaBackend::survey(const VoxelGrid& grid) {
  auto* total = cleared_scratch<Survey>(context_, 1);
  const int64_t wanted = ceil_div(grid.rows + 1, 4 * kSimpleThreads);
  launch(context_, survey_points, {smaller(wanted, 8 * context_.multiprocessors()), kSimpleThreads},
         grid, total);
  return read_back(context_, total);
}

void CudaBackend::voxelize(const VoxelGrid& grid, const std::vector<KeyWord>& words, int64_t kept,
                           const VoxelAllocator& allocate) {
  with_sort_types(grid, words, [&](auto key, auto row) {
    sort_and_write<decltype(key), decltype(row)>(context_, grid, words, kept, allocate);
  });
}

}  // namespace reduce::cuda
