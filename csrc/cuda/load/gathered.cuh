// Aligned vectors of a short segment's rows, which may be gathered and weighted. Message passing on
// a graph takes this loader in its forward pass and in its backward pass.
//
// The loader only clamps a gather's entries to the array. The kernel reports bad entries through
// check_gather(), so that each entry is checked once and not by every thread of its row.
#pragma once

#include "cuda/load/values.cuh"

namespace reduce::cuda {

// The gather has between 1 and 2^31 source rows, so the low half of an int64 entry is enough.
REDUCE_DEVICE unsigned raw_entry(const Gather& gather, unsigned row) {
  return __ldg(static_cast<const unsigned*>(gather.list.data) +
               (row << (gather.list.is_int64 ? 1 : 0)));
}

// With no gather, source_rows is 0, so the bound wraps around and clamps nothing.
REDUCE_DEVICE unsigned bounded_entry(const Gather& gather, unsigned entry) {
  return min(entry, static_cast<unsigned>(gather.source_rows - 1));
}

// Loads the `Value` that lies `row` rows after `start`.
template <class Value>
REDUCE_DEVICE Value at_row(const void* start, unsigned row, unsigned row_bytes) {
  return *reinterpret_cast<const Value*>(static_cast<const char*>(start) +
                                         uint64_t{row} * row_bytes);
}

template <class T, LoaderShape kLoaderShape>
struct GatheredLoader {
  static constexpr LoaderShape kShape = kLoaderShape;
  static constexpr bool kIsGathered = true;
  static constexpr int kSums = kShape.columns;
  using View = Job;
  using Scalar = GatheredLoader<T, LoaderShape{1, kShape.loads}>;
  using Element = T;
  using Term = float;
  using Vector = Pack<T, kSums>;

  const Job& job;
  int column;  // the first of the tile
  const T* start;

  REDUCE_DEVICE GatheredLoader(const Job& whole_job, ThreadTile tile)
      : job(whole_job),
        column(static_cast<int>(tile.number) * kSums),
        start(static_cast<const T*>(job.values.data) + column) {
    pin(start);
  }

  // Calls `visit(vector, load_other(number))` for each of the lane's rows, where `number` is the
  // number that the row had before any sort. While one step's rows load, so do the next step's
  // entries of both gathers: that of the values, and that of the numbers.
  template <int kRows = kShape.loads, class LoadOther, class Visit>
  REDUCE_DEVICE void for_each(LaneRows rows, const LoadOther& load_other,
                              const Visit& visit) const {
    const Gather& sources = job.values.gather;
    const Gather& numbers = job.weights.gather;
    const auto row_bytes = static_cast<unsigned>(job.values.row_stride * sizeof(T));
    const auto begin = static_cast<int>(rows.begin);
    const auto end = static_cast<int>(rows.end);
    using Entries = Pack<unsigned, kRows>;
    const auto has = [&](int first, int i) { return first + i * rows.spacing < end; };
    const auto fetch = [&](const Gather& gather, int first) {
      const Entries row = Entries::of([&](int i) { return first + i * rows.spacing; });
      if (!gather) return row;
      return Entries::of([&](int i) { return has(first, i) ? raw_entry(gather, row[i]) : 0; });
    };
    Entries source = fetch(sources, begin);
    Entries number = fetch(numbers, begin);
#pragma unroll 1
    for (int first = begin; first < end; first += kRows * rows.spacing) {
      Vector vectors[kRows] = {};
      decltype(load_other(0U)) others[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (!has(first, i)) continue;
        vectors[i] = at_row<Vector>(start, bounded_entry(sources, source[i]), row_bytes);
        others[i] = load_other(bounded_entry(numbers, number[i]));
      }
      if (has(first, kRows)) {
        source = fetch(sources, first + kRows * rows.spacing);
        number = fetch(numbers, first + kRows * rows.spacing);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i > 0 && !has(first, i)) break;
        visit(vectors[i], others[i]);
      }
    }
  }

  // The same, with the row's number itself in place of a second load.
  template <class Visit>
  REDUCE_DEVICE void for_each(LaneRows rows, const Visit& visit) const {
    for_each(rows, [](unsigned number) { return number; }, visit);
  }
};

// Returns a function from a row's number to the `Value` that starts at `entry` of its weights.
template <class Value, class Entry = Value>
REDUCE_DEVICE auto weights_from(const Factor& weights, int64_t entry) {
  const Entry* start = static_cast<const Entry*>(weights.data) + entry;
  pin(start);
  return [start, row_bytes = static_cast<unsigned>(weights.row_stride * sizeof(Entry))](
             unsigned number) { return at_row<Value>(start, number, row_bytes); };
}

// Adds a lane's rows with whichever weights the job has. has_adjacent_terms() says why a float64
// Interval holds the products as safely as it does the values.
template <class Loader, class Sum, int kSums>
REDUCE_DEVICE void add_gathered_rows(const Loader& loader, LaneRows rows, Sum (&sums)[kSums]) {
  using T = typename Loader::Element;
  using Vector = typename Loader::Vector;
  const Factor& weights = loader.job.weights;
  const int column = loader.column;
  // Turns `add(sum, value, k, other)` for column k into a visitor of rows.
  const auto in_each_column = [&](auto add) {
    return [&sums, add](const Vector& vector, const auto& other) {
#pragma unroll
      for (int k = 0; k < kSums; ++k) add(sums[k], as_real(vector[k]), k, other);
    };
  };
  if (!weights) {
    loader.for_each(rows, in_each_column([](Sum& sum, float value, int /*k*/, unsigned /*number*/) {
                      sum.add(value);
                    }));
  } else if (loader.job.weights_are_ties) {
    loader.for_each(rows, weights_from<uint8_t>(weights, column / kTiesPerByte),
                    in_each_column([&](Sum& sum, float value, int k, unsigned ties) {
                      sum.add((ties >> column % kTiesPerByte & 1U << k) != 0 ? value : 0);
                    }));
  } else if (loader.job.weighs_each_element()) {
    // A row takes twice the registers, so a step has half the rows.
    loader.template for_each<Loader::kShape.loads / 2>(
        rows, weights_from<Vector, T>(weights, column),
        in_each_column([](Sum& sum, float value, int k, const Vector& weight) {
          sum.add_product(value, as_real(weight[k]));
        }));
  } else {
    const int64_t head =
        weights.has_heads() ? column / static_cast<int>(weights.span) * weights.column_stride : 0;
    const auto add = in_each_column([](Sum& sum, float value, int /*k*/, auto weight) {
      sum.add_product(value, as_real(weight));
    });
    if (sizeof(T) == 4 || weights.dtype == DType::kFloat32) {
      loader.for_each(rows, weights_from<float>(weights, head), add);
    } else {
      loader.for_each(rows, weights_from<T>(weights, head), add);
    }
  }
}

}  // namespace reduce::cuda
