// What tests and benchmarks can force on every CUDA call, and observe.
#pragma once

#include <atomic>
#include <optional>

#include "cuda/path.h"

namespace reduce::cuda {

struct TestHooks {
  std::atomic<Path> forced_path;
  std::atomic<std::optional<bool>> forced_fast_float64;
  // For each pair of a route and a loader, a bit for each scope in which a call has taken the pair.
  std::atomic<uint8_t> scopes_taken[static_cast<int>(Route::kMode) + 1]
                                   [static_cast<int>(LoaderKind::kNdVec4) + 1];
};

REDUCE_EXPORT extern TestHooks test_hooks;

}  // namespace reduce::cuda
