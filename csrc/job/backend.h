// What a device offers the operators. Nothing behind this interface knows torch.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "elementwise/dots.h"
#include "elementwise/operation.h"
#include "job/centering.h"
#include "job/voxel_grid.h"
#include "job/voxel_table.h"

namespace reduce {

// Gives the arrays for this many voxels.
using VoxelAllocator = std::function<Voxels(int64_t voxels)>;

// Calls `function` with a zero of the narrowest type that numbers this many rows.
template <class Function>
auto with_row_number_type(int64_t rows, const Function& function) {
  return rows < INT32_MAX ? function(int32_t{}) : function(int64_t{});
}

// Calls `function` with zeros of a key type and a row number type. Sorts move half the bytes
// where 32 bits do.
template <class Function>
void with_sort_types(int64_t rows, int key_bits, const Function& function) {
  if (rows < INT32_MAX && key_bits <= 32) return function(uint32_t{}, int32_t{});
  with_row_number_type(rows, [&](auto row) { function(uint64_t{}, row); });
}

template <class Function>
void with_sort_types(const VoxelGrid& grid, const std::vector<KeyWord>& words,
                     const Function& function) {
  with_sort_types(grid.rows, words.size() == 1 ? words[0].key_bits() : 64, function);
}

// One object serves one operator call, and owns its scratch memory.
class Backend {
 public:
  virtual ~Backend() = default;

  void reduce(const Job& job) { run(accepted(job)); }
  // Only the ties of a padded job, whose end is there already.
  void find_ties(const Job& job) { mark_ties(accepted(job)); }

  // Two jobs that share one sort, or one kernel. `means` has precise results, which may stay unset.
  void covariance(const Job& means, const Outputs& matrices) {
    accepted(means.about_means(matrices));
    run_covariance(accepted(means), matrices);
  }

  virtual void center(const Job& job, const Centering& centering) = 0;

  virtual void finish(const Job& job) = 0;

  virtual void elementwise(const Members& members, const ElementwiseOp& op) = 0;
  virtual void dots(const Members& members, const Dots& dots) = 0;

  // These two take an index. `order` gets all rows, by group and then by number, with those of no
  // group last, and `offsets` where each group starts, then the end.
  virtual void group(const Groups& index, int64_t* order, int64_t* offsets) = 0;
  virtual void count(const Groups& index, int64_t* sizes) = 0;

  virtual BoundingBox bounding_box(const VoxelGrid& grid) = 0;
  // `words` runs from the highest to the lowest, and `kept` is positive.
  virtual void voxelize(const VoxelGrid& grid, const std::vector<KeyWord>& words, int64_t kept,
                        const VoxelAllocator& allocate) = 0;
  virtual void for_each(int64_t items, const TableStep& step) = 0;

 private:
  static const Job& accepted(const Job& job) {
    if (const char* why = why_refused(job))
      throw std::logic_error(std::string("torch_reduce: job refused: ") + why);
    return job;
  }

  virtual void run(const Job& job) = 0;
  virtual void run_covariance(const Job& means, const Outputs& matrices) = 0;
  virtual void mark_ties(const Job& job) = 0;
};

}  // namespace reduce
