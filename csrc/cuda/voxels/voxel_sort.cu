// Finds a small cloud's bounding box, sorts its rows and numbers its voxels in the phases of one
// launch, since separate launches and waits would be most of its time. A place is a position in the
// order being sorted, and a chunk is VoxelPolicy::kSortRows consecutive places.
//
// An item is one word with a key above its row's number, as scattered writes take most of the time.
// The radix sort takes 8-bit digits, lowest first. An item's new place is the number of items with
// a lower digit, plus those with the same digit in earlier chunks, in earlier warps of its chunk,
// and earlier in its warp. So the sort is stable, and orders by voxel and then by row.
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
  BoundingBox* boxes;  // for each chunk
  uint64_t* items;
  uint64_t* staged;  // each chunk's items sorted by one digit, and in the end the sorted keys
  int* rows;
  int* started;  // as in SmallSort
  int* counts;   // for each chunk and digit
  int* starts;   // for each chunk and digit: where its items begin in the staged chunk
  int size;
  int row_bits;
};

// Each warp has kRows * kWarp consecutive places, in the order of `i` and then of the lanes.
REDUCE_DEVICE int place_of(int chunk, int i) {
  const int warp = chunk * kWarps + thread_in_block() / kWarp;
  return (warp * kRows + i) * kWarp + lane_in_warp();
}

REDUCE_DEVICE int digit_in(uint64_t item, int shift) {
  return static_cast<int>(item >> shift) & (kDigits - 1);
}

REDUCE_DEVICE void bound_chunk(const VoxelGrid& grid, const Workspace& space, int chunk) {
  BoundingBox box;
  with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
    add_to_box<kRows>(fixed, box, [&](int i) { return place_of(chunk, i); });
  });
  merge_in_block(box);
  if (threadIdx.x == 0) space.boxes[chunk] = box;
}

// Sets the cloud's `box` and `word`, and returns whether a key and a row number fit one item. If
// not, the host sorts with CUB or reports the error.
REDUCE_DEVICE bool merge_chunk_boxes(const VoxelGrid& grid, const Workspace& space,
                                     BoundingBox& box, KeyWord& word) {
  bool fits = false;
  if (thread_in_block() < kWarp) {
    BoundingBox merged;
#pragma unroll 2
    for (unsigned chunk = threadIdx.x; chunk < gridDim.x; chunk += kWarp)
      merged.merge(space.boxes[chunk]);
    ThreadGroup{kWarpLog2}.merge(merged);
    if (threadIdx.x == 0) {
      box = merged;
      box.read_origin(grid);
      fits = merged.kept > 0 && box.is_in_range(grid);
      if (fits) word.start_at(grid, box, 0);
      fits = fits && word.end_column == grid.columns() && word.key_bits() + space.row_bits <= 64;
    }
  }
  return __syncthreads_or(fits) != 0;
}

// The first pass makes the items from the points. Places past the last repeat the last item.
REDUCE_DEVICE void read_items(const VoxelGrid& grid, const KeyWord& word, const Workspace& space,
                              int chunk, bool is_first_pass, uint64_t (&item)[kRows]) {
  const auto clamped_place = [&](int i) { return min(place_of(chunk, i), space.size - 1); };
  if (!is_first_pass) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) item[i] = space.items[clamped_place(i)];
    return;
  }
  with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
    VoxelPoint point[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) point[i] = fixed.point(clamped_place(i));
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      item[i] = word.key(fixed, point[i]) << space.row_bits | clamped_place(i);
  });
}

// Sorts one chunk by the digit at `shift`, so that place_chunk() writes runs of adjacent items.
REDUCE_DEVICE void stage_chunk(const Workspace& space, int chunk, int shift,
                               const uint64_t (&item)[kRows], Scan::TempStorage& scanning) {
  __shared__ int before[kWarps][kDigits];
  const int warp = thread_in_block() / kWarp;
  for (int digit = lane_in_warp(); digit < kDigits; digit += kWarp) before[warp][digit] = 0;
  const auto digit_of = [&](int i) { return digit_in(item[i], shift); };
  int rank[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool is_present = place_of(chunk, i) < space.size;
    const unsigned peers = __match_any_sync(kWholeWarp, is_present ? digit_of(i) : -1);
    const int earlier = __popc(peers & ((1U << lane_in_warp()) - 1));
    __syncwarp();
    rank[i] = before[warp][digit_of(i)] + earlier;
    __syncwarp();
    if (is_present && earlier == 0) before[warp][digit_of(i)] += __popc(peers);
  }
  __syncthreads();
  const int digit = thread_in_block();
  int in_chunk = 0;
  if (digit < kDigits) {
    for (auto& of_warp : before) in_chunk += std::exchange(of_warp[digit], in_chunk);
    space.counts[chunk * kDigits + digit] = in_chunk;
  }
  __shared__ int starts[kDigits];
  __shared__ uint64_t sorted[VoxelPolicy::kSortRows];
  int chunk_size = 0;
  Scan(scanning).ExclusiveSum(in_chunk, in_chunk, chunk_size);
  if (digit < kDigits) space.starts[chunk * kDigits + digit] = starts[digit] = in_chunk;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (place_of(chunk, i) < space.size)
      sorted[starts[digit_of(i)] + before[warp][digit_of(i)] + rank[i]] = item[i];
  }
  __syncthreads();
  for (int place = thread_in_block(); place < chunk_size; place += VoxelPolicy::kSortThreads)
    space.staged[chunk * VoxelPolicy::kSortRows + place] = sorted[place];
}

// Moves a staged chunk's items to their places in the whole cloud.
REDUCE_DEVICE void place_chunk(const Workspace& space, int chunk, int shift,
                               Scan::TempStorage& scanning) {
  uint64_t item[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) item[i] = space.staged[min(place_of(chunk, i), space.size - 1)];
  // Two neighbouring threads share a digit, and each adds up its counts in every other chunk.
  const int digit = thread_in_block() / 2;
  const int start = chunk * VoxelPolicy::kSortRows + space.starts[chunk * kDigits + digit];
  const auto chunks = static_cast<int>(gridDim.x);
  int total = 0;
  int in_earlier_chunks = 0;
#pragma unroll 1
  for (int first = thread_in_block() % 2; first < chunks; first += 2 * kWarp) {
    int count[kWarp];
#pragma unroll
    for (int i = 0; i < kWarp; ++i)
      count[i] = first + 2 * i < chunks ? space.counts[(first + 2 * i) * kDigits + digit] : 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      total += count[i];
      in_earlier_chunks += first + 2 * i < chunk ? count[i] : 0;
    }
  }
  in_earlier_chunks += __shfl_xor_sync(kWholeWarp, in_earlier_chunks, 1);
  Scan(scanning).ExclusiveSum(total, total);
  __shared__ int moves[kDigits];
  if (threadIdx.x % 2 == 0) moves[digit] = total + in_earlier_chunks - start;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int place = place_of(chunk, i);
    if (place < space.size) space.items[place + moves[digit_in(item[i], shift)]] = item[i];
  }
}

// Splits items into keys and rows, and counts the voxels that start in the chunk up to each place.
REDUCE_DEVICE void number_in_chunk(const Workspace& space, int chunk, int kept,
                                   Scan::TempStorage& scanning) {
  const int first = chunk * VoxelPolicy::kSortRows + thread_in_block() * kRows;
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
  int in_chunk = 0;
  Scan(scanning).InclusiveSum(started, started, in_chunk);
  if (threadIdx.x == 0) space.counts[chunk] = in_chunk;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (first + i < kept) space.started[first + i] = started[i];
  }
}

// Adds the voxels of earlier chunks to `started`. The last chunk reports the number of voxels.
REDUCE_DEVICE void number_in_cloud(const Workspace& space, int chunk, const BoundingBox& box,
                                   Scan::TempStorage& scanning) {
  const auto kept = static_cast<int>(box.kept);
  int started[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    started[i] = place_of(chunk, i) < kept ? space.started[place_of(chunk, i)] : 0;
  int thread_sum = 0;
  for (int other = thread_in_block(); other < chunk; other += VoxelPolicy::kSortThreads)
    thread_sum += space.counts[other];
  int earlier = 0;
  Scan(scanning).ExclusiveSum(thread_sum, thread_sum, earlier);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (place_of(chunk, i) < kept) space.started[place_of(chunk, i)] = earlier + started[i];
  }
  if (chunk + 1 == gridDim.x && threadIdx.x == 0)
    *space.outcome = {box, earlier + space.counts[chunk]};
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
  ticket.run_phase(phase++, [&](int chunk) { bound_chunk(grid, space, chunk); });
  // Every block merges the boxes for itself, and so all agree on the phases that follow.
  ticket.wait_for(phase);
  if (!merge_chunk_boxes(grid, space, box, word)) {
    if (thread_in_grid() == 0) *space.outcome = {box, 0};
    return;
  }
  for (int bit = 0; bit < word.key_bits(); bit += kDigitBits) {
    const int shift = space.row_bits + bit;
    ticket.run_phase(phase++, [&](int chunk) {
      uint64_t item[kRows];
      read_items(grid, word, space, chunk, /*is_first_pass=*/bit == 0, item);
      stage_chunk(space, chunk, shift, item, scanning);
    });
    ticket.run_phase(phase++, [&](int chunk) { place_chunk(space, chunk, shift, scanning); });
  }
  ticket.run_phase(phase++, [&](int chunk) {
    number_in_chunk(space, chunk, static_cast<int>(box.kept), scanning);
  });
  ticket.run_phase(phase, [&](int chunk) { number_in_cloud(space, chunk, box, scanning); });
}

}  // namespace

SmallSort sort_small_cloud(Context& context, const VoxelGrid& grid) {
  const int64_t chunks = ceil_div(grid.rows, VoxelPolicy::kSortRows);
  // The arrays share one allocation, as each allocation costs the host time.
  const size_t bytes = sizeof(TicketCounter) + sizeof(SmallSort::Outcome) +
                       chunks * (sizeof(BoundingBox) + 2 * kDigits * sizeof(int)) +
                       grid.rows * (2 * sizeof(uint64_t) + 2 * sizeof(int));
  Workspace space{
      reinterpret_cast<TicketCounter*>(context.scratch<char>(static_cast<int64_t>(bytes)))};
  space.outcome = reinterpret_cast<SmallSort::Outcome*>(space.tickets + 1);
  space.boxes = reinterpret_cast<BoundingBox*>(space.outcome + 1);
  space.items = reinterpret_cast<uint64_t*>(space.boxes + chunks);
  space.staged = space.items + grid.rows;
  space.rows = reinterpret_cast<int*>(space.staged + grid.rows);
  space.started = space.rows + grid.rows;
  space.counts = space.started + grid.rows;
  space.starts = space.counts + chunks * kDigits;
  space.size = static_cast<int>(grid.rows);
  space.row_bits = bit_width(grid.rows);
  clear(context, space.tickets, sizeof(TicketCounter));
  launch(context, bound_and_sort,
         {chunks, VoxelPolicy::kSortThreads, box_merging_bytes(VoxelPolicy::kSortThreads)}, grid,
         space);
  return {read_back(context, space.outcome), space.staged, space.rows, space.started};
}

}  // namespace reduce::cuda
