// Shares the members of a grouping among blocks by their number, whatever the groups' lengths.
// A block first finds the groups of its members, all at once. Then its threads lie across some
// units of a row, and down the members.
#pragma once

#include "cuda/read/lists.cuh"

namespace reduce::cuda {

struct MemberTiles {
  Members members;
  FastDivisor<int64_t> tiles;  // across a row
  FastDivisor<int> across;     // the units of a tile
  int down;
  int block_rows;
  int64_t units;
  // Groups of up to this many rows count as not kept.
  int64_t skipped_rows = -1;

  // `lanes`, a power of two, adjacent units go to adjacent lanes of one warp.
  static MemberTiles of(const Context& context, const Members& members, int64_t units,
                        int lanes = 1) {
    const int64_t tiles = larger<int64_t>(ceil_div(units, kMapUnits), 1);
    const auto across =
        static_cast<int>(larger<int64_t>(ceil_div(units, tiles * lanes), 1) * lanes);
    const int down = kMapThreads / across;
    const int64_t resident =
        context.multiprocessors() * context.device().threads_per_sm / kMapThreads;
    const int64_t steps = std::clamp<int64_t>(members.size() / down * tiles / (2 * resident), 1,
                                              smaller(kMapSteps, kMapRows / down));
    return {members, FastDivisor<int64_t>(tiles),    FastDivisor<int>(across),
            down,    static_cast<int>(steps * down), units};
  }

  // One block at least, to check the lists.
  LaunchShape shape() const {
    return {larger<int64_t>(ceil_div(members.size(), block_rows) * tiles.value, 1), kMapThreads,
            block_rows * sizeof(int64_t)};
  }

  __device__ __forceinline__ int64_t first_number() const {
    return tiles.quotient(blockIdx.x) * block_rows;
  }
  __device__ __forceinline__ int64_t first_unit() const {
    return tiles.remainder(blockIdx.x) * across.value;
  }

  // Fills the dynamic shared memory, and says whether any member is kept.
  __device__ __forceinline__ bool find_groups() const {
    if (members.form != Form::kIndex && members.list) {
      for (int64_t group = thread_in_grid(); group < members.groups; group += threads_in_grid())
        checked_rows(members, group);
    }
    const int64_t first = first_number();
    bool any = false;
    for (int k = thread_in_block(); k < block_rows && first + k < members.size();
         k += kMapThreads) {
      const int64_t group = checked_group_of(first + k);
      dynamic_shared<int64_t>()[k] = group;
      any |= group >= 0;
    }
    return __syncthreads_or(any) != 0;
  }

  // Calls `visit(member, unit, is_present)` equally often in every thread.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    const int64_t first = first_number();
    const auto rows = static_cast<int>(smaller<int64_t>(block_rows, members.size() - first));
    const int own_row = across.quotient(thread_in_block());
    const int64_t unit = first_unit() + (thread_in_block() - own_row * across.value);
    const bool has_unit = own_row < down && unit < units;
#pragma unroll 1
    for (int step = 0; step < rows; step += down) {
      const int k = step + own_row;
      const bool is_present = has_unit && k < rows;
      visit(members.at(first + k, is_present ? dynamic_shared<int64_t>()[k] : -1), unit,
            is_present);
    }
  }

 private:
  __device__ __forceinline__ int64_t checked_group_of(int64_t number) const {
    const int64_t group = listed_group_of(number);
    // After a sort, the gather has no entries past the last group.
    if (!members.gather || (group < 0 && !members.gather.is_given)) return group;
    if (members.gather.holds(members.gather[number])) return group;
    fail_on_order();
    return -1;
  }

  __device__ __forceinline__ int64_t listed_group_of(int64_t number) const {
    if (members.form == Form::kPadded)
      return members.if_padded_keeps(number, number / members.rows);
    if (members.form == Form::kIndex) {
      const int64_t entry = members.list[number];
      if (!members.groups_are_rows || entry < members.groups)
        return checked_group(entry, members.groups);
      fail_on_row_index();
      return -1;
    }
    if (members.groups == 0) return -1;
    const int64_t group = group_at(members, number);
    const RowRange rows = members.rows_of(group);
    return rows.begin <= number && number < rows.end && rows.size() > skipped_rows ? group : -1;
  }
};

}  // namespace reduce::cuda
