// Shares the members of a grouping among threads by their number, whatever the groups' lengths.
#pragma once

#include <utility>

#include "cpu/threads.h"
#include "elementwise/members.h"
#include "job/job.h"

namespace reduce::cpu {

// Of segments: the last group that starts at or before `row`, or -1.
inline int64_t group_at(const Groups& groups, int64_t row) {
  return groups.list.visit([&](const auto* offsets) -> int64_t {
    return std::upper_bound(offsets, offsets + groups.groups + 1, row) - offsets - 1;
  });
}

// A pass that reads each row once asks for a gathered one this far ahead.
inline constexpr int64_t kLaterRows = 8;

template <class T>
REDUCE_INLINE void prefetch_gathered_row(const Job& job, const T* values, int64_t row) {
  if (!job.values.gather) return;
  const T* later = values + job.values.gather[row] * job.values.row_stride;
  for (int64_t c = 0; c < min<int64_t>(job.columns, 128); c += 64 / sizeof(T))
    __builtin_prefetch(later + c * job.values.column_stride);
}

// Lists the members from one of them on.
class MemberCursor {
 public:
  MemberCursor(const Members& members, int64_t first)
      : members_(members), number_(first), range_end_(first) {
    if (members.layout == GroupLayout::kPadded) range_ = first / members.rows - 1;
    if (members.is_ragged()) range_ = group_at(members, first) - 1;
  }

  // There are at least `count` more. True if all of those are sure to be kept.
  bool take(Member* __restrict listed, int count) {
    const int64_t end = number_ + count;
    bool keeps_all = true;
    if (members_.layout == GroupLayout::kIndex) {
      for (; number_ < end; ++number_, ++listed) {
        *listed = members_.at(number_, members_.list[number_]);
        keeps_all &= listed->is_kept();
      }
      return keeps_all;
    }
    const bool is_padded = members_.layout == GroupLayout::kPadded;
    const bool drops_rows = is_padded && (members_.list || members_.mask);
    for (int64_t number = std::exchange(number_, end); number < end;) {
      while (number >= range_end_) {
        ++range_;
        range_end_ = range_ == members_.groups ? INT64_MAX
                     : is_padded               ? (range_ + 1) * members_.rows
                                               : members_.list[range_ + 1];
      }
      const int64_t group = range_ == members_.groups ? -1 : range_;
      const int64_t stop = min(end, range_end_);
      keeps_all &= !drops_rows && group >= 0;
      if (drops_rows || members_.gather) {
        for (; number < stop; ++number)
          *listed++ =
              members_.at(number, drops_rows ? members_.if_padded_keeps(number, group) : group);
      }
      for (int64_t row = is_padded ? number - group * members_.rows : number; number < stop;
           ++number, ++row)
        *listed++ = {number, group, row, row};
    }
    return keeps_all;
  }

 private:
  const Members& members_;
  int64_t number_;
  // The last member's group, or -1 or `groups` for the rows outside all segments, and where it
  // ends.
  int64_t range_ = -1;
  int64_t range_end_;
};

template <class Visit>
REDUCE_INLINE void for_each_member(const Members& members, RowRange numbers, const Visit& visit) {
  constexpr int kListed = 64;
  MemberCursor cursor(members, numbers.begin);
  Member listed[kListed];
  for (int64_t number = numbers.begin; number < numbers.end; number += kListed) {
    const auto count = static_cast<int>(min<int64_t>(kListed, numbers.end - number));
    cursor.take(listed, count);
    for (int i = 0; i < count; ++i) visit(listed[i]);
  }
}

// Calls `task(numbers)` on even parts of the members, none of them empty.
template <class Task>
void split_members(const Threads& threads, const Members& members, const Task& task) {
  threads.split(members.size(), threads.useful_for(members.size(), members.columns),
                [&](int64_t /*part*/, int64_t begin, int64_t end) {
                  if (begin < end) task(RowRange{begin, end});
                });
}

}  // namespace reduce::cpu
