// Aligned packs of a short segment's rows, which may be gathered.
#pragma once

#include "cuda/kernels/team_layout.cuh"

namespace reduce::cuda {

template <class T, int kColumns, int kBundleRows>
class ListedRows {
 public:
  using Term = float;
  using Raw = Pack<T, kColumns>;
  static constexpr int kSlots = kColumns;
  static constexpr int kRows = kBundleRows;

  __device__ __forceinline__ ListedRows(const Job& job, const TeamWork& work, int lanes)
      : values_(job.values),
        start_(static_cast<const T*>(job.values.data) + work.unit * kColumns),
        first_(work.begin + (thread_in_block() & (lanes - 1))),
        end_(work.begin + work.count),
        lanes_(lanes) {}

  // Calls `visit(packs, rows)` for each of this lane's bundles. A missing row is -1, with zeros.
  template <class Visit>
  __device__ __forceinline__ void for_each_bundle(const Visit& visit) const {
    bool is_valid = true;
#pragma unroll 1
    for (int first = first_; first < end_; first += kRows * lanes_) {
      const auto rows = Pack<int, kRows>::of(
          [&](int i) { return first + i * lanes_ < end_ ? first + i * lanes_ : -1; });
      const auto sources = entries(values_.gather, rows);
      Raw packs[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const bool holds = !values_.gather || values_.gather.holds(sources[i]);
        is_valid &= rows[i] < 0 || holds;
        const int64_t offset =
            int64_t{static_cast<int>(sources[i])} * static_cast<int>(values_.row_stride);
        if (rows[i] >= 0 && holds) packs[i] = *reinterpret_cast<const Raw*>(start_ + offset);
      }
      visit(packs, rows);
    }
    if (!is_valid) fail_on_order();
  }

  static __device__ __forceinline__ auto entries(const Gather& gather,
                                                 const Pack<int, kRows>& rows) {
    using Entries = Pack<int64_t, kRows>;
    if (!gather) return Entries::of([&](int i) { return rows[i]; });
    return gather.list.visit([&](const auto* list) {
      return Entries::of([&](int i) { return rows[i] >= 0 ? list[rows[i]] : 0; });
    });
  }

 private:
  const Operand& values_;
  const T* start_;
  int first_;
  int end_;
  int lanes_;
};

}  // namespace reduce::cuda
