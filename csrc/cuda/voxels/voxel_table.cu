// Runs the steps of a VoxelAccumulator.
#include "cuda/load/terms.cuh"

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
int64_t items_per_thread(const Context& context, const Step& step, int64_t items) {
  if (std::is_base_of_v<ChosenVoxels, Step>) return 1;
  const int64_t resident = context.multiprocessors() * context.device().threads_per_sm;
  int64_t wanted = items * step.columns() / (kMaxWaves * resident);
  if constexpr (std::is_same_v<Step, AddChunk>)
    wanted = max(wanted, items / max<int64_t>(step.table.rows, 1) / kWarp);
  constexpr int64_t kStep = VoxelPolicy::kRowsPerStep;
  return std::clamp(wanted, kStep, VoxelPolicy::kMaxRowsPerThread) / kStep * kStep;
}

// Calls `visit(voxel, value)` for each of the thread's rows, which `order` lists if it is given.
template <class Visit>
REDUCE_DEVICE void for_each_value(const ChunkRows& chunk, ItemsOfThread work, const Gather& order,
                                  const Visit& visit) {
  constexpr int kRows = VoxelPolicy::kRowsPerStep;
  const bool is_feature = work.column >= chunk.widths[0];
  Operand array = is_feature ? chunk.arrays[1] : chunk.arrays[0];
  array.gather = order;
  const Operand voxels{{chunk.voxels, DType::kInt64, 1}, 0, order};
  const Columns<1> values(array, 0, {work.column - (is_feature ? chunk.widths[0] : 0)});
#pragma unroll 1
  for (RowStep<kRows> step({work.items, 1}); step.has(0); step.advance()) {
    int64_t voxel[kRows];
    double value[kRows];
    step.gather(voxels, chunk.voxels, [&](int i, const int64_t* entry) { voxel[i] = *entry; });
    values.read_doubles(step, [&](int i, int /*k*/, double loaded) { value[i] = loaded; });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (step.has(i) && voxel[i] >= 0) visit(voxel[i], value[i]);
    }
  }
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

// The values of a column touch the same few words, so a thread seldom has a new one to mark.
template <>
__global__ void run_on_columns(const __grid_constant__ MarkWords step, ItemGrid grid) {
  const ItemsOfThread work = grid.of_thread();
  uint8_t* marks = step.marks + work.column * kSuperaccumulatorWords;
  // The word that was last marked by each of a value's three amounts.
  int marked[3] = {-1, -1, -1};
  for_each_value(step.chunk, work, {}, [&](int64_t /*voxel*/, double value) {
    ChunkRows::split(value, [&](int digit, int word, int64_t amount) {
      if (amount == 0 || word == marked[digit]) return;
      marked[digit] = word;
      if (marks[word] == 0) marks[word] = 1;
    });
  });
}

// A thread takes rows in the order of their voxels, and holds back what they add to the last few
// words. So a voxel with many points gets few atomics, which would queue on its words.
template <>
__global__ void run_on_columns(const __grid_constant__ AddChunk step, ItemGrid grid) {
  constexpr int kHeld = 4;
  __shared__ int64_t amounts[kHeld][kSimpleThreads];
  __shared__ int words[kHeld][kSimpleThreads];
  ItemsOfThread work = grid.of_thread();
  work.items.end = min(work.items.end, step.kept);
  int64_t voxel = -1;
  int count = 0;
  const auto release = [&](int k) {
    const int64_t amount = std::exchange(amounts[k][threadIdx.x], 0);
    if (amount != 0)
      add_to_word(step.table, voxel, work.column * kSuperaccumulatorWords + words[k][threadIdx.x],
                  amount);
  };
  const auto release_voxel = [&] {
    if (count == 0) return;
    if (work.column == 0) add_to_word(step.table.count(voxel), count);
    count = 0;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) release(k);
  };
#pragma unroll
  for (int k = 0; k < kHeld; ++k) amounts[k][threadIdx.x] = words[k][threadIdx.x] = 0;
  const Gather order{{step.order}, grid.items};
  for_each_value(step.chunk, work, order, [&](int64_t next, double value) {
    if (!step.table.has_row(next)) return;
    if (next != voxel) release_voxel();
    voxel = next;
    ++count;
    ChunkRows::split(value, [&](int /*digit*/, int word, int64_t amount) {
      const int k = word & (kHeld - 1);
      if (amount == 0) return;
      if (words[k][threadIdx.x] != word) release(k);
      words[k][threadIdx.x] = word;
      amounts[k][threadIdx.x] += amount;
    });
  });
  release_voxel();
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
          const ItemGrid grid{FastDivisor<int64_t>(columns), items,
                              items_per_thread(context_, step, items)};
          launch(context_, run_on_columns<Step>, grid.shape(), step, grid);
        }
      },
      any_step);
}

}  // namespace reduce::cuda
