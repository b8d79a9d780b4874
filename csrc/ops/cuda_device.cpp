// The torch side of CUDA: its device guard, current stream and caching allocator.
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include "cuda/backend.h"
#include "ops/devices.h"

namespace reduce::ops {

// Scratch is taken anew for each call. A workspace kept per stream would be shared by all graphs
// captured on that stream, which may then be replayed at once.
void run_on_cuda(c10::Device device, BackendTask task) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  const c10::cuda::CUDAGuard guard(device);
  const cudaDeviceProp& card = *at::cuda::getDeviceProperties(device.index());
  const cuda::DeviceInfo info{.capability = 10 * card.major + card.minor,
                              .multiprocessors = card.multiProcessorCount,
                              .threads_per_sm = card.maxThreadsPerMultiProcessor,
                              .shared_bytes_per_sm = card.sharedMemPerMultiprocessor,
                              .reserved_bytes_per_block = card.reservedSharedMemPerBlock,
                              .l2_bytes = card.l2CacheSize};
  cuda::CudaBackend backend({c10::cuda::getCurrentCUDAStream(device.index()),
                             info,
                             {allocator::raw_alloc_with_stream, allocator::raw_delete}});
  task(backend);
}

bool is_capturing(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace reduce::ops
