// Runs the steps of a VoxelAccumulator.
#include "cuda/device/launch.cuh"

namespace reduce::cuda {
namespace {

// Neighbouring threads take neighbouring columns of the same items.
struct ItemsOfThread {
  RowRange items;
  int64_t column;
};

struct ItemGrid {
  FastDivisor<int64_t> columns;
  int64_t items;
  int64_t per_thread;

  LaunchShape shape() const { return one_thread_each(ceil_div(items, per_thread) * columns.value); }

  REDUCE_DEVICE ItemsOfThread of_thread() const {
    const int64_t first = columns.quotient(thread_in_grid()) * per_thread;
    return {{first, min(items, first + per_thread)}, columns.remainder(thread_in_grid())};
  }
};

template <class Step>
int64_t items_per_thread(const Step& step, int64_t items) {
  if constexpr (std::is_same_v<Step, AddChunk>) {
    return std::clamp(items / max<int64_t>(step.table.rows, 1) / kWarp, VoxelPolicy::kRowsPerThread,
                      VoxelPolicy::kMaxRowsPerThread);
  }
  return std::is_same_v<Step, MarkWords> ? VoxelPolicy::kRowsPerThread : 1;
}

template <class Step>
__global__ void run_on_cells(const __grid_constant__ Step step, int64_t items) {
  if (thread_in_grid() < items) step(thread_in_grid());
}

template <class Step>
__global__ void run_on_columns(const __grid_constant__ Step step, ItemGrid grid) {
  const auto [items, column] = grid.of_thread();
  if (items.size() > 0) step(items.begin, column, min(column + 1, step.columns()));
}

// The values of a column touch the same few words, so a thread marks each of those just once.
template <>
__global__ void run_on_columns(const __grid_constant__ MarkWords step, ItemGrid grid) {
  const ItemsOfThread work = grid.of_thread();
  const int64_t first_word = work.column * kSuperaccumulatorWords;
  unsigned __int128 touched = 0;
#pragma unroll 1
  for (int64_t row = work.items.begin; row < work.items.end; ++row) {
    const bool is_kept = step.chunk.voxels[row] >= 0;
    step.chunk.for_each_amount(row, work.column, work.column + 1,
                               [&](int64_t number, int64_t amount) {
                                 touched |= static_cast<unsigned __int128>(is_kept && amount != 0)
                                            << (number - first_word);
                               });
  }
#pragma unroll 1
  for (uint8_t* marks = step.marks + first_word; touched != 0; touched >>= kWarp, marks += kWarp) {
    for (auto bits = static_cast<unsigned>(touched); bits != 0;) {
      uint8_t* mark = marks + pop_lane(bits);
      if (*mark == 0) *mark = 1;
    }
  }
}

// A thread takes rows in the order of their voxels, and holds back what they add to the last few
// words. So a voxel with many points gets few atomics, which would queue on its words.
template <>
__global__ void run_on_columns(const __grid_constant__ AddChunk step, ItemGrid grid) {
  constexpr int kHeld = 4;
  __shared__ int64_t amounts[kHeld][kSimpleThreads];
  __shared__ int64_t numbers[kHeld][kSimpleThreads];
  const ItemsOfThread work = grid.of_thread();
  int64_t voxel = -1;
  int64_t count = 0;
  const auto release = [&](int64_t k) {
    const int64_t amount = std::exchange(amounts[k][threadIdx.x], 0);
    if (amount != 0) add_to_word(step.table, voxel, numbers[k][threadIdx.x], amount);
  };
#pragma unroll
  for (int k = 0; k < kHeld; ++k) amounts[k][threadIdx.x] = numbers[k][threadIdx.x] = 0;
  // The turn after the last item releases what the last voxel holds.
#pragma unroll 1
  for (int64_t item = work.items.begin; item <= work.items.end; ++item) {
    const int64_t row = item < min(work.items.end, step.kept) ? step.order[item] : -1;
    const int64_t next = 0 <= row && row < grid.items ? step.chunk.voxels[row] : -1;
    if (next != voxel && count > 0) {
      if (work.column == 0) add_to_word(step.table.count(voxel), count);
#pragma unroll
      for (int k = 0; k < kHeld; ++k) release(k);
      count = 0;
    }
    voxel = next;
    if (!step.table.has_row(voxel)) continue;
    ++count;
    step.chunk.for_each_amount(row, work.column, work.column + 1,
                               [&](int64_t number, int64_t amount) {
                                 const int64_t k = number & (kHeld - 1);
                                 if (amount == 0) return;
                                 if (numbers[k][threadIdx.x] != number) release(k);
                                 numbers[k][threadIdx.x] = number;
                                 amounts[k][threadIdx.x] += amount;
                               });
  }
}

// The few threads that need a superaccumulator take turns at that of their warp.
template <>
__global__ void run_on_columns(const __grid_constant__ RoundMeans step, ItemGrid grid) {
  __shared__ int64_t work[kSimpleThreads / kWarp][kExactWorkWords];
  const auto [items, column] = grid.of_thread();
  const bool is_undecided = items.size() > 0 && !step.try_estimate(items.begin, column);
  for (unsigned waiting = __ballot_sync(kWholeWarp, is_undecided); waiting != 0; __syncwarp()) {
    if (pop_lane(waiting) == lane_in_warp())
      step.store_exactly(items.begin, column, work[threadIdx.x / kWarp]);
  }
}

}  // namespace

void CudaBackend::for_each(int64_t items, const TableStep& any_step) {
  std::visit(
      [&]<class Step>(const Step& step) {
        if constexpr (std::is_invocable_v<Step, int64_t>) {
          launch(context_, run_on_cells<Step>, one_thread_each(items), step, items);
        } else if (step.columns() > 0 || std::is_same_v<Step, AddSums>) {
          // An item of AddSums with no column still has a count to add.
          const int64_t columns = max<int64_t>(step.columns(), 1);
          const ItemGrid grid{FastDivisor<int64_t>(columns), items, items_per_thread(step, items)};
          launch(context_, run_on_columns<Step>, grid.shape(), step, grid);
        }
      },
      any_step);
}

}  // namespace reduce::cuda
