// Sums of short segments that are gathered or weighted: message passing, in both directions.
// By has_gathered_rows(), a float64 Interval holds for the products as it does for the values.
#include "cuda/read/gathered_rows.cuh"

namespace reduce::cuda {
namespace {

using Helper = TermReader<ValueTerm, 1>;

template <class T, int kRows = 4>
using Quads = GatheredRows<T, 4, kRows>;

template <class Sum>
struct QuadSums {
  Sum slot[4];

  template <class Term>
  __device__ __forceinline__ void add(const Term& term) {
#pragma unroll
    for (int k = 0; k < 4; ++k) term(slot[k], k);
  }

  __device__ __forceinline__ void merge(const QuadSums& other) {
    add([&](Sum& sum, int k) { sum.merge(other.slot[k]); });
  }
};

// Gives a function from a row's number to its `Value`, which starts at that entry of the weights.
template <class Value, class Entry = Value>
__device__ __forceinline__ auto weights_from(const Factor& weights, int64_t entry) {
  const Entry* start = static_cast<const Entry*>(weights.data) + entry;
  pin(start);
  return [start, row_bytes = static_cast<unsigned>(weights.row_stride * sizeof(Entry))](
             unsigned number) { return at_row<Value>(start, number, row_bytes); };
}

template <class T, class Sum>
__device__ __forceinline__ QuadSums<Sum> sums_of(const Job& job, const TeamWork& work, int lanes) {
  using Quad = Pack<T, 4>;
  const Factor& weights = job.weights;
  const Quads<T> quads(job, work, lanes);
  const int column = work.unit * 4;
  QuadSums<Sum> sums;
  if (!weights) {
    quads.for_each(
        [&](const Quad& quad) { sums.add([&](Sum& sum, int k) { sum.add(as_real(quad[k])); }); });
  } else if (job.weights_are_ties) {
    quads.for_each(weights_from<uint8_t>(weights, column / kTiesPerByte), [&](const Quad& quad,
                                                                              unsigned ties) {
      ties >>= column % kTiesPerByte;
      sums.add([&](Sum& sum, int k) { sum.add((ties & 1U << k) != 0 ? as_real(quad[k]) : 0); });
    });
  } else if (job.weighs_each_element()) {
    // A row takes twice the registers.
    Quads<T, 2>(job, work, lanes)
        .for_each(weights_from<Quad, T>(weights, column), [&](const Quad& quad, const Quad& own) {
          sums.add([&](Sum& sum, int k) { sum.add_product(as_real(quad[k]), as_real(own[k])); });
        });
  } else {
    const int64_t head =
        weights.has_heads() ? column / static_cast<int>(weights.span) * weights.column_stride : 0;
    const auto add = [&](const Quad& quad, auto weight) {
      sums.add([&](Sum& sum, int k) { sum.add_product(as_real(quad[k]), as_real(weight)); });
    };
    if (sizeof(T) == 4 || weights.dtype == DType::kFloat32) {
      quads.for_each(weights_from<float>(weights, head), add);
    } else {
      quads.for_each(weights_from<T>(weights, head), add);
    }
  }
  return sums;
}

// A block takes `turns` blocks' worth of groups, so that tiny ones find their lists in the L1
// cache.
template <class T, class Sum>
__global__ void __maxnreg__(kTeamRegisters)
    sum_gathered_quads(const __grid_constant__ TeamLayout layout, const __grid_constant__ Job job,
                       unsigned turns) {
  let_successor_start();
  if (layout.only_if.is_already_done()) return;
  const int lanes = 1 << layout.lanes_log2;
  const auto thread_in = [&](unsigned turn) {
    return (blockIdx.x * turns + turn) * blockDim.x + threadIdx.x;
  };
  unsigned undone = 0;  // four bits for each turn
  static_assert(4 * kRowsInTurns <= 32);
#pragma unroll 1
  for (unsigned turn = 0; turn < turns; ++turn) {
    const TeamWork work(layout, job, thread_in(turn));
    auto sums = sums_of<T, Sum>(job, work, lanes);
    merge_in_warp(lanes, sums);
    if (!work.stores || (thread_in_block() & (lanes - 1)) != 0) continue;
    const auto store = [&]<class Result>(Result /*zero*/) {
      return store_totals<Result>(job, work.item, work.count, sums.slot);
    };
    const unsigned undecided = work.fits ? with_narrow_type(job.result_dtype, store) : 0xf;
    undone |= undecided << 4 * turn;
  }
#pragma unroll 1
  for (unsigned turn = 0; __any_sync(kWholeWarp, undone != 0); ++turn, undone >>= 4)
    help_teams<Helper, Combine::kExactSum>(job, layout, thread_in(turn), 4, undone & 0xf);
  check_whole_gather(job);
}

}  // namespace

void reduce_by_gathered_teams(Context& context, const Job& job) {
  auto [layout, shape] = lay_out_teams<Quads<float>, Combine::kExactSum>(context, job, kWarp);
  // The helper's terms are float64.
  shape.shared_bytes = shape.threads / kWarp * sizeof(ExactRoom<Helper::Term>);
  const int64_t wanted = kRowsInTurns / max<int64_t>(job.rows / job.groups, 1);
  const auto turns = static_cast<unsigned>(max<int64_t>(
      min(wanted, shape.blocks / (kMinTurnBlocksPerSm * context.multiprocessors())), 1));
  shape.blocks = ceil_div(shape.blocks, turns);
  widen_to_check_gather(context, job, shape);
  with_narrow_type(job.values.dtype, [&, layout = layout, shape = shape]<class T>(T /*zero*/) {
    with_sum_type<float>(context, job, [&](auto sum) {
      launch(context, sum_gathered_quads<T, decltype(sum)>, shape, layout, job, turns);
    });
  });
}

}  // namespace reduce::cuda
