// Which tile and which rows each thread of the segmented routes takes, by its ThreadLayout.
#pragma once

#include "cuda/device/thread_group.cuh"
#include "cuda/load/nd.cuh"

namespace reduce::cuda {

// One thread's tile and rows. `Index` is int where the plan has checked that the numbers of tiles
// and rows fit an int, and int64 elsewhere.
template <class Index>
struct Assignment {
  ThreadGroup threads;
  Index number;  // of the tile, among those of all groups
  Index group = 0;
  Index tile;  // in its group
  Index begin = 0;
  Index count = 0;  // of the rows; it is 0 unless `is_taken`
  bool exists;      // the last block may have threads past the last tile
  bool is_taken;    // by this thread group, and not by the whole warp or the fixed-point route
  bool is_left_to_warp = false;

  REDUCE_DEVICE Assignment(const ThreadLayout& layout, const Groups& groups, ThreadGroup lanes,
                           Index tile_number)
      : threads(lanes), number(tile_number) {
    using Unsigned = std::make_unsigned_t<Index>;
    const auto quotient = static_cast<Index>(layout.tiles.quotient(static_cast<Unsigned>(number)));
    tile = number - quotient * static_cast<Index>(layout.tiles.value);
    is_taken = exists = quotient < static_cast<Index>(groups.groups);
    if (!exists) return;
    group = quotient;
    count = static_cast<Index>(groups.rows);
    if (!groups.list) return;
    const RowRange rows = checked_rows(groups, group);
    const auto size = static_cast<Index>(rows.size());
    const bool is_long = size >= layout.long_rows;
    is_left_to_warp = !is_long && size > layout.max_rows && threads.lanes_log2 < kWarpLog2;
    is_taken = !is_long && !is_left_to_warp;
    begin = static_cast<Index>(rows.begin);
    count = is_taken ? size : 0;
  }

  REDUCE_DEVICE Assignment(const ThreadLayout& layout, const NdView& view, ThreadGroup lanes,
                           Index tile_number)
      : threads(lanes), number(tile_number), tile(tile_number) {
    is_taken = exists = number < static_cast<Index>(layout.tiles.value);
    count = exists ? static_cast<Index>(view.rows) : 0;
  }

  // For whole blocks that take one column of padded group blockIdx.z. With `reports` false, a later
  // kernel must report a bad length, and this kernel is spared the function call that does so.
  REDUCE_DEVICE Assignment(const Groups& groups, ThreadGroup lanes, unsigned column, bool reports)
      : threads(lanes),
        number(blockIdx.z * gridDim.x + column),
        group(blockIdx.z),
        tile(column),
        count(static_cast<Index>(groups.rows)),
        exists(true),
        is_taken(true) {
    if (__builtin_expect(static_cast<bool>(groups.list), 0))
      count = checked_rows(groups, group, reports).end;
  }

  REDUCE_DEVICE bool stores() const { return is_taken && threads.lane() == 0; }
  REDUCE_DEVICE ThreadTile thread_tile() const { return {group, tile}; }

  // The rows of this lane, if its block is number `block` of the `blocks` that share the tile.
  REDUCE_DEVICE LaneRows rows(unsigned block = 0, unsigned blocks = 1) const {
    const int lane = static_cast<int>(block << threads.lanes_log2) + threads.lane();
    return {{begin + lane, begin + count}, static_cast<int>(blocks << threads.lanes_log2)};
  }
};

// Returns `value`, in a way that the compiler cannot see through. A retry works out its assignment
// anew from such a value, so that the first pass keeps nothing in registers for the retry.
template <class Value>
REDUCE_DEVICE Value opaque(Value value) {
  return __shfl_sync(kWholeWarp, value, lane_in_warp());
}

// The number of the tile that a thread of block `block` starts with.
template <class Index>
REDUCE_DEVICE Index tile_number(ThreadGroup threads, unsigned block) {
  const unsigned thread = threadIdx.x;
  const unsigned across = 1U << threads.across_log2;
  return static_cast<Index>(block) * static_cast<Index>(blockDim.x >> threads.lanes_log2) +
         static_cast<Index>((thread >> threads.lanes_log2 & (0 - across)) +
                            (thread & (across - 1)));
}

// Calls `reduce(assignment)` on the thread group's tile, and gets a bit for each output that is
// left undecided. If any thread that synchronises with this one has such bits, `retry(assignment,
// bits)` gets the same tile. The whole warp then calls `retry` on each of its tiles that had too
// many rows for one thread group. Only `retry` lies in a loop, so the usual case keeps its
// registers.
template <class Index, bool kMaySpanWarps = true, class Reduce, class Retry>
REDUCE_DEVICE void reduce_and_retry(const ThreadLayout& layout, const Groups& groups,
                                    ThreadGroup threads, unsigned block, const Reduce& reduce,
                                    const Retry& retry) {
  if constexpr (!kMaySpanWarps) __builtin_assume(!threads.spans_warps());
  const Assignment<Index> work(layout, groups, threads, tile_number<Index>(threads, block));
  const unsigned undecided = reduce(work);
  if (__builtin_expect(!threads.any(undecided != 0 || work.is_left_to_warp), 1)) return;

  unsigned waiting = __ballot_sync(kWholeWarp, work.is_left_to_warp && threads.lane() == 0);
  const Index first_number = opaque(work.number);
#pragma unroll 1
  for (bool retries = threads.any(undecided != 0); retries || waiting != 0; retries = false) {
    __syncwarp();  // The stores of `retry` must follow the warp's earlier stores.
    const Index number =
        __shfl_sync(kWholeWarp, first_number, retries ? lane_in_warp() : pop_lane(waiting));
    const ThreadGroup takers = retries ? threads : ThreadGroup{kWarpLog2};
    if constexpr (!kMaySpanWarps) __builtin_assume(!takers.spans_warps());
    retry(Assignment<Index>(layout, groups, takers, number), retries ? undecided : ~0U);
  }
}

}  // namespace reduce::cuda
