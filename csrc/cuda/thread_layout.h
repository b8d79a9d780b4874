// How the segmented routes deal their work out to threads.
//
// A tile is the few adjacent outputs of one group that a thread keeps totals for. The threads that
// share a tile are a thread group, and each of them is a lane. Lanes take the tile's rows in turn.
#pragma once

#include "cuda/device_info.h"
#include "cuda/fast_divisor.h"
#include "cuda/path.h"
#include "job/job.h"

namespace reduce::cuda {

// From the lowest, the bits of a thread's number are: its tile among 2^across_log2 neighbouring
// tiles, its lane, and then further tiles. The strided and gathered loaders, and the routes other
// than the segmented one, need an across_log2 of 0.
struct ThreadLayout {
  FastDivisor<int64_t> tiles{1};  // in each group
  int lanes_log2 = 0;
  int across_log2 = 0;
  // The whole warp takes a ragged group with more rows than this, unless the group is long.
  int max_rows = INT32_MAX;
  // A ragged group with at least this many rows is long, and is left to the fixed-point route.
  int long_rows = INT32_MAX;
};

// A ThreadLayout with the size of its launch.
struct GridLayout : ThreadLayout {
  int turns = 1;  // a block takes this many blocks' worth of tiles, one after another
  int threads = 0;
  int64_t blocks = 0;
  int64_t blocks_per_tile = 1;  // several only in the scope of a cluster or the grid

  // Where whole blocks take one column, `blocks` counts the columns, and blocks_z the groups.
  int64_t blocks_z = 1;

  Scope scope() const {
    if (blocks_per_tile > 1) return Scope::kGrid;
    return lanes_log2 + across_log2 > kWarpLog2 ? Scope::kBlock : Scope::kWarp;
  }
};

// A ragged group is long if it has at least 2^long_rows_log2(job) rows.
int long_rows_log2(const Job& job);

// Each method lays out one kind of path, in the `forced` scope if the path can have that scope.
struct LayoutChooser {
  const Job& job;
  const DeviceInfo& device;
  Scope forced;
  bool is_conditional;  // whether the kernel will most likely find its work already done

  // For thread groups within one block, each with a tile of `shape.columns` of the `outputs`.
  GridLayout in_block(LoaderShape shape, int64_t outputs, int max_lanes) const;
  // The same for the general and weighted loaders, whose thread groups may be interleaved.
  GridLayout interleaved(LoaderShape shape) const;
  // The same for a loader of gathered vectors, whose thread groups stay within a warp.
  GridLayout gathered(LoaderShape shape, bool takes_turns) const;
  GridLayout strided_in_cluster() const;
  GridLayout strided_in_grid() const;
  GridLayout nd(LoaderShape shape) const;
  // For the kernel that merges the totals of the blocks of `first`. Each tile there is one output.
  GridLayout merging(const GridLayout& first, bool is_nd) const;
};

}  // namespace reduce::cuda
