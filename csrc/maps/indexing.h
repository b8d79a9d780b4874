// Maps that move or compare bits, and do no arithmetic on values.
#pragma once

#include "job/ties.h"
#include "maps/packs.h"

namespace reduce {

// Gives each member its group's row as it is, or `fill`.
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

// Turns lengths and skip_nonfinite into a mask. It runs on one column.
struct MarkKept {
  OfRows values;  // if they must be finite
  int64_t columns = 0;
  uint8_t* kept = nullptr;

  template <int kCount>
    requires(kCount == 1)
  REDUCE_INLINE void apply(const Member& member, int64_t /*column*/) const {
    bool keeps = member.is_kept();
    for (int64_t c = 0; keeps && c < columns; ++c)
      keeps = is_finite(Tile<double, 1>{member, c}.load(values)[0]);
    kept[member.number] = keeps ? 1 : 0;
  }
};

// The lists of the transposed job, in which members go from their groups to their source rows. It
// runs on one column.
struct Transpose {
  Kind kind = Kind::kInt64;
  void* index = nullptr;
  void* gather = nullptr;

  template <int kCount>
    requires(kCount == 1)
  REDUCE_INLINE void apply(const Member& member, int64_t /*column*/) const {
    store_as(kind, index, member.number, member.is_kept() ? member.source : -1);
    store_as(kind, gather, member.number, member.is_kept() ? member.group : 0);
  }
};

// A winner is the least of source << shift | number over the members that hold their group's end,
// so the lowest row wins, and just one of the members that read it. No winner is all ones.
struct Winners {
  static constexpr uint64_t kNone = ~uint64_t{0};

  uint64_t* keys = nullptr;  // [groups, columns]
  int64_t columns = 0;
  int shift = 0;
};

template <class Word>
struct FindWinners {
  OfRows values;
  const void* ends = nullptr;  // as the winners lie, and of the values' type
  Winners winners;

  template <int kCount>
  REDUCE_INLINE void apply(const Member& member, int64_t first) const {
    if (!member.is_kept()) return;
    using Words = Pack<Word, kCount>;
    const int64_t place = member.group * winners.columns + first;
    const Word* row = static_cast<const Word*>(values.data) + values.row_of(member);
    const Words own = Words::load(row + first * values.column_stride, values.column_stride);
    const Words end = Words::load(static_cast<const Word*>(ends) + place, 1);
    // The end is any NaN of its group, and any byte of a true bool.
    const Format format = format_of(values.kind);
    const auto size_bits = static_cast<Word>(~format.sign(true));
    const auto infinity = static_cast<Word>(is_float(values.kind) ? format.infinity() : ~Word{0});
    const auto most = static_cast<Word>(values.kind == Kind::kBool ? 1 : ~Word{0});
    unsigned holders = 0;
    for (int i = 0; i < kCount; ++i)
      holders |=
          ((smaller(own[i], most) == end[i]) | ((own[i] & size_bits) > infinity)) ? 1U << i : 0U;
    // A lone holder among several columns is a sign that ties are few.
    const bool may_queue = kCount == 1 || (holders & (holders - 1)) != 0;
    const auto key = static_cast<uint64_t>(member.source << winners.shift | member.number);
    for (; holders != 0; holders &= holders - 1)
      atomic_min(winners.keys + place + bit_width(holders & -holders) - 1, key, may_queue);
  }
};

// Runs on the groups as rows. It leaves each winner's source in place of its key, and sets its bit
// in ties that were clear.
struct MarkWinners {
  Winners winners;
  uint8_t* ties = nullptr;  // aligned to four bytes, and padded to them

  template <int kCount>
    requires(kCount == 1)
  REDUCE_INLINE void apply(const Member& group, int64_t column) const {
    uint64_t& key = winners.keys[group.number * winners.columns + column];
    if (key == Winners::kNone) return;
    const uint64_t number = key & ((uint64_t{1} << winners.shift) - 1);
    const uint64_t bit = number * tie_bytes(winners.columns) * kTiesPerByte + column;
    if (ties != nullptr) atomic_or(reinterpret_cast<uint32_t*>(ties) + bit / 32, 1U << bit % 32);
    key >>= winners.shift;
  }
};

}  // namespace reduce
