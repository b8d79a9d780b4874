// Every launch constant, with its reason. None of them can change a result.
#pragma once

#include <cstdint>

namespace reduce::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffU;
// Kernels that give each thread one element.
inline constexpr int kSimpleThreads = 256;

// Long groups.

// A multiple of 3, so that all threads of a block work on N×3 data.
inline constexpr int kLongThreads = 384;
// Leaves each thread 80 registers: a tile of terms and its slices, without spills.
inline constexpr int kLongBlocksPerSm = 2;
// Loads in flight for each thread. With 16 bytes each they cover the latency of HBM3.
inline constexpr int kLongLoads = 4;
// The shared memory for a block's accumulators. More would shrink the L1 cache.
inline constexpr int kCellBytes = 32 * 1024;
// The widest row that the packed reader takes, and the sums one block holds in float64.
inline constexpr int kTileSums = 64;
// Later waves of blocks even out slow multiprocessors, but each block costs a flush.
inline constexpr int64_t kBytesPerWaveBlock = 512 * 1024;
inline constexpr int kMaxWaves = 4;
// Bits kept free above the first tile, so that a window seldom moves.
inline constexpr int kWindowHeadroom = 3;
// Tiles that skip the window after two in a row did not fit it.
inline constexpr int kDirectTiles = 32;

// Short groups.

inline constexpr int kShortThreads = 256;
// A lone small cloud is bound by latency, so it gets as many threads as a block can have.
inline constexpr int kMaxTeam = 1024;
// Up to here a team beats two launches. The second limit holds while each team has its own
// multiprocessor.
inline constexpr int64_t kShortRows = 4096;
inline constexpr int64_t kLoneShortRows = 16384;
// Rows for each lane that make the shuffles after them negligible.
inline constexpr int64_t kRowsPerLane = 16;
// With this many threads across a row, loads coalesce with no help from lanes.
inline constexpr int64_t kWideUnits = 8;
// In a ragged batch, a group this many rows a lane long is taken by its whole warp ...
inline constexpr int64_t kMaxRowsPerLane = 64;
// ... and one of this many rows by whole blocks, whose set-up it then outweighs.
inline constexpr int64_t kMinLongRows = 1024;

// Merging.

inline constexpr int kMergeThreads = 256;
// Past this many partial results, a wider block saves a round trip to the L2 cache.
inline constexpr int kManyPartials = 128;
inline constexpr int kWideMergeThreads = 1024;

// Scatter.

inline constexpr int kScatterThreads = 512;
inline constexpr int kScatterBlocksPerSm = 2;
// With fewer copies of each accumulator, a sorted index collides more than sorting costs.
inline constexpr int kMinScatterReplicas = 8;

}  // namespace reduce::cuda
