// What the core exports. The core is the library of all the code that does not know torch, and the
// binding is the library of the operators, which calls the core through this header.
//
// The binding may be compiled on a machine with no CUDA toolkit, so this header includes none of
// CUDA's.
#pragma once

#include <memory>
#include <string_view>

#include "cpu/threads.h"
#include "job/backend.h"
#include "job/callback.h"

struct CUstream_st;  // A cudaStream_t points to this type.

namespace reduce {

using BackendTask = Callback<Backend&>;

namespace cpu {

struct Loops;

// The loops with the widest vectors that this processor can run and that `limit` allows. A limit of
// "AVX512" allows all loops, "AVX2" those up to AVX2, and "DEFAULT" only the portable loops.
REDUCE_EXPORT const Loops& widest_loops(std::string_view limit);
REDUCE_EXPORT const char* name_of(const Loops& loops);

REDUCE_EXPORT void run_task(BackendTask task, int64_t threads, Threads::Launch launch,
                            const Loops& loops);

}  // namespace cpu

// Only a core with CUDA kernels has these functions.
namespace cuda {

// Device memory, which is handed back when its owner is destroyed. Kernels may still be using the
// memory then, so the allocator must reuse it only in the order of the call's stream.
struct Scratch {
  void* memory;
  std::unique_ptr<void, void (*)(void*)> owner;
};

using Allocator = Scratch (*)(size_t bytes);

// For both functions, the stream's device must be the current one.
REDUCE_EXPORT void run_task(BackendTask task, int device, CUstream_st* stream, Allocator allocate);
REDUCE_EXPORT bool is_capturing(CUstream_st* stream);

}  // namespace cuda
}  // namespace reduce
