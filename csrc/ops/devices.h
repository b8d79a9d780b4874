#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include "job/backend.h"

namespace reduce::ops {

using BackendTask = c10::function_ref<void(Backend&)>;

// Runs `task` on torch's thread pool, or on the current stream of a CUDA device.
void run_on(c10::Device device, BackendTask task);

// Only in a build with CUDA.
void run_on_cuda(c10::Device device, BackendTask task);

}  // namespace reduce::ops
