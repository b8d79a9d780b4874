// Connects the CUDA backend to torch's device guard, current stream and caching allocator.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/CallOnce.h>

#include "cuda/backend.h"
#include "ops/devices.h"

namespace reduce::ops {

// Each call allocates new scratch memory. A workspace kept per stream would be shared by all graphs
// captured on that stream, and those graphs may be replayed concurrently.
void run_on_cuda(c10::Device device, BackendTask task) {
  namespace allocator = c10::cuda::CUDACachingAllocator;
  const c10::cuda::CUDAGuard guard(device);
  static std::array<std::pair<c10::once_flag, cuda::DeviceInfo>, C10_COMPILE_TIME_MAX_GPUS> cards;
  auto& card = cards.at(device.index());
  c10::call_once(card.first, [&] { card.second = cuda::describe_device(device.index()); });
  cuda::CudaBackend backend(c10::cuda::getCurrentCUDAStream(device.index()), card.second,
                            {allocator::raw_alloc_with_stream, allocator::raw_delete});
  task(backend);
}

bool is_capturing(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

}  // namespace reduce::ops
