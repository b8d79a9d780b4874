// Turns the CUDA runtime's errors into exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace reduce::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // So that the next call does not inherit the error.
  std::string message = std::string("torch_reduce: CUDA error: ") + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice) {
    message += ". Build again with this GPU's architecture, 7.0 or newer, in TORCH_CUDA_ARCH_LIST";
  }
  throw std::runtime_error(message);
}

}  // namespace reduce::cuda
