// One call's stream and scratch memory, on the current device.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <vector>

#include "core.h"
#include "cuda/device_info.h"

namespace reduce::cuda {

class Context {
 public:
  Context(cudaStream_t stream, const DeviceInfo& device, Allocator allocate)
      : stream_(stream), device_(device), allocate_(allocate) {}

  cudaStream_t stream() const { return stream_; }
  const DeviceInfo& device() const { return device_; }
  int64_t multiprocessors() const { return device_.multiprocessors; }

  // The memory is not cleared, and lasts until the call ends.
  template <class T>
  T* scratch(int64_t count) {
    const size_t bytes = max<int64_t>(count, 1) * sizeof(T);
    has_launched_since_allocating_ = false;
    return static_cast<T*>(scratch_.emplace_back(allocate_(bytes)).memory);
  }

  // Only then may the next launch be a dependent one. See device/dependent_launch.cuh.
  bool has_launched_since_allocating() const { return has_launched_since_allocating_; }
  void note_launch() { has_launched_since_allocating_ = true; }

  // The number of the stream's memory for meetings, if the call may use it. See
  // fixed_point/meeting.cuh.
  std::optional<int> meeting();

 private:
  std::optional<int> meeting_;
  cudaStream_t stream_;
  DeviceInfo device_;
  Allocator allocate_;
  std::vector<Scratch> scratch_;
  bool has_launched_since_allocating_ = false;
};

}  // namespace reduce::cuda
