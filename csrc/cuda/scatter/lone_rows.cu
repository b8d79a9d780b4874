// Sums and means of segments with at most one row, as in the transpose of a permutation. Each
// result is just its row, rounded, so a thread can take vec4 tiles of several segments at once.
#include "cuda/accumulate/totals.cuh"
#include "cuda/load/gathered.cuh"

namespace reduce::cuda {
namespace {

constexpr int kTilesPerThread = kScatteredPerThread;

// The job comes from a sort, whose lists are int32 at these sizes.
template <class T, class Result>
__global__ void __launch_bounds__(kSimpleThreads)
    round_lone_rows(const __grid_constant__ Job job, FastDivisor<int64_t> tiles_per_row,
                    const int* is_crowded) {
  using Numbers = Pack<int, kTilesPerThread>;
  if (*is_crowded != 0) return;
  const auto* offsets = static_cast<const int*>(job.list.data);
  const auto tiles = static_cast<int>(job.groups * tiles_per_row.value);
  const auto first = static_cast<int>(blockIdx.x * kSimpleThreads * kTilesPerThread + threadIdx.x);
  const Numbers tile =
      Numbers::of([&](int i) { return min(first + i * kSimpleThreads, tiles - 1); });
  const Numbers group =
      Numbers::of([&](int i) { return static_cast<int>(tiles_per_row.quotient(tile[i])); });
  const auto column = [&](int i) {
    return 4 * (tile[i] - group[i] * static_cast<int>(tiles_per_row.value));
  };
  const Numbers row = Numbers::of([&](int i) { return offsets[group[i]]; });
  const Numbers count = Numbers::of([&](int i) { return offsets[group[i] + 1] - row[i]; });
  const auto entries = [&](const Gather& gather) {
    return Numbers::of([&](int i) {
      return count[i] == 0 ? 0 : bounded_entry(gather, raw_entry(gather, row[i]));
    });
  };
  const Numbers source = entries(job.values.gather);
  Numbers ties = Numbers::all(0xff);
  if (job.weights) {
    const Numbers number = entries(job.weights.gather);
    ties = Numbers::of([&](int i) {
      const int64_t byte = number[i] * job.weights.row_stride + column(i) / kTiesPerByte;
      return count[i] == 0 ? 0 : load_as<uint8_t>(job.weights.data, byte);
    });
  }
  Pack<T, 4> values[kTilesPerThread] = {};
#pragma unroll
  for (int i = 0; i < kTilesPerThread; ++i) {
    const T* start = static_cast<const T*>(job.values.data) + column(i);
    if (count[i] != 0)
      values[i] = at_row<Pack<T, 4>>(start, source[i],
                                     static_cast<unsigned>(job.values.row_stride * sizeof(T)));
  }
#pragma unroll
  for (int i = 0; i < kTilesPerThread; ++i) {
    uint64_t bits[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      // Adding zero turns -0 into +0, as a sum would.
      const float value =
          has_tie(ties[i] >> column(i) % kTiesPerByte, k) ? as_real(values[i][k]) + 0.0F : 0;
      bits[k] = job.or_fill(count[i], round_to(value, kDTypeOf<Result>));
    }
    if (first + i * kSimpleThreads < tiles) store_vector<Result>(job.result, tile[i], bits);
  }
}

}  // namespace

void copy_lone_rows(Context& context, const Job& segments, const int* is_crowded) {
  const int64_t tiles_per_row = segments.columns / 4;
  with_narrow_type(segments.values.dtype, [&]<class T>(T /*zero*/) {
    with_narrow_type(segments.result_dtype, [&]<class Result>(Result /*zero*/) {
      launch(context, round_lone_rows<T, Result>,
             one_thread_each(ceil_div(segments.groups * tiles_per_row, kTilesPerThread)), segments,
             FastDivisor<int64_t>(tiles_per_row), is_crowded);
    });
  });
}

}  // namespace reduce::cuda
