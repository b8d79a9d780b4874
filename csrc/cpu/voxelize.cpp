// Sorts rows by voxel with a radix sort, and marks where each voxel starts.
#include <mutex>
#include <numeric>

#include "cpu/backend.h"
#include "cpu/counting_sort.h"

namespace reduce::cpu {
namespace {

// The write positions of 2^11 buckets still fit the L1 cache.
constexpr int kMaxDigitBits = 11;

template <class Key, class Row>
struct KeyedRows {
  int64_t size;
  std::unique_ptr<Key[]> keys = scratch_array<Key>(size);
  std::unique_ptr<Row[]> rows = scratch_array<Row>(size);
};

// Sorts `list` by one word of the key. The sort is stable, so rows with equal words keep the order
// that earlier sorts gave them.
template <class Key, class Row>
void sort_by(const Threads& threads, const VoxelGrid& grid, const KeyWord& word,
             KeyedRows<Key, Row>& list, KeyedRows<Key, Row>& spare) {
  const int64_t parts = threads.useful_for(list.size);
  threads.split(list.size, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    with_fixed_shape(grid, [&, key_word = word](const VoxelGrid& fixed) {
      for (int64_t place = begin; place < end; ++place)
        list.keys[place] = static_cast<Key>(key_word.key(fixed, fixed.point(list.rows[place])));
    });
  });
  const int64_t digit_bits = ceil_div(word.key_bits(), ceil_div(word.key_bits(), kMaxDigitBits));
  const int64_t buckets = int64_t{1} << digit_bits;
  for (int64_t shift = 0; shift < word.key_bits(); shift += digit_bits) {
    counting_sort<Row>(
        threads, list.size, buckets,
        [&](int64_t i) { return static_cast<int64_t>(list.keys[i] >> shift) & (buckets - 1); },
        [&](Row place) {
          __builtin_prefetch(&spare.keys[place]);
          __builtin_prefetch(&spare.rows[place]);
        },
        [&](int64_t item, Row place) {
          spare.keys[place] = list.keys[item];
          spare.rows[place] = list.rows[item];
        });
    std::swap(list, spare);
  }
}

template <class Key, class Row>
void write_voxels(const Threads& threads, const VoxelGrid& grid, const SortedRows<Key, Row>& sorted,
                  int64_t kept, const VoxelAllocator& allocate) {
  const int64_t parts = threads.useful_for(grid.rows);
  std::vector<int64_t> started_before(parts + 1);
  threads.split(grid.rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    int64_t started = 0;
    for (int64_t place = begin; place < std::min(end, kept); ++place)
      started += sorted.starts_voxel(grid, place) ? 1 : 0;
    started_before[part + 1] = started;
  });
  std::partial_sum(started_before.begin(), started_before.end(), started_before.begin());

  const Voxels voxels = allocate(started_before.back());
  threads.split(grid.rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    int64_t voxel = started_before[part] - 1;
    for (int64_t place = begin; place < end; ++place) {
      const bool starts = place < kept && sorted.starts_voxel(grid, place);
      voxel += starts ? 1 : 0;
      // The writes to `inverse` land anywhere, so their cache lines are prefetched.
      __builtin_prefetch(voxels.inverse + sorted.rows[std::min(place + 32, end - 1)], 1);
      voxels.inverse[sorted.rows[place]] = place < kept ? voxel : -1;
      if (place < kept) sorted.write(grid, kept, place, sorted.rows[place], voxel, starts, voxels);
    }
  });
  for (int64_t voxel = 0; voxel < started_before.back(); ++voxel) voxels.write_count(voxel);
}

}  // namespace

BoundingBox CpuBackend::bounding_box(const VoxelGrid& grid) {
  BoundingBox box;
  std::mutex merging;
  const int64_t parts = threads_.useful_for(grid.rows);
  threads_.split(grid.rows, parts, [&](int64_t /*part*/, int64_t begin, int64_t end) {
    BoundingBox part_box;
    with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
      for (int64_t row = begin; row < end; ++row) part_box.add(fixed, fixed.point(row));
    });
    const std::lock_guard<std::mutex> lock(merging);
    box.merge(part_box);
  });
  const DefaultFloatMode mode;
  box.read_origin(grid);
  return box;
}

void CpuBackend::voxelize(const VoxelGrid& grid, const std::vector<KeyWord>& words, int64_t kept,
                          const VoxelAllocator& allocate) {
  with_sort_types(grid, words, [&]<class Key, class Row>(Key /*zero*/, Row /*zero*/) {
    KeyedRows<Key, Row> list{grid.rows};
    KeyedRows<Key, Row> spare{grid.rows};
    std::iota(list.rows.get(), list.rows.get() + grid.rows, Row{0});
    for (auto word = words.rbegin(); word != words.rend(); ++word)
      sort_by(threads_, grid, *word, list, spare);
    const SortedRows<Key, Row> sorted{list.keys.get(), list.rows.get(), words.front()};
    write_voxels(threads_, grid, sorted, kept, allocate);
  });
}

}  // namespace reduce::cpu
