// The segmented extremes route: the minimum or the maximum of short segments, and then its ties or
// arg-extremes while the rows are still in the cache. A thread takes the columns of one byte of
// ties.
#include "cuda/accumulate/totals.cuh"
#include "cuda/elementwise/arg_extremes.cuh"
#include "cuda/load/gathered.cuh"
#include "cuda/segmented/exact_pass.cuh"

namespace reduce::cuda {
namespace {

// A maximum that keeps a NaN and puts -0 below +0, as the other routes do through key_of(). From
// sm_80 on it is one instruction.
struct Highest {
  float value = -INFINITY;

  REDUCE_DEVICE void merge(Highest other) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(other.value));
#else
    value = value != value || other.value != other.value ? NAN : fmaxf(value, other.value);
#endif
  }
};

// The plan requires an ArgExtremes::shift of 0, so a key is a row's number. ~0U stands for no row.
struct LeastKey {
  unsigned key = ~0U;

  REDUCE_DEVICE void merge(LeastKey other) { key = min(key, other.key); }
};

using ByteOfFloats = Pack<float, kTiesPerByte>;

// Leaves every lane with the tile's extremes, and stores them.
template <class Loader>
REDUCE_DEVICE ByteOfFloats find_extremes(const Loader& loader, const Assignment<int>& work) {
  using T = typename Loader::Element;
  const Job& job = loader.job;
  const float sign = job.maximum != nullptr ? 1 : -1;
  Totals<Highest, kTiesPerByte> highest;
  loader.for_each(work.rows(), [&](const typename Loader::Vector& row, unsigned /*number*/) {
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k) highest.total[k].merge({sign * as_real(row[k])});
  });
  work.threads.merge_in_warp(highest, work.threads.lanes());
  const auto extremes = ByteOfFloats::of([&](int k) { return sign * highest.total[k].value; });
  if (work.stores()) {
    const auto bits = Pack<uint64_t, kTiesPerByte>::of(
        [&](int k) { return job.or_fill(work.count, round_to(extremes[k], kDTypeOf<T>)); });
    store_vector<T>(job.only_extreme(), work.number, bits.element);
  }
  return extremes;
}

template <class Loader>
REDUCE_DEVICE void find_arg_extremes(const Loader& loader, const Assignment<int>& work,
                                     const ByteOfFloats& extremes, int64_t bytes_per_row) {
  const ArgExtremes& arg_extremes = loader.job.arg_extremes;
  const HoldsExtreme<unsigned> holds_extreme(DType::kFloat32);
  Totals<LeastKey, kTiesPerByte> least;
  loader.for_each(work.rows(), [&](const typename Loader::Vector& row, unsigned number) {
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k) {
      if (holds_extreme(__float_as_uint(as_real(row[k])), __float_as_uint(extremes[k])))
        least.total[k].merge({number});
    }
  });
  work.threads.merge_in_warp(least, work.threads.lanes());
  if (!work.exists || work.threads.lane() != 0) return;
  const auto keys = Pack<unsigned, kTiesPerByte>::of([&](int k) { return least.total[k].key; });
  // A long group gets ArgExtremes::kNone, from which a later kernel starts its search.
  const bool is_empty = work.is_taken && work.count == 0;
  Pack<int64_t, kTiesPerByte>::of([&](int k) {
    return is_empty ? static_cast<int64_t>(arg_extremes.fill) : static_cast<int>(keys[k]);
  }).store(reinterpret_cast<int64_t*>(arg_extremes.sources) + work.number * kTiesPerByte);
  mark_arg_extremes(arg_extremes, bytes_per_row, work.tile, keys.element);
}

template <class Loader>
REDUCE_DEVICE void find_ties(const Loader& loader, const Assignment<int>& work,
                             const ByteOfFloats& extremes, int64_t bytes_per_row) {
  const Ties& ties = loader.job.ties;
  Totals<IntegerSum<int>, kTiesPerByte> counts;
  loader.for_each(work.rows(), [&](const typename Loader::Vector& row, unsigned number) {
    unsigned bits = 0;
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k) {
      if (!is_tie(as_real(row[k]), extremes[k])) continue;
      bits |= 1U << k;
      counts.total[k].add(1);
    }
    ties.bits[number * bytes_per_row + work.tile] = static_cast<uint8_t>(bits);
  });
  work.threads.merge_in_warp(counts, work.threads.lanes());
  if (!work.exists || work.threads.lane() != 0) return;
  // A long group gets zeros, to which a later kernel adds.
  Pack<int, kTiesPerByte>::of([&](int k) {
    return counts.total[k].sum;
  }).store(static_cast<int*>(ties.counts) + work.number * kTiesPerByte);
}

template <class T, bool kFindsArgExtremes>
__global__ void __maxnreg__(kRegistersFor1024)
    reduce_to_extremes(const __grid_constant__ ThreadLayout layout,
                       const __grid_constant__ Job job) {
  let_successor_start();
  const auto reduce = [&](const Assignment<int>& work,
                          unsigned /*outputs*/ = 0) REDUCE_INLINE_LAMBDA {
    const GatheredLoader<T, extremes_shape(sizeof(T))> loader(job, work.thread_tile());
    const ByteOfFloats extremes = find_extremes(loader, work);
    if constexpr (kFindsArgExtremes) {
      find_arg_extremes(loader, work, extremes, layout.tiles.value);
    } else if (job.ties) {
      find_ties(loader, work, extremes, layout.tiles.value);
    }
    return 0U;  // An extreme is never undecided.
  };
  reduce_and_retry<int, /*kMaySpanWarps=*/false>(layout, job, {layout.lanes_log2}, blockIdx.x,
                                                 reduce, reduce);
  if (job.values.gather.checks_unread) check_gather(job);
}

}  // namespace

void reduce_segmented_extremes(Context& context, const Plan& plan, const Job& job) {
  with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    launch(context, job.arg_extremes ? reduce_to_extremes<T, true> : reduce_to_extremes<T, false>,
           {plan.layout.blocks, plan.layout.threads}, plan.layout, job);
  });
}

}  // namespace reduce::cuda
