// Checked launches, and the small device helpers that every kernel uses.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

// Bad indices must stop a release build too.
#undef NDEBUG
#include <cassert>

#include "cuda/backend.h"
#include "cuda/check.h"
#include "cuda/device/dependent_launch.cuh"

namespace reduce::cuda {

struct LaunchShape {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  // Asks for a dependent launch. The kernel must follow the rules in dependent_launch.cuh.
  bool is_dependent = false;
  int64_t blocks_y = 1;
  int64_t blocks_z = 1;
  // The blocks along y form a cluster. Such a launch is never dependent.
  bool is_clustered = false;
};

inline LaunchShape one_thread_each(int64_t items) {
  return {ceil_div(items, kSimpleThreads), kSimpleThreads};
}

// At most the threads that the card runs at once, for a kernel that loops over the items.
inline LaunchShape one_wave(const Context& context, int64_t items) {
  const int64_t resident = context.device().threads_per_sm * context.multiprocessors();
  return one_thread_each(min(items, resident));
}

class LaunchConfig {
 public:
  LaunchConfig(const Context& context, const LaunchShape& shape) {
    if (shape.is_clustered) {
      attribute_.id = cudaLaunchAttributeClusterDimension;
      attribute_.val.clusterDim = {1, static_cast<unsigned>(shape.blocks_y), 1};
    } else if (shape.is_dependent && context.has_launched_since_allocating() &&
               context.device().runs_hopper_code) {
      attribute_.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attribute_.val.programmaticStreamSerializationAllowed = 1;
    }
    config_.gridDim =
        dim3(static_cast<unsigned>(shape.blocks), static_cast<unsigned>(shape.blocks_y),
             static_cast<unsigned>(shape.blocks_z));
    config_.blockDim = dim3(shape.threads);
    config_.dynamicSmemBytes = shape.shared_bytes;
    config_.stream = context.stream();
    config_.numAttrs = attribute_.id != cudaLaunchAttributeIgnore ? 1 : 0;
  }

  const cudaLaunchConfig_t* get() {
    config_.attrs = &attribute_;
    return &config_;
  }

 private:
  cudaLaunchAttribute attribute_{};
  cudaLaunchConfig_t config_{};
};

template <class... Parameters, class... Arguments>
void launch(Context& context, void (*kernel)(Parameters...), LaunchShape shape,
            const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX) throw std::length_error("torch_reduce: too many results for CUDA");
  check(cudaLaunchKernelEx(LaunchConfig(context, shape).get(), kernel, arguments...));
  context.note_launch();
}

inline void clear(const Context& context, void* memory, size_t bytes) {
  if (bytes > 0) check(cudaMemsetAsync(memory, 0, bytes, context.stream()));
}

template <class T>
T* cleared_scratch(Context& context, int64_t count) {
  T* memory = context.scratch<T>(count);
  clear(context, memory, count * sizeof(T));
  return memory;
}

REDUCE_DEVICE int thread_in_block() { return static_cast<int>(threadIdx.x); }
REDUCE_DEVICE int lane_in_warp() { return static_cast<int>(threadIdx.x % kWarp); }
REDUCE_DEVICE int64_t threads_in_grid() { return int64_t{gridDim.x} * blockDim.x; }
REDUCE_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class T>
REDUCE_DEVICE T* dynamic_shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// Adds to an int32 or an int64, and returns its earlier value.
template <class Integer>
REDUCE_DEVICE Integer atomic_add(Integer* total, Integer amount) {
  using Word = std::conditional_t<sizeof(Integer) == 4, unsigned, unsigned long long>;
  return static_cast<Integer>(atomicAdd(reinterpret_cast<Word*>(total), static_cast<Word>(amount)));
}

// Keeps a pointer in registers. The compiler would rather work it out anew for each load, in five
// to ten instructions.
template <class T>
REDUCE_DEVICE void pin(const T*& pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

REDUCE_DEVICE void prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

// Clears the lowest set bit, such as a lane of a ballot, and returns its position.
REDUCE_DEVICE int pop_lane(unsigned& bits) {
  const int lane = __ffs(static_cast<int>(bits)) - 1;
  bits &= bits - 1;
  return lane;
}

}  // namespace reduce::cuda
