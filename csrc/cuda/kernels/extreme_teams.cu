// The minimum or the maximum of short segments, and its ties or arg-extremes while the rows are
// still in the cache. A thread takes the columns of one byte of ties.
#include "cuda/kernels/arg_extremes.cuh"
#include "cuda/read/gathered_rows.cuh"

namespace reduce::cuda {
namespace {

template <class T>
using Octets = GatheredRows<T, kTiesPerByte, 8 / sizeof(T)>;

// A maximum that keeps a NaN and puts -0 below +0, as that of the keys does. From architecture 8.0
// on it is one instruction.
struct Highest {
  float slot[kTiesPerByte];

  static __device__ __forceinline__ float of(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a != a || b != b ? NAN : fmaxf(a, b);
#endif
  }

  __device__ __forceinline__ void merge(const Highest& other) {
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k) slot[k] = of(slot[k], other.slot[k]);
  }
};

struct TieCounts : Pack<int, kTiesPerByte> {
  __device__ __forceinline__ void merge(const TieCounts& other) {
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k) element[k] += other[k];
  }
};

// The plan has seen to it that a key is a row's number. All ones stands for none.
struct LeastKeys : Pack<unsigned, kTiesPerByte> {
  __device__ __forceinline__ void merge(const LeastKeys& other) {
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k) element[k] = min(element[k], other[k]);
  }
};

template <class T>
__device__ __forceinline__ LeastKeys least_keys(const Octets<T>& octets, const Highest& end) {
  const HoldsExtreme<unsigned> holds_extreme(DType::kFloat32);
  LeastKeys keys{LeastKeys::all(~0U)};
  octets.for_each(
      [](unsigned number) { return number; },
      [&](const typename Octets<T>::Raw& octet, unsigned number) {
#pragma unroll
        for (int k = 0; k < kTiesPerByte; ++k) {
          if (holds_extreme(__float_as_uint(as_real(octet[k])), __float_as_uint(end.slot[k])))
            keys.element[k] = min(keys[k], number);
        }
      });
  return keys;
}

template <class T, bool kFindsArgExtremes>
__global__ void __maxnreg__(kTeamRegisters)
    find_extreme_of_octets(const __grid_constant__ TeamLayout layout,
                           const __grid_constant__ Job job) {
  using Octet = typename Octets<T>::Raw;
  let_successor_start();

  const int lanes = 1 << layout.lanes_log2;
  const bool leads = (thread_in_block() & (lanes - 1)) == 0;
  const TeamWork work(layout, job);
  const Octets<T> octets(job, work, lanes);
  const float sign = job.maximum != nullptr ? 1 : -1;
  Highest end;
  for (float& value : end.slot) value = -INFINITY;
  octets.for_each([&](const Octet& octet) {
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k)
      end.slot[k] = Highest::of(end.slot[k], sign * as_real(octet[k]));
  });
  merge_in_warp(lanes, end);
  for (float& value : end.slot) value *= sign;
  if (work.fits && leads) {
    uint64_t bits[kTiesPerByte];
#pragma unroll
    for (int k = 0; k < kTiesPerByte; ++k)
      bits[k] = job.or_fill(work.count, round_to(end.slot[k], kDTypeOf<T>));
    store_unit<T>(job.only_extreme(), work.item, bits);
  }

  if constexpr (kFindsArgExtremes) {
    LeastKeys keys = least_keys(octets, end);
    merge_in_warp(lanes, keys);
    if (work.group < job.groups && leads) {
      // A group that does not fit starts its search from kNone.
      const bool is_empty = work.fits && work.count == 0;
      Pack<int64_t, kTiesPerByte>::of([&](int k) {
        return is_empty ? static_cast<int64_t>(job.arg_extremes.fill) : static_cast<int>(keys[k]);
      }).store(reinterpret_cast<int64_t*>(job.arg_extremes.sources) + work.item * kTiesPerByte);
      mark_arg_extremes(job.arg_extremes, layout.units.value, work.unit, keys.element);
    }
  } else if (job.ties) {
    TieCounts counts{};
    octets.for_each([](unsigned number) { return number; },
                    [&](const Octet& octet, unsigned number) {
                      unsigned bits = 0;
#pragma unroll
                      for (int k = 0; k < kTiesPerByte; ++k) {
                        if (!is_tie(as_real(octet[k]), end.slot[k])) continue;
                        bits |= 1U << k;
                        ++counts.element[k];
                      }
                      job.ties.bits[number * layout.units.value + work.unit] =
                          static_cast<uint8_t>(bits);
                    });
    merge_in_warp(lanes, counts);
    if (work.group < job.groups && leads)
      counts.store(static_cast<int*>(job.ties.counts) + work.item * kTiesPerByte);
  }
  const unsigned undone = work.stores && leads && !work.fits ? 0xff : 0;
  if (__any_sync(kWholeWarp, undone != 0))
    help_teams<ValueReader<T, 1>, Combine::kExtremes>(job, layout, thread_in_grid(), kTiesPerByte,
                                                      undone);
  check_whole_gather(job);
}

}  // namespace

int64_t reduce_by_extreme_teams(Context& context, const Job& job) {
  return with_narrow_type(job.values.dtype, [&]<class T>(T /*zero*/) {
    auto [layout, shape] = lay_out_teams<Octets<T>, Combine::kExtremes>(context, job, kWarp);
    widen_to_check_gather(context, job, shape);
    launch(context,
           job.arg_extremes ? find_extreme_of_octets<T, true> : find_extreme_of_octets<T, false>,
           shape, layout, job);
    return layout.team_rows;
  });
}

}  // namespace reduce::cuda
