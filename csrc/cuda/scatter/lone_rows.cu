// Sums and means of segments with one row at most, as the transpose of a permutation has. Each is
// just its row, rounded, so a thread can take quads of several segments at once.
#include "cuda/accumulate/totals.cuh"
#include "cuda/load/gathered.cuh"

namespace reduce::cuda {
namespace {

constexpr int kQuads = kScatteredPerThread;

// The job comes from a sort, whose lists are int32 at these sizes.
template <class T, class Result>
__global__ void __launch_bounds__(kSimpleThreads)
    round_lone_rows(const __grid_constant__ Job job, FastDivisor<int64_t> units,
                    const int* is_crowded) {
  using Numbers = Pack<int, kQuads>;
  if (*is_crowded != 0) return;
  const auto* offsets = static_cast<const int*>(job.list.data);
  const auto items = static_cast<int>(job.groups * units.value);
  const auto first = static_cast<int>(blockIdx.x * kSimpleThreads * kQuads + threadIdx.x);
  const Numbers item =
      Numbers::of([&](int i) { return min(first + i * kSimpleThreads, items - 1); });
  const Numbers group =
      Numbers::of([&](int i) { return static_cast<int>(units.quotient(item[i])); });
  const auto column = [&](int i) {
    return 4 * (item[i] - group[i] * static_cast<int>(units.value));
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
  Pack<T, 4> quads[kQuads] = {};
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    const T* start = static_cast<const T*>(job.values.data) + column(i);
    if (count[i] != 0)
      quads[i] = at_row<Pack<T, 4>>(start, source[i],
                                    static_cast<unsigned>(job.values.row_stride * sizeof(T)));
  }
#pragma unroll
  for (int i = 0; i < kQuads; ++i) {
    uint64_t bits[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      // Adding zero makes an exact zero positive.
      const float value =
          has_tie(ties[i] >> column(i) % kTiesPerByte, k) ? as_real(quads[i][k]) + 0.0F : 0;
      bits[k] = job.or_fill(count[i], round_to(value, kDTypeOf<Result>));
    }
    if (first + i * kSimpleThreads < items) store_vector<Result>(job.result, item[i], bits);
  }
}

}  // namespace

void copy_lone_rows(Context& context, const Job& segments, const int* is_crowded) {
  const int64_t units = segments.columns / 4;
  with_narrow_type(segments.values.dtype, [&]<class T>(T /*zero*/) {
    with_narrow_type(segments.result_dtype, [&]<class Result>(Result /*zero*/) {
      launch(context, round_lone_rows<T, Result>,
             one_thread_each(ceil_div(segments.groups * units, kQuads)), segments,
             FastDivisor<int64_t>(units), is_crowded);
    });
  });
}

}  // namespace reduce::cuda
