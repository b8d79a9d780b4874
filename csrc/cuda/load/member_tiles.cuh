// Shares the members of a grouping among blocks by their number, whatever the groups' lengths.
// A block first finds the groups of its members, all at once. Then its threads lie across some
// units of a row, a tile, and down the members. All members have their first tile done before the
// second.
#pragma once

#include "cuda/device/index_checks.cuh"

namespace reduce::cuda {

// Of segments: the last group that starts at or before `row`, or 0. The whole warp searches.
REDUCE_DEVICE int64_t group_at_by_warp(const Groups& segments, int64_t row) {
  constexpr int kWaysLog2 = 5;
  int64_t group = 0;
  for (int shift = (bit_width(segments.groups) - 1) / kWaysLog2 * kWaysLog2; shift >= 0;
       shift -= kWaysLog2) {
    const int64_t candidate = group + (int64_t{lane_in_warp()} << shift);
    const bool has_started = candidate < segments.groups && segments.list[candidate] <= row;
    group += int64_t{bit_width(__ballot_sync(kWholeWarp, has_started) | 1) - 1} << shift;
  }
  return group;
}

struct MemberTiles {
  Members members;
  FastDivisor<int64_t> parts;  // of the members, a block for each
  FastDivisor<int> across;     // the units of a tile
  int down;
  int block_rows;
  int64_t units;
  // Segments of up to this many rows count as not kept.
  int64_t skipped_rows = -1;

  // `lanes`, a power of two, adjacent units go to adjacent lanes of one warp.
  static MemberTiles of(const Context& context, const Members& members, int64_t units,
                        int lanes = 1, int64_t most_across = ElementwisePolicy::kMaxAcross) {
    const int64_t tiles = max<int64_t>(ceil_div(units, most_across), 1);
    const auto across = static_cast<int>(max<int64_t>(ceil_div(units, tiles * lanes), 1) * lanes);
    const int down = kSimpleThreads / across;
    const int64_t resident =
        context.multiprocessors() * context.device().threads_per_sm / kSimpleThreads;
    const int64_t steps =
        std::clamp<int64_t>(members.size() / down * tiles / resident, 1,
                            min(ElementwisePolicy::kMaxSteps, ElementwisePolicy::kMaxRows / down));
    const auto block_rows = static_cast<int>(steps * down);
    // One block at least, and enough to check the lists.
    const int64_t checked = members.layout == GroupLayout::kIndex
                                ? 0
                                : members.groups / (kSimpleThreads * kChecksPerThread);
    const int64_t parts = max(ceil_div(members.size(), block_rows), 1 + min(checked, resident));
    return {members, FastDivisor<int64_t>(parts), FastDivisor<int>(across), down, block_rows,
            units};
  }

  // An index reads the groups' rows at random. If they overflow the cache, these tiles are narrow
  // enough that one of each does not.
  static MemberTiles cached(const Context& context, const Members& members, int64_t units,
                            int64_t bytes_per_unit) {
    int64_t most = ElementwisePolicy::kMaxAcross;
    if (members.layout == GroupLayout::kIndex &&
        members.rows / ElementwisePolicy::kMinRereads >= members.groups) {
      const int64_t room = context.device().l2_bytes / ElementwisePolicy::kCacheDivisor;
      while (most > ElementwisePolicy::kMinAcross && most * bytes_per_unit * members.groups > room)
        most /= 2;
    }
    return of(context, members, units, 1, most);
  }

  LaunchShape shape() const {
    return {parts.value * max<int64_t>(ceil_div(units, across.value), 1), kSimpleThreads,
            block_rows * sizeof(int64_t)};
  }

  REDUCE_DEVICE int64_t first_number() const { return parts.remainder(blockIdx.x) * block_rows; }
  REDUCE_DEVICE int64_t first_unit() const { return parts.quotient(blockIdx.x) * across.value; }
  REDUCE_DEVICE int rows_of_block() const {
    return static_cast<int>(
        max<int64_t>(min<int64_t>(block_rows, members.size() - first_number()), 0));
  }

  // The thread's first member in the block, which is past them all if it has no unit.
  REDUCE_DEVICE int own_row() const {
    const int row = across.quotient(thread_in_block());
    return row < down && own_unit() < units ? row : block_rows;
  }
  REDUCE_DEVICE int64_t own_unit() const {
    return first_unit() + across.remainder(thread_in_block());
  }

  // Once find_groups() has run: that of the block's k-th member, or -1.
  static REDUCE_DEVICE int64_t group_of(int k) { return dynamic_shared<int64_t>()[k]; }

  // Says whether any member is kept, and calls `note(k, group)` for those.
  template <class Note>
  REDUCE_DEVICE bool find_groups(const Note& note) const {
    if (members.layout != GroupLayout::kIndex && members.list) {
      for (int64_t group = thread_in_grid(); group < members.groups; group += threads_in_grid())
        checked_rows(members, group);
    }
    const int64_t first = first_number();
    const int rows = rows_of_block();
    const RowRange near = members.is_ragged() ? segments_among({first, first + rows}) : RowRange{};
    bool any = false;
    for (int k = thread_in_block(); k < rows; k += kSimpleThreads) {
      const int64_t group = checked_source(first + k, listed_group(first + k, near));
      dynamic_shared<int64_t>()[k] = group;
      if (group >= 0) note(k, group);
      any |= group >= 0;
    }
    return __syncthreads_or(any) != 0;
  }

  REDUCE_DEVICE bool find_groups() const {
    return find_groups([](int /*k*/, int64_t /*group*/) {});
  }

  // Calls `visit(member, unit, is_present)` equally often in every thread.
  template <class Visit>
  REDUCE_DEVICE void for_each(const Visit& visit) const {
    const int64_t first = first_number();
    const int rows = rows_of_block();
    const int row = own_row();
    const int64_t unit = own_unit();
#pragma unroll 1
    for (int step = 0; step < rows; step += down) {
      const int k = step + row;
      visit(members.at(first + k, k < rows ? group_of(k) : -1), unit, k < rows);
    }
  }

 private:
  // The groups from that of the first of these rows to that of the last. It has none if they are
  // all skipped: a segment that is longer than the rows holds one of their ends.
  REDUCE_DEVICE RowRange segments_among(RowRange rows) const {
    __shared__ int64_t ends[2];
    if (members.groups == 0) return {};
    const int warp = thread_in_block() / kWarp;
    if (warp < 2) {
      const int64_t group = group_at_by_warp(members, warp == 0 ? rows.begin : rows.end - 1);
      if (lane_in_warp() == 0) ends[warp] = group;
    }
    __syncthreads();
    if (rows.size() <= skipped_rows &&
        max(members.rows_of(ends[0]).size(), members.rows_of(ends[1]).size()) <= skipped_rows)
      return {};
    return {ends[0], ends[1] + 1};
  }

  REDUCE_DEVICE int64_t listed_group(int64_t number, RowRange near) const {
    if (members.layout == GroupLayout::kPadded)
      return members.if_padded_keeps(number, number / members.rows);
    if (members.layout == GroupLayout::kIndex)
      return checked_group(members, members.list[number], /*is_present=*/true,
                           /*of_rows=*/members.groups_are_rows);
    if (near.size() <= 0) return -1;
    while (near.size() > 1) {
      const int64_t middle = (near.begin + near.end) / 2;
      const bool has_started = members.list[middle] <= number;
      near = {has_started ? middle : near.begin, has_started ? near.end : middle};
    }
    const RowRange rows = members.rows_of(near.begin);
    return rows.begin <= number && number < rows.end && rows.size() > skipped_rows ? near.begin
                                                                                   : -1;
  }

  REDUCE_DEVICE int64_t checked_source(int64_t number, int64_t group) const {
    if (!members.gather || (group < 0 && !members.gather.checks_unread)) return group;
    if (members.gather.holds(members.gather[number])) return group;
    fail_on_order();
    return -1;
  }
};

// A bit for each column of byte `unit` of a member's ties in which `matches(value, extreme)`.
template <class T, class Matches>
REDUCE_DEVICE unsigned matches_of_unit(const Job& job, const Member& member, int64_t unit,
                                       const Matches& matches) {
  using Byte = Pack<T, kTiesPerByte>;
  const int64_t column = unit * kTiesPerByte;
  const int64_t stride = job.values.column_stride;
  const T* values = static_cast<const T*>(job.values.data) +
                    job.values.offset_of(member.group, member.source) + column * stride;
  const T* ends = static_cast<const T*>(job.only_extreme()) + member.group * job.columns + column;
  unsigned bits = 0;
  if (job.columns - column < kTiesPerByte) {
    for (int i = 0; i < job.columns - column; ++i)
      bits |= matches(values[i * stride], ends[i]) ? 1U << i : 0U;
    return bits;
  }
  const Byte own = Byte::load(values, stride);
  const Byte end = Byte::load(ends, 1);
#pragma unroll
  for (int i = 0; i < kTiesPerByte; ++i) bits |= matches(own[i], end[i]) ? 1U << i : 0U;
  return bits;
}

}  // namespace reduce::cuda
