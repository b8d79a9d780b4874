// Aligned packs of a short segment's rows, which may be gathered.
//
// The loop only keeps a gather's entries inside the array. A kernel reports bad ones apart from it,
// by check_whole_gather(), so that each is checked once and not by every thread of its row.
#pragma once

#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {

__device__ __forceinline__ void check_whole_gather(const Job& job) {
  if (job.values.gather.checks_unread) check_gather_outside(job, {0, 0});
}

// A few long groups have few teams. Threads past the last team only check.
inline void widen_to_check_gather(const Context& context, const Job& job, LaunchShape& shape) {
  if (!job.values.gather.checks_unread) return;
  const int64_t threads = one_wave(context, job.rows / kChecksPerThread).blocks * kSimpleThreads;
  shape.blocks = max(shape.blocks, threads / shape.threads);
}

// The gather has a source row, and fewer than 2^31. The low half of an int64 comes first.
__device__ __forceinline__ unsigned raw_entry(const Gather& gather, unsigned row) {
  return __ldg(static_cast<const unsigned*>(gather.list.data) +
               (row << (gather.list.is_int64 ? 1 : 0)));
}

// With no gather, source_rows is 0, and so the bound wraps around to none.
__device__ __forceinline__ unsigned bounded_entry(const Gather& gather, unsigned entry) {
  return min(entry, static_cast<unsigned>(gather.source_rows - 1));
}

// `Value` at `start`, some rows further on.
template <class Value>
__device__ __forceinline__ Value at_row(const void* start, unsigned row, unsigned row_bytes) {
  return *reinterpret_cast<const Value*>(static_cast<const char*>(start) +
                                         uint64_t{row} * row_bytes);
}

template <class T, int kColumns, int kBundleRows>
class GatheredRows {
 public:
  using Term = float;
  using Raw = Pack<T, kColumns>;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kBundleRows;

  __device__ __forceinline__ GatheredRows(const Job& job, const TeamWork& work, int lanes)
      : job_(job),
        start_(static_cast<const T*>(job.values.data) + work.unit * kColumns),
        first_(work.begin + (thread_in_block() & (lanes - 1))),
        end_(work.begin + work.count),
        lanes_(lanes) {
    pin(start_);
  }

  // Calls `visit(pack, read(number))` for each of this lane's rows, where `number` is the row's
  // before any sort. A bundle's loads go out together, and with them the next one's entries.
  template <class Read, class Visit>
  __device__ __forceinline__ void for_each(const Read& read, const Visit& visit) const {
    const Gather& sources = job_.values.gather;
    const Gather& numbers = job_.weights.gather;
    const auto row_bytes = static_cast<unsigned>(job_.values.row_stride * sizeof(T));
    using Entries = Pack<unsigned, kRows>;
    const auto has = [&](int first, int i) { return first + i * lanes_ < end_; };
    const auto fetch = [&](const Gather& gather, int first) {
      const Entries rows = Entries::of([&](int i) { return first + i * lanes_; });
      if (!gather) return rows;
      return Entries::of([&](int i) { return has(first, i) ? raw_entry(gather, rows[i]) : 0; });
    };
    Entries source = fetch(sources, first_);
    Entries number = fetch(numbers, first_);
#pragma unroll 1
    for (int first = first_; first < end_; first += kRows * lanes_) {
      Raw packs[kRows] = {};
      decltype(read(0U)) others[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (!has(first, i)) continue;
        packs[i] = at_row<Raw>(start_, bounded_entry(sources, source[i]), row_bytes);
        others[i] = read(bounded_entry(numbers, number[i]));
      }
      if (has(first, kRows)) {
        source = fetch(sources, first + kRows * lanes_);
        number = fetch(numbers, first + kRows * lanes_);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i > 0 && !has(first, i)) break;
        visit(packs[i], others[i]);
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for_each([](unsigned /*number*/) { return 0; },
             [&](const Raw& pack, int /*nothing*/) { visit(pack); });
  }

 private:
  const Job& job_;
  const T* start_;
  int first_;
  int end_;
  int lanes_;
};

}  // namespace reduce::cuda
