// How the threads of a block cover some rows of a long group. A block takes one tile of sums,
// and each slot of a thread stays with one of them.
#pragma once

#include <numeric>

#include "cuda/readers.cuh"

namespace reduce::cuda {

struct Tiling {
  int64_t tiles;
  int sums;           // in a tile
  int threads;        // that read; the rest of the block idles
  int64_t step_rows;  // that a block reads in one step
  bool aligned_quads;
};

// Threads lie across the units of a tile, then down the rows. Serves any reader and strides.
template <class Reader>
struct RowWalker {
  using Element = typename Reader::Element;
  using Term = typename Reader::Term;
  static constexpr int kRows = Reader::kRows;
  static constexpr int kSlots = Reader::kSlots;

  static Tiling tiling(const Job& job) {
    const int64_t units = ceil_div(job.sums(), kSlots);
    const bool channels_first = job.values.row_stride == 1 && job.centre == nullptr;
    const int64_t widest = channels_first ? 1 : kTileSums * sizeof(double) / sizeof(Term) / kSlots;
    const int64_t tiles = ceil_div(units, widest);
    const auto across = static_cast<int>(ceil_div(units, tiles));
    const int down = kLongThreads / across;
    return {tiles, across * kSlots, across * down, int64_t{down} * kRows, has_aligned_quads(job)};
  }

  // Returns the rows that this thread kept, if it is the one in its row that counts them.
  template <class Consume>
  static __device__ __forceinline__ unsigned walk(const Job& job, const Tiling& tiling,
                                                  int64_t tile, int64_t group, RowRange rows,
                                                  const Consume& consume) {
    const int across = tiling.sums / kSlots;
    const int down = tiling.threads / across;
    const Unit unit{group, tile * across + thread_in_block() % across, tiling.aligned_quads};
    if (unit.number * kSlots >= job.sums()) return 0;
    unsigned kept = 0;
    for (int64_t row = rows.begin + thread_in_block() / across; row < rows.end;
         row += down * kRows) {
      auto terms = Reader::read(job, unit, {row, down, rows.end});
      kept += __popc(terms.kept_rows);
      consume(terms);
    }
    return thread_in_block() % across == 0 ? kept : 0;
  }

  static __device__ __forceinline__ int first_sum(const Job& /*job*/, const Tiling& tiling,
                                                  int64_t /*tile*/, int64_t /*group*/,
                                                  RowRange /*rows*/) {
    return thread_in_block() % (tiling.sums / kSlots) * kSlots;
  }
};

// Plain rows that lie back to back are one run of memory, read with 16-byte loads whatever the
// alignment. A step covers a whole number of rows, so a slot always meets the same column. Gaps
// between rows are summed like columns and then ignored.
template <class T>
struct PackedWalker {
  using Element = T;
  using Term = Widened<T>;
  static constexpr int kRows = kLongLoads;
  static constexpr int kSlots = 16 / sizeof(T);
  // A warp's load then touches four cache lines, not five.
  static constexpr int kAlignment = 128;

  struct Terms {
    Term term[kRows][kSlots];
    unsigned kept;

    __device__ __forceinline__ bool keeps(int row, int slot) const {
      return (kept >> (row * kSlots + slot) & 1) != 0;
    }
  };

  static Tiling tiling(const Job& job) {
    const auto period = static_cast<int>(job.values.row_stride);
    const int threads_per_cycle = period / std::gcd(period, kSlots);
    const int threads = kLongThreads / threads_per_cycle * threads_per_cycle;
    return {period == 1 ? job.columns : 1, period, threads, threads * kSlots * kRows / period,
            false};
  }

  template <class Consume>
  static __device__ __forceinline__ unsigned walk(const Job& job, const Tiling& tiling,
                                                  int64_t tile, int64_t group, RowRange rows,
                                                  const Consume& consume) {
    const T* start = start_of(job, tile, group, rows);
    const int64_t size =
        (rows.size() - 1) * tiling.sums + smaller<int64_t>(job.columns, tiling.sums);
    const int step = tiling.threads * kSlots;
    for (int64_t at = own_start(start); at < size; at += step * kRows) {
      Vector<T, kSlots> raw[kRows];
      Terms terms;
      if (at >= 0 && at + (kRows - 1) * step + kSlots <= size) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) raw[i] = load(start + at + i * step);
        terms.kept = ~0U;
      } else {
        terms.kept = 0;
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          terms.kept |= load_edge(start, at + i * step, size, raw[i]) << i * kSlots;
        }
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) terms.term[i][slot] = widen(raw[i].element[slot]);
      }
      consume(terms);
    }
    return thread_in_block() == 0 ? static_cast<unsigned>(rows.size()) : 0;
  }

  static __device__ __forceinline__ int first_sum(const Job& job, const Tiling& tiling,
                                                  int64_t tile, int64_t group, RowRange rows) {
    return (own_start(start_of(job, tile, group, rows)) + kAlignment * tiling.sums) % tiling.sums;
  }

 private:
  static __device__ __forceinline__ const T* start_of(const Job& job, int64_t tile, int64_t group,
                                                      RowRange rows) {
    return values_of<T>(job, group) + rows.begin * job.values.row_stride + tile * job.column_stride;
  }

  // This thread's first element, counted from `start`. It may lie before it.
  static __device__ __forceinline__ int own_start(const T* start) {
    const auto lead = static_cast<int>(reinterpret_cast<uintptr_t>(start) % kAlignment / sizeof(T));
    return thread_in_block() * kSlots - lead;
  }

  static __device__ __forceinline__ Vector<T, kSlots> load(const T* aligned) {
    return bit_cast<Vector<T, kSlots>>(__ldg(reinterpret_cast<const uint4*>(aligned)));
  }

  // Reads what lies in [0, size) and zeros for the rest. Returns a bit for each element read.
  static __device__ __forceinline__ unsigned load_edge(const T* start, int64_t at, int64_t size,
                                                       Vector<T, kSlots>& raw) {
    raw = {};
    if (at >= size) return 0;
    if (at >= 0 && at + kSlots <= size) {
      raw = load(start + at);
      return (1U << kSlots) - 1;
    }
    unsigned read = 0;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (at + slot < 0 || at + slot >= size) continue;
      raw.element[slot] = start[at + slot];
      read |= 1U << slot;
    }
    return read;
  }
};

inline bool is_packed(const Job& job) {
  const int64_t period = job.values.row_stride;
  const bool adjacent = job.column_stride == 1 || job.columns == 1;
  const bool small_gaps = period >= job.columns && period <= 2 * job.columns + 2;
  return job.is_plain() && (period == 1 || (adjacent && small_gaps && period <= kTileSums));
}

}  // namespace reduce::cuda
