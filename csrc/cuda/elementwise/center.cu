// Centers the clouds that are too large for the center route, once another route has found their
// means. One launch finds each cloud's radius, if that is wanted, and one writes the points.
#include "cuda/device/thread_group.cuh"
#include "cuda/elementwise/center_rows.cuh"
#include "cuda/elementwise/sum_in_order.cuh"

namespace reduce::cuda {
namespace {

struct CloudChunks {
  FastDivisor<int64_t> per_cloud;
  int64_t rows;  // in each chunk
  int lanes_log2;
  unsigned long long* distances;     // each cloud's greatest DistanceKey, or null for no radii
  const DistanceKey* row_distances;  // each row's key, if measure_wide_rows() has stored those
};

// A thread group takes each chunk. The measuring launch takes them in reverse, since the cache
// still holds the rows that the previous launch read last.
template <class T, bool kWrites>
__global__ void __launch_bounds__(kSimpleThreads, kWrites ? CenterPolicy::kMovingBlocksPerSm
                                                          : CenterPolicy::kMeasuringBlocksPerSm)
    center_chunks(const __grid_constant__ CloudChunks chunks, const __grid_constant__ Job job,
                  const __grid_constant__ Centering centering) {
  const int lanes = 1 << chunks.lanes_log2;
  const int64_t block = kWrites ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int64_t number = (block * blockDim.x + threadIdx.x) >> chunks.lanes_log2;
  const bool is_present = chunks.per_cloud.quotient(number) < job.groups;
  const int64_t group = is_present ? chunks.per_cloud.quotient(number) : 0;
  const int64_t first = chunks.per_cloud.remainder(number) * chunks.rows;
  const CloudRows<T> rows(job, centering, group,
                          {first, is_present ? min(job.rows, first + chunks.rows) : first}, lanes);
  if constexpr (kWrites) {
    if (is_present)
      rows.write({chunks.distances != nullptr ? chunks.distances[group] : 0}, chunks.row_distances);
  } else {
    DistanceKey farthest = rows.measure();
    ThreadGroup{chunks.lanes_log2}.merge(farthest);
    if ((thread_in_block() & (lanes - 1)) == 0 && farthest.bits > __ldcg(chunks.distances + group))
      atomicMax(chunks.distances + group, farthest.bits);
  }
}

// A block takes each row.
template <class T>
__global__ void __maxnreg__(kRegistersFor1536)
    measure_wide_rows(const __grid_constant__ Job job, const __grid_constant__ Centering centering,
                      unsigned long long* distances, DistanceKey* row_distances) {
  const int64_t group = blockIdx.x / job.rows;
  const int64_t row = blockIdx.x % job.rows;
  const CloudRows<T> rows(job, centering, group, {row, row + 1}, 1);
  if (!rows.keeps(0)) return;
  const DistanceKey distance = rows.distance_of(0, ColumnsOfBlock(job.columns));
  if (threadIdx.x != 0) return;
  row_distances[blockIdx.x] = distance;
  atomicMax(distances + group, distance.bits);
}

}  // namespace

void center_in_chunks(Context& context, const Job& means, const Centering& centering) {
  unsigned long long* distances = centering.radii != nullptr
                                      ? cleared_scratch<unsigned long long>(context, means.groups)
                                      : nullptr;
  const int64_t all_rows = means.groups * means.rows;
  const bool measures_by_block = distances != nullptr &&
                                 means.columns >= CenterPolicy::kMinWideColumns &&
                                 all_rows / CenterPolicy::kMaxWideRowsPerColumn <= means.columns;
  auto* row_distances = measures_by_block ? context.scratch<DistanceKey>(all_rows) : nullptr;
  const auto run = [&](auto kernel, int64_t rows, int64_t wanted_lanes, int64_t most_lanes) {
    const int lanes_log2 = bit_width(std::clamp<int64_t>(wanted_lanes, 1, most_lanes)) - 1;
    const int64_t count = max<int64_t>(ceil_div(means.rows, rows), 1);
    const int64_t all_threads = means.groups * count << lanes_log2;
    // If threads are few, small blocks spread them over more multiprocessors.
    const bool are_few = all_threads < context.multiprocessors() * kSimpleThreads;
    const int threads =
        are_few ? std::clamp(1 << lanes_log2, kWarp, kSimpleThreads) : kSimpleThreads;
    launch(context, kernel,
           {ceil_div(all_threads, threads), threads, threads / kWarp * sizeof(DistanceKey)},
           CloudChunks{FastDivisor<int64_t>(count), rows, lanes_log2, distances, row_distances},
           means, centering);
  };
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    const int64_t rows =
        max<int64_t>(CenterPolicy::kChunkElements / max<int64_t>(means.columns, 1), 1);
    const int64_t measured_rows = max<int64_t>(rows, kWarp);
    if (measures_by_block) {
      launch(context, measure_wide_rows<T>, {all_rows, ColumnsOfBlock::kThreads}, means, centering,
             distances, row_distances);
    } else if (distances != nullptr) {
      run(center_chunks<T, false>, measured_rows,
          min(measured_rows, means.rows) / (means.columns == 3 ? CenterPolicy::kRowsPerStep : 1),
          kSimpleThreads);
    }
    // The threads that write need no merge, so several blocks can share a row that exceeds a chunk.
    const int64_t blocks_per_row =
        ceil_div(max<int64_t>(means.columns, 1), CenterPolicy::kChunkElements);
    run(center_chunks<T, true>, rows,
        min(rows, means.rows) * means.columns / (2 * CenterPolicy::kValuesPerStep),
        min(blocks_per_row * kSimpleThreads, CenterPolicy::kMaxWritingLanes));
  });
}

}  // namespace reduce::cuda
