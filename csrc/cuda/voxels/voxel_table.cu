// Runs the steps of a VoxelAccumulator.
#include "cuda/device/launch.cuh"

namespace reduce::cuda {
namespace {

// A thread takes this many adjacent columns of an item, which covers a point with no features.
constexpr int64_t kColumnsPerThread = 4;

template <class Step>
__global__ void run_on_cells(const __grid_constant__ Step step, int64_t items) {
  if (thread_in_grid() < items) step(thread_in_grid());
}

template <class Step>
__global__ void run_on_columns(const __grid_constant__ Step step, int64_t items, int64_t ranges) {
  const int64_t item = thread_in_grid() / ranges;
  const int64_t begin = thread_in_grid() % ranges * kColumnsPerThread;
  if (item < items) step(item, begin, min(begin + kColumnsPerThread, step.columns()));
}

__global__ void round_means(const __grid_constant__ RoundMeans step, int64_t items) {
  __shared__ int64_t work[kDividingThreads][kExactWorkWords];
  const int64_t item = thread_in_grid() / step.columns();
  const int64_t column = thread_in_grid() % step.columns();
  if (item < items) step(item, column, column + 1, work[threadIdx.x]);
}

}  // namespace

void CudaBackend::for_each(int64_t items, const TableStep& any_step) {
  std::visit(
      [&]<class Step>(const Step& step) {
        if constexpr (std::is_same_v<Step, RoundMeans>) {
          const int64_t blocks = ceil_div(items * step.columns(), kDividingThreads);
          launch(context_, round_means, {blocks, kDividingThreads}, step, items);
        } else if constexpr (std::is_invocable_v<Step, int64_t>) {
          launch(context_, run_on_cells<Step>, one_thread_each(items), step, items);
        } else {
          // An item with no column still has a count to add.
          const int64_t ranges = max<int64_t>(ceil_div(step.columns(), kColumnsPerThread), 1);
          launch(context_, run_on_columns<Step>, one_thread_each(items * ranges), step, items,
                 ranges);
        }
      },
      any_step);
}

}  // namespace reduce::cuda
