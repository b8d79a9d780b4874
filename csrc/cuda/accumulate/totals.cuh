// What a thread of the segmented routes keeps for its tile, and how that becomes results.
#pragma once

#include "cuda/accumulate/rounding_test.cuh"
#include "cuda/load/products.cuh"

namespace reduce::cuda {

// The totals of extremes and of integer sums, which never round.
template <Combine kHow, class Term>
using IntegerTotal =
    std::conditional_t<kHow == Combine::kExtremes, Extremes<BitsOf<Term>>, IntegerSum<uint64_t>>;

// Whether a total only encloses the sum of its terms, and so may leave its output undecided.
template <class Total>
inline constexpr bool kIsEnclosure = requires(Total total) { total.add_product(0, 0); };

template <class TotalType, int kCount>
struct Totals {
  using Total = TotalType;

  Total total[kCount];

  REDUCE_DEVICE void merge(const Totals& other) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) total[k].merge(other.total[k]);
  }
};

// Totals with the number of rows that were kept, for loaders that may drop some.
template <class Base>
struct Counted : Base {
  int kept = 0;

  REDUCE_DEVICE void merge(const Counted& other) {
    Base::merge(other);
    kept += other.kept;
  }
};

// Adds row `i` of a step.
template <class Loaded, class Total, int kCount>
REDUCE_DEVICE void add_row(const Loaded& loaded, int i, Total (&total)[kCount]) {
  if constexpr (kIsProduct<Loaded>) {
    total[0].add_product(loaded.term[i][0], loaded.weight[i]);
    if constexpr (kCount == 2) total[1].add(loaded.weight[i]);
  } else {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      // A row that is not kept has zeros, which change no sum.
      if constexpr (kIsEnclosure<Total> || std::is_same_v<Total, IntegerSum<uint64_t>>) {
        total[k].add(loaded.term[i][k]);
      } else if (loaded.keeps(i)) {
        total[k].add(key_of(loaded.term[i][k]));
      }
    }
  }
}

// Adds a lane's rows, step by step.
template <class Loader, class AnyTotals>
REDUCE_DEVICE void add_rows(const Loader& loader, LaneRows rows, AnyTotals& totals) {
  constexpr bool kCounts = requires { totals.kept; };
  using Total = typename AnyTotals::Total;
  constexpr bool kSkips =
      !kCounts && kIsEnclosure<Total> && !std::is_same_v<Total, Interval<double>>;
#pragma unroll 1
  for (typename Loader::Step step(rows); step.has(0); step.advance()) {
    const auto loaded = loader.load(step);
    if constexpr (kCounts) totals.kept += __popc(loaded.kept_rows);
#pragma unroll
    for (int i = 0; i < Loader::kRows; ++i) {
      if (kSkips && is_worth_skipping(i) && !loaded.keeps(i)) break;
      add_row(loaded, i, totals.total);
    }
  }
}

// Stores the results of tile `number` with one instruction, unless `results` is null.
template <class T, int kCount>
REDUCE_DEVICE void store_vector(void* results, int number, const uint64_t (&bits)[kCount]) {
  using Vector = Pack<StoredBitsOf<T>, kCount>;
  if (results == nullptr) return;
  static_cast<Vector*>(results)[number] =
      Vector::of([&](int k) { return static_cast<StoredBitsOf<T>>(bits[k]); });
}

// Rounds and stores a tile of simple outputs of type T, from `count` rows. Returns a bit for each
// output that is undecided, whose stored result is then only a guess.
template <class T, class Total, int kCount>
REDUCE_DEVICE unsigned store_simple(const Outputs& outputs, int number, int count,
                                    const Total (&total)[kCount], const SmallCount* known_divisor) {
  uint64_t bits[kCount];
  unsigned undecided = 0;
  if constexpr (kIsEnclosure<Total>) {
    const auto round = [&](const auto&... divisor) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        const Rounded rounded = try_round(in_two_words(total[k]), divisor..., kDTypeOf<T>);
        bits[k] = outputs.or_fill(count, rounded.bits);
        undecided |= rounded.decided ? 0U : 1U << k;
      }
    };
    // Several sums, or one of float64 terms, are worth a branch around their division.
    if (known_divisor != nullptr) {
      round(*known_divisor);
    } else if constexpr (kCount > 1 || sizeof(T) == 8) {
      outputs.divisor_for(count) <= 1 ? round() : round(outputs.small_divisor_for(count));
    } else {
      round(outputs.small_divisor_for(count));
    }
    store_vector<T>(outputs.result, number, bits);
  } else {
    uint64_t highest[kCount];
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const LowAndHigh extremes = float_extremes(total[k], kDTypeOf<T>);
      bits[k] = outputs.or_fill(count, extremes.lowest);
      highest[k] = outputs.or_fill(count, extremes.highest);
    }
    store_vector<T>(outputs.minimum, number, bits);
    store_vector<T>(outputs.maximum, number, highest);
  }
  return undecided;
}

// Rounds and stores one output of any job. A second total, if there is one, is the sum of the
// weights. Returns whether the output is decided. If it is not, a guess may have been stored.
template <class Total, int kCount>
REDUCE_DEVICE bool try_store_any(const Job& job, Target target, const Total (&total)[kCount]) {
  if constexpr (!kIsEnclosure<Total>) {
    store_total(job, target, total[0]);
    return true;
  } else if constexpr (kCount == 2) {
    return try_store(job, target, in_two_words(total[0]), in_two_words(total[1]));
  } else {
    return try_store(job, target, in_two_words(total[0]));
  }
}

// try_store_any() behind a function call, which keeps the code of a retry small.
template <class Total, int kCount>
__device__ __noinline__ bool try_store_retried(const Job& job, Target target,
                                               Totals<Total, kCount> totals) {
  return try_store_any(job, target, totals.total);
}

}  // namespace reduce::cuda
