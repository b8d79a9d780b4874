// The elementwise operations that copy or mark rows, and do no arithmetic on values.
#pragma once

#include "elementwise/packs.h"

namespace reduce {

// Copies to each kept member its group's row, bit for bit. The other members get `fill`.
template <class Word>
struct CopyRows {
  OfGroups rows;
  Destination result;
  uint64_t fill = 0;

  template <int kCount>
  REDUCE_INLINE void apply(const Member& member, int64_t first) const {
    using Words = Pack<Word, kCount>;
    const Word* source = static_cast<const Word*>(rows.data);
    const Words words = member.is_kept()
                            ? Words::load(source + rows.row_of(member) + first * rows.column_stride,
                                          rows.column_stride)
                            : Words::all(static_cast<Word>(fill));
    words.store(static_cast<Word*>(result.data) + member.number * result.columns + first);
  }
};

// Turns lengths and skip_nonfinite into a mask. It is applied once to each member, as if the
// members had one column.
struct MarkKept {
  OfRows values;  // `columns` values for each row, which must all be finite
  int64_t columns = 0;
  uint8_t* kept = nullptr;

  template <int kCount>
  REDUCE_INLINE void apply(const Member& member, int64_t /*column*/) const {
    bool keeps = member.is_kept();
    for (int64_t c = 0; keeps && c < columns; ++c)
      keeps = is_finite(Tile<double, 1>{member, c}.load(values)[0]);
    kept[member.number] = keeps ? 1 : 0;
  }
};

// Writes the index and the gather of the transposed job, in which each member reads its group's row
// and adds to its source row. It is applied once to each member, as if the members had one column.
struct Transpose {
  DType dtype = DType::kInt64;
  void* index = nullptr;
  void* gather = nullptr;

  template <int kCount>
  REDUCE_INLINE void apply(const Member& member, int64_t /*column*/) const {
    store_as(dtype, index, member.number, member.is_kept() ? member.source : -1);
    store_as(dtype, gather, member.number, member.is_kept() ? member.group : 0);
  }
};

}  // namespace reduce
