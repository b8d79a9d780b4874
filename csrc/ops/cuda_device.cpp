// Connects the CUDA backend to torch's device guard, current stream and caching allocator.
//
// torch's c10/cuda headers include CUDA's own, which a machine that compiles only the binding may
// lack. So this file reaches all three through interfaces that need no CUDA header.
#include "ops/devices.h"

#ifdef REDUCE_WITH_CUDA

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>

// This function is part of torch's stable C interface, and returns 0 on success.
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace reduce::ops {
namespace {

CUstream_st* current_stream(c10::Device device) {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == 0,
              "torch has no current stream for ", device);
  return static_cast<CUstream_st*>(stream);
}

// torch allocates for the current stream of the current device, which is the stream of the call.
//
// Each call allocates new scratch memory. A workspace kept per stream would be shared by all graphs
// captured on that stream, and those graphs may be replayed concurrently.
cuda::Scratch allocate_scratch(size_t bytes) {
  c10::DataPtr data = at::detail::getCUDAHooks().getCUDADeviceAllocator()->allocate(bytes);
  return {data.get(), data.move_context()};
}

}  // namespace

void run_on_cuda(c10::Device device, BackendTask task) {
  const c10::DeviceGuard guard(device);
  cuda::run_task(task, device.index(), current_stream(device), allocate_scratch);
}

bool is_capturing(c10::Device device) {
  const c10::DeviceGuard guard(device);
  return cuda::is_capturing(current_stream(device));
}

}  // namespace reduce::ops

#else

namespace reduce::ops {

void run_on_cuda(c10::Device device, BackendTask /*task*/) {
  TORCH_CHECK(false, "torch_reduce was built without CUDA for this torch, but got a tensor on ",
              device, ". `python -m torch_reduce` says why, and what to run.");
}

bool is_capturing(c10::Device /*device*/) { return false; }

}  // namespace reduce::ops

#endif
