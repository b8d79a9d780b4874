// The rows of a grouping taken one by one, as the derivatives and other elementwise operations need
// them.
#pragma once

#include "job/grouping.h"

namespace reduce {

// One row of a grouping. If the row is not kept, `row` and `source` mean nothing.
struct Member {
  int64_t number;  // among all members; it runs on from one padded group to the next
  int64_t group;   // negative if the row is not kept
  int64_t row;     // the row within a padded group, and otherwise equal to `number`
  int64_t source;  // the row of the values that the gather gives for `row`

  REDUCE_INLINE bool is_kept() const { return group >= 0; }
};

// All the members that an elementwise operation runs on. Only padded groups may have a mask here.
// skip_nonfinite must first be turned into a mask, by MarkKept.
struct Members : Grouping {
  Gather gather;
  int64_t columns = 0;
  int64_t span = 0;              // a divisor of `columns`; no tile crosses a multiple of it
  bool groups_are_rows = false;  // whether errors about the index call the groups "rows of x"

  REDUCE_INLINE int64_t size() const { return row_lists() * rows; }

  // For a member of a padded group: returns `group`, or -1 if the group's length or the mask leaves
  // the member out.
  REDUCE_INLINE int64_t if_padded_keeps(int64_t number, int64_t group) const {
    const int64_t row = number - group * rows;
    return row < rows_of(group).end && (!mask || mask_at(group, row)) ? group : -1;
  }

  // The member with this number. `group` is its group, or negative if it is not kept.
  REDUCE_INLINE Member at(int64_t number, int64_t group) const {
    if (group < 0) return {number, group, 0, 0};
    const int64_t row = layout == GroupLayout::kPadded ? number - group * rows : number;
    return {number, group, row, gather[row]};
  }
};

}  // namespace reduce
