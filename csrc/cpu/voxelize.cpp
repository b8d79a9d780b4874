// Sorts rows by voxel with a radix sort, and marks where each voxel starts.
#include <mutex>
#include <numeric>

#include "cpu/backend.h"
#include "cpu/counting_sort.h"

namespace reduce::cpu {
namespace {

// The write positions of 2^11 buckets still fit the L1 cache.
constexpr int kMaxDigitBits = 11;

// Compiles `loop` once more for float32 N×3 points, where it then asks nothing about the grid.
template <class Loop>
__attribute__((flatten)) void with_fixed_shape(const VoxelGrid& grid, const Loop& loop) {
  VoxelGrid fixed = grid;
  if (grid.points.kind != Kind::kFloat32 || grid.dimensions != 3) return loop(fixed);
  fixed.points.kind = Kind::kFloat32;
  fixed.dimensions = 3;
  loop(fixed);
}

template <class Key, class Row>
class RowSorter {
 public:
  RowSorter(const Threads& threads, int64_t size)
      : threads_(threads),
        size_(size),
        keys_(scratch_array<Key>(size)),
        rows_(scratch_array<Row>(size)),
        spare_keys_(scratch_array<Key>(size)),
        spare_rows_(scratch_array<Row>(size)) {
    std::iota(rows_.get(), rows_.get() + size, Row{0});
  }

  // Stable, so earlier sorts break the ties.
  SortedRows<Key, Row> sort_by(const VoxelGrid& grid, const KeyWord& word) {
    threads_.split(size_, threads_.useful_for(size_),
                   [&](int64_t /*part*/, int64_t begin, int64_t end) {
                     with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
                       const KeyWord own = word;
                       for (int64_t place = begin; place < end; ++place)
                         keys_[place] = static_cast<Key>(own.key(fixed, rows_[place]));
                     });
                   });
    const int64_t digit_bits = ceil_div(word.key_bits(), ceil_div(word.key_bits(), kMaxDigitBits));
    const int64_t buckets = int64_t{1} << digit_bits;
    for (int64_t shift = 0; shift < word.key_bits(); shift += digit_bits) {
      counting_sort<Row>(
          threads_, size_, buckets,
          [&](int64_t item) { return static_cast<int64_t>(keys_[item] >> shift) & (buckets - 1); },
          [&](Row place) {
            __builtin_prefetch(&spare_keys_[place]);
            __builtin_prefetch(&spare_rows_[place]);
          },
          [&](int64_t item, Row place) {
            spare_keys_[place] = keys_[item];
            spare_rows_[place] = rows_[item];
          });
      keys_.swap(spare_keys_);
      rows_.swap(spare_rows_);
    }
    return {keys_.get(), rows_.get(), word};
  }

 private:
  Threads threads_;
  int64_t size_;
  std::unique_ptr<Key[]> keys_;
  std::unique_ptr<Row[]> rows_;
  std::unique_ptr<Key[]> spare_keys_;
  std::unique_ptr<Row[]> spare_rows_;
};

template <class Key, class Row>
void write_voxels(const Threads& threads, const VoxelGrid& grid, const SortedRows<Key, Row>& sorted,
                  int64_t kept, const VoxelAllocator& allocate) {
  const int64_t parts = threads.useful_for(grid.rows);
  std::vector<int64_t> started_before(parts + 1);
  threads.split(grid.rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    int64_t started = 0;
    for (int64_t place = begin; place < std::min(end, kept); ++place) {
      started += sorted.starts_voxel(grid, place) ? 1 : 0;
    }
    started_before[part + 1] = started;
  });
  std::partial_sum(started_before.begin(), started_before.end(), started_before.begin());

  const Voxels voxels = allocate(started_before.back());
  threads.split(grid.rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    int64_t voxel = started_before[part] - 1;
    for (int64_t place = begin; place < end; ++place) {
      const bool starts = place < kept && sorted.starts_voxel(grid, place);
      voxel += starts ? 1 : 0;
      // These writes land anywhere, so their lines are asked for early.
      __builtin_prefetch(voxels.inverse + sorted.rows[std::min(place + 32, end - 1)], 1);
      voxels.inverse[sorted.rows[place]] = place < kept ? voxel : -1;
      if (place < kept) sorted.write(grid, kept, place, voxel, starts, voxels);
    }
  });
}

}  // namespace

Survey CpuBackend::survey(const VoxelGrid& grid) {
  Survey survey;
  std::mutex merging;
  threads_.split(grid.rows, threads_.useful_for(grid.rows),
                 [&](int64_t /*part*/, int64_t begin, int64_t end) {
                   Survey own;
                   with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
                     for (int64_t row = begin; row < end; ++row) own.add(fixed, row);
                   });
                   const std::lock_guard<std::mutex> lock(merging);
                   survey.merge(own);
                 });
  const DefaultFloatMode mode;
  survey.read_origin(grid);
  return survey;
}

void CpuBackend::voxelize(const VoxelGrid& grid, const std::vector<KeyWord>& words, int64_t kept,
                          const VoxelAllocator& allocate) {
  with_sort_types(grid, words, [&]<class Key, class Row>(Key /*zero*/, Row /*zero*/) {
    RowSorter<Key, Row> sorter(threads_, grid.rows);
    SortedRows<Key, Row> sorted{};
    for (auto word = words.rbegin(); word != words.rend(); ++word) {
      sorted = sorter.sort_by(grid, *word);
    }
    write_voxels(threads_, grid, sorted, kept, allocate);
  });
}

}  // namespace reduce::cpu
