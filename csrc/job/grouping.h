// Which rows form each group, and which of them are kept.
#pragma once

#include "job/arrays.h"

namespace reduce {

struct RowRange {
  int64_t begin;
  int64_t end;

  REDUCE_INLINE int64_t size() const { return end - begin; }
};

// What a job's `list` holds.
enum class GroupLayout : uint8_t {
  kPadded,    // lengths, if anything: each group has `rows` of its own, and takes the first ones
  kSegments,  // groups + 1 offsets into `rows` shared rows
  kIndex,     // the group of each of `rows` shared rows; a negative entry leaves its row out
};

struct Groups {
  int64_t groups = 0;
  int64_t rows = 0;
  IndexArray list;
  GroupLayout layout = GroupLayout::kPadded;
  bool is_strict = false;  // whether negative entries of an index are errors

  REDUCE_INLINE bool is_ragged() const { return layout == GroupLayout::kSegments; }

  // How many lists of `rows` rows there are.
  REDUCE_INLINE int64_t row_lists() const { return layout == GroupLayout::kPadded ? groups : 1; }

  // As given, so a caller checks it before reading rows. An index has no ranges until it is sorted.
  REDUCE_INLINE RowRange rows_of(int64_t group) const {
    if (is_ragged()) return {list[group], list[group + 1]};
    return {0, list ? list[group] : rows};
  }

  REDUCE_INLINE bool holds(RowRange range) const {
    return 0 <= range.begin && range.begin <= range.end && range.end <= rows;
  }
};

struct Grouping : Groups {
  RowArray mask;  // goes by a row's number in the job, whatever the values gather
  bool skip_nonfinite = false;

  REDUCE_INLINE bool drops_rows() const { return mask || skip_nonfinite; }

  // Which of some rows are kept, as a bool or as a bit for each. A reader says, in the way that is
  // fastest for it, where the mask is true and where all of a row's values are finite.
  REDUCE_CALLS_EITHER_SIDE
  template <class Flags, class Unmasked, class Finite>
  REDUCE_INLINE Flags kept(Flags present, const Unmasked& unmasked, const Finite& finite) const {
    if (mask) present &= unmasked();
    if (skip_nonfinite) present &= finite();
    return present;
  }

  REDUCE_INLINE bool mask_at(int64_t group, int64_t row) const {
    return load_as<Bool>(mask.data, mask.offset_of(group, row)) != 0;
  }
};

}  // namespace reduce
