// Every launch constant, with its reason. None of them can change a result.
#pragma once

#include <cstdint>

namespace reduce::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffU;
// Kernels that give each thread one element.
inline constexpr int kSimpleThreads = 256;
// Those that write to scattered places give it this many, so that its loads go out together.
inline constexpr int kScatteredPerThread = 4;

// A grid grows until no thread checks more than this many entries of a list.
inline constexpr int kChecksPerThread = 16;

// In place, each thread of a row checks all of it, which is quadratic in its width.
inline constexpr int64_t kMaxColumnsCheckedInPlace = 16;
// A thread that marks rows takes about this many columns, so that points need no lanes to share.
inline constexpr int64_t kColumnsPerMarker = 4;

// Long groups, by blocks.

// A multiple of 3, so that all threads of a block work on N×3 data.
inline constexpr int kLongThreads = 384;
// Leaves each thread 80 registers: a bundle of terms and its slices, without spills.
inline constexpr int kLongBlocksPerSm = 2;
// Loads in flight for each thread. With 16 bytes each they cover the latency of HBM3.
inline constexpr int kLongLoads = 4;
// Loads' worth that a block prefetches as it starts. Prefetching more was slower.
inline constexpr int kWarmLoads = 2;
// The shared memory for a block's accumulators. More would shrink the L1 cache.
inline constexpr int kBinBytes = 40 * 1024;
// The widest row that the packed reader takes, and the sums one block holds in float64.
inline constexpr int kTileSums = 64;
// Later waves of blocks even out uneven groups, but each block costs as much as four steps.
inline constexpr int64_t kStepsPerWaveBlock = 8;
inline constexpr int kMaxWaves = 4;
// Bits kept free above the first bundle, so that a window seldom moves.
inline constexpr int kWindowHeadroom = 3;
// The same for products, whose window has room to spare.
inline constexpr int kProductHeadroom = 10;
// Threads whose first bundles lie this many binades apart keep as many more free.
inline constexpr int kWideSpread = 12;
// Two slices hold the half types, and 104 bits of float64. float32 needs a third for a height
// beside a UTM northing, and six for softmax outputs, which only packed rows leave the registers
// for.
inline constexpr int kLeastSlices = 2;
inline constexpr int kSomeSlices = 3;
inline constexpr int kManySlices = 6;
// Bundles that skip the window after two in a row did not fit it.
inline constexpr int kDirectBundles = 32;

// Short groups, by teams.

// Small blocks free their multiprocessor sooner when groups are uneven.
inline constexpr int kShortThreads = 128;
// The most with which a block of kMaxTeam threads can run.
inline constexpr int kTeamRegisters = 64;
// A lone small cloud is bound by latency, so it gets as many threads as a block can have.
inline constexpr int kMaxTeam = 1024;
// Up to here a team beats two launches. The second limit holds while each team has its own
// multiprocessor, or a cluster of them.
inline constexpr int64_t kShortRows = 4096;
inline constexpr int64_t kLoneShortRows = 16384;
// Lets 1,536 threads share a multiprocessor; strided single columns need no more.
inline constexpr int kLeanRegisters = 40;
// Lets 1,280 threads of four columns share one.
inline constexpr int kQuadRegisters = 48;
// Under this, a thread for each column finishes sooner than a thread for four.
inline constexpr int64_t kMinQuadElements = 1 << 20;
// A team grows while each lane still gets a bundle of rows: wider teams coalesce better.
inline constexpr int64_t kRowsPerLane = 8;
// With this many threads across a row, loads coalesce with no help from lanes.
inline constexpr int64_t kWideUnits = 8;
// More lanes than this would leave such a warp less than a sector or two of each row.
inline constexpr int64_t kWideLanesPerSlot = 2;
// In a ragged job, a group this many rows a lane long is taken by its whole warp ...
inline constexpr int64_t kMaxRowsPerLane = 64;
// ... and one of this many rows by whole blocks, whose set-up it then outweighs.
inline constexpr int64_t kMinLongRows = 1024;
// A team takes longer over the extremes and ties of that many wide rows than the card does over
// half a million. So blocks, whose records of extremes are small, take such groups earlier, as long
// as no more than kMaxLongGroups can be long.
inline constexpr int64_t kMinLongExtremeRows = 256;
inline constexpr int64_t kMaxLongGroups = 2048;

// Gathered teams take tiny groups in turns, up to this many rows, while this many blocks are left.
inline constexpr int kRowsInTurns = 8;
inline constexpr int64_t kMinTurnBlocksPerSm = 64;

// Covariance teams take this many columns, and centering teams this many at a time.
inline constexpr int kPointColumns = 3;
// Covariance teams need this many registers for a bundle of points and all their totals.
inline constexpr int kPointTeamRegisters = 96;
inline constexpr int kPointTeamLanes = 256;
// Centering teams save launches. Past these sizes, separate kernels for the mean and the points are
// faster (H100). The last limit does not hold for narrow points of up to three columns.
inline constexpr int64_t kMaxCenteredColumns = 16;
inline constexpr int64_t kMaxCenteredCloud = 3 * kLoneShortRows;
inline constexpr int64_t kMaxCenteredElements = 1 << 21;
// Loads in flight for each thread that measures rows, and for each that moves values or packs.
inline constexpr int kCenteredRows = 4;
inline constexpr int kCenteredElements = 6;
inline constexpr int kCenteredPacks = 3;
// The blocks that must fit a multiprocessor. Without these, the rare loops for a radius that
// overflows would take the registers of a further block.
inline constexpr int kMeasuringBlocksPerSm = 5;
inline constexpr int kMovingBlocksPerSm = 3;
// A block's share of a long cloud: two rounds of those loads of points, or of packs.
inline constexpr int64_t kStretchElements = 2 * kCenteredRows * 3 * kSimpleThreads;

// Medium groups, by strips.

// Elements times their stride, as a team takes one column from each line that it reads. Past here
// the blocks' 16-byte loads repay their set-up.
inline constexpr int64_t kMaxStripTraffic = 1 << 24;
// A lone column of adjacent rows wastes no line, and is quicker by strips up to here.
inline constexpr int64_t kMaxStripElements = 1 << 25;
// A precise result is read again if a tiny value makes a strip's sum round. Among a million normal
// values that happens so often that blocks are faster: 25 µs against 35 to center 1M×3 (H200).
inline constexpr int64_t kMaxPreciseStripRows = 1 << 18;
// Columns this long are bound by memory, and get as many of the largest blocks as run at once.
inline constexpr int64_t kMinLongStripRows = 1 << 23;
// As many merging blocks as run at once.
inline constexpr int kStripItemsPerSm = 2;
// More were slower on a million points.
inline constexpr int kStripThreadsPerSm = 1536;
inline constexpr int kStripThreads = 512;
// Lets 2,048 threads share a multiprocessor.
inline constexpr int kStripRegisters = 32;
// One warp merges them, with all its loads in flight.
inline constexpr int kMaxStrips = 256;
// Blocks wait in case a column must be read again. Each makes the usual case a little slower.
inline constexpr int kMaxHelpers = 64;
inline constexpr int kMaxLongHelpers = 128;
inline constexpr int64_t kRowsPerHelper = 16384;

// The shortest of them, by clusters.

// The most that every whole card with clusters runs together. Each thread then has one bundle to
// read.
inline constexpr int kClusterBlocks = 8;
inline constexpr int kClusterThreads = 256;
// A cluster waits until all its blocks can start. With this many multiprocessors to choose from, a
// kernel that holds a few of them cannot keep it waiting.
inline constexpr int kMinClusterMultiprocessors = 4 * kClusterBlocks;
// With fewer, one block is as fast.
inline constexpr int64_t kMinClusterRows = 2048;

// Whole groups, by axes.

// Fewer are bound by latency, of which blocks have the most.
inline constexpr int64_t kMinAxesElements = 1 << 20;
// With fewer long outputs, strips and blocks are as fast, and never read one again alone.
inline constexpr int64_t kMinAxesOutputs = 32;
// Narrower rows are one run of memory for the blocks, and fewer rows need no lanes.
inline constexpr int64_t kMinAxesColumns = 16;
inline constexpr int64_t kMinAxesRows = 17;
// With more rows, across or along memory, blocks keep up with torch. They need no float64, and read
// no data twice.
inline constexpr int64_t kMaxAxesRowsAcross = 1 << 15;
inline constexpr int64_t kMaxAxesRowsAlong = 1 << 19;
// From here on, aligned packs outweigh reading the values at a row's two ends one by one.
inline constexpr int kMinUnalignedRowBytes = 256;
// Neighbouring threads read this much together. More left fewer lanes, and was no faster.
inline constexpr int kAxesLineBytes = 128;
// As many as run at once with the most registers.
inline constexpr int kAxesThreadsPerSm = 1024;
inline constexpr int kMaxAxesThreads = 512;
// Threads that take more steps leave the card idle at the end, and fewer spend theirs on merging.
inline constexpr int kMaxAxesSteps = 32;
// A second kernel takes as long as this many steps.
inline constexpr int kMaxLoneSteps = 4;
// Warps that wait in case outputs must be read again. Each merges its output's intervals itself, so
// there are only many if that is little beside the job.
inline constexpr int kMinAxesHelpers = 512;
inline constexpr int kMaxAxesHelpers = 4096;
inline constexpr int64_t kAxesElementsPerHelper = 1 << 17;

// Merging.

// The partial results of a whole device then take one round trip to the L2 cache.
inline constexpr int kMergeThreads = 1024;
inline constexpr int kPartialsPerThread = 8;
// Ragged groups share the parts, so each has few.
inline constexpr int kRaggedMergeThreads = 128;
// As many as start at once.
inline constexpr int kRaggedMergeBlocksPerSm = 4;
// Each thread needs 1.7 KiB of shared memory for a long division.
inline constexpr int kFinishThreads = 16;

// Scatter.

inline constexpr int kScatterThreads = 512;
inline constexpr int kScatterBlocksPerSm = 2;
// With fewer copies of each accumulator, a sorted index collides more than sorting costs.
inline constexpr int kMinScatterReplicas = 4;
// A block reads at least this much, to outweigh clearing and writing out its accumulators.
inline constexpr int64_t kMinScatterElements = 8192;
// Fixed-point atomics take six more launches than sorting, and win from here on ...
inline constexpr int64_t kMinDigitRows = 1 << 17;
// ... for rows that fit two sectors with their count. Wider rows gather well after a sort, also for
// their ends.
inline constexpr int kMaxDigitFields = 8;
// With fewer rows in a group, the table is larger than the input and no faster than a sort.
inline constexpr int64_t kMinDigitGroupRows = 4;
// Copies of the table, up to this many groups in all, keep atomics from queueing on one address.
inline constexpr int64_t kDigitGroups = 1 << 16;
inline constexpr int kMaxTableCopies = 64;

// An idle card runs all of the sort's blocks at once, so each takes one tile of each phase.
inline constexpr int kSortThreads = 512;
inline constexpr int kSortBlocksPerSm = 2;
// From here on it is worth two idle launches to look whether each group has one row at most.
inline constexpr int64_t kMinLoneElements = 1 << 23;
// Counts of this many groups are kept in shared memory, where their atomics do not queue.
inline constexpr int64_t kSharedCounts = 4096;

// Modes take as many columns at once as have this many elements, to bound their table.
inline constexpr int64_t kModeElements = 1 << 22;

// Elementwise kernels.

inline constexpr int kElementwiseThreads = 256;
// Threads across a row. With more, some widths would leave over a fifth of a block idle.
inline constexpr int64_t kElementwiseUnits = 64;
// A thread's rows, if that still fills the device. They outweigh the block's search for their
// groups.
inline constexpr int64_t kElementwiseSteps = 16;
// The most rows of a block, whose groups it keeps in shared memory.
inline constexpr int64_t kElementwiseRows = 1024;
// Rows of groups that an index reads this often are worth keeping in this share of the L2 cache, in
// tiles of no fewer packs than fill a cache line.
inline constexpr int64_t kMinRereads = 4;
inline constexpr int kGatheredCacheDivisor = 3;
inline constexpr int kMinLineUnits = 8;
// The counts of ties that a block keeps in shared memory: all of a scatter to bins.
inline constexpr int kSharedTieCounts = 4 * kScatterThreads;

// Voxels.

// A block's tile of a cloud that is sorted in one launch, with at most a block to a multiprocessor.
inline constexpr int kVoxelSortThreads = 512;
inline constexpr int kVoxelSortRows = 4 * kVoxelSortThreads;
// Leaves a thread room for four points and its bounding box.
inline constexpr int kBoundingBoxBlocksPerSm = 3;
// Rows look up their voxels while the keys and their directory take about half of the L2 cache.
inline constexpr int64_t kCacheBytesPerVoxel = 24;
// Scattered writes are several times faster while their target fits this share of the L2 cache,
// which pays for reading their source up to kMaxInversePasses times.
inline constexpr int kInverseCacheDivisor = 2;
inline constexpr int kMaxInversePasses = 8;

}  // namespace reduce::cuda
