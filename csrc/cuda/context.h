// One call's stream and scratch memory, on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "cuda/device_info.h"
#include "exact/portability.h"

namespace reduce::cuda {

class Context {
 public:
  // Memory is handed back while kernels still use it, so it must be reused in stream order only.
  struct Allocator {
    void* (*allocate)(size_t bytes, cudaStream_t stream);
    void (*release)(void* memory);
  };

  Context(cudaStream_t stream, const DeviceInfo& device, Allocator allocator)
      : stream_(stream), device_(device), allocator_(allocator) {}

  cudaStream_t stream() const { return stream_; }
  const DeviceInfo& device() const { return device_; }
  int64_t multiprocessors() const { return device_.multiprocessors; }

  // The memory is not cleared, and lasts until the call ends.
  template <class T>
  T* scratch(int64_t count) {
    const size_t bytes = max<int64_t>(count, 1) * sizeof(T);
    has_launched_since_allocating_ = false;
    Owner memory(allocator_.allocate(bytes, stream_), allocator_.release);
    return static_cast<T*>(scratch_.emplace_back(std::move(memory)).get());
  }

  // Only then may the next launch be a dependent one. See device/dependent_launch.cuh.
  bool has_launched_since_allocating() const { return has_launched_since_allocating_; }
  void note_launch() { has_launched_since_allocating_ = true; }

 private:
  using Owner = std::unique_ptr<void, void (*)(void*)>;

  cudaStream_t stream_;
  DeviceInfo device_;
  Allocator allocator_;
  std::vector<Owner> scratch_;
  bool has_launched_since_allocating_ = false;
};

}  // namespace reduce::cuda
