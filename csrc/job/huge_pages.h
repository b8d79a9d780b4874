// Spares most page faults of large, fresh memory.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>

namespace reduce {

// An allocation of this size often gets freshly mapped memory, whose page faults take longer than
// a pass over it does.
inline constexpr size_t kMinHugeBytes = size_t{4} << 20;

inline void ask_for_huge_pages(void* start, size_t bytes) {
  constexpr size_t kPage = size_t{2} << 20;
  if (bytes < kMinHugeBytes) return;
  std::align(kPage, kPage, start, bytes);
  madvise(start, bytes / kPage * kPage, MADV_HUGEPAGE);
}

}  // namespace reduce
