// The kernels of `eigh`, and of the last step of `normals`. A thread takes one matrix.
#include "cuda/device/launch.cuh"

namespace reduce::cuda {
namespace {

// A block's results are adjacent, so they pass through shared memory to be stored in whole lines.
template <class T>
__global__ void __launch_bounds__(kSimpleThreads)
    solve_matrices(const __grid_constant__ Eigh eigh) {
  using Word = StoredBitsOf<T>;
  __shared__ Word values[kSimpleThreads * kMaxEighColumns];
  __shared__ Word vectors[kSimpleThreads * kMaxEighColumns * kMaxEighColumns];
  const int entries = eigh.columns * eigh.columns;
  if (thread_in_grid() < eigh.count) {
    eigh.solve<T>(thread_in_grid(), values + threadIdx.x * eigh.columns,
                  vectors + threadIdx.x * entries);
  }
  __syncthreads();
  const int64_t first = int64_t{blockIdx.x} * kSimpleThreads;
  const auto count = static_cast<int>(min<int64_t>(kSimpleThreads, eigh.count - first));
  const auto store = [&](void* results, const Word* staged, int words_each) {
    Word* target = static_cast<Word*>(results) + first * words_each;
    for (int i = thread_in_block(); i < count * words_each; i += kSimpleThreads)
      target[i] = staged[i];
  };
  store(eigh.values, values, eigh.columns);
  store(eigh.vectors, vectors, entries);
}

__global__ void store_normals(const __grid_constant__ Normals normals) {
  if (thread_in_grid() < normals.slots) normals.store(static_cast<int>(thread_in_grid()));
}

}  // namespace

void CudaBackend::eigh(const Eigh& eigh) {
  with_float_type(eigh.matrices.dtype, [&]<class T>(T /*zero*/) {
    launch(context_, solve_matrices<T>, one_thread_each(eigh.count), eigh);
  });
}

void CudaBackend::normals(const Normals& normals) {
  launch(context_, store_normals, one_thread_each(normals.slots), normals);
}

}  // namespace reduce::cuda
