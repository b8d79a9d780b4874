// Shares the members of a grouping among threads by their number, whatever the groups' lengths.
#pragma once

#include "cpu/threads.h"
#include "maps/members.h"

namespace reduce::cpu {

// Of segments: the last group that starts at or before `row`, or -1.
inline int64_t group_at(const Groups& groups, int64_t row) {
  return groups.list.visit([&](const auto* offsets) -> int64_t {
    return std::upper_bound(offsets, offsets + groups.groups + 1, row) - offsets - 1;
  });
}

// Calls `visit(member)` for these numbers, from one place so that it is inlined once.
template <class Visit>
REDUCE_INLINE void for_each_member(const Members& members, RowRange numbers, const Visit& visit) {
  if (numbers.size() == 0) return;
  const bool is_padded = members.form == Form::kPadded;
  // The range that the last member lay in, as the one before the first.
  int64_t range = -1;
  if (is_padded) range = numbers.begin / members.rows - 1;
  if (members.is_ragged()) range = group_at(members, numbers.begin) - 1;
  int64_t range_end = members.form == Form::kIndex ? INT64_MAX : numbers.begin;
  for (int64_t number = numbers.begin; number < numbers.end; ++number) {
    while (number >= range_end) {
      ++range;
      range_end = range == members.groups ? INT64_MAX
                  : is_padded             ? (range + 1) * members.rows
                                          : members.list[range + 1];
    }
    int64_t group = members.form == Form::kIndex ? members.list[number] : range;
    if (is_padded) group = members.if_padded_keeps(number, group);
    if (group == members.groups) group = -1;
    visit(members.at(number, group));
  }
}

// Calls `task(numbers)` on even parts of the members.
template <class Task>
void split_members(const Threads& threads, const Members& members, const Task& task) {
  threads.split(members.size(), threads.useful_for(members.size(), members.columns),
                [&](int64_t /*part*/, int64_t begin, int64_t end) { task(RowRange{begin, end}); });
}

}  // namespace reduce::cpu
