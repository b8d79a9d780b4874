// Sums of short segments that are gathered or weighted: message passing, in both directions.
//
// A product of two narrow values has at most 48 bits and lies within 2^±300. So it is a float64,
// sums of them cannot overflow, and Bracket holds for them as it does for the values.
#include <cstdlib>

#include "cuda/read/listed_rows.cuh"

namespace reduce::cuda {
namespace {

using Helper = TermReader<ValueTerm, 1>;

template <class T, int kRows = 4>
using Quads = ListedRows<T, 4, kRows>;

struct QuadSums {
  Bracket slot[4];

  template <class Term>
  __device__ __forceinline__ void add(const Term& term) {
#pragma unroll
    for (int k = 0; k < 4; ++k) term(slot[k], k);
  }

  __device__ __forceinline__ void merge(const QuadSums& other) {
    add([&](Bracket& sum, int k) { sum.merge(other.slot[k]); });
  }
};

// Gives a function from a row's number to its `Value`, which starts at that entry of the weights.
template <class Value, class Entry = Value>
__device__ __forceinline__ auto weights_from(const Factor& weights, int64_t entry) {
  return [start = static_cast<const Entry*>(weights.data) + entry,
          row_bytes = static_cast<unsigned>(weights.row_stride * sizeof(Entry))](unsigned number) {
    return at_row<Value>(start, number, row_bytes);
  };
}

template <class T>
__device__ __forceinline__ QuadSums sums_of(const Job& job, const TeamWork& work, int lanes) {
  using Quad = Pack<T, 4>;
  const Factor& weights = job.weights;
  const Quads<T> quads(job, work, lanes);
  const int column = work.unit * 4;
  QuadSums sums;
  if (!weights) {
    quads.for_each([&](const Quad& quad) {
      sums.add([&](Bracket& sum, int k) { sum.add(as_real(quad[k])); });
    });
  } else if (job.weights_are_ties) {
    quads.for_each(weights_from<uint8_t>(weights, column / kTiesPerByte), [&](const Quad& quad,
                                                                              unsigned ties) {
      ties >>= column % kTiesPerByte;
      sums.add([&](Bracket& sum, int k) { sum.add((ties & 1U << k) != 0 ? as_real(quad[k]) : 0); });
    });
  } else if (weights.has_heads() && weights.span == 1) {
    // A row takes twice the registers.
    Quads<T, 2>(job, work, lanes)
        .for_each(weights_from<Quad, T>(weights, column), [&](const Quad& quad, const Quad& own) {
          sums.add(
              [&](Bracket& sum, int k) { sum.add_product(as_real(quad[k]), as_real(own[k])); });
        });
  } else {
    const int64_t head =
        weights.has_heads() ? column / static_cast<int>(weights.span) * weights.column_stride : 0;
    const auto add = [&](const Quad& quad, auto weight) {
      sums.add([&](Bracket& sum, int k) { sum.add_product(as_real(quad[k]), as_real(weight)); });
    };
    if (sizeof(T) == 4 || weights.kind == Kind::kFloat32) {
      quads.for_each(weights_from<float>(weights, head), add);
    } else {
      quads.for_each(weights_from<T>(weights, head), add);
    }
  }
  return sums;
}

// A block takes `turns` blocks' worth of groups, so that tiny ones find their lists in the L1
// cache.
template <class T>
__global__ void __maxnreg__(kTeamRegisters)
    sum_listed_quads(const __grid_constant__ TeamLayout layout, const __grid_constant__ Job job,
                     unsigned turns) {
  let_successor_start();
  if (layout.only_if.is_already_done()) return;
  const int lanes = 1 << layout.lanes_log2;
#pragma unroll 1
  for (unsigned block = blockIdx.x * turns; block < (blockIdx.x + 1) * turns; ++block) {
    const unsigned thread = block * blockDim.x + threadIdx.x;
    const TeamWork work(layout, job, thread);
    QuadSums sums = sums_of<T>(job, work, lanes);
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
      help_teams<Helper, Combine::kExactSum>(job, layout, thread, 4, undone);
  }
  check_whole_gather(job);
}

}  // namespace

void reduce_by_listed_teams(Context& context, const Job& job) {
  auto [layout, shape] = lay_out_teams<Quads<float>, Combine::kExactSum>(context, job, kWarp);
  shape.shared_bytes = shape.threads / kWarp * sizeof(ExactRoom<Helper::Term>);
  const char* own = getenv("TR_TURNS");
  const int64_t wanted =
      (own ? atoi(own) : kRowsInTurns) / larger<int64_t>(job.rows / job.groups, 1);
  const auto turns = static_cast<unsigned>(larger<int64_t>(
      smaller(wanted, shape.blocks / (kMinTurnBlocksPerSm * context.multiprocessors())), 1));
  shape.blocks = ceil_div(shape.blocks, turns);
  const auto kernel = job.values.kind == Kind::kFloat32   ? sum_listed_quads<float>
                      : job.values.kind == Kind::kFloat16 ? sum_listed_quads<Float16>
                                                          : sum_listed_quads<BFloat16>;
  launch(context, kernel, shape, layout, job, turns);
}

}  // namespace reduce::cuda
