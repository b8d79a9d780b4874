// A small cloud from its bounding box to its numbered voxels in the phases of one launch, since
// launches and waits would be most of its time. A tile is VoxelPolicy::kSortRows consecutive
// places.
//
// An item is a key with its row's number below it, as scattered writes are most of a pass.
// The sort takes 8 bits of the keys at a time, lowest first. A row's new place counts the rows with
// a lower digit, then those with its own in earlier tiles, in earlier warps of its tile, and
// earlier in its warp. So it is stable, and rows end up by voxel and then by number.
#include <cub/block/block_scan.cuh>

#include "cuda/device/phases.cuh"
#include "cuda/voxels/voxel_steps.cuh"

namespace reduce::cuda {
namespace {

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kWarps = VoxelPolicy::kSortThreads / kWarp;
constexpr int kRows = VoxelPolicy::kSortRows / VoxelPolicy::kSortThreads;
static_assert(VoxelPolicy::kSortThreads == 2 * kDigits, "two threads add up each digit");
using Scan = cub::BlockScan<int, VoxelPolicy::kSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Workspace {
  TicketCounter* tickets;
  SmallSort::Outcome* outcome;
  BoundingBox* boxes;  // for each tile
  uint64_t* items;
  uint64_t* staged;  // each tile's items in the order of one digit, and in the end the sorted keys
  int* rows;
  int* started;
  int* counts;  // for each tile and digit
  int* starts;  // for each tile and digit: where its items begin in the staged tile
  int size;
  int row_bits;
};

// A warp's places follow each other, and a thread's i-th ones follow its earlier ones.
REDUCE_DEVICE int place_of(int tile, int i) {
  const int warp = tile * kWarps + thread_in_block() / kWarp;
  return (warp * kRows + i) * kWarp + lane_in_warp();
}

REDUCE_DEVICE int digit_in(uint64_t item, int shift) {
  return static_cast<int>(item >> shift) & (kDigits - 1);
}

REDUCE_DEVICE void bound_tile(const VoxelGrid& grid, const Workspace& space, int tile) {
  BoundingBox own;
  with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
    add_to_box<kRows>(fixed, own, [&](int i) { return place_of(tile, i); });
  });
  merge_in_block(own);
  if (threadIdx.x == 0) space.boxes[tile] = own;
}

// Whether the cells fit an item, with `word` as their key. If not, the host sorts or says why not.
REDUCE_DEVICE bool merge_tile_boxes(const VoxelGrid& grid, const Workspace& space, BoundingBox& box,
                                    KeyWord& word) {
  bool fits = false;
  if (thread_in_block() < kWarp) {
    BoundingBox own;
#pragma unroll 2
    for (unsigned tile = threadIdx.x; tile < gridDim.x; tile += kWarp) own.merge(space.boxes[tile]);
    ThreadGroup{kWarpLog2}.merge(own);
    if (threadIdx.x == 0) {
      box = own;
      box.read_origin(grid);
      fits = own.kept > 0 && box.is_in_range(grid);
      if (fits) word.start_at(grid, box, 0);
      fits = fits && word.end_column == grid.columns() && word.key_bits() + space.row_bits <= 64;
    }
  }
  return __syncthreads_or(fits) != 0;
}

// The first pass makes the items from the points. Places past the last repeat it.
REDUCE_DEVICE void read_items(const VoxelGrid& grid, const KeyWord& word, const Workspace& space,
                              int tile, bool is_first_pass, uint64_t (&item)[kRows]) {
  const auto own_place = [&](int i) { return min(place_of(tile, i), space.size - 1); };
  if (!is_first_pass) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) item[i] = space.items[own_place(i)];
    return;
  }
  with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
    VoxelPoint point[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) point[i] = fixed.point(own_place(i));
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      item[i] = word.key(fixed, point[i]) << space.row_bits | own_place(i);
  });
}

// Sorts one tile by the digit at `shift`, so that items with one digit are then written together.
REDUCE_DEVICE void stage_tile(const Workspace& space, int tile, int shift,
                              const uint64_t (&item)[kRows], Scan::TempStorage& scanning) {
  __shared__ int before[kWarps][kDigits];
  const int warp = thread_in_block() / kWarp;
  for (int digit = lane_in_warp(); digit < kDigits; digit += kWarp) before[warp][digit] = 0;
  const auto digit_of = [&](int i) { return digit_in(item[i], shift); };
  int rank[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool is_present = place_of(tile, i) < space.size;
    const unsigned peers = __match_any_sync(kWholeWarp, is_present ? digit_of(i) : -1);
    const int earlier = __popc(peers & ((1U << lane_in_warp()) - 1));
    __syncwarp();
    rank[i] = before[warp][digit_of(i)] + earlier;
    __syncwarp();
    if (is_present && earlier == 0) before[warp][digit_of(i)] += __popc(peers);
  }
  __syncthreads();
  const int digit = thread_in_block();
  int in_tile = 0;
  if (digit < kDigits) {
    for (auto& own : before) in_tile += std::exchange(own[digit], in_tile);
    space.counts[tile * kDigits + digit] = in_tile;
  }
  __shared__ int starts[kDigits];
  __shared__ uint64_t sorted[VoxelPolicy::kSortRows];
  int tile_size = 0;
  Scan(scanning).ExclusiveSum(in_tile, in_tile, tile_size);
  if (digit < kDigits) space.starts[tile * kDigits + digit] = starts[digit] = in_tile;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (place_of(tile, i) < space.size)
      sorted[starts[digit_of(i)] + before[warp][digit_of(i)] + rank[i]] = item[i];
  }
  __syncthreads();
  for (int place = thread_in_block(); place < tile_size; place += VoxelPolicy::kSortThreads)
    space.staged[tile * VoxelPolicy::kSortRows + place] = sorted[place];
}

// Moves a staged tile's items to their places among all.
REDUCE_DEVICE void place_tile(const Workspace& space, int tile, int shift,
                              Scan::TempStorage& scanning) {
  uint64_t item[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) item[i] = space.staged[min(place_of(tile, i), space.size - 1)];
  // Neighbouring threads share a digit, and take every other tile.
  const int digit = thread_in_block() / 2;
  const int start = tile * VoxelPolicy::kSortRows + space.starts[tile * kDigits + digit];
  const auto tiles = static_cast<int>(gridDim.x);
  int total = 0;
  int in_earlier_tiles = 0;
#pragma unroll 1
  for (int first = thread_in_block() % 2; first < tiles; first += 2 * kWarp) {
    int count[kWarp];
#pragma unroll
    for (int i = 0; i < kWarp; ++i)
      count[i] = first + 2 * i < tiles ? space.counts[(first + 2 * i) * kDigits + digit] : 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      total += count[i];
      in_earlier_tiles += first + 2 * i < tile ? count[i] : 0;
    }
  }
  in_earlier_tiles += __shfl_xor_sync(kWholeWarp, in_earlier_tiles, 1);
  Scan(scanning).ExclusiveSum(total, total);
  __shared__ int moves[kDigits];
  if (threadIdx.x % 2 == 0) moves[digit] = total + in_earlier_tiles - start;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int place = place_of(tile, i);
    if (place < space.size) space.items[place + moves[digit_in(item[i], shift)]] = item[i];
  }
}

// Takes the sorted items apart, and counts the tile's voxels that start at or before each place.
REDUCE_DEVICE void number_in_tile(const Workspace& space, int tile, int kept,
                                  Scan::TempStorage& scanning) {
  const int first = tile * VoxelPolicy::kSortRows + thread_in_block() * kRows;
  uint64_t item[kRows + 1];
#pragma unroll
  for (int i = 0; i <= kRows; ++i)
    item[i] = space.items[min(max(first + i - 1, 0), space.size - 1)];
  int started[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int place = first + i;
    const uint64_t key = item[i + 1] >> space.row_bits;
    started[i] = place < kept && (place == 0 || key != item[i] >> space.row_bits) ? 1 : 0;
    if (place >= space.size) continue;
    space.staged[place] = key;
    space.rows[place] = static_cast<int>(item[i + 1] - (key << space.row_bits));
  }
  int in_tile = 0;
  Scan(scanning).InclusiveSum(started, started, in_tile);
  if (threadIdx.x == 0) space.counts[tile] = in_tile;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (first + i < kept) space.started[first + i] = started[i];
  }
}

// Adds the voxels of earlier tiles to those numbers. The last tile reports them all.
REDUCE_DEVICE void number_in_cloud(const Workspace& space, int tile, const BoundingBox& box,
                                   Scan::TempStorage& scanning) {
  const auto kept = static_cast<int>(box.kept);
  int started[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    started[i] = place_of(tile, i) < kept ? space.started[place_of(tile, i)] : 0;
  int part = 0;
  for (int other = thread_in_block(); other < tile; other += VoxelPolicy::kSortThreads)
    part += space.counts[other];
  int earlier = 0;
  Scan(scanning).ExclusiveSum(part, part, earlier);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (place_of(tile, i) < kept) space.started[place_of(tile, i)] = earlier + started[i];
  }
  if (tile + 1 == gridDim.x && threadIdx.x == 0)
    *space.outcome = {box, earlier + space.counts[tile]};
}

__global__ void __launch_bounds__(VoxelPolicy::kSortThreads)
    bound_and_sort(const __grid_constant__ VoxelGrid grid,
                   const __grid_constant__ Workspace space) {
  __shared__ __align__(8) char box_storage[sizeof(BoundingBox)];
  __shared__ __align__(8) char word_storage[sizeof(KeyWord)];
  __shared__ Scan::TempStorage scanning;
  auto& box = *reinterpret_cast<BoundingBox*>(box_storage);
  auto& word = *reinterpret_cast<KeyWord*>(word_storage);
  Ticket ticket(space.tickets);
  int phase = 0;
  ticket.run_phase(phase++, [&](int tile) { bound_tile(grid, space, tile); });
  // Every block merges the boxes for itself, and so all agree on the phases that follow.
  ticket.wait_for(phase);
  if (!merge_tile_boxes(grid, space, box, word)) {
    if (thread_in_grid() == 0) *space.outcome = {box, 0};
    return;
  }
  for (int bit = 0; bit < word.key_bits(); bit += kDigitBits) {
    const int shift = space.row_bits + bit;
    ticket.run_phase(phase++, [&](int tile) {
      uint64_t item[kRows];
      read_items(grid, word, space, tile, /*is_first_pass=*/bit == 0, item);
      stage_tile(space, tile, shift, item, scanning);
    });
    ticket.run_phase(phase++, [&](int tile) { place_tile(space, tile, shift, scanning); });
  }
  ticket.run_phase(phase++, [&](int tile) {
    number_in_tile(space, tile, static_cast<int>(box.kept), scanning);
  });
  ticket.run_phase(phase, [&](int tile) { number_in_cloud(space, tile, box, scanning); });
}

}  // namespace

SmallSort sort_small_cloud(Context& context, const VoxelGrid& grid) {
  const int64_t tiles = ceil_div(grid.rows, VoxelPolicy::kSortRows);
  // One allocation, as each costs the host time.
  const size_t bytes = sizeof(TicketCounter) + sizeof(SmallSort::Outcome) +
                       tiles * (sizeof(BoundingBox) + 2 * kDigits * sizeof(int)) +
                       grid.rows * (2 * sizeof(uint64_t) + 2 * sizeof(int));
  Workspace space{
      reinterpret_cast<TicketCounter*>(context.scratch<char>(static_cast<int64_t>(bytes)))};
  space.outcome = reinterpret_cast<SmallSort::Outcome*>(space.tickets + 1);
  space.boxes = reinterpret_cast<BoundingBox*>(space.outcome + 1);
  space.items = reinterpret_cast<uint64_t*>(space.boxes + tiles);
  space.staged = space.items + grid.rows;
  space.rows = reinterpret_cast<int*>(space.staged + grid.rows);
  space.started = space.rows + grid.rows;
  space.counts = space.started + grid.rows;
  space.starts = space.counts + tiles * kDigits;
  space.size = static_cast<int>(grid.rows);
  space.row_bits = bit_width(grid.rows);
  clear(context, space.tickets, sizeof(TicketCounter));
  launch(context, bound_and_sort,
         {tiles, VoxelPolicy::kSortThreads, box_merging_bytes(VoxelPolicy::kSortThreads)}, grid,
         space);
  return {read_back(context, space.outcome), space.staged, space.rows, space.started};
}

}  // namespace reduce::cuda
