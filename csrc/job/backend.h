// The interface through which the operators use a device. No code behind it depends on torch.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "elementwise/dots.h"
#include "elementwise/operation.h"
#include "job/callback.h"
#include "job/centering.h"
#include "job/voxel_grid.h"
#include "job/voxel_table.h"
#include "neighborhoods/normals.h"

namespace reduce {

// Allocates the results of voxelize(), once the number of voxels is known.
using VoxelAllocator = std::function<Voxels(int64_t voxels)>;

// Calls `function` with an int32 zero if int32 can number this many rows, and else with an int64
// zero.
template <class Function>
auto with_row_number_type(int64_t rows, const Function& function) {
  return rows < INT32_MAX ? function(int32_t{}) : function(int64_t{});
}

// Calls `function` with zeros of a key type and of a row number type. It chooses 32-bit types where
// they suffice, since a sort then moves half the bytes.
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

// A Backend serves one operator call, and owns that call's scratch memory.
class Backend {
 public:
  virtual ~Backend() = default;

  void reduce(const Job& job) { run(accepted(job)); }
  // Finds only the ties of a job on padded groups, whose minimum or maximum is already stored.
  void find_ties(const Job& job) { mark_ties(accepted(job)); }

  // Runs the job for the means and then the job for the covariances about them, so that the two can
  // share one sort or one kernel. `means` must have memory for a `precise_result`, which the
  // backend may leave unwritten.
  void covariance(const Job& means, const Outputs& matrices) {
    accepted(means.about_means(matrices));
    run_covariance(accepted(means), matrices);
  }

  // Runs a job for means, and then centers its clouds.
  virtual void center(const Job& job, const Centering& centering) = 0;

  // Rounds the states that `job.values` holds. See store_from_state().
  virtual void finish(const Job& job) = 0;

  virtual void elementwise(const Members& members, const ElementwiseOp& op) = 0;
  virtual void dots(const Members& members, const Dots& dots) = 0;

  // group() and count() take groups that are given by an index. group() fills `order` with all
  // rows, sorted by group and then by row number, with the rows of no group last. It fills
  // `offsets` with the start of each group in `order`, and then the end of the last group.
  virtual void group(const Groups& index, int64_t* order, int64_t* offsets) = 0;
  virtual void count(const Groups& index, int64_t* sizes) = 0;

  virtual BoundingBox bounding_box(const VoxelGrid& grid) = 0;
  // `words` runs from the most significant sort key to the least. `kept` is the number of points
  // that are kept, and must be positive.
  virtual void voxelize(const VoxelGrid& grid, const std::vector<KeyWord>& words, int64_t kept,
                        const VoxelAllocator& allocate) = 0;
  // Runs one step of a VoxelAccumulator on each of `items` items.
  virtual void for_each(int64_t items, const TableStep& step) = 0;

  // Stores the results of one chunk of queries at a time, in any order of the queries. After each
  // chunk it calls `after_chunk` with the number of the chunk's queries.
  virtual void find_neighbors(const NeighborSearch& search, Callback<int> after_chunk) = 0;
  virtual void eigh(const Eigh& eigh) = 0;
  virtual void normals(const Normals& normals) = 0;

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
