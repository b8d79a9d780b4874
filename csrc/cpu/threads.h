// Work split over a thread pool that the caller supplies.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>

#include "cpu/float_mode.h"
#include "exact/portability.h"

namespace reduce::cpu {

// Waking the pool costs about as much as reading this many elements.
inline constexpr int64_t kElementsPerThread = 1 << 15;

struct Threads {
  // Calls `work` with each number below `workers`, and returns when all are done.
  using Launch = void (*)(int64_t workers, const std::function<void(int64_t)>& work);

  int64_t count = 1;
  Launch launch = nullptr;
  // If a launch starts the pool's threads, they must inherit this mode and not ours.
  FloatMode callers_mode;

  int64_t useful_for(int64_t rows, int64_t columns = 1) const {
    int64_t elements = 0;
    if (__builtin_mul_overflow(rows, columns, &elements)) return count;
    return std::clamp<int64_t>(elements / kElementsPerThread, 1, count);
  }

  // Workers take the next task as they come free, and run it in the default float mode.
  template <class Task>
  void run(int64_t tasks, const Task& task) const {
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

  // Calls `task(part, begin, end)` on `parts` even parts of [0, size).
  template <class Task>
  void split(int64_t size, int64_t parts, const Task& task) const {
    const int64_t share = ceil_div(size, parts);
    run(parts, [&](int64_t part) {
      const int64_t begin = std::min(size, part * share);
      task(part, begin, begin + std::min(share, size - begin));
    });
  }
};

}  // namespace reduce::cpu
