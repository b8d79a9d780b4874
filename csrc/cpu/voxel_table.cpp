// Runs the steps of a VoxelAccumulator. Most wait for memory, so they ask for a bundle of items'
// lines before they take any of those.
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

// Each thread has marks of its own.
void run_step(const Threads& threads, int64_t items, const MarkWords& step) {
  std::mutex merging;
  threads.split(items, threads.useful_for(items, kItemElements),
                [&](int64_t /*part*/, int64_t begin, int64_t end) {
                  std::vector<uint8_t> marks(step.chunk.words());
                  const MarkWords own{step.chunk, marks.data()};
                  for (int64_t item = begin; item < end; ++item) own(item);
                  const std::lock_guard<std::mutex> lock(merging);
                  for (size_t word = 0; word < marks.size(); ++word)
                    step.marks[word] |= marks[word];
                });
}

// Each thread looks through all items, and takes those of its own voxels. Runs of rows belong
// together, so that few cache lines have two owners.
void run_step(const Threads& threads, int64_t items, const AddWords& step) {
  const auto parts =
      static_cast<int64_t>(std::bit_floor<uint64_t>(threads.useful_for(items, kItemElements)));
  threads.run(parts, [&, own = step](int64_t part) {
    for_each_bundle(0, items, [&](int64_t first, int count) {
      int64_t taken[kBundle];
      int found = 0;
      for (int64_t item = first; item < first + count; ++item) {
        taken[found] = item;
        found += static_cast<int>(own.has_row(item)) &
                 static_cast<int>((own.chunk.voxels[item] >> 5 & (parts - 1)) == part);
      }
      for (int i = 0; i < found; ++i) {
        const int64_t* row = own.sums + own.chunk.voxels[taken[i]] * own.width;
        __builtin_prefetch(row);
        __builtin_prefetch(row + own.width - 1);
      }
      for (int i = 0; i < found; ++i) own(taken[i]);
    });
  });
}

}  // namespace

void CpuBackend::for_each(int64_t items, const TableStep& step) {
  std::visit([&](const auto& own) { run_step(threads_, items, own); }, step);
}

}  // namespace reduce::cpu
