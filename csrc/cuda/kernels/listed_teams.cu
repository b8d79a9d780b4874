// Sums of short segments that are gathered or weighted: message passing, in both directions.
//
// A product of two narrow values has at most 48 bits and lies within 2^±300. So it is a float64,
// sums of them cannot overflow, and Bracket holds for them as it does for the values.
#include "cuda/read/listed_rows.cuh"

namespace reduce::cuda {
namespace {

using Helper = TermReader<ValueTerm, 1>;

template <class T>
using Quads = ListedRows<T, 4, 4>;

struct QuadSums {
  Bracket slot[4];

  __device__ __forceinline__ void merge(const QuadSums& other) {
#pragma unroll
    for (int k = 0; k < 4; ++k) slot[k].merge(other.slot[k]);
  }
};

// `term(value, weight, slot)` takes the row's entry of `weights`, which lie `row_bytes` apart.
template <class T, class Weight, class Term>
__device__ __forceinline__ void add_weighted(const Job& job, const Quads<T>& quads,
                                             const Weight* weights, int64_t row_bytes,
                                             QuadSums& sums, const Term& term) {
  quads.for_each_bundle([&](const auto& packs, const auto& rows) {
    const auto numbers = Quads<T>::entries(job.weights.gather, rows);
    Weight own[Quads<T>::kRows] = {};
#pragma unroll
    for (int i = 0; i < Quads<T>::kRows; ++i) {
      if (rows[i] >= 0)
        own[i] = *reinterpret_cast<const Weight*>(reinterpret_cast<const char*>(weights) +
                                                  numbers[i] * row_bytes);
    }
#pragma unroll
    for (int i = 0; i < Quads<T>::kRows; ++i) {
      if (rows[i] < 0) break;
#pragma unroll
      for (int k = 0; k < 4; ++k) sums.slot[k].add(term(as_real(packs[i][k]), own[i], k));
    }
  });
}

template <class T>
__device__ __forceinline__ void add_rows(const Job& job, const Quads<T>& quads, int column,
                                         QuadSums& sums) {
  const Factor& weights = job.weights;
  if (!weights) {
    return quads.for_each_bundle([&](const auto& packs, const auto& rows) {
#pragma unroll
      for (int i = 0; i < Quads<T>::kRows; ++i) {
        if (rows[i] < 0) break;
#pragma unroll
        for (int k = 0; k < 4; ++k) sums.slot[k].add(as_real(packs[i][k]));
      }
    });
  }
  const int head = weights.has_heads() ? column / static_cast<int>(weights.span) : 0;
  const auto add_as = [&]<class Entry, class Weight>(Entry /*zero*/, Weight /*zero*/,
                                                     const auto& term) {
    const Entry* first = static_cast<const Entry*>(weights.data) + head * weights.column_stride;
    add_weighted(job, quads, reinterpret_cast<const Weight*>(first),
                 weights.row_stride * sizeof(Entry), sums, term);
  };
  const auto product = [](float value, auto weight, int /*slot*/) {
    return as_double(weight) * value;
  };
  if (job.weights_are_ties) {
    add_as(uint8_t{}, uint8_t{}, [&](float value, unsigned ties, int slot) {
      return (ties >> column % kTiesPerByte & 1U << slot) != 0 ? value : 0;
    });
  } else if (weights.has_heads() && weights.span == 1) {
    add_as(T{}, Pack<T, 4>{}, [&](float value, const Pack<T, 4>& own, int slot) {
      return product(value, own[slot], slot);
    });
  } else if (sizeof(T) == 4 || weights.kind == Kind::kFloat32) {
    add_as(float{}, float{}, product);
  } else {
    add_as(T{}, T{}, product);
  }
}

template <class T>
__global__ void __maxnreg__(kTeamRegisters)
    sum_listed_quads(const __grid_constant__ TeamLayout layout, const __grid_constant__ Job job) {
  let_successor_start();
  if (layout.only_if.is_already_done()) return;
  if (job.values.gather.is_given) check_unread_gather(job);
  const int lanes = 1 << layout.lanes_log2;
  const TeamWork work(layout, job);
  QuadSums sums;
  add_rows(job, Quads<T>(job, work, lanes), work.unit * 4, sums);
  merge_in_warp(lanes, sums);

  unsigned undone = 0;
  if (work.stores && (thread_in_block() & (lanes - 1)) == 0) {
    const auto store = [&]<class Result>(Result /*zero*/) {
      return store_totals<Result>(job, work.item, work.count, sums.slot);
    };
    undone = !work.fits                          ? 0xf
             : job.result_kind == Kind::kFloat32 ? store(float{})
             : job.result_kind == Kind::kFloat16 ? store(Float16{})
                                                 : store(BFloat16{});
  }
  if (__any_sync(kWholeWarp, undone != 0))
    help_teams<Helper, Combine::kExactSum>(job, layout, 4, undone);
}

}  // namespace

void reduce_by_listed_teams(Context& context, const Job& job) {
  auto [layout, shape] = lay_out_teams<Quads<float>, Combine::kExactSum>(context, job, kWarp);
  shape.shared_bytes = shape.threads / kWarp * sizeof(ExactRoom<Helper::Term>);
  const auto kernel = job.values.kind == Kind::kFloat32   ? sum_listed_quads<float>
                      : job.values.kind == Kind::kFloat16 ? sum_listed_quads<Float16>
                                                          : sum_listed_quads<BFloat16>;
  launch(context, kernel, shape, layout, job);
}

}  // namespace reduce::cuda
