// Centers the clouds that are too large for the center route, once another route has found their
// means. One launch finds each cloud's radius, if that is wanted, and one writes the points.
#include "cuda/device/thread_group.cuh"
#include "cuda/elementwise/center_rows.cuh"

namespace reduce::cuda {
namespace {

struct CloudChunks {
  FastDivisor<int64_t> per_cloud;
  int64_t rows;  // in each chunk
  int lanes_log2;
  unsigned long long* distances;  // each cloud's greatest DistanceKey, or null for no radii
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
    if (is_present) rows.write({chunks.distances != nullptr ? chunks.distances[group] : 0});
  } else {
    DistanceKey farthest = rows.measure();
    ThreadGroup{chunks.lanes_log2}.merge(farthest);
    if ((thread_in_block() & (lanes - 1)) == 0 && farthest.bits > __ldcg(chunks.distances + group))
      atomicMax(chunks.distances + group, farthest.bits);
  }
}

}  // namespace

void center_in_chunks(Context& context, const Job& means, const Centering& centering) {
  unsigned long long* distances = centering.radii != nullptr
                                      ? cleared_scratch<unsigned long long>(context, means.groups)
                                      : nullptr;
  const auto run = [&](auto kernel, int64_t rows, int64_t wanted_lanes) {
    const int lanes_log2 = bit_width(std::clamp<int64_t>(wanted_lanes, 1, kSimpleThreads)) - 1;
    const int64_t count = max<int64_t>(ceil_div(means.rows, rows), 1);
    const int64_t all_threads = means.groups * count << lanes_log2;
    // If threads are few, small blocks spread them over more multiprocessors.
    const bool are_few = all_threads < context.multiprocessors() * kSimpleThreads;
    const int threads = are_few ? max(1 << lanes_log2, kWarp) : kSimpleThreads;
    launch(context, kernel,
           {ceil_div(all_threads, threads), threads, threads / kWarp * sizeof(DistanceKey)},
           CloudChunks{FastDivisor<int64_t>(count), rows, lanes_log2, distances}, means, centering);
  };
  with_float_type(means.values.dtype, [&]<class T>(T /*zero*/) {
    const int64_t rows =
        max<int64_t>(CenterPolicy::kChunkElements / max<int64_t>(means.columns, 1), 1);
    // A row's squares are added in order, so one lane measures a row however wide it is.
    const int64_t measured_rows = max<int64_t>(rows, kWarp);
    if (distances != nullptr) {
      run(center_chunks<T, false>, measured_rows,
          min(measured_rows, means.rows) / (means.columns == 3 ? CenterPolicy::kRowsPerStep : 1));
    }
    run(center_chunks<T, true>, rows,
        min(rows, means.rows) * means.columns / (2 * CenterPolicy::kValuesPerStep));
  });
}

}  // namespace reduce::cuda
