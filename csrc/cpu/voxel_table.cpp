// Runs the steps of a VoxelAccumulator. Most wait for memory, so they ask for its lines early.
#include <mutex>

#include "cpu/backend.h"

namespace reduce::cpu {
namespace {

constexpr int kBundle = 64;
// An item costs about as much as this many elements of a sum.
constexpr int64_t kItemElements = 8;

// Calls `visit(first, count)` for each bundle of a range.
template <class Visit>
void for_each_bundle(int64_t begin, int64_t end, const Visit& visit) {
  for (int64_t first = begin; first < end; first += kBundle)
    visit(first, static_cast<int>(smaller<int64_t>(kBundle, end - first)));
}

void run_step(const Threads& threads, int64_t items, const FindCells& step) {
  const CellTable& table = step.table;
  const auto find = [&](int64_t first, int count) {
    uint64_t hash[kBundle];
    for (int i = 0; i < count; ++i) {
      hash[i] = step.hash_of(first + i);
      __builtin_prefetch(table.entry(hash[i], 0));
    }
    for (int i = 0; i < count; ++i) {
      const int64_t row = larger(table.candidate(*table.entry(hash[i], 0), hash[i]),
                                 table.candidate(*table.entry(hash[i], 1), hash[i]));
      __builtin_prefetch(table.cells + larger<int64_t>(row, 0) * table.dimensions);
    }
    for (int i = 0; i < count; ++i) step.find(first + i, hash[i]);
  };
  threads.split(
      items, threads.useful_for(items, kItemElements),
      [&](int64_t /*part*/, int64_t begin, int64_t end) { for_each_bundle(begin, end, find); });
}

// On one thread, since any two cells may want the same slot.
void run_step(const Threads& /*threads*/, int64_t items, const EnterCells& step) {
  for_each_bundle(0, items, [&](int64_t first, int count) {
    for (int i = 0; i < count; ++i)
      __builtin_prefetch(step.table.entry(step.hash_of(first + i), 0));
    for (int i = 0; i < count; ++i) step(first + i);
  });
}

// Calls `loop` with a copy of `step`, which no store can change and so stays in registers. For
// float32 and float64 points it then asks nothing about their type.
template <class Step, class Loop>
__attribute__((flatten)) void with_fixed_chunk(const Step& step, const Loop& loop) {
  const auto run_as = [&](Kind kind) REDUCE_INLINE_LAMBDA {
    Step fixed = step;
    for (Operand& array : fixed.chunk.arrays)
      array = {{array.data, array.kind, array.row_stride}, array.column_stride};
    fixed.chunk.arrays[0].kind = kind;
    loop(fixed);
  };
  const Kind kind = step.chunk.arrays[0].kind;
  if (kind == Kind::kFloat32) return run_as(Kind::kFloat32);
  return kind == Kind::kFloat64 ? run_as(Kind::kFloat64) : run_as(kind);
}

// Each thread has marks of its own.
void run_step(const Threads& threads, int64_t items, const MarkWords& step) {
  std::mutex merging;
  threads.split(items, threads.useful_for(items, kItemElements),
                [&](int64_t /*part*/, int64_t begin, int64_t end) {
                  std::vector<uint8_t> marks(step.chunk.words());
                  with_fixed_chunk(MarkWords{step.chunk, marks.data()}, [=](const MarkWords& own) {
                    for (int64_t item = begin; item < end; ++item) own(item);
                  });
                  const std::lock_guard<std::mutex> lock(merging);
                  for (size_t word = 0; word < marks.size(); ++word)
                    step.marks[word] |= marks[word];
                });
}

// Adds the items whose voxels are this part's. Runs of rows belong together, so that few cache
// lines have two owners. `parts` is a power of two.
void add_own_items(const AddWords& step, int64_t items, int64_t part, int64_t parts) {
  constexpr int kAhead = 8;
  constexpr int kListed = 16 * kBundle;
  for (int64_t item = 0; item < items;) {
    int64_t taken[kListed];
    int found = 0;
    for (; item < items && found < kListed; ++item) {
      taken[found] = item;
      const bool is_own = (step.chunk.voxels[item] >> 5 & (parts - 1)) == part;
      found += static_cast<int>(step.has_row(item)) & static_cast<int>(is_own);
    }
    for (int i = 0; i < found; ++i) {
      const int64_t* row =
          step.sums + step.chunk.voxels[taken[smaller(i + kAhead, found - 1)]] * step.width;
      __builtin_prefetch(row);
      __builtin_prefetch(row + step.width - 1);
      step(taken[i]);
    }
  }
}

void run_step(const Threads& threads, int64_t items, const AddWords& step) {
  const auto parts =
      static_cast<int64_t>(std::bit_floor<uint64_t>(threads.useful_for(items, kItemElements)));
  threads.run(parts, [&](int64_t part) {
    with_fixed_chunk(step, [=](const AddWords& own) { add_own_items(own, items, part, parts); });
  });
}

}  // namespace

void CpuBackend::for_each(int64_t items, const TableStep& step) {
  std::visit([&](const auto& own) { run_step(threads_, items, own); }, step);
}

}  // namespace reduce::cpu
