// Runs the steps of a VoxelAccumulator.
#include "cpu/backend.h"

namespace reduce::cpu {
namespace {

// Enough items to hide a read from memory.
constexpr int64_t kItemsAhead = 16;

// The copy stays in registers across the stores.
template <class Step>
void run_step(const Step step, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item) {
    const auto* line =
        static_cast<const char*>(step.upcoming(smaller(item + kItemsAhead, end - 1)));
    __builtin_prefetch(line);
    // A voxel's row spans two cache lines or more.
    if constexpr (std::is_same_v<Step, AddWords>) __builtin_prefetch(line + 8 * step.width - 1);
    step(item);
  }
}

}  // namespace

void CpuBackend::for_each(int64_t items, const TableStep& step) {
  std::visit(
      [&](const auto& own) {
        threads_.split(
            items, own.kSharesWrites ? 1 : threads_.useful_for(items),
            [&](int64_t /*part*/, int64_t begin, int64_t end) { run_step(own, begin, end); });
      },
      step);
}

}  // namespace reduce::cpu
