// Splits work over a thread pool that the caller supplies.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>

#include "cpu/float_mode.h"
#include "exact/portability.h"
#include "job/callback.h"

namespace reduce::cpu {

// Waking the pool costs about as much as reading this many elements.
inline constexpr int64_t kElementsPerThread = 1 << 15;

struct Threads {
  // Calls `work` with each number below `workers`, and returns when all those calls are done.
  using Launch = void (*)(int64_t workers, const std::function<void(int64_t)>& work);

  int64_t count = 1;
  Launch launch = nullptr;
  // The floating-point mode of the library's caller. It is restored around a launch, because the
  // launch may start the pool's threads, which must inherit the caller's mode and not ours.
  FloatMode callers_mode;

  // How many threads are worth waking to read this many rows and columns.
  int64_t useful_for(int64_t rows, int64_t columns = 1) const {
    int64_t elements = 0;
    if (__builtin_mul_overflow(rows, columns, &elements)) return count;
    return std::clamp<int64_t>(elements / kElementsPerThread, 1, count);
  }

  // Calls `task(number)` for each number below `tasks`, in the default floating-point mode. A
  // worker takes the next task whenever it comes free.
  __attribute__((noinline)) void run(int64_t tasks, Callback<int64_t> task) const {
    const int64_t workers = std::min(tasks, count);
    std::atomic<int64_t> next{workers};
    const auto work = [&](int64_t first) {
      const DefaultFloatMode mode;
      for (int64_t number = first; number < tasks; number = next++) task(number);
    };
    if (workers <= 1) return work(0);
    const ScopedFloatMode mode(callers_mode);
    launch(workers, work);
  }

  // Cuts [0, size) into `parts` ranges, and calls `task(part, begin, end)` for each. The ranges are
  // of one size, except that the last few may be shorter or empty. In this folder, a "part" is
  // always one such share of work that is divided among threads.
  __attribute__((noinline)) void split(int64_t size, int64_t parts,
                                       Callback<int64_t, int64_t, int64_t> task) const {
    const int64_t share = ceil_div(size, parts);
    run(parts, [&](int64_t part) {
      const int64_t begin = std::min(size, part * share);
      task(part, begin, begin + std::min(share, size - begin));
    });
  }
};

}  // namespace reduce::cpu
