// Programmatic dependent launch, and the rules that make it safe.
//
// An ordinary launch starts once all earlier work in its stream has ended. A dependent launch
// starts once the kernel just ahead of it has called let_successor_start(). Host threads share
// streams, so that kernel may be anyone's. Allocators reuse memory in stream order, so that kernel
// may still be reading a freed input that has since become our scratch or our result.
//
// 1. A launch is dependent only if the call has made an ordinary launch S since it last took
//    memory. launch() makes any other launch ordinary, including the call's first. Results are
//    allocated before the first launch, or else no later launch asks to be dependent.
// 2. Before wait_for_predecessor(), a kernel touches nothing that S or a later kernel writes, and
//    writes nothing that they read.
// 3. A dependent kernel calls wait_for_predecessor() before it ends, needed or not.
//
// Why that is enough: no kernel starts before the one ahead of it has started, so a dependent
// kernel starts after S has, and so after all work that was enqueued before S has ended. By 1, that
// work includes every earlier user of the call's memory, and whatever wrote its inputs. This leaves
// the call's own kernels from S on, which 2 keeps apart until the wait. By 3, a kernel that has
// ended has no earlier one still running, so the wait covers them all, whoever launched between.
//
// A route that wants a dependent launch therefore takes all its scratch before S.
#pragma once

#include <cuda_runtime.h>

namespace reduce::cuda {

REDUCE_DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

REDUCE_DEVICE void let_successor_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

}  // namespace reduce::cuda
