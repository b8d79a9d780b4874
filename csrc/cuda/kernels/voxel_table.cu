// Runs the steps of a VoxelAccumulator.
#include "cuda/launch.cuh"

namespace reduce::cuda {
namespace {

template <class Step>
__global__ void run_step(const __grid_constant__ Step step, int64_t items) {
  if (thread_in_grid() < items) step(thread_in_grid());
}

}  // namespace

void CudaBackend::for_each(int64_t items, const TableStep& step) {
  std::visit(
      [&]<class Step>(const Step& own) {
        launch(context_, run_step<Step>, one_thread_each(items), own, items);
      },
      step);
}

}  // namespace reduce::cuda
