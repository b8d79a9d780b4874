// A small cloud from its survey to its numbered voxels in one cooperative launch, since launches
// and waits would be most of its time. Each block keeps one tile of the rows.
//
// An item is a key with its row's number below it, as scattered writes are most of a pass.
// The sort takes 8 bits of the keys at a time, lowest first. A row's new place counts the rows with
// a lower digit, then those with its own in earlier blocks, in earlier warps of its block, and
// earlier in its warp. So it is stable, and rows end up by voxel and then by number.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "cuda/kernels/voxel_steps.cuh"

namespace reduce::cuda {
namespace {

constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;
constexpr int kWarps = kVoxelSortThreads / kWarp;
constexpr int kRows = kVoxelSortRows / kVoxelSortThreads;
static_assert(kVoxelSortThreads == 2 * kDigits, "two threads add up each digit");
using Scan = cub::BlockScan<int, kVoxelSortThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct Workspace {
  SmallSort::Outcome* outcome;
  Survey* surveys;     // for each block
  uint64_t* items[2];  // The second gets the sorted keys in the end.
  int* rows;
  int* started;
  int* counts;  // for each block and digit
  int row_bits;
};

// A warp's places follow each other, and a thread's i-th ones follow its earlier ones.
__device__ __forceinline__ int place_of(int i) {
  const int warp = static_cast<int>(blockIdx.x) * kWarps + thread_in_block() / kWarp;
  return (warp * kRows + i) * kWarp + lane_in_warp();
}

// Whether the cells fit an item, with `word` as their key. If not, the host sorts or says why not.
__device__ __forceinline__ bool survey_all(const VoxelGrid& grid, const Workspace& space,
                                           Survey& survey, KeyWord& word) {
  Survey own;
  with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
    for (int64_t first = 0; first < grid.rows; first += int64_t{gridDim.x} * kVoxelSortRows) {
      add_rows<kRows>(fixed, own, [&](int i) { return first + place_of(i); });
    }
  });
  merge_in_block<kVoxelSortThreads>(own);
  if (threadIdx.x == 0) space.surveys[blockIdx.x] = own;
  cooperative_groups::this_grid().sync();
  bool fits = false;
  if (thread_in_block() < kWarp) {
    own = {};
#pragma unroll 2
    for (unsigned block = threadIdx.x; block < gridDim.x; block += kWarp)
      own.merge(space.surveys[block]);
    merge_surveys(kWarp, own);
    if (threadIdx.x == 0) {
      survey = own;
      survey.read_origin(grid);
      // The stream may have only a part of the card.
      fits = gridDim.x * int64_t{kVoxelSortRows} >= grid.rows && own.kept > 0 &&
             survey.is_in_range(grid);
      if (fits) word.start_at(grid, survey, 0);
      fits = fits && word.end_column == grid.columns() && word.key_bits() + space.row_bits <= 64;
    }
  }
  return __syncthreads_or(fits) != 0;
}

// Moves the thread's items to their places in `sorted`, by the digit at `shift`.
__device__ __forceinline__ void sort_by_digit(const Workspace& space, int size, int shift,
                                              const uint64_t (&item)[kRows], uint64_t* sorted,
                                              Scan::TempStorage& scanning) {
  __shared__ int before[kWarps][kDigits];
  const int warp = thread_in_block() / kWarp;
  for (int digit = lane_in_warp(); digit < kDigits; digit += kWarp) before[warp][digit] = 0;
  const auto digit_in = [&](uint64_t own) {
    return static_cast<int>(own >> shift) & (kDigits - 1);
  };
  const auto digit_of = [&](int i) { return digit_in(item[i]); };
  int rank[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const bool is_present = place_of(i) < size;
    const unsigned peers = __match_any_sync(kWholeWarp, is_present ? digit_of(i) : -1);
    const int earlier = __popc(peers & ((1U << lane_in_warp()) - 1));
    __syncwarp();
    rank[i] = before[warp][digit_of(i)] + earlier;
    __syncwarp();
    if (is_present && earlier == 0) before[warp][digit_of(i)] += __popc(peers);
  }
  __syncthreads();
  const int digit = thread_in_block();
  int in_block = 0;
  if (digit < kDigits) {
    for (auto& own : before) in_block += std::exchange(own[digit], in_block);
    space.counts[blockIdx.x * kDigits + digit] = in_block;
  }
  // The block sorts its tile first, so that items with one digit are written together.
  __shared__ int starts[kDigits];
  __shared__ uint64_t tile[kVoxelSortRows];
  int tile_size = 0;
  Scan(scanning).ExclusiveSum(in_block, in_block, tile_size);
  if (digit < kDigits) starts[digit] = in_block;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (place_of(i) < size)
      tile[starts[digit_of(i)] + before[warp][digit_of(i)] + rank[i]] = item[i];
  }
  cooperative_groups::this_grid().sync();

  // Neighbouring threads share a digit, and take every other block.
  const int shared_digit = thread_in_block() / 2;
  int total = 0;
  int in_earlier_blocks = 0;
#pragma unroll 1
  for (unsigned first = threadIdx.x % 2; first < gridDim.x; first += 2 * kWarp) {
    int count[kWarp];
#pragma unroll
    for (int i = 0; i < kWarp; ++i)
      count[i] =
          first + 2 * i < gridDim.x ? space.counts[(first + 2 * i) * kDigits + shared_digit] : 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      total += count[i];
      in_earlier_blocks += first + 2 * i < blockIdx.x ? count[i] : 0;
    }
  }
  in_earlier_blocks += __shfl_xor_sync(kWholeWarp, in_earlier_blocks, 1);
  Scan(scanning).ExclusiveSum(total, total);
  // From here on, what is added to a place in the tile.
  if (threadIdx.x % 2 == 0) starts[shared_digit] = total + in_earlier_blocks - starts[shared_digit];
  __syncthreads();
  for (int place = thread_in_block(); place < tile_size; place += kVoxelSortThreads)
    sorted[starts[digit_in(tile[place])] + place] = tile[place];
  cooperative_groups::this_grid().sync();
}

// Takes the sorted items apart, and counts the voxels that start at or before each kept place.
// Returns them all to the last block.
__device__ __forceinline__ int number_voxels(const Workspace& space, int size, int kept,
                                             Scan::TempStorage& scanning) {
  const int first = static_cast<int>(thread_in_grid()) * kRows;
  uint64_t item[kRows + 1];
#pragma unroll
  for (int i = 0; i <= kRows; ++i)
    item[i] = space.items[0][smaller(larger(first + i - 1, 0), size - 1)];
  int started[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int place = first + i;
    const uint64_t key = item[i + 1] >> space.row_bits;
    started[i] = place < kept && (place == 0 || key != item[i] >> space.row_bits) ? 1 : 0;
    if (place >= size) continue;
    space.items[1][place] = key;
    space.rows[place] = static_cast<int>(item[i + 1] - (key << space.row_bits));
  }
  int own = 0;
  Scan(scanning).InclusiveSum(started, started, own);
  if (threadIdx.x == 0) space.counts[blockIdx.x] = own;
  cooperative_groups::this_grid().sync();
  int part = 0;
  for (unsigned block = threadIdx.x; block < blockIdx.x; block += kVoxelSortThreads)
    part += space.counts[block];
  int earlier = 0;
  Scan(scanning).ExclusiveSum(part, part, earlier);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (first + i < kept) space.started[first + i] = earlier + started[i];
  }
  return earlier + own;
}

__global__ void __launch_bounds__(kVoxelSortThreads)
    survey_and_sort(const __grid_constant__ VoxelGrid grid,
                    const __grid_constant__ Workspace space) {
  __shared__ __align__(8) char survey_storage[sizeof(Survey)];
  __shared__ __align__(8) char word_storage[sizeof(KeyWord)];
  __shared__ Scan::TempStorage scanning;
  auto& survey = *reinterpret_cast<Survey*>(survey_storage);
  auto& word = *reinterpret_cast<KeyWord*>(word_storage);
  int voxels = 0;
  if (survey_all(grid, space, survey, word)) {
    const auto size = static_cast<int>(grid.rows);
    const auto own_place = [&](int i) { return smaller(place_of(i), size - 1); };
    uint64_t item[kRows];
    with_fixed_shape(grid, [&](const VoxelGrid& fixed) {
      VoxelPoint point[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) point[i] = fixed.point(own_place(i));
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        item[i] = word.key(fixed, point[i]) << space.row_bits | own_place(i);
    });
    // The two arrays alternate so that the last pass writes the first.
    int left = static_cast<int>(ceil_div(word.key_bits(), kDigitBits)) - 1;
    for (int shift = space.row_bits;; --left, shift += kDigitBits) {
      sort_by_digit(space, size, shift, item, space.items[left & 1], scanning);
      if (left == 0) break;
#pragma unroll
      for (int i = 0; i < kRows; ++i) item[i] = space.items[left & 1][own_place(i)];
    }
    voxels = number_voxels(space, size, static_cast<int>(survey.kept), scanning);
  }
  if (blockIdx.x + 1 == gridDim.x && threadIdx.x == 0) *space.outcome = {survey, voxels};
}

}  // namespace

SmallSort sort_small_cloud(Context& context, const VoxelGrid& grid) {
  const int64_t blocks = ceil_div(grid.rows, kVoxelSortRows);
  // One allocation, as each costs the host time.
  const size_t bytes = sizeof(SmallSort::Outcome) +
                       blocks * (sizeof(Survey) + kDigits * sizeof(int)) +
                       grid.rows * (2 * sizeof(uint64_t) + 2 * sizeof(int));
  Workspace space{
      reinterpret_cast<SmallSort::Outcome*>(context.scratch<char>(static_cast<int64_t>(bytes)))};
  space.surveys = reinterpret_cast<Survey*>(space.outcome + 1);
  space.items[0] = reinterpret_cast<uint64_t*>(space.surveys + blocks);
  space.items[1] = space.items[0] + grid.rows;
  space.rows = reinterpret_cast<int*>(space.items[1] + grid.rows);
  space.started = space.rows + grid.rows;
  space.counts = space.started + grid.rows;
  space.row_bits = bit_width(grid.rows);
  launch(context, survey_and_sort,
         {.blocks = blocks, .threads = kVoxelSortThreads, .is_cooperative = true}, grid, space);
  return {read_back(context, space.outcome), space.items[1], space.rows, space.started};
}

}  // namespace reduce::cuda
