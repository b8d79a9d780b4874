// The rows of a grouping one by one, as the derivatives and other maps take them.
#pragma once

#include "job/grouping.h"

namespace reduce {

// A row of a grouping. Of a row that is not kept, only `number` holds.
struct Member {
  int64_t number;  // among all rows, counted through padded groups
  int64_t group;   // negative if the row is not kept
  int64_t row;
  int64_t source;  // the row after the gather

  REDUCE_INLINE bool is_kept() const { return group >= 0; }
};

// Only padded groups have a mask here, and MarkKept turns skip_nonfinite into one.
struct Members : Grouping {
  Gather gather;
  int64_t columns = 0;
  int64_t span = 0;              // divides the columns, and no tile crosses a multiple of it
  bool groups_are_rows = false;  // of x, as an error about the index must then say

  REDUCE_INLINE int64_t size() const { return row_lists() * rows; }

  // `group`, or -1 if its length or the mask leave that member out.
  REDUCE_INLINE int64_t if_padded_keeps(int64_t number, int64_t group) const {
    const int64_t row = number - group * rows;
    return row < rows_of(group).end && (!mask || mask_at(group, row)) ? group : -1;
  }

  REDUCE_INLINE Member at(int64_t number, int64_t group) const {
    if (group < 0) return {number, group, 0, 0};
    const int64_t row = layout == GroupLayout::kPadded ? number - group * rows : number;
    return {number, group, row, gather[row]};
  }
};

}  // namespace reduce
