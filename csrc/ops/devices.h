// Gives an operator the backend for its tensors' device.
#pragma once

#include <c10/core/Device.h>

#include "core.h"

namespace reduce::ops {

// Runs `task` on torch's thread pool, or on the current stream of a CUDA device.
void run_on(c10::Device device, BackendTask task);
void run_on_cuda(c10::Device device, BackendTask task);

// Whether the device's current stream is capturing a CUDA graph. The host must not wait for such a
// stream.
bool is_capturing(c10::Device device);

}  // namespace reduce::ops
