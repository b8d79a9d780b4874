// The CPU's implementation of Backend. Its member functions are defined in this folder's sources.
#pragma once

#include "cpu/simd/table.h"
#include "cpu/threads.h"
#include "job/backend.h"

namespace reduce::cpu {

// The backend does not check the values of lengths, offsets, order and index. Its caller must.
class CpuBackend final : public Backend {
 public:
  CpuBackend(int64_t threads, Threads::Launch launch, const Loops& loops)
      : threads_{threads, launch, FloatMode::current()}, loops_(loops) {}

  void center(const Job& job, const Centering& centering) override;
  void finish(const Job& job) override;
  void elementwise(const Members& members, const ElementwiseOp& op) override;
  void dots(const Members& members, const Dots& dots) override;
  void group(const Groups& index, int64_t* order, int64_t* offsets) override;
  void count(const Groups& index, int64_t* sizes) override;
  BoundingBox bounding_box(const VoxelGrid& grid) override;
  void voxelize(const VoxelGrid& grid, const std::vector<KeyWord>& words, int64_t kept,
                const VoxelAllocator& allocate) override;
  void for_each(int64_t items, const TableStep& step) override;
  void find_neighbors(const NeighborSearch& search, Callback<int> after_chunk) override;
  void eigh(const Eigh& eigh) override;
  void normals(const Normals& normals) override;

 private:
  void run(const Job& job) override;
  // `reduce_segments` runs a job that has segments in place of the index.
  void run_by_index(const Job& job, Callback<const Job&> reduce_segments);
  void run_covariance(const Job& means, const Outputs& matrices) override;
  void mark_ties(const Job& job) override;
  void find_arg_extremes(const Job& job);
  void find_modes(const Job& job);

  Threads threads_;
  const Loops& loops_;
};

}  // namespace reduce::cpu
