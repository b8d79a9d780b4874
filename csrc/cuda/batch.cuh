// The rows that a thread reads at once: where they lie, and which of them are kept.
#pragma once

#include "cuda/launch.cuh"
#include "job/job.h"

namespace reduce::cuda {

// Not inlined: an assertion's arguments would crowd the loops around it.
inline __device__ __noinline__ void fail_on_rows(const Job& job) {
  assert(!job.lengths && "torch_reduce: lengths must lie in 0..N");
  assert(!job.offsets && "torch_reduce: ptr must not decrease, and must lie in 0..rows");
}

inline __device__ __noinline__ void fail_on_order() {
  assert(false && "torch_reduce: order must hold row numbers of x");
}

inline __device__ __noinline__ void fail_on_index() {
  assert(false && "torch_reduce: index must be below num_groups (the third argument is not dim)");
}

__device__ __forceinline__ RowRange checked_rows(const Job& job, int64_t group) {
  if (!job.offsets && !job.lengths) return {0, job.rows};
  const RowRange rows = job.rows_of(group);
  if (job.holds(rows)) return rows;
  fail_on_rows(job);
  return {0, 0};
}

// Negative for a row left out.
__device__ __forceinline__ int64_t checked_group(int64_t entry, int64_t groups) {
  if (entry < groups) return entry;
  fail_on_index();
  return -1;
}

__device__ __forceinline__ bool is_source_row(const Job& job, int64_t row) {
  return static_cast<uint64_t>(row) < static_cast<uint64_t>(job.source_rows);
}

// The whole grid checks the entries of `order` outside `skipped`.
__device__ __forceinline__ void check_order_outside(const Job& job, RowRange skipped) {
  for (int64_t k = thread_in_grid(); k < job.rows - skipped.size(); k += threads_in_grid()) {
    if (!is_source_row(job, job.order[k < skipped.begin ? k : k + skipped.size()])) fail_on_order();
  }
}

// Rows first, first + step, ... of a range that has fewer than 2^31.
template <int kRows, class Row = int64_t>
class Batch {
 public:
  __device__ __forceinline__ Batch(RowRange rows, int step)
      : first_(static_cast<Row>(rows.begin)), step_(step), left_(static_cast<int>(rows.size())) {}

  __device__ __forceinline__ bool has(int i) const { return i * step_ < left_; }

  __device__ __forceinline__ void advance(int batches = 1) {
    first_ += batches * kRows * step_;
    left_ -= batches * kRows * step_;
  }

  // Bit i is set if the batch has row i.
  __device__ __forceinline__ unsigned present() const {
    if (is_full()) return (1U << kRows) - 1;
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) bits |= has(i) ? 1U << i : 0U;
    return bits;
  }

  // Calls `load(i, start + row * stride)` for each row.
  template <class T, class Load>
  __device__ __forceinline__ void visit(const T* start, Row stride, const Load& load) const {
    const char* pointer = reinterpret_cast<const char*>(start + first_ * stride);
    const int64_t jump = int64_t{step_ * stride} * int64_t{sizeof(T)};
#pragma unroll
    for (int i = 0; i < kRows; ++i, pointer += jump) {
      pin(pointer);
      if (has(i)) load(i, reinterpret_cast<const T*>(pointer));
    }
  }

  // The same through job.order, if there is one.
  template <class T, class Load>
  __device__ __forceinline__ void gather(const Job& job, const T* start, const Load& load) const {
    if (!job.order) return visit(start, job.values.row_stride, load);
    int64_t row[kRows];
    fetch(job.order, row);
    bool valid = true;
#pragma unroll
    for (int i = 0; i < kRows; ++i) valid &= !has(i) || is_source_row(job, row[i]);
    if (!valid) return fail_on_order();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (has(i)) load(i, start + row[i] * job.values.row_stride);
    }
  }

  // Entries of rows that are not present are -1.
  __device__ __forceinline__ void fetch(IndexArray list, int64_t (&entry)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) entry[i] = -1;
    const auto load = [&](int i, const auto* pointer) { entry[i] = *pointer; };
    list.visit([&](const auto* entries) { visit(entries, 1, load); });
  }

  // Bit i is set if row i is present and the mask keeps it.
  __device__ __forceinline__ unsigned unmasked(const Job& job, const uint8_t* mask) const {
    if (!job.mask) return present();
    unsigned keep[kRows] = {};
    visit(mask, job.mask.row_stride, [&](int i, const uint8_t* pointer) { keep[i] = *pointer; });
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kRows; ++i) bits |= keep[i] != 0 ? 1U << i : 0U;
    return bits;
  }

  // Bit i is set if row i holds a value that is not finite and the job skips such rows.
  template <class T>
  __device__ __forceinline__ unsigned skipped(const Job& job, const T* first_column) const {
    unsigned bits = 0;
    if (!job.skip_nonfinite) return bits;
#pragma unroll 1
    for (int64_t column = 0; column < job.columns; ++column) {
      T value[kRows] = {};
      visit(first_column + column * job.column_stride, job.values.row_stride,
            [&](int i, const T* pointer) { value[i] = *pointer; });
#pragma unroll
      for (int i = 0; i < kRows; ++i) bits |= is_finite(widen(value[i])) ? 0U : 1U << i;
    }
    return bits;
  }

 private:
  __device__ __forceinline__ bool is_full() const { return has(kRows - 1); }

  Row first_;
  int step_;
  int left_;
};

}  // namespace reduce::cuda
